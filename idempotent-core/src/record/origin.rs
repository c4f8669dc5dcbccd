//! What an unfinished record says about its work, so that a person can find and settle it.

use std::time::{Duration, SystemTime};

use compact_str::CompactString;

use crate::{
    request::{checks::Checks, name::Hash, source::Secret, value::Digest},
    wire::{Reader, put_bytes, put_number},
};

#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Origin {
    pub operation: CompactString,
    /// When the first attempt that is still in doubt began, in Unix milliseconds.
    pub started: u64,
    /// On both records of work that has a business key.
    pub business: Option<Box<BusinessRecord>>,
    /// Only where an unknown outcome waits for a person.
    pub holder: Option<Box<Holder>>,
}

/// How much an origin tells of the business key's record.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum BusinessRecord {
    Named(Hash),
    /// Beside a holder, so that a person can be given the derived keys.
    Known(Secret),
}

impl BusinessRecord {
    pub fn hash(&self) -> Hash {
        match self {
            Self::Named(hash) => *hash,
            Self::Known(secret) => secret.hash(),
        }
    }

    /// A name is stored as a secret whose second half is zeros.
    fn to_bytes(self) -> Digest {
        match self {
            Self::Named(hash) => std::array::from_fn(|at| hash.get(at).copied().unwrap_or(0)),
            Self::Known(secret) => secret.0,
        }
    }

    fn from_bytes(bytes: Digest) -> Self {
        let secret = Secret(bytes);
        if bytes.ends_with(&[0; 16]) { Self::Named(secret.hash()) } else { Self::Known(secret) }
    }
}

#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Holder {
    /// As JSON, or empty if none is declared.
    pub caller: String,
    pub key: String,
    /// The authority's, which derived keys rest on.
    pub checks: Checks,
}

impl Origin {
    pub fn started_at(&self) -> Option<SystemTime> {
        SystemTime::UNIX_EPOCH.checked_add(Duration::from_millis(self.started))
    }

    /// What a freed key keeps of it: when its work began, which tells its receipts from earlier ones.
    pub fn of_freed_key(&self) -> Self {
        Self {
            operation: self.operation.clone(),
            started: self.started,
            business: None,
            holder: None,
        }
    }

    pub(super) fn write(&self, out: &mut Vec<u8>) {
        put_number(out, self.started);
        put_bytes(out, self.operation.as_bytes());
        let business = self.business.as_ref().map(|it| it.to_bytes());
        put_bytes(out, business.as_ref().map_or(&[], |it| it));
        if let Some(Holder { caller, key, checks }) = self.holder.as_deref() {
            put_bytes(out, caller.as_bytes());
            put_bytes(out, key.as_bytes());
            out.extend_from_slice(&checks.fingerprint);
            put_bytes(out, checks.credentials.as_ref().map_or(&[], |it| it));
        }
    }

    pub(super) fn read(mut field: Reader<'_>) -> Option<Self> {
        let (started, operation) = (field.number()?, field.text()?.into());
        let business = field.bytes()?.try_into().ok().map(BusinessRecord::from_bytes).map(Box::new);
        let mut holder = || {
            let (caller, key) = (field.text()?.into(), field.text()?.into());
            let (fingerprint, credentials) = (field.array()?, field.bytes()?.try_into().ok());
            Some(Box::new(Holder { caller, key, checks: Checks { fingerprint, credentials } }))
        };
        Some(Self { operation, started, business, holder: holder() })
    }
}
