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
pub mod index;
mod listing;
#[cfg(feature = "memcached")]
pub(crate) mod memcached;
pub(crate) mod memory;
mod names;
#[cfg(feature = "postgres")]
pub(crate) mod postgres;
#[cfg(feature = "redis")]
pub(crate) mod redis;
#[cfg(test)]
pub(crate) mod samples;
mod stored;
#[cfg(feature = "tls")]
mod tls;

use std::{any::type_name, time::Duration};

pub use async_trait::async_trait;

#[cfg(feature = "postgres")]
pub use self::postgres::transaction::Transactions;
pub use self::{
    call::{Action, Call, Reply},
    error::StoreError,
    listing::{Listed, Listing},
    stored::Stored,
};
pub(crate) use self::{
    call::{Purpose, Terms, within},
    error::Fault,
    listing::Wanted,
    stored::{Expiry, Owner},
};
pub use crate::{
    record::{Record, Revision},
    request::id::RecordId,
};

/// Keeps records. Implement it with [`macro@async_trait`].
///
/// The engine reads and writes through [`call`](Self::call) alone. `get`, `insert`, `replace` and
/// `delete` are short ways to make one. A store that keeps no index may implement those four in its
/// place, and is then given each call through them.
///
/// Each call is atomic, and an expired record counts as absent. The engine may repeat a call or
/// drop it half-way, and puts its own time limit on it. Renewals and retried saves come from a
/// thread and a runtime of the library's own, so a call must not need its first caller's runtime.
/// It must not block either.
///
/// Answer a call on the index with [`Reply::no_index`], unless you need tasks or the history. Add `list`
/// for the dashboard. Mark an error [`unapplied`](StoreError::unapplied) if the call changed nothing, which
/// spares the engine an undo.
///
/// A store that wraps another forwards `call`, `ping`, `list` and `transactions`. If it has only the four
/// short methods, `submit` is `not-configured`, and neither `allow_eviction()` nor the priority of running
/// work reaches the inner store.
#[async_trait]
pub trait Store: Send + Sync + 'static {
    /// Does what the call's [`Action`] says.
    async fn call(&self, call: Call<'_>) -> Result<Reply, StoreError> {
        let (id, own) = (call.id, type_name::<Self>());
        if call.made_by == Some(own) {
            let method = call.action.name();
            let fix = format!("the store `{own}` must implement `call` or `{method}`");
            return Err(StoreError::misconfigured(fix));
        }
        Ok(match call.action {
            Action::Get => Reply::found(self.get(id).await?),
            Action::Insert(record, keep) => Reply::found(self.insert(id, record, keep).await?),
            Action::Replace(expected, record, keep) => {
                Reply::changed(self.replace(id, expected, record, keep).await?)
            }
            Action::Delete(expected) => Reply::changed(self.delete(id, expected).await?),
            Action::Index(_) => Reply::no_index(),
        })
    }

    /// Checks that the store answers.
    async fn ping(&self) -> Result<(), StoreError>;

    /// [`Action::Get`].
    async fn get(&self, id: &RecordId) -> Result<Option<Stored>, StoreError> {
        Ok(self.call(Call::made_by::<Self>(id, Action::Get)).await?.found)
    }

    /// [`Action::Insert`]. Returns the record that was there instead.
    async fn insert(
        &self,
        id: &RecordId,
        record: &Record,
        keep: Duration,
    ) -> Result<Option<Stored>, StoreError> {
        Ok(self.call(Call::made_by::<Self>(id, Action::Insert(record, keep))).await?.found)
    }

    /// [`Action::Replace`]. Returns whether it did.
    async fn replace(
        &self,
        id: &RecordId,
        expected: Revision,
        record: &Record,
        keep: Duration,
    ) -> Result<bool, StoreError> {
        let replace = Action::Replace(expected, record, keep);
        Ok(self.call(Call::made_by::<Self>(id, replace)).await?.changed)
    }

    /// [`Action::Delete`]. Returns whether it did.
    async fn delete(&self, id: &RecordId, expected: Option<Revision>) -> Result<bool, StoreError> {
        Ok(self.call(Call::made_by::<Self>(id, Action::Delete(expected))).await?.changed)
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
