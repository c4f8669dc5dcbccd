//! Work whose writes commit together with its stored result.

use std::{any::Any, fmt};

use sqlx::PgConnection;

use super::{
    Engine,
    attempt::Attempt,
    claim::{Claim, Verdict},
    writes::{Change, Pending, Purpose, Write, lost_lease},
};
use crate::{
    Disposition, PostgresStore, Refusal, RefusalCode, record::State, store::postgres::Open,
};

/// Where an attempt's transaction is.
#[derive(Default)]
pub(super) enum Slot {
    #[default]
    Unused,
    Lent,
    Returned(Box<Open>),
}

impl Slot {
    pub fn is_used(&self) -> bool {
        !matches!(self, Self::Unused)
    }
}

/// A PostgreSQL transaction that commits together with the attempt's result, or not at all.
///
/// It commits if the work succeeds, and rolls back otherwise. Never commit it yourself, and let
/// it go before the work returns. It cannot be combined with steps, because a saved step would
/// outlive the rollback of its writes.
pub struct Transaction {
    attempt: Attempt,
    open: Option<Box<Open>>,
}

impl Attempt {
    /// This attempt's transaction. It needs a [`PostgresStore`], and begins on first use.
    pub fn transaction(&self) -> Transaction {
        Transaction { attempt: self.clone(), open: None }
    }
}

impl Transaction {
    /// The connection to run queries on.
    ///
    /// # Errors
    /// `store-unavailable` if the pool gives no connection. `not-configured` if the store is not
    /// a [`PostgresStore`], or the attempt has steps or another open handle.
    pub async fn connection(&mut self) -> Result<&mut PgConnection, Refusal> {
        let open = match self.open.take() {
            Some(open) => open,
            None => self.borrow().await?,
        };
        Ok(self.open.insert(open).connection())
    }

    async fn borrow(&self) -> Result<Box<Open>, Refusal> {
        let shared = &self.attempt.0;
        let store = shared.engine.postgres()?;
        // `on_store_error = "run"` must not let writes commit without their record.
        if shared.wants.is_some() && shared.lease.is_none() {
            return Err(Refusal::new(RefusalCode::StoreUnavailable));
        }
        {
            let mut progress = shared.progress.lock();
            if progress.closed {
                return Err(Refusal::new(RefusalCode::InProgress));
            }
            if !progress.visited.is_empty() {
                return Err(no_steps());
            }
            match std::mem::replace(&mut progress.transaction, Slot::Lent) {
                Slot::Unused => {}
                Slot::Lent => return Err(still_lent()),
                Slot::Returned(open) => return Ok(open),
            }
        }
        let begun = store.begin().await;
        Ok(Box::new(begun.inspect_err(|_| shared.progress.lock().transaction = Slot::Unused)?))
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

pub(super) fn no_steps() -> Refusal {
    Refusal::not_configured("use steps or the transaction in one handler, not both")
}

fn still_lent() -> Refusal {
    Refusal::not_configured("take one `Transaction`, and do not keep it past the handler's end")
}

impl Engine {
    /// The store, if it can give transactions.
    #[doc(hidden)]
    pub fn postgres(&self) -> Result<&PostgresStore, Refusal> {
        let store: &dyn Any = self.store();
        store.downcast_ref().ok_or_else(|| {
            Refusal::not_configured("a `Transaction` needs a `PostgresStore` as the store")
        })
    }
}

impl Claim {
    pub(super) async fn finish_transaction(
        mut self,
        verdict: Verdict,
        succeeded: bool,
    ) -> Result<(), Refusal> {
        let slot = std::mem::take(&mut self.attempt().0.progress.lock().transaction);
        // An error that is merely remembered may have left the writes half done.
        let commits = succeeded || self.disposition() == Some(Disposition::Store);
        let refusal = match (slot, verdict) {
            (slot, verdict) if !commits => {
                drop(slot);
                self.save(verdict).await;
                return Ok(());
            }
            (Slot::Returned(open), Verdict::Store(response)) => {
                match self.commit(*open, State::Finished(response)).await {
                    Ok(follower) => {
                        self.close(Verdict::Free);
                        let engine = &self.attempt().0.engine;
                        Pending::new(engine, Purpose::Save, [follower, None]).flush().await;
                        return Ok(());
                    }
                    Err(refusal) => refusal,
                }
            }
            (Slot::Returned(_), _) => Refusal::not_configured(
                "a success that is not stored rolls its transaction back: do not overrule it",
            ),
            _ => still_lent(),
        };
        // Dropping the claim marks it unknown in the background, for a store that may be down.
        Err(refusal)
    }

    /// Commits the work's writes and the authority's record. Returns the write that follows.
    async fn commit(&self, open: Open, state: State) -> Result<Option<Write>, Refusal> {
        let shared = &self.attempt().0;
        let [authority, follower] = {
            let mut progress = shared.progress.lock();
            let writes = self.attempt().writes(&mut progress, Some(state));
            // A COMMIT without a reply may have landed. The write that reports the failure gets
            // the same sequence number, so that only one of the two can stand.
            progress.sequence = progress.sequence.saturating_sub(1);
            writes
        };
        let save = authority.as_ref().and_then(|write| match &write.change {
            Change::Put(record, keep) => Some((&write.id, write.expected, record, *keep)),
            _ => None,
        });
        if shared.engine.call("commit", open.commit(save, shared.engine.store_timeout)).await? {
            return Ok(follower);
        }
        if let Some(write) = &authority {
            lost_lease(&write.id, "commit");
        }
        Err(Refusal::new(RefusalCode::InProgress))
    }
}
