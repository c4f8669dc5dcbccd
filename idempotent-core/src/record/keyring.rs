//! Encrypts records, each under a key of its own that is derived from its name.

use std::{error::Error, fmt, io, str::FromStr};

use aes_gcm::{AeadInOut, Aes256Gcm, KeyInit};
use base64::{Engine as _, engine::general_purpose::STANDARD_PAD_INDIFFERENT as BASE64};

use super::{Record, codec};
use crate::request::id::RecordId;

/// The version, the revision, the state and the retention.
const CLEAR_BYTES: usize = 22;
const NONCE_BYTES: usize = 12;
const TAG_BYTES: usize = 16;

/// The keys that records are encrypted with.
///
/// It parses from base64 keys of 32 bytes, joined by commas. The first encrypts, and all decrypt.
/// With `off` in the first place nothing is encrypted yet, which lets a key reach every server
/// before it is used. Make a key with `openssl rand -base64 32`.
#[derive(Clone)]
pub struct Keyring {
    keys: Vec<[u8; 32]>,
    encrypts: bool,
}

/// A [`Keyring`] that cannot be read. Its message never holds a key.
///
/// It converts into [`io::Error`], so `?` works in an actix `main`.
#[derive(Clone, Debug)]
pub struct KeyringError {
    place: usize,
}

impl FromStr for Keyring {
    type Err = KeyringError;

    fn from_str(text: &str) -> Result<Self, KeyringError> {
        let mut items = text.trim().trim_end_matches(',').split(',').map(str::trim).peekable();
        let encrypts = items.next_if(|first| first.eq_ignore_ascii_case("off")).is_none();
        let key = |(index, item): (usize, &str)| {
            let bytes = BASE64.decode(item.replace('-', "+").replace('_', "/")).ok();
            let key: [u8; 32] = bytes
                .and_then(|bytes| bytes.try_into().ok())
                .ok_or(KeyringError { place: index + 1 })?;
            Ok(blake3::derive_key("idempotent 2026-12 record encryption", &key))
        };
        Ok(Self { keys: items.enumerate().map(key).collect::<Result<_, _>>()?, encrypts })
    }
}

/// One key would wear out its random nonces within days on a busy service.
fn cipher(key: &[u8; 32], id: &RecordId) -> Aes256Gcm {
    Aes256Gcm::new(blake3::keyed_hash(key, &id.hash()).as_bytes().into())
}

impl Keyring {
    pub(crate) fn encrypts(&self) -> bool {
        self.encrypts
    }

    /// The record as the store gets it. `None` if that is the record itself.
    pub(crate) fn seal(&self, id: &RecordId, record: &Record) -> anyhow::Result<Option<Record>> {
        let Some(key) = self.keys.first().filter(|_| self.encrypts && record.has_secrets()) else {
            return Ok(None);
        };
        let nonce: [u8; NONCE_BYTES] = rand::random();
        let mut bytes = Vec::with_capacity(record.size().min(4096) + 64);
        codec::write_sealed_head(record, &mut bytes);
        bytes.extend_from_slice(&nonce);
        codec::write(record, &mut bytes);
        let (clear, secret) = bytes.split_at_mut(CLEAR_BYTES + NONCE_BYTES);
        let tag = cipher(key, id).encrypt_inout_detached(&nonce.into(), clear, secret.into());
        bytes.extend_from_slice(&tag.map_err(anyhow::Error::msg)?);
        let sealed = codec::decode(bytes.into()).map(|it| *it);
        sealed.map(Some).ok_or_else(|| anyhow::anyhow!("a record could not be encrypted"))
    }

    /// `None` if no key fits, or a byte has changed.
    pub(crate) fn open(&self, id: &RecordId, sealed: &[u8]) -> Option<Record> {
        let (clear, rest) = sealed.split_at_checked(CLEAR_BYTES + NONCE_BYTES)?;
        let nonce = (*clear.last_chunk::<NONCE_BYTES>()?).into();
        let (secret, tag) = rest.split_last_chunk::<TAG_BYTES>()?;
        let plain = self.keys.iter().find_map(|key| {
            let mut plain = secret.to_vec();
            let buffer = plain.as_mut_slice().into();
            cipher(key, id).decrypt_inout_detached(&nonce, clear, buffer, tag.into()).ok()?;
            Some(plain)
        });
        codec::decode(plain?.into()).map(|it| *it)
    }
}

impl fmt::Debug for Keyring {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { keys, encrypts } = self;
        f.debug_struct("Keyring").field("keys", &keys.len()).field("encrypts", encrypts).finish()
    }
}

impl fmt::Display for KeyringError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "encryption key {} is not 32 bytes in base64: make one with `openssl rand -base64 32`, \
             and join several with commas",
            self.place
        )
    }
}

impl Error for KeyringError {}

impl From<KeyringError> for io::Error {
    fn from(error: KeyringError) -> Self {
        Self::new(io::ErrorKind::InvalidInput, error)
    }
}
