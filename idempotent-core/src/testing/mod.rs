//! Tools for your own tests.

mod contract;
mod index;
mod tasks;

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;

pub use self::contract::check_store;
use crate::{
    MemoryStore,
    records::entries::entry_for,
    store::{
        Action, Call, Listed, Listing, Purpose, Record, RecordId, Reply, Revision, Store,
        StoreError, Stored, Wanted, async_trait,
        index::{Entry, Op},
    },
};

/// A memory store whose clock and faults a test controls. Clones share both.
///
/// ```
/// # use std::time::Duration;
/// use idempotent_core::{Engine, Job, Outcome, testing::TestStore};
///
/// # #[tokio::main] async fn main() {
/// let store = TestStore::new();
/// let engine = Engine::new(store.clone());
/// let run = || engine.run(Job::new("mail", "m-1"), |it| async move { anyhow::Ok(it.number()) });
///
/// store.abandon_next_attempt();
/// assert!(matches!(run().await, Outcome::Ran(1)));
/// assert!(matches!(run().await, Outcome::Ran(2)));
/// assert!(matches!(run().await, Outcome::Replayed(2)));
///
/// store.advance(Duration::from_secs(3600));
/// assert!(matches!(run().await, Outcome::Ran(1)));
/// # }
/// ```
#[derive(Clone, Debug, Default)]
pub struct TestStore {
    memory: MemoryStore,
    faults: Arc<Mutex<Faults>>,
}

#[derive(Debug, Default)]
struct Faults {
    calls: usize,
    attempts: usize,
    /// The key's record of an attempt whose business record was just abandoned.
    follower: bool,
    /// The entry of each abandoned attempt, which a dead process would leave.
    abandoned: Vec<Entry>,
    /// The names of the steps after which an attempt is to die, each once.
    last_steps: Vec<String>,
}

impl TestStore {
    /// An empty store without faults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Moves the store's clock on, so that records expire and leases lapse.
    pub fn advance(&self, time: Duration) {
        self.memory.advance(time);
    }

    /// Makes the next store call fail as `store-unavailable`. Call it again to fail one more.
    pub fn fail_next_call(&self) {
        self.faults.lock().calls += 1;
    }

    /// Makes the next attempt that ends look as if its process had died just before its save.
    ///
    /// Its work runs, its steps are saved, and its caller is answered. Its result is lost and its
    /// lease has lapsed, so the next request meets an unknown outcome.
    pub fn abandon_next_attempt(&self) {
        self.faults.lock().attempts += 1;
    }

    /// Makes the next attempt that saves the step `name` look as if its process had died right after.
    ///
    /// The step is saved and gives `in-progress`, no further step runs, and the lease has lapsed. It
    /// sees no waits, and no steps of an engine that encrypts.
    pub fn crash_after_step(&self, name: &str) {
        self.faults.lock().last_steps.push(name.to_owned());
    }

    /// If this renewal saves such a step, writes it as a dead process's, which its owner cannot renew.
    async fn crashes(&self, call: Call<'_>) -> Result<bool, StoreError> {
        let Action::Replace(expected, record, _) = call.action else { return Ok(false) };
        let Some(step) = record.finished_steps().next_back() else { return Ok(false) };
        let is_saved = |it: Stored| it.record.finished_steps().any(|saved| saved == step);
        if !record.is_running() || self.memory.get(call.id).await?.is_none_or(is_saved) {
            return Ok(false);
        }
        {
            let last_steps = &mut self.faults.lock().last_steps;
            let Some(at) = last_steps.iter().position(|it| it == step) else { return Ok(false) };
            last_steps.remove(at);
        }
        let revision = Revision { token: !expected.token, sequence: 0 };
        let dead = Record { revision, ..record.clone() };
        self.memory.replace(call.id, expected, &dead, dead.retention).await?;
        if let Some(entry) = entry_for(call.id, &dead) {
            self.memory.call(Call { action: Action::Index(&Op::Put(entry, 0)), ..call }).await?;
        }
        Ok(true)
    }

    fn enter(&self) -> Result<(), StoreError> {
        let mut faults = self.faults.lock();
        let Some(left) = faults.calls.checked_sub(1) else {
            return Ok(());
        };
        faults.calls = left;
        Err(StoreError::unavailable("`TestStore::fail_next_call` failed this call").unapplied())
    }

    /// The entry of an abandoned attempt stays, and is due.
    fn as_a_dead_process_would(&self, op: &Op) -> Op {
        let (Op::Put(entry, _) | Op::Remove(entry)) = op else { return op.clone() };
        let abandoned = &mut self.faults.lock().abandoned;
        match abandoned.iter().position(|it| it == entry) {
            Some(at) => {
                abandoned.swap_remove(at);
                Op::Put(*entry, 0)
            }
            None => op.clone(),
        }
    }

    /// If this final write is to be lost, lets the claim's lease lapse in its place.
    async fn abandons(&self, id: &RecordId, expected: Revision) -> Result<bool, StoreError> {
        let Some(claim) = self.memory.get(id).await?.filter(Stored::is_live) else {
            return Ok(false);
        };
        {
            let mut faults = self.faults.lock();
            if !std::mem::take(&mut faults.follower) {
                let Some(left) = faults.attempts.checked_sub(1) else {
                    return Ok(false);
                };
                (faults.attempts, faults.follower) = (left, id.key().is_none());
            }
            faults.abandoned.extend(entry_for(id, &claim.record));
        }
        self.memory.replace(id, expected, &claim.record, claim.record.retention).await
    }
}

#[async_trait]
impl Store for TestStore {
    /// Calls to the index and for a move's stage never fail, since they come at any time.
    async fn call(&self, call: Call<'_>) -> Result<Reply, StoreError> {
        let last_write = match call.action {
            _ if call.purpose == Purpose::Sign => return self.memory.call(call).await,
            Action::Index(op) => {
                let op = self.as_a_dead_process_would(op);
                return self.memory.call(Call { action: Action::Index(&op), ..call }).await;
            }
            Action::Replace(expected, record, _) if !record.is_running() => Some(expected),
            Action::Delete(expected) => expected,
            _ => None,
        };
        self.enter()?;
        if self.crashes(call).await? {
            return Ok(Reply::changed(false));
        }
        if let Some(expected) = last_write
            && self.abandons(call.id, expected).await?
        {
            return Ok(Reply::changed(true));
        }
        self.memory.call(call).await
    }

    async fn ping(&self) -> Result<(), StoreError> {
        self.enter()
    }

    fn list<'a>(&'a self, listing: &'a Listing) -> Listed<'a> {
        // A submit asks whether the store can list, and goes on if that fails.
        if listing.wanted == Wanted::Nothing {
            return self.memory.list(listing);
        }
        match self.enter() {
            Ok(()) => self.memory.list(listing),
            Err(error) => Box::pin(futures::stream::iter([Err(error)])),
        }
    }
}
