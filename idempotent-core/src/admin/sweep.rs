//! A walk through the store that enters what has no entry: what the previous release wrote, and
//! what a crash or a failover left between a record and its entry. It reads every unfinished
//! record, so while no server has work it is made only once a day.

use std::{
    collections::BTreeSet,
    future::ready,
    pin::pin,
    sync::Arc,
    time::{Duration, SystemTime},
};

use futures::{TryStreamExt, future::select};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};

use super::{
    describe::{READS_AT_ONCE, look_at, overdue_tasks},
    failing,
};
use crate::{
    engine::{Core, keeper::Keeper},
    record::{Wait, holders_id, new_token},
    records::{
        Records,
        entries::{About, HOLDS, SWEEP, TIMES, entry_for, entry_of_failing, list_of},
        own,
        signals::Mailbox,
    },
    store::{
        Action, Purpose, RecordId, StoreError, Stored, Wanted,
        index::{Entry, List, Op, Share, due_in},
    },
    tasks::decide::is_failing,
};

const MARK: Entry = About::Sweep.entry();

/// The pause after a sweep is this many times as long as the sweep was, within these bounds.
const PAUSE_RATIO: u32 = 100;
const PAUSES: [Duration; 2] = [Duration::from_secs(5), Duration::from_secs(3600)];

/// It is for an entry that was lost together with the note of its work.
const PAUSE_WHILE_QUIET: Duration = Duration::from_hours(24);

/// How long after its first use of the index a process asks whether a sweep is due, and how often
/// from then on.
const ASK_AFTER: [Duration; 2] = [Duration::from_secs(120), Duration::from_secs(600)];

/// A server that makes the first sweep says so three times in this time.
const TURN_LEASE: Duration = Duration::from_secs(9);
const TURN_PAUSE: Duration = Duration::from_millis(200);
const LEAST_PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(60);

/// Who needs the index to be whole.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Asker {
    /// The service, which waits for another server's sweep, and tries again one that failed.
    Caller,
    /// The library, which will ask again by itself.
    Background,
}

/// Who makes the first sweep. The index cannot say, since it may be what was lost.
#[derive(Clone, Copy, Deserialize, PartialEq, Serialize)]
enum Turn {
    Sweeping(u64),
    Failed,
}

/// Returns once the index has all that the store had before it. A later sweep that is due goes on
/// in the background.
pub(crate) async fn at_least_once(
    records: &Arc<Records>,
    keeper: &Keeper,
    asker: Asker,
) -> Result<(), StoreError> {
    loop {
        match records.index().ask(Op::Read(MARK), Purpose::Other).await?.entries.first() {
            Some((_, 1..)) => return Ok(()),
            Some(_) => break,
            None if first_sweep(records, asker).await? => return Ok(()),
            None if asker == Asker::Caller => sleep(TURN_PAUSE).await,
            None => return Err(StoreError::unavailable("the first sweep has not ended")),
        }
    }
    let records = records.clone();
    keeper.runtime.spawn(async move {
        let turn = Share { list: SWEEP, most: 1, put_off_by: due_in(ASK_AFTER[1]) };
        let taken = records.index().ask(Op::Take(vec![turn]), Purpose::Other).await;
        if taken.is_ok_and(|it| !it.entries.is_empty())
            && !is_quiet(&records).await
            && let Err(error) = sweep(&records).await
        {
            tracing::warn!(error = error.to_string(), "could not sweep the store");
        }
    });
    Ok(())
}

/// Whether it is known that no server has had work since the last sweep, and that was not long ago.
async fn is_quiet(records: &Records) -> bool {
    let times = records.index().ask(Op::Read(Entry::first_of(TIMES)), Purpose::Other).await;
    let times = times.map(|it| it.entries).unwrap_or_default();
    let time_of = |about: About| Some(times.iter().find(|it| it.0 == about.entry())?.1);
    time_of(About::Work)
        .zip(time_of(About::SweepBegan))
        .is_some_and(|(work, sweep)| work < sweep && sweep > -due_in(PAUSE_WHILE_QUIET))
}

/// For those who write to the index, so that sweeps happen where nobody reads it.
pub(crate) fn now_and_then(Core { records, keeper, .. }: &Core) {
    let (now, mut next) = (Instant::now(), records.pace.next_sweep.lock());
    if *next.get_or_insert(now + ASK_AFTER[0]) <= now {
        let (records, own) = (records.clone(), keeper.clone());
        *next = Some(now + ASK_AFTER[1]);
        keeper
            .runtime
            .spawn(async move { _ = at_least_once(&records, &own, Asker::Background).await });
    }
}

