//! Who has an attempt's connection, and how its lease is renewed meanwhile.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::{
    Refusal,
    records::Extras,
    records::{Records, write::Write},
    store::{Action, Purpose, StoreError, Stored, Transactions, postgres::transaction::Open},
};

/// Where an attempt's transaction is.
#[derive(Default)]
pub(crate) struct Slot {
    holder: Mutex<Holding>,
    /// Read by each renewal that changes the record. The transaction begins after those, since one
    /// that came after its snapshot would fail the commit.
    pub renewing: tokio::sync::RwLock<()>,
    /// Told of the commit, if that adds a task.
    pub poller: Mutex<Option<Arc<Notify>>>,
}

#[derive(Default)]
pub(crate) enum Holding {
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
        matches!(*self.holder.lock(), Holding::Lent | Holding::Returned(_))
    }

    pub fn roll_back(&self) {
        self.swap(Holding::Nobody);
    }

    /// While the transaction is open, the lease is renewed beside the record.
    pub async fn renew(&self, records: &Records, write: &Write) -> Result<bool, StoreError> {
        // It never waits: whoever has the lock is beginning the transaction, and may be blocked.
        let renewing = self.renewing.try_read();
        let id = &write.id;
        let Some((record, keep)) = write.new.as_ref().filter(|_| self.has_begun()) else {
            return write.send(records, Purpose::Renewal).await;
        };
        drop(renewing);
        if let Some(moving) = records.moving() {
            let other = moving.sides[usize::from(records.store.transactions().is_none())];
            let renew = Action::Replace(write.expected, record, *keep);
            let call =
                |action| records.call_on(other, id, action, Purpose::Renewal, Extras::default());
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

    pub fn swap(&self, holder: Holding) -> Holding {
        std::mem::replace(&mut self.holder.lock(), holder)
    }
}

pub(crate) fn transactions(records: &Records) -> Result<&Transactions, Refusal> {
    let fix = "a `Transaction` needs a `PostgresStore` as the store";
    let old = || records.moving()?.sides[0].store.transactions();
    records.store.transactions().or_else(old).ok_or_else(|| Refusal::not_configured(fix))
}
