//! One thread's connections to one server. Running work has a connection of its own, so that
//! new claims and large replays cannot hold up a renewal.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use deadpool_redis::redis::{RedisResult, Value};
use tokio::sync::{Semaphore, SemaphorePermit};

use super::{
    address::Host,
    command::{Command, Purpose, Writes},
    link::Link,
    session::Session,
    source::Source,
    survey::Facts,
    wire::Toward,
};
use crate::store::StoreError;

/// The most that one connection has asked of Redis and not yet received. What is beyond it waits
/// in this process, so Redis is idle soon after a load ends.
const WINDOW_BYTES: usize = 8 << 20;

/// A call is charged at least this, since the size of its reply is not known.
const LEAST_CHARGE: usize = 32 << 10;

pub(super) struct Node {
    pub host: Host,
    pub general: Lane,
    owners: Lane,
    /// For writes that wait for replicas, which blocks a connection.
    replicas: Link,
    /// The count that the service gave to `wait_for_replicas`.
    asked_for: Option<u32>,
}

pub(super) struct Lane {
    pub link: Link,
    window: Semaphore,
    /// The head of the queue works out its charge when it gets there.
    queue: tokio::sync::Mutex<()>,
    recent_reply_bytes: AtomicUsize,
}

/// The right to send one call, or several.
pub(super) struct Ticket<'a> {
    pub lane: &'a Lane,
    pub session: Arc<Session>,
    room: Option<SemaphorePermit<'a>>,
}

impl Ticket<'_> {
    /// What the server says of itself, if that bears on the call.
    pub async fn facts(&self, command: &Command) -> RedisResult<Facts> {
        if !command.needs_facts() {
            return Ok(Facts::default());
        }
        self.session.survey.facts(self.session.wire(), Toward::Key(command.key())).await
    }

    /// Takes over the room of another ticket for the same session.
    #[inline]
    pub fn merge(&mut self, other: Self) {
        if let Some((room, more)) = self.room.as_mut().zip(other.room) {
            room.merge(more);
        }
    }
}

impl Node {
    pub fn new(source: &Arc<Source>, host: Host) -> Self {
        let lane = || Lane {
            link: Link::new(source, &host, 0),
            window: Semaphore::new(WINDOW_BYTES),
            queue: tokio::sync::Mutex::default(),
            recent_reply_bytes: AtomicUsize::new(0),
        };
        let replicas = Link::new(source, &host, source.replicas.unwrap_or(1));
        Self { general: lane(), owners: lane(), replicas, asked_for: source.replicas, host }
    }

    /// The link on which the call must wait for replicas, if it must.
    pub fn replicas_for(&self, command: &Command, facts: &Facts) -> Option<&Link> {
        let waits = match self.asked_for {
            Some(count) => count > 0 && command.writes != Writes::Other,
            None => facts.has_replica && command.writes == Writes::Claim { holds: true },
        };
        waits.then_some(&self.replicas)
    }

    /// A ticket that needs no wait, if there is one. A save shares the batches of new work for as
    /// long as that is quick.
    #[inline]
    pub fn ticket_now(&self, command: &Command) -> Option<Ticket<'_>> {
        let lane = &self.general;
        let is_calm = lane.charge(command) == LEAST_CHARGE as u32
            && lane.window.available_permits() > WINDOW_BYTES / 2;
        if command.purpose == Purpose::Renewal || (command.purpose == Purpose::Save && !is_calm) {
            return None;
        }
        let room = lane.window.try_acquire_many(lane.charge(command)).ok()?;
        Some(Ticket { lane, session: lane.link.if_open()?, room: Some(room) })
    }

    pub async fn ticket(&self, command: &Command) -> Result<Ticket<'_>, StoreError> {
        let lane = if command.purpose == Purpose::NewWork { &self.general } else { &self.owners };
        let mut room = None;
        if command.purpose != Purpose::Renewal {
            let _head = lane.queue.lock().await;
            room = lane.window.acquire_many(lane.charge(command)).await.ok();
        }
        Ok(Ticket { lane, session: lane.link.session().await?, room })
    }
}

impl Lane {
    #[inline]
    fn charge(&self, command: &Command) -> u32 {
        let bytes = command.size().max(self.recent_reply_bytes.load(Relaxed));
        bytes.clamp(LEAST_CHARGE, WINDOW_BYTES) as u32
    }

    #[inline]
    pub fn note_reply(&self, reply: &Value) {
        let bytes = match reply.as_sequence().and_then(<[Value]>::first).unwrap_or(reply) {
            Value::BulkString(bytes) => bytes.len(),
            _ => 0,
        };
        let recent = self.recent_reply_bytes.load(Relaxed);
        self.recent_reply_bytes.store(bytes.max(recent - recent / 16), Relaxed);
    }
}
