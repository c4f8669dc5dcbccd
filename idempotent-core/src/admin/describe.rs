//! From a name or an entry of the index to what a person is shown.

use futures::{
    Stream, StreamExt, TryStreamExt,
    future::try_join_all,
    stream::{self, BoxStream},
};

use super::status::Unfinished;
use crate::{
    record::{Kind, State, holders_id},
    records::{
        Records,
        entries::{HOLDS, OVERDUE, entry_for},
        overdue,
    },
    store::{
        Fault, Purpose, RecordId, StoreError, Stored,
        index::{Entry, Op},
    },
};

/// How many of a listing's records are read at once.
pub(crate) const READS_AT_ONCE: usize = 16;

pub(crate) type Described<'a> = BoxStream<'a, Result<Unfinished, StoreError>>;

/// What an entry of a list of tasks leads to.
pub(crate) enum Seen {
    Task(Box<Unfinished>),
    /// Another server may have its encryption key, so its entry stays.
    Unreadable,
}

impl Seen {
    pub fn task(task: Unfinished) -> Self {
        Self::Task(Box::new(task))
    }
}

/// Reads each item, a few at a time. No read is under way between entries, since it would keep its
/// connection from the consumer.
pub(crate) fn read_each<'a, T: Send + 'a, U: Send + 'a, F>(
    items: impl Stream<Item = Result<T, StoreError>> + Send + 'a,
    read: impl Fn(T) -> F + Send + 'a,
) -> BoxStream<'a, Result<U, StoreError>>
where
    F: Future<Output = Result<Option<U>, StoreError>> + Send + 'a,
{
    let groups = items.try_chunks(READS_AT_ONCE).map_err(|error| error.1);
    let read =
        groups.and_then(move |items| try_join_all(Vec::from_iter(items.into_iter().map(&read))));
    read.map_ok(|all| stream::iter(all.into_iter().flatten().map(Ok))).try_flatten().boxed()
}

/// The business record that is the authority for a key's record, if it can be worked out.
pub(crate) fn business_of(id: &RecordId, stored: &Stored) -> Option<RecordId> {
    let link = stored.record.business_key.as_ref()?;
    let (prefix, holder) = (id.prefix(), holders_id(id, &stored.record));
    Some(match id.source().or(holder.as_ref().and_then(RecordId::source)) {
        Some(key) => RecordId::of(prefix, key.business(prefix, &key.secret.mask(link))),
        None => {
            RecordId::from_hash(prefix, stored.record.origin.as_ref()?.business.as_ref()?.hash())
        }
    })
}

/// It also clears away the entries of attempts that have ended.
pub(crate) fn overdue_tasks(records: &Records) -> Described<'_> {
    read_each(records.index().entries(Entry::first_of(OVERDUE)), move |(entry, _)| async move {
        let id = RecordId::from_hash(&records.prefix, entry.hash);
        let found = match records.get(&id).await {
            // Its entry stays for the servers that can read it.
            Err(error) if error.is_unreadable() => return Ok(None),
            found => found?,
        };
        let is_same_attempt = |it: &Stored| {
            it.record.is_running() && overdue::entry_of_overdue(&id, &it.record) == entry
        };
        if !found.as_ref().is_some_and(is_same_attempt) {
            let _ = records.index().ask(Op::Remove(entry), Purpose::Other).await;
            return Ok(None);
        }
        Ok(describe(records, &id, Ok(found)).await?.filter(Unfinished::is_overdue))
    })
}

/// Reads an entry's record, and mends the entry if that is out of date.
pub(crate) async fn look_at(
    records: &Records,
    entry: Entry,
) -> Result<Option<Unfinished>, StoreError> {
    let id = RecordId::from_hash(&records.prefix, entry.hash);
    mend_and_describe(records, entry, records.get(&id).await).await
}

/// As [`look_at`], for an entry of a list of tasks.
pub(crate) async fn look_at_task(
    records: &Records,
    entry: Entry,
) -> Result<Option<Seen>, StoreError> {
    match records.get(&RecordId::from_hash(&records.prefix, entry.hash)).await {
        Err(error) if error.is_unreadable() => Ok(Some(Seen::Unreadable)),
        read => Ok(mend_and_describe(records, entry, read).await?.map(Seen::task)),
    }
}

async fn mend_and_describe(
    records: &Records,
    entry: Entry,
    mut read: Result<Option<Stored>, StoreError>,
) -> Result<Option<Unfinished>, StoreError> {
    let id = RecordId::from_hash(&records.prefix, entry.hash);
    match &mut read {
        Ok(found) if found.as_ref().and_then(|it| entry_for(&id, &it.record)) != Some(entry) => {
            let _ = records.index().refile(entry, &id, found.as_ref()).await;
        }
        // It may be a task that no server can open.
        Err(StoreError { fault: Fault::Unreadable(Some(outline)), .. }) if entry.list == HOLDS => {
            outline.record.hold = true;
            outline.record.state =
                if outline.record.is_running() { State::Running } else { State::Unknown };
        }
        _ => {}
    }
    describe(records, &id, read).await
}

pub(crate) async fn describe(
    records: &Records,
    id: &RecordId,
    read: Result<Option<Stored>, StoreError>,
) -> Result<Option<Unfinished>, StoreError> {
    // A held key must be counted, even if it can be shown only by its name.
    let own = match &read {
        Err(error) if error.outline().is_some_and(|it| it.is_dated) => Stored::outline_in(error),
        _ => readable(id, read)?,
    };
    let Some(mut own) = own.filter(|it| it.record.kind() == Kind::Work) else { return Ok(None) };
    overdue::look_up(records, &mut own).await?;
    let id = &records.full_id(id, &own).unwrap_or_else(|| id.clone());
    let Some(entry) = Unfinished::of(id, &own) else { return Ok(None) };
    // Where there is a business record, it stands for the work.
    let Some(business) = business_of(id, &own) else { return Ok(Some(entry)) };
    let business = readable(id, records.get(&business).await)?;
    Ok(business.is_none_or(|it| it.record.state == State::Released).then_some(entry))
}

/// One record that cannot be read must not hide the others.
fn readable(
    id: &RecordId,
    read: Result<Option<Stored>, StoreError>,
) -> Result<Option<Stored>, StoreError> {
    match read {
        Err(error) if error.is_unreadable() => {
            tracing::error!(record = ?id, cause = error.to_string(), "skipped an unreadable record");
            Ok(None)
        }
        read => read,
    }
}
