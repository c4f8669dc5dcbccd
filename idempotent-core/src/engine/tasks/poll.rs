//! Picks up what is due. One call asks for all of a server's names, on the keeper's thread.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    time::{Instant, timeout},
};

use super::Kind;
use crate::{
    Engine,
    engine::{index, listings::STRANDED_AFTER, sweep},
    store::{
        Purpose, StoreError,
        index::{List, Op, Share, due_in},
    },
};

const IDLE_PAUSE: Duration = Duration::from_secs(1);
/// For a while after an attempt has ended here, since its retry may soon be due.
const BUSY_PAUSE: Duration = Duration::from_millis(250);
const BUSY_FOR: Duration = Duration::from_secs(4);

/// The most that one call takes from one list.
const MOST_TAKEN: usize = 256;

/// The tasks that an engine takes.
#[derive(Default)]
pub(in crate::engine) struct Board {
    kinds: Mutex<Vec<Arc<Kind>>>,
    /// Makes the poller look now.
    pub(super) bell: Arc<Notify>,
    /// Whether something may be due that had no room.
    is_behind: AtomicBool,
    last_ended: Mutex<Option<Instant>>,
}

impl Board {
    pub fn takes(&self, list: List) -> bool {
        self.kinds.lock().iter().any(|kind| kind.list == list)
    }

    /// A task was stored without being started.
    pub(super) fn ring_for(&self, kind: &Kind) {
        self.is_behind.store(true, SeqCst);
        if kind.room.available_permits() > 0 {
            self.bell.notify_one();
        }
    }

    pub(super) fn note_room(&self) {
        *self.last_ended.lock() = Some(Instant::now());
        if self.is_behind.load(SeqCst) {
            self.bell.notify_one();
        }
    }
}

pub(super) fn join(kind: Arc<Kind>) {
    let engine = kind.engine.clone();
    let mut kinds = engine.board.kinds.lock();
    kinds.push(kind);
    let count = kinds.len();
    // A poller that cannot be spawned is dropped here, and takes this lock.
    drop(kinds);
    match count {
        1 => engine.keeper.spawn(poll(Poller(engine.clone()))),
        _ => engine.board.bell.notify_one(),
    }
}

/// Empties the board, at a drain or when its runtime ends. The board and its kinds own each other.
struct Poller(Engine);

impl Drop for Poller {
    fn drop(&mut self) {
        let _kinds = std::mem::take(&mut *self.0.board.kinds.lock());
    }
}

async fn poll(poller: Poller) {
    let engine = &poller.0;
    let (board, mut is_failing) = (&engine.board, false);
    // When the others were last told that this server takes each kind.
    let mut told = Vec::new();
    while !engine.keeper.busy.is_closed() {
        let kinds = board.kinds.lock().clone();
        told.resize(kinds.len(), None);
        let round = take(engine, &kinds).await.and(tell(&kinds, &mut told).await);
        if let Some(error) = round.as_ref().err().filter(|_| !is_failing) {
            tracing::error!(error = error.to_string(), "cannot take tasks");
        }
        is_failing = round.is_err();
        if is_failing {
            told.clear();
        }
        sweep::now_and_then(&engine.records, &engine.keeper);
        let is_busy = board.last_ended.lock().is_some_and(|at| at.elapsed() < BUSY_FOR);
        let _ = timeout(if is_busy { BUSY_PAUSE } else { IDLE_PAUSE }, board.bell.notified()).await;
    }
}

async fn tell(kinds: &[Arc<Kind>], told: &mut [Option<Instant>]) -> Result<(), StoreError> {
    for (kind, told) in kinds.iter().zip(told) {
        if told.is_none_or(|at| at.elapsed() > STRANDED_AFTER / 3) {
            kind.job.policy.validate().map_err(StoreError::refusing)?;
            let taker = index::kind(kind.list, true);
            kind.engine.records.put(taker, due_in(STRANDED_AFTER), Purpose::Other).await?;
            *told = Some(Instant::now());
        }
    }
    Ok(())
}

/// An entry is put off for a lease, which is when a claim that is made now would lapse.
async fn take(engine: &Engine, kinds: &[Arc<Kind>]) -> Result<(), StoreError> {
    engine.keeper.check_room()?;
    let (board, mut shares) = (&engine.board, Vec::new());
    let kinds = Vec::from_iter(kinds.iter().filter(|it| it.job.policy.validate().is_ok()));
    board.is_behind.store(kinds.iter().any(|it| it.room.available_permits() == 0), SeqCst);
    for kind in &kinds {
        let (most, lease) = (kind.room.available_permits().min(MOST_TAKEN), kind.job.policy.lease);
        shares.extend((most > 0).then_some(Share {
            list: kind.list,
            most,
            put_off_by: due_in(lease),
        }));
    }
    if shares.is_empty() {
        return Ok(());
    }
    let taken = engine.records.index(Op::Take(shares.clone()), Purpose::Other).await?.entries;
    let is_full =
        |share: &Share| taken.iter().filter(|it| it.0.list == share.list).count() >= share.most;
    let is_behind = shares.iter().any(is_full);
    for (entry, _) in taken {
        let declared = kinds.iter().filter(|it| it.list == entry.list);
        if let Some(&kind) = declared.max_by_key(|it| it.room.available_permits()) {
            let (kind, place) = (kind.clone(), kind.place_now());
            engine.keeper.spawn_work(move || kind.pick_up(entry, place));
        }
    }
    if is_behind {
        board.is_behind.store(true, SeqCst);
        board.bell.notify_one();
    }
    Ok(())
}
