//! A record's name, and the hashes that are keyed by it.

use std::{fmt, sync::Arc};

use base64::{Engine as _, engine::general_purpose::URL_SAFE_NO_PAD};
use compact_str::CompactString;
use smallvec::SmallVec;
use uuid::Uuid;

use super::{
    fingerprint::Fingerprint,
    key::Key,
    value::{Caller, Digest},
};
use crate::wire::put_bytes;

/// The part of a record's name that follows the prefix.
pub(crate) type Hash = [u8; 16];

/// What a request must match to be given a record's response.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Checks {
    pub fingerprint: [u8; 16],
    pub credentials: Option<[u8; 12]>,
}

/// Short hashes beside the [`Checks`], which no derived key rests on. A record that lacks one
/// passes its check.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Marks {
    /// By which a declared caller's records are found.
    pub caller: Option<[u8; 6]>,
    /// Tells apart the handlers of one operation.
    pub handler: Option<[u8; 6]>,
    pub credentials: CredentialsMarks,
    /// Beside a declared fingerprint: 2 bytes for the names of the path's parameters, and 6 for
    /// their values.
    pub parameters: Option<[u8; 8]>,
}

/// Of all that says who is calling, where no caller is declared.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct CredentialsMarks {
    pub current: Option<[u8; 6]>,
    /// By the rule of 0.2.0, which writes and compares only this one.
    pub earlier: Option<[u8; 6]>,
}

impl CredentialsMarks {
    /// By the latest rule that both have a mark for. `None` if there is none.
    pub fn differ_from(self, other: Self) -> Option<bool> {
        let (own, other) = self.current.zip(other.current).or(self.earlier.zip(other.earlier))?;
        Some(own != other)
    }
}

/// What a record belongs to: a prefix, an operation, a caller and a key.
///
/// Only its [`name`](Self::name) and prefix are always known. A record that was found by name has
/// an empty operation and caller, and no key. Its `Debug` shows only the name.
#[derive(Clone)]
pub struct RecordId(Arc<Parts>);

struct Parts {
    prefix: CompactString,
    operation: CompactString,
    caller: Caller,
    key: Option<Key>,
    digest: Digest,
    name: SmallVec<[u8; 32]>,
}

impl RecordId {
    pub(crate) fn new(prefix: &str, operation: CompactString, caller: Caller, key: Key) -> Self {
        let names = [prefix, &*operation, caller.name()];
        let digest = digest(b'K', names, key.as_str().as_bytes());
        Self::of(prefix.into(), operation, caller, Some(key), digest)
    }

    fn of(
        prefix: CompactString,
        operation: CompactString,
        caller: Caller,
        key: Option<Key>,
        digest: Digest,
    ) -> Self {
        let mut name = SmallVec::from_slice(prefix.as_bytes());
        let mut rest = [b':'; 23];
        let _ = URL_SAFE_NO_PAD.encode_slice(&digest[..16], &mut rest[1..]);
        name.extend_from_slice(&rest);
        Self(Arc::new(Parts { prefix, operation, caller, key, digest, name }))
    }

    /// A record that is known by its name alone. Its keyed hashes mean nothing.
    pub(crate) fn from_hash(prefix: &str, hash: Hash) -> Self {
        let mut digest = [0; 32];
        digest[..16].copy_from_slice(&hash);
        Self::of(prefix.into(), "".into(), Caller::default(), None, digest)
    }

    /// `None` if it is not the name of a record under this prefix.
    pub(crate) fn from_name(prefix: &str, name: &str) -> Option<Self> {
        let hash = URL_SAFE_NO_PAD.decode(name.strip_prefix(prefix)?.strip_prefix(':')?);
        Some(Self::from_hash(prefix, hash.ok()?.try_into().ok()?))
    }

    /// The record of a business key, with this record's prefix, operation and caller.
    pub(crate) fn business(&self, business_key: &Digest) -> Self {
        let Parts { prefix, operation, caller, .. } = &*self.0;
        Self::of_business_key(prefix, operation.clone(), caller.clone(), business_key)
    }

