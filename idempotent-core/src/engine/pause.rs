//! A task that leaves its server: to sleep, to wait for a signal, or as a provider has asked.
//!
//! A wait never returns in the attempt that begins it. The driver drops the work, and the record says
//! what it waits for. Whoever ends the wait saves it as a step, which the next attempt then finds.

use std::{
    any::type_name,
    future::{pending, poll_fn},
    sync::Arc,
    task::{Poll, Waker},
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use serde::{Serialize, de::DeserializeOwned};
use tokio::time::Instant;

use super::{
    attempt::{Attempt, current_step},
    current,
    decide::{self, Trail},
    lease::{Lease, LeaseState, Stop},
    steps::Role,
    watch::Cut,
};
use crate::{
    Disposition, Refusal, RefusalCode,
    policy::MAX_TIME,
    record::{Wait, results},
    records::{signals::Mailbox, write::Write},
    store::StoreError,
};

const PAUSE_IN_AN_OUTAGE: Duration = Duration::from_millis(250);

/// Where an attempt is with a wait.
#[derive(Default)]
pub(crate) struct Pause {
    stage: Stage,
    /// The fix for a wait that cannot be kept. It ends the attempt, since an `Err` could be taken for
    /// the wait's end, as in a `select`.
    slip: Option<&'static str>,
    /// For news from a future that the work has spawned.
    driver: Option<Waker>,
    /// When the time that the wait has left was last worked out.
    counted_at: Option<Instant>,
}

#[derive(Default)]
enum Stage {
    #[default]
    None,
    /// The work has called a wait, which is looking whether its signal has come.
    Called,
    /// The attempt ends as soon as no step is under way.
    Wanted(Wait, Instant),
}

impl Pause {
    #[cfg(feature = "postgres")]
    pub fn is_called(&self) -> bool {
        !matches!(self.stage, Stage::None)
    }

    pub fn wake_driver(&mut self) {
        if let Some(driver) = self.driver.take() {
            driver.wake();
        }
    }
}

/// Takes a wait back if the work drops it.
struct Calling<'a>(&'a Lease);

impl Drop for Calling<'_> {
    fn drop(&mut self) {
        self.0.live.lock().pause.stage = Stage::None;
    }
}

impl Attempt {
    /// Lets a task go on after `time`, on any server. Meanwhile it is only in the store.
    ///
    /// The time is saved under `name`, which counts as a step's, so a crash neither restarts nor
    /// shortens it. Steps that are in flight beside it end first. The task then starts again from
    /// its top, and skips its saved steps and this wait. A time over 3650 days counts as that.
    ///
    /// # Errors
    /// `not-configured` in a handler or a job, or after the transaction has begun. Otherwise as
    /// [`step`](Self::step). Inside a step, or beside another wait, it does not return: the task is held.
    pub async fn sleep(&self, name: &str, time: Duration) -> Result<(), Refusal> {
        self.wait_for(Wait::Sleep(name.to_owned()), time).await.map(drop)
    }

    /// As [`sleep`](Self::sleep), until a time by the clock of the server that first gets here.
    ///
    /// # Errors
    /// As `sleep`.
    pub async fn sleep_until(&self, name: &str, time: SystemTime) -> Result<(), Refusal> {
        self.sleep(name, time.duration_since(SystemTime::now()).unwrap_or_default()).await
    }

    /// As [`sleep`](Self::sleep), until a value is [sent](crate::Task::send) to this task under
    /// `name`. `None` if there is none after `limit`. Every later attempt gets the same answer.
    ///
    /// # Errors
    /// As `sleep`. `record-unreadable` if the value is not a `T`.
    pub async fn signal<T>(&self, name: &str, limit: Duration) -> Result<Option<T>, Refusal>
    where
        T: Serialize + DeserializeOwned,
    {
        let answer = self.wait_for(Wait::Signal(name.to_owned()), limit).await?;
        let values = results::read::<Vec<T>>(&answer).map_err(|_| {
            let cause = anyhow::anyhow!("the signal `{name}` is not a `{}`", type_name::<T>());
            Refusal::caused(RefusalCode::RecordUnreadable, cause)
        });
        Ok(values.map_err(|refusal| self.lease.interrupt(refusal))?.pop())
    }

    /// Says that the `Err` that follows means "nothing happened; try again after `time`", as a 429 does.
    ///
    /// It costs a task no attempt, and one with `OnUnknown::Hold` goes on. The task waits at least a second,
    /// and longer where many were turned away with it. It is held once its
    /// [`retry_for`](crate::TaskBuilder::retry_for) is over. Call it inside the step that was turned
    /// away, or right after it. If another step has failed too, the `Err` counts as any other.
    ///
    /// In a handler or a job it does nothing but log the fix.
    pub fn retry_after(&self, time: Duration) {
        if !self.lease.is_task() {
            return tracing::error!(
                "`retry_after` is for tasks: answer 429 with `Retry-After` in a handler, and call \
                 `overrule(Disposition::Free)` in a job"
            );
        }
        self.lease.live.lock().steps.excuse(current_step(), time.min(MAX_TIME));
    }

