//! Naming a key from outside its own request.

use std::fmt;

use compact_str::CompactString;
use serde::Serialize;

use crate::{
    Refusal, RefusalCode,
    record::Revision,
    request::{
        key::Key,
        name::Hash,
        source::Source,
        value::{Caller, Digest, business_key_of},
    },
    store::RecordId,
};

/// Names a key from outside its own request.
///
/// A route's operation is its method and pattern, such as `POST /api/orders/{id}`, unless it
/// declares a name or a former route.
#[derive(Clone)]
pub struct Lookup {
    named: Named,
    caller: Result<Caller, Refusal>,
    /// If set, it settles only the outcome that had this revision when it was listed.
    pub(crate) listed: Option<Revision>,
}

#[derive(Clone)]
enum Named {
    Key { operation: CompactString, key: Result<Key, Refusal> },
    BusinessKey { operation: CompactString, digest: Result<Option<Digest>, Refusal> },
    Name(String),
    Hash(Hash),
}

pub(crate) fn key_of(value: impl Serialize) -> Result<Key, Refusal> {
    Key::from_value(&value)?.ok_or_else(|| Refusal::new(RefusalCode::KeyMissing))
}

impl Lookup {
    /// The key `key` of `operation`, where no caller is declared or keys are shared.
    pub fn new(operation: impl Into<String>, key: impl Serialize) -> Self {
        Self::of(Named::Key { operation: operation.into().into(), key: key_of(key) })
    }

    fn of(named: Named) -> Self {
        Self { named, caller: Ok(Caller::default()), listed: None }
    }

    /// The business key `value` of `operation`. Its record outlives those of the keys that it
    /// came under, so this finds work that a key no longer leads to.
    pub fn business_key(operation: impl Into<String>, value: impl Serialize) -> Self {
        let (operation, digest) = (operation.into().into(), business_key_of(&value));
        Self::of(Named::BusinessKey { operation, digest })
    }

    /// The record with this name, as the log shows it: `idem:GvYpKVwezFpEZbuOwz5cRA`.
    pub fn record(name: impl Into<String>) -> Self {
        Self::of(Named::Name(name.into()))
    }

    /// Whose key it is: the value that the route's `caller` gives. `7` and `"7"` differ.
    #[must_use]
    pub fn caller(mut self, caller: impl Serialize) -> Self {
        self.caller = Caller::from_value(&caller);
        self
    }

    /// For only the outcome that this record had at this revision.
    pub(crate) fn as_listed(record: Hash, revision: Revision) -> Self {
        Self { listed: Some(revision), ..Self::of(Named::Hash(record)) }
    }

    pub(crate) fn id(&self, prefix: &str) -> Result<RecordId, Refusal> {
        match self.named.clone() {
            Named::Key { operation, key } => {
                Ok(RecordId::new(prefix, operation, self.caller.clone()?, key?))
            }
            Named::BusinessKey { operation, digest } => {
                let digest = digest?.ok_or_else(|| Refusal::new(RefusalCode::KeyMissing))?;
                let caller = self.caller.clone()?;
                Ok(RecordId::of(
                    prefix,
                    Source::of_business_key(prefix, operation, caller, &digest),
                ))
            }
            Named::Name(name) => RecordId::from_name(prefix, name.trim()).ok_or_else(|| {
                let detail = "This is not the name of one of this service's records.";
                Refusal::explained(RefusalCode::KeyInvalid, detail)
            }),
            Named::Hash(hash) => Ok(RecordId::from_hash(prefix, hash)),
        }
    }
}

impl fmt::Debug for Lookup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut shown = f.debug_struct("Lookup");
        if let Named::Key { operation, .. } | Named::BusinessKey { operation, .. } = &self.named {
            shown.field("operation", operation);
        }
        shown.finish_non_exhaustive()
    }
}
