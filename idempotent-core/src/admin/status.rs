//! What support staff and reconcilers are told about a key.

use std::{
    fmt,
    time::{Duration, SystemTime},
};

use serde::{Serialize, Serializer};
use serde_json::Value;

use crate::{
    policy::FOR_PARENT,
    record::{BusinessRecord, Remark, Response, Revision, State, Wait, holders_id, results},
    records::lookup::Lookup,
    request::{checks::Checks, source::Secret},
    store::{Owner, RecordId, Stored, index::DueIn},
    tasks::decide::is_failing,
};

/// Where a key stands. It serializes as its name in lower case.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum KeyState {
    /// An attempt holds the lease.
    Running,
    /// A result with a status below 400 is stored.
    Succeeded,
    /// An error is stored, or the last attempt gave up after saving steps.
    Failed,
    /// The last attempt died, panicked or ended in an error that was not stored. A task in this state
    /// is held.
    Unknown,
    /// A task waits for its first attempt, or its next. [`KeyStatus::waiting`] says why.
    Waiting,
    /// A person has ended the task, with no result.
    Stopped,
}

/// What a task waits for, and until when.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Waiting {
    /// What for. It serializes as `for`, with any `name` beside it.
    #[serde(flatten)]
    pub what: WaitsFor,
    /// When it is due, or its signal's limit. It has passed for a task that only lacks a server.
    #[serde(serialize_with = "time")]
    pub until: SystemTime,
}

/// Why a task does not run now.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase", tag = "for", content = "name")]
#[non_exhaustive]
pub enum WaitsFor {
    /// A server that declares it and has room.
    Turn,
    /// Its next try, after a failure or a `retry_after`.
    Retry,
    /// The end of the sleep with this name.
    Sleep(String),
    /// The signal with this name.
    Signal(String),
}

impl Waiting {
    fn of(stored: &Stored, now: SystemTime) -> Self {
        let record = &stored.record;
        let what = match record.wait().cloned() {
            Some(Wait::Sleep(name)) => WaitsFor::Sleep(name),
            Some(Wait::Signal(name)) => WaitsFor::Signal(name),
            None if is_failing(record) => WaitsFor::Retry,
            None => WaitsFor::Turn,
        };
        Self { what, until: shifted(now, stored.due_in()) }
    }
}

fn shifted(now: SystemTime, by: DueIn) -> SystemTime {
    let time = Duration::from_millis(by.unsigned_abs());
    if by < 0 { now.checked_sub(time) } else { now.checked_add(time) }.unwrap_or(now)
}

/// What is known about a key. It holds no response body and no step's result.
///
/// Two are equal whatever their times, which differ a little with each reading.
#[derive(Clone, Debug, Eq, Serialize)]
#[non_exhaustive]
pub struct KeyStatus {
    /// Where it stands.
    pub state: KeyState,
    /// The number of the latest attempt. 0 for a task that has had none.
    pub attempt: u32,
    /// The last step that was saved, until a result is stored.
    pub last_step: Option<String>,
    /// The HTTP status of the stored result.
    pub response_status: Option<u16>,
    /// When the record expires, and its key would run again. It serializes as RFC 3339.
    #[serde(serialize_with = "time")]
    pub expires_at: SystemTime,
    /// What a task that is [`KeyState::Waiting`] waits for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub waiting: Option<Waiting>,
    /// Why an unfinished task's last attempt failed, or why it is held. It is not serialized, since
    /// it may not be for the task's client to see.
    #[serde(skip)]
    pub last_error: Option<String>,
    /// The names of the saved steps, in order. Only a task keeps them once it has ended. They are not
    /// serialized either.
    #[serde(skip)]
    pub steps: Vec<String>,
    /// Whether an erasure has taken its result, or its steps' results.
    #[serde(skip)]
    pub is_erased: bool,
}

impl KeyStatus {
    pub(crate) fn of(stored: &Stored) -> Self {
        let record = &stored.record;
        let state = match &record.state {
            _ if record.remark == Some(Remark::Stopped) => KeyState::Stopped,
            State::Finished(response) if response.status() < 400 => KeyState::Succeeded,
            _ if stored.is_live() => KeyState::Running,
            _ if record.task.is_some() && !stored.is_held() => KeyState::Waiting,
            State::Finished(_) | State::Released => KeyState::Failed,
            _ => KeyState::Unknown,
        };
        let now = SystemTime::now();
        // A child's result goes with its TTL, unless its parent then still needs it.
        let left = match record.is_kept_for_parent() {
            true => stored.expires_in().saturating_sub(FOR_PARENT),
            false => stored.expires_in(),
        };
        Self {
            state,
            attempt: record.counted_attempt(),
            last_step: record.finished_steps().next_back().map(str::to_owned),
            response_status: record
                .response()
                .filter(|_| state != KeyState::Stopped)
                .map(Response::status),
            expires_at: now.checked_add(left).unwrap_or(now),
            waiting: (state == KeyState::Waiting).then(|| Waiting::of(stored, now)),
            last_error: record.task.as_ref().map(|it| it.error.clone()).filter(|it| !it.is_empty()),
            steps: record.steps_as_shown(),
            is_erased: record.is_erased(),
        }
    }
}

