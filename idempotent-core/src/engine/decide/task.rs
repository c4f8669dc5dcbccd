//! What a claim and a last write do to a task's count of attempts, its age and its next try.
//!
//! Like a lease, the time for which a task waits is what its record has left beyond its retention.

use std::time::Duration;

use crate::{
    policy::Policy,
    record::{Assignment, Fit, Record, TaskState},
    request::Target,
    store::Stored,
};

/// Ten attempts then take about 40 minutes.
const GROWTH: f64 = 2.5;
const LONGEST_DELAY_SECONDS: f64 = 3600.0;

/// Why a task needs a person, where its own error does not say.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cause {
    ServerStopped,
    KillsItsServer,
    TooOld,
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
                "its first attempt was over a day ago, so providers may have forgotten its keys"
            }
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

/// The time since its first attempt began.
pub(crate) fn age(found: &Stored) -> Option<Duration> {
    let age_when_due = found.record.task.as_ref()?.age_when_due?;
    let age_at_expiry = age_when_due + found.record.retention;
    Some(age_at_expiry.saturating_sub(found.expires_in()))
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
    task.age_when_due = Some(task.age_when_due.unwrap_or_default() + policy.lease);
    if task.fit.is_misfit() {
        task.fit = Fit::Whole;
    }
    Some(task)
}

/// Brings the age up to date, in a record that has the claim's. It is written `since_claim` later,
/// and kept for `keep`.
pub fn date(record: &mut Record, since_claim: Duration, keep: Duration, policy: &Policy) {
    let due_in = keep.saturating_sub(record.retention);
    if let Some(Assignment { age_when_due: Some(age), .. }) = record.task.as_deref_mut() {
        let age_at_claim = age.saturating_sub(policy.lease);
        *age = age_at_claim + since_claim + due_in;
    }
}

/// How long a task waits after an attempt. Its name gives the jitter.
pub(crate) fn delay(record: &Record, target: &Target) -> Duration {
    let tries = tries(record);
    if tries == 0 || record.task_state() == Some(TaskState::Parked) {
        return Duration::ZERO;
    }
    let jitter = 0.75 + f64::from(target.id.hash()[tries as usize % 16]) / 512.0;
    Duration::from_secs_f64(GROWTH.powf(f64::from(tries - 1)).min(LONGEST_DELAY_SECONDS) * jitter)
}
