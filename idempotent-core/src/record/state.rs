//! A record, its states, and the revision that orders its writes.

use std::{
    fmt,
    hash::{BuildHasher, RandomState},
    time::{Duration, SystemTime},
};

use bytes::Bytes;

use super::{
    assignment::{Assignment, TaskState, Wait, counted},
    origin::Origin,
    response::Response,
};
use crate::request::{
    checks::{Checks, Marks},
    id::RecordId,
    key::Key,
    name::Hash,
    note::Note,
    value::{Caller, Digest},
};
use crate::{Refusal, RefusalCode};

/// Stored fields from this tag on are about one attempt, and end with it.
pub(super) const FIRST_OF_ATTEMPT: u8 = 0x40;

/// No request has this fingerprint, so the library's own records are told by it.
pub(crate) const NO_REQUEST: Checks = Checks { fingerprint: [0; 16], credentials: None };

/// How long a vacant record keeps out a claim that timed out but may still be on its way.
pub(crate) const VACANT_FOR: Duration = Duration::from_secs(60);

/// Each `RandomState` has keys of its own, without a system call. The time keeps apart copies of
/// one process that were restored from a snapshot.
pub(crate) fn new_token(now: SystemTime) -> u64 {
    RandomState::new().hash_one(now)
}

/// Identifies one write: the token of the attempt that made it, and its place among that
/// attempt's writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Revision {
    pub(crate) token: u64,
    pub(crate) sequence: u32,
}

impl Revision {
    /// The attempt's random token.
    pub fn token(self) -> u64 {
        self.token
    }

    /// How many writes the attempt made before this one.
    pub fn sequence(self) -> u32 {
        self.sequence
    }

    /// Whether a write that expects this revision may replace `stored`: the tokens are equal, and
    /// `stored` is no later. An earlier one will do, because a write in between may have been lost.
    pub fn covers(self, stored: Self) -> bool {
        self.token == stored.token && stored.sequence <= self.sequence
    }
}

#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Step {
    pub name: String,
    /// Empty for a step that failed, after which the work went on to another.
    pub json: Bytes,
}

impl Step {
    /// In the place of a result. It is no JSON, so a later attempt fails at that step, and neither runs
    /// it again nor goes on without it.
    pub const ERASED: &[u8] = b"erased";
    /// The result of a wait for a signal that did not come: a null with a space, as no step writes one.
    pub const NO_SIGNAL: &[u8] = b"null ";

    pub fn has_failed(&self) -> bool {
        self.json.is_empty()
    }
}

#[derive(Clone, PartialEq, Eq)]
pub(crate) enum State {
    /// An attempt has claimed the key. Once its lease lapses, this counts as `Unknown`.
    Running,
    /// The attempt gave the key up. Without steps or a task, this is the same as no record.
    Released,
    /// The attempt ended, and nobody knows whether its work was done.
    Unknown,
    Finished(Response),
}

/// What a record is for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Kind {
    /// A request, a job or a task.
    Work,
    /// JSON that the library keeps for itself, such as an event of the history.
    Own,
    /// The claim with which a ping tries the store.
    Probe,
}

/// What a finished record is, where it is not simply some work's result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Remark {
    /// A signal that its task has yet to take. Its parent is that task.
    Signal = 1,
    /// A task that a person has ended with no result.
    Stopped = 2,
    /// An erasure has taken its result.
    Erased = 3,
}

impl Remark {
    pub(super) const ALL: [Self; 3] = [Self::Signal, Self::Stopped, Self::Erased];
}

