//! All that a `Transaction` adds to the engine: work whose writes commit with its stored result.

use std::{fmt, sync::Arc};

use parking_lot::Mutex;
use sqlx::PgConnection;
use tokio::sync::Notify;

use super::{
    attempt::Attempt,
    decide::{self, Ending, Fate},
    lease::{Lease, Phase, Tenure, lost_lease},
    records::Records,
    write::Write,
};
use crate::{
    Refusal, RefusalCode,
    record::{Response, State},
    store::{Action, Purpose, StoreError, Stored, Transactions, postgres::transaction::Open},
};

/// A PostgreSQL transaction that commits together with the attempt's result, or not at all.
///
/// It commits if the work succeeds, and rolls back otherwise. Never commit it yourself, and let
/// it go before the work returns. Steps may come before it begins, but not after.
pub struct Transaction {
    attempt: Attempt,
    open: Option<Box<Open>>,
}

/// Where an attempt's transaction is.
#[derive(Default)]
pub(super) struct Slot {
    holder: Mutex<Holder>,
    /// Read by each renewal that changes the record. The transaction begins after those, since one
    /// that came after its snapshot would fail the commit.
    renewing: tokio::sync::RwLock<()>,
    /// Told of the commit, if that adds a task.
    poller: Mutex<Option<Arc<Notify>>>,
}

#[derive(Default)]
enum Holder {
    #[default]
    Nobody,
    /// A connection is set aside, and the work has not asked for it.
    Reserved(Box<Open>),
    /// A `Transaction` or the commit has it.
    Lent,
    Returned(Box<Open>),
}

impl Slot {
    pub fn has_begun(&self) -> bool {
        matches!(*self.holder.lock(), Holder::Lent | Holder::Returned(_))
    }

    pub fn roll_back(&self) {
        self.swap(Holder::Nobody);
    }

    fn swap(&self, holder: Holder) -> Holder {
        std::mem::replace(&mut self.holder.lock(), holder)
    }
}

fn still_lent() -> Refusal {
    Refusal::not_configured("take one `Transaction`, and do not keep it past the handler's end")
}

pub(super) fn transactions(records: &Records) -> Result<&Transactions, Refusal> {
    let fix = "a `Transaction` needs a `PostgresStore` as the store";
    let old = || records.old.as_ref()?.store.transactions();
    records.store.transactions().or_else(old).ok_or_else(|| Refusal::not_configured(fix))
}

impl Lease {
    /// While the transaction is open, the lease is renewed beside the record.
    pub(super) async fn renew_authority(&self, write: &Write) -> Result<bool, StoreError> {
        // It never waits: whoever has the lock is beginning the transaction, and may be blocked.
        let renewing = self.transaction.renewing.try_read();
        let (records, id) = (&self.records, &write.id);
        let Some((record, keep)) = write.new.as_ref().filter(|_| self.transaction.has_begun())
        else {
            return write.send(records, Purpose::Renewal).await;
        };
        drop(renewing);
        if let Some(moving) = records.moving() {
            let other = moving.sides[usize::from(records.store.transactions().is_none())];
            let renew = Action::Replace(write.expected, record, *keep);
            let call = |action| records.call_on(other, id, action, Purpose::Renewal, None);
            let is_anothers = |it: Stored| it.record.revision.token != write.expected.token;
            if !call(renew).await?.changed
                && call(Action::Get).await?.found.is_some_and(is_anothers)
            {
                return Ok(false);
            }
        }
        let transactions = transactions(records).map_err(StoreError::refusing)?;
        records
            .timed("replace", transactions.renew(id, write.expected, *keep, records.terms.limit))
            .await
    }

    /// Whether the work's end is a commit.
    pub(super) fn commits(&self, ending: Ending) -> bool {
        self.transaction.has_begun() && decide::commits(ending, self.progress.lock().overruled)
    }
}

