//! A task that is submitted by running work, its *parent*.
//!
//! A parent's next attempt submits the task again. So the task must be known for a repeat whatever
//! its input, and its result must be there however long the parent was held.

use std::{sync::Arc, time::Duration};

use uuid::Uuid;

use super::{decide::Sameness, links};
use crate::{
    engine::{current, lease::Lease},
    policy::{DAY, FOR_PARENT, Policy},
    record::Remark,
    records::{Records, entries::entry_for},
    request::{Target, name::Hash},
    store::{
        Action, Purpose, RecordId, StoreError, Stored,
        index::{Entry, due_in},
    },
};

const UUID_BYTES: usize = 36;

/// How often an unfinished parent is looked at, once its child's TTL is over.
pub(crate) const LOOK_EVERY: Duration = Duration::from_secs(60);

/// The attempts within which a submit is made, the innermost first.
pub(crate) struct Parents(Vec<Arc<Lease>>);

impl Parents {
    pub fn current() -> Self {
        Self(current::leases())
    }

    /// If the key is one that a parent has derived, gives the task that parent's credentials.
    pub fn adopt(&self, task: &mut Target) -> Sameness {
        let key = task.id.key().unwrap_or_default().as_bytes();
        let parts = key.windows(UUID_BYTES).filter_map(|part| Uuid::try_parse_ascii(part).ok());
        let parts = Vec::from_iter(parts);
        for parent in &self.0 {
            let live = &mut *parent.live.lock();
            if !parts.iter().any(|part| live.derived.contains(part)) {
                continue;
            }
            task.marks.credentials = parent.credentials();
            // Two inputs in one attempt are two pieces of work that were given one label.
            let first = live.submitted.entry(task.id.hash()).or_insert(task.checks);
            if *first == task.checks {
                return Sameness::ByKey;
            }
            live.has_label_clash = true;
            return Sameness::ByInput;
        }
        Sameness::ByInput
    }

    /// The record of the request or job that has derived a task's key.
    pub fn deriver_of(&self, task: &Target) -> Option<Hash> {
        let has_submitted = |parent: &&Arc<Lease>| {
            let submitted = &parent.live.lock().submitted;
            submitted.contains_key(&task.id.hash()) && submitted.len() <= links::MOST_PER_REQUEST
        };
        let parent = self.0.iter().filter(|parent| !parent.is_task()).find(has_submitted)?;
        Some(parent.identity.as_ref()?.key.id.hash())
    }

    /// The record of a parent that may make another attempt once the task's TTL is over.
    pub fn outlasting(&self, policy: &Policy) -> Option<Hash> {
        let parent = self.0.iter().max_by_key(|parent| parent.retention())?;
        let (id, _) = parent.claimed().next()?;
        (parent.retention() > policy.ttl / 2).then(|| id.hash())
    }

    /// How long ago the parent was submitted, if it is a task.
    pub fn age_of_task(&self) -> Option<Duration> {
        let (_, claim) = self.0.iter().find(|parent| parent.is_task())?.claimed().next()?;
        Some(claim.origin.as_ref()?.started_at()?.elapsed().unwrap_or_default())
    }
}

/// Sees to a child's result, or a signal, whose entry is due. If that fails, the entry comes due again.
pub(crate) async fn look_after(records: &Records, entry: Entry) -> Result<(), StoreError> {
    let id = RecordId::from_hash(&records.prefix, entry.hash);
    let found = records.get(&id).await?;
    let own = found.as_ref().filter(|it| entry_for(&id, &it.record) == Some(entry));
    let Some((child, parent_name)) = own.and_then(|it| Some((it, it.record.parent?))) else {
        return records.index().refile(entry, &id, found.as_ref()).await;
    };
    let parent = match records.get(&RecordId::from_hash(&records.prefix, parent_name)).await {
        Err(error) if error.is_unreadable() => Stored::outline_in(&error),
        parent => parent?,
    };
    let revision = child.record.revision;
    // A parent that waits needs nothing before its time.
    if let Some(left) = parent.as_ref().filter(|it| it.record.wait().is_some()).map(Stored::due_in)
    {
        let next_look = left.clamp(due_in(LOOK_EVERY), due_in(DAY / 2));
        records.index().put(entry, next_look, Purpose::Other).await?;
    }
    match parent.map(|it| it.record.response().is_some()) {
        // A released key leaves no record, and its client retries when it likes. So the child stays
        // for about a day after its parent was last seen unfinished.
        Some(false) if child.due_in() > due_in(DAY / 24 * 23) => Ok(()),
        Some(false) => {
            let keep = Action::Replace(revision, &child.record, DAY + FOR_PARENT);
            records.call(&id, keep, Purpose::Other, None).await.map(drop)
        }
        None if child.due_in() > 0 => records.index().refile(entry, &id, Some(child)).await,
        Some(true) | None => {
            let delete = Action::Delete(Some(revision));
            if records.call(&id, delete, Purpose::Other, None).await?.changed {
                if child.record.remark == Some(Remark::Signal) {
                    let task = RecordId::from_hash(&records.prefix, parent_name);
                    tracing::warn!(record = ?task, "a signal has expired, and no task has taken it");
                }
                records.index().refile(entry, &id, None).await?;
            }
            Ok(())
        }
    }
}
