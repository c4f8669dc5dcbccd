//! A record, as a line of a table or the top of its page.

use std::{
    fmt,
    time::{Duration, UNIX_EPOCH},
};

use idempotent_core::{KeyState, KeyStatus, Refusal, Unfinished, WaitsFor, adapter::Desk};
use serde_json::Value;

use super::page::{Query, Time, View, Visit};

/// Until then, a call of the last attempt may not yet show at its provider.
const YOUNG_FOR: Duration = Duration::from_mins(15);

/// Where a record stands, in the word that a page shows. Those that need a person come first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum State {
    Held,
    Overdue,
    Stranded,
    Retrying,
    Running,
    /// A task that only lacks a server.
    Waiting,
    /// A task in a sleep, or a wait for a signal.
    Sleeping,
    Unknown,
    /// It answered 202.
    Accepted,
    Succeeded,
    Failed,
    Stopped,
}

impl State {
    pub fn of(entry: &Unfinished) -> Self {
        match (entry.is_held(), entry.state(), entry.waits_for()) {
            (true, KeyState::Running, _) => Self::Overdue,
            (true, KeyState::Waiting, _) => Self::Stranded,
            (true, ..) => Self::Held,
            (_, _, Some(WaitsFor::Retry)) => Self::Retrying,
            (_, _, Some(WaitsFor::Sleep(_) | WaitsFor::Signal(_))) => Self::Sleeping,
            (_, state, _) => state.into(),
        }
    }

    /// As a class, a cell and an address have it.
    pub fn name(self) -> String {
        self.to_string().to_lowercase()
    }
}

