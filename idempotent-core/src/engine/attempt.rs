//! The handle that running work has on its lease.

use std::{
    fmt,
    sync::Arc,
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use compact_str::CompactString;
use serde::{Serialize, de::DeserializeOwned};
use tracing::Instrument;
use uuid::Uuid;

use super::{
    barrier,
    decide::Remains,
    in_database,
    lease::{Lease, LeaseState, Phase},
    steps::{self, Role, Stage},
    waits,
};
use crate::{
    Database, Disposition, Refusal, RefusalCode, SqlPool,
    policy::MAX_TIME,
    record::{Fit, Signal, Wait, results},
    telemetry::if_wanted,
};

/// One run of the work for a key. Clones refer to the same attempt.
#[derive(Clone)]
pub struct Attempt {
    pub(crate) lease: Arc<Lease>,
}

tokio::task_local! {
    /// The name of the step whose work is being polled.
    static IN_A_STEP: CompactString;
}

fn current_step() -> Option<CompactString> {
    IN_A_STEP.try_with(Clone::clone).ok()
}

/// A step under way. However it is left, its attempt learns of it.
struct Visit<'a> {
    lease: &'a Lease,
    name: &'a str,
    stage: Stage,
    /// A step inside another is a part of that one, and no branch beside it.
    is_nested: bool,
}

impl Drop for Visit<'_> {
    fn drop(&mut self) {
        let LeaseState { steps, draft, pause, .. } = &mut *self.lease.live.lock();
        steps.leave(self.name, self.stage);
        pause.wake_driver();
        if self.stage == Stage::Failed && draft.task.is_some() && !self.is_nested {
            steps.keep_late_failure(self.name, &mut draft.steps);
        }
    }
}

impl Attempt {
    /// The key, with a GUID in lower case and hyphenated. `None` if the request has none,
    /// and a random one if it has only a business key.
    pub fn key(&self) -> Option<&str> {
        self.lease.identity.as_ref()?.key.id.key()
    }

    /// Which attempt this is, from 1. A key that was freed without steps starts again at 1. A task's
    /// waits do not count.
    pub fn number(&self) -> u32 {
        let draft = &self.lease.live.lock().draft;
        draft.task.as_ref().map_or(draft.number, |task| task.count(draft.number))
    }

    /// Whether an earlier attempt died or failed with an unknown outcome, so that some of the
    /// work may already be done.
    pub fn follows_unknown(&self) -> bool {
        self.lease.live.lock().draft.follows_unknown
    }

    /// A UUID to give a provider as its idempotency key.
    ///
    /// It is the same in every attempt, and differs between keys, callers, operations, labels and
    /// fingerprints, so a corrected request gets a new one. Use one label for each call. With a
    /// business key it follows that key. A request without a key gets one that no other has.
    pub fn derived_key(&self, label: &str) -> String {
        let derived = match self.lease.identity.as_ref().map(|it| it.authority()) {
            Some(target) => {
                target.secret.derive(label, &self.lease.checks().unwrap_or(target.checks))
            }
            None => {
                let seed = *self.lease.live.lock().seed.get_or_insert_with(Uuid::new_v4);
                let hash = blake3::hash(&[seed.as_bytes(), label.as_bytes()].concat());
                let bytes = std::array::from_fn(|index| hash.as_bytes()[index]);
                uuid::Builder::from_random_bytes(bytes).into_uuid()
            }
        };
        let live = &mut *self.lease.live.lock();
        live.derived.insert(derived);
        if self.lease.credentials().declared.is_some() && live.draft.remains != Remains::Never {
            live.draft.remains = Remains::Always;
        }
        derived.to_string()
    }

    /// Decides what this attempt's result does to the key, whatever the options say. It takes
    /// effect when the work ends, so a crash or a panic still counts as an unknown outcome.
    pub fn overrule(&self, disposition: Disposition) {
        self.lease.live.lock().overruled = Some(disposition);
    }

    /// Runs `work` and saves its result, unless an earlier attempt did: then returns that result
    /// and does not poll `work`.
    ///
    /// A step that fails runs again in the next attempt, unless the work went on to another step,
    /// such as a refund. Then it gives `step-failed` in every later attempt, so that the work takes
    /// the same branch. In a task, that goes for any step that was begun after it, also beside it.
    /// One that is dropped in flight counts as failed, and makes the outcome unknown unless the work
    /// succeeds.
    ///
    /// A crash between the work and its save runs the step again, so give a provider a
    /// [`derived_key`](Self::derived_key). An attempt has at most 64 steps, with names of at most
    /// 128 bytes, each used once, and 256 KiB of results as JSON. They come before its transaction.
    ///
    /// # Errors
    /// `work`'s own error, or a [`Refusal`] if the step could not be saved, breaks a limit, or
    /// belongs to an attempt that has lost its lease. Return it: no further step should run.
    /// A result that JSON cannot give back, such as NaN, also holds the key.
    pub async fn step<T, E>(
        &self,
        name: &str,
        work: impl Future<Output = Result<T, E>>,
    ) -> Result<T, E>
    where
        T: Serialize + DeserializeOwned,
        E: From<Refusal>,
    {
        self.step_as(Role::Branch, name, work).await
    }