    /// Gives the result that was saved for this wait, or ends the attempt.
    async fn wait_for(&self, wait: Wait, time: Duration) -> Result<Bytes, Refusal> {
        let waited = async {
            self.check_may_wait().await?;
            if let (_, Some(saved)) = self.enter(wait.name(), Role::Branch)? {
                return Ok(saved);
            }
            let (start, _calling) = (Instant::now(), self.begin_call().await);
            let is_over = matches!(wait, Wait::Signal(_)) && self.has_mail(wait.name()).await?;
            let until = if is_over { start } else { start + time.min(MAX_TIME) };
            self.lease.live.lock().pause.stage = Stage::Wanted(wait, until);
            pending().await
        };
        waited.await.map_err(|refusal| self.lease.interrupt(refusal))
    }

    async fn check_may_wait(&self) -> Result<(), Refusal> {
        let refuse = |fix| {
            tracing::error!(fix, "refused a wait");
            Err(Refusal::not_configured(fix))
        };
        if !self.lease.is_task() {
            return refuse(
                "only a task can `sleep` or wait for a `signal`: move this work to a task, and `submit` it here",
            );
        }
        if !current::leases().first().is_some_and(|it| Arc::ptr_eq(it, &self.lease)) {
            let fix =
                "a wait must be awaited by the task itself, and not in a future that it spawns";
            self.note_slip(fix);
            return refuse(fix);
        }
        if current_step().is_some() {
            self.note_slip("a wait cannot be inside a step: call it between two steps");
            return pending().await;
        }
        Ok(())
    }

    async fn begin_call(&self) -> Calling<'_> {
        let before = std::mem::replace(&mut self.lease.live.lock().pause.stage, Stage::Called);
        if !matches!(before, Stage::None) {
            self.note_slip(
                "a task waits for one thing at a time: give a signal its limit in place of a sleep, \
                 await each in turn, or send one signal that says which of two things happened",
            );
            return pending().await;
        }
        Calling(&self.lease)
    }

    fn note_slip(&self, fix: &'static str) {
        let pause = &mut self.lease.live.lock().pause;
        pause.slip = Some(fix);
        pause.wake_driver();
    }

    /// Like a step's save, it waits for a store that is away.
    async fn has_mail(&self, name: &str) -> Result<bool, StoreError> {
        let Some((id, _)) = self.lease.claimed().next() else { return Ok(false) };
        let mailbox = Mailbox::of(&self.lease.records, id, name)?;
        loop {
            match mailbox.read().await {
                Err(error) if error.code() == RefusalCode::StoreUnavailable => {
                    tokio::time::sleep(PAUSE_IN_AN_OUTAGE).await;
                }
                mail => return Ok(mail?.is_some()),
            }
        }
    }
}

impl Lease {
    /// Returns once the work wants to wait and no step is under way. It must be polled after the work,
    /// each time that the work is.
    pub(super) fn until_paused(&self) -> impl Future<Output = Stop> {
        poll_fn(|context| {
            let LeaseState { pause, steps, draft, overruled, .. } = &mut *self.live.lock();
            if let Some(fix) = pause.slip {
                *overruled = Some(Disposition::Hold);
                return Poll::Ready(Stop::Cut(Cut::BadWait(fix)));
            }
            match &pause.stage {
                Stage::Wanted(..) if steps.has_one_under_way() => {}
                // It would run again after the wait: uncounted, and perhaps with its key forgotten.
                Stage::Wanted(..)
                    if steps.has_failure_to_answer(&draft.steps, self.policy.holds()) =>
                {
                    return Poll::Ready(Stop::Cut(Cut::BadWait("a step failed beside a wait")));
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

    /// Takes off a wait the time that its write has been held up, as by an outage.
    pub(super) fn shorten_wait(&self, write: &mut Write) {
        if let Some((_, keep)) = write.new.as_mut().filter(|(record, _)| record.wait().is_some())
            && let Some(before) = self.live.lock().pause.counted_at.replace(Instant::now())
        {
            *keep = keep.saturating_sub(before.elapsed());
        }
    }

    /// The time that the work has asked for, if its `Err` means that nothing happened. With it comes
    /// how often that has been so since its last saved step, this time included.
    pub fn deferral(&self) -> Option<(Duration, u32)> {
        let LeaseState { steps, draft, overruled, .. } = &*self.live.lock();
        let is_clear = overruled.is_none() && steps.trail() != Trail::InDoubt;
        let time = steps.excused_for(&draft.steps).filter(|_| is_clear)?;
        Some((time, draft.task.as_ref()?.pauses.deferrals.saturating_add(1)))
    }
}
