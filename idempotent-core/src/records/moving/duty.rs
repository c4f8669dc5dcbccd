//! What this server may do, by the signs that it last read. Every server asks, also one that knows
//! of no move: it may be the one that was left behind.

use std::{
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, SystemTime},
};

use futures::{
    FutureExt, StreamExt, TryStreamExt,
    future::{join, select_ok},
};
use parking_lot::RwLock;
use thread_local::ThreadLocal;
use tokio::time::{Instant, timeout};

use super::{
    Moving,
    signs::{Posted, Signpost},
    stage::{self, Duty, Next, Sign, Slip, Stage},
};
use crate::{
    Refusal,
    record::{Kind, new_token},
    records::{Extras, Records, Side},
    store::{Action, Purpose, StoreError, Wanted, within},
};

/// How long a reading of the signs is acted on.
pub(crate) const TRUST_FOR: Duration = Duration::from_secs(2);
/// A move begins with two writes, and each may lose a race.
const MOST_READINGS: usize = 6;
const PROBES: usize = 8;

#[derive(Default)]
pub(crate) struct Known {
    /// With the time at which its reading began.
    latest: RwLock<Option<(Duty, Instant)>>,
    /// Set for good once a server with two stores has seen that step 3 has begun.
    has_moved: AtomicBool,
    /// Whether the last reading failed.
    is_failing: AtomicBool,
    is_read_in_background: AtomicBool,
    /// A thread's requests share one reading. They never wait for another thread, which may be blocked.
    turns: ThreadLocal<tokio::sync::Mutex<()>>,
}

impl Known {
    pub fn has_moved(&self) -> bool {
        self.has_moved.load(Relaxed)
    }

    /// Whether this server has only the old store of a move that others have begun.
    pub fn notes_endings(&self) -> bool {
        self.last() == Some(Duty::ServeAndNoteEndings)
    }

    fn last(&self) -> Option<Duty> {
        self.latest.read().map(|(duty, _)| duty)
    }

    fn fresh(&self) -> Option<Duty> {
        self.latest.read().filter(|(_, at)| at.elapsed() < TRUST_FOR).map(|(duty, _)| duty)
    }

    pub(crate) fn forget(&self) {
        *self.latest.write() = None;
    }
}

/// Fails where new work, or a person's action, would be missed by the rest of the service.
pub(crate) async fn check(records: &Arc<Records>) -> Result<(), StoreError> {
    match records.duty.fresh() {
        Some(duty) => allow(duty),
        None if records.moving().is_some() => Box::pin(check_both(records)).await,
        None => {
            let duty = Box::pin(of_one_store(records)).await;
            if duty.as_ref().is_err_and(|error| error.is_outage()) {
                records.owners.note_failure();
            }
            allow(duty?)
        }
    }
}

/// With two stores, any call may copy a record, so none is made on an old reading.
pub(crate) async fn check_both(records: &Records) -> Result<(), StoreError> {
    let _turn = records.duty.turns.get_or_default().lock().await;
    allow(match records.duty.fresh() {
        Some(duty) => duty,
        None => read(records).await?,
    })
}

fn allow(duty: Duty) -> Result<(), StoreError> {
    match duty {
        Duty::Refuse(slip) => Err(StoreError::refusing(Refusal::not_configured(slip.fix()))),
        _ => Ok(()),
    }
}

/// The sign is on one shard. While that is down, the others serve on what was last read.
async fn of_one_store(records: &Arc<Records>) -> Result<Duty, StoreError> {
    let (known, asked_at) = (&records.duty, Instant::now());
    let _turn = known.turns.get_or_default().lock().await;
    if let Some(duty) = known.fresh() {
        return Ok(duty);
    }
    let left = records.terms.limit.saturating_sub(asked_at.elapsed());
    match (known.last(), known.is_failing.load(Relaxed)) {
        (None, false) => within(left, read(records)).await.map_err(StoreError::unapplied),
        (None, true) => assume_if_others_answer(records, left).await,
        (Some(last), false) => Ok(within(left / 4, read(records)).await.unwrap_or(last)),
        (Some(last), true) => {
            if !known.is_read_in_background.swap(true, Relaxed) {
                let reader = BackgroundReader(records.clone());
                tokio::spawn(async move { _ = read(&reader.0).await });
            }
            Ok(last)
        }
    }
}

struct BackgroundReader(Arc<Records>);

impl Drop for BackgroundReader {
    fn drop(&mut self) {
        self.0.duty.is_read_in_background.store(false, Relaxed);
    }
}

