//! The service's own code around a task's attempts: for its trace, and for its failures.

use std::{
    collections::HashMap,
    fmt,
    panic::{AssertUnwindSafe, catch_unwind},
};

use bytes::Bytes;
use tracing::Span;

use crate::{record::Record, store::RecordId};

/// W3C allows a `tracestate` of 512 bytes, and a `baggage` of 8 KiB.
const MAX_TRACE_BYTES: usize = 16 << 10;

type Carrier = HashMap<String, String>;

pub(super) struct Tracing {
    pub capture: Box<dyn Fn(&mut Carrier) + Send + Sync>,
    pub restore: Box<Restore>,
}

type Restore = dyn Fn(&Span, &Carrier) + Send + Sync;
type OnFailure = dyn Fn(&TaskFailure<'_>) + Send + Sync;

#[derive(Default)]
pub(crate) struct Hooks {
    pub(super) tracing: Option<Tracing>,
    pub(super) on_failure: Option<Box<OnFailure>>,
}

/// An attempt at a task that has failed, or a task that has been held.
#[non_exhaustive]
pub struct TaskFailure<'a> {
    /// The task's name.
    pub task: &'a str,
    /// Its key.
    pub key: &'a str,
    /// The name of its record, as the log and the dashboard show it.
    pub record: String,
    /// The number of its latest attempt.
    pub attempt: u32,
    /// Its error with the causes, its panic, or why it was stopped. It may quote the input.
    pub error: &'a str,
    /// Whether it now waits for a person.
    pub is_held: bool,
}

impl Hooks {
    /// The trace of whoever submits, as it is stored.
    pub fn trace(&self) -> Bytes {
        let (Some(tracing), mut carrier) = (&self.tracing, Carrier::new()) else {
            return Bytes::new();
        };
        (tracing.capture)(&mut carrier);
        match serde_json::to_vec(&carrier) {
            _ if carrier.is_empty() => Bytes::new(),
            Ok(json) if json.len() <= MAX_TRACE_BYTES => json.into(),
            _ => {
                tracing::warn!("a task goes without its trace, which has more than 16 KiB");
                Bytes::new()
            }
        }
    }

    /// Gives an attempt's span the trace that its task carries.
    pub fn restore(&self, span: &Span, claim: &Record) {
        if let (Some(tracing), Some(task)) = (&self.tracing, &claim.task)
            && let Ok(carrier) = serde_json::from_slice(&task.trace)
        {
            let _ = catch_unwind(AssertUnwindSafe(|| (tracing.restore)(span, &carrier)));
        }
    }

    /// A panic in the hook does nothing to the task.
    pub fn tell_of_failure(&self, id: &RecordId, attempt: u32, error: &str, is_held: bool) {
        let Some(hook) = &self.on_failure else { return };
        let (task, key, record) = (id.operation(), id.key().unwrap_or_default(), id.name());
        let failure = TaskFailure { task, key, record, attempt, error, is_held };
        let _ = catch_unwind(AssertUnwindSafe(|| hook(&failure)));
    }
}

impl fmt::Debug for TaskFailure<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut shown = f.debug_struct("TaskFailure");
        shown.field("task", &self.task).field("record", &self.record).finish_non_exhaustive()
    }
}
