//! Shows what would become of each line that was pasted or ticked, before anything is settled.

use std::collections::HashMap;

use actix_web::{HttpResponse, http::StatusCode};
use askama::Template;
use futures::{StreamExt, TryStreamExt, stream};
use idempotent_core::{Lookup, Refusal, RefusalCode, adapter::Settlement};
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
pub(super) const AT_ONCE: usize = 8;

/// One line, as it was pasted or ticked.
pub(super) struct Chosen {
    pub number: usize,
    /// Its mark and its lookup, or why the line is of no use.
    pub outcome: Result<(String, Lookup), String>,
    answer: Answer,
}

/// A line, with what would become of it.
pub(super) struct Reviewed {
    chosen: Chosen,
    /// As it is now.
    pub row: Option<Row>,
    /// What to do, or why the line is left out.
    pub plan: Result<Settlement, String>,
}

#[derive(Template)]
#[template(path = "review.html")]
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
        if self.form.action.resolves_several() { "Resolve" } else { "Release" }
    }
}

/// What a person has asked to settle. The store keeps it, so that its review has an address.
#[derive(Clone, Deserialize, Serialize)]
pub(super) struct Proposal {
    resolves: bool,
    lines: String,
    content_type: String,
    /// The address of the list.
    place: String,
}

impl Report for Proposal {
    const NAME: &str = "proposal";
}

impl Proposal {
    /// The form that would carry it out.
    async fn form(self, visit: &Visit<'_>) -> Form {
        let action = if self.resolves { Action::ResolveAll } else { Action::ReleaseAll };
        let form = Form::new(visit, action, &Query::from_link(&self.place)).await;
        Form { outcome: self.lines, content_type: self.content_type, ..form }
    }
}

pub(super) async fn ask_for_lines(
    visit: &Visit<'_>,
    query: &Query,
) -> Result<HttpResponse, Failure> {
    let action = if query.view == View::Paste { Action::Review } else { Action::ReviewResults };
    let form = Form::new(visit, action, &Query { view: View::List, ..query.clone() }).await;
    Ok(html(StatusCode::OK, &Review { visit, lines: Vec::new(), form }))
}

pub(super) fn chosen_in(form: &Form) -> Result<Vec<Chosen>, Failure> {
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

pub(super) async fn look_at(
    visit: &Visit<'_>,
    form: &Form,
    chosen: Chosen,
) -> Result<Reviewed, Refusal> {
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
    let plan = match (chosen.answer.clone(), form.action.resolves_several()) {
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

/// Leads to the review. A page that answered the POST itself would ask, on Back, to send it again.
pub(super) async fn propose(visit: &Visit<'_>, sent: &Form) -> Result<HttpResponse, Failure> {
    chosen_in(sent)?;
    let proposal = Proposal {
        resolves: sent.action.resolves_several(),
        lines: lines::bare(&sent.outcome),
        content_type: sent.content_type.clone(),
        place: sent.place.clone(),
    };
    match once::keep(visit, proposal.clone()).await {
        Some(done) => Ok(Query { done, ..Query::of(View::Bulk) }.redirect()),
        // The keys of a store that is full must be settled all the same.
        None => page(visit, proposal.form(visit).await).await,
    }
}

/// The review of the proposal that is kept under `once`. Its result will be kept there too.
pub(super) async fn show(
    visit: &Visit<'_>,
    proposal: Proposal,
    once: &str,
) -> Result<HttpResponse, Failure> {
    page(visit, Form { once: once.to_owned(), ..proposal.form(visit).await }).await
}

async fn page(visit: &Visit<'_>, mut form: Form) -> Result<HttpResponse, Failure> {
    let lines = stream::iter(chosen_in(&form)?).map(|line| look_at(visit, &form, line));
    let lines: Vec<_> = lines.buffered(AT_ONCE).try_collect().await?;
    let approved = lines.iter().filter(|line| line.plan.is_ok());
    form.approved = Vec::from_iter(approved.map(|line| line.chosen.number.to_string())).join(" ");
    Ok(html(StatusCode::OK, &Review { visit, lines, form }))
}
