//! A task that leaves its server: to sleep, to wait for a signal, or as a provider has asked.
//!
//! A wait never returns in the attempt that begins it. The driver drops the work, and the record says
//! what it waits for. Whoever ends the wait saves it as a step, which the next attempt then finds.

use std::{future::pending, sync::Arc, time::Duration};

use tokio::time::Instant;

use super::{
    current, decide,
    lease::{Lease, LeaseState},
    patience,
    pause::Stage,
    watch::{Cut, Stop},
};
use crate::{Refusal, policy::MAX_TIME, record::Wait, records::signals::Mailbox};

/// Has the driver end the attempt for this wait. It returns only if the store cannot be asked.
pub(super) async fn leave_for(lease: &Lease, wait: Wait, time: Duration) -> Refusal {
    let (start, mut calling) = (Instant::now(), begin_call(lease).await);
    let has_signal = match &wait {
        Wait::Signal(name) => has_mail(lease, name).await,
        Wait::Sleep(_) => Ok(false),
    };
    let until = match has_signal {
        Ok(true) => start,
        Ok(false) => start + time.min(MAX_TIME),
        Err(refusal) => {
            calling.has_returned = true;
            return refusal;
        }
    };
    lease.live.lock().pause.stage = Stage::Wanted(wait, until);
    pending().await
}

/// Takes a wait back if the work drops it.
struct Calling<'a> {
    lease: &'a Lease,
    failures_before: usize,
    has_returned: bool,
}

impl Drop for Calling<'_> {
    /// After a step's error, as under `try_join`, it was not in a race.
    fn drop(&mut self) {
        let LeaseState { pause, steps, .. } = &mut *self.lease.live.lock();
        pause.stage = Stage::None;
        pause.was_dropped |= !self.has_returned && steps.failures() <= self.failures_before;
    }
}

/// Fails, or ends the attempt, where the work cannot wait.
pub(super) async fn check(lease: &Arc<Lease>, is_in_a_step: bool) -> Result<(), Refusal> {
    let refuse = |fix| {
        tracing::error!(fix, "refused a wait");
        Err(Refusal::not_configured(fix))
    };
    if !lease.is_task() {
        return refuse(
            "only a task can `sleep` or wait for a `signal`: move this work to a task, and `submit` it here",
        );
    }
    if !current::leases().first().is_some_and(|it| Arc::ptr_eq(it, lease)) {
        let fix = "a wait must be awaited by the task itself, and not in a future that it spawns";
        note_slip(lease, fix);
        return refuse(fix);
    }
    if lease.transaction.has_begun() {
        note_slip(lease, "a wait cannot be inside the transaction: wait first, then begin it");
        return pending().await;
    }
    if is_in_a_step {
        note_slip(lease, "a wait cannot be inside a step: call it between two steps");
        return pending().await;
    }
    Ok(())
}

async fn begin_call(lease: &Lease) -> Calling<'_> {
    let before = std::mem::replace(&mut lease.live.lock().pause.stage, Stage::Called);
    if !matches!(before, Stage::None) {
        note_slip(
            lease,
            "a task waits for one thing at a time: give a signal its limit in place of a sleep, \
                 await each in turn, or send one signal that says which of two things happened",
        );
        return pending().await;
    }
    Calling { lease, failures_before: lease.live.lock().steps.failures(), has_returned: false }
}

fn note_slip(lease: &Lease, fix: &'static str) {
    let pause = &mut lease.live.lock().pause;
    pause.slip = Some(fix);
    pause.wake_driver();
}

async fn has_mail(lease: &Lease, name: &str) -> Result<bool, Refusal> {
    let Some((id, _)) = lease.claimed().next() else { return Ok(false) };
    let mailbox = Mailbox::of(&lease.records, id, name)?;
    Ok(patience::call(lease.is_task(), || mailbox.read()).await?.is_some())
}

/// Ends an attempt whose work wants to wait, once no step is under way.
pub(super) fn stop(lease: &Lease) -> Option<Stop> {
    let LeaseState { pause, steps, draft, overruled, .. } = &mut *lease.live.lock();
    let Stage::Wanted(wait, until) = &pause.stage else { return None };
    if steps.has_one_under_way() {
        return None;
    }
    // It would run again after the wait: uncounted, and perhaps with its key forgotten.
    if steps.has_open_failure(&draft.steps) {
        return Some(match steps.excused_for(&draft.steps).filter(|_| overruled.is_none()) {
            Some(_) => Stop::Failed("a step was told to retry later".into()),
            None => Stop::Cut(Cut::BadWait("a step failed beside a wait")),
        });
    }
    decide::task::begin_wait(draft, wait.clone(), until.saturating_duration_since(Instant::now()));
    pause.counted_at = Some(Instant::now());
    Some(Stop::Paused)
}

/// The time that the work has asked for, if its `Err` means that nothing happened. With it comes
/// how often that has been so since its last saved step, this time included.
pub(crate) fn deferral(lease: &Lease) -> Option<(Duration, u32)> {
    let LeaseState { steps, draft, overruled, .. } = &*lease.live.lock();
    let time = steps.excused_for(&draft.steps).filter(|_| overruled.is_none())?;
    Some((time, draft.task.as_ref()?.pauses.deferrals.saturating_add(1)))
}