    /// As [`step`](Self::step), for one whose failure changes nothing in what the work does next,
    /// such as one mail of several. If it fails, the next attempt runs it again.
    ///
    /// # Errors
    /// As `step`.
    pub async fn independent_step<T, E>(
        &self,
        name: &str,
        work: impl Future<Output = Result<T, E>>,
    ) -> Result<T, E>
    where
        T: Serialize + DeserializeOwned,
        E: From<Refusal>,
    {
        self.step_as(Role::Independent, name, work).await
    }

    /// A [`step`](Self::step) whose writes commit once in the service's own database, whatever the
    /// store: through crashes, an owner that freezes, and a store that forgets.
    ///
    /// `work` gets a transaction from the database's pool. An `Ok` commits, together with a *receipt*
    /// that holds the result. An `Err` rolls back. If an earlier attempt has committed, this gives
    /// its result, and whatever `work` did is rolled back. So `work` should do nothing but use its
    /// transaction, and must return the errors of its statements.
    ///
    /// # Errors
    /// As `step`. `store-unavailable` if the database fails, and `not-configured` if it lacks the table.
    /// While nobody knows whether this step has committed, every further step is refused too.
    pub async fn step_in<P: SqlPool, T, E>(
        &self,
        database: &Database<P>,
        name: &str,
        work: impl AsyncFnOnce(&mut P::Transaction) -> Result<T, E>,
    ) -> Result<T, E>
    where
        T: Serialize + DeserializeOwned,
        E: From<Refusal>,
    {
        self.step(name, Box::pin(in_database::once(&self.lease, database, name, work))).await
    }

