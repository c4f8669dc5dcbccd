//! Who did what.

use std::future::ready;

use actix_web::{HttpResponse, http::StatusCode};
use askama::Template;
use futures::{Stream, StreamExt, TryStreamExt};
use idempotent_core::{Event, EventKind, Refusal};

use super::{
    failure::Failure,
    page::{Query, Time, View, Visit, html},
    sheet,
};

const LINES_A_PAGE: usize = 50;

const KINDS: [EventKind; 6] = {
    use EventKind::*;
    [Resolve, Release, Stop, Retry, Forget, Erase]
};

fn word(kind: EventKind) -> &'static str {
    match kind {
        EventKind::Resolve => "Resolved",
        EventKind::Release => "Released",
        EventKind::Stop => "Stopped",
        EventKind::Retry => "Retried",
        EventKind::Erase => "Erased",
        _ => "Forgotten",
    }
}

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
    pub fn what(&self) -> String {
        match (self.event.kind, self.event.is_confirmed) {
            (kind, true) => word(kind).to_owned(),
            (EventKind::Erase, false) => "Erased in part".to_owned(),
            (kind, false) => format!("Perhaps {}", word(kind).to_lowercase()),
        }
    }

    pub fn who(&self) -> &str {
        if self.event.who.is_empty() { "the service's code" } else { &self.event.who }
    }

    /// What was acted on, but for a record's name.
    pub fn of(&self) -> String {
        let Event { erased, operation, record, is_confirmed, .. } = &self.event;
        let operation = operation.as_deref().unwrap_or_default();
        match erased {
            Some((whose, 0)) if !is_confirmed => format!("An unknown number of records of {whose}"),
            Some((whose, count)) => {
                let (bound, plural) = (
                    if *is_confirmed { "" } else { "At least " },
                    if *count == 1 { "" } else { "s" },
                );
                format!("{bound}{count} record{plural} of {whose}")
            }
            None if record.is_none() => format!("All failing tasks {operation}"),
            None => operation.to_owned(),
        }
    }

    pub fn sentence(&self) -> String {
        format!("{} by {}, {}.", self.what(), self.who(), self.at.relative)
    }

    fn cells(&self) -> Vec<String> {
        let (record, why) = (self.event.record.clone().unwrap_or_default(), self.event.why.clone());
        vec![self.at.exact.clone(), self.what(), self.who().to_owned(), self.of(), record, why]
    }
}

#[derive(Template)]
#[template(path = "history.html")]
struct History<'a> {
    visit: &'a Visit<'a>,
    query: &'a Query,
    history: Vec<Line>,
    older: Option<String>,
}

/// The lines that an address asks for, from its place on.
fn lines<'a>(
    visit: &'a Visit<'_>,
    query: &'a Query,
) -> impl Stream<Item = Result<Line, Refusal>> + 'a {
    let text = query.text.trim().to_lowercase();
    let is_asked = move |line: &Line| {
        (query.only.is_empty() || query.only.eq_ignore_ascii_case(word(line.event.kind)))
            && line.cells().iter().any(|cell| cell.to_lowercase().contains(&text))
    };
    let all = visit.desk().history(query.after.parse().ok()).map_ok(Line::from);
    all.try_filter(move |line| ready(is_asked(line)))
}

pub(super) async fn show(visit: &Visit<'_>, query: &Query) -> Result<HttpResponse, Failure> {
    let mut history: Vec<_> = lines(visit, query).take(LINES_A_PAGE + 1).try_collect().await?;
    let next = history.get(LINES_A_PAGE).map(|line| line.event.at);
    let next = next.and_then(|at| at.duration_since(std::time::UNIX_EPOCH).ok());
    let older = next.map(|at| Query { after: at.as_micros().to_string(), ..query.clone() }.link());
    history.truncate(LINES_A_PAGE);
    Ok(html(StatusCode::OK, &History { visit, query, history, older }))
}

pub(super) async fn download(visit: &Visit<'_>, query: &Query) -> Result<HttpResponse, Failure> {
    let all_pages = Query { after: String::new(), ..query.clone() };
    let all: Vec<_> = lines(visit, &all_pages).map_ok(|line| line.cells()).try_collect().await?;
    let head = ["when", "what", "who", "of", "record", "why"].map(String::from).into();
    Ok(sheet::download("history.csv", [head].into_iter().chain(all)))
}
