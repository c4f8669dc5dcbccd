//! What all nodes share: the stores, the dice and the history.

use std::{collections::HashMap, time::Duration};

use idempotent_core::{
    MemoryStore,
    store::{Record, RecordId, Revision, Store, Stored},
};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use crate::{
    LEASE,
    history::History,
    ms,
    plan::{Plan, Removed, Stage},
    stories::Story,
};

pub const RUNNING: u8 = 0;
const FINISHED: u8 = 3;

pub fn state(record: &Record) -> u8 {
    record.to_bytes()[13] & 0x0F
}

/// Such records look finished, and hold no result of any work.
pub fn is_the_librarys(id: &RecordId) -> bool {
    id.operation() == "idempotent"
}

pub struct World {
    pub plan: Plan,
    pub history: Mutex<History>,
    pub random: Mutex<fastrand::Rng>,
    pub storm_ends: Instant,
    outage_ends: Mutex<Instant>,
    /// The old store and the new.
    pub stores: [MemoryStore; 2],
    /// The first finished record under each name.
    finished: Mutex<HashMap<String, Record>>,
}

impl World {
    pub fn new(plan: Plan, random: fastrand::Rng, stores: [MemoryStore; 2]) -> Self {
        Self {
            plan,
            history: Mutex::new(History::new(plan)),
            random: Mutex::new(random),
            storm_ends: Instant::now() + plan.storm,
            outage_ends: Mutex::new(Instant::now()),
            stores,
            finished: Mutex::default(),
        }
    }

    pub fn below(&self, limit: u64) -> u64 {
        self.random.lock().u64(..limit)
    }

    pub fn is_stormy(&self) -> bool {
        Instant::now() < self.storm_ends
    }

    /// When the last fault is over, and the last late call has landed.
    pub fn calm_begins(&self) -> Instant {
        self.storm_ends + 3 * LEASE
    }

    /// The checks in the calm read the index, whose order is random. It must not change their timing.
    pub fn latency(&self) -> Duration {
        ms(if Instant::now() < self.calm_begins() { self.below(4) } else { 2 })
    }

    pub fn note(&self, what: &'static str, key: u64) {
        self.history.lock().note(what, key as usize);
    }

    pub fn require(&self, holds: bool, otherwise: &'static str) {
        self.history.lock().require(holds, otherwise);
    }

    /// For every node at once. Its records stay, and its clock goes on.
    pub fn stop_store_for(&self, length: Duration) {
        self.note("outage", length.as_secs());
        *self.outage_ends.lock() = Instant::now() + length;
    }

    pub fn is_store_out(&self) -> bool {
        Instant::now() < *self.outage_ends.lock()
    }

    /// Mostly a moment, and sometimes longer than the lease.
    pub async fn take_time(&self) {
        let outlasts_outage = self.plan.story == Story::Outage && self.is_stormy();
        let long = if outlasts_outage { 6 * LEASE } else { 2 * LEASE };
        let longest = if self.below(3) == 0 { long } else { ms(50) };
        sleep(ms(self.below(longest.as_millis() as u64))).await;
    }

    pub async fn apply(&self, store: usize, id: &RecordId, call: &Call) -> Answer {
        let memory = &self.stores[store];
        let fence = async |expected| match self.plan.removed {
            Removed::Fencing => {
                memory.get(id).await.unwrap().map_or(expected, |it| it.record().revision())
            }
            _ => expected,
        };
        let (mut found, mut done) = (None, false);
        match call {
            Call::Get => found = memory.get(id).await.unwrap(),
            Call::Insert(new, keep) => {
                found = memory.insert(id, new, *keep).await.unwrap().map(|it| self.as_told(it));
            }
            Call::Replace(expected, new, keep) => {
                done = memory.replace(id, fence(*expected).await, new, *keep).await.unwrap();
            }
            Call::Delete(None) => done = memory.delete(id, None).await.unwrap(),
            Call::Delete(Some(expected)) => {
                done = memory.delete(id, Some(fence(*expected).await)).await.unwrap();
            }
        }
        // A result is stored once it is in the store that every server has.
        let is_shared = store == usize::from(self.plan.stages[1] == Stage::New);
        let is_written = done || (matches!(call, Call::Insert(..)) && found.is_none());
        if is_shared && is_written && !is_the_librarys(id) && self.plan.story.keeps_every_result() {
            self.watch(memory, id).await;
        }
        (found, done)
    }

    /// What an insert says of the record that it found.
    fn as_told(&self, found: Stored) -> Stored {
        if self.plan.as_redis && state(found.record()) == FINISHED {
            return Stored::without_expiry(found.record().clone());
        }
        found
    }

    /// A transaction commits with the write that finishes its record, so there may be only one.
    async fn watch(&self, memory: &MemoryStore, id: &RecordId) {
        let now = memory.get(id).await.unwrap().map(|stored| stored.record().clone());
        let (mut finished, mut history) = (self.finished.lock(), self.history.lock());
        match (finished.get(&id.name()), now) {
            (Some(first), now) => history
                .require(now.as_ref() == Some(first), "a stored result was overwritten or deleted"),
            (None, Some(now)) if state(&now) == FINISHED => {
                finished.insert(id.name(), now);
                history.stored(id.operation());
            }
            _ => {}
        }
    }
}

pub enum Call {
    Get,
    Insert(Record, Duration),
    Replace(Revision, Record, Duration),
    Delete(Option<Revision>),
}

pub type Answer = (Option<Stored>, bool);
