//! Releases or resolves several keys together, each only if it is still what the list or its export showed.

use std::{collections::HashMap, convert::Infallible};

use actix_web::{HttpResponse, http::StatusCode};
use askama::Template;
use futures::{StreamExt, TryStreamExt, stream};
use idempotent_core::{
    Lookup, Outcome, Refusal, RefusalCode,
    adapter::{Desk, Settlement},
};
use serde::{Deserialize, Serialize};

use super::{
    failure::{Failure, cause_of},
    form::{Action, Form},
    lines::{self, Answer},
    once::{self, Report},
    page::{Query, View, Visit, html},
    row::{Row, State},
    settle::{resolution, what_changed},
};

pub(super) const MOST_KEYS: usize = 1000;
const AT_ONCE: usize = 8;

/// One line, as it was pasted or ticked.
struct Chosen {
    number: usize,
    /// Its mark and its lookup, or why the line is of no use.
    outcome: Result<(String, Lookup), String>,
    answer: Answer,
}

/// A line, with what would become of it.
struct Reviewed {
    chosen: Chosen,
    /// As it is now.
    row: Option<Row>,
    /// What to do, or why the line is left out.
    plan: Result<Settlement, String>,
}

#[derive(Template)]
#[template(path = "bulk.html")]
struct Review<'a> {
    visit: &'a Visit<'a>,
    lines: Vec<Reviewed>,
    form: Form,
}

impl Review<'_> {
    fn count(&self) -> usize {
        self.lines.iter().filter(|line| line.plan.is_ok()).count()
    }

    fn verb(&self) -> &'static str {
        if resolves(&self.form) { "Resolve" } else { "Release" }
    }
}

#[derive(Deserialize, Serialize)]
struct Settled {
    /// "Released" or "Resolved".
    what: String,
    back: String,
    lines: Vec<SettledLine>,
}

#[derive(Deserialize, Serialize)]
struct SettledLine {
    number: usize,
    /// Its record's name, and what to show of it. Both are empty for a line that names none.
    name: String,
    title: String,
    problem: Option<String>,
}

impl Report for Settled {
    const NAME: &str = "settlement";
}

#[derive(Template)]
#[template(path = "settled.html")]
struct ResultPage<'a> {
    visit: &'a Visit<'a>,
    settled: Settled,
}

impl ResultPage<'_> {
    fn count(&self) -> usize {
        self.settled.lines.iter().filter(|line| line.problem.is_none()).count()
    }
}

fn resolves(form: &Form) -> bool {
    matches!(form.action, Action::ReviewResults | Action::ResolveAll)
}

pub(super) async fn ask_for_lines(
    visit: &Visit<'_>,
    query: &Query,
) -> Result<HttpResponse, Failure> {
    let action = if query.view == View::Paste { Action::Review } else { Action::ReviewResults };
    let form = Form::new(visit, action, &Query { view: View::List, ..query.clone() }).await;
    Ok(html(StatusCode::OK, &Review { visit, lines: Vec::new(), form }))
}

fn chosen_in(form: &Form) -> Result<Vec<Chosen>, Failure> {
    let mut first_with = HashMap::new();
    let read = |line: lines::Line<'_>| {
        let outcome =
            line.outcome().ok_or("Its first cell is damaged: copy the line again.".to_owned());
        let outcome = outcome.and_then(|outcome| {
            match *first_with.entry(outcome.0.clone()).or_insert(line.number) {
                first if first == line.number => Ok(outcome),
                first => Err(format!("It has the same key as line {first}.")),
            }
        });
        Chosen { number: line.number, outcome, answer: line.answer() }
    };
    let chosen = Vec::from_iter(lines::of(&form.outcome).take(MOST_KEYS + 1).map(read));
    let refuse = |title, advice| Err(Failure::new(StatusCode::BAD_REQUEST, title, advice));
    match chosen.len() {
        0 => refuse("No key is chosen", "Tick some in the list, or paste lines of its export."),
        1..=MOST_KEYS => Ok(chosen),
        _ => refuse("Too many keys", "Settle at most 1000 at a time."),
    }
}

