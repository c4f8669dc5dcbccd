//! Erasing a caller: what each reading of the typed text would erase, and then what was erased.

use std::future::ready;

use actix_web::{HttpResponse, http::StatusCode};
use askama::Template;
use futures::TryStreamExt;
use idempotent_core::{Erasure, Outcome, Refusal, RefusalCode, adapter::request::Key};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{
    callers,
    failure::{Failure, cause_of, if_kept},
    form::{Action, Form},
    once::{self, Report},
    page::{Query, View, Visit, html},
    row::Row,
};

#[derive(Deserialize, Serialize)]
struct Erased {
    caller: Value,
    erased: u64,
    /// The names of the records that are left.
    left: Vec<String>,
    /// The other readings of what was typed that have records.
    others: Vec<Value>,
    failure: Option<String>,
}

impl Report for Erased {
    const NAME: &str = "erasure report";
}

impl Erased {
    fn is_success(&self) -> bool {
        self.erased > 0 && self.left.is_empty() && self.others.is_empty() && self.failure.is_none()
    }
}

/// What the store has of a typed caller.
#[derive(Default)]
struct Preview {
    /// The readings that have records.
    found: Vec<(Value, Erasure)>,
    /// Why their counts may be short.
    doubt: Option<String>,
}

#[derive(Template)]
#[template(path = "erase.html")]
struct Erase<'a> {
    visit: &'a Visit<'a>,
    query: &'a Query,
    report: Option<Erased>,
    /// What the report left.
    rows: Vec<Row>,
    preview: Preview,
    /// One for each reading that was found.
    forms: Vec<Form>,
}

impl Erase<'_> {
    fn whose(&self, caller: &Value) -> String {
        match caller {
            Value::String(_) => format!("the text {caller}"),
            Value::Number(_) => format!("the number {caller}"),
            _ => caller.to_string(),
        }
    }

    fn link_to(&self, caller: &Value) -> String {
        Query { caller: caller.to_string(), ..Query::of(View::Erase) }.link()
    }
}

/// It reads the text as a search does. It fails where no count could be trusted.
async fn preview(visit: &Visit<'_>, typed: &str) -> Result<Preview, Refusal> {
    let mut readings = callers::in_each_case(typed);
    if readings.is_empty() {
        return Ok(Preview::default());
    }
    let listed =
        visit.desk().watched().try_filter(|it| ready(callers::is_among(&readings, it.caller())));
    let listed: Vec<_> = if_kept(listed.try_collect().await)?;
    readings = callers::once_each(
        readings.into_iter().chain(listed.iter().flat_map(|it| it.caller().cloned())),
    );

    let walked = visit.desk().preview(&readings).await?;
    let doubt = match walked.failure {
        Some(failure) if failure.code() != RefusalCode::RecordUnreadable => return Err(failure),
        failure => failure.as_ref().map(cause_of),
    };
    let has_any = |(_, it): &(Value, Erasure)| it.erased > 0 || !it.left.is_empty();
    Ok(Preview {
        found: readings.into_iter().zip(walked.erasures).filter(has_any).collect(),
        doubt,
    })
}

fn cannot_walk(refusal: Refusal) -> Failure {
    Failure::from(refusal)
        .of_listing()
        .after("Nothing is known of this caller's records, and none can be erased now.")
}

pub(super) async fn show(visit: &Visit<'_>, query: &Query) -> Result<HttpResponse, Failure> {
    let report = once::report::<Erased>(visit, &query.done).await?;
    let rows = Row::each(visit, report.as_ref().map_or(&[], |it| &it.left), query).await?;
    let preview = preview(visit, &query.caller).await.map_err(cannot_walk)?;
    let form = Form::new(visit, Action::Erase, query).await;
    let form_for = |(caller, _): &(Value, _)| Form {
        caller: caller.to_string(),
        once: Key::random().as_str().to_owned(),
        ..form.clone()
    };
    let forms = preview.found.iter().map(form_for).collect();
    Ok(html(StatusCode::OK, &Erase { visit, query, report, rows, preview, forms }))
}

pub(super) async fn take(visit: &Visit<'_>, form: &Form) -> Result<HttpResponse, Failure> {
    // Only a preview gives a form its `once`.
    let caller = serde_json::from_str::<Value>(&form.caller).ok().filter(|_| !form.once.is_empty());
    let caller = caller.ok_or_else(|| Failure::malformed(StatusCode::BAD_REQUEST))?;
    let erase = async {
        let (erased, left, failure) = match visit.acting(&form.why).erase(&caller).await {
            Ok(Erasure { erased, left, .. }) => (erased, left, None),
            // Sending it again would not get further.
            Err(refusal) if refusal.code() == RefusalCode::RecordUnreadable => {
                (refusal.erased().unwrap_or(0), Vec::new(), Some(cause_of(&refusal)))
            }
            Err(refusal) => return Err(refusal),
        };
        let after = preview(visit, &Query::from_link(&form.place).caller).await;
        let failure = failure.or(after.as_ref().err().map(cause_of));
        let found = after.unwrap_or_default().found.into_iter().map(|(other, _)| other);
        let others = found.filter(|other| *other != caller).collect();
        let left = left.iter().map(|it| it.name().to_owned()).collect();
        Ok(Erased { caller: caller.clone(), erased, left, others, failure })
    };
    match once::run(visit, form, erase).await {
        Outcome::Failed(refusal) => {
            let how_far = format!(
                "It stopped after erasing {} of the records of {caller}, and others may be left.",
                refusal.erased().unwrap_or(0)
            );
            Err(Failure::from(refusal).of_listing().after(&how_far))
        }
        Outcome::Refused(refusal) => {
            Err(Failure::from(refusal).after("This request erased nothing."))
        }
        _ => Ok(Query { done: form.once.clone(), ..Query::of(View::Erase) }.redirect()),
    }
}
