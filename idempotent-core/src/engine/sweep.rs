//! A walk through the store that enters what has no entry: what the previous release wrote, and
//! what a crash or a failover left between a record and its entry.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use futures::TryStreamExt;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{
    index::{HOLDS, SWEEP, entry_for, kind},
    keeper::Keeper,
    listings::{self, READS_AT_ONCE, is_unreadable},
    records::Records,
};
use crate::{
    RefusalCode,
    store::{
        Purpose, RecordId, StoreError, Stored, Wanted,
        index::{Entry, List, Op, Share, due_in},
    },
};

const MARK: Entry = Entry::first_of(SWEEP);

/// The pause after a sweep is this many times as long as the sweep was, within these bounds.
const PAUSE_RATIO: u32 = 100;
const PAUSES: [Duration; 2] = [Duration::from_secs(5), Duration::from_secs(3600)];

/// How long after its first use of the index a process asks whether a sweep is due, and how often
/// from then on.
const ASK_AFTER: [Duration; 2] = [Duration::from_secs(120), Duration::from_secs(600)];

/// Returns once the index has all that the store had before it. A later sweep that is due goes on
/// in the background.
pub(super) async fn at_least_once(
    records: &Arc<Records>,
    keeper: &Keeper,
) -> Result<(), StoreError> {
    match records.index(Op::Read(MARK), Purpose::Other).await?.entries.first() {
        None => return sweep(records).await,
        Some((_, 1..)) => return Ok(()),
        Some(_) => {}
    }
    let records = records.clone();
    keeper.spawn(async move {
        let turn = Share { list: SWEEP, most: 1, put_off_by: due_in(ASK_AFTER[1]) };
        let taken = records.index(Op::Take(vec![turn]), Purpose::Other).await;
        if taken.is_ok_and(|it| !it.entries.is_empty())
            && let Err(error) = sweep(&records).await
        {
            tracing::warn!(error = error.to_string(), "could not sweep the store");
        }
    });
    Ok(())
}

/// For those who write to the index, so that sweeps happen where nobody reads it.
pub(super) fn now_and_then(records: &Arc<Records>, keeper: &Arc<Keeper>) {
    let (now, mut next) = (Instant::now(), records.pace.next_sweep.lock());
    if *next.get_or_insert(now + ASK_AFTER[0]) <= now {
        let (records, own) = (records.clone(), keeper.clone());
        *next = Some(now + ASK_AFTER[1]);
        keeper.spawn(async move { _ = at_least_once(&records, &own).await });
    }
}

async fn sweep(records: &Records) -> Result<(), StoreError> {
    let (start, listing) = (Instant::now(), records.listing(Wanted::Unfinished));
    let (ids, walk) = (records.list(&listing), Walk::default());
    match ids.try_for_each_concurrent(READS_AT_ONCE, |id| walk.read_and_enter(records, id)).await {
        // Where the store cannot list, the index is all that there is.
        Err(error) if error.code() == RefusalCode::NotConfigured => {}
        walked => walked?,
    }
    let holds = records.entries(Entry::first_of(HOLDS));
    let tidy = |(entry, _)| async move { listings::look_at(records, entry).await.map(drop) };
    holds.try_for_each_concurrent(READS_AT_ONCE, tidy).await?;
    let pause = (start.elapsed() * PAUSE_RATIO).clamp(PAUSES[0], PAUSES[1]);
    records.put(MARK, due_in(pause), Purpose::Other).await
}

/// The lists of tasks that a walk has met. Each is announced once, since all of its tasks would
/// otherwise queue for the one entry.
#[derive(Default)]
pub(super) struct Walk(Mutex<BTreeSet<List>>);

impl Walk {
    async fn read_and_enter(&self, records: &Records, id: RecordId) -> Result<(), StoreError> {
        let found = match records.get(&id).await {
            Err(error) if is_unreadable(&error) => Stored::outline_in(&error),
            found => found?,
        };
        let Some(found) = found else { return Ok(()) };
        self.enter(records, &records.full_id(&id, &found).unwrap_or(id), &found).await
    }

    pub async fn enter(
        &self,
        records: &Records,
        id: &RecordId,
        found: &Stored,
    ) -> Result<(), StoreError> {
        let Some(entry) = entry_for(id, &found.record) else { return Ok(()) };
        if entry.list != HOLDS && self.0.lock().insert(entry.list) {
            let announced = records.put(kind(entry.list, false), 0, Purpose::Other).await;
            announced.inspect_err(|_| _ = self.0.lock().remove(&entry.list))?;
        }
        records.index(Op::Put(entry, found.due_in()), Purpose::Other).await.map(drop)
    }
}
