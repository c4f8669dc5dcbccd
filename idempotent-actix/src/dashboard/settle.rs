//! Resolve and release: each is confirmed on a page, then taken by a POST.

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
    row::Row,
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
            ("Running", _) => "An attempt is running now.".to_owned(),
            ("Waiting", _) => "It is waiting for its next attempt.".to_owned(),
            (_, Some(status)) => format!("It is finished, with the status {status}."),
            ("Failed", _) => "It is free for its next retry.".to_owned(),
            _ if row.mark() == mark => "Its business key's record stands for it: search for its key.".to_owned(),
            _ => "It was tried again, and is stuck again. What the provider told you is out of date: ask again.".to_owned(),
        },
    };
    let last = if_kept(visit.desk().history_of(&place.lookup()).await)?.into_iter().next();
    Ok(last.map_or(now.clone(), |event| {
        format!("{now} The last action: {}", Line::from(event).sentence())
    }))
}

async fn changed(visit: &Visit<'_>, place: &Query, mark: &str) -> Failure {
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

pub(super) async fn confirm(visit: &Visit<'_>, query: &Query) -> Result<HttpResponse, Failure> {
    let action = if query.view == View::Resolve { Action::Resolve } else { Action::Release };
    let is_as_shown = |row: &Row| {
        (query.outcome.is_empty() || query.outcome == row.mark())
            && if action == Action::Resolve { row.can_resolve() } else { row.can_release() }
    };
    let Some(row) = Row::at(visit, query).await?.filter(is_as_shown) else {
        return Err(changed(visit, query, &query.outcome).await);
    };
    let mut form = Form::new(visit, action, &Query::from_link(&query.link_to(View::Record))).await;
    (form.outcome, form.status, form.content_type) =
        (row.mark(), "200".into(), "application/json".into());
    let is_checked = visit.desk().checks_results_of(&row.operation);
    Ok(html(StatusCode::OK, &Settle { visit, row, form, is_checked }))
}

pub(super) async fn take(visit: &Visit<'_>, form: &Form) -> Result<HttpResponse, Failure> {
    let place = Query::from_link(&form.place);
    let shown =
        Desk::from_mark(&form.outcome).ok_or(Failure::malformed(StatusCode::BAD_REQUEST))?;
    let unfit = |advice: String| {
        Failure::new(StatusCode::BAD_REQUEST, "That response will not do", advice)
            .after("Nothing was changed.")
    };
    let mut settlement = match form.failed_steps {
        true => Settlement::ReleaseWithFailedSteps,
        false => Settlement::Release,
    };
    if form.action == Action::Resolve {
        let stored = visit
            .dashboard
            .idempotency
            .to_stored(response(form).map_err(|it| unfit(it.into()))?)
            .await;
        settlement = Settlement::Resolve(stored.map_err(|it| unfit(cause_of(&it.inner)))?);
    }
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
        return Err("The body is not valid JSON. Mend it, or change the content type.");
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
