//! Work that is alive and makes no progress.
//!
//! Its owner says so in a *notice*: a record of the library's own, named by the attempt and the
//! number of its steps. So progress outdates a notice with no further write. The work's own record
//! cannot say it, because that must not change while a transaction is open.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::{Records, entries::About, own};
use crate::{
    record::Record,
    store::{Action, Owner, Purpose, RecordId, StoreError, Stored, index::Entry},
};

/// How often overdue work renews its lease, and so learns whether a person has ended it.
pub(crate) const RENEW_EVERY: Duration = Duration::from_secs(1);
/// A notice is written this often, and is kept for much longer.
pub(crate) const TELL_EVERY: Duration = Duration::from_secs(60);
const KEEP: Duration = Duration::from_secs(3600);

/// An owner that is blocked or cut off cannot say that it has stopped.
const STOP_WITHIN: Duration = Duration::from_secs(10);
const STOP_PAUSE: Duration = Duration::from_millis(100);

pub(crate) struct Notice(RecordId);

impl PartialEq for Notice {
    fn eq(&self, other: &Self) -> bool {
        self.0.hash() == other.0.hash()
    }
}

impl Notice {
    /// For the attempt that wrote `record`, once it has finished this many steps.
    pub fn of(records: &Records, record: &Record, steps: usize) -> Result<Self, StoreError> {
        let (token, steps) = (record.revision.token.to_be_bytes(), (steps as u64).to_be_bytes());
        own::id(records, own::key(records, &[b"overdue", &token, &steps])).map(Self)
    }

    pub async fn post(&self, records: &Records) -> Result<(), StoreError> {
        own::change(records, &self.0, KEEP, |_| Some(())).await.map(drop)
    }

    /// Tells whoever has ended the work that it has stopped.
    pub async fn take_down(&self, records: &Records) -> Result<(), StoreError> {
        let Some(posted) = records.get(&self.0).await? else { return Ok(()) };
        let delete = Action::Delete(Some(posted.record.revision));
        records.call(&self.0, delete, Purpose::Other, None).await.map(drop)
    }

    async fn is_posted(&self, records: &Records) -> Result<bool, StoreError> {
        match records.get(&self.0).await {
            // That it is there is all that it says.
            Err(error) if error.is_unreadable() => Ok(true),
            found => Ok(found?.is_some()),
        }
    }

    pub async fn until_taken_down(&self, records: &Records) -> Result<(), StoreError> {
        let start = Instant::now();
        while start.elapsed() < STOP_WITHIN && self.is_posted(records).await? {
            sleep(STOP_PAUSE).await;
        }
        Ok(())
    }
}

/// Work that holds is in the index already. A task needs this entry to be listed with it.
pub(crate) fn entry_of_overdue(id: &RecordId, task: &Record) -> Entry {
    About::Overdue { token: task.revision.token, record: id.hash() }.entry()
}

/// Finds out whether a record's owner has said that it is overdue.
pub(crate) async fn look_up(records: &Records, found: &mut Stored) -> Result<(), StoreError> {
    let record = &*found.record;
    if found.is_live()
        && (record.hold || record.task.is_some())
        && Notice::of(records, record, record.finished_steps().count())?.is_posted(records).await?
    {
        found.owner = Owner::Overdue;
    }
    Ok(())
}
