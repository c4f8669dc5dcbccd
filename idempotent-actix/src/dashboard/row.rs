//! A record, as a line of a table or the top of its page.

use std::time::UNIX_EPOCH;

use idempotent_core::{KeyState, KeyStatus, Refusal, Unfinished, adapter::Desk};
use serde_json::Value;

use super::page::{Query, Time, View, Visit};

pub(super) struct Row {
    pub place: Query,
    pub name: String,
    pub operation: String,
    pub key: String,
    pub caller: String,
    pub note: String,
    pub state: &'static str,
    pub attempt: u32,
    pub steps: Vec<String>,
    pub last_error: String,
    pub response_status: Option<u16>,
    pub started: Option<Time>,
    pub next_try: Option<Time>,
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
            state: match (entry.is_held(), entry.is_task(), entry.state()) {
                (true, _, KeyState::Running) => "Overdue",
                (true, true, KeyState::Waiting) => "Stranded",
                (true, true, _) => "Parked",
                (true, false, _) => "Held",
                (false, _, state) => word(state),
            },
            attempt: entry.attempt(),
            steps: entry.steps().into(),
            last_error: entry.last_error().unwrap_or_default().into(),
            response_status: None,
            started: entry.started_at().map(Time::from),
            next_try: entry.next_try_at().map(Time::from),
            expires: entry.expires_at().into(),
            entry: Some(entry),
        }
    }

    /// The record at a page's address, with whatever the address itself knows about it.
    pub async fn at(visit: &Visit<'_>, place: &Query) -> Result<Option<Self>, Refusal> {
        let (lookup, engine) = (place.lookup(), visit.engine());
        let Some(status) = engine.status(&lookup).await? else { return Ok(None) };
        let mut row = match engine.find_unfinished(&lookup).await? {
            Some(entry) => Self::of(entry, place),
            None => Self::of_status(visit.desk().name_of(&lookup)?, status),
        };
        if !place.key.is_empty() {
            (row.operation, row.key, row.caller) =
                (place.operation.clone(), place.key.clone(), place.caller.clone());
        }
        Ok(Some(Self { place: place.clone(), ..row }))
    }

    fn of_status(name: String, status: KeyStatus) -> Self {
        let (place, operation, key, caller, note, last_error, started, next_try, entry) =
            Default::default();
        let state =
            if status.response_status == Some(202) { "Accepted" } else { word(status.state) };
        let (expires, steps) = (status.expires_at.into(), Vec::from_iter(status.last_step));
        let KeyStatus { attempt, response_status, .. } = status;
        Self {
            place,
            name,
            operation,
            key,
            caller,
            note,
            state,
            attempt,
            steps,
            last_error,
            response_status,
            started,
            next_try,
            expires,
            entry,
        }
    }

    pub fn link(&self) -> String {
        self.place.link_to(View::Record)
    }

    /// An action on this applies only to the outcome that is shown.
    pub fn mark(&self) -> String {
        self.entry.as_ref().map(Desk::mark).unwrap_or_default()
    }

    pub fn is_task(&self) -> bool {
        self.entry.as_ref().is_some_and(Unfinished::is_task)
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

fn word(state: KeyState) -> &'static str {
    match state {
        KeyState::Running => "Running",
        KeyState::Waiting => "Waiting",
        KeyState::Succeeded => "Succeeded",
        KeyState::Failed => "Failed",
        _ => "Unknown",
    }
}
