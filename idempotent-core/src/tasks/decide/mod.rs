//! Whether a task is a repeat, runs, waits or is held. Nothing here reads a clock or calls a store.

#[cfg(test)]
mod tests;

use bytes::Bytes;

use crate::{
    RefusalCode,
    engine::decide::{
        Bid, origin, retain,
        task::{Cause, MISFIT_FOR, age, brought_up_to_date, deaths, time_at_step, tries},
    },
    policy::Policy,
    record::{Assignment, Fit, Pauses, Record, Revision, State, Step, TaskState, Wait},
    request::{Identity, Target},
    store::{Stored, index::due_in},
};

/// One death is a deploy or a lost machine. After this many in a row, the task may be their cause.
const SUSPECT_AFTER: u32 = 2;
/// How many suspects run together, from that death on. One that dies alone is the cause.
pub const SUSPECTS_AT_ONCE: [u32; 3] = [16, 4, 1];
const MOST_DEATHS: u32 = SUSPECT_AFTER + SUSPECTS_AT_ONCE.len() as u32;

/// A task that was only turned away has nothing in doubt. It has this many tries, however long it had to wait.
const LEAST_DEFERRALS: u32 = 5;

/// A task's first record.
pub fn untried(identity: &Identity, policy: &Policy, bid: Bid, input: Bytes) -> Stored {
    let (target, revision) = (&identity.key, Revision { token: bid.token, sequence: 0 });
    let mut record = Record::new(revision, Some(target.checks), State::Released);
    (record.attempt, record.marks, record.note) = (0, target.marks, identity.note.clone());
    record.task = Some(Box::new(Assignment::new(bid.token, 0, input)));
    retain(&mut record, target, policy);
    record.origin = Some(origin(identity, target, &record, bid.unix_millis));
    let keep = record.retention;
    Stored::new(record, keep)
}

/// What makes a submit a repeat of the task that has its key.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sameness {
    /// The service chose the key, so only the input can tell.
    ByInput,
    /// The key was derived from a request, and so stands for that request whatever the input.
    ByKey,
}

/// Whether a submit that meets this record is a repeat of the task that it is.
pub fn on_repeat(target: &Target, sameness: Sameness, found: &Record) -> Result<(), RefusalCode> {
    if found.is_vacant() {
        return Err(RefusalCode::InProgress);
    }
    let is_task = found.task.is_some() || found.response().is_some();
    let is_same_input = found.checks == Some(target.checks);
    // A derived key does not rest on cookies, so two users can meet on one.
    let is_anothers = target.marks.credentials.differ_from(found.marks.credentials) == Some(true);
    if is_task && !is_anothers && (is_same_input || sameness == Sameness::ByKey) {
        Ok(())
    } else {
        Err(RefusalCode::RequestMismatch)
    }
}

/// What a server does about a task whose entry is due.
#[derive(Debug, PartialEq)]
pub enum Due {
    Run,
    /// It may have killed its last servers, so at most this many such tasks run together.
    RunApart(u32),
    /// With the cause, unless its last error is that.
    Hold(Option<Cause>),
    /// Its wait is over.
    Wake,
    /// It has ended, runs, waits or is held. Only its entry is out of date.
    Leave,
}

pub fn on_due(found: &Stored, policy: &Policy) -> Due {
    let record = &*found.record;
    let is_abandoned = match found.task_state() {
        None | Some(TaskState::Running | TaskState::Held) => return Due::Leave,
        Some(TaskState::Abandoned) => true,
        Some(_) if found.due_in() > 0 => return Due::Leave,
        Some(TaskState::Waiting) => return Due::Wake,
        Some(TaskState::Untried | TaskState::Retrying) => false,
    };
    let (tries, deaths) = (tries(record), deaths(found));
    let holds = (record.hold || policy.holds()) && found.is_unknown();
    let deferrals = record.task.as_ref().map_or(0, |task| task.pauses.deferrals);
    let is_old = time_at_step(found).is_some_and(|time| time > policy.retry_for);
    if holds || tries >= policy.attempts || deaths >= MOST_DEATHS {
        let ran_apart = deaths > 1 && !holds;
        let cause = if ran_apart { Cause::KillsItsServer } else { Cause::ServerStopped };
        Due::Hold(is_abandoned.then_some(cause))
    } else if is_old && (tries > 0 || deferrals == 0) {
        Due::Hold(Some(Cause::TooOld))
    } else if is_old && deferrals >= LEAST_DEFERRALS {
        Due::Hold(Some(Cause::TurnedAway))
    } else if deaths > 0 && tries + 1 == policy.attempts {
        Due::RunApart(1)
    } else if deaths >= SUSPECT_AFTER {
        Due::RunApart(SUSPECTS_AT_ONCE[(deaths - SUSPECT_AFTER) as usize])
    } else {
        Due::Run
    }
}

/// A task that waits no longer, and has no answer yet. Its next attempt calls the wait again.
pub fn roused(found: &Stored) -> Record {
    let mut record = Record::clone(&found.record);
    record.revision.sequence = record.revision.sequence.saturating_add(1);
    if let Some(task) = &mut record.task {
        (task.pauses.wait, task.age_when_due) = (None, age(found));
    }
    record
}

