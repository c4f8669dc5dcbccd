//! One thread's links to one server, and how much each may have in flight.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use deadpool_redis::redis::Value;
use tokio::sync::{Semaphore, SemaphorePermit};

use super::{
    address::Host,
    facts::{Facts, must_last},
    link::Link,
    source::Source,
};
use crate::store::{Call, Purpose};

/// The most that one connection has asked of Redis and not yet received. What is beyond it waits
/// in this process, so Redis is idle soon after a load ends.
const WINDOW_BYTES: usize = 8 << 20;

/// A call is charged at least this, since the size of its reply is not known.
const LEAST_CHARGE: usize = 32 << 10;

pub(crate) struct Node {
    pub host: Host,
    pub general: Arc<Link>,
    /// For running work, so that new claims and large replays cannot hold it up.
    owners: Arc<Link>,
    /// For writes that wait for replicas, which blocks a connection.
    pub replicas: Arc<Link>,
    /// The count that the service gave to `wait_for_replicas`.
    asked_for: Option<u32>,
}

impl Node {
    pub(super) fn new(source: &Arc<Source>, host: Host) -> Self {
        let link = |replicas| Link::new(source, &host, replicas);
        let replicas = link(source.replicas.unwrap_or(1));
        Self { general: link(0), owners: link(0), replicas, asked_for: source.replicas, host }
    }

    pub(super) fn waits_for_replicas(&self, call: &Call<'_>, facts: &Facts) -> bool {
        match self.asked_for {
            Some(count) => {
                let runs = call.action.record().is_some_and(|it| it.0.is_running());
                count > 0 && (runs || must_last(call))
            }
            None => facts.has_replica && must_last(call),
        }
    }

    /// Chooses a call's link, and waits for room on it. A renewal needs none, and a save shares the
    /// batches of new work for as long as that is quick.
    pub(super) async fn room(
        &self,
        purpose: Purpose,
        bytes: usize,
    ) -> (&Arc<Link>, Option<SemaphorePermit<'_>>) {
        let is_quick = || self.general.window.is_calm(bytes) && self.general.is_open();
        let link = match purpose {
            Purpose::Renewal => return (&self.owners, None),
            Purpose::Save | Purpose::Finish if !is_quick() => &self.owners,
            _ => &self.general,
        };
        (link, link.window.take(bytes).await)
    }
}

pub(super) struct Window {
    room: Semaphore,
    /// The head of the queue works out its charge when it gets there.
    queue: tokio::sync::Mutex<()>,
    recent_reply_bytes: AtomicUsize,
}

impl Window {
    pub fn new() -> Self {
        let (queue, recent_reply_bytes) = Default::default();
        Self { room: Semaphore::new(WINDOW_BYTES), queue, recent_reply_bytes }
    }

    async fn take(&self, bytes: usize) -> Option<SemaphorePermit<'_>> {
        if let Ok(room) = self.room.try_acquire_many(self.charge(bytes)) {
            return Some(room);
        }
        let _head = self.queue.lock().await;
        self.room.acquire_many(self.charge(bytes)).await.ok()
    }

    fn is_calm(&self, bytes: usize) -> bool {
        self.charge(bytes) == LEAST_CHARGE as u32
            && self.room.available_permits() > WINDOW_BYTES / 2
    }

    fn charge(&self, bytes: usize) -> u32 {
        bytes.max(self.recent_reply_bytes.load(Relaxed)).clamp(LEAST_CHARGE, WINDOW_BYTES) as u32
    }

    pub fn note_reply(&self, reply: &Value) {
        let bytes = match reply.as_sequence().and_then(<[Value]>::first).unwrap_or(reply) {
            Value::BulkString(bytes) => bytes.len(),
            _ => 0,
        };
        let recent = self.recent_reply_bytes.load(Relaxed);
        self.recent_reply_bytes.store(bytes.max(recent - recent / 16), Relaxed);
    }
}