async fn look_at(visit: &Visit<'_>, form: &Form, chosen: Chosen) -> Result<Reviewed, Refusal> {
    let (mark, lookup) = match &chosen.outcome {
        Ok(outcome) => outcome,
        Err(problem) => return Ok(Reviewed { plan: Err(problem.clone()), chosen, row: None }),
    };
    let place =
        Query { from: form.place.clone(), ..Query::of_record(&visit.desk().name_of(lookup)?) };
    let row = match Row::at(visit, &place).await {
        Err(refusal) if refusal.code() == RefusalCode::RecordUnreadable => {
            return Ok(Reviewed { plan: Err(cause_of(&refusal)), chosen, row: None });
        }
        row => row?,
    };
    let is_as_shown = row.as_ref().is_some_and(|row| row.mark() == *mark && row.can_release());
    let plan = match (chosen.answer.clone(), resolves(form)) {
        _ if !is_as_shown => Err(what_changed(visit, &place, mark).await?),
        (Answer::Blank, false) => Ok(Settlement::Release),
        (Answer::Done { .. }, false) => {
            Err("It has a status, so its work seems to be done: resolve it.".into())
        }
        (Answer::Unclear, false) => {
            Err("Something is filled in, or cells are missing. If its work \
             was not done, paste only its first cell."
                .into())
        }
        (Answer::Blank | Answer::Unclear, true) => {
            Err("It has no status in the cell after `end`.".into())
        }
        (Answer::Done { status, body }, true) => {
            let (status, content_type) = (status.to_string(), form.content_type.clone());
            resolution(visit, &Form { status, body, content_type, ..Form::default() }).await
        }
    };
    Ok(Reviewed { chosen, row, plan })
}

pub(super) async fn review(visit: &Visit<'_>, sent: &Form) -> Result<HttpResponse, Failure> {
    let lines = stream::iter(chosen_in(sent)?).map(|line| look_at(visit, sent, line));
    let lines: Vec<_> = lines.buffered(AT_ONCE).try_collect().await?;
    let action = if resolves(sent) { Action::ResolveAll } else { Action::ReleaseAll };
    let mut form = Form::new(visit, action, &Query::from_link(&sent.place)).await;
    (form.outcome, form.content_type) = (sent.outcome.clone(), sent.content_type.clone());
    let approved = lines.iter().filter(|line| line.plan.is_ok());
    form.approved = Vec::from_iter(approved.map(|line| line.chosen.number.to_string())).join(" ");
    Ok(html(StatusCode::OK, &Review { visit, lines, form }))
}

async fn settle(visit: &Visit<'_>, form: &Form, chosen: Chosen) -> SettledLine {
    let (number, outcome) = (chosen.number, chosen.outcome.clone().ok());
    let name = outcome.as_ref().and_then(|it| visit.desk().name_of(&it.1).ok()).unwrap_or_default();
    let mut title = name.clone();
    let settled = async {
        let Reviewed { row, plan, .. } = look_at(visit, form, chosen).await?;
        title = row.map_or(name.clone(), |row| row.title().to_owned());
        let (Ok(settlement), Some((mark, lookup))) = (plan.clone(), &outcome) else {
            return Ok(plan.err());
        };
        if !form.approved.split(' ').any(|approved| approved.parse() == Ok(number)) {
            return Ok(Some("The review left it out. It has changed since: open it.".into()));
        }
        match Desk::of(&visit.acting(&form.why)).settle(lookup, settlement).await? {
            Some(_) => Ok(None),
            None => what_changed(visit, &Query::of_record(&name), mark).await.map(Some),
        }
    };
    let problem = settled.await.unwrap_or_else(|refusal: Refusal| {
        let doubt = if refusal.retry_after().is_some() {
            "It may or may not be settled: open it. "
        } else {
            ""
        };
        Some(format!("{doubt}{}", cause_of(&refusal)))
    });
    SettledLine { number, name, title, problem }
}

pub(super) async fn take(visit: &Visit<'_>, form: &Form) -> Result<HttpResponse, Failure> {
    let settle_all = async |chosen: Vec<Chosen>| {
        let lines = stream::iter(chosen).map(|line| settle(visit, form, line)).buffered(AT_ONCE);
        let what = if resolves(form) { "Resolved" } else { "Released" }.to_owned();
        Settled { what, back: Query::from_link(&form.place).link(), lines: lines.collect().await }
    };
    // The first refusal may be the end of an outage.
    for _ in 0..2 {
        let chosen = chosen_in(form)?;
        let settle = async { Ok::<_, Infallible>(settle_all(chosen).await) };
        if !matches!(once::run(visit, form, settle).await, Outcome::Refused(_)) {
            return Ok(Query { done: form.once.clone(), ..Query::of(View::Settled) }.redirect());
        }
        let read = once::report::<Settled>(visit, &form.once).await;
        read.map_err(|refusal| Failure::from(refusal).after("This request changed nothing."))?;
    }
    // The store answers reads, and takes no report: it is full. Its keys must be settled all the same.
    Ok(html(StatusCode::OK, &ResultPage { visit, settled: settle_all(chosen_in(form)?).await }))
}

pub(super) async fn show_result(visit: &Visit<'_>, query: &Query) -> Result<HttpResponse, Failure> {
    let gone = || {
        let advice = "A result is kept for an hour. The history has each key that was settled.";
        Failure::new(StatusCode::NOT_FOUND, "This result is gone", advice)
            .leading_to(Query::of(View::History).link())
    };
    let settled = once::report(visit, &query.done).await?.ok_or_else(gone)?;
    Ok(html(StatusCode::OK, &ResultPage { visit, settled }))
}
