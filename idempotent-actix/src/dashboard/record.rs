//! One record's page.

use actix_web::{HttpResponse, http::StatusCode};
use askama::Template;

use super::{
    failure::{Failure, if_kept},
    form::{Action, Form},
    history::Line,
    page::{Query, View, Visit, html},
    row::{Row, State},
};

#[derive(Template)]
#[template(path = "record.html")]
struct Record<'a> {
    visit: &'a Visit<'a>,
    query: &'a Query,
    /// `None` if there is no record.
    row: Option<Row>,
    /// Each label with its derived key. `None` if the record does not tell them.
    references: Option<Vec<(&'a str, String)>>,
    /// The action that led here, as the store has it.
    done: Option<Line>,
    history: Vec<Line>,
    /// The tasks that it has submitted.
    rows: Vec<Row>,
    /// For trying a task now.
    form: Form,
}

impl Record<'_> {
    fn link_to_erase(&self, caller: &str) -> String {
        Query { caller: caller.into(), ..Query::of(View::Erase) }.link()
    }

    fn link_to_task(&self, key: &str, row: &Row) -> String {
        Query { key: key.into(), caller: row.caller.clone(), ..Query::of(View::Search) }.link()
    }

    fn link_to_settle(&self, view: View, row: &Row) -> String {
        Query { view, outcome: row.mark(), done: String::new(), ..self.query.clone() }.link()
    }
}

pub(super) async fn show(visit: &Visit<'_>, query: &Query) -> Result<HttpResponse, Failure> {
    let (lookup, desk) = (query.lookup(), visit.desk());
    let row = Row::at(visit, query).await?;
    let history = if_kept(desk.history_of(&lookup).await)?;
    let names = [Some(desk.name_of(&lookup)?), row.as_ref().map(|row| row.name.clone())];
    // A banner must not stand above a record that is stuck again.
    let is_stuck = row.as_ref().is_some_and(Row::can_release);
    let done = desk.event(&query.done).await?.filter(|event| {
        let is_own = event.record.is_some() && names.contains(&event.record)
            || history.iter().any(|it| it.at == event.at);
        event.is_confirmed && is_own && !is_stuck
    });
    let mut references = None;
    if let Some(row) = &row
        && visit.engine().derived_key(&lookup, "").await?.is_some()
    {
        let references = references.insert(Vec::new());
        for label in visit.labels(&row.operation, &query.label) {
            references
                .extend(visit.engine().derived_key(&lookup, label).await?.map(|key| (label, key)));
        }
    }
    let rows = Row::each(visit, &if_kept(desk.tasks_of(&lookup).await)?, query).await?;
    let form =
        Form::new(visit, Action::Retry, &Query::from_link(&query.link_to(View::Record))).await;
    let status = if row.is_some() || done.is_some() || !history.is_empty() || !rows.is_empty() {
        StatusCode::OK
    } else {
        StatusCode::NOT_FOUND
    };
    let (done, history) = (done.map(Line::from), history.into_iter().map(Line::from).collect());
    Ok(html(status, &Record { visit, query, row, references, done, history, rows, form }))
}