/// Returns false if it is not this server's turn.
async fn first_sweep(records: &Records, asker: Asker) -> Result<bool, StoreError> {
    let id = own::id(records, own::key(records, &[b"sweep"]))?;
    let mine = Turn::Sweeping(new_token(SystemTime::now()));
    let take = async || {
        let may_take =
            |turn: &Turn| *turn == mine || *turn == Turn::Failed && asker == Asker::Caller;
        own::change(records, &id, TURN_LEASE, |turn| turn.is_none_or(may_take).then_some(mine))
            .await
    };
    match take().await {
        Ok(turn) if turn != Some(mine) => return Ok(false),
        // A server with another encryption key must not keep this one from its list.
        Err(error) if !error.is_unreadable() => return Err(error),
        _ => {}
    }
    let keep_turn = async {
        loop {
            sleep(TURN_LEASE / 3).await;
            let _ = take().await;
        }
    };
    let sweep_unless_done = async {
        let is_done =
            !records.index().ask(Op::Read(MARK), Purpose::Other).await?.entries.is_empty();
        if is_done { Ok(()) } else { sweep(records).await }
    };
    let start = Instant::now();
    let (swept, _) = select(pin!(sweep_unless_done), pin!(keep_turn)).await.factor_first();
    if swept.is_ok() {
        let _ = records.call(&id, Action::Delete(None), Purpose::Other, None).await;
    } else {
        let pause = (start.elapsed() * PAUSE_RATIO).clamp(LEAST_PAUSE_AFTER_FAILURE, PAUSES[1]);
        let _ = own::change(records, &id, pause, |_| Some(Turn::Failed)).await;
    }
    swept.map(|()| true)
}

async fn sweep(records: &Records) -> Result<(), StoreError> {
    let (start, listing) = (Instant::now(), records.listing(Wanted::Unfinished));
    let (ids, walk) = (records.list(&listing), Walk::default());
    match ids.try_for_each_concurrent(READS_AT_ONCE, |id| walk.read_and_enter(records, id)).await {
        // Where the store cannot list, the index is all that there is.
        Err(error) if error.is_out_of_reach() => {}
        walked => walked?,
    }
    let holds = records.index().entries(Entry::first_of(HOLDS));
    let tidy = |(entry, _)| async move { look_at(records, entry).await.map(drop) };
    holds.try_for_each_concurrent(READS_AT_ONCE, tidy).await?;
    overdue_tasks(records).try_for_each(|_| ready(Ok(()))).await?;
    failing::all(records).try_for_each(|_| ready(Ok(()))).await?;
    let began = -due_in(start.elapsed());
    records.index().put(About::SweepBegan.entry(), began, Purpose::Other).await?;
    let pause = (start.elapsed() * PAUSE_RATIO).clamp(PAUSES[0], PAUSES[1]);
    records.index().put(MARK, due_in(pause), Purpose::Other).await
}

/// The lists of tasks that a walk has met. Each is announced once, since all of its tasks would
/// otherwise queue for the one entry.
#[derive(Default)]
pub(crate) struct Walk(Mutex<BTreeSet<List>>);

impl Walk {
    async fn read_and_enter(&self, records: &Records, id: RecordId) -> Result<(), StoreError> {
        let found = match records.get(&id).await {
            Err(error) if error.is_unreadable() => Stored::outline_in(&error),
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
        let task = holders_id(id, &found.record).filter(|_| found.record.task.is_some());
        if let Some(task) = task.filter(|_| entry.list != HOLDS) {
            let list = list_of(task.operation());
            if self.0.lock().insert(list) {
                let announced =
                    records.index().put(About::Kind(list).entry(), 0, Purpose::Other).await;
                announced.inspect_err(|_| _ = self.0.lock().remove(&list))?;
            }
            if let Some(failing) =
                entry_of_failing(id, &found.record).filter(|_| is_failing(&found.record))
            {
                records.index().put(failing, 0, Purpose::Other).await?;
            }
            if let Some(Wait::Signal(name)) = found.record.wait() {
                let mailbox = Mailbox::of(records, &task, name)?;
                if mailbox.read().await.map_or(true, |mail| mail.is_some()) {
                    mailbox.ring().await?;
                }
            }
        }
        records.index().ask(Op::Put(entry, found.due_in()), Purpose::Other).await.map(drop)
    }
}