impl From<KeyState> for State {
    fn from(state: KeyState) -> Self {
        match state {
            KeyState::Running => Self::Running,
            KeyState::Waiting => Self::Waiting,
            KeyState::Succeeded => Self::Succeeded,
            KeyState::Failed => Self::Failed,
            KeyState::Stopped => Self::Stopped,
            _ => Self::Unknown,
        }
    }
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

pub(super) struct Row {
    pub place: Query,
    pub name: String,
    pub operation: String,
    pub key: String,
    pub caller: String,
    pub note: String,
    pub state: State,
    pub attempt: u32,
    pub steps: Vec<String>,
    pub response_status: Option<u16>,
    pub is_erased: bool,
    pub expires: Time,
    /// `None` once it has ended, or was released.
    pub entry: Option<Unfinished>,
}

/// Where an entry stands in the list. These sort as text, the oldest first.
pub(super) fn position_of(entry: &Unfinished) -> String {
    let started = entry.started_at().and_then(|at| at.duration_since(UNIX_EPOCH).ok());
    format!("{:015}-{}", started.unwrap_or_default().as_millis(), entry.name())
}

/// A text without its quotes, and anything else as JSON.
pub(super) fn shown(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

/// What a sleeping task waits for. Empty for any other.
pub(super) fn wait_of(entry: &Unfinished) -> String {
    match entry.waits_for() {
        Some(WaitsFor::Sleep(name)) => format!("the end of {name}"),
        Some(WaitsFor::Signal(name)) => format!("the signal {name}"),
        _ => String::new(),
    }
}

impl Row {
    /// `list` is the page that it is on.
    pub fn of(entry: Unfinished, list: &Query) -> Self {
        let place = Query {
            name: entry.name().into(),
            label: list.label.clone(),
            from: list.link(),
            after: position_of(&entry),
            ..Query::of(View::Record)
        };
        Self {
            name: place.name.clone(),
            place,
            operation: entry.operation().unwrap_or_default().into(),
            key: entry.key().unwrap_or_default().into(),
            caller: entry.caller().map(Value::to_string).unwrap_or_default(),
            note: entry.note().map(shown).unwrap_or_default(),
            state: State::of(&entry),
            attempt: entry.attempt(),
            steps: entry.steps().into(),
            response_status: None,
            is_erased: false,
            expires: entry.expires_at().into(),
            entry: Some(entry),
        }
    }

    /// The record at a page's address, with whatever the address itself knows about it.
    pub async fn at(visit: &Visit<'_>, place: &Query) -> Result<Option<Self>, Refusal> {
        let (lookup, engine) = (place.lookup(), visit.engine());
        let Some(status) = engine.status(&lookup).await? else { return Ok(None) };
        let is_erased = status.is_erased;
        let mut row = match engine.find_unfinished(&lookup).await? {
            Some(entry) => Self::of(entry, place),
            None => Self::of_status(visit.desk().name_of(&lookup)?, status),
        };
        if !place.key.is_empty() {
            (row.operation, row.key, row.caller) =
                (place.operation.clone(), place.key.clone(), place.caller.clone());
        }
        Ok(Some(Self { place: place.clone(), is_erased, ..row }))
    }

    /// The records with these names that exist. `from` is the page that they are on.
    pub async fn each(
        visit: &Visit<'_>,
        names: &[String],
        from: &Query,
    ) -> Result<Vec<Self>, Refusal> {
        let mut rows = Vec::new();
        for name in names {
            rows.extend(
                Self::at(visit, &Query { from: from.link(), ..Query::of_record(name) }).await?,
            );
        }
        Ok(rows)
    }

    fn of_status(name: String, status: KeyStatus) -> Self {
        let KeyStatus { attempt, response_status, steps, is_erased, .. } = status;
        Self {
            place: Query::default(),
            name,
            operation: String::new(),
            key: String::new(),
            caller: String::new(),
            note: String::new(),
            state: if response_status == Some(202) { State::Accepted } else { status.state.into() },
            attempt,
            steps,
            response_status,
            is_erased,
            expires: status.expires_at.into(),
            entry: None,
        }
    }

    pub fn link(&self) -> String {
        self.place.link_to(View::Record)
    }

    /// Its key, or else its record's name.
    pub fn title(&self) -> &str {
        if self.key.is_empty() { &self.name } else { &self.key }
    }

    /// An action on this applies only to the outcome that is shown.
    pub fn mark(&self) -> String {
        self.entry.as_ref().map(Desk::mark).unwrap_or_default()
    }

    pub fn started(&self) -> Option<Time> {
        self.entry.as_ref()?.started_at().map(Time::from)
    }

    pub fn last_attempt(&self) -> Option<Time> {
        self.entry.as_ref()?.last_attempt_at().map(Time::from)
    }

    /// Whether its last attempt is so recent that a provider's "not found" proves nothing.
    pub fn is_young(&self) -> bool {
        let at = self.entry.as_ref().and_then(Unfinished::last_attempt_at);
        self.state == State::Overdue
            || at.is_some_and(|at| at.elapsed().unwrap_or_default() < YOUNG_FOR)
    }

    pub fn next_try(&self) -> Option<Time> {
        self.entry.as_ref()?.next_try_at().map(Time::from)
    }

    pub fn wait(&self) -> String {
        self.entry.as_ref().map(wait_of).unwrap_or_default()
    }

    pub fn last_error(&self) -> &str {
        self.entry.as_ref().and_then(Unfinished::last_error).unwrap_or_default()
    }

    pub fn is_task(&self) -> bool {
        let has_past_steps = self.response_status.is_some() && !self.steps.is_empty();
        has_past_steps
            || self.state == State::Stopped
            || self.entry.as_ref().is_some_and(Unfinished::is_task)
    }

    pub fn recovers(&self) -> bool {
        self.entry.as_ref().is_some_and(Unfinished::recovers)
    }

    pub fn can_resolve(&self) -> bool {
        self.entry.as_ref().is_some_and(|it| it.state() != KeyState::Running || it.is_overdue())
    }

    pub fn can_release(&self) -> bool {
        self.entry.as_ref().is_some_and(|it| it.state() == KeyState::Unknown || it.is_overdue())
    }

    pub fn failed_steps(&self) -> &[String] {
        self.entry.as_ref().map_or(&[], Unfinished::failed_steps)
    }
}
