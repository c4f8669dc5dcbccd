//! Erasing a caller: what each reading of the typed text would erase, and then what was erased.

use std::time::Duration;

use actix_web::{HttpResponse, http::StatusCode};
use askama::Template;
use idempotent_core::{
    Attempt, Disposition, Erasure, Job, Lookup, Outcome, Refusal, adapter::request::Key,
};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{
    callers,
    failure::{Failure, cause_of},
    form::{Action, Form},
    page::{Query, View, Visit, html},
    row::Row,
};

/// An erasure runs as a job, so a second click gets the first one's report.
const OPERATION: &str = "idempotent erasure";

#[derive(Deserialize, Serialize)]
struct Report {
    erased: u64,
    /// The names of the records that are left.
    left: Vec<String>,
    failure: Option<String>,
}

#[derive(Template)]
#[template(path = "erase.html")]
struct Erase<'a> {
    visit: &'a Visit<'a>,
    query: &'a Query,
    report: Option<Report>,
    /// What the report left.
    rows: Vec<Row>,
    readings: Vec<(Value, Erasure)>,
    /// Why their counts may be short.
    failure: Option<Refusal>,
    form: Form,
}

impl Erase<'_> {
    /// Whether no other reading has records.
    fn is_only(&self, found: &Erasure) -> bool {
        let has_any = |it: &Erasure| it.erased > 0 || !it.left.is_empty();
        has_any(found) && self.readings.iter().filter(|(_, it)| has_any(it)).count() == 1
    }

    fn kind_of(&self, caller: &Value) -> &'static str {
        match caller {
            Value::String(_) => "the text",
            Value::Number(_) => "the number",
            _ => "the value",
        }
    }
}

pub(super) async fn show(visit: &Visit<'_>, query: &Query) -> Result<HttpResponse, Failure> {
    let (mut report, mut rows, mut readings) = (None::<Report>, Vec::new(), Vec::new());
    if !query.done.is_empty() {
        report = visit.engine().result(&Lookup::new(OPERATION, &query.done)).await?;
    }
    for name in report.iter().flat_map(|it| &it.left) {
        rows.extend(
            Row::at(visit, &Query { name: name.clone(), ..Query::of(View::Record) }).await?,
        );
    }
    let callers = callers::readings(&query.caller);
    let mut failure = None;
    if !callers.is_empty() {
        let preview = visit.desk().preview(&callers).await?;
        readings = Vec::from_iter(callers.into_iter().zip(preview.erasures));
        failure = preview.failure;
    }
    let mut form = Form::new(visit, Action::Erase, query).await;
    form.once = Key::random().as_str().to_owned();
    Ok(html(StatusCode::OK, &Erase { visit, query, report, rows, readings, failure, form }))
}

pub(super) async fn take(visit: &Visit<'_>, form: &Form) -> Result<HttpResponse, Failure> {
    let caller: Value = serde_json::from_str(&form.caller)
        .map_err(|_| Failure::malformed(StatusCode::BAD_REQUEST))?;
    let done = Some(form.once.clone())
        .filter(|it| !it.is_empty())
        .unwrap_or(Key::random().as_str().into());
    // A store that has been set to evict must still be erased.
    let engine = visit.desk().allowing_eviction();
    let job = Job::new(OPERATION, &done).fingerprint(&caller).wait(Duration::from_secs(600));
    let acting = visit.acting(&form.why);
    let erase = async |attempt: Attempt| {
        match acting.erase(&caller).await {
            Ok(Erasure { erased, left, .. }) => {
                let left = left.iter().map(|it| it.name().to_owned()).collect();
                Ok(Report { erased, left, failure: None })
            }
            // Sending it again would not get further.
            Err(refusal) if refusal.erased() > Some(0) && refusal.retry_after().is_none() => {
                let erased = refusal.erased().unwrap_or(0);
                Ok(Report { erased, left: Vec::new(), failure: Some(cause_of(&refusal)) })
            }
            Err(refusal) => {
                attempt.overrule(Disposition::Free);
                Err((refusal.erased().unwrap_or(0), refusal))
            }
        }
    };
    let stopped = |erased, refusal: Refusal| {
        let how_far = format!(
            "It stopped after erasing {erased} of the caller's records, and others may be left. Erasing again is safe."
        );
        Failure::from(refusal).after(&how_far)
    };
    match engine.run(job, erase).await {
        Outcome::Failed((erased, refusal)) => Err(stopped(erased, refusal)),
        Outcome::Refused(refusal) => {
            Err(Failure::from(refusal).after("This request erased nothing."))
        }
        _ => Ok(Query { done, ..Query::of(View::Erase) }.redirect()),
    }
}
