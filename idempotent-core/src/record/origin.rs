//! What an unfinished record says about its work, so that a person can find and settle it.

use std::time::{Duration, SystemTime};

use compact_str::CompactString;

use crate::{
    request::{id::Checks, value::Digest},
    wire::{Reader, put_bytes, put_number},
};

#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Origin {
    pub operation: CompactString,
    /// When the first attempt that is still in doubt began, in Unix milliseconds.
    pub started: u64,
    /// The identity of the business record, on both records of the work. Without a holder, only
    /// the half that is its name.
    pub business: Option<Box<Digest>>,
    /// Only where an unknown outcome waits for a person.
    pub holder: Option<Box<Holder>>,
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

    pub(super) fn write(&self, out: &mut Vec<u8>) {
        put_number(out, self.started);
        put_bytes(out, self.operation.as_bytes());
        put_bytes(out, self.business.as_deref().map_or(&[], |it| it));
        if let Some(Holder { caller, key, checks }) = self.holder.as_deref() {
            put_bytes(out, caller.as_bytes());
            put_bytes(out, key.as_bytes());
            out.extend_from_slice(&checks.fingerprint);
            put_bytes(out, checks.credentials.as_ref().map_or(&[], |it| it));
        }
    }

    pub(super) fn read(mut field: Reader<'_>) -> Option<Self> {
        let (started, operation) = (field.number()?, field.text()?.into());
        let business = field.bytes()?.try_into().ok().map(Box::new);
        let mut holder = || {
            let (caller, key) = (field.text()?.into(), field.text()?.into());
            let (fingerprint, credentials) = (field.array()?, field.bytes()?.try_into().ok());
            Some(Box::new(Holder { caller, key, checks: Checks { fingerprint, credentials } }))
        };
        Some(Self { operation, started, business, holder: holder() })
    }
}
