//! What a record's name is made from, and the hashes that only someone who knows it can make.

use compact_str::CompactString;
use uuid::Uuid;

use super::{
    checks::Checks,
    fingerprint::Fingerprint,
    key::Key,
    name::Hash,
    value::{Caller, Digest},
};
use crate::wire::put_bytes;

/// What a record belongs to.
pub(crate) struct Source {
    pub operation: CompactString,
    pub caller: Caller,
    /// `None` for a business key's record.
    pub key: Option<Key>,
    pub secret: Secret,
}

impl Source {
    pub fn of_key(prefix: &str, operation: CompactString, caller: Caller, key: Key) -> Self {
        let secret = digest(b'K', [prefix, &operation, caller.name()], key.as_str().as_bytes());
        Self { operation, caller, key: Some(key), secret: Secret(secret) }
    }

    pub fn of_business_key(
        prefix: &str,
        operation: CompactString,
        caller: Caller,
        business_key: &Digest,
    ) -> Self {
        let secret = digest(b'B', [prefix, &operation, caller.name()], business_key);
        Self { operation, caller, key: None, secret: Secret(secret) }
    }

    /// That of a business key under the same operation and caller.
    pub fn business(&self, prefix: &str, business_key: &Digest) -> Self {
        Self::of_business_key(prefix, self.operation.clone(), self.caller.clone(), business_key)
    }
}

/// The hash of a whole [`Source`]. The record's name shows only half of it, so whoever reads the
/// store cannot test guesses against what is keyed by it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Secret(pub Digest);

impl Secret {
    /// The half that names the record.
    pub fn hash(&self) -> Hash {
        first(&self.0)
    }

    /// Each kind of input starts with a letter of its own.
    pub fn keyed<const N: usize>(&self, input: &[u8]) -> [u8; N] {
        first(blake3::keyed_hash(&self.0, input).as_bytes())
    }

    pub fn checks(&self, request: &Fingerprint, credentials: Option<&Fingerprint>) -> Checks {
        Checks {
            fingerprint: self.keyed(&request.0),
            credentials: credentials.map(|credentials| self.keyed(&credentials.0)),
        }
    }

    /// Shaped as a version 4 UUID, since some providers take no other kind.
    pub fn derive(&self, label: &str, checks: &Checks) -> Uuid {
        let label = blake3::hash(label.as_bytes());
        let credentials = checks.credentials.as_ref().map_or(&[][..], |it| it);
        let input = [&b"D"[..], label.as_bytes(), &checks.fingerprint, credentials].concat();
        uuid::Builder::from_random_bytes(self.keyed(&input)).into_uuid()
    }

    /// Hides a business key's digest from whoever lacks this key, and reveals it again.
    pub fn mask(&self, digest: &Digest) -> Digest {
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
