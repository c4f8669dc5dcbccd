//! Where records are kept, and what it takes to write a store of your own.
//!
//! A store makes no decisions. It keeps [`Record`]s until they expire, and changes them
//! atomically on a condition. The `testing` feature has the suite that a store must pass.

pub(crate) mod address;
#[cfg(feature = "aspnet")]
pub(crate) mod aspnet;
mod call;
pub(crate) mod connect;
mod error;
pub(crate) mod index;
mod listing;
#[cfg(feature = "memcached")]
pub(crate) mod memcached;
pub(crate) mod memory;
mod names;
#[cfg(feature = "postgres")]
pub(crate) mod postgres;
pub(crate) mod redis;
#[cfg(test)]
pub(crate) mod samples;
mod stored;
#[cfg(feature = "tls")]
mod tls;

use std::time::Duration;

pub use async_trait::async_trait;

#[cfg(feature = "postgres")]
pub use self::postgres::transaction::Transactions;
pub(crate) use self::{
    call::{Action, Purpose, Terms, plain_calls, within},
    error::Fault,
    listing::Wanted,
    stored::{Expiry, Owner},
};
pub use self::{
    call::{Call, Reply},
    error::StoreError,
    listing::{Listed, Listing},
    stored::Stored,
};
pub use crate::{
    record::{Record, Revision},
    request::id::RecordId,
};

/// Keeps records. Implement it with [`macro@async_trait`].
///
/// Each call is atomic, and an expired record counts as absent. The engine may repeat a call or
/// drop it half-way, and puts its own time limit on it. Renewals and retried saves come from a
/// thread and a runtime of the library's own, so a call must not need its first caller's runtime.
///
/// A store that wraps another should also forward the provided methods.
/// `#[deny(clippy::missing_trait_methods)]` finds one that it forgot.
#[async_trait]
pub trait Store: Send + Sync + 'static {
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

    /// How the engine calls the four methods on a record. The library's stores use what else the
    /// call says, such as that it is a renewal, or that the service allows eviction. They also keep
    /// their index through it. A store without one has no tasks, and is walked for its held keys.
    async fn call(&self, call: Call<'_>) -> Result<Reply, StoreError> {
        call.by_methods(self).await
    }

    /// Finds the records that `listing` [picks](Listing::pick), in any order and perhaps more
    /// than once. By default it says that the store cannot list.
    fn list<'a>(&'a self, listing: &'a Listing) -> Listed<'a> {
        let _ = listing;
        listing::cannot("this store cannot list its records: look each key up with `status`")
    }

    /// The transactions that commit together with this store's records. Default: none.
    #[cfg(feature = "postgres")]
    fn transactions(&self) -> Option<&Transactions> {
        None
    }
}
