//! What needs a person, oldest first, from the index.

use std::{collections::BTreeMap, future::ready};

use actix_web::{HttpResponse, http::StatusCode};
use askama::Template;
use futures::TryStreamExt;
use idempotent_core::{KeyState, Unfinished, adapter::Census};

use super::{
    callers,
    failure::{Failure, if_kept},
    form::{Action, Form},
    page::{Query, View, Visit, html},
    review::MOST_KEYS,
    row::{Row, position_of},
};

const ROWS_A_PAGE: usize = 25;

/// A page reads this many tasks of each of the index's lists, so that a million do not stop it.
pub(super) const MOST_READ: usize = 2000;

/// Stands for the records that do not say.
const NO_OPERATION: &str = "(not recorded)";

/// What the index has, and the part of it that a list's address asks for.
pub(super) struct Backlog {
    held: usize,
    running: usize,
    /// Those in the asked state and of the asked caller.
    by_operation: BTreeMap<String, usize>,
    pub entries: Vec<Unfinished>,
}

impl Backlog {
    pub async fn read(visit: &Visit<'_>, query: &Query) -> Result<Self, Failure> {
        let (callers, is_for_all) =
            (callers::readings(&query.caller), query.caller.trim().is_empty());
        let add = |mut backlog: Self, entry: Unfinished| {
            let is_running = entry.state() == KeyState::Running;
            backlog.held += usize::from(entry.is_held());
            backlog.running += usize::from(is_running);
            let is_asked = if query.running { is_running } else { entry.is_held() };
            if is_asked && (is_for_all || callers::is_among(&callers, entry.caller())) {
                let operation = entry.operation().unwrap_or(NO_OPERATION);
                *backlog.by_operation.entry(operation.to_owned()).or_default() += 1;
                if query.operation.is_empty() || query.operation == operation {
                    backlog.entries.push(entry);
                }
            }
            ready(Ok(backlog))
        };
        let empty =
            Self { held: 0, running: 0, by_operation: BTreeMap::new(), entries: Vec::new() };
        let mut backlog = visit.desk().watched().try_fold(empty, add).await?;
        backlog.entries.sort_by_cached_key(position_of);
        Ok(backlog)
    }
}

#[derive(Template)]
#[template(path = "list.html")]
struct List<'a> {
    visit: &'a Visit<'a>,
    query: &'a Query,
    backlog: Backlog,
    tasks_due: u64,
    failing: Census,
    rows: Vec<Row>,
    form: Form,
    page: usize,
    pages: usize,
}

impl List<'_> {
    fn most_attempts(&self) -> u32 {
        self.failing.tasks.iter().map(Unfinished::attempt).max().unwrap_or(0)
    }

    fn link_to_page(&self, page: usize) -> String {
        Query { page: Some(page), ..self.query.clone() }.link()
    }

    fn link_to_operation(&self, operation: &str) -> String {
        Query { operation: operation.into(), page: None, ticked: false, ..self.query.clone() }
            .link()
    }

    fn link_to_other_ticks(&self) -> String {
        Query { ticked: !self.query.ticked, page: None, ..self.query.clone() }.link()
    }

    fn link_to_state(&self, running: bool) -> String {
        Query { running, operation: String::new(), page: None, ..self.query.clone() }.link()
    }
}

pub(super) async fn show(visit: &Visit<'_>, query: &Query) -> Result<HttpResponse, Failure> {
    let mut backlog = Backlog::read(visit, query).await?;
    let rows_a_page = if query.ticked { MOST_KEYS } else { ROWS_A_PAGE };
    let pages = backlog.entries.len().div_ceil(rows_a_page).max(1);
    let page = query.page.unwrap_or(1).clamp(1, pages);
    let shown = backlog.entries.drain(..).skip((page - 1) * rows_a_page).take(rows_a_page);
    let rows = shown.map(|entry| Row::of(entry, query)).collect();
    let tasks_due = if_kept(visit.desk().tasks_due().await)?;
    let failing = if_kept(visit.desk().failing(MOST_READ).await)?;
    let form = Form::new(visit, Action::Review, &Query { ticked: false, ..query.clone() }).await;
    Ok(html(
        StatusCode::OK,
        &List { visit, query, backlog, tasks_due, failing, rows, form, page, pages },
    ))
}

/// The key that follows a record in the list that led to it. After the last comes the list.
pub(super) async fn go_to_next(visit: &Visit<'_>, query: &Query) -> Result<HttpResponse, Failure> {
    let list = Query::from_link(&query.from);
    let mut entries = Backlog::read(visit, &list).await?.entries.into_iter();
    let next = entries.find(|entry| position_of(entry) > query.after);
    Ok(next
        .map_or(list.clone(), |entry| Query {
            label: query.label.clone(),
            ..Row::of(entry, &list).place
        })
        .redirect())
}
