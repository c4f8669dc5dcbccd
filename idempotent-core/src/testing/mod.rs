//! Tools for your own tests.

mod contract;

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;

pub use self::contract::check_store;
use crate::{
    MemoryStore,
    record::State,
    request::name::Hash,
    store::{
        Action, Call, Listed, Listing, Purpose, Record, RecordId, Reply, Revision, Store,
        StoreError, Stored, Wanted, async_trait, index::Op,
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
    /// The record and the ticket of each abandoned attempt, whose entry a dead process would leave.
    abandoned: Vec<(Hash, u64)>,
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

    fn enter(&self) -> Result<(), StoreError> {
        let mut faults = self.faults.lock();
        let Some(left) = faults.calls.checked_sub(1) else {
            return Ok(());
        };
        faults.calls = left;
        Err(StoreError::unavailable("`TestStore::fail_next_call` failed this call").unapplied())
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
            let ticket = claim.record.task.as_ref().map_or(expected.token, |task| task.ticket);
            faults.abandoned.push((id.hash(), ticket));
        }
        self.memory.replace(id, expected, &claim.record, claim.record.retention).await
    }
}

#[async_trait]
impl Store for TestStore {
    async fn get(&self, id: &RecordId) -> Result<Option<Stored>, StoreError> {
        self.enter()?;
        self.memory.get(id).await
    }

    async fn insert(
        &self,
        id: &RecordId,
        record: &Record,
        keep: Duration,
    ) -> Result<Option<Stored>, StoreError> {
        self.enter()?;
        self.memory.insert(id, record, keep).await
    }

    async fn replace(
        &self,
        id: &RecordId,
        expected: Revision,
        record: &Record,
        keep: Duration,
    ) -> Result<bool, StoreError> {
        self.enter()?;
        if record.state != State::Running && self.abandons(id, expected).await? {
            return Ok(true);
        }
        self.memory.replace(id, expected, record, keep).await
    }

    async fn delete(&self, id: &RecordId, expected: Option<Revision>) -> Result<bool, StoreError> {
        self.enter()?;
        if let Some(expected) = expected
            && self.abandons(id, expected).await?
        {
            return Ok(true);
        }
        self.memory.delete(id, expected).await
    }

    /// Calls to the index and for a move's stage never fail, since they come at any time.
    async fn call(&self, call: Call<'_>) -> Result<Reply, StoreError> {
        if call.purpose == Purpose::Sign {
            return self.memory.call(call).await;
        }
        let Action::Index(op) = call.action else { return call.by_methods(self).await };
        let mut op = op.clone();
        if let Op::Put(entry, _) | Op::Remove(entry) = op {
            let abandoned = &mut self.faults.lock().abandoned;
            if let Some(at) = abandoned.iter().position(|it| *it == (entry.hash, entry.ticket)) {
                abandoned.swap_remove(at);
                op = Op::Put(entry, 0);
            }
        }
        Ok(self.memory.index(call.id.prefix(), &op).into())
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
