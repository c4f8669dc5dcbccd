//! The calls that one thread makes at about the same time go to Redis as one script.
//!
//! Starting a script costs Redis more than a call's own work, and each command costs the client
//! more than its bytes. A small batch stays open for one more turn of the event loop. It never
//! waits for a timer or for input, so an idle worker sends a lone call at once.

use std::{
    cell::RefCell,
    ops::Range,
    pin::pin,
    sync::{Arc, Weak},
    time::Duration,
};

use deadpool_redis::redis::{Cmd, Value};
use futures::future::{Either, select};
use parking_lot::Mutex;
use thread_local::ThreadLocal;
use tokio::{runtime, sync::oneshot};

use super::{RedisStore, millis, scripts, unexpected_reply};
use crate::store::{Record, RecordId, Revision, StoreError, within};

/// These bound how long one script keeps Redis from its other clients.
const MAX_CALLS: usize = 64;
const MAX_BYTES: usize = 64 << 10;

/// A batch of this many is sent without another turn. Waiting for more would gather most of a
/// worker's requests into one batch, and leave it idle while Redis works.
const ENOUGH_CALLS: usize = 16;

/// One read or conditional write, as [`scripts::CALLS`] takes it.
#[derive(Clone, Copy)]
pub(super) struct Call<'a> {
    pub id: &'a RecordId,
    pub expected: Option<Revision>,
    pub new: Option<(&'a Record, Duration)>,
}

impl Call<'_> {
    fn record(&self) -> Option<&Record> {
        self.new.map(|(record, _)| record)
    }
}

/// Calls whose names and records are written into one buffer.
#[derive(Default)]
struct Calls {
    bytes: Vec<u8>,
    each: Vec<Written>,
}

struct Written {
    name: Range<usize>,
    expected: Option<Revision>,
    record: Range<usize>,
    keep_millis: u64,
}

impl Calls {
    fn push(&mut self, Call { id, expected, new }: Call<'_>) {
        let start = self.bytes.len();
        id.write_name(&mut self.bytes);
        let middle = self.bytes.len();
        let keep_millis = new.map_or(0, |(record, keep)| {
            record.write(&mut self.bytes);
            millis(keep)
        });
        let (name, record) = (start..middle, middle..self.bytes.len());
        self.each.push(Written { name, expected, record, keep_millis });
    }
}

type Answer = Result<Value, StoreError>;

struct Batch {
    runtime: runtime::Id,
    limit: Duration,
    calls: Calls,
    answers: Vec<oneshot::Sender<Answer>>,
}

impl Batch {
    fn new(runtime: runtime::Id, limit: Duration) -> Self {
        let calls = Calls { bytes: Vec::with_capacity(4 << 10), each: Vec::with_capacity(32) };
        Self { runtime, limit, calls, answers: Vec::with_capacity(32) }
    }

    fn has_room_for(&self, call: Call<'_>) -> bool {
        self.answers.len() < MAX_CALLS
            && self.calls.bytes.len() + call.record().map_or(0, Record::size) <= MAX_BYTES
    }

    fn push(&mut self, call: Call<'_>) -> oneshot::Receiver<Answer> {
        let (answer, answered) = oneshot::channel();
        self.calls.push(call);
        self.answers.push(answer);
        answered
    }
}

/// Each thread's batch that has yet to be sent.
#[derive(Default)]
pub(super) struct Batches(ThreadLocal<RefCell<Weak<Mutex<Option<Batch>>>>>);

impl RedisStore {
    /// Makes a call, which fails if Redis takes longer than `limit`. A batch has one timer.
    pub(super) async fn call(&self, call: Call<'_>, limit: Duration) -> Answer {
        // A Cluster takes one slot's keys at a time, and a wait for replicas would hold up others.
        if !self.links.is_cluster() && !self.awaits_replicas(call.record()) {
            match self.join(call, limit).await.map_err(StoreError::unavailable)?? {
                // On its own, it gets an error of its own or a new connection.
                Value::ServerError(_) => {}
                value => return Ok(value),
            }
        }
        Box::pin(async {
            let mut alone = Calls::default();
            alone.push(call);
            within(limit, self.send_calls(&alone, call.record())).await
        })
        .await
    }

    fn join(&self, call: Call<'_>, limit: Duration) -> oneshot::Receiver<Answer> {
        let runtime = runtime::Handle::current();
        let mut open = self.batches.0.get_or_default().borrow_mut();
        if let Some(batch) = open.upgrade()
            && let Some(batch) = &mut *batch.lock()
            && (batch.runtime, batch.limit) == (runtime.id(), limit)
            && batch.has_room_for(call)
        {
            return batch.push(call);
        }
        let mut batch = Batch::new(runtime.id(), limit);
        let answered = batch.push(call);
        let (store, shared) = (self.clone(), Arc::new(Mutex::new(Some(batch))));
        *open = Arc::downgrade(&shared);
        runtime.spawn(async move {
            if shared.lock().as_ref().is_some_and(|batch| batch.answers.len() < ENOUGH_CALLS) {
                tokio::task::yield_now().await;
            }
            let Some(batch) = shared.lock().take() else { return };
            store.send_batch(batch).await;
        });
        answered
    }

    async fn send_batch(&self, Batch { limit, calls, mut answers, .. }: Batch) {
        let reply = {
            let all_gave_up = async {
                for answer in &mut answers {
                    answer.closed().await;
                }
            };
            let send = within(limit, self.send_calls(&calls, None));
            match select(pin!(send), pin!(all_gave_up)).await {
                Either::Left((reply, _)) => reply,
                Either::Right(_) => return,
            }
        };
        let values = reply.and_then(|reply| match reply {
            only if answers.len() == 1 => Ok(vec![only]),
            Value::Array(values) if values.len() == answers.len() => Ok(values),
            _ => Err(unexpected_reply()),
        });
        let answers = answers.into_iter();
        match values {
            Ok(values) => answers.zip(values).for_each(|(it, value)| _ = it.send(Ok(value))),
            Err(error) => answers.for_each(|it| _ = it.send(Err(error.clone()))),
        }
    }

    async fn send_calls(&self, Calls { bytes, each }: &Calls, claim: Option<&Record>) -> Answer {
        let names: Vec<_> = each.iter().map(|call| &bytes[call.name.clone()]).collect();
        let arguments = |command: &mut Cmd| {
            for Written { expected, record, keep_millis, .. } in each {
                let expected = expected.map(Revision::to_bytes);
                command
                    .arg(expected.as_ref().map_or(&[][..], |it| it))
                    .arg(&bytes[record.clone()])
                    .arg(keep_millis);
            }
        };
        self.eval(&scripts::CALLS, &names, claim, arguments).await
    }
}