    pub(crate) fn of_business_key(
        prefix: &str,
        operation: CompactString,
        caller: Caller,
        business_key: &Digest,
    ) -> Self {
        let digest = digest(b'B', [prefix, &operation, caller.name()], business_key);
        Self::of(prefix.into(), operation, caller, None, digest)
    }

    /// As [`business`](Self::business), from the digest of that record's identity.
    pub(crate) fn sibling(&self, digest: Digest) -> Self {
        let Parts { prefix, operation, caller, .. } = &*self.0;
        Self::of(prefix.clone(), operation.clone(), caller.clone(), None, digest)
    }

    /// The service's prefix.
    pub fn prefix(&self) -> &str {
        &self.0.prefix
    }

    /// The operation, such as `POST /api/orders`.
    pub fn operation(&self) -> &str {
        &self.0.operation
    }

    /// A stable text for the caller. Empty where none is declared, or keys are shared.
    pub fn caller(&self) -> &str {
        self.0.caller.name()
    }

    /// The key, with a GUID in lower case and hyphenated. `None` for a business key's record.
    pub fn key(&self) -> Option<&str> {
        self.0.key.as_ref().map(Key::as_str)
    }

    /// The prefix, a colon and a 128-bit hash of the whole identity. It holds no client's text.
    pub fn name(&self) -> String {
        String::from_utf8_lossy(self.name_bytes()).into_owned()
    }

    pub(crate) fn name_bytes(&self) -> &[u8] {
        &self.0.name
    }

    pub(crate) fn caller_json(&self) -> &str {
        self.0.caller.json()
    }

    #[cfg(feature = "aspnet")]
    pub(crate) fn guid(&self) -> Option<&str> {
        self.0.key.as_ref().filter(|key| key.is_guid()).map(Key::as_str)
    }

    pub(crate) fn digest(&self) -> &Digest {
        &self.0.digest
    }

    pub(crate) fn hash(&self) -> Hash {
        first(&self.0.digest)
    }

    pub(crate) fn is_only_a_name(&self) -> bool {
        self.0.digest[16..] == [0; 16]
    }

    /// A hash keyed by this identity, so that whoever reads the store cannot test guesses. Each
    /// kind of input starts with a letter of its own.
    pub(super) fn keyed<const N: usize>(&self, input: &[u8]) -> [u8; N] {
        first(blake3::keyed_hash(&self.0.digest, input).as_bytes())
    }

    pub(crate) fn checks(
        &self,
        request: &Fingerprint,
        credentials: Option<&Fingerprint>,
    ) -> Checks {
        Checks {
            fingerprint: self.keyed(&request.0),
            credentials: credentials.map(|credentials| self.keyed(&credentials.0)),
        }
    }

    /// Shaped as a version 4 UUID, since some providers take no other kind.
    pub(crate) fn derive(&self, label: &str, checks: &Checks) -> Uuid {
        let label = blake3::hash(label.as_bytes());
        let credentials = checks.credentials.as_ref().map_or(&[][..], |it| it);
        let input = [&b"D"[..], label.as_bytes(), &checks.fingerprint, credentials].concat();
        uuid::Builder::from_random_bytes(self.keyed(&input)).into_uuid()
    }

    /// Hides a business key's digest from whoever lacks this key, and reveals it again.
    pub(crate) fn mask(&self, digest: &Digest) -> Digest {
        let pad: Digest = self.keyed(b"M");
        std::array::from_fn(|index| digest[index] ^ pad[index])
    }
}

/// What lets a caller's records be found again. The fingerprint salts it, so that the records of
/// one caller look unrelated.
pub(crate) fn caller_mark(prefix: &str, caller: &str, fingerprint: &[u8; 16]) -> [u8; 6] {
    first(&digest(b'C', [prefix, "", caller], fingerprint))
}

fn first<const N: usize>(digest: &Digest) -> [u8; N] {
    std::array::from_fn(|index| digest[index])
}

fn digest(kind: u8, names: [&str; 3], key: &[u8]) -> Digest {
    let mut bytes = Vec::with_capacity(128);
    bytes.push(kind);
    for part in names {
        put_bytes(&mut bytes, part.as_bytes());
    }
    put_bytes(&mut bytes, key);
    blake3::hash(&bytes).into()
}

impl fmt::Debug for RecordId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name())
    }
}
