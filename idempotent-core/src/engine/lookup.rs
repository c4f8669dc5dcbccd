//! Naming a key from outside its own request.

use std::fmt;

use compact_str::CompactString;
use serde::Serialize;

use crate::{
    Refusal, RefusalCode,
    request::{
        id::Hash,
        key::Key,
        value::{Caller, Digest, business_key_of},
    },
    store::{RecordId, Revision},
};

/// Names a key from outside its own request.
///
/// A route's operation is its method and pattern, such as `POST /api/orders/{id}`, unless it
/// declares a name or a former route.
#[derive(Clone)]
pub struct Lookup {
    pub(super) operation: CompactString,
    pub(super) key: Result<Key, Refusal>,
    pub(super) caller: Result<Caller, Refusal>,
    business_key: Option<Result<Option<Digest>, Refusal>>,
    name: Option<String>,
    hash: Option<Hash>,
    /// If set, it settles only the outcome that had this revision when it was listed.
    pub(super) listed: Option<Revision>,
}

pub(super) fn key_of(value: impl Serialize) -> Result<Key, Refusal> {
    Key::from_value(&value)?.ok_or_else(|| Refusal::new(RefusalCode::KeyMissing))
}

impl Lookup {
    /// The key `key` of `operation`, where no caller is declared or keys are shared.
    pub fn new(operation: impl Into<String>, key: impl Serialize) -> Self {
        let key = key_of(key);
        let (operation, caller) = (operation.into().into(), Ok(Caller::default()));
        Self { operation, key, caller, business_key: None, name: None, hash: None, listed: None }
    }

    /// The business key `value` of `operation`. Its record outlives those of the keys that it
    /// came under, so this finds work that a key no longer leads to.
    pub fn business_key(operation: impl Into<String>, value: impl Serialize) -> Self {
        Self { business_key: Some(business_key_of(&value)), ..Self::new(operation, "unused") }
    }

    /// The record with this name, as the log shows it: `idem:GvYpKVwezFpEZbuOwz5cRA`.
    pub fn record(name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..Self::new("", "unused") }
    }

    /// Whose key it is: the value that the route's `caller` gives. `7` and `"7"` differ.
    #[must_use]
    pub fn caller(mut self, caller: impl Serialize) -> Self {
        self.caller = Caller::from_value(&caller);
        self
    }

    /// The lookup of the entry that gave this mark.
    #[doc(hidden)]
    pub fn from_mark(mark: &str) -> Option<Self> {
        let (revision, hash) =
            mark.split_once('@').filter(|it| (it.0.len(), it.1.len()) == (24, 32))?;
        let [revision, hash] = [revision, hash].map(|hex| u128::from_str_radix(hex, 16).ok());
        let listed = Some(Revision { token: (revision? >> 32) as u64, sequence: revision? as u32 });
        Some(Self { hash: Some(hash?.to_be_bytes()), listed, ..Self::new("", "unused") })
    }

    /// This lookup, for only the outcome that `listed` is for.
    #[doc(hidden)]
    #[must_use]
    pub fn fenced_by(self, listed: &Self) -> Self {
        Self { listed: listed.listed, ..self }
    }

    pub(super) fn id(&self, prefix: &str) -> Result<RecordId, Refusal> {
        if let Some(hash) = self.hash {
            return Ok(RecordId::from_hash(prefix, hash));
        }
        if let Some(name) = &self.name {
            let detail = "This is not the name of one of this service's records.";
            let id = RecordId::from_name(prefix, name.trim());
            return id.ok_or_else(|| Refusal::explained(RefusalCode::KeyInvalid, detail));
        }
        let Self { operation, key, caller, business_key, .. } = self.clone();
        let id = RecordId::new(prefix, operation, caller?, key?);
        match business_key.transpose()? {
            None => Ok(id),
            Some(Some(digest)) => Ok(id.business(&digest)),
            Some(None) => Err(Refusal::new(RefusalCode::KeyMissing)),
        }
    }
}

impl fmt::Debug for Lookup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lookup").field("operation", &self.operation).finish_non_exhaustive()
    }
}
