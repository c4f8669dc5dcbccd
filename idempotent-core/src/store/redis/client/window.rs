//! How much one connection may have in flight.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use deadpool_redis::redis::Value;
use tokio::sync::{Semaphore, SemaphorePermit};

/// The most that one connection has asked of Redis and not yet received. What is beyond it waits
/// in this process, so Redis is idle soon after a load ends.
const WINDOW_BYTES: usize = 8 << 20;

/// A call is charged at least this, since the size of its reply is not known.
const LEAST_CHARGE: usize = 32 << 10;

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

    pub async fn take(&self, bytes: usize) -> Option<SemaphorePermit<'_>> {
        if let Ok(room) = self.room.try_acquire_many(self.charge(bytes)) {
            return Some(room);
        }
        let _head = self.queue.lock().await;
        self.room.acquire_many(self.charge(bytes)).await.ok()
    }

    pub fn is_calm(&self, bytes: usize) -> bool {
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
