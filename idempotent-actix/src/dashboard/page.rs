//! What all pages share: their query, their rows, and how they fail.

use std::{error::Error, time::SystemTime};

use actix_web::{HttpRequest, HttpResponse, ResponseError, http::StatusCode};
use askama::Template;
use idempotent_core::{KeyState, KeyStatus, Lookup, RefusalCode, Unfinished};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{http::refusal::Refusal, idempotency::Idempotency};

pub(super) struct Visit<'a> {
    pub idempotency: &'a Idempotency,
    pub request: &'a HttpRequest,
    pub staff: &'a str,
}

#[derive(Clone, Copy, Default, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum View {
    #[default]
    List,
    Search,
    Record,
    Resolve,
    Release,
    Erase,
}

/// A page's address. An empty text is the same as none.
#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default)]
pub(super) struct Query {
    pub view: View,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub name: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub operation: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub key: String,
    /// As it was typed in a search. Elsewhere it is JSON.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub caller: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub label: String,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub running: bool,
    pub page: Option<usize>,
    /// The action that led here.
    pub done: Option<View>,
    pub erased: Option<u64>,
}

impl Query {
    pub fn link(&self) -> String {
        format!("?{}", serde_urlencoded::to_string(self).unwrap_or_default())
    }

    pub fn link_to(&self, view: View) -> String {
        Self { view, done: None, ..self.clone() }.link()
    }

    /// The record that it names, by its key if it has that.
    pub fn lookup(&self) -> Lookup {
        if self.key.is_empty() {
            return Lookup::record(&self.name);
        }
        let lookup = Lookup::new(&self.operation, &self.key);
        serde_json::from_str::<Value>(&self.caller).into_iter().fold(lookup, Lookup::caller)
    }
}

/// A record, as a line of a table or the top of its page.
pub(super) struct Row {
    pub link: String,
    pub name: String,
    pub operation: String,
    pub key: String,
    pub caller: String,
    pub state: &'static str,
    pub attempt: u32,
    pub last_step: String,
    pub started: Option<Time>,
    pub expires: Time,
}

impl Row {
    pub fn of_unfinished(entry: &Unfinished) -> Self {
        let link = Query { view: View::Record, name: entry.name().into(), ..Query::default() };
        Self {
            link: link.link(),
            name: link.name,
            operation: entry.operation().unwrap_or_default().into(),
            key: entry.key().unwrap_or_default().into(),
            caller: entry.caller().map(Value::to_string).unwrap_or_default(),
            state: if entry.is_held() { "Held" } else { word(entry.state()) },
            attempt: entry.attempt(),
            last_step: entry.last_step().unwrap_or_default().into(),
            started: entry.started_at().map(Time::from),
            expires: entry.expires_at().into(),
        }
    }

    pub fn of_status(place: &Query, status: &KeyStatus) -> Self {
        Self {
            link: place.link_to(View::Record),
            name: place.name.clone(),
            operation: place.operation.clone(),
            key: place.key.clone(),
            caller: place.caller.clone(),
            state: word(status.state),
            attempt: status.attempt,
            last_step: status.last_step.clone().unwrap_or_default(),
            started: None,
            expires: status.expires_at.into(),
        }
    }
}

fn word(state: KeyState) -> &'static str {
    match state {
        KeyState::Running => "Running",
        KeyState::Succeeded => "Succeeded",
        KeyState::Failed => "Failed",
        _ => "Unknown",
    }
}

pub(super) struct Time {
    pub exact: String,
    /// Such as `5 min ago`.
    pub relative: String,
}

impl From<SystemTime> for Time {
    fn from(time: SystemTime) -> Self {
        let past = time.elapsed();
        let span =
            match past.as_ref().map_or_else(|future| future.duration(), |past| *past).as_secs() {
                seconds @ ..90 => format!("{seconds} s"),
                seconds @ ..5400 => format!("{} min", (seconds + 30) / 60),
                seconds @ ..172_800 => format!("{} h", (seconds + 1800) / 3600),
                seconds @ ..63_072_000 => format!("{} days", seconds / 86_400),
                seconds => format!("{} years", (seconds + 15_768_000) / 31_536_000),
            };
        let exact = jiff::Timestamp::try_from(time).map(|it| it.strftime("%F %T UTC").to_string());
        let relative = if past.is_ok() { format!("{span} ago") } else { format!("in {span}") };
        Self { exact: exact.unwrap_or_default(), relative }
    }
}

pub(super) fn html(status: StatusCode, page: &impl Template) -> HttpResponse {
    match page.render() {
        Ok(html) => HttpResponse::build(status).content_type("text/html; charset=utf-8").body(html),
        Err(_) => HttpResponse::InternalServerError().finish(),
    }
}

/// Why a page cannot be shown, or an action was not taken.
pub(super) struct Failure {
    status: StatusCode,
    title: &'static str,
    advice: String,
    /// The page that shows how things stand.
    pub next: Option<String>,
}

#[derive(Template)]
#[template(path = "failure.html")]
struct FailurePage<'a> {
    staff: &'a str,
    failure: &'a Failure,
}

impl Failure {
    pub fn new(status: StatusCode, title: &'static str, advice: impl Into<String>) -> Self {
        Self { status, title, advice: advice.into(), next: None }
    }

    pub fn page(&self, visit: &Visit<'_>) -> HttpResponse {
        html(self.status, &FailurePage { staff: visit.staff, failure: self })
    }
}

/// Staff are told the cause, which a client is not.
impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        let cause = refusal.source().map_or(refusal.detail().into(), ToString::to_string);
        let (title, advice) = match refusal.code() {
            RefusalCode::StoreUnavailable => (
                "The store is not answering",
                format!("Nothing can be shown or confirmed until it is back. The cause: {cause}."),
            ),
            RefusalCode::RecordUnreadable => {
                ("This record cannot be read", format!("The cause: {cause}."))
            }
            RefusalCode::NotConfigured => {
                ("This cannot be done here", format!("The cause: {cause}."))
            }
            _ => ("That did not work", cause),
        };
        Self::new(refusal.status_code(), title, advice)
    }
}