/// The state of one key. A store keeps it whole, and needs to read only its revision.
#[derive(Clone, PartialEq, Eq)]
pub struct Record {
    pub(crate) revision: Revision,
    pub(crate) state: State,
    /// `None` only for an entry that C# wrote.
    pub(crate) checks: Option<Checks>,
    pub(crate) attempt: u32,
    /// Whether an unknown outcome must not simply run again.
    pub(crate) hold: bool,
    /// Whether an attempt before this one had an unknown outcome.
    pub(crate) follows_unknown: bool,
    /// How long an unfinished record outlives its lease. The lease is the rest of its expiry.
    pub(crate) retention: Duration,
    /// The masked digest of the business key whose record is the authority for this one.
    pub(crate) business_key: Option<Box<Digest>>,
    pub(crate) steps: Vec<Step>,
    pub(crate) marks: Marks,
    /// On a record that holds: how long it is kept once a person has settled it.
    pub(crate) settled_for: Option<Duration>,
    /// Kept until the work has finished.
    pub(crate) origin: Option<Origin>,
    /// Kept only while the work is running or its outcome is unknown.
    pub(crate) note: Option<Note>,
    /// Whether its route asks `recover` about an unknown outcome.
    pub(crate) recovers: bool,
    /// On a task that has not ended.
    pub(crate) task: Option<Box<Assignment>>,
    /// On a task: the record of the work that submitted it, if that may outlast its TTL.
    pub(crate) parent: Option<Hash>,
    /// On a task: the names of the signals that it has taken.
    pub(crate) signals: Vec<String>,
    pub(crate) remark: Option<Remark>,
    /// On a task that has ended: what [`steps_as_shown`](Self::steps_as_shown) gave until then.
    pub(crate) past_steps: Vec<String>,
    /// On a task that has ended: how many of its attempts only paused it.
    pub(crate) past_pauses: u32,
    /// The fields of later releases, by tag.
    pub(crate) later: Vec<(u8, Bytes)>,
    /// The whole of an encrypted record that has not been opened. Only its revision, state, hold
    /// and retention are then known.
    pub(crate) sealed: Option<Box<Bytes>>,
}

impl Record {
    /// A first attempt's record, with nothing optional in it.
    pub(crate) fn new(revision: Revision, checks: Option<Checks>, state: State) -> Self {
        Self {
            revision,
            state,
            checks,
            attempt: 1,
            hold: false,
            follows_unknown: false,
            retention: Duration::ZERO,
            business_key: None,
            steps: Vec::new(),
            marks: Marks::default(),
            settled_for: None,
            origin: None,
            note: None,
            recovers: false,
            task: None,
            parent: None,
            signals: Vec::new(),
            remark: None,
            past_steps: Vec::new(),
            past_pauses: 0,
            later: Vec::new(),
            sealed: None,
        }
    }

    /// A record in another state, with only what holds for as long as this one exists.
    pub(crate) fn successor(&self, revision: Revision, state: State) -> Self {
        Self {
            attempt: self.attempt,
            business_key: self.business_key.clone(),
            marks: self.marks,
            parent: self.parent,
            signals: self.signals.clone(),
            past_pauses: if matches!(state, State::Finished(_)) { self.pauses() } else { 0 },
            later: self.lasting_fields(),
            ..Self::new(revision, self.checks, state)
        }
    }

    /// The fields of later releases that outlive an attempt.
    pub(crate) fn lasting_fields(&self) -> Vec<(u8, Bytes)> {
        self.later.iter().filter(|(tag, _)| *tag < FIRST_OF_ATTEMPT).cloned().collect()
    }

    /// The write that produced this record.
    pub fn revision(&self) -> Revision {
        self.revision
    }

    pub(crate) fn kind(&self) -> Kind {
        match self.state {
            _ if self.checks != Some(NO_REQUEST) => Kind::Work,
            State::Finished(_) => Kind::Own,
            _ => Kind::Probe,
        }
    }

    pub(crate) fn response(&self) -> Option<&Response> {
        match &self.state {
            State::Finished(response) => Some(response),
            _ => None,
        }
    }

    pub(crate) fn is_running(&self) -> bool {
        self.state == State::Running
    }

    /// `None` for a record that is no task, or one that has ended. Only its expiry can tell that a
    /// running one is abandoned.
    pub(crate) fn task_state(&self) -> Option<TaskState> {
        self.task.as_ref()?;
        match self.state {
            State::Finished(_) => None,
            State::Running => Some(TaskState::Running),
            State::Unknown if self.hold => Some(TaskState::Held),
            _ if self.wait().is_some() => Some(TaskState::Waiting),
            _ if self.attempt == 0 => Some(TaskState::Untried),
            State::Released | State::Unknown => Some(TaskState::Retrying),
        }
    }

