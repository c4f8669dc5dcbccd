//! The decisions that only a task needs.
//!
//! A task that waits is `Released` before its first attempt, and `Unknown` after a failed one. Like
//! a lease, its wait is what its record has left beyond its retention. One that holds is parked.

use std::time::Duration;

use bytes::Bytes;

use super::{Bid, origin, retain};
use crate::{
    RefusalCode,
    policy::{DAY, Policy},
    record::{Assignment, Record, Revision, State},
    request::{Identity, Target},
    store::Stored,
};

/// Ten attempts then take about 40 minutes.
const GROWTH: f64 = 2.5;
const LONGEST_DELAY_SECONDS: f64 = 3600.0;

const STOPPED: &str = "its server stopped, or lost the store, during the attempt";

/// A task's first record.
pub fn waiting(identity: &Identity, policy: &Policy, bid: Bid, input: Bytes) -> Stored {
    let (target, revision) = (&identity.key, Revision { token: bid.token, sequence: 0 });
    let mut record = Record::new(revision, Some(target.checks), State::Released);
    (record.attempt, record.marks, record.note) = (0, target.marks, identity.note.clone());
    record.task = Some(Box::new(Assignment::new(bid.token, 0, input)));
    retain(&mut record, target, policy);
    record.origin = Some(origin(identity, target, &record, bid.unix_millis));
    let keep = record.retention;
    Stored::new(record, keep)
}

/// Whether a submit that meets this record is a repeat of the task that it is.
pub fn on_repeat(target: &Target, found: &Record) -> Result<(), RefusalCode> {
    match found.task.is_some() || found.response().is_some() {
        true if found.checks == Some(target.checks) => Ok(()),
        false if found.is_vacant() => Err(RefusalCode::InProgress),
        _ => Err(RefusalCode::RequestMismatch),
    }
}

/// What a server does about a task whose entry is due.
#[derive(Debug, PartialEq)]
pub enum Due {
    Run,
    /// With the reason, unless its last error is that.
    Park(Option<&'static str>),
    /// It has ended, runs, waits or is parked. Only its entry is out of date.
    Leave,
}

pub fn on_due(found: &Stored, policy: &Policy) -> Due {
    let record = &*found.record;
    if record.task.is_none() || is_parked(record) || found.is_live() || found.due_in() > 0 {
        Due::Leave
    } else if tries(record) >= policy.attempts
        || (record.hold || policy.holds()) && found.is_unknown()
    {
        Due::Park(record.is_running().then_some(STOPPED))
    } else if age(found) > DAY {
        Due::Park(Some(
            "its first attempt was over a day ago, so providers may have forgotten its keys",
        ))
    } else {
        Due::Run
    }
}

/// One that holds and has lost its lease is not, until a write has fenced its owner out.
pub fn is_parked(record: &Record) -> bool {
    record.hold && record.state == State::Unknown
}

/// The attempts since it was submitted or released.
fn tries(record: &Record) -> u32 {
    record.task.as_ref().map_or(0, |task| record.attempt.saturating_sub(task.earlier_attempts))
}

/// The time since the first of those began.
fn age(found: &Stored) -> Duration {
    let (record, task) = (&found.record, found.record.task.as_ref());
    let at_expiry = task.filter(|_| tries(record) > 0).map(|it| it.age + record.retention);
    at_expiry.unwrap_or_default().saturating_sub(found.expires_in)
}

/// What a claim in the place of `previous` says of its task.
pub(super) fn claimed(previous: &Stored, policy: &Policy) -> Option<Box<Assignment>> {
    let mut task = previous.record.task.clone()?;
    task.age = age(previous) + policy.lease;
    if previous.record.is_running() {
        task.note_error(STOPPED);
    }
    Some(task)
}

/// Brings the age up to date, in a record that is written this long `after` its claim.
pub fn date(record: &mut Record, after: Duration, keep: Duration, policy: &Policy) {
    if let Some(task) = &mut record.task {
        task.age = (task.age + after + keep).saturating_sub(record.retention + policy.lease);
    }
}

/// How long a task waits after an attempt. Its name gives the jitter.
pub(super) fn delay(record: &Record, target: &Target) -> Duration {
    let tries = tries(record);
    if tries == 0 || is_parked(record) {
        return Duration::ZERO;
    }
    let jitter = 0.75 + f64::from(target.id.hash()[tries as usize % 16]) / 512.0;
    Duration::from_secs_f64(GROWTH.powf(f64::from(tries - 1)).min(LONGEST_DELAY_SECONDS) * jitter)
}

pub fn parked(old: &Record, token: u64, reason: Option<&str>) -> Record {
    let revision = Revision { token, sequence: 0 };
    let mut record = Record { revision, state: State::Unknown, hold: true, ..old.clone() };
    record.task.as_mut().zip(reason).into_iter().for_each(|(task, it)| task.note_error(it));
    record
}

/// A task that a person has given new attempts.
pub(super) fn released(old: &Record, token: u64) -> Record {
    let renewed = |task: &Assignment| Assignment {
        error: task.error.clone(),
        ..Assignment::new(token, old.attempt, task.input.clone())
    };
    Record {
        revision: Revision { token, sequence: 0 },
        state: State::Released,
        hold: false,
        follows_unknown: old.attempt > 0,
        task: old.task.as_deref().map(renewed).map(Box::new),
        ..old.clone()
    }
}
