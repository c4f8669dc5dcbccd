//! Keeping a claim alive while its work runs, and ending it.

use std::{convert::Infallible, future::poll_fn, pin::pin, task::Poll};

use tokio::time::{Instant, sleep_until};
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::{
    attempt::{Attempt, Lease},
    writes::{Pending, Purpose, Write},
};
use crate::{
    Disposition, Refusal, RefusalCode,
    record::{Response, State},
    telemetry,
};

/// How an attempt ended.
#[derive(Clone)]
pub enum Verdict {
    /// Store this result for replays.
    Store(Response),
    /// Nothing was done.
    Free,
    /// Nobody knows, so `on_unknown` decides.
    Unknown,
    /// Nobody knows, and the key must not run again.
    Hold,
}

/// The right to run the work for a key. Dropping it unfinished makes the outcome unknown.
pub struct Claim {
    attempt: Attempt,
    finished: bool,
    _admission: Option<TaskTrackerToken>,
}

impl Claim {
    pub(super) fn new(attempt: Attempt, admission: Option<TaskTrackerToken>) -> Self {
        Self { attempt, finished: false, _admission: admission }
    }

    /// The handle for the work.
    pub fn attempt(&self) -> &Attempt {
        &self.attempt
    }

    /// Whether a record stands behind this claim.
    pub fn is_protected(&self) -> bool {
        self.attempt.0.lease.is_some()
    }

    /// What the work passed to [`Attempt::overrule`].
    pub fn disposition(&self) -> Option<Disposition> {
        self.attempt.0.progress.lock().disposition
    }

    /// Polls `work` to its end, and renews the lease meanwhile. A lost lease never cancels it.
    pub async fn renewing<T>(&self, work: impl Future<Output = T>) -> T {
        let (mut work, mut renewals) = (pin!(work), None);
        poll_fn(|cx| {
            let poll = work.as_mut().poll(cx);
            if let (Poll::Pending, Some(lease)) = (&poll, &self.attempt.0.lease) {
                let renewals = renewals.get_or_insert_with(|| Box::pin(self.renew(lease)));
                let Poll::Pending = renewals.as_mut().poll(cx);
            }
            poll
        })
        .await
    }

    async fn renew(&self, lease: &Lease) -> Infallible {
        let length = lease.policy.lease;
        let mut next = lease.since + length / 3;
        loop {
            sleep_until(next).await;
            let sent = Instant::now();
            if sent - lease.since >= lease.policy.max_run {
                tracing::warn!("the work has outrun its longest time, so its lease will lapse");
                break;
            }
            next = match self.attempt.checkpoint("renew").await {
                Ok(true) => sent + length / 3,
                Ok(false) => break,
                Err(error) => {
                    tracing::warn!(error = error.to_string(), "could not renew a lease");
                    Instant::now() + length / 20
                }
            };
        }
        std::future::pending().await
    }

    /// Records the verdict. `succeeded` says whether the caller is about to report a success.
    ///
    /// A save that fails is retried in the background.
    ///
    /// # Errors
    /// Only if the work wrote through a transaction that did not commit. The refusal must then
    /// replace the work's own result.
    pub async fn finish(mut self, verdict: Verdict, succeeded: bool) -> Result<(), Refusal> {
        if let Verdict::Store(response) = &verdict
            && self.is_protected()
        {
            telemetry::measure_record(response.size());
        }
        #[cfg(feature = "postgres")]
        if self.attempt.0.progress.lock().transaction.is_used() {
            return Box::pin(self.finish_transaction(verdict, succeeded)).await;
        }
        let _ = succeeded;
        self.save(verdict).await;
        Ok(())
    }

    /// Holds the key again after `recover` could not tell. No work ran, so no attempt counts.
    pub async fn keep_held(mut self) -> Refusal {
        {
            let mut progress = self.attempt.0.progress.lock();
            progress.number = progress.number.saturating_sub(1).max(1);
        }
        self.save(Verdict::Hold).await;
        Refusal::new(RefusalCode::OutcomeUnknown)
    }

    /// Checks that the claim still stands after `recover`, which may have outlasted the lease.
    pub async fn confirm(&self) -> Result<(), Refusal> {
        self.attempt.confirm("recover").await
    }

    /// Ends an attempt that panicked.
    pub async fn abandon(mut self) {
        self.save(self.verdict_without_result()).await;
    }

    fn verdict_without_result(&self) -> Verdict {
        match self.disposition() {
            Some(Disposition::Hold) => Verdict::Hold,
            _ => Verdict::Unknown,
        }
    }

    pub(super) async fn save(&mut self, verdict: Verdict) {
        let writes = self.close(verdict);
        Pending::new(&self.attempt.0.engine, Purpose::Save, writes).flush().await;
    }

    /// Ends the attempt, and returns the writes that say so.
    pub(super) fn close(&mut self, verdict: Verdict) -> [Option<Write>; 2] {
        self.finished = true;
        let mut progress = self.attempt.0.progress.lock();
        progress.closed = true;
        #[cfg(feature = "postgres")]
        drop(std::mem::take(&mut progress.transaction));
        progress.hold |= matches!(verdict, Verdict::Hold);
        let state = match verdict {
            Verdict::Store(response) => Some(State::Finished(response)),
            Verdict::Free if progress.steps.is_empty() => None,
            Verdict::Free => Some(State::Released),
            Verdict::Unknown | Verdict::Hold => Some(State::Unknown),
        };
        self.attempt.writes(&mut progress, state)
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if !self.finished {
            let writes = self.close(self.verdict_without_result());
            drop(Pending::new(&self.attempt.0.engine, Purpose::Save, writes));
        }
    }
}
