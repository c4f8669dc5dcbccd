//! Lists of unfinished work: all of it by a walk, and what needs a person from the index.

use std::{collections::HashSet, future::ready, time::Duration};

use futures::{
    Stream, StreamExt, TryFutureExt, TryStreamExt,
    future::try_join_all,
    stream::{self, BoxStream},
};

use super::{
    Engine,
    admin::business_of,
    index::{HOLDS, KINDS, kind},
    records::Records,
    status::Unfinished,
    sweep,
};
use crate::{
    RefusalCode,
    record::State,
    store::{
        Listing, RecordId, StoreError, Stored,
        index::{Entry, List, due_in},
    },
};

/// How many of a listing's records are read at once.
pub(super) const READS_AT_ONCE: usize = 16;

/// A task needs a person once it has been due for this long, and no server has taken its kind.
pub(super) const STRANDED_AFTER: Duration = Duration::from_secs(60);

pub(super) type Listed<'a> = BoxStream<'a, Result<Unfinished, StoreError>>;

pub(super) fn is_unreadable(error: &StoreError) -> bool {
    error.code() == RefusalCode::RecordUnreadable
}

/// Reads each item, a few at a time. No read is under way between entries, since it would keep its
/// connection from the consumer.
pub(super) fn read_each<'a, T: Send + 'a, U: Send + 'a, F>(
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

fn once_each(listed: Listed<'_>) -> Listed<'_> {
    let mut seen = HashSet::new();
    listed.try_filter(move |it| ready(seen.insert(it.id.hash()))).boxed()
}

pub(super) fn unfinished<'a>(records: &'a Records, listing: &'a Listing) -> Listed<'a> {
    once_each(read_each(records.list(listing), move |id| async move {
        describe(records, &id, records.get(&id).await).await
    }))
}

/// All work that holds or is stranded. Where there is no index, all that is unfinished.
pub(super) fn watched(engine: &Engine) -> Listed<'_> {
    let Engine { records, unfinished: listing, .. } = engine;
    let choose = async move {
        match sweep::at_least_once(records, &engine.keeper).await {
            Ok(()) => {}
            // A store that is full takes no entries, and is when a list is needed most.
            Err(error) if error.code() == RefusalCode::NotConfigured || !error.may_have_landed => {
                return Ok(unfinished(records, listing));
            }
            Err(error) => return Err(error),
        }
        let mut all = of_list(records, Entry::first_of(HOLDS));
        for (list, _) in kinds(engine).await?.into_iter().filter(|(_, is_taken)| !is_taken) {
            let stranded =
                |task: Unfinished| ready(Ok(task.stranded_if_due_before(-due_in(STRANDED_AFTER))));
            all =
                all.chain(of_list(records, Entry::first_of(list)).try_filter_map(stranded)).boxed();
        }
        Ok(once_each(all))
    };
    choose.try_flatten_stream().boxed()
}

fn of_list(records: &Records, from: Entry) -> Listed<'_> {
    read_each(records.entries(from), move |(entry, _)| look_at(records, entry))
}

/// Each list of tasks, and whether a server takes from it.
pub(super) async fn kinds(engine: &Engine) -> Result<Vec<(List, bool)>, StoreError> {
    let all: Vec<_> = engine.records.entries(Entry::first_of(KINDS)).try_collect().await?;
    let is_taken = |list| {
        engine.board.takes(list)
            || all.iter().any(|&(it, due_in)| it == kind(list, true) && due_in > 0)
    };
    let mut kinds = Vec::from_iter(all.iter().map(|(it, _)| (it.ticket, is_taken(it.ticket))));
    kinds.dedup();
    Ok(kinds)
}

/// Reads an entry's record, and mends the entry if that is out of date.
pub(super) async fn look_at(
    records: &Records,
    entry: Entry,
) -> Result<Option<Unfinished>, StoreError> {
    let id = RecordId::from_hash(&records.prefix, entry.hash);
    let mut read = records.get(&id).await;
    match &mut read {
        Ok(found)
            if found.as_ref().and_then(|it| super::index::entry_for(&id, &it.record))
                != Some(entry) =>
        {
            let _ = records.refile(entry, &id, found.as_ref()).await;
        }
        // It may be a task that no server can open.
        Err(StoreError { outline: Some(outline), .. }) if entry.list == HOLDS => {
            outline.0.hold = true;
            outline.0.state = if outline.0.is_running() { State::Running } else { State::Unknown };
        }
        _ => {}
    }
    describe(records, &id, read).await
}

pub(super) async fn describe(
    records: &Records,
    id: &RecordId,
    read: Result<Option<Stored>, StoreError>,
) -> Result<Option<Unfinished>, StoreError> {
    // A held key must be counted, even if it can be shown only by its name.
    let outline = read.as_ref().err().and_then(Stored::outline_in);
    let own = match outline.filter(|it| !it.record.retention.is_zero()) {
        Some(outline) => Some(outline),
        None => readable(id, read)?,
    };
    // Only a ping writes a claim with no retention.
    let Some(own) = own.filter(|it| !it.record.retention.is_zero()) else { return Ok(None) };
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
        Err(error) if is_unreadable(&error) => {
            tracing::error!(record = ?id, cause = error.to_string(), "skipped an unreadable record");
            Ok(None)
        }
        read => read,
    }
}
