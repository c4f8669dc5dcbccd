//! A record's name, with what it was made from where that is known.

use std::{fmt, sync::Arc};

use compact_str::CompactString;

use super::{
    key::Key,
    name::{Hash, Name},
    source::Source,
    value::Caller,
};

/// What a record belongs to: a prefix, an operation, a caller and a key.
///
/// Only its [`name`](Self::name) and prefix are always known. A record that was found by name has
/// an empty operation and caller, and no key. Its `Debug` shows only the name.
#[derive(Clone)]
pub struct RecordId(Arc<Parts>);

struct Parts {
    name: Name,
    source: Option<Source>,
}

impl RecordId {
    pub(crate) fn new(prefix: &str, operation: CompactString, caller: Caller, key: Key) -> Self {
        Self::of(prefix, Source::of_key(prefix, operation, caller, key))
    }

    pub(crate) fn of(prefix: &str, source: Source) -> Self {
        let name = Name::new(prefix, source.secret.hash());
        Self(Arc::new(Parts { name, source: Some(source) }))
    }

    /// A record that is known by its name alone.
    pub(crate) fn from_hash(prefix: &str, hash: Hash) -> Self {
        Self(Arc::new(Parts { name: Name::new(prefix, hash), source: None }))
    }

    /// `None` if it is not the name of a record under this prefix.
    pub(crate) fn from_name(prefix: &str, name: &str) -> Option<Self> {
        Some(Self(Arc::new(Parts { name: Name::parse(prefix, name)?, source: None })))
    }

    /// The service's prefix.
    pub fn prefix(&self) -> &str {
        &self.0.name.prefix
    }

    /// The operation, such as `POST /api/orders`.
    pub fn operation(&self) -> &str {
        self.source().map_or("", |source| &source.operation)
    }

    /// A stable text for the caller. Empty where none is declared, or keys are shared.
    pub fn caller(&self) -> &str {
        self.source().map_or("", |source| source.caller.name())
    }

    /// The key, with a GUID in lower case and hyphenated. `None` for a business key's record.
    pub fn key(&self) -> Option<&str> {
        self.source()?.key.as_ref().map(Key::as_str)
    }

    /// The prefix, a colon and a 128-bit hash of the whole identity. It holds no client's text.
    pub fn name(&self) -> String {
        String::from_utf8_lossy(self.name_bytes()).into_owned()
    }

    pub(crate) fn name_bytes(&self) -> &[u8] {
        &self.0.name.text
    }

    pub(crate) fn hash(&self) -> Hash {
        self.0.name.hash
    }

    /// `None` for a record that was found by name.
    pub(crate) fn source(&self) -> Option<&Source> {
        self.0.source.as_ref()
    }

    pub(crate) fn is_only_a_name(&self) -> bool {
        self.source().is_none()
    }

    pub(crate) fn caller_json(&self) -> &str {
        self.source().map_or("", |source| source.caller.json())
    }

    #[cfg(feature = "aspnet")]
    pub(crate) fn guid(&self) -> Option<&str> {
        self.source()?.key.as_ref().filter(|key| key.is_guid()).map(Key::as_str)
    }
}

impl fmt::Debug for RecordId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(str::from_utf8(self.name_bytes()).unwrap_or_default())
    }
}
