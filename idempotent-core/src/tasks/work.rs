//! Calls a task's function, and says what its result or its error means for the attempt.

use std::{any::Any, panic::AssertUnwindSafe};

use futures::FutureExt;

use super::kind::{Failure, Kind};
use crate::{
    Disposition,
    engine::{
        attempt::Attempt,
        decide::{Ending, task::defer},
        driver::{Finding, Work},
        lease::Lease,
        transaction, waits,
    },
    record::Response,
};

/// A task's work, as the driver takes it.
pub(super) struct Attempted<'a> {
    kind: &'a Kind,
    input: &'a [u8],
    result: Option<Response>,
    /// Set if the attempt has failed.
    pub error: Option<String>,
    /// Whether it has failed, or was turned away.
    pub has_erred: bool,
}

impl<'a> Attempted<'a> {
    pub fn new(kind: &'a Kind, input: &'a [u8]) -> Self {
        Self { kind, input, result: None, error: None, has_erred: false }
    }

    /// Notes an attempt's error. It only pauses the task if the work has said that nothing happened.
    fn fail(&mut self, lease: &Lease, ending: Ending, error: String) -> Ending {
        self.has_erred = true;
        // The error may quote the input, so only the record has it.
        lease.note_error(&error);
        if let (Ending::Errored, Some((asked, nth)), Some((id, _))) =
            (ending, waits::deferral(lease), lease.claimed().next())
        {
            defer(&mut lease.live.lock().draft, self.kind.crowd.wait(asked, nth, id.hash()));
            return Ending::Paused;
        }
        tracing::warn!("an attempt at a task failed");
        self.error = Some(error);
        ending
    }
}

impl Work for Attempted<'_> {
    async fn recover(&mut self, _: &Attempt) -> Finding {
        Finding::Unknown
    }

    async fn run(&mut self, attempt: &Attempt) -> Ending {
        if self.kind.policy.reserves_connection
            && let Err(refusal) = transaction::reserve(&attempt.lease).await
        {
            attempt.lease.note_error(&refusal.to_string());
            return Ending::NeverRan;
        }
        let work = async { (self.kind.run)(attempt.clone(), self.input).await };
        let (ending, error) = match AssertUnwindSafe(work).catch_unwind().await {
            Ok(Ok(result)) => {
                self.result = Some(result);
                return Ending::Succeeded;
            }
            Ok(Err(Failure::Error(error))) => (Ending::Errored, error),
            Ok(Err(Failure::ResultNotKept(cause))) => {
                attempt.overrule(Disposition::Hold);
                (
                    Ending::Errored,
                    format!("its work has ended, but its result is not kept: {cause}"),
                )
            }
            Err(panic) => (Ending::Vanished, format!("it panicked: {}", message_of(&*panic))),
        };
        self.fail(&attempt.lease, ending, error)
    }

    fn dropped_for(&mut self, attempt: &Attempt, error: String) -> Ending {
        self.fail(&attempt.lease, Ending::Errored, error)
    }

    async fn result(&mut self) -> Response {
        self.result.clone().unwrap_or_else(|| Response::unavailable(200))
    }
}

fn message_of(panic: &(dyn Any + Send)) -> &str {
    let owned = panic.downcast_ref::<String>().map(String::as_str);
    owned.or(panic.downcast_ref::<&str>().copied()).unwrap_or_default()
}
