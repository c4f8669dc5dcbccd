//! The tasks that have not ended: how many there are of each name and state, and trying them now.

use std::collections::{BTreeMap, HashSet};

use actix_web::{HttpResponse, http::StatusCode};
use askama::Template;
use idempotent_core::{
    Outcome,
    adapter::{Census, Desk},
};
use serde::{Deserialize, Serialize};

use super::{
    failure::Failure,
    form::{Action, Form},
    list::{Backlog, MOST_READ},
    once::{self, Report},
    page::{Query, View, Visit, html},
    row::{Row, State, position_of, wait_of},
    settle::changed,
};

const ROWS_A_PAGE: usize = 50;

/// The tasks of one name and state that wait for the same thing.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Group {
    state: State,
    name: String,
    wait: String,
}

impl Group {
    fn link(&self) -> String {
        Query { operation: self.name.clone(), only: self.state.name(), ..Query::of(View::Tasks) }
            .link()
    }
}

/// How many tasks were brought forward.
#[derive(Deserialize, Serialize)]
struct Retried(u64);

impl Report for Retried {
    const NAME: &str = "retry";
}

#[derive(Template)]
#[template(path = "tasks.html")]
struct Tasks<'a> {
    visit: &'a Visit<'a>,
    query: &'a Query,
    due: u64,
    groups: BTreeMap<Group, usize>,
    /// Whether there were too many to read.
    is_cut_short: bool,
    unreadable: usize,
    /// How many of those that the filter shows are retrying.
    retrying: usize,
    retried: Option<Retried>,
    form: Form,
    rows: Vec<Row>,
    more: Option<String>,
}

/// Those that need a person come first, then those that fail, and within each the oldest.
pub(super) async fn show(visit: &Visit<'_>, query: &Query) -> Result<HttpResponse, Failure> {
    let Census { tasks: others, unreadable, is_cut_short } = visit.desk().tasks(MOST_READ).await?;
    let held = Backlog::read(visit, &Query::default()).await?.entries;
    let failing = visit.desk().failing(MOST_READ).await?.tasks;
    let mut tasks = Vec::from_iter(held.into_iter().chain(failing).chain(others));
    let mut seen = HashSet::new();
    tasks.retain(|task| task.is_task() && seen.insert(task.name().to_owned()));

    let mut groups = BTreeMap::new();
    for task in &tasks {
        let name = task.operation().unwrap_or_default().to_owned();
        *groups.entry(Group { state: State::of(task), name, wait: wait_of(task) }).or_default() +=
            1;
    }
    tasks.retain(|task| {
        (query.operation.is_empty() || task.operation() == Some(&query.operation))
            && (query.only.is_empty() || query.only.eq_ignore_ascii_case(&State::of(task).name()))
    });
    tasks.sort_by_cached_key(|task| (State::of(task), position_of(task)));
    let retrying = tasks.iter().filter(|task| State::of(task) == State::Retrying).count();

    let list = Query { done: String::new(), ..query.clone() };
    let (pages, page) = (tasks.len().div_ceil(ROWS_A_PAGE).max(1), query.page.unwrap_or(1));
    let more = (page < pages).then(|| Query { page: Some(page + 1), ..list.clone() }.link());
    let shown = tasks.into_iter().skip((page.clamp(1, pages) - 1) * ROWS_A_PAGE).take(ROWS_A_PAGE);
    let rows = shown.map(|task| Row::of(task, &list)).collect();
    let (due, retried) = (visit.desk().tasks_due().await?, once::report(visit, &query.done).await?);
    let form = Form::new(visit, Action::RetryAll, &list).await;
    let page = Tasks {
        visit,
        query,
        due,
        groups,
        is_cut_short,
        unreadable,
        retrying,
        retried,
        form,
        rows,
        more,
    };
    Ok(html(StatusCode::OK, &page))
}

pub(super) async fn retry_one(visit: &Visit<'_>, form: &Form) -> Result<HttpResponse, Failure> {
    let place = Query::from_link(&form.place);
    match Desk::of(&visit.acting(&form.why)).retry_now(&place.lookup()).await? {
        Some(done) => Ok(Query { done, ..place }.redirect()),
        None => Err(changed(visit, &place, "").await),
    }
}

pub(super) async fn retry_all(visit: &Visit<'_>, form: &Form) -> Result<HttpResponse, Failure> {
    let (list, acting) = (Query::from_link(&form.place), visit.acting(&form.why));
    let name = Some(&*list.operation).filter(|name| !name.is_empty());
    let retry = async { Desk::of(&acting).retry_all_now(name).await.map(Retried) };
    match once::run(visit, form, retry).await {
        Outcome::Failed(refusal) | Outcome::Refused(refusal) => Err(refusal.into()),
        _ => Ok(Query { done: form.once.clone(), ..list.clone() }.redirect()),
    }
}
