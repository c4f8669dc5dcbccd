//! Releases several keys together, each only if it is still what the list or its export showed.

use std::collections::HashSet;

use actix_web::{HttpResponse, http::StatusCode};
use askama::Template;
use futures::{StreamExt, TryStreamExt, stream};
use idempotent_core::{
    Lookup, Refusal,
    adapter::{Desk, Settlement},
};

use super::{
    failure::{Failure, cause_of},
    form::{Action, Form},
    page::{Query, View, Visit, html},
    row::Row,
    settle::what_changed,
};

const MOST_KEYS: usize = 1000;
const AT_ONCE: usize = 8;

/// One of the chosen keys.
struct Chosen {
    place: Query,
    /// As it is now.
    row: Option<Row>,
    /// Why it is not released.
    problem: Option<String>,
}

#[derive(Template)]
#[template(path = "bulk.html")]
struct Bulk<'a> {
    visit: &'a Visit<'a>,
    back: String,
    chosen: Vec<Chosen>,
    /// `None` once they have been released.
    form: Option<Form>,
}

impl Bulk<'_> {
    fn count(&self) -> usize {
        self.chosen.iter().filter(|it| it.problem.is_none()).count()
    }
}

pub(super) async fn ask_for_lines(
    visit: &Visit<'_>,
    query: &Query,
) -> Result<HttpResponse, Failure> {
    let list = Query { view: View::List, ..query.clone() };
    let form = Some(Form::new(visit, Action::Review, &list).await);
    Ok(html(StatusCode::OK, &Bulk { visit, back: list.link(), chosen: Vec::new(), form }))
}

/// Only a mark at the start of a line counts, since the rest of the line may be a user's text.
fn marks(form: &Form) -> Result<Vec<(String, Lookup)>, Failure> {
    let mut seen = HashSet::new();
    let in_line = |line: &str| {
        let first = line.trim_start_matches(|it: char| !it.is_ascii_alphanumeric());
        let mark =
            first.split(|it: char| !it.is_ascii_hexdigit() && it != '@').next()?.to_lowercase();
        Desk::from_mark(&mark).map(|lookup| (mark, lookup))
    };
    let marks = Vec::from_iter(
        lines(&form.outcome).filter_map(in_line).filter(|it| seen.insert(it.0.clone())),
    );
    let refuse = |title, advice| Err(Failure::new(StatusCode::BAD_REQUEST, title, advice));
    match marks.len() {
        0 => refuse(
            "No key is chosen",
            "Tick some in the list, or paste lines of its export that start with the column \"outcome\".",
        ),
        1..=MOST_KEYS => Ok(marks),
        _ => refuse("Too many keys", "Release at most 1000 at a time."),
    }
}

/// A line break inside quotes ends no line.
fn lines(text: &str) -> impl Iterator<Item = &str> {
    let mut is_quoted = false;
    text.split(move |letter| {
        is_quoted ^= letter == '"';
        letter == '\n' && !is_quoted
    })
}

async fn look_at(
    visit: &Visit<'_>,
    form: &Form,
    (mark, lookup): &(String, Lookup),
) -> Result<Chosen, Refusal> {
    let place = Query {
        name: visit.desk().name_of(lookup)?,
        from: form.place.clone(),
        ..Query::of(View::Record)
    };
    let (row, mut problem) = (Row::at(visit, &place).await?, None);
    if !row.as_ref().is_some_and(|row| row.mark() == *mark && row.can_release()) {
        problem = Some(what_changed(visit, &place, mark).await?);
    }
    Ok(Chosen { place, row, problem })
}

pub(super) async fn review(visit: &Visit<'_>, form: &Form) -> Result<HttpResponse, Failure> {
    let (marks, list) = (marks(form)?, Query::from_link(&form.place));
    let chosen = stream::iter(&marks).map(|mark| look_at(visit, form, mark)).buffered(AT_ONCE);
    let chosen: Vec<_> = chosen.try_collect().await?;
    let ready = marks
        .iter()
        .zip(&chosen)
        .filter(|(_, it)| it.problem.is_none())
        .map(|(it, _)| it.0.as_str());
    let mut form = Form::new(visit, Action::ReleaseAll, &list).await;
    form.outcome = Vec::from_iter(ready).join("\n");
    Ok(html(StatusCode::OK, &Bulk { visit, back: list.link(), chosen, form: Some(form) }))
}

pub(super) async fn release(visit: &Visit<'_>, form: &Form) -> Result<HttpResponse, Failure> {
    let (marks, acting) = (marks(form)?, visit.acting(&form.why));
    let release = async |mark: &(String, Lookup)| {
        let released = async {
            let before = look_at(visit, form, mark).await?;
            Ok(match Desk::of(&acting).settle(&mark.1, Settlement::Release).await? {
                Some(_) => Chosen { problem: None, ..before },
                None => Chosen {
                    problem: Some(what_changed(visit, &before.place, &mark.0).await?),
                    ..before
                },
            })
        };
        released.await.unwrap_or_else(|refusal: Refusal| {
            let place = Query {
                name: visit.desk().name_of(&mark.1).unwrap_or_default(),
                ..Query::of(View::Record)
            };
            let problem = format!(
                "It may or may not be released: reload this page to find out. {}",
                cause_of(&refusal)
            );
            Chosen { place, row: None, problem: Some(problem) }
        })
    };
    let chosen = stream::iter(&marks).map(release).buffered(AT_ONCE).collect().await;
    Ok(html(
        StatusCode::OK,
        &Bulk { visit, back: Query::from_link(&form.place).link(), chosen, form: None },
    ))
}
