//! What a claim and a last write do to a task's count of attempts, its age and its next try.
//!
//! Like a lease, the time for which a task waits is what its record has left beyond its retention.

use std::time::Duration;

use super::Draft;
use crate::{
    policy::{FOR_WAIT, Policy},
    record::{Assignment, Fit, Record, State, TaskState, Wait},
    request::Target,
    store::Stored,
};

/// Ten attempts then take about 40 minutes.
const GROWTH: f64 = 2.5;
const LONGEST_DELAY_SECONDS: f64 = 3600.0;

/// How long other servers have to take a task that one could not read. It covers a rolling deploy.
pub(crate) const MISFIT_FOR: Duration = Duration::from_mins(5);

/// Why a task needs a person, where its own error does not say.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cause {
    ServerStopped,
    KillsItsServer,
    TooOld,
    TurnedAway,
    UnreadableInput,
    PartialInput,
    EndedByAPerson,
    StillBlocked,
}

impl Cause {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::ServerStopped => "its server stopped, or lost the store, during the attempt",
            Self::KillsItsServer => {
                "its server stopped each time that it ran, also apart from the other tasks that \
                 were cut off with it: this input probably kills the process"
            }
            Self::TooOld => {
                "its step was first tried longer ago than its `retry_for`, which is a day by \
                 default, so providers may have forgotten its keys"
            }
            Self::TurnedAway => "it was told to retry later until its `retry_for` was over",
            Self::UnreadableInput => "its input no longer fits its type",
            Self::PartialInput => {
                "its input has a part that its type would drop, and no other server took it: \
                 a release runs it without that part"
            }
            Self::StillBlocked => "an earlier attempt still blocks a thread: restart its server",
            Self::EndedByAPerson => "it was overdue, and a person has cancelled it",
        }
    }
}

/// The attempts that count toward its limit.
pub(crate) fn tries(record: &Record) -> u32 {
    record.task.as_ref().map_or(0, |task| record.attempt.saturating_sub(task.earlier_attempts))
}

pub(crate) fn deaths(found: &Stored) -> u32 {
    let earlier = found.record.task.as_ref().map_or(0, |task| task.deaths);
    earlier.saturating_add(u32::from(found.task_state() == Some(TaskState::Abandoned)))
}

/// The time since its first attempt, or its first after a release.
pub(crate) fn age(found: &Stored) -> Option<Duration> {
    let record = &found.record;
    let kept_when_due = record.retention + record.wait().map_or(Duration::ZERO, |_| FOR_WAIT);
    let age_at_expiry = record.task.as_ref()?.age_when_due? + kept_when_due;
    Some(age_at_expiry.saturating_sub(found.expires_in()))
}

/// The time since the step that it is at was first tried.
pub(crate) fn time_at_step(found: &Stored) -> Option<Duration> {
    Some(age(found)?.saturating_sub(found.record.task.as_ref()?.progress.at_step_since?))
}

/// The age of a task that is running, `since_claim` after its claim.
pub(crate) fn age_under(claim: &Assignment, since_claim: Duration, policy: &Policy) -> Duration {
    claim.age_when_due.unwrap_or_default().saturating_sub(policy.lease) + since_claim
}

/// The task as it stands now, for a record that takes the place of `found` and is due at once.
pub(crate) fn brought_up_to_date(found: &Stored) -> Option<Box<Assignment>> {
    let mut task = found.record.task.clone()?;
    (task.age_when_due, task.deaths) = (age(found), deaths(found));
    if found.record.is_running() {
        task.note_error(Cause::ServerStopped.as_str());
    }
    Some(task)
}

/// What a claim in the place of `previous` says of its task.
pub(crate) fn claimed(previous: &Stored, policy: &Policy) -> Option<Box<Assignment>> {
    let mut task = brought_up_to_date(previous)?;
    let age = task.age_when_due.unwrap_or_default();
    task.age_when_due = Some(age + policy.lease);
    task.progress.at_step_since.get_or_insert(age);
    if task.fit.is_misfit() {
        task.fit = Fit::Whole;
    }
    Some(task)
}

/// Gives the time for which to keep what an attempt writes `since_claim` after its claim, where that
/// would be `keep` with no pause. It also brings the age, which is the claim's, up to date.
pub fn date(
    record: &mut Record,
    draft: &Draft,
    (since_claim, keep): (Duration, Duration),
    policy: &Policy,
) -> Duration {
    let pause = draft.pause.filter(|_| record.state == State::Released);
    let due_in = pause.unwrap_or(keep.saturating_sub(record.retention));
    let Some(task) = record.task.as_deref_mut() else { return keep };
    task.age_when_due = task.age_when_due.map(|_| age_under(task, since_claim, policy) + due_in);
    task.progress.open_steps.retain(|open| record.steps.iter().all(|it| it.name != open.name));
    if task.pauses.wait.is_none() {
        return record.retention + due_in;
    }
    task.progress.at_step_since = None;
    record.retention + FOR_WAIT + due_in
}

/// An attempt that ends in a wait has made progress, as one that saves a step has.
pub fn begin_wait(draft: &mut Draft, wait: Wait, time: Duration) {
    let Some(task) = &mut draft.task else { return };
    (task.earlier_attempts, draft.pause) = (draft.number, Some(time));
    let pauses = &mut task.pauses;
    (pauses.attempts, pauses.deferrals) = (pauses.attempts.saturating_add(1), 0);
    (pauses.has_waited, pauses.wait) = (true, Some(wait));
}

/// An attempt in which nothing happened leaves the count of failures, and the steps that are in
/// doubt, as they were. Gives the task, if the draft is one's.
fn pass(draft: &mut Draft, time: Duration) -> Option<&mut Assignment> {
    let task = draft.task.as_deref_mut()?;
    (task.earlier_attempts, draft.pause) = (task.earlier_attempts.saturating_add(1), Some(time));
    task.pauses.attempts = task.pauses.attempts.saturating_add(1);
    task.progress.open_steps.retain(|open| !draft.opened.contains(&open.name));
    Some(task)
}

/// For an attempt that a provider has turned away.
pub fn defer(draft: &mut Draft, time: Duration) {
    let Some(task) = pass(draft, time) else { return };
    task.pauses.deferrals = task.pauses.deferrals.saturating_add(1);
}

/// For an attempt that could not read what the task has saved. If nothing else has kept the task
/// from its step, that step's day has yet to begin.
pub fn leave_to_others(draft: &mut Draft, time: Duration) {
    let number = draft.number;
    let Some(task) = pass(draft, time) else { return };
    if task.earlier_attempts >= number && task.pauses.deferrals == 0 {
        task.progress.at_step_since = None;
    }
}

/// How long a task waits after an attempt. Its name gives the jitter.
pub(crate) fn delay(record: &Record, target: &Target) -> Duration {
    let tries = tries(record);
    if tries == 0 || record.task_state() == Some(TaskState::Held) {
        return Duration::ZERO;
    }
    let jitter = 0.75 + f64::from(target.id.hash()[tries as usize % 16]) / 512.0;
    Duration::from_secs_f64(GROWTH.powf(f64::from(tries - 1)).min(LONGEST_DELAY_SECONDS) * jitter)
}
