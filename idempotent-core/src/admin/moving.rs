//! Step 2: closes the old store, and brings over all that only it has.

use std::{pin::pin, sync::Arc, time::Duration};

use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::sweep::Walk;
use crate::{
    Refusal, RefusalCode,
    record::Kind,
    record::Revision,
    records::{
        MAX_RACES, Records,
        entries::{HISTORIES, HISTORY, KINDS, LINKS},
        moving::{
            Moving, duty,
            signs::Signpost,
            stage::{Sign, Stage},
        },
    },
    store::{Listed, Purpose, RecordId, StoreError, Stored, Wanted, index::Entry},
};

const AT_ONCE: usize = 64;
/// Before each further try of a call. One slow answer must not end a walk of a million records.
const PAUSES_MS: [u64; 4] = [100, 300, 900, 2700];
const LOG_EVERY: Duration = Duration::from_secs(5);

/// A server checks the sign again once its claim has landed. So by then every claim that work runs
/// under is there for the walk to find.
const CLOSING_TAKES: Duration = duty::TRUST_FOR.saturating_add(Duration::from_millis(500));

/// How long running work is watched, to see it end or write to both stores.
const WATCH_FOR: Duration = Duration::from_secs(60);
const WATCH_PAUSE: Duration = Duration::from_millis(250);

/// What stands in for the records that the old store cannot list.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Unlisted {
    Nothing,
    /// The service says that they have expired.
    WaitedFor,
}

pub(crate) async fn finish(records: &Arc<Records>, unlisted: Unlisted) -> Result<u64, Refusal> {
    need_old(records, "finish_move")?;
    records.duty.forget();
    patiently(|| duty::check(records)).await?;
    let Some(moving) = records.moving() else { return Ok(0) };
    let [old, new] = moving.signposts();
    let closed_for = patiently(|| turn(old, Stage::Leaving, Stage::Closed)).await?;
    if patiently(|| new.read()).await?.is_some_and(|it| it.value.stage != Stage::Arriving) {
        return Ok(0);
    }
    tracing::info!("the move begins");
    sleep(CLOSING_TAKES.saturating_sub(closed_for)).await;

    let mover = Mover { moving, walk: Walk::default(), tally: Mutex::default() };
    let listed = mover.bring_all_over().await;
    mover.wait_for_running_work().await?;
    // That the store cannot list the rest may be expected, and must not hide a missed record.
    mover.tally.lock().unreadable.take().map_or(Ok(()), Err)?;
    match listed {
        Err(error) if error.is_out_of_reach() && unlisted == Unlisted::WaitedFor => {}
        listed => listed?,
    }
    mover.copy_lists().await?;
    if patiently(|| old.read()).await?.is_some_and(|it| it.value.stage != Stage::Closed) {
        return Err(Refusal::not_configured("`reopen_old_store` was called during `finish_move`"));
    }
    patiently(|| turn(new, Stage::Arriving, Stage::Arrived)).await?;
    let Tally { seen, copied, .. } = *mover.tally.lock();
    tracing::info!(seen, copied, "the move is finished: deploy the new store alone");
    Ok(copied)
}

/// Takes step 2 back, unless step 3 has begun.
pub(crate) async fn reopen(records: &Arc<Records>) -> Result<(), Refusal> {
    need_old(records, "reopen_old_store")?;
    let too_late = || {
        let fix = "a server has had the new store alone, so the old one lacks keys: \
                   finish step 3, empty the old store, and move the other way";
        Refusal::not_configured(fix)
    };
    let moving = records.moving().ok_or_else(too_late)?;
    moving.check_settings()?;
    let [old, new] = moving.signposts();
    // The new store comes first. From then on no server can begin to use it alone.
    turn(new, Stage::Arrived, Stage::Arriving).await?;
    if new.read().await?.is_some_and(|it| it.value.stage == Stage::InUse) {
        return Err(too_late());
    }
    turn(old, Stage::Closed, Stage::Leaving).await?;
    records.duty.forget();
    Ok(())
}

fn need_old(records: &Records, call: &str) -> Result<(), Refusal> {
    match records.old {
        Some(_) => Ok(()),
        None => Err(Refusal::not_configured(format!("`{call}` needs `moving_from`"))),
    }
}

/// Changes a sign if it is at `from`. Gives the time for which it has been what it is then.
async fn turn(post: Signpost<'_>, from: Stage, to: Stage) -> Result<Duration, StoreError> {
    for _ in 0..=MAX_RACES {
        match post.read().await? {
            Some(seen) if seen.value.stage == from => {
                post.write(Some(seen), Sign { stage: to, ..seen.value }).await?;
            }
            seen => return Ok(seen.map_or(Duration::ZERO, |it| it.age())),
        }
    }
    Err(StoreError::unavailable("the move's stage keeps changing"))
}

async fn patiently<T, F>(call: impl Fn() -> F) -> Result<T, StoreError>
where
    F: Future<Output = Result<T, StoreError>>,
{
    for pause in PAUSES_MS.map(Duration::from_millis) {
        match call().await {
            Err(error) if error.code() == RefusalCode::StoreUnavailable => {}
            answer => return answer,
        }
        sleep(pause).await;
    }
    call().await
}

struct Mover<'a> {
    moving: Moving<'a>,
    walk: Walk,
    tally: Mutex<Tally>,
}

#[derive(Default)]
struct Tally {
    seen: u64,
    copied: u64,
    unreadable: Option<StoreError>,
    running: Vec<Running>,
}

