//! Finds records by what support has: a key and perhaps a caller, or a name from the log.
//!
//! A finished record keeps neither, so its name is worked out for each operation that is known.

use std::{cmp::Reverse, collections::BTreeSet, future::ready};

use actix_web::{HttpRequest, HttpResponse, http::StatusCode};
use askama::Template;
use futures::{StreamExt, TryStreamExt, stream};
use idempotent_core::{Event, Refusal, Unfinished, adapter::request::Key};
use serde_json::Value;

use super::{
    callers::{self, bare},
    failure::{Failure, if_kept},
    history::Line,
    page::{Query, View, Visit, html},
    row::Row,
};
use crate::{formerly, handlers};

const LOOKUPS_AT_ONCE: usize = 16;

#[derive(Template)]
#[template(path = "search.html")]
struct Search<'a> {
    visit: &'a Visit<'a>,
    query: &'a Query,
    operations: BTreeSet<String>,
    rows: Vec<Row>,
    /// What people have done to the key, also where it has no record now.
    history: Vec<Line>,
    /// Whether held keys were found without their caller.
    has_list: bool,
}

/// A route macro names its resource after its function, so even a server that has not served a
/// route yet can tell its pattern.
fn routes(request: &HttpRequest) -> impl Iterator<Item = String> {
    handlers::all().flat_map(|handler| {
        let former =
            handler.options.formerly.as_deref().and_then(|it| formerly::operation(it).ok());
        if let Some(name) = handler.options.operation.as_deref().or(former.as_deref()) {
            return vec![name.to_owned()];
        }
        let url = request.url_for(handler.function, ["1"; 16]).ok();
        let pattern = url.and_then(|url| request.resource_map().match_pattern(url.path()));
        let each_method =
            |pattern| ["POST", "PUT", "PATCH", "DELETE"].map(|it| format!("{it} {pattern}"));
        pattern.into_iter().flat_map(each_method).collect()
    })
}

pub(super) async fn show(visit: &Visit<'_>, query: &Query) -> Result<HttpResponse, Failure> {
    let (key, callers) = (bare(&query.key), callers::in_each_case(&query.caller));
    let mut operations = visit.dashboard.idempotency.settings.operations.all();
    operations.extend(visit.directory().await.unwrap_or_default().operations);
    let mut page =
        Search { visit, query, operations, rows: Vec::new(), history: Vec::new(), has_list: true };
    if key.is_empty() {
        return Ok(html(StatusCode::OK, &page));
    }

    // Each spelling of a GUID is one key. Any other key differs from the typed one only in case.
    let spelled =
        |text: &str| Key::from_value(text).ok().flatten().map(|it| it.as_str().to_owned());
    let keys = BTreeSet::from_iter(
        [key, &key.to_lowercase(), &key.to_uppercase()].into_iter().filter_map(spelled),
    );
    let is_asked = |entry: &Unfinished| {
        entry.key().is_some_and(|it| keys.contains(&it.to_lowercase()))
            && (callers.is_empty()
                || entry.caller().is_none()
                || callers::is_among(&callers, entry.caller()))
    };
    let listed =
        visit.desk().watched().try_filter(|entry| ready(is_asked(entry))).try_collect().await;
    let listed: Option<Vec<_>> = if_kept(listed.map(Some))?;
    page.has_list = listed.is_some();
    page.rows.extend(listed.into_iter().flatten().map(|entry| Row::of(entry, query)));

    let typed = query.operation.trim();
    let typed = [typed.to_owned()].into_iter().chain(formerly::operation(typed).map(Into::into));
    let tried = BTreeSet::from_iter(
        page.operations.iter().cloned().chain(routes(visit.request)).chain(typed),
    );
    let start = Query { from: query.link(), ..Query::of(View::Record) };
    let mut places =
        vec![Query { name: bare(key.trim_start_matches("record=")).into(), ..start.clone() }];
    for operation in tried.iter().filter(|operation| !operation.is_empty()) {
        for caller in callers.iter().map(Value::to_string).chain([String::new()]) {
            let place = Query { operation: operation.clone(), caller, ..start.clone() };
            places.extend(keys.iter().map(|key| Query { key: key.clone(), ..place.clone() }));
        }
    }
    let found = stream::iter(&places).map(|place| look_at(visit, place, query));
    for Found { rows, events } in found.buffered(LOOKUPS_AT_ONCE).try_collect::<Vec<_>>().await? {
        for row in rows {
            page.rows.extend(page.rows.iter().all(|it| it.name != row.name).then_some(row));
        }
        page.history.extend(events.into_iter().map(Line::from));
    }
    page.history.sort_by_key(|line| Reverse(line.event.at));
    page.history.dedup_by_key(|line| line.event.at);
    Ok(html(StatusCode::OK, &page))
}

/// A record and its tasks, and its history. Each may outlast the others.
#[derive(Default)]
struct Found {
    rows: Vec<Row>,
    events: Vec<Event>,
}

/// Most places are guesses, so only a store that fails is an error.
async fn look_at(visit: &Visit<'_>, place: &Query, search: &Query) -> Result<Found, Failure> {
    let (desk, lookup) = (visit.desk(), place.lookup());
    let found = async {
        let mut rows = Vec::from_iter(Row::at(visit, place).await?);
        rows.extend(Row::each(visit, &if_kept(desk.tasks_of(&lookup).await)?, search).await?);
        Ok::<_, Refusal>(Found { rows, events: if_kept(desk.history_of(&lookup).await)? })
    };
    match found.await {
        Err(refusal) if refusal.code().status() >= 500 => Err(refusal.into()),
        found => Ok(found.unwrap_or_default()),
    }
}