    /// Lets a task go on after `time`, on any server. Meanwhile it is only in the store.
    ///
    /// The time is saved under `name`, which counts as a step's, so a crash neither restarts nor
    /// shortens it. Steps that are in flight beside it end first. The task then starts again from
    /// its top, and skips its saved steps and this wait. A time over 3650 days counts as that.
    ///
    /// # Errors
    /// `not-configured` in a handler or a job. Otherwise as [`step`](Self::step). The task is held if it
    /// waits inside a step, beside another wait or in its transaction, or drops a wait, as `select` does.
    pub async fn sleep(&self, name: &str, time: Duration) -> Result<(), Refusal> {
        self.wait_for(Wait::Sleep(name.to_owned()), time, |_| Fit::Whole).await.map(drop)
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
    /// If a `T` cannot hold all of the value, the task is left to other servers, and held after five minutes.
    ///
    /// # Errors
    /// As `sleep`.
    pub async fn signal<T>(&self, name: &str, limit: Duration) -> Result<Option<T>, Refusal>
    where
        T: Serialize + DeserializeOwned,
    {
        let answer = self.wait_for(Wait::Signal(name.to_owned()), limit, Signal::<T>::fit).await?;
        let signal = results::read::<Option<Signal<T>>>(&answer);
        Ok(signal.map_err(|refusal| self.lease.interrupt(refusal))?.map(Signal::into_value))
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
    async fn wait_for(
        &self,
        wait: Wait,
        time: Duration,
        fit_of: fn(&[u8]) -> Fit,
    ) -> Result<Bytes, Refusal> {
        let waited = async {
            waits::check(&self.lease, current_step().is_some()).await?;
            if let (_, Some(saved)) = self.reach(wait.name(), Role::Wait, fit_of).await? {
                return Ok(saved);
            }
            Err(waits::leave_for(&self.lease, wait, time).await)
        };
        waited.await.map_err(|refusal| self.lease.interrupt(refusal))
    }

    async fn step_as<T, E>(
        &self,
        role: Role,
        name: &str,
        work: impl Future<Output = Result<T, E>>,
    ) -> Result<T, E>
    where
        T: Serialize + DeserializeOwned,
        E: From<Refusal>,
    {
        let refuse = |refusal| self.lease.interrupt(refusal);
        let (mut visit, saved) = self.reach(name, role, Fit::of::<T>).await.map_err(refuse)?;
        let value = match saved {
            Some(json) => results::read(&json).map_err(refuse)?,
            None => {
                self.prepare().await.map_err(refuse)?;
                visit.stage = Stage::Running;
                barrier::open(&self.lease, name);
                let work = work.instrument(if_wanted(|| tracing::info_span!("step", step = name)));
                let work = IN_A_STEP.scope(name.into(), work);
                let value = work.await.inspect_err(|_| visit.stage = Stage::Failed)?;
                visit.stage = Stage::Done;
                self.keep_result(name, role, &value).map_err(refuse)?;
                visit.stage = Stage::Saving;
                value
            }
        };
        if visit.stage == Stage::Saving {
            self.lease.confirm("step").await.map_err(refuse)?;
            visit.stage = Stage::Done;
        }
        Ok(value)
    }

    /// A step's work begins only on a fresh lease, and once the failures that led to it are saved.
    async fn prepare(&self) -> Result<(), Refusal> {
        if self.lease.live.lock().steps.has_unsaved_failure {
            self.lease.confirm("step").await?;
            self.lease.live.lock().steps.has_unsaved_failure = false;
        }
        self.lease.make_sure("step").await
    }

    /// No work ran under it, so it does not count.
    pub(crate) fn uncount(&self) {
        let number = &mut self.lease.live.lock().draft.number;
        *number = number.saturating_sub(1).max(1);
    }

    /// Enters a step, unless it is a barrier or would begin after one. Gives its saved result too.
    async fn reach<'a>(
        &'a self,
        name: &'a str,
        role: Role,
        fit_of: fn(&[u8]) -> Fit,
    ) -> Result<(Visit<'a>, Option<Bytes>), Refusal> {
        let earlier = self.lease.live.lock().pause.barrier.as_ref().map(|it| it.reason);
        let outer = current_step();
        let reason = match earlier.filter(|_| outer.is_none()) {
            Some(reason) => reason,
            None => {
                let (visit, saved) = self.enter(name, role)?;
                match barrier::reason(&self.lease, name, saved.as_deref(), fit_of) {
                    Some(reason) => reason,
                    None => return Ok((visit, saved)),
                }
            }
        };
        Err(Box::pin(barrier::stop_at(&self.lease, name, reason, outer.as_deref())).await)
    }

    fn enter<'a>(
        &'a self,
        name: &'a str,
        role: Role,
    ) -> Result<(Visit<'a>, Option<Bytes>), Refusal> {
        let live = &mut *self.lease.live.lock();
        if live.phase != Phase::Running {
            return Err(Refusal::new(RefusalCode::InProgress));
        }
        live.pause.go_on();
        if let Some(fix) = live.pause.slip {
            return Err(Refusal::not_configured(fix));
        }
        // A saved step would outlive the rollback of the writes that it follows.
        if self.lease.transaction.has_begun() {
            return Err(Refusal::not_configured("run every step before the transaction begins"));
        }
        let (stage, saved) = live.steps.enter(name, role, &mut live.draft.steps)?;
        let is_nested = current_step().is_some();
        if stage == Stage::Starting && !is_nested && role != Role::Wait {
            name.clone_into(&mut live.steps.last_begun);
        }
        Ok((Visit { lease: &self.lease, name, stage, is_nested }, saved))
    }

    fn keep_result<T>(&self, name: &str, role: Role, value: &T) -> Result<(), Refusal>
    where
        T: Serialize + DeserializeOwned,
    {
        let json = results::write_readable(value, steps::MAX_RESULTS_BYTES);
        let json = json.map_err(|unfit| unfit.or_too_large(steps::TOO_LARGE));
        let LeaseState { draft, overruled, steps, .. } = &mut *self.lease.live.lock();
        let kept = json.and_then(|json| steps::add(draft, name, json));
        // The step ran and can never be saved, so every retry would run it again.
        kept.inspect_err(|_| *overruled = Some(Disposition::Hold))?;
        self.lease.watch.note_progress();
        if let Some(task) = &mut draft.task {
            (task.earlier_attempts, task.deaths) = (draft.number.saturating_sub(1), 0);
            task.pauses.deferrals = 0;
            // Only a step that may run again needs its provider to remember a key.
            if role == Role::Branch && steps.is_all_settled_but(name, &draft.steps) {
                task.progress.at_step_since = Some(self.lease.task_age());
            }
        }
        Ok(())
    }
}

impl fmt::Debug for Attempt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Attempt").field("number", &self.number()).finish_non_exhaustive()
    }
}
