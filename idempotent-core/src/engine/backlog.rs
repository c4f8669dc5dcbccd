//! Writes that the keeper retries: a few at a time, so that each gets through.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    sync::Semaphore,
    time::{Instant, sleep},
};

use super::{keeper::Keeper, lease::Lease};
use crate::{
    RefusalCode,
    record::{Record, VACANT_FOR},
    records::{Records, entries::entry_for, write::Write},
    request::name::Hash,
    store::{Action, Purpose, RecordId, StoreError},
    telemetry,
};

const FIRST_PAUSE: Duration = Duration::from_millis(25);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// A save goes on for as long as its record would be kept, if that is longer.
const RETRY_FOR: Duration = Duration::from_secs(10 * 60);

const SAVES_AT_ONCE: usize = 64;
/// With this many saves behind, or half of their bytes, new work is refused.
const MOST_SAVES: usize = 1024;
/// Past this, a response waits without its body.
const MOST_SAVED_BYTES: usize = 128 << 20;

/// Claims time out when the store is overloaded, so few are taken back at once.
const UNDOS_AT_ONCE: usize = 16;
const MOST_UNDOS: usize = 8192;

pub(crate) enum Chore {
    /// Records how an attempt ended, authority first. Its lease lasts until then.
    Save(Vec<Write>, Arc<Lease>),
    /// Takes back claims under which no work ran.
    Undo(Vec<Write>),
    /// Takes back a first claim that may have landed, or may yet, by leaving this vacant record in
    /// its place. The claims on one record share one.
    Vacate(RecordId, Box<Record>),
}

pub(crate) struct Backlog {
    keeper: Arc<Keeper>,
    saves: AtomicUsize,
    saved_bytes: AtomicUsize,
    save_turns: Semaphore,
    undos: AtomicUsize,
    undo_turns: Semaphore,
    /// By record, the tokens of the first claims that may have landed there.
    strays: Mutex<HashMap<Hash, Vec<u64>>>,
}

impl Backlog {
    pub fn new(keeper: Arc<Keeper>) -> Self {
        Self {
            keeper,
            saves: AtomicUsize::new(0),
            saved_bytes: AtomicUsize::new(0),
            save_turns: Semaphore::new(SAVES_AT_ONCE),
            undos: AtomicUsize::new(0),
            undo_turns: Semaphore::new(UNDOS_AT_ONCE),
            strays: Mutex::default(),
        }
    }

    pub fn check_room(&self) -> Result<(), StoreError> {
        let (saves, bytes) = (self.saves.load(Relaxed), self.saved_bytes.load(Relaxed));
        if saves >= MOST_SAVES || bytes >= MOST_SAVED_BYTES / 2 {
            return Err(StoreError::unavailable(format!(
                "{saves} results are waiting to be saved"
            )));
        }
        Ok(())
    }

    /// Returns false if a chore for the record is under way, and will see to this claim too.
    fn add_stray(&self, id: &RecordId, token: u64) -> bool {
        let mut strays = self.strays.lock();
        let tokens = strays.entry(id.hash()).or_default();
        tokens.push(token);
        tokens.len() == 1
    }

    async fn vacate(
        &self,
        records: &Records,
        id: &RecordId,
        vacant: &mut Record,
    ) -> Result<(), StoreError> {
        loop {
            let tokens = self.strays.lock().get(&id.hash()).cloned().unwrap_or_default();
            let reply =
                records.call(id, Action::Insert(vacant, VACANT_FOR), Purpose::Undo, None).await?;
            let is_stray =
                |it: &Record| it.revision.sequence == 0 && tokens.contains(&it.revision.token);
            if let Some(stray) = reply.found.map(|it| it.record).filter(|it| is_stray(it)) {
                vacant.revision.token = stray.revision.token;
                let replace = Action::Replace(stray.revision, vacant, VACANT_FOR);
                if !records.call(id, replace, Purpose::Undo, None).await?.changed {
                    continue;
                }
                // The claim may have brought its entry. One that stays goes when it is next read.
                if let Some(entry) = entry_for(id, &stray) {
                    let _ = records.index().refile(entry, id, None).await;
                }
            }
            let mut strays = self.strays.lock();
            if strays.get(&id.hash()).is_none_or(|now| now.len() == tokens.len()) {
                strays.remove(&id.hash());
                return Ok(());
            }
        }
    }