/// A task whose wait is over, with its signal if one came.
pub fn woken(found: &Stored, signal: Option<Bytes>) -> Record {
    let mut record = roused(found);
    let (name, otherwise) = match found.record.wait().cloned() {
        Some(Wait::Sleep(name)) => (name, &b"null"[..]),
        Some(Wait::Signal(name)) => (name, Step::NO_SIGNAL),
        None => return record,
    };
    record.signals.extend(signal.as_ref().map(|_| name.clone()));
    record.steps.push(Step { name, json: signal.unwrap_or(otherwise.into()) });
    record
}

/// What a server does about the entry that tells of a signal.
#[derive(Debug, PartialEq)]
pub enum Signalled<'a> {
    /// The task waits for the signal of this name.
    Wake(&'a str),
    /// An attempt may have found the mailbox empty, and be about to wait.
    LookAgain,
    /// The task has its answer, or will look in the mailbox before it waits.
    Nothing,
}

/// `is_named` says whether the entry is about the signal with a name.
pub fn on_signal(task: &Record, is_named: impl Fn(&str) -> bool) -> Signalled<'_> {
    match task.wait() {
        Some(Wait::Signal(name)) if is_named(name) => Signalled::Wake(name),
        _ if task.is_running() && !task.steps.iter().any(|step| is_named(&step.name)) => {
            Signalled::LookAgain
        }
        _ => Signalled::Nothing,
    }
}

/// What a server does about a task that is due, by how its own type reads the input.
#[derive(Debug, PartialEq)]
pub enum Reading {
    Run,
    /// It is the first to doubt the input, which starts the time that other servers have.
    Doubt,
    LeaveToOthers,
    Hold(Cause),
}

pub fn on_input(found: &Stored, here: Fit) -> Reading {
    let known = found.record.task.as_ref().map_or(Fit::Whole, |task| task.fit);
    match here {
        Fit::Whole | Fit::PartialAccepted => Reading::Run,
        Fit::Partial if known == Fit::PartialAccepted => Reading::Run,
        _ if !known.is_misfit() => Reading::Doubt,
        _ if found.due_in() > -due_in(MISFIT_FOR) => Reading::LeaveToOthers,
        Fit::Partial => Reading::Hold(Cause::PartialInput),
        Fit::Unreadable => Reading::Hold(Cause::UnreadableInput),
    }
}

/// A task whose input one server has found to be a misfit.
pub fn doubted(found: &Stored, token: u64, fit: Fit) -> Record {
    let mut record = Record::clone(&found.record);
    record.revision = Revision { token, sequence: 0 };
    record.task = brought_up_to_date(found).map(|task| Box::new(Assignment { fit, ..*task }));
    if record.is_running() {
        record.state = State::Unknown;
    }
    record
}

/// Work that waits for a person. The new token fences its last owner out.
pub fn put_on_hold(old: &Record, token: u64, cause: Option<Cause>) -> Record {
    let revision = Revision { token, sequence: 0 };
    let mut record = Record { revision, state: State::Unknown, hold: true, ..old.clone() };
    if let Some(task) = &mut record.task {
        // A release accepts a dropped part only where the person was told of it.
        task.fit = match cause {
            Some(Cause::PartialInput) => Fit::Partial,
            _ if task.fit.is_misfit() => Fit::Whole,
            _ => task.fit,
        };
        if let Some(cause) = cause {
            task.note_error(cause.as_str());
            task.progress.misfit = None;
        }
    }
    record
}

/// A task that a person has given new attempts.
pub(crate) fn released(old: &Record, token: u64) -> Record {
    let renewed = |task: &Assignment| Assignment {
        error: task.error.clone(),
        step_error: task.step_error.clone(),
        fit: match task.fit {
            Fit::Partial | Fit::PartialAccepted => Fit::PartialAccepted,
            Fit::Whole | Fit::Unreadable => Fit::Whole,
        },
        pauses: Pauses { deferrals: 0, wait: None, ..task.pauses },
        trace: task.trace.clone(),
        progress: task.progress.released(old.finished_steps()),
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

/// Whether an attempt has saved its end, and no person has released the task since.
pub fn is_between_attempts(task: &Record) -> bool {
    !task.is_running() && task.task.as_ref().is_some_and(|it| it.age_when_due.is_some())
}

/// Whether a task's latest attempt that has ended failed, or was turned away, and it will be tried again.
pub fn is_failing(task: &Record) -> bool {
    let was_turned_away = task.task.as_ref().is_some_and(|it| it.pauses.deferrals > 0);
    match task.task_state() {
        Some(TaskState::Retrying) => was_turned_away || tries(task) > 0,
        Some(TaskState::Running) => was_turned_away || tries(task) > 1,
        _ => false,
    }
}

/// A task whose next try a person has brought forward. `None` if it waits for none.
pub fn hurried(found: &Stored) -> Option<Record> {
    let old = &*found.record;
    let revision = Revision { sequence: old.revision.sequence.saturating_add(1), ..old.revision };
    (found.task_state() == Some(TaskState::Retrying) && found.due_in() > 0).then(|| Record {
        revision,
        task: brought_up_to_date(found),
        ..old.clone()
    })
}
