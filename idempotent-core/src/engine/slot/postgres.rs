//! Who has an attempt's connection, and how its lease is renewed meanwhile.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::{
    records::{Records, transactions, write::Write},
    store::{Purpose, StoreError, postgres::transaction::Open},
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
        if !self.has_begun() {
            return write.send(records, Purpose::Renewal).await;
        }
        drop(renewing);
        transactions::renew(records, write).await
    }

    pub fn swap(&self, holder: Holding) -> Holding {
        std::mem::replace(&mut self.holder.lock(), holder)
    }
}
