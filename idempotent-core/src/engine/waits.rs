//! A task that leaves its server: to sleep, to wait for a signal, or as a provider has asked.
//!
//! A wait never returns in the attempt that begins it. The driver drops the work, and the record says
//! what it waits for. Whoever ends the wait saves it as a step, which the next attempt then finds.

use std::{
    future::{pending, poll_fn},
    pin::pin,
    sync::Arc,
    task::Poll,
    time::Duration,
};

use futures::future::{Either, select};
use tokio::time::Instant;

use super::{
    current,
    decide::{self, Trail},
    lease::{Lease, LeaseState},
    patience,
    pause::Stage,
    watch::Cut,
};
use crate::{Disposition, Refusal, policy::MAX_TIME, record::Wait, records::signals::Mailbox};

/// Why work is dropped before its end.
pub(super) enum Stop {
    Cut(Cut),
    Paused,
    /// A step beside a wait was turned away, and is tried again first.
    TurnedAway,
}

/// Returns once the work must be dropped.
pub(super) async fn until_stopped(lease: &Lease) -> Stop {
    match select(pin!(lease.cut()), until_paused(lease)).await {
        Either::Left((cut, _)) => Stop::Cut(cut),
        Either::Right((stop, _)) => stop,
    }
}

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

/// For work that has returned. A task that has misused a wait is held all the same.
pub(super) fn stop_at_end(lease: &Lease, has_succeeded: bool) -> Option<Stop> {
    if has_succeeded {
        lease.live.lock().pause.go_on();
    }
    stop_for_slip(lease)
}

fn stop_for_slip(lease: &Lease) -> Option<Stop> {
    let LeaseState { pause, overruled, .. } = &mut *lease.live.lock();
    let fix = pause.slip?;
    *overruled = Some(Disposition::Hold);
    Some(Stop::Cut(Cut::BadWait(fix)))
}

/// Returns once the work wants to wait and no step is under way. It must be polled after the work,
/// each time that the work is.
fn until_paused(lease: &Lease) -> impl Future<Output = Stop> {
    poll_fn(|context| {
        if let Some(stop) = stop_for_slip(lease) {
            return Poll::Ready(stop);
        }
        let is_turned_away = deferral(lease).is_some();
        let LeaseState { pause, steps, draft, .. } = &mut *lease.live.lock();
        match &pause.stage {
            Stage::Wanted(..) if steps.has_one_under_way() => {}
            // It would run again after the wait: uncounted, and perhaps with its key forgotten.
            Stage::Wanted(..) if steps.has_open_failure(&draft.steps) => {
                return Poll::Ready(match is_turned_away {
                    true => Stop::TurnedAway,
                    false => Stop::Cut(Cut::BadWait("a step failed beside a wait")),
                });
            }
            Stage::Wanted(wait, until) => {
                let left = until.saturating_duration_since(Instant::now());
                decide::task::begin_wait(draft, wait.clone(), left);
                pause.counted_at = Some(Instant::now());
                return Poll::Ready(Stop::Paused);
            }
            Stage::None | Stage::Called => {}
        }
        pause.driver.get_or_insert_with(|| context.waker().clone());
        Poll::Pending
    })
}

/// The time that the work has asked for, if its `Err` means that nothing happened. With it comes
/// how often that has been so since its last saved step, this time included.
pub(crate) fn deferral(lease: &Lease) -> Option<(Duration, u32)> {
    let LeaseState { steps, draft, overruled, .. } = &*lease.live.lock();
    let is_clear = overruled.is_none() && steps.trail() != Trail::InDoubt;
    let time = steps.excused_for(&draft.steps).filter(|_| is_clear)?;
    Some((time, draft.task.as_ref()?.pauses.deferrals.saturating_add(1)))
}
