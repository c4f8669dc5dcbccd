//! The name under which a store keeps a record.

use base64::{Engine as _, engine::general_purpose::URL_SAFE_NO_PAD};
use compact_str::CompactString;
use smallvec::SmallVec;

/// The part of a record's name that follows the prefix.
pub(crate) type Hash = [u8; 16];

/// A prefix, a colon and a hash. It tells nothing of whose record it is.
pub(super) struct Name {
    pub prefix: CompactString,
    pub hash: Hash,
    /// Written out once, since each call to the store needs it.
    pub text: SmallVec<[u8; 32]>,
}

impl Name {
    pub fn new(prefix: &str, hash: Hash) -> Self {
        let mut text = SmallVec::from_slice(prefix.as_bytes());
        let mut rest = [b':'; 23];
        // 16 bytes always fit the 22 characters after the colon.
        let _ = URL_SAFE_NO_PAD.encode_slice(hash, &mut rest[1..]);
        text.extend_from_slice(&rest);
        Self { prefix: prefix.into(), hash, text }
    }

    /// `None` if it is not the name of a record under this prefix.
    pub fn parse(prefix: &str, text: &str) -> Option<Self> {
        let hash = URL_SAFE_NO_PAD.decode(text.strip_prefix(prefix)?.strip_prefix(':')?).ok()?;
        Some(Self::new(prefix, hash.try_into().ok()?))
    }
}
