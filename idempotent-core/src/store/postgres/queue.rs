//! Where the store's calls wait for a connection. Tasks on the keeper's thread send them, so a
//! caller that blocks or gives up holds nothing. Writes that wait together share a statement.

use std::{
    collections::{HashMap, VecDeque},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use futures::future::{join, join_all};
use parking_lot::Mutex;
use sqlx::{Row, postgres::PgRow};
use tokio::{
    sync::oneshot,
    time::{Instant, sleep, timeout_at},
};

use super::{
    errors::Failure,
    pools::{Lane, Pools},
    sql::{self, Query, Verb, Write},
};
use crate::{runtime, store::StoreError};

/// With more, groups get smaller and commits more. With one, a dead connection would stop all.
const GROUPS_AT_ONCE: u32 = 2;
const MOST_IN_A_GROUP: usize = 128;
const BYTES_IN_A_GROUP: usize = 1 << 20;
/// While handlers have all of the service's connections, one more could only queue for them. So
/// claims gather for this long, and once more if that is still so. It leaves more of PostgreSQL's
/// time to those that run.
const GATHER_FOR: Duration = Duration::from_millis(4);
/// A connect or a statement gets this long, however soon its callers give up.
const PATIENCE: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(200);

pub(super) enum Statement {
    Shared(Write),
    Alone(Box<dyn Fn() -> Query + Send + Sync>),
}

pub(super) type Rows = Vec<Arc<PgRow>>;

/// Each lane has a queue for each verb, and one for what is sent alone.
type Key = (Lane, Option<Verb>);

struct Waiting {
    statement: Arc<Statement>,
    limit: Duration,
    send_by: Instant,
    /// Set by whichever comes first: a task that sends it, or its caller giving up.
    is_taken: Arc<AtomicBool>,
    reply: oneshot::Sender<Result<Rows, Failure>>,
}

#[derive(Default)]
struct Queue {
    waiting: VecDeque<Waiting>,
    senders: u32,
}

pub(super) struct Queues {
    pub pools: Pools,
    queues: Mutex<HashMap<Key, Queue>>,
}

impl Queues {
    pub fn new(pools: Pools) -> Arc<Self> {
        Arc::new(Self { pools, queues: Mutex::default() })
    }

    /// Runs a statement that is about no single record.
    pub async fn query(
        self: &Arc<Self>,
        lane: Lane,
        limit: Duration,
        query: impl Fn() -> Query + Send + Sync + 'static,
    ) -> Result<Rows, StoreError> {
        let send_by = Instant::now() + limit / 4 * 3;
        self.run(lane, Statement::Alone(Box::new(query)), limit, send_by).await
    }

    /// Runs and commits a statement. Until `send_by` it tries again where a row was locked, or the
    /// fault was the connection's.
    pub async fn run(
        self: &Arc<Self>,
        lane: Lane,
        statement: Statement,
        limit: Duration,
        send_by: Instant,
    ) -> Result<Rows, StoreError> {
        let statement = Arc::new(statement);
        let mut verb = statement.write().map(|write| write.verb);
        let (mut spare_connections, mut may_have_landed) = (self.pools.size() + 1, false);
        let mut pause = Duration::from_millis(1);
        let mut error = loop {
            match self.once((lane, verb), statement.clone(), limit, send_by).await {
                Ok(rows) if rows.is_empty() && statement.write().is_some() => {}
                Ok(rows) => return Ok(rows),
                // It may be another's row in the group that is locked.
                Err(Failure::Locked) => verb = None,
                Err(Failure::Connection(error)) if spare_connections > 0 => {
                    spare_connections -= 1;
                    may_have_landed |= error.may_have_landed;
                }
                Err(Failure::Connection(error) | Failure::Final(error)) => break error,
            }
            sleep(pause).await;
            pause = LONGEST_PAUSE.min(2 * pause);
        };
        error.may_have_landed |= may_have_landed;
        Err(error)
    }

    async fn once(
        self: &Arc<Self>,
        key: Key,
        statement: Arc<Statement>,
        limit: Duration,
        send_by: Instant,
    ) -> Result<Rows, Failure> {
        let ((reply, mut replied), is_taken) = (oneshot::channel(), Arc::<AtomicBool>::default());
        self.add(key, Waiting { statement, limit, send_by, is_taken: is_taken.clone(), reply })?;
        let reply = match timeout_at(send_by, &mut replied).await {
            Ok(reply) => reply,
            Err(_) if is_taken.swap(true, SeqCst) => replied.await,
            Err(_) => return Err(unsent()),
        };
        reply.map_err(StoreError::unavailable)?
    }

    fn add(self: &Arc<Self>, key: Key, waiting: Waiting) -> Result<(), StoreError> {
        let (keeper, mut queues) = (runtime::keeper()?, self.queues.lock());
        let queue = queues.entry(key).or_default();
        queue.waiting.push_back(waiting);
        if queue.senders < self.pools.size().min(key.1.map_or(u32::MAX, |_| GROUPS_AT_ONCE)) {
            queue.senders += 1;
            keeper.spawn(self.clone().send_all(key));
        }
        Ok(())
    }

    async fn send_all(self: Arc<Self>, key: Key) {
        while let Some(limit) = self.next_limit_or_leave(key) {
            for _ in 0..2 {
                if key == (Lane::NewWork, Some(Verb::Insert)) && self.pools.service_is_busy() {
                    sleep(GATHER_FOR).await;
                }
            }
            let acquired = self.pools.acquire(key.0, limit.max(PATIENCE)).await;
            let mut group = self.take_group(key);
            let query = match group.first().map(|it| &*it.statement) {
                Some(Statement::Alone(query)) => query(),
                Some(Statement::Shared(first)) => {
                    sql::shared(first.verb, group.iter().filter_map(|it| it.statement.write()))
                }
                None => continue,
            };
            let limit = group.iter().map(|it| it.limit).fold(PATIENCE, Duration::max);
            let all_left = join_all(group.iter_mut().map(|it| it.reply.closed()));
            let unwanted = join(sleep(PATIENCE), all_left);
            let rows = async { self.pools.execute(acquired?, query, limit, unwanted).await };
            match rows.await {
                Ok(rows) => hand_out(rows.into_iter().map(Arc::new).collect(), group),
                Err(failure) => {
                    for waiting in group {
                        _ = waiting.reply.send(Err(failure.clone()));
                    }
                }
            }
        }
    }

    fn next_limit_or_leave(&self, key: Key) -> Option<Duration> {
        let mut queues = self.queues.lock();
        let queue = queues.entry(key).or_default();
        let limit = queue.waiting.front().map(|first| first.limit);
        queue.senders -= u32::from(limit.is_none());
        limit
    }

    fn take_group(&self, key: Key) -> Vec<Waiting> {
        let (mut queues, mut group, mut bytes) = (self.queues.lock(), Vec::new(), 0);
        let (queue, now) = (queues.entry(key).or_default(), Instant::now());
        while group.len() < MOST_IN_A_GROUP
            && bytes < BYTES_IN_A_GROUP
            && let Some(next) = queue.next(group.first().filter(|_| key.1.is_none()))
        {
            if next.reply.is_closed() || next.send_by < now || next.is_taken.swap(true, SeqCst) {
                let _ = next.reply.send(Err(unsent()));
            } else {
                bytes += next.statement.write().map_or(0, |write| write.record.len());
                group.push(next);
            }
        }
        group
    }
}

impl Queue {
    /// A write that is sent `alone` takes along only its like for the same row. Sent one by one,
    /// those would lock each other out.
    fn next(&mut self, alone: Option<&Waiting>) -> Option<Waiting> {
        let Some(alone) = alone else { return self.waiting.pop_front() };
        let first = alone.statement.write()?;
        let is_alike = |it: &Write| it.verb == first.verb && it.name == first.name;
        let at = self.waiting.iter().position(|it| it.statement.write().is_some_and(is_alike))?;
        self.waiting.remove(at)
    }
}

impl Statement {
    fn write(&self) -> Option<&Write> {
        match self {
            Self::Shared(write) => Some(write),
            Self::Alone(_) => None,
        }
    }
}

/// Of several writes to one name only the first was sent. A record that it found is all's, and its
/// row is also that of a repeat.
fn hand_out(rows: Rows, group: Vec<Waiting>) {
    let named = rows.iter().filter_map(|row| Some((row.try_get::<&str, _>(0).ok()?, row)));
    let (by_name, mut sent) = (HashMap::<_, _>::from_iter(named), HashMap::new());
    let (statements, replies): (Vec<_>, Vec<_>) =
        group.into_iter().map(|it| (it.statement, it.reply)).unzip();
    for (statement, reply) in statements.iter().zip(replies) {
        let own = statement.write().map(|write| {
            let first = *sent.entry(&write.name).or_insert(write);
            by_name
                .get(&*write.name)
                .filter(|row| sql::has_record(row) || write.is_as_good_as(first))
        });
        let _ = reply.send(Ok(
            own.map_or_else(|| rows.clone(), |row| row.into_iter().copied().cloned().collect())
        ));
    }
}

fn unsent() -> Failure {
    let cause = "PostgreSQL is not taking calls, or the record's row is locked";
    Failure::Final(StoreError::unavailable(cause).unapplied())
}
