//! How a store call fails.

use std::{error::Error, fmt, time::Duration};

use super::Stored;
use crate::{
    Refusal, RefusalCode,
    record::{Glimpse, Record},
};

/// A store call that failed.
#[derive(Clone, Debug)]
pub struct StoreError {
    refusal: Refusal,
    pub(crate) may_have_landed: bool,
    /// Whether the store as a whole fails, as opposed to one record or one route.
    pub(crate) is_outage: bool,
    /// Whether the record is larger than the store takes.
    pub(crate) is_too_large: bool,
    /// Whether a claim had met a record before it failed, so that its key is in use.
    pub(crate) is_in_use: bool,
    /// Whether a claim was refused because the store may evict.
    pub(crate) is_eviction: bool,
    /// For an unreadable record that is not finished: its outline, and the time that it has left.
    pub(crate) outline: Option<Box<(Record, Duration)>>,
}

impl StoreError {
    /// The store did not answer, or answered with an error. A write may have been applied.
    #[cold]
    pub fn unavailable(cause: impl Into<Box<dyn Error + Send + Sync>>) -> Self {
        let cause = anyhow::Error::from_boxed(cause.into());
        let refusal = Refusal::caused(RefusalCode::StoreUnavailable, cause);
        Self { may_have_landed: true, is_outage: true, ..Self::refusing(refusal) }
    }

    /// The store holds something that is not a record.
    pub fn unreadable(cause: impl Into<Box<dyn Error + Send + Sync>>) -> Self {
        let cause = anyhow::Error::from_boxed(cause.into());
        Self::refusing(Refusal::caused(RefusalCode::RecordUnreadable, cause))
    }

    /// Says that the call changed nothing and never will, as when it was not sent. The engine
    /// then has no claim to take back.
    #[must_use]
    #[cold]
    pub fn unapplied(self) -> Self {
        Self { may_have_landed: false, ..self }
    }

    /// For a call of which an earlier try may have written.
    pub(crate) fn perhaps_applied(self) -> Self {
        Self { may_have_landed: true, ..self }
    }

    /// For a call that needed a second round to read the record that it met.
    pub(crate) fn in_use(self) -> Self {
        Self { is_in_use: true, ..self }
    }

    #[cold]
    pub(crate) fn late(limit: Duration) -> Self {
        Self::unavailable(format!("the store did not answer within {limit:?}"))
    }

    /// The store refuses every call until a person mends a setting.
    pub(crate) fn misconfigured(fix: impl Into<String>) -> Self {
        Self { is_outage: true, ..Self::refusing(Refusal::not_configured(fix)) }
    }

    /// For a claim or a takeover. It is no outage, so the work does not
    /// run unprotected instead.
    pub(super) fn evicting(store: &str, mend: &str) -> Self {
        let fix = format!(
            "{store} may evict records, and their keys would run again: \
             {mend}, or accept that with `allow_eviction()`"
        );
        Self { is_eviction: true, ..Self::refusing(Refusal::not_configured(fix)) }
    }

    /// A refused `claim` still finds another attempt's record, so that a finished key replays.
    pub(super) fn unless_found(
        self,
        found: Option<Stored>,
        claim: &Record,
    ) -> Result<Option<Stored>, Self> {
        found.filter(|it| it.record.revision != claim.revision).map(Some).ok_or(self)
    }

    #[cfg(feature = "memcached")]
    pub(crate) fn too_large(fix: &str) -> Self {
        Self { is_too_large: true, ..Self::refusing(Refusal::not_configured(fix)) }
    }

    #[cold]
    pub(crate) fn refusing(refusal: Refusal) -> Self {
        Self {
            refusal,
            may_have_landed: false,
            is_outage: false,
            is_too_large: false,
            is_in_use: false,
            is_eviction: false,
            outline: None,
        }
    }

    /// Notes what can still be told from the unreadable record's bytes.
    pub(crate) fn about(self, bytes: &[u8]) -> Self {
        Self { outline: Glimpse::outline(bytes).map(|it| Box::new((it, Duration::MAX))), ..self }
    }

    /// Notes how long the unreadable record has left, which may show that its lease has lapsed.
    pub(crate) fn expiring_in(mut self, left: Duration) -> Self {
        self.outline.iter_mut().for_each(|outline| outline.1 = left);
        self
    }

    pub(crate) fn code(&self) -> RefusalCode {
        self.refusal.code()
    }
}

impl fmt::Display for StoreError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.refusal.cause() {
            Some(cause) => write!(f, "{cause:#}"),
            None => self.refusal.fmt(f),
        }
    }
}

impl Error for StoreError {}

impl From<StoreError> for Refusal {
    fn from(error: StoreError) -> Self {
        error.refusal
    }
}