impl PartialEq for KeyStatus {
    fn eq(&self, other: &Self) -> bool {
        let waits_for = |it: &Self| it.waiting.as_ref().map(|waiting| waiting.what.clone());
        (waits_for(self), &self.last_error) == (waits_for(other), &other.last_error)
            && (self.state, self.attempt, &self.last_step, self.response_status)
                == (other.state, other.attempt, &other.last_step, other.response_status)
    }
}

fn time<S: Serializer>(time: &SystemTime, serializer: S) -> Result<S::Ok, S::Error> {
    let time = jiff::Timestamp::try_from(*time).map_err(serde::ser::Error::custom)?;
    serializer.collect_str(&format_args!("{time:.3}"))
}

fn optional_time<S: Serializer>(at: &Option<SystemTime>, serializer: S) -> Result<S::Ok, S::Error> {
    match at {
        Some(at) => time(at, serializer),
        None => serializer.serialize_none(),
    }
}

/// Work that is running or whose outcome is unknown, or a task that waits.
///
/// The caller, the key and derived keys are known for a task, and where the route or job holds or
/// recovers. A record that an older release wrote also lacks its operation and its start.
#[derive(Clone, Serialize)]
pub struct Unfinished {
    name: String,
    operation: Option<String>,
    caller: Option<Value>,
    key: Option<String>,
    state: KeyState,
    held: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    overdue: bool,
    attempt: u32,
    last_step: Option<String>,
    #[serde(serialize_with = "optional_time")]
    started_at: Option<SystemTime>,
    #[serde(serialize_with = "time")]
    expires_at: SystemTime,
    #[serde(skip_serializing_if = "Option::is_none")]
    last_error: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none", serialize_with = "optional_time")]
    next_try_at: Option<SystemTime>,
    #[serde(skip_serializing_if = "Option::is_none")]
    waits_for: Option<WaitsFor>,
    #[serde(skip_serializing_if = "Option::is_none")]
    note: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none", serialize_with = "optional_time")]
    last_attempt_at: Option<SystemTime>,
    #[serde(skip)]
    recovers: bool,
    #[serde(skip)]
    is_task: bool,
    #[serde(skip)]
    due_in: DueIn,
    #[serde(skip)]
    pub(crate) id: RecordId,
    #[serde(skip)]
    steps: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    failed_steps: Vec<String>,
    #[serde(skip)]
    pub(crate) revision: Revision,
    #[serde(skip)]
    /// What derived keys rest on.
    authority: Option<(Secret, Checks)>,
}

impl Unfinished {
    /// `None` if the record is finished or released.
    pub(crate) fn of(id: &RecordId, stored: &Stored) -> Option<Self> {
        let (record, status) = (&stored.record, KeyStatus::of(stored));
        let origin = record.origin.as_ref();
        let holder = origin.and_then(|origin| origin.holder.as_deref());
        let authority = match origin.and_then(|origin| origin.business.as_deref()) {
            Some(BusinessRecord::Known(secret)) => Some(*secret),
            Some(BusinessRecord::Named(_)) => None,
            None => holders_id(id, record).and_then(|key| Some(key.source()?.secret)),
        };
        (!matches!(status.state, KeyState::Succeeded | KeyState::Failed | KeyState::Stopped)).then(
            || Self {
                name: id.name(),
                operation: origin.map(|origin| origin.operation.to_string()),
                caller: holder.and_then(|holder| results::read(holder.caller.as_bytes()).ok()),
                key: holder.map(|holder| holder.key.clone()),
                state: status.state,
                held: stored.is_held(),
                overdue: stored.owner == Owner::Overdue,
                attempt: status.attempt,
                last_step: status.last_step,
                started_at: origin.and_then(|origin| origin.started_at()),
                expires_at: status.expires_at,
                last_error: status.last_error,
                next_try_at: status.waiting.as_ref().map(|waiting| waiting.until),
                waits_for: status.waiting.map(|waiting| waiting.what),
                note: record.note.as_ref().and_then(|note| results::read(note.0.as_bytes()).ok()),
                // Its expiry tells, since such a record is written with only its retention left.
                last_attempt_at: (status.state == KeyState::Unknown)
                    .then(|| shifted(SystemTime::now(), stored.due_in().min(0))),
                recovers: record.recovers,
                is_task: record.task.is_some(),
                due_in: stored.due_in(),
                id: id.clone(),
                steps: status.steps,
                failed_steps: record.failed_steps().map(str::to_owned).collect(),
                revision: stored.shown_revision(),
                authority: authority.zip(holder.map(|holder| holder.checks)),
            },
        )
    }