/// For a server that has never read the sign. That other keys answer at the same time shows that it
/// is the sign's shard that is down, and not a store that is just coming back.
async fn assume_if_others_answer(records: &Records, limit: Duration) -> Result<Duty, StoreError> {
    let probe = async || {
        let (id, _) = records.probe();
        records.call_on(records.side(), &id, Action::Get, Purpose::Sign, Extras::default()).await
    };
    let probes = select_ok((0..PROBES).map(|_| probe().boxed()));
    match join(within(limit, read(records)), timeout(limit / 2, probes)).await {
        (Err(error), Ok(Ok(_))) if error.is_outage() => {
            records.duty.latest.write().get_or_insert((Duty::Serve, Instant::now()));
            Ok(Duty::Serve)
        }
        (read, _) => read.map_err(StoreError::unapplied),
    }
}

async fn read(records: &Records) -> Result<Duty, StoreError> {
    let (known, began) = (&records.duty, Instant::now());
    // It stays so if this is dropped.
    known.is_failing.store(true, Relaxed);
    let duty = match records.moving() {
        Some(moving) => read_both(moving).await,
        None => read_alone(Signpost { records, side: records.side() }).await,
    };
    let duty = duty.map_err(StoreError::unapplied)?;
    known.is_failing.store(false, Relaxed);
    *known.latest.write() = Some((duty, began));
    Ok(duty)
}

async fn read_alone(own: Signpost<'_>) -> Result<Duty, StoreError> {
    for _ in 0..MOST_READINGS {
        let seen = own.read().await?;
        match stage::alone(seen.map(|it| it.value), seen.map_or(Duration::ZERO, Posted::age)) {
            Next::Do(duty) => return Ok(duty),
            Next::WriteOwn(sign) => _ = own.write(seen, sign).await?,
            Next::WriteOld(_) | Next::Begin => break,
        }
    }
    Err(keeps_changing())
}

async fn read_both(moving: Moving<'_>) -> Result<Duty, StoreError> {
    moving.check_settings()?;
    let [old, new] = moving.signposts();
    for _ in 0..MOST_READINGS {
        let seen_new = new.read().await?;
        if let Some(Sign { stage: Stage::InUse, move_id }) = seen_new.map(|it| it.value) {
            return after_the_move(old, move_id).await;
        }
        moving.check_two().await?;
        let seen_old = old.read().await?;
        let age = seen_old.map_or(Duration::ZERO, Posted::age);
        match stage::on_both(seen_new.map(|it| it.value), seen_old.map(|it| it.value), age) {
            Next::Do(duty) => return Ok(duty),
            Next::WriteOwn(sign) => _ = new.write(seen_new, sign).await?,
            Next::WriteOld(sign) => _ = old.write(seen_old, sign).await?,
            // The signs would stop every server that is on the right store.
            Next::Begin
                if has_work(old.records, old.side).await == Some(false)
                    && has_work(new.records, new.side).await == Some(true)
                    // The work may be that of a move that began during the search.
                    && new.read().await?.is_none() =>
            {
                return Ok(Duty::Refuse(Slip::Swapped));
            }
            Next::Begin => {
                // If another has begun it meanwhile, this write loses.
                let move_id = new_token(SystemTime::now());
                old.write(seen_old, Sign { move_id, stage: Stage::Leaving }).await?;
            }
        }
    }
    Err(keeps_changing())
}

/// The old store is left alone from now on, and may be gone. But if it is not this move's, its
/// keys would run again.
async fn after_the_move(old: Signpost<'_>, move_id: u64) -> Result<Duty, StoreError> {
    let is_this_moves =
        |seen: Option<Posted<Sign>>| seen.is_some_and(|it| it.value.move_id == move_id);
    if !old.read().await.map_or(true, is_this_moves)
        && has_work(old.records, old.side).await == Some(true)
    {
        return Ok(Duty::Refuse(Slip::NewIsInUse));
    }
    old.records.duty.has_moved.store(true, Relaxed);
    Ok(Duty::Serve)
}

/// Whether a store has a record of the service's. `None` if it cannot say so quickly.
async fn has_work(records: &Records, side: Side<'_>) -> Option<bool> {
    let listings = [Wanted::Finished, Wanted::Unfinished].map(|wanted| records.listing(wanted));
    let search = async {
        let mut ids = pin!(side.store.list(&listings[0]).chain(side.store.list(&listings[1])));
        while let Some(id) = ids.try_next().await? {
            match records.call_on(side, &id, Action::Get, Purpose::Sign, Extras::default()).await {
                Ok(reply)
                    if reply.found.as_ref().is_none_or(|it| it.record.kind() != Kind::Work) => {}
                Err(error) if !error.is_unreadable() => return Err(error),
                _ => return Ok(true),
            }
        }
        Ok(false)
    };
    within(records.terms.limit, search).await.ok()
}

fn keeps_changing() -> StoreError {
    StoreError::unavailable("the move's stage keeps changing")
}