    /// Goes on with a chore in the background. A drain waits for it.
    pub(crate) fn retry(self: &Arc<Self>, records: &Arc<Records>, mut chore: Chore) {
        let (backlog, mut bytes) = (&**self, 0);
        match &mut chore {
            Chore::Save(writes, _) => {
                let size = |writes: &[Write]| writes.iter().map(Write::size).max().unwrap_or(0);
                if backlog.saved_bytes.load(Relaxed) + size(writes) > MOST_SAVED_BYTES {
                    drop_bodies(writes);
                }
                bytes = size(writes);
            }
            Chore::Vacate(id, vacant) if !backlog.add_stray(id, vacant.revision.token) => return,
            _ if backlog.undos.load(Relaxed) >= MOST_UNDOS => {
                return chore.give_up(backlog, "backlog");
            }
            _ => {}
        }
        chore.count_in(backlog).fetch_add(1, Relaxed);
        backlog.saved_bytes.fetch_add(bytes, Relaxed);
        let (shared, records, running) = (self.clone(), records.clone(), self.keeper.busy.token());
        self.keeper.runtime.spawn(async move {
            let backlog = &*shared;
            if chore.see_through(backlog, &records).await.is_err() {
                chore.give_up(backlog, "store");
            }
            chore.count_in(backlog).fetch_sub(1, Relaxed);
            backlog.saved_bytes.fetch_sub(bytes, Relaxed);
            drop(running);
        });
    }
}

impl Chore {
    fn count_in<'a>(&self, backlog: &'a Backlog) -> &'a AtomicUsize {
        if matches!(self, Self::Save(..)) { &backlog.saves } else { &backlog.undos }
    }

    async fn see_through(
        &mut self,
        backlog: &Backlog,
        records: &Records,
    ) -> Result<(), StoreError> {
        let (turns, limit) = match self {
            Self::Save(_, lease) => (&backlog.save_turns, RETRY_FOR.max(lease.retention())),
            _ => (&backlog.undo_turns, RETRY_FOR),
        };
        let (start, mut pause, mut failures_alone) = (Instant::now(), FIRST_PAUSE, 0);
        loop {
            // The turn is kept through the pause, which bounds the calls to a store that is down.
            let _turn = turns.acquire().await;
            let Err(error) = self.try_once(backlog, records).await else { return Ok(()) };
            let may_pass = error.is_outage()
                || error.is_too_large()
                || error.code() == RefusalCode::NotConfigured;
            if !may_pass || start.elapsed() > limit {
                return Err(error);
            }
            // A store that takes the renewals and not the save may take less.
            if let Self::Save(writes, lease) = self
                && start.elapsed() > lease.policy.lease
            {
                failures_alone = if lease.is_fresh() { failures_alone + 1 } else { 0 };
                if failures_alone > 2 {
                    drop_bodies(writes);
                }
            }
            sleep(pause).await;
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    }

    async fn try_once(&mut self, backlog: &Backlog, records: &Records) -> Result<(), StoreError> {
        match self {
            Self::Save(writes, lease) => lease.save(writes).await,
            Self::Vacate(id, vacant) => backlog.vacate(records, id, vacant).await,
            Self::Undo(writes) => {
                while let Some(write) = writes.first() {
                    write.send(records, Purpose::Undo).await?;
                    writes.remove(0);
                }
                Ok(())
            }
        }
    }

    fn give_up(&self, backlog: &Backlog, reason: &'static str) {
        let id = match self {
            Self::Save(writes, lease) => {
                lease.end();
                writes.first().map(|write| &write.id)
            }
            Self::Undo(writes) => writes.first().map(|write| &write.id),
            Self::Vacate(id, _) => {
                backlog.strays.lock().remove(&id.hash());
                Some(id)
            }
        };
        let record = id.map(RecordId::name);
        tracing::error!(record, reason, "gave up on a write: the outcome is unknown");
        telemetry::count("idempotent_dropped_writes_total", "reason", reason);
    }
}

fn drop_bodies(writes: &mut [Write]) {
    for write in writes {
        write.drop_body();
    }
}