/// Work that was running. If its server has only the old store, its result will go only there.
struct Running {
    id: RecordId,
    /// The latest write that was seen in the old store.
    revision: Revision,
    /// How many of its writes in a row were in the new store too. One may be a reader's copy.
    in_both: u32,
}

impl Mover<'_> {
    async fn bring_all_over(&self) -> Result<(), StoreError> {
        let (records, [old, new]) = (self.moving.records, self.moving.sides);
        // Reading a record that only the new store has drops it, if it is from an earlier try.
        let unfinished = records.listing(Wanted::Unfinished);
        match self.visit_all(new.store.list(&unfinished)).await {
            Err(error) if error.is_out_of_reach() => {}
            visited => visited?,
        }
        // A record that ends between these two walks is seen by both.
        for listing in [&unfinished, &records.listing(Wanted::Finished)] {
            self.visit_all(old.store.list(listing).map_err(cannot_list).boxed()).await?;
        }
        Ok(())
    }

    async fn visit_all(&self, ids: Listed<'_>) -> Result<(), StoreError> {
        let visit = async |id| patiently(|| self.bring_over(&id)).await;
        let mut visited = pin!(ids.map_ok(visit).try_buffer_unordered(AT_ONCE));
        let mut logged_at = Instant::now();
        while let Some(visit) = visited.next().await {
            let mut tally = self.tally.lock();
            match visit {
                Ok(()) => tally.seen += 1,
                Err(error) if error.is_unreadable() => tally.unreadable = Some(error),
                Err(error) => return Err(error),
            }
            if logged_at.elapsed() > LOG_EVERY {
                tracing::info!(seen = tally.seen, copied = tally.copied, "the move goes on");
                logged_at = Instant::now();
            }
        }
        Ok(())
    }

    /// Gives the new store a record if it needs it, and its entry in the index.
    async fn bring_over(&self, id: &RecordId) -> Result<(), StoreError> {
        let moving = self.moving;
        if id.hash() == moving.signposts()[0].id()?.hash() {
            return Ok(());
        }
        for _ in 0..=MAX_RACES {
            let pair = moving.read(id, Purpose::Other).await.inspect_err(|error| {
                if error.is_unreadable() {
                    tracing::error!(record = ?id, "cannot move an unreadable record");
                }
            })?;
            let is_probe = |it: &&Stored| it.record.kind() == Kind::Probe;
            let Some(current) = pair.current().filter(|it| !is_probe(it)) else { return Ok(()) };
            // Running work is brought over once it has ended, since it may yet free its key.
            let running = pair.found[0].as_ref().filter(|old| old.is_live());
            let copied = if running.is_none() { moving.bring_over(&pair).await? } else { None };
            if copied == Some(false) {
                continue;
            }
            match self.walk.enter(moving.records, &pair.id, current).await {
                Err(error) if error.is_out_of_reach() && current.record.task.is_none() => {}
                entered => entered?,
            }
            let mut tally = self.tally.lock();
            tally.copied += u64::from(copied.is_some());
            if let Some(old) = running {
                let (id, revision) = (pair.id.clone(), old.record.revision);
                tally.running.push(Running { id, revision, in_both: 0 });
            }
            return Ok(());
        }
        Err(StoreError::unavailable("a record keeps changing hands"))
    }

    async fn wait_for_running_work(&self) -> Result<(), StoreError> {
        let start = Instant::now();
        loop {
            let running = std::mem::take(&mut self.tally.lock().running);
            if running.is_empty() {
                return Ok(());
            }
            if start.elapsed() > WATCH_FOR {
                return Err(StoreError::unavailable(format!(
                    "work is still running that may be on a server with only the old store, \
                     such as {:?}: call `finish_move` again once it has ended",
                    running[0].id
                )));
            }
            sleep(WATCH_PAUSE).await;
            let watch = async |work| self.watch(work).await;
            stream::iter(running).map(Ok).try_for_each_concurrent(AT_ONCE, watch).await?;
        }
    }

    /// Puts it back in the tally, unless it has ended or its server writes to both stores.
    async fn watch(&self, mut work: Running) -> Result<(), StoreError> {
        let pair = patiently(|| self.moving.read(&work.id, Purpose::Other)).await?;
        let [old, new] = pair.found.each_ref().map(Option::as_ref);
        let now = match old {
            Some(old) if old.is_live() => old.record.revision,
            _ => return patiently(|| self.bring_over(&work.id)).await,
        };
        if now != work.revision {
            let is_in_both = new.is_some_and(|new| new.record.revision == now);
            (work.revision, work.in_both) = (now, if is_in_both { work.in_both + 1 } else { 0 });
        }
        if work.in_both < 2 {
            self.tally.lock().running.push(work);
        }
        Ok(())
    }

    async fn copy_lists(&self) -> Result<(), StoreError> {
        let records = self.moving.records;
        for list in [KINDS, HISTORY, HISTORIES, LINKS] {
            let put = |(entry, due_in)| {
                patiently(move || records.index().put(entry, due_in, Purpose::Other))
            };
            match records
                .index()
                .entries(Entry::first_of(list))
                .try_for_each_concurrent(AT_ONCE, put)
                .await
            {
                Err(error) if error.is_out_of_reach() => {}
                put => put?,
            }
        }
        Ok(())
    }
}

fn cannot_list(error: StoreError) -> StoreError {
    if !error.is_out_of_reach() {
        return error;
    }
    StoreError::unsupported(format!(
        "the old store cannot list all its records: wait until they expire, as docs/moving-stores.md \
         says, then call `finish_move_after_waiting` ({error})"
    ))
}
