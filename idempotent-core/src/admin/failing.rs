//! Tasks that fail and will be tried again: finding them, and trying them now.

use std::future::ready;

use futures::{TryStreamExt, stream::BoxStream};
use uuid::Uuid;

use super::{
    Admin,
    describe::{READS_AT_ONCE, Seen, read_each},
    history::{Event, EventKind, Intent},
    status::Unfinished,
};
use crate::{
    Refusal,
    records::{
        Records,
        entries::{FAILING, entry_of_failing},
        lookup::Lookup,
    },
    store::{
        Purpose, RecordId, StoreError, Stored,
        index::{Entry, Op},
    },
    tasks::decide::{hurried, is_failing},
};

/// It also clears away the entries of those that have recovered.
pub(crate) fn all(records: &Records) -> BoxStream<'_, Result<Seen, StoreError>> {
    read_each(records.index().entries(Entry::first_of(FAILING)), move |(entry, _)| async move {
        let id = RecordId::from_hash(&records.prefix, entry.hash);
        let is_still = |it: &Stored| {
            is_failing(&it.record) && entry_of_failing(&id, &it.record) == Some(entry)
        };
        let found = match records.get(&id).await {
            Err(error) if error.is_unreadable() => return Ok(Some(Seen::Unreadable)),
            found => found?,
        };
        let Some(task) = found.filter(is_still) else {
            let _ = records.index().ask(Op::Remove(entry), Purpose::Other).await;
            return Ok(None);
        };
        Ok(Unfinished::of(&id, &task).map(Seen::task))
    })
}

/// Returns false if the task waits for no next try.
async fn hurry(records: &Records, id: &RecordId) -> Result<bool, StoreError> {
    let Some(found) = records.get(id).await? else { return Ok(false) };
    let Some(new) = hurried(&found) else { return Ok(false) };
    let keep = new.retention;
    let is_hurried = records.swap(id, &found.record, &new, keep).await?;
    if is_hurried {
        records.index().file(id, &Stored::new(new, keep)).await?;
    }
    Ok(is_hurried)
}

/// Gives the key of its event, or `None` if nothing was changed.
pub(crate) async fn retry_now(admin: &Admin, lookup: &Lookup) -> Result<Option<Uuid>, Refusal> {
    admin.records.check_open().await?;
    let (id, key) = (lookup.id(&admin.records.prefix)?, Uuid::new_v4());
    let Some(task) = admin.records.get(&id).await?.as_ref().and_then(hurried) else {
        return Ok(None);
    };
    let operation = task.origin.map(|origin| origin.operation.into());
    let event = Event { record: Some(id.name()), operation, ..admin.actor.event(EventKind::Retry) };
    let intent = Intent::write(admin, key, event, &[id.hash()]).await?;
    if !hurry(&admin.records, &id).await? {
        intent.withdraw().await?;
        return Ok(None);
    }
    admin.log(&id, EventKind::Retry, "brought a task's next try forward");
    intent.end(true, 0).await;
    Ok(Some(key))
}

/// The same for each failing task, or each of one name, as one event. Gives how many it changed.
pub(crate) async fn retry_all_now(admin: &Admin, name: Option<&str>) -> Result<u64, Refusal> {
    let records = &*admin.records;
    admin.records.check_open().await?;
    let event = Event { operation: name.map(Into::into), ..admin.actor.event(EventKind::Retry) };
    let intent = Intent::write(admin, Uuid::new_v4(), event, &[]).await?;
    let hurried = all(records).map_ok(|seen| async move {
        match seen {
            Seen::Task(task) if name.is_none() || task.operation() == name => {
                hurry(records, &task.id).await
            }
            _ => Ok(false),
        }
    });
    let add = |count, is_hurried| ready(Ok(count + u64::from(is_hurried)));
    let count = hurried.try_buffer_unordered(READS_AT_ONCE).try_fold(0, add).await?;
    tracing::info!(
        staff = admin.actor.who.as_str(),
        action = "retry",
        count,
        "brought tasks forward"
    );
    intent.end(true, 0).await;
    Ok(count)
}
