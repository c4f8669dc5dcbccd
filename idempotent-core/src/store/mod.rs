//! Where records are kept, and what it takes to write a store of your own.
//!
//! A store makes no decisions. It keeps [`Record`]s until they expire, and changes them
//! atomically on a condition. The `testing` feature has the suite that a store must pass.

#[cfg(feature = "aspnet")]
pub(crate) mod aspnet;
pub(crate) mod memory;
#[cfg(feature = "postgres")]
pub(crate) mod postgres;
pub(crate) mod redis;

use std::{any::Any, error::Error, fmt, time::Duration};

pub use async_trait::async_trait;

use crate::{Refusal, RefusalCode, record::State};
pub use crate::{
    identity::RecordId,
    record::{Record, Revision},
};

/// Keeps records. Implement it with [`macro@async_trait`].
///
/// Each call is atomic, and an expired record counts as absent. The engine may repeat a call or
/// drop it half-way, and puts its own time limit on it.
#[async_trait]
pub trait Store: Any + Send + Sync {
    /// Reads a record.
    async fn get(&self, id: &RecordId) -> Result<Option<Stored>, StoreError>;

    /// Writes `record`, to expire after `keep`, if there is none. Otherwise returns the one that
    /// is there, and leaves it and its expiry alone.
    async fn insert(
        &self,
        id: &RecordId,
        record: &Record,
        keep: Duration,
    ) -> Result<Option<Stored>, StoreError>;

    /// Writes `record`, to expire after `keep`, if there is one whose revision `expected`
    /// [covers](Revision::covers). Returns whether it did.
    async fn replace(
        &self,
        id: &RecordId,
        expected: Revision,
        record: &Record,
        keep: Duration,
    ) -> Result<bool, StoreError>;

    /// Deletes the record if `expected` [covers](Revision::covers) its revision. With `None`,
    /// deletes whatever is there, even if it is unreadable. Returns whether it did.
    async fn delete(&self, id: &RecordId, expected: Option<Revision>) -> Result<bool, StoreError>;

    /// Checks that the store answers.
    async fn ping(&self) -> Result<(), StoreError>;
}

/// Fails a call that takes longer than `limit`.
pub(crate) async fn within<T>(
    limit: Duration,
    call: impl Future<Output = Result<T, StoreError>>,
) -> Result<T, StoreError> {
    tokio::time::timeout(limit, call).await.unwrap_or_else(|_| {
        Err(StoreError::unavailable(format!("the store did not answer within {limit:?}")))
    })
}

/// A record as a store found it.
#[derive(Clone, Debug)]
pub struct Stored {
    pub(crate) record: Record,
    /// Read only for unfinished records.
    pub(crate) expires_in: Duration,
}

impl Stored {
    /// `expires_in` is the time that the record has left, by the store's own clock. Leases are
    /// measured with it, so that the clocks of the service's machines do not matter.
    pub fn new(record: Record, expires_in: Duration) -> Self {
        Self { record, expires_in }
    }

    /// The record.
    pub fn record(&self) -> &Record {
        &self.record
    }

    /// Whether an owner holds a lease on it.
    pub(crate) fn is_live(&self) -> bool {
        self.record.state == State::Running && self.expires_in > self.record.retention
    }

    /// Whether its last attempt died or ended without a known outcome.
    pub(crate) fn is_unknown(&self) -> bool {
        matches!(self.record.state, State::Running | State::Unknown) && !self.is_live()
    }
}

/// A store call that failed.
#[derive(Clone, Debug)]
pub struct StoreError {
    refusal: Refusal,
    pub(crate) may_have_landed: bool,
}

impl StoreError {
    /// The store did not answer, or answered with an error. A write may have been applied.
    pub fn unavailable(cause: impl Into<Box<dyn Error + Send + Sync>>) -> Self {
        let cause = anyhow::Error::from_boxed(cause.into());
        Self {
            refusal: Refusal::caused(RefusalCode::StoreUnavailable, cause),
            may_have_landed: true,
        }
    }

    /// The store holds something that is not a record.
    pub fn unreadable(cause: impl Into<Box<dyn Error + Send + Sync>>) -> Self {
        let cause = anyhow::Error::from_boxed(cause.into());
        Self::refusing(Refusal::caused(RefusalCode::RecordUnreadable, cause))
    }

    pub(crate) fn refusing(refusal: Refusal) -> Self {
        Self { refusal, may_have_landed: false }
    }

    /// Notes that the call is known to have changed nothing.
    pub(crate) fn unapplied(self) -> Self {
        Self::refusing(self.refusal)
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
