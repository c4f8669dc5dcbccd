//! Work whose writes commit together with its stored result.

use std::fmt;

use sqlx::PgConnection;

use super::{attempt::Attempt, lease::Lease, records::Records, slot::Slot};
use crate::{
    Refusal, RefusalCode,
    store::{Transactions, postgres::transaction::Open},
};

/// A PostgreSQL transaction that commits together with the attempt's result, or not at all.
///
/// It commits if the work succeeds, and rolls back otherwise. Never commit it yourself, and let
/// it go before the work returns. Steps may come before it begins, but not after.
pub struct Transaction {
    attempt: Attempt,
    open: Option<Box<Open>>,
}

pub(super) fn of(records: &Records) -> Result<&Transactions, Refusal> {
    records.store.transactions().ok_or_else(|| {
        Refusal::not_configured("a `Transaction` needs a `PostgresStore` as the store")
    })
}

impl Attempt {
    /// This attempt's transaction. It needs a [`PostgresStore`](crate::PostgresStore), and begins
    /// on first use.
    pub fn transaction(&self) -> Transaction {
        Transaction { attempt: self.clone(), open: None }
    }

    /// Sets a connection aside for the transaction, where failing to get one would hold the key.
    #[doc(hidden)]
    pub async fn reserve_connection(&self) -> Result<(), Refusal> {
        let transactions = of(&self.0.writer.records)?;
        if self.0.policy.holds() && self.0.is_protected() {
            let open = transactions.reserve(self.0.writer.records.scope.timeout).await?;
            self.0.progress.lock().transaction = Slot::Reserved(Box::new(open));
        }
        Ok(())
    }

    /// Returns a connection that was set aside and is not needed.
    #[doc(hidden)]
    pub fn release_connection(&self) {
        let slot = &mut self.0.progress.lock().transaction;
        if !slot.has_begun() {
            *slot = Slot::Unused;
        }
    }
}

/// Frees the slot if the transaction fails to begin, or the wait for it is dropped.
struct Beginning<'a>(Option<&'a Lease>);

impl Drop for Beginning<'_> {
    fn drop(&mut self) {
        self.0.inspect(|lease| lease.progress.lock().transaction = Slot::Unused);
    }
}

impl Transaction {
    /// The connection to run queries on.
    ///
    /// # Errors
    /// `store-unavailable` if the pool gives no connection. `not-configured` if the store is not
    /// a [`PostgresStore`](crate::PostgresStore), a step is under way, or the attempt has another
    /// open handle.
    pub async fn connection(&mut self) -> Result<&mut PgConnection, Refusal> {
        let open = match self.open.take() {
            Some(open) => open,
            None => self.borrow().await?,
        };
        Ok(self.open.insert(open).connection()?)
    }

    async fn borrow(&self) -> Result<Box<Open>, Refusal> {
        let lease = &*self.attempt.0;
        let transactions = of(&lease.writer.records)?;
        // `on_store_error = "run"` must not let writes commit without their record.
        if lease.identity.is_some() && !lease.is_protected() {
            return Err(Refusal::new(RefusalCode::StoreUnavailable));
        }
        let reserved = {
            let mut progress = lease.progress.lock();
            if progress.is_over {
                return Err(Refusal::new(RefusalCode::InProgress));
            }
            if progress.steps.has_one_under_way() {
                return Err(Refusal::not_configured("begin the transaction after the steps end"));
            }
            match std::mem::replace(&mut progress.transaction, Slot::Lent) {
                Slot::Unused => None,
                Slot::Reserved(open) => Some(open),
                Slot::Lent => return Err(Slot::still_lent()),
                Slot::Returned(open) => return Ok(open),
            }
        };
        let mut beginning = Beginning(Some(lease));
        // A renewal that changed the record after the transaction's snapshot would fail the
        // commit. Later ones leave the record alone.
        drop(lease.writing.lock().await);
        let open = match reserved {
            Some(open) => open,
            None => Box::new(transactions.reserve(lease.writer.records.scope.timeout).await?),
        };
        beginning.0 = None;
        Ok(open)
    }
}

impl Drop for Transaction {
    fn drop(&mut self) {
        if let Some(open) = self.open.take() {
            self.attempt.0.progress.lock().transaction = Slot::Returned(open);
        }
    }
}

impl fmt::Debug for Transaction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transaction").finish_non_exhaustive()
    }
}
