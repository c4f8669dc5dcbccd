use std::{fmt, sync::Arc};

use base64::{Engine as _, engine::general_purpose::URL_SAFE_NO_PAD};
use compact_str::CompactString;
use uuid::Uuid;

use crate::{
    fingerprint::Fingerprint,
    key::Key,
    record::{Checks, wire::put_bytes},
    value::{Caller, Digest},
};

/// What a record belongs to: a prefix, an operation, a caller and a key.
///
/// Its `Debug` shows only the [`name`](Self::name).
#[derive(Clone)]
pub struct RecordId(Arc<Parts>);

struct Parts {
    prefix: Arc<str>,
    operation: CompactString,
    caller: Caller,
    key: Option<Key>,
    digest: Digest,
}

impl RecordId {
    pub(crate) fn new(
        prefix: Arc<str>,
        operation: CompactString,
        caller: Caller,
        key: Key,
    ) -> Self {
        let digest = digest(b'K', [&*prefix, &operation, &caller.0], key.as_str().as_bytes());
        Self(Arc::new(Parts { prefix, operation, caller, key: Some(key), digest }))
    }

    /// The record of a business key, with this record's prefix, operation and caller.
    pub(crate) fn business(&self, business_key: &Digest) -> Self {
        let Parts { prefix, operation, caller, .. } = &*self.0;
        Self(Arc::new(Parts {
            digest: digest(b'B', [&**prefix, operation, &caller.0], business_key),
            prefix: prefix.clone(),
            operation: operation.clone(),
            caller: caller.clone(),
            key: None,
        }))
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
        &self.0.caller.0
    }

    /// The key, with a GUID in lower case and hyphenated. `None` for a business key's record.
    pub fn key(&self) -> Option<&str> {
        self.0.key.as_ref().map(Key::as_str)
    }

    /// The prefix, a colon and a 128-bit hash of the whole identity. It holds no client's text.
    pub fn name(&self) -> String {
        let mut name = Vec::new();
        self.write_name(&mut name);
        String::from_utf8_lossy(&name).into_owned()
    }

    pub(crate) fn write_name(&self, out: &mut Vec<u8>) {
        let mut hash = [b':'; 23];
        // Sixteen bytes always fit.
        let _ = URL_SAFE_NO_PAD.encode_slice(&self.0.digest[..16], &mut hash[1..]);
        out.extend_from_slice(self.prefix().as_bytes());
        out.extend_from_slice(&hash);
    }

    #[cfg(feature = "aspnet")]
    pub(crate) fn guid(&self) -> Option<&str> {
        self.0.key.as_ref().filter(|key| key.is_guid()).map(Key::as_str)
    }

    pub(crate) fn digest(&self) -> &Digest {
        &self.0.digest
    }

    /// A hash keyed by this identity, so that whoever reads the store cannot test guesses. Each
    /// kind of input starts with a letter of its own.
    fn keyed<const N: usize>(&self, input: &[u8]) -> [u8; N] {
        let hash = blake3::keyed_hash(&self.0.digest, input);
        std::array::from_fn(|index| hash.as_bytes()[index])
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
    pub(crate) fn derive(&self, label: &Digest, checks: &Checks) -> Uuid {
        let credentials = checks.credentials.as_ref().map_or(&[][..], |it| it);
        let input = [&b"D"[..], label, &checks.fingerprint, credentials].concat();
        uuid::Builder::from_random_bytes(self.keyed(&input)).into_uuid()
    }

    /// Hides a business key's digest from whoever lacks this key, and reveals it again.
    pub(crate) fn mask(&self, digest: &Digest) -> Digest {
        let pad: Digest = self.keyed(b"M");
        std::array::from_fn(|index| digest[index] ^ pad[index])
    }
}

fn digest(kind: u8, scope: [&str; 3], key: &[u8]) -> Digest {
    let mut bytes = Vec::with_capacity(128);
    bytes.push(kind);
    for part in scope {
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
