//! Work whose writes commit with its stored result.

use std::{fmt, sync::Arc};

use sqlx::PgConnection;
use tokio::sync::Notify;

use crate::{
    Disposition, Refusal, RefusalCode,
    engine::{
        attempt::Attempt,
        current,
        decide::{Ending, Fate, Trail},
        guard::LeaseGuard,
        lease::{Lease, Phase},
        slot::{Holding, Slot},
    },
    record::{Response, State},
    records::{Records, transactions},
    store::{StoreError, Transactions, postgres::transaction::Open},
};

/// A PostgreSQL transaction that commits together with the attempt's result, or not at all.
///
/// It commits if the work succeeds, and rolls back otherwise. Never commit it yourself, and let
/// it go before the work returns. Steps may come before it begins, but not after.
pub struct Transaction {
    pub(crate) attempt: Attempt,
    open: Option<Box<Open>>,
}

fn still_lent() -> Refusal {
    Refusal::not_configured("take one `Transaction`, and do not keep it past the handler's end")
}

/// A task must hold no connection while it waits for another, which may need one.
pub(crate) fn free_connection_to_wait() -> Result<(), StoreError> {
    for task in current::leases().into_iter().filter(|lease| lease.is_task()) {
        if task.transaction.has_begun() {
            let fix = "a task must `wait` for another before its own transaction begins";
            return Err(StoreError::refusing(Refusal::not_configured(fix)));
        }
        task.transaction.roll_back();
    }
    Ok(())
}

async fn begin(lease: &Lease, transactions: &Transactions) -> Result<Box<Open>, StoreError> {
    let limit = lease.records.terms.limit;
    if lease.is_task() {
        let turn = Box::pin(transactions.reserve_for_task(limit));
        return lease.watch.in_queue(turn).await.map(Box::new);
    }
    transactions.reserve(limit).await.map(Box::new)
}

/// Sets a connection aside, where failing to get one would hold the key.
pub(crate) async fn reserve(lease: &Lease) -> Result<(), Refusal> {
    let transactions = transactions::of(&lease.records)?;
    if lease.policy.holds() && lease.is_protected() {
        lease.transaction.swap(Holding::Reserved(begin(lease, transactions).await?));
    }
    Ok(())
}

/// Returns a connection that was set aside and is not needed.
pub(crate) fn release(lease: &Lease) {
    if !lease.transaction.has_begun() {
        lease.transaction.roll_back();
    }
}

/// Whether the work's end is a commit. An error that is merely remembered may have left its writes
/// half done.
pub(crate) fn commits(lease: &Lease, ending: Ending) -> bool {
    let is_overruled = || lease.live.lock().overruled == Some(Disposition::Store);
    let has_returned = !matches!(ending, Ending::Vanished | Ending::Paused);
    lease.transaction.has_begun() && (ending == Ending::Succeeded || has_returned && is_overruled())
}

/// Commits the work's writes together with the authority's record. If that fails, the refusal
/// must replace the work's own result.
pub(crate) async fn commit(
    mut guard: LeaseGuard,
    fate: Fate,
    result: Option<Response>,
) -> Result<(), Refusal> {
    let (lease, records) = (&guard.lease, &guard.lease.records);
    let Holding::Returned(open) = lease.transaction.swap(Holding::Lent) else {
        return Err(still_lent());
    };
    if fate != Fate::Store {
        let fix = "a success that is not stored rolls its transaction back: do not overrule it";
        return Err(Refusal::not_configured(fix));
    }
    let reaches_every_copy = transactions::reach_every_copy(records);
    if !reaches_every_copy {
        lease.make_sure("commit").await?;
    }
    // A COMMIT without a reply may have landed. The write that reports the failure gets the
    // same sequence number, so that only one of the two can stand.
    let mut writes = lease.last_writes(result.map(State::Finished));
    let committed = transactions::commit(records, open, writes.first(), lease.last_purpose()).await;
    match committed.inspect_err(|error| lease.note_error(&error.to_string())) {
        Ok(true) => {
            if let Some(poller) = lease.transaction.poller.lock().take() {
                poller.notify_one();
            }
            if reaches_every_copy && !writes.is_empty() {
                lease.refile(&writes.remove(0));
            }
            guard.unsaved = Some(writes);
            guard.save().await;
            Ok(())
        }
        Ok(false) => {
            if let Some(authority) = writes.first() {
                lease.note_loss(&authority.id, "commit");
            }
            Err(Refusal::new(RefusalCode::InProgress))
        }
        // The keeper marks it unknown, so that the client does not wait for a failing store.
        Err(error) if error.may_have_landed => Err(error.into()),
        Err(error) => {
            // It is known to have rolled back, so only a step can leave a doubt.
            let is_in_doubt = lease.live.lock().steps.trail() == Trail::InDoubt;
            let fate = if is_in_doubt { Fate::Unknown } else { Fate::Free };
            guard.finish(fate, None).await;
            Err(error.into())
        }
    }
}

