//! Lists of unfinished work: all of it by a walk, and what needs a person from the index.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    future::ready,
};

use futures::{StreamExt, TryFutureExt, TryStreamExt};

use super::{
    Admin,
    describe::{Described, describe, look_at, overdue_tasks, read_each},
    status::{Unfinished, WaitsFor},
    sweep::{self, Asker},
};
use crate::{
    records::{
        Records,
        entries::{About, HOLDS, KINDS, Lists},
        index::STRANDED_AFTER,
        signals::ticket_of,
    },
    store::{
        Listing, Purpose, RecordId, StoreError,
        index::{DueIn, Entry, List, Op, due_in},
    },
};

fn once_each(listed: Described<'_>) -> Described<'_> {
    let mut seen = HashSet::new();
    listed.try_filter(move |it| ready(seen.insert(it.id.hash()))).boxed()
}

pub(crate) fn unfinished<'a>(records: &'a Records, listing: &'a Listing) -> Described<'a> {
    once_each(read_each(records.list(listing), move |id| async move {
        describe(records, &id, records.get(&id).await).await
    }))
}

/// All work that holds or is stranded. Where there is no index, all that is unfinished.
pub(crate) fn watched(admin: &Admin) -> Described<'_> {
    let Admin { records, unfinished: listing, .. } = admin;
    let choose = async move {
        if !is_index_whole(admin, Asker::Caller).await? {
            return Ok(unfinished(records, listing));
        }
        let mut all =
            of_list(records, Entry::first_of(HOLDS)).chain(overdue_tasks(records)).boxed();
        for (list, _) in kinds(admin).await?.into_iter().filter(|(_, is_taken)| !is_taken) {
            all = all.chain(stranded(records, Lists::of(list))).boxed();
        }
        Ok::<_, StoreError>(once_each(all))
    };
    choose.try_flatten_stream().boxed()
}

/// Of a name that no server takes, the tasks that have been due for a while, or have their signal.
fn stranded(records: &Records, lists: Lists) -> Described<'_> {
    let limit = -due_in(STRANDED_AFTER);
    // Those that sleep may be millions, so only the records of those that are due are read.
    let woken = records.index().entries(Entry::first_of(lists.waited));
    let woken = woken.try_filter(move |(_, due_in)| ready(*due_in < limit));
    let woken = read_each(woken, move |(entry, _)| look_at(records, entry));
    let tasks = of_list(records, Entry::first_of(lists.first)).chain(woken);
    let bells = records.index().entries(Entry::first_of(lists.signals));
    let signalled = read_each(bells, move |(bell, _)| async move {
        let id = RecordId::from_hash(&records.prefix, bell.hash);
        let task = describe(records, &id, records.get(&id).await).await?;
        let is_for_it = |task: &Unfinished| match task.waits_for() {
            Some(WaitsFor::Signal(name)) => ticket_of(name) == bell.ticket,
            _ => false,
        };
        // Its own time is still its wait's limit.
        Ok(task.filter(is_for_it).and_then(|task| task.stranded_if_due_before(DueIn::MAX)))
    });
    tasks
        .try_filter_map(move |task| ready(Ok(task.stranded_if_due_before(limit))))
        .chain(signalled)
        .boxed()
}

/// False where the store must be walked instead.
pub(crate) async fn is_index_whole(admin: &Admin, asker: Asker) -> Result<bool, StoreError> {
    match sweep::at_least_once(&admin.records, &admin.keeper, asker).await {
        Ok(()) => Ok(true),
        // A store that is full takes no new records, and is when a list is needed most.
        Err(error) if error.is_out_of_reach() || !error.may_have_landed => Ok(false),
        Err(error) => Err(error),
    }
}

fn of_list(records: &Records, from: Entry) -> Described<'_> {
    read_each(records.index().entries(from), move |(entry, _)| look_at(records, entry))
}

/// Each list of tasks, and whether a server takes from it.
pub(crate) async fn kinds(admin: &Admin) -> Result<BTreeMap<List, bool>, StoreError> {
    let all: Vec<_> = admin.records.index().entries(Entry::first_of(KINDS)).try_collect().await?;
    let mut kinds = BTreeMap::new();
    for (entry, due_in) in all {
        let (list, has_taker) = match About::in_kinds(entry) {
            About::Taker(list) => (list, due_in > 0),
            About::Kind(list) => (list, false),
            _ => continue,
        };
        *kinds.entry(list).or_default() |= has_taker || admin.board.takes(list);
    }
    Ok(kinds)
}

/// The lists that tasks are in, in order.
pub(crate) async fn lists_of_tasks(admin: &Admin) -> Result<BTreeSet<List>, StoreError> {
    let kinds = kinds(admin).await?.into_keys().map(Lists::of);
    Ok(kinds.flat_map(|lists| [lists.first, lists.waited]).collect())
}

/// How many tasks could start now.
pub(crate) async fn tasks_due(admin: &Admin) -> Result<u64, StoreError> {
    let mut due = 0;
    for list in lists_of_tasks(admin).await? {
        due += admin.records.index().ask(Op::Count(list), Purpose::Other).await?.count;
    }
    Ok(due)
}

/// What needs a person.
pub(crate) fn held(admin: &Admin) -> Described<'_> {
    watched(admin).try_filter(|it| ready(it.is_held())).boxed()
}