    /// What it has left its server for, if it is a task that has.
    pub(crate) fn wait(&self) -> Option<&Wait> {
        self.task.as_ref()?.pauses.wait.as_ref()
    }

    /// The number of its latest attempt, without those that a task ended to wait.
    pub(crate) fn counted_attempt(&self) -> u32 {
        counted(self.attempt, self.pauses())
    }

    fn pauses(&self) -> u32 {
        self.task.as_ref().map_or(self.past_pauses, |task| task.pauses.attempts)
    }

    /// Whether it is a task's result that stays until its parent has ended.
    pub(crate) fn is_kept_for_parent(&self) -> bool {
        self.parent.is_some() && self.response().is_some()
    }

    /// Whether this record binds nobody, and only keeps a late claim from landing.
    pub(crate) fn is_vacant(&self) -> bool {
        self.state == State::Released
            && self.steps.is_empty()
            && self.sealed.is_none()
            && self.task.is_none()
    }

    /// Whether encryption has anything to hide in it.
    pub(crate) fn has_secrets(&self) -> bool {
        let has_holder = self.origin.as_ref().is_some_and(|it| it.holder.is_some());
        self.response().is_some()
            || !self.steps.is_empty()
            || has_holder
            || self.task.is_some()
            || self.note.is_some()
    }

    /// The steps that have a result, in order.
    pub(crate) fn finished_steps(&self) -> impl DoubleEndedIterator<Item = &str> {
        self.steps.iter().filter(|step| !step.has_failed()).map(|step| step.name.as_str())
    }

    /// The names of the steps that have a result, for a person.
    pub(crate) fn steps_as_shown(&self) -> Vec<String> {
        if self.response().is_some() {
            self.past_steps.clone()
        } else {
            names_as_shown(&self.steps)
        }
    }

    pub(crate) fn is_erased(&self) -> bool {
        self.remark == Some(Remark::Erased)
            || self.steps.iter().any(|step| step.json == Step::ERASED)
    }

    /// The result of finished work. A task that was stopped has ended with none.
    pub(crate) fn result(&self) -> Option<Result<Bytes, Refusal>> {
        let response = self.response()?;
        Some(match self.remark {
            Some(Remark::Stopped) => Err(Refusal::new(RefusalCode::Stopped)),
            _ => response.body().cloned(),
        })
    }

    /// The steps that failed before the work went on, and so do not run again.
    pub(crate) fn failed_steps(&self) -> impl Iterator<Item = &str> {
        self.steps.iter().filter(|step| step.has_failed()).map(|step| step.name.as_str())
    }

    /// About how many bytes it takes before compression.
    pub(crate) fn size(&self) -> usize {
        let steps = self.steps.iter().map(|step| step.name.len() + step.json.len() + 8);
        let sealed = self.sealed.as_ref().map_or(0, |bytes| bytes.len());
        let input = self.task.as_ref().map_or(0, |task| task.input.len());
        128 + input + self.response().map_or(0, Response::size) + steps.sum::<usize>() + sealed
    }
}

pub(crate) fn names_as_shown(steps: &[Step]) -> Vec<String> {
    let shown = |step: &Step| match &*step.json {
        Step::NO_SIGNAL => format!("{} (did not come)", step.name),
        _ => step.name.clone(),
    };
    steps.iter().filter(|step| !step.has_failed()).map(shown).collect()
}

/// The id of the key that an unfinished record says it belongs to.
pub(crate) fn holders_id(found_as: &RecordId, record: &Record) -> Option<RecordId> {
    let origin = record.origin.as_ref()?;
    let holder = origin.holder.as_ref()?;
    let (caller, key) = (Caller::from_json(holder.caller.clone()), Key::new(&holder.key));
    Some(RecordId::new(found_as.prefix(), origin.operation.clone(), caller.ok()?, key.ok()?))
}

impl fmt::Debug for Record {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let state = match self.state {
            State::Running => "running",
            State::Released => "released",
            State::Unknown => "unknown",
            State::Finished(_) => "finished",
        };
        f.debug_struct("Record")
            .field("revision", &self.revision)
            .field("state", &state)
            .finish_non_exhaustive()
    }
}
