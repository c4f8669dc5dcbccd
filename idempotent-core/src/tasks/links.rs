//! What leads from a customer's key to the task that their request submitted.
//!
//! The task's key is derived from the request's record, which may expire long before the task. So an
//! entry of the index links the two names, for as long as the task is kept.

use std::future::ready;

use futures::TryStreamExt;

use super::{kind::Kind, submit::Submission};
use crate::{
    policy::DAY,
    records::{Records, entries::About},
    request::name::Hash,
    store::{
        Purpose, RecordId, StoreError,
        index::{Entry, Op, due_in},
    },
};

/// A request that submits more has them listed only so far.
pub(super) const MOST_PER_REQUEST: usize = 16;

/// It is written in the background. If that fails, only a search misses the task.
pub(super) fn add(kind: &Kind, task: &Submission) {
    let (Some(record), task) = (task.deriver, task.identity.key.id.hash()) else { return };
    let (records, keeper, ttl) = (kind.core.records.clone(), &kind.core.keeper, kind.policy.ttl);
    let entry = About::Link { record, task }.entry();
    let put = async move { _ = records.index().put(entry, due_in(ttl), Purpose::Other).await };
    keeper.runtime.spawn(keeper.errands.track_future(put));
}

/// The names of the tasks that the work with this record has submitted. Some may be gone.
pub(crate) async fn of(records: &Records, record: Hash) -> Result<Vec<String>, StoreError> {
    let first = About::Link { record, task: [0; 16] }.entry();
    let own =
        records.index().entries(first).try_take_while(|it| ready(Ok(it.0.ticket == first.ticket)));
    own.map_ok(|(link, _)| RecordId::from_hash(&records.prefix, link.hash).name())
        .try_collect()
        .await
}

/// Sees to a link that is due. If that fails, it comes due again.
pub(super) async fn look_after(records: &Records, link: Entry) -> Result<(), StoreError> {
    let left = match records.get(&RecordId::from_hash(&records.prefix, link.hash)).await {
        Ok(None) => return records.index().ask(Op::Remove(link), Purpose::Other).await.map(drop),
        Ok(Some(task)) => task.due_in().max(0),
        Err(error) if error.is_unreadable() => 0,
        Err(error) => return Err(error),
    };
    records.index().put(link, left.saturating_add(due_in(DAY)), Purpose::Other).await
}
