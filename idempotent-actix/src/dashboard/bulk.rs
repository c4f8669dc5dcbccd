//! Releases or resolves several keys together, each only if it is still what the list or its export showed.

use std::convert::Infallible;

use actix_web::{HttpResponse, http::StatusCode};
use askama::Template;
use futures::{StreamExt, stream};
use idempotent_core::{Outcome, Refusal, adapter::Desk};
use serde::{Deserialize, Serialize};

use super::{
    failure::{Failure, cause_of},
    form::Form,
    once::{self, Report},
    page::{Query, View, Visit, html},
    review::{self, AT_ONCE, Chosen, Reviewed, chosen_in, look_at},
    settle::what_changed,
};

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
        let what = if form.action.resolves_several() { "Resolved" } else { "Released" }.to_owned();
        Settled { what, back: Query::from_link(&form.place).link(), lines: lines.collect().await }
    };
    // The first refusal may be the end of an outage.
    for _ in 0..2 {
        let chosen = chosen_in(form)?;
        let settle = async { Ok::<_, Infallible>(settle_all(chosen).await) };
        if !matches!(once::run(visit, form, settle).await, Outcome::Refused(_)) {
            return Ok(Query { done: form.once.clone(), ..Query::of(View::Bulk) }.redirect());
        }
        let read = once::report::<Settled>(visit, &form.once).await;
        read.map_err(|refusal| Failure::from(refusal).after("This request changed nothing."))?;
    }
    // The store answers reads, and takes no report: it is full. Its keys must be settled all the same.
    Ok(html(StatusCode::OK, &ResultPage { visit, settled: settle_all(chosen_in(form)?).await }))
}

/// One address has the review and then its result, so that Back never offers what is done.
pub(super) async fn show(visit: &Visit<'_>, query: &Query) -> Result<HttpResponse, Failure> {
    if let Some(settled) = once::report(visit, &query.done).await? {
        return Ok(html(StatusCode::OK, &ResultPage { visit, settled }));
    }
    if let Some(proposal) = once::report(visit, &query.done).await? {
        return review::show(visit, proposal, &query.done).await;
    }
    let advice =
        "A review and its result are kept for an hour. The history has each key that was settled.";
    Err(Failure::new(StatusCode::NOT_FOUND, "This page is gone", advice)
        .leading_to(Query::of(View::History).link()))
}
