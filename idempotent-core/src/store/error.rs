//! How a store call fails.

use std::{error::Error, fmt, time::Duration};

use crate::{
    Refusal, RefusalCode,
    record::{Glimpse, Record},
    runtime::NoThread,
};

/// A store call that failed.
#[derive(Clone, Debug)]
pub struct StoreError {
    pub(crate) fault: Fault,
    /// What a client and the log are told.
    refusal: Refusal,
    pub(crate) may_have_landed: bool,
    /// Whether a claim had met a record before it failed, so that its key is in use.
    pub(crate) is_in_use: bool,
}

/// What a store can say.
#[derive(Clone, Debug)]
pub(crate) enum Fault {
    /// It did not answer, or answered with an error that may pass.
    Unavailable,
    /// It refuses the call until a person mends a setting, such as a password or a user's rights.
    Misconfigured,
    /// It would take new work, and might lose it.
    MayLose,
    /// It has no index, or cannot list.
    Unsupported,
    /// It takes no record of this size.
    #[cfg_attr(not(feature = "memcached"), expect(dead_code))]
    TooLarge,
    /// It has no room for a record of this size just now.
    #[cfg_attr(not(feature = "memcached"), expect(dead_code))]
    NoRoomOfThisSize,
    /// What it holds is no record. With an outline, if that shows unfinished work.
    Unreadable(Option<Box<Outline>>),
    /// The store works, and this call may not be made. The refusal says why.
    Refused,
}

/// As much as an unreadable record's bytes tell.
#[derive(Clone, Debug)]
pub(crate) struct Outline {
    pub record: Record,
    pub expires_in: Duration,
    /// False if its retention is lost, without which nothing tells whether its lease has lapsed.
    pub is_dated: bool,
}

impl StoreError {
    #[cold]
    fn new(fault: Fault, refusal: Refusal) -> Self {
        Self { fault, refusal, may_have_landed: false, is_in_use: false }
    }

    /// The store did not answer, or answered with an error. A write may have been applied.
    #[cold]
    pub fn unavailable(cause: impl Into<Box<dyn Error + Send + Sync>>) -> Self {
        let cause = anyhow::Error::from_boxed(cause.into());
        let refusal = Refusal::caused(RefusalCode::StoreUnavailable, cause);
        Self::new(Fault::Unavailable, refusal).perhaps_applied()
    }

    /// The store holds something that is not a record.
    pub fn unreadable(cause: impl Into<Box<dyn Error + Send + Sync>>) -> Self {
        let cause = anyhow::Error::from_boxed(cause.into());
        Self::new(Fault::Unreadable(None), Refusal::caused(RefusalCode::RecordUnreadable, cause))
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

    pub(crate) fn misconfigured(fix: impl Into<String>) -> Self {
        Self::new(Fault::Misconfigured, Refusal::not_configured(fix))
    }

    pub(crate) fn unsupported(fix: impl Into<String>) -> Self {
        Self::new(Fault::Unsupported, Refusal::not_configured(fix))
    }

    pub(super) fn evicting(store: &str, mend: &str) -> Self {
        let fix = format!(
            "{store} may evict records, and their keys would run again: \
             {mend}, or accept that with `allow_eviction()`"
        );
        Self::new(Fault::MayLose, Refusal::not_configured(fix))
    }

    /// For a new task, on a Redis that keeps it only in one server's memory.
    pub(super) fn volatile() -> Self {
        let fix = "this Redis has neither an append-only file nor a replica, so a restart would lose \
                   accepted tasks: set `appendonly yes`, add a replica, or accept that with \
                   `allow_data_loss()`";
        Self::new(Fault::MayLose, Refusal::not_configured(fix))
    }

    #[cfg(feature = "memcached")]
    pub(crate) fn too_large(fix: &str) -> Self {
        Self::new(Fault::TooLarge, Refusal::not_configured(fix))
    }

    #[cold]
    pub(crate) fn refusing(refusal: Refusal) -> Self {
        let is_unreadable = refusal.code() == RefusalCode::RecordUnreadable;
        Self::new(if is_unreadable { Fault::Unreadable(None) } else { Fault::Refused }, refusal)
    }

    /// Notes what can still be told from the unreadable record's bytes.
    pub(crate) fn about(self, bytes: &[u8]) -> Self {
        let is_dated = Glimpse::of(bytes).is_some_and(|it| it.has_retention());
        let outline = |record| Box::new(Outline { record, expires_in: Duration::MAX, is_dated });
        Self { fault: Fault::Unreadable(Glimpse::outline(bytes).map(outline)), ..self }
    }

    /// Notes how long the unreadable record has left, which may show that its lease has lapsed.
    pub(crate) fn expiring_in(mut self, left: Duration) -> Self {
        if let Fault::Unreadable(Some(outline)) = &mut self.fault {
            outline.expires_in = left;
        }
        self
    }

    pub(crate) fn outline(&self) -> Option<&Outline> {
        if let Fault::Unreadable(outline) = &self.fault { outline.as_deref() } else { None }
    }

    pub(crate) fn code(&self) -> RefusalCode {
        self.refusal.code()
    }

    /// Whether the store as a whole fails, as opposed to one record or one route.
    pub(crate) fn is_outage(&self) -> bool {
        matches!(self.fault, Fault::Unavailable | Fault::Misconfigured | Fault::NoRoomOfThisSize)
    }

    /// Whether the store lacks an index or a listing, or this user the right to it.
    pub(crate) fn is_out_of_reach(&self) -> bool {
        matches!(self.fault, Fault::Unsupported | Fault::Misconfigured)
    }

    pub(crate) fn may_lose(&self) -> bool {
        matches!(self.fault, Fault::MayLose)
    }

    /// Whether a smaller record might be taken.
    pub(crate) fn is_too_large(&self) -> bool {
        matches!(self.fault, Fault::TooLarge | Fault::NoRoomOfThisSize)
    }

    pub(crate) fn is_unreadable(&self) -> bool {
        matches!(self.fault, Fault::Unreadable(_))
    }
}

impl From<NoThread> for StoreError {
    fn from(NoThread(cause): NoThread) -> Self {
        Self::unavailable(cause).unapplied()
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
