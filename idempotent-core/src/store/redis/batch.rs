//! The calls that one thread makes in one turn of its event loop go to Redis as one script.
//!
//! Starting a script costs Redis more than a call's own work, and each command costs the client
//! more than its bytes. Nothing waits for a batch to fill, so a lone call is not held up.

use std::{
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
use crate::store::{Record, RecordId, Revision, StoreError};

/// These bound how long one script keeps Redis from its other clients.
const MAX_CALLS: usize = 64;
const MAX_BYTES: usize = 64 << 10;

/// One read or conditional write, as [`scripts::CALLS`] takes it.
pub(super) struct Call {
    id: RecordId,
    expected: Option<Revision>,
    value: Vec<u8>,
    keep: Duration,
}

impl Call {
    pub fn new(
        id: &RecordId,
        expected: Option<Revision>,
        new: Option<(&Record, Duration)>,
    ) -> Self {
        let (value, keep) = new.map(|(record, keep)| (record.to_bytes(), keep)).unwrap_or_default();
        Self { id: id.clone(), expected, value, keep }
    }
}

/// The reply, or the call again if it failed on its own.
type Answer = Result<Result<Value, Call>, StoreError>;

struct Batch {
    runtime: runtime::Id,
    calls: Vec<Call>,
    answers: Vec<oneshot::Sender<Answer>>,
    bytes: usize,
}

/// Each thread's batch that has yet to be sent.
#[derive(Default)]
pub(super) struct Batches(ThreadLocal<Mutex<Weak<Mutex<Option<Batch>>>>>);

impl RedisStore {
    pub(super) async fn call(
        &self,
        id: &RecordId,
        expected: Option<Revision>,
        new: Option<(&Record, Duration)>,
    ) -> Result<Value, StoreError> {
        let (mut call, record) = (Call::new(id, expected, new), new.map(|(record, _)| record));
        // A Cluster takes one slot's keys at a time, and a wait for replicas would hold up others.
        if !self.links.is_cluster() && !self.awaits_replicas(record) {
            match self.join(call).await.map_err(StoreError::unavailable)?? {
                Ok(value) => return Ok(value),
                Err(again) => call = again,
            }
        }
        Box::pin(self.send_calls(&[call], record)).await
    }

    fn join(&self, call: Call) -> oneshot::Receiver<Answer> {
        let (runtime, (answer, answered)) = (runtime::Handle::current(), oneshot::channel());
        let mut open = self.batches.0.get_or_default().lock();
        let bytes = call.value.len();
        if let Some(batch) = open.upgrade()
            && let Some(batch) = &mut *batch.lock()
            && batch.runtime == runtime.id()
            && batch.calls.len() < MAX_CALLS
            && batch.bytes + bytes <= MAX_BYTES
        {
            batch.calls.push(call);
            batch.answers.push(answer);
            batch.bytes += bytes;
            return answered;
        }
        let batch =
            Batch { runtime: runtime.id(), calls: vec![call], answers: vec![answer], bytes };
        let (store, shared) = (self.clone(), Arc::new(Mutex::new(Some(batch))));
        *open = Arc::downgrade(&shared);
        runtime.spawn(async move {
            let Some(batch) = shared.lock().take() else { return };
            store.send_batch(batch).await;
        });
        answered
    }

    async fn send_batch(&self, Batch { calls, mut answers, .. }: Batch) {
        let reply = {
            let all_gave_up = async {
                for answer in &mut answers {
                    answer.closed().await;
                }
            };
            match select(pin!(self.send_calls(&calls, None)), pin!(all_gave_up)).await {
                Either::Left((reply, _)) => reply,
                Either::Right(_) => return,
            }
        };
        let values = reply.and_then(|reply| match reply {
            only if calls.len() == 1 => Ok(vec![only]),
            Value::Array(values) if values.len() == calls.len() => Ok(values),
            _ => Err(unexpected_reply()),
        });
        match values {
            Ok(values) => {
                for ((answer, call), value) in answers.into_iter().zip(calls).zip(values) {
                    let failed = matches!(value, Value::ServerError(_));
                    let _ = answer.send(Ok(if failed { Err(call) } else { Ok(value) }));
                }
            }
            Err(error) => answers.into_iter().for_each(|it| _ = it.send(Err(error.clone()))),
        }
    }

    async fn send_calls(
        &self,
        calls: &[Call],
        claim: Option<&Record>,
    ) -> Result<Value, StoreError> {
        let names: Vec<_> = calls.iter().map(|call| call.id.name_bytes()).collect();
        let arguments = |command: &mut Cmd| {
            for Call { expected, value, keep, .. } in calls {
                let expected = expected.map(Revision::to_bytes);
                command
                    .arg(expected.as_ref().map_or(&[][..], |it| it))
                    .arg(value)
                    .arg(millis(*keep));
            }
        };
        self.eval(&scripts::CALLS, &names, claim, arguments).await
    }
}
