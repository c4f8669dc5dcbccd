//! Picks up what is due. One call asks for all of a server's names, on the keeper's thread.

use std::{
    any::Any,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

use super::{
    family,
    kind::{Kind, Roster},
    links,
    place::Signals,
};
use crate::{
    engine::Core,
    records::{
        entries::{About, CHILDREN, LINKS, Lists},
        index::STRANDED_AFTER,
    },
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
pub(crate) struct Board {
    kinds: Mutex<Vec<Arc<Kind>>>,
    pub(crate) signals: Arc<Signals>,
    /// Whether a task has been given the engine's settings, which then must not change.
    pub(crate) has_tasks: AtomicBool,
}

impl Board {
    pub fn takes(&self, list: List) -> bool {
        self.kinds.lock().iter().any(|kind| kind.list == list)
    }

    pub fn kinds(&self) -> Vec<Arc<Kind>> {
        self.kinds.lock().clone()
    }

    pub fn has_tasks(&self) -> bool {
        self.has_tasks.load(SeqCst)
    }
}

/// What a task is declared on.
pub(crate) struct Host {
    pub core: Core,
    pub board: Arc<Board>,
    pub roster: Arc<Roster>,
    /// The engine's gauges, which go on for as long as it takes tasks, whoever keeps the engine.
    pub _gauges: Option<Arc<dyn Any + Send + Sync>>,
}

pub(crate) fn join(host: Host, kind: Arc<Kind>) {
    let mut kinds = host.board.kinds.lock();
    kinds.push(kind);
    let is_first = kinds.len() == 1;
    // A poller that cannot be spawned is dropped here, and takes this lock.
    drop(kinds);
    if is_first {
        let (runtime, poller) = (host.core.keeper.runtime.clone(), Arc::new(Poller(host)));
        runtime.spawn(runtime.restarting("takes tasks", move || poll(poller.clone())));
    } else {
        host.board.signals.bell.notify_one();
    }
}

/// Empties the board at a drain, or when its runtime ends, so that nothing counts as taken here.
struct Poller(Host);

impl Drop for Poller {
    fn drop(&mut self) {
        let _kinds = std::mem::take(&mut *self.0.board.kinds.lock());
    }
}

async fn poll(poller: Arc<Poller>) {
    let Host { core, board, .. } = &poller.0;
    let (signals, mut is_failing) = (&board.signals, false);
    // When the others were last told that this server takes each kind.
    let mut told = Vec::new();
    while !core.keeper.busy.is_closed() {
        let kinds = board.kinds();
        told.resize(kinds.len(), None);
        let round = take(core, signals, &kinds).await.and(tell(&kinds, &mut told).await);
        if let Some(error) = round.as_ref().err().filter(|_| !is_failing) {
            tracing::error!(error = error.to_string(), "cannot take tasks");
        }
        let is_back = is_failing && round.is_ok();
        is_failing = round.is_err();
        if is_failing {
            told.clear();
        }
        (core.tend_index)(core);
        let is_busy = signals.last_freed.lock().is_some_and(|at| at.elapsed() < BUSY_FOR);
        // An outage may have been a failover, which loses the last entries, and the last note too.
        if is_back {
            core.records.pace.notes_of_work.give_back();
        }
        if is_back || is_busy || kinds.iter().any(|kind| !kind.running.lock().is_empty()) {
            core.note_work();
        }
        let pause = if is_busy { BUSY_PAUSE } else { IDLE_PAUSE };
        let _ = timeout(pause, signals.bell.notified()).await;
    }
}

async fn tell(kinds: &[Arc<Kind>], told: &mut [Option<Instant>]) -> Result<(), StoreError> {
    for (kind, told) in kinds.iter().zip(told) {
        if told.is_none_or(|at| at.elapsed() > STRANDED_AFTER / 3) {
            kind.policy.validate().map_err(StoreError::refusing)?;
            let taker = About::Taker(kind.list).entry();
            kind.core.records.index().put(taker, due_in(STRANDED_AFTER), Purpose::Other).await?;
            *told = Some(Instant::now());
        }
    }
    Ok(())
}

/// Returns how many entries it took. Each is put off for a lease, which is when a claim that is made
/// now would lapse.
pub(crate) async fn take(
    core: &Core,
    signals: &Signals,
    kinds: &[Arc<Kind>],
) -> Result<usize, StoreError> {
    let errands = &core.keeper.errands;
    let _taking = errands.token();
    core.check_room_for_tasks()?;
    core.records.check_open().await?;
    let mut asked = Vec::new();
    for kind in kinds.iter().filter(|it| it.policy.validate().is_ok()) {
        let (most, put_off_by) = (kind.room.free().min(MOST_TAKEN), due_in(kind.policy.lease));
        if most == 0 {
            kind.room.note_due();
        } else {
            let shares = Lists::of(kind.list).all().map(|list| Share { list, most, put_off_by });
            asked.push((kind, kind.room.signs(), shares));
        }
    }
    let put_off_by = due_in(family::LOOK_EVERY);
    let upkeep = [CHILDREN, LINKS].map(|list| Share { list, most: MOST_TAKEN, put_off_by });
    let shares = asked.iter().flat_map(|(_, _, shares)| *shares).chain(upkeep).collect();
    let taken = core.records.index().ask(Op::Take(shares), Purpose::Other).await?.entries;
    signals.first_poll.get_or_init(Instant::now);
    let taken_from = |list| taken.iter().map(|it| it.0).filter(move |entry| entry.list == list);

    let runtime = &core.keeper.runtime;
    for (kind, signs, shares) in asked {
        // Work that has begun goes before new work.
        for entry in shares.iter().rev().flat_map(|share| taken_from(share.list)) {
            let pick_up = kind.clone().pick_up(entry, kind.room.place_now());
            runtime.spawn_beside_tasks(errands.track_future(pick_up));
        }
        if shares.iter().all(|share| taken_from(share.list).count() < share.most) {
            kind.room.note_caught_up(signs);
        } else {
            kind.room.note_due();
        }
    }
    for entry in taken_from(CHILDREN).chain(taken_from(LINKS)) {
        let records = core.records.clone();
        let look = async move {
            let _ = match entry.list {
                LINKS => links::look_after(&records, entry).await,
                _ => family::look_after(&records, entry).await,
            };
        };
        runtime.spawn_beside_tasks(errands.track_future(look));
    }
    // At a page a second, a busy service would leave more than it clears away.
    if upkeep.iter().any(|share| taken_from(share.list).count() == share.most) {
        *signals.last_freed.lock() = Some(Instant::now());
    }
    Ok(taken.len())
}
