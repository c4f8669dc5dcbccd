//! A step that an attempt at a task must not go past, since another version of the service has been
//! at the task. Its result may say more than this version reads, or a new wait may have put it off.
//!
//! Such a step never returns, since its `Err` could be taken for its failure and lead to a refund.

use std::{sync::Arc, time::Duration};

use futures::future::{Either, select};
use tokio::time::sleep;

use super::{
    decide::{
        Trail,
        task::{Cause, MISFIT_FOR, pass},
    },
    lease::{Lease, LeaseState},
    stops::Stop,
};
use crate::{
    Disposition, Refusal, RefusalCode,
    record::{Fit, Misfit, OpenStep, Step},
};

/// A step that takes longer is saved as begun, so that the task knows of it after a crash. A quicker
/// one is spared that write.
const SLOW_STEP: Duration = Duration::from_millis(20);
const LOOK_EVERY: Duration = Duration::from_secs(1);

pub(crate) struct Barrier {
    pub step: String,
    pub reason: Reason,
    /// Whether it keeps a step from ending, which then cannot end first.
    pub is_in_a_step: bool,
}

#[derive(Clone, Copy)]
pub(crate) enum Reason {
    /// This server's type does not read its result whole.
    Misfit(Fit),
    /// It is in doubt, and its provider may have forgotten its key.
    TooOld,
}

impl Barrier {
    fn error(&self) -> String {
        let cause = match self.reason {
            Reason::TooOld => Cause::TooOld.as_str(),
            Reason::Misfit(Fit::Partial) => {
                "its value has a part that its type would drop, so the task needs a server that \
                 reads it: a release runs it without that part"
            }
            Reason::Misfit(_) => {
                "its value does not fit its type, so the task needs a server that reads it"
            }
        };
        format!("at `{}`: {cause}", self.step)
    }
}

/// Why this attempt may neither use the step's `saved` result nor run it.
pub(super) fn reason(
    lease: &Lease,
    step: &str,
    saved: Option<&[u8]>,
    fit_of: fn(&[u8]) -> Fit,
) -> Option<Reason> {
    let progress = &lease.claimed_task()?.progress;
    let Some(json) = saved else {
        let time_in_doubt = lease.task_age().saturating_sub(progress.first_try_of(step)?);
        return (time_in_doubt > lease.policy.retry_for).then_some(Reason::TooOld);
    };
    match fit_of(json) {
        _ if json == Step::ERASED => None,
        Fit::Partial if progress.accepted.iter().any(|it| it == step) => None,
        fit => fit.is_misfit().then_some(Reason::Misfit(fit)),
    }
}

/// Has the driver end the attempt. It returns only in a future that the work has spawned.
pub(super) async fn stop_at(lease: &Lease, barrier: Barrier) -> Refusal {
    {
        let pause = &mut lease.live.lock().pause;
        let is_in_a_step = barrier.is_in_a_step;
        pause.barrier.get_or_insert(barrier).is_in_a_step |= is_in_a_step;
        pause.wake_driver();
    }
    while lease.is_running() {
        sleep(LOOK_EVERY).await;
    }
    Refusal::new(RefusalCode::InProgress)
}

/// Runs a step's work, which is in doubt from now until its outcome is saved.
pub(super) async fn in_doubt<F: Future + Unpin>(
    lease: &Arc<Lease>,
    step: &str,
    work: F,
) -> F::Output {
    // A task that holds does not run again after a crash.
    if !open(lease, step) || lease.policy.holds() {
        return work.await;
    }
    match select(work, Box::pin(async { sleep(SLOW_STEP).await })).await {
        Either::Left((output, _)) => output,
        Either::Right(((), work)) => {
            let own = lease.clone();
            lease.keeper.runtime.spawn(async move { _ = own.renew("step").await });
            work.await
        }
    }
}

/// Returns false if it was open already, or is no task's.
fn open(lease: &Lease, step: &str) -> bool {
    let Some(task) = &mut lease.live.lock().draft.task else { return false };
    let is_new = task.progress.first_try_of(step).is_none();
    if is_new {
        let open = OpenStep { name: step.to_owned(), first_tried: lease.task_age() };
        task.progress.open_steps.push(open);
    }
    is_new
}

/// Ends an attempt that has met a barrier, once the steps beside it have ended.
pub(super) fn stop(lease: &Lease) -> Option<Stop> {
    let must_wait = {
        let LeaseState { pause, steps, .. } = &*lease.live.lock();
        !pause.barrier.as_ref()?.is_in_a_step && steps.has_one_under_way()
    };
    if must_wait { None } else { stop_now(lease) }
}

/// A task that is only left to other servers loses no attempt.
pub(super) fn stop_now(lease: &Lease) -> Option<Stop> {
    let LeaseState { pause, steps, draft, overruled, .. } = &mut *lease.live.lock();
    let (barrier, task) = (pause.barrier.as_ref()?, draft.task.as_mut()?);
    let (id, claim) = lease.claimed().next()?;
    let (now, earlier) = (lease.task_age(), claim.task.as_ref()?.progress.misfit.as_ref());
    let since = earlier.filter(|it| it.step == barrier.step).map_or(now, |it| it.since);
    if let Reason::Misfit(fit) = barrier.reason {
        task.progress.misfit = Some(Misfit { step: barrier.step.clone(), fit, since });
    }
    if matches!(barrier.reason, Reason::TooOld) || now.saturating_sub(since) > MISFIT_FOR {
        *overruled = Some(Disposition::Hold);
    }
    let has_failed = steps.trail() == Trail::InDoubt || steps.has_open_failure(&draft.steps);
    if has_failed || overruled.is_some() {
        return Some(Stop::Failed(barrier.error()));
    }
    if earlier.is_none() {
        let step = barrier.step.as_str();
        tracing::warn!(step, "cannot read a task's saved value whole: left to other servers");
    }
    task.note_error(&barrier.error());
    // The time varies, since this server might otherwise be the first to poll after it each time.
    let jitter = blake3::hash(&[&id.hash()[..], &claim.attempt.to_be_bytes()].concat());
    pass(draft, claim, Duration::from_millis(1000 + 16 * u64::from(jitter.as_bytes()[0])));
    Some(Stop::Paused)
}
