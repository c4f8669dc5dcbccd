//! A step that an attempt at a task must not go past, since another version of the service has been
//! at the task. Its result may say more than this version reads, or a new wait may have put it off.
//!
//! Such a step does not return while its attempt lasts, since its `Err` could be taken for its failure
//! and lead to a refund.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use tokio::time::{Instant, sleep};

use super::{
    decide::{
        Trail,
        task::{Cause, MISFIT_FOR, leave_to_others},
    },
    lease::{Lease, LeaseState},
    pause::{Barrier, Reason},
    watch::Stop,
};
use crate::{
    Disposition, Refusal, RefusalCode,
    record::{Fit, Misfit, Step},
};

/// A step that takes longer is saved as begun, so that the task knows of it after a crash. A quicker
/// one is spared that write.
const SLOW_STEP: Duration = Duration::from_millis(20);
const LOOK_EVERY: Duration = Duration::from_secs(1);

fn error_at(barrier: &Barrier) -> String {
    let cause = match barrier.reason {
        Reason::TooOld => Cause::TooOld.as_str(),
        Reason::Misfit(Fit::Partial) => {
            "its value has a part that its type would drop, so the task needs a server that \
             reads it: a release runs it without such parts"
        }
        Reason::Misfit(_) => {
            "its value does not fit its type, so the task needs a server that reads it"
        }
    };
    format!("at `{}`: {cause}", barrier.step)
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
        let first_try = lease.live.lock().draft.task.as_ref()?.progress.first_try_of(step)?;
        let time_in_doubt = lease.task_age().saturating_sub(first_try);
        return (time_in_doubt > lease.policy.retry_for).then_some(Reason::TooOld);
    };
    match fit_of(json) {
        _ if json == Step::ERASED => None,
        Fit::Partial if progress.accepted.iter().any(|it| it == step) => None,
        fit => fit.is_misfit().then_some(Reason::Misfit(fit)),
    }
}

/// Has the driver end the attempt, and returns once that is over. `outer` is the step that it is inside.
pub(super) async fn stop_at(
    lease: &Lease,
    step: &str,
    reason: Reason,
    outer: Option<&str>,
) -> Refusal {
    let wait_until = Instant::now() + lease.policy.lease;
    let first = || Barrier { step: step.to_owned(), reason, stuck: Vec::new(), wait_until };
    lease.live.lock().pause.barrier.get_or_insert_with(first).stuck.extend(outer.map(String::from));
    while lease.is_running() {
        lease.live.lock().pause.wake_driver();
        sleep(LOOK_EVERY).await;
    }
    Refusal::new(RefusalCode::InProgress)
}

/// Notes that a step's work begins. It is in doubt until its outcome is saved.
pub(super) fn open(lease: &Arc<Lease>, step: &str) {
    let Some(claim) = lease.claimed_task() else { return };
    {
        let draft = &mut lease.live.lock().draft;
        if draft.task.as_mut().is_some_and(|task| task.progress.open(step, lease.task_age())) {
            draft.opened.push(step.to_owned());
        }
    }
    if claim.progress.open_steps.iter().all(|open| open.name != step) {
        // The step may block its own thread.
        lease.keeper.runtime.spawn(save_if_slow(Arc::downgrade(lease), step.to_owned()));
    }
}

async fn save_if_slow(lease: Weak<Lease>, step: String) {
    sleep(SLOW_STEP).await;
    let is_working = |lease: &Arc<Lease>| {
        let LeaseState { steps, draft, .. } = &*lease.live.lock();
        steps.under_way().any(|it| it == step) && draft.steps.iter().all(|it| it.name != step)
    };
    if let Some(lease) = lease.upgrade().filter(is_working) {
        let _ = lease.renew("step").await;
    }
}

/// Ends an attempt that has met a barrier, once the steps beside it have ended.
pub(super) fn stop(lease: &Lease) -> Option<Stop> {
    let must_wait = {
        let LeaseState { pause, steps, .. } = &*lease.live.lock();
        let Barrier { stuck, wait_until, .. } = pause.barrier.as_ref()?;
        let can_end = |step| stuck.iter().all(|it| it != step);
        steps.under_way().any(can_end) && Instant::now() < *wait_until
    };
    if must_wait { None } else { end_attempt(lease) }
}

/// Writes in the draft how an attempt that has met a barrier ends. Being left to other servers costs
/// no attempt, unless a step has failed or is dropped in flight.
pub(super) fn end_attempt(lease: &Lease) -> Option<Stop> {
    let LeaseState { pause, steps, draft, overruled, .. } = &mut *lease.live.lock();
    let (barrier, task) = (pause.barrier.as_ref()?, draft.task.as_mut()?);
    let (id, claim) = lease.claimed().next()?;
    let (now, earlier) = (lease.task_age(), claim.task.as_ref()?.progress.misfit.as_ref());
    let since = earlier.map_or(now, |it| it.since);
    if let Reason::Misfit(fit) = barrier.reason {
        task.progress.misfit = Some(Misfit { step: barrier.step.clone(), fit, since });
    }
    if matches!(barrier.reason, Reason::TooOld) || now.saturating_sub(since) > MISFIT_FOR {
        *overruled = Some(Disposition::Hold);
    }
    let has_failed = steps.trail() == Trail::InDoubt || steps.has_open_failure(&draft.steps);
    if has_failed || overruled.is_some() {
        return Some(Stop::Failed(error_at(barrier)));
    }
    if earlier.is_none() {
        let step = barrier.step.as_str();
        tracing::warn!(step, "cannot read a task's saved value whole: left to other servers");
    }
    task.note_error(&error_at(barrier));
    // The time varies, since this server might otherwise be the first to poll after it each time.
    let jitter = blake3::hash(&[&id.hash()[..], &claim.attempt.to_be_bytes()].concat());
    leave_to_others(draft, Duration::from_millis(1000 + 16 * u64::from(jitter.as_bytes()[0])));
    Some(Stop::Paused)
}
