//! Resolve, release and stop: each is confirmed on a page, then taken by a POST.

use actix_web::{
    HttpResponse,
    http::{StatusCode, header},
};
use askama::Template;
use idempotent_core::{
    Refusal, RefusalCode,
    adapter::{Desk, Settlement},
};
use serde::de::IgnoredAny;

use super::{
    failure::{Failure, cause_of, if_kept},
    form::{Action, Form},
    history::Line,
    page::{Query, View, Visit, html},
    row::{Row, State},
};

#[derive(Template)]
#[template(path = "settle.html")]
struct Settle<'a> {
    visit: &'a Visit<'a>,
    row: Row,
    form: Form,
    is_checked: bool,
}

/// How the record at `place` differs from the outcome with this mark.
pub(super) async fn what_changed(
    visit: &Visit<'_>,
    place: &Query,
    mark: &str,
) -> Result<String, Refusal> {
    let now = match Row::at(visit, place).await? {
        None => "It has no record now: it was released or freed, or it expired.".to_owned(),
        Some(row) => match (row.state, row.response_status) {
            (State::Running, _) => "An attempt is running now.".to_owned(),
            (State::Waiting | State::Retrying, _) => {
                "It is waiting for its next attempt.".to_owned()
            }
            (State::Sleeping, _) => format!("It waits for {}.", row.wait()),
            (State::Stopped, _) => "It is stopped.".to_owned(),
            (_, Some(status)) => format!("It is finished, with the status {status}."),
            (State::Failed, _) => "It is free for its next retry.".to_owned(),
            _ if row.mark() == mark => {
                "Its business key's record stands for it: search for its key.".to_owned()
            }
            _ => format!(
                "It has run since, and is now {}. What the provider told you is out of date: ask again.",
                row.state.name()
            ),
        },
    };
    let last = if_kept(visit.desk().history_of(&place.lookup()).await)?.into_iter().next();
    Ok(last.map_or(now.clone(), |event| {
        format!("{now} The last action: {}", Line::from(event).sentence())
    }))
}

pub(super) async fn changed(visit: &Visit<'_>, place: &Query, mark: &str) -> Failure {
    match what_changed(visit, place, mark).await {
        Ok(what) => Failure::new(
            StatusCode::CONFLICT,
            "This key has changed",
            format!("{what} This request changed nothing."),
        )
        .leading_to(place.link_to(View::Record))
        .for_good(),
        Err(refusal) => refusal.into(),
    }
}

pub(super) async fn confirm(
    visit: &Visit<'_>,
    query: &Query,
    action: Action,
) -> Result<HttpResponse, Failure> {
    let is_as_shown = |row: &Row| {
        let is_same = query.outcome.is_empty() || query.outcome == row.mark();
        match action {
            Action::Release => is_same && row.can_release(),
            // This page shows how far it has got.
            Action::Stop => row.can_resolve() && row.is_task(),
            _ => is_same && row.can_resolve(),
        }
    };
    let Some(row) = Row::at(visit, query).await?.filter(is_as_shown) else {
        return Err(changed(visit, query, &query.outcome).await);
    };
    let mut form = Form::new(visit, action, &Query::from_link(&query.link_to(View::Record))).await;
    (form.outcome, form.status, form.content_type) =
        (row.mark(), "200".into(), "application/json".into());
    form.task_steps = row.is_task().then_some(row.steps.len());
    let is_checked = visit.desk().checks_results_of(&row.operation);
    Ok(html(StatusCode::OK, &Settle { visit, row, form, is_checked }))
}

pub(super) async fn take(visit: &Visit<'_>, form: &Form) -> Result<HttpResponse, Failure> {
    let place = Query::from_link(&form.place);
    let mark = match form.action {
        Action::Stop => mark_to_stop(visit, form, &place).await?,
        _ => form.outcome.clone(),
    };
    let shown = Desk::from_mark(&mark).ok_or(Failure::malformed(StatusCode::BAD_REQUEST))?;
    let unfit = |advice: String| {
        Failure::new(StatusCode::BAD_REQUEST, "That response will not do", advice)
            .after("Nothing was changed.")
    };
    let settlement = match form.action {
        Action::Resolve => resolution(visit, form).await.map_err(unfit)?,
        Action::Stop => Settlement::Stop,
        _ if form.failed_steps => Settlement::ReleaseWithFailedSteps,
        _ => Settlement::Release,
    };
    // Only a key leads to the business record of a record that does not name it.
    let lookup = if place.key.is_empty() { shown } else { Desk::as_listed(place.lookup(), &shown) };
    match Desk::of(&visit.acting(&form.why)).settle(&lookup, settlement).await {
        Ok(Some(done)) => Ok(Query { view: View::Record, done, ..place }.redirect()),
        Ok(None) => Err(changed(visit, &place, &form.outcome).await),
        Err(misfit)
            if misfit.code() == RefusalCode::NotConfigured && form.action == Action::Resolve =>
        {
            Err(unfit(cause_of(&misfit)))
        }
        Err(refusal) => Err(Failure::of_action(refusal)),
    }
}

/// A failing task is tried again while a person writes their reason. If it has got no further, it
/// is still what they saw.
async fn mark_to_stop(visit: &Visit<'_>, form: &Form, place: &Query) -> Result<String, Refusal> {
    let is_no_further =
        |now: &Row| now.state == State::Retrying && Some(now.steps.len()) == form.task_steps;
    let now = Row::at(visit, place).await?.filter(is_no_further);
    Ok(now.map_or_else(|| form.outcome.clone(), |now| now.mark()))
}

/// Resolves with the response that a form has. Fails with what is wrong with that.
pub(super) async fn resolution(visit: &Visit<'_>, form: &Form) -> Result<Settlement, String> {
    let stored = visit.dashboard.idempotency.to_stored(response(form)?).await;
    stored.map(Settlement::Resolve).map_err(|refusal| cause_of(&refusal.inner))
}

fn response(form: &Form) -> Result<HttpResponse, &'static str> {
    let status = form
        .status
        .trim()
        .parse::<StatusCode>()
        .ok()
        .filter(|it| (200..600).contains(&it.as_u16()));
    let mut response =
        HttpResponse::build(status.ok_or("The status must be a number from 200 to 599.")?);
    let is_json = form.content_type.to_ascii_lowercase().contains("json");
    let is_empty = form.body.is_empty() && status == Some(StatusCode::NO_CONTENT);
    if is_json && !is_empty && serde_json::from_str::<IgnoredAny>(&form.body).is_err() {
        return Err(match form.task_steps {
            Some(_) => "The body is not valid JSON. A text needs its quotes.",
            None => "The body is not valid JSON. Mend it, or change the content type.",
        });
    }
    for (name, value) in
        [(header::CONTENT_TYPE, &form.content_type), (header::LOCATION, &form.location)]
    {
        let value = header::HeaderValue::from_str(value.trim())
            .map_err(|_| "A header must be one line.")?;
        if !value.is_empty() {
            response.insert_header((name, value));
        }
    }
    // A browser sends each line break of a text area as CR LF.
    Ok(response.body(form.body.replace("\r\n", "\n")))
}