impl Tenure {
    /// Commits the work's writes together with the authority's record. If that fails, the refusal
    /// must replace the work's own result.
    pub(super) async fn commit(
        mut self,
        fate: Fate,
        result: Option<Response>,
    ) -> Result<(), Refusal> {
        let (lease, records) = (&self.lease, &self.lease.records);
        let Holder::Returned(open) = lease.transaction.swap(Holder::Lent) else {
            return Err(still_lent());
        };
        if fate != Fate::Store {
            let fix = "a success that is not stored rolls its transaction back: do not overrule it";
            return Err(Refusal::not_configured(fix));
        }
        // The commit is fenced in only one of two stores.
        if records.old.is_some() {
            lease.make_sure("commit").await?;
        }
        // A COMMIT without a reply may have landed. The write that reports the failure gets the
        // same sequence number, so that only one of the two can stand.
        let mut writes = lease.last_writes(result.map(State::Finished)).into_iter();
        let (authority, sealed) = (writes.next(), &mut None);
        let mut save = None;
        if let Some(Write { id, expected, new: Some((record, keep)), .. }) = &authority {
            *sealed = records.seal(id, record)?;
            save = Some((id, *expected, sealed.as_deref().unwrap_or(record), *keep));
        }
        let committed = records.timed("commit", open.commit(save)).await;
        match committed.inspect_err(|error| lease.note_error(&error.to_string())) {
            Ok(true) => {
                lease.transaction.poller.lock().take().inspect(|poller| poller.notify_one());
                let mut authority = authority;
                authority.take_if(|_| records.old.is_none()).inspect(|it| lease.refile(it));
                self.unsaved = Some(authority.into_iter().chain(writes).collect());
                self.save().await;
                Ok(())
            }
            Ok(false) => {
                authority.inspect(|write| lost_lease(&write.id, "commit"));
                Err(Refusal::new(RefusalCode::InProgress))
            }
            // The keeper marks it unknown, so that the client does not wait for a failing store.
            Err(error) if error.may_have_landed => Err(error.into()),
            Err(error) => {
                let fate = decide::on_rollback(lease.progress.lock().steps.trail());
                self.finish(fate, None).await;
                Err(error.into())
            }
        }
    }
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
        let transactions = transactions(&self.0.records)?;
        if self.0.policy.holds() && self.0.is_protected() {
            let open = transactions.reserve(self.0.records.terms.limit).await?;
            self.0.transaction.swap(Holder::Reserved(Box::new(open)));
        }
        Ok(())
    }

    /// Returns a connection that was set aside and is not needed.
    #[doc(hidden)]
    pub fn release_connection(&self) {
        if !self.0.transaction.has_begun() {
            self.0.transaction.roll_back();
        }
    }
}

/// Frees the slot if the transaction fails to begin, or the wait for it is dropped.
struct Beginning<'a>(Option<&'a Slot>);

impl Drop for Beginning<'_> {
    fn drop(&mut self) {
        self.0.inspect(|slot| slot.roll_back());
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
        Ok(self.open().await?.connection()?)
    }

    async fn open(&mut self) -> Result<&mut Open, Refusal> {
        let open = match self.open.take() {
            Some(open) => open,
            None => self.borrow().await?,
        };
        Ok(self.open.insert(open))
    }

    /// The open transaction, for a task that is kept in `records` and picked up by `poller`.
    pub(super) async fn for_task(
        &mut self,
        records: &Records,
        poller: &Arc<Notify>,
    ) -> Result<&mut Open, Refusal> {
        let lease = &self.attempt.0;
        if !std::ptr::eq(transactions(records)?, transactions(&lease.records)?) {
            return Err(Refusal::not_configured(
                "`submit_in` needs a transaction on the task's own store",
            ));
        }
        if records.store.transactions().is_none() {
            return Err(Refusal::not_configured(
                "`submit_in` would leave its task in the old store: use `submit`",
            ));
        }
        *lease.transaction.poller.lock() = Some(poller.clone());
        self.open().await
    }

    async fn borrow(&self) -> Result<Box<Open>, Refusal> {
        let lease = &*self.attempt.0;
        let transactions = transactions(&lease.records)?;
        // `on_store_error = "run"` must not let writes commit without their record.
        if lease.identity.is_some() && !lease.is_protected() {
            return Err(Refusal::new(RefusalCode::StoreUnavailable));
        }
        let reserved = {
            let progress = lease.progress.lock();
            if progress.phase != Phase::Running {
                return Err(Refusal::new(RefusalCode::InProgress));
            }
            if progress.steps.has_one_under_way() {
                return Err(Refusal::not_configured("begin the transaction after the steps end"));
            }
            match lease.transaction.swap(Holder::Lent) {
                Holder::Nobody => None,
                Holder::Reserved(open) => Some(open),
                Holder::Lent => return Err(still_lent()),
                Holder::Returned(open) => return Ok(open),
            }
        };
        let mut beginning = Beginning(Some(&lease.transaction));
        drop(lease.transaction.renewing.write().await);
        let open = match reserved {
            Some(open) => open,
            None => Box::new(transactions.reserve(lease.records.terms.limit).await?),
        };
        beginning.0 = None;
        Ok(open)
    }
}

impl Drop for Transaction {
    fn drop(&mut self) {
        // Once the attempt has ended, this rolls it back.
        let lease = &self.attempt.0;
        if let Some(open) = self.open.take().filter(|_| lease.transaction.has_begun()) {
            lease.transaction.swap(Holder::Returned(open));
        }
    }
}

impl fmt::Debug for Transaction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transaction").finish_non_exhaustive()
    }
}
