//! Who did what.

use actix_web::{HttpResponse, http::StatusCode};
use askama::Template;
use futures::{StreamExt, TryStreamExt};
use idempotent_core::{Event, EventKind};

use super::{
    failure::Failure,
    page::{Query, Time, View, Visit, html},
};

const LINES_A_PAGE: usize = 50;

pub(super) struct Line {
    pub event: Event,
    pub at: Time,
}

impl From<Event> for Line {
    fn from(event: Event) -> Self {
        Self { at: event.at.into(), event }
    }
}

impl Line {
    pub fn what(&self) -> &'static str {
        match (self.event.kind, self.event.is_confirmed) {
            (EventKind::Resolve, true) => "Resolved",
            (EventKind::Resolve, false) => "Perhaps resolved",
            (EventKind::Release, true) => "Released",
            (EventKind::Release, false) => "Perhaps released",
            (EventKind::Erase, true) => "Erased",
            (EventKind::Erase, false) => "Erased in part",
            (_, true) => "Forgotten",
            (_, false) => "Perhaps forgotten",
        }
    }

    pub fn who(&self) -> &str {
        if self.event.who.is_empty() { "the service's code" } else { &self.event.who }
    }

    pub fn sentence(&self) -> String {
        format!("{} by {}, {}.", self.what(), self.who(), self.at.relative)
    }

    pub fn link(&self) -> String {
        Query { name: self.event.record.clone().unwrap_or_default(), ..Query::of(View::Record) }
            .link()
    }
}

#[derive(Template)]
#[template(path = "history.html")]
struct History<'a> {
    visit: &'a Visit<'a>,
    history: Vec<Line>,
    older: Option<String>,
}

pub(super) async fn show(visit: &Visit<'_>, query: &Query) -> Result<HttpResponse, Failure> {
    let events = visit.desk().history(query.after.parse().ok()).take(LINES_A_PAGE + 1);
    let mut events: Vec<_> = events.try_collect().await?;
    let next =
        events.get(LINES_A_PAGE).and_then(|it| it.at.duration_since(std::time::UNIX_EPOCH).ok());
    let older = next.map(|at| Query { after: at.as_micros().to_string(), ..query.clone() }.link());
    events.truncate(LINES_A_PAGE);
    Ok(html(
        StatusCode::OK,
        &History { visit, history: events.into_iter().map(Line::from).collect(), older },
    ))
}