impl Attempt {
    /// This attempt's transaction. It needs a [`PostgresStore`](crate::PostgresStore), and begins
    /// on first use.
    pub fn transaction(&self) -> Transaction {
        Transaction { attempt: self.clone(), open: None }
    }
}

/// Frees the slot if the transaction fails to begin, or the wait for it is dropped.
struct Beginning<'a>(Option<&'a Slot>);

impl Drop for Beginning<'_> {
    fn drop(&mut self) {
        if let Some(slot) = self.0 {
            slot.roll_back();
        }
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
        let lease = self.attempt.lease.clone();
        let connection = async { Ok(self.open().await?.connection()?) };
        connection.await.map_err(|refusal| lease.interrupt(refusal))
    }

    async fn open(&mut self) -> Result<&mut Open, Refusal> {
        let open = match self.open.take() {
            Some(open) => open,
            None => self.borrow().await?,
        };
        Ok(self.open.insert(open))
    }

    /// The open transaction, for a task that is kept in `records` and picked up by `poller`.
    pub(crate) async fn for_task(
        &mut self,
        records: &Records,
        poller: &Arc<Notify>,
    ) -> Result<&mut Open, Refusal> {
        let lease = &self.attempt.lease;
        transactions::check_takes_tasks(records, &lease.records)?;
        *lease.transaction.poller.lock() = Some(poller.clone());
        self.open().await
    }

    async fn borrow(&self) -> Result<Box<Open>, Refusal> {
        let lease = &*self.attempt.lease;
        let transactions = transactions::of(&lease.records)?;
        // `on_store_error = "run"` must not let writes commit without their record.
        if lease.identity.is_some() && !lease.is_protected() {
            return Err(Refusal::new(RefusalCode::StoreUnavailable));
        }
        let reserved = {
            let live = lease.live.lock();
            if live.phase != Phase::Running {
                return Err(Refusal::new(RefusalCode::InProgress));
            }
            if live.steps.has_one_under_way() || live.pause.is_called() {
                return Err(Refusal::not_configured(
                    "begin the transaction after the steps and waits end",
                ));
            }
            match lease.transaction.swap(Holding::Lent) {
                Holding::Nobody => None,
                Holding::Reserved(open) => Some(open),
                Holding::Lent => return Err(still_lent()),
                Holding::Returned(open) => return Ok(open),
            }
        };
        let mut beginning = Beginning(Some(&lease.transaction));
        drop(lease.transaction.renewing.write().await);
        let open = match reserved {
            Some(open) => open,
            None => begin(lease, transactions).await?,
        };
        beginning.0 = None;
        Ok(open)
    }
}

impl AsMut<Self> for Transaction {
    fn as_mut(&mut self) -> &mut Self {
        self
    }
}

impl Drop for Transaction {
    fn drop(&mut self) {
        // Once the attempt has ended, this rolls it back.
        let lease = &self.attempt.lease;
        if let Some(open) = self.open.take().filter(|_| lease.transaction.has_begun()) {
            lease.transaction.swap(Holding::Returned(open));
        }
    }
}

impl fmt::Debug for Transaction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transaction").finish_non_exhaustive()
    }
}
