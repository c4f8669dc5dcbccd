//! The tasks that have not ended.

use actix_web::{HttpResponse, http::StatusCode};
use askama::Template;
use idempotent_core::Unfinished;

use super::{
    failure::Failure,
    list::Backlog,
    page::{Query, Visit, html},
    row::Row,
};

const ROWS_A_PAGE: usize = 50;

#[derive(Template)]
#[template(path = "tasks.html")]
struct Tasks<'a> {
    visit: &'a Visit<'a>,
    due: u64,
    parked: usize,
    rows: Vec<Row>,
    more: Option<String>,
}

/// The oldest of those that need a person come first. The list has them all.
pub(super) async fn show(visit: &Visit<'_>, query: &Query) -> Result<HttpResponse, Failure> {
    let due = visit.desk().tasks_due().await?;
    let mut entries = Backlog::read(visit, &Query::default()).await?.entries;
    entries.retain(Unfinished::is_task);
    let parked = entries.len();
    entries.truncate(if query.after.is_empty() { ROWS_A_PAGE / 2 } else { 0 });
    let mut tasks = visit.desk().tasks(&query.after, ROWS_A_PAGE + 1).await?;
    let more = tasks
        .get(ROWS_A_PAGE)
        .map(|(place, _)| Query { after: place.clone(), ..query.clone() }.link());
    tasks.truncate(ROWS_A_PAGE);
    tasks.retain(|(_, task)| entries.iter().all(|stranded| stranded.name() != task.name()));
    let rows = entries.into_iter().chain(tasks.into_iter().map(|(_, task)| task));
    let rows = rows.map(|entry| Row::of(entry, query)).collect();
    Ok(html(StatusCode::OK, &Tasks { visit, due, parked, rows, more }))
}
