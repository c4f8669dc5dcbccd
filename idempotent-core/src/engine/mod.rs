//! Every decision about a key: who runs, who waits, who is refused, and what is stored.

pub(crate) mod attempt;
pub(crate) mod begin;
mod calls;
pub(crate) mod claim;
pub(crate) mod job;
mod seat;
pub(crate) mod support;
#[cfg(feature = "postgres")]
pub(crate) mod transaction;
mod waiting;
mod writes;

use std::{
    any::Any,
    fmt,
    hash::{BuildHasher, RandomState},
    sync::Arc,
    time::{Duration, SystemTime},
};

use tokio_util::task::TaskTracker;

use crate::{RedisStore, Refusal, RefusalCode, store::Store};

/// Short enough that a record's name fits Redis's smallest allocation for it.
const DEFAULT_PREFIX: &str = "idem";
const DEFAULT_STORE_TIMEOUT: Duration = Duration::from_secs(2);

/// Runs work once for a key, on one store. Clones share the store and what is running.
///
/// It needs a tokio runtime, of either flavour, with timers on.
#[derive(Clone)]
pub struct Engine {
    shared: Arc<Shared>,
    prefix: Arc<str>,
    store_timeout: Duration,
}

struct Shared {
    store: Box<dyn Store>,
    /// The same store, if it is this kind.
    redis: Option<RedisStore>,
    rooms: waiting::Rooms,
    budgets: writes::Budgets,
    /// Counts the attempts and background writes that [`Engine::drain`] waits for.
    busy: TaskTracker,
}

impl Engine {
    /// An engine on `store`.
    pub fn new(store: impl Store) -> Self {
        Self {
            shared: Arc::new(Shared {
                redis: (&store as &dyn Any).downcast_ref().cloned(),
                store: Box::new(store),
                rooms: waiting::Rooms::default(),
                budgets: writes::Budgets::default(),
                busy: TaskTracker::new(),
            }),
            prefix: DEFAULT_PREFIX.into(),
            store_timeout: DEFAULT_STORE_TIMEOUT,
        }
    }

    /// Keeps services on one store apart, and starts each record's name. Default: `idem`.
    ///
    /// Records made under another prefix are not found, so their keys run again.
    #[must_use]
    pub fn prefix(mut self, prefix: &str) -> Self {
        self.prefix = prefix.into();
        self
    }

    /// How long one store call may take before it counts as failed. Default: 2 seconds.
    #[must_use]
    pub fn store_timeout(mut self, timeout: Duration) -> Self {
        self.store_timeout = timeout;
        self
    }

    /// Checks that new work can be protected, for a readiness probe.
    ///
    /// # Errors
    /// `store-unavailable` if the store does not answer in time, or after [`drain`](Self::drain).
    pub async fn ping(&self) -> Result<(), Refusal> {
        if self.is_draining() {
            return Err(draining());
        }
        Ok(self.call("ping", self.store().ping()).await?)
    }

    /// Stops claiming keys, then waits until running work has finished and is saved.
    ///
    /// From then on new keys get `store-unavailable`, and finished ones still replay. Returns
    /// whether everything finished within `limit`.
    pub async fn drain(&self, limit: Duration) -> bool {
        self.shared.busy.close();
        let drained = tokio::time::timeout(limit, self.shared.busy.wait()).await.is_ok();
        if !drained {
            tracing::warn!(unfinished = self.shared.busy.len(), "gave up waiting for the drain");
        }
        drained
    }

    fn is_draining(&self) -> bool {
        self.shared.busy.is_closed()
    }
}

fn draining() -> Refusal {
    Refusal::explained(
        RefusalCode::StoreUnavailable,
        "This server is shutting down. Retry with the same key.",
    )
}

/// Each `RandomState` has keys of its own, without a system call. The time keeps apart copies of
/// one process that were restored from a snapshot.
fn new_token() -> u64 {
    RandomState::new().hash_one(SystemTime::now())
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Engine").field("prefix", &self.prefix).finish_non_exhaustive()
    }
}
