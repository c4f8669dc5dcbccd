//! What all pages share: who is visiting, the page's address, and how times are shown.

use std::time::SystemTime;

use actix_web::{
    HttpRequest, HttpResponse,
    http::{StatusCode, header},
};
use askama::Template;
use idempotent_core::{
    Engine, Lookup, Refusal,
    adapter::{Desk, Directory},
};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Dashboard;

pub(super) struct Visit<'a> {
    pub dashboard: &'a Dashboard,
    pub request: &'a HttpRequest,
    /// `None` for a stranger, who gets only a refusal.
    pub staff: Option<&'a str>,
}

impl Visit<'_> {
    pub fn engine(&self) -> &Engine {
        &self.dashboard.idempotency.settings.engine
    }

    pub fn desk(&self) -> Desk<'_> {
        Desk::of(self.engine())
    }

    /// An engine whose actions the history puts down to this person.
    pub fn acting(&self, why: &str) -> Engine {
        self.engine().acting_as(self.staff.unwrap_or_default(), why)
    }

    pub async fn directory(&self) -> Result<Directory, Refusal> {
        self.desk().directory(&self.dashboard.idempotency.settings.operations.all()).await
    }

    /// For a form. A store that is full may have no directory, and its pages are needed all the same.
    pub async fn token(&self) -> String {
        let token = |it: Directory| it.token_for(self.staff.unwrap_or_default()).to_string();
        self.directory().await.map(token).unwrap_or_default()
    }

    /// The labels that the service has declared for an operation, and the one that was typed.
    pub fn labels<'a>(&'a self, operation: &str, typed: &'a str) -> Vec<&'a str> {
        let declared = self.dashboard.references.iter().filter(|it| it.0 == operation);
        let mut labels = Vec::from_iter(declared.map(|(_, label)| label.as_str()));
        labels.extend(Some(typed.trim()).filter(|it| !it.is_empty() && !labels.contains(it)));
        labels
    }

    pub fn now(&self) -> Time {
        SystemTime::now().into()
    }
}

#[derive(Clone, Copy, Default, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum View {
    #[default]
    List,
    Next,
    Export,
    Paste,
    PasteResults,
    /// The review of a release or a resolve of several keys, and then what came of it.
    Bulk,
    Tasks,
    History,
    HistoryExport,
    Search,
    Record,
    Resolve,
    Release,
    Stop,
    Erase,
}

/// A page's address. An empty text is the same as none.
#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default)]
pub(super) struct Query {
    pub view: View,
    pub name: String,
    pub operation: String,
    pub key: String,
    /// As it was typed. For a record it is JSON.
    pub caller: String,
    pub label: String,
    pub running: bool,
    /// Whether the list has all its keys on one page, and ticked.
    pub ticked: bool,
    /// The state of the tasks, or the kind of the events, that a list is to have.
    pub only: String,
    /// A text that the history's events are to have.
    pub text: String,
    pub page: Option<usize>,
    /// The mark of the outcome that the page before showed.
    pub outcome: String,
    /// The list that led here.
    pub from: String,
    /// A place in a list.
    pub after: String,
    /// The key under which the store has the action that led here.
    pub done: String,
}

impl Query {
    pub fn of(view: View) -> Self {
        Self { view, ..Self::default() }
    }

    pub fn of_record(name: &str) -> Self {
        Self { name: name.to_owned(), ..Self::of(View::Record) }
    }

    /// An address that makes no sense is the list's.
    pub fn from_link(link: &str) -> Self {
        serde_urlencoded::from_str(link.trim_start_matches('?')).unwrap_or_default()
    }

    pub fn link(&self) -> String {
        let all = serde_urlencoded::to_string(self).unwrap_or_default();
        let is_set =
            |pair: &&str| !pair.ends_with('=') && !["running=false", "ticked=false"].contains(pair);
        format!("?{}", Vec::from_iter(all.split('&').filter(is_set)).join("&"))
    }

    pub fn link_to(&self, view: View) -> String {
        Self { view, done: String::new(), outcome: String::new(), ..self.clone() }.link()
    }

    /// The list that led here, with its filter and its page.
    pub fn back(&self) -> String {
        Self::from_link(&self.from).link()
    }

    pub fn redirect(&self) -> HttpResponse {
        HttpResponse::SeeOther().insert_header((header::LOCATION, self.link())).finish()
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

#[derive(Clone)]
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