    /// For a task of a kind that no server takes.
    pub(crate) fn stranded_if_due_before(self, limit: DueIn) -> Option<Self> {
        let last_error = Some("no server takes tasks of this name".to_owned());
        match self.held {
            true => Some(self),
            false => (self.due_in < limit).then_some(Self { held: true, last_error, ..self }),
        }
    }

    /// The record's name, for [`Lookup::record`].
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The operation, such as `POST /api/payments`.
    pub fn operation(&self) -> Option<&str> {
        self.operation.as_deref()
    }

    /// The caller, as the route gave it. `None` also where none is declared.
    pub fn caller(&self) -> Option<&Value> {
        self.caller.as_ref()
    }

    /// The key, with a GUID in lower case and hyphenated.
    pub fn key(&self) -> Option<&str> {
        self.key.as_deref()
    }

    /// [`KeyState::Running`], [`KeyState::Unknown`] or [`KeyState::Waiting`].
    pub fn state(&self) -> KeyState {
        self.state
    }

    /// Whether it needs a person: its outcome is unknown and a retry will not simply run it again,
    /// it is a task that has run out of attempts, or it is overdue. In `held()`, also a task that no server takes.
    pub fn is_held(&self) -> bool {
        self.held
    }

    /// Whether it is running, and has saved no step for its `overdue_after`. Settling it cancels it.
    pub fn is_overdue(&self) -> bool {
        self.overdue
    }

    /// What the work gave as its `note`.
    pub fn note(&self) -> Option<&Value> {
        self.note.as_ref()
    }

    /// Whether a retry asks the route's `recover` function. False for a record of an older release.
    pub fn recovers(&self) -> bool {
        self.recovers
    }

    /// Whether it is a task.
    pub fn is_task(&self) -> bool {
        self.is_task
    }

    /// Why a task's last attempt failed, or why it is held.
    pub fn last_error(&self) -> Option<&str> {
        self.last_error.as_deref()
    }

    /// From when a task that waits may be tried.
    pub fn next_try_at(&self) -> Option<SystemTime> {
        self.next_try_at
    }

    /// What a task that waits is waiting for.
    pub fn waits_for(&self) -> Option<&WaitsFor> {
        self.waits_for.as_ref()
    }

    /// The number of the latest attempt.
    pub fn attempt(&self) -> u32 {
        self.attempt
    }

    /// The last step that was saved.
    pub fn last_step(&self) -> Option<&str> {
        self.last_step.as_deref()
    }

    /// The names of the saved steps, in order.
    pub fn steps(&self) -> &[String] {
        &self.steps
    }

    /// The names of the steps that failed before the work went on to others. They do not run again,
    /// unless it is released with them.
    pub fn failed_steps(&self) -> &[String] {
        &self.failed_steps
    }

    /// When the first attempt that is still in doubt began, or the task was submitted, by that
    /// server's clock.
    pub fn started_at(&self) -> Option<SystemTime> {
        self.started_at
    }

    /// For an unknown outcome: the latest time at which its last attempt can have been at work. A call
    /// that it made may have reached its provider after that.
    pub fn last_attempt_at(&self) -> Option<SystemTime> {
        self.last_attempt_at
    }

    /// When the record expires, and its key would run again.
    pub fn expires_at(&self) -> SystemTime {
        self.expires_at
    }

    /// What the attempt's `derived_key` gave for `label`: the reference to ask a provider about.
    pub fn derived_key(&self, label: &str) -> Option<String> {
        self.authority.as_ref().map(|(secret, checks)| secret.derive(label, checks).to_string())
    }

    /// A lookup with which `resolve` and `release` act only on the unknown outcome that was
    /// listed. If the key has moved on since, they change nothing.
    pub fn lookup(&self) -> Lookup {
        let mut lookup = Lookup::record(&self.name);
        lookup.listed = Some(self.revision);
        lookup
    }
}

impl fmt::Debug for Unfinished {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut shown = f.debug_struct("Unfinished");
        shown.field("name", &self.name).field("operation", &self.operation);
        shown.field("state", &self.state).finish_non_exhaustive()
    }
}
