//! A list as CSV, with what is needed to ask a provider about each key.

use std::collections::BTreeSet;

use actix_web::HttpResponse;
use idempotent_core::Unfinished;

use super::{
    failure::Failure,
    lines,
    list::Backlog,
    page::{Query, Visit},
    row::{Row, shown},
    sheet,
};

const COLUMNS: &str =
    "outcome record operation caller key note state attempt last_step last_error started";
/// They follow the references. The last two are for a person to fill in, and must stay the last.
const LAST_COLUMNS: &str = "last_attempt warning end status body";

pub(super) async fn download(visit: &Visit<'_>, query: &Query) -> Result<HttpResponse, Failure> {
    let entries = Backlog::read(visit, query).await?.entries;
    let labels_of =
        |entry: &Unfinished| visit.labels(entry.operation().unwrap_or_default(), &query.label);
    let labels = BTreeSet::from_iter(entries.iter().flat_map(labels_of));
    let names = |columns: &'static str| columns.split(' ').map(String::from);
    let references = labels.iter().map(|label| format!("reference:{label}"));
    let head = Vec::from_iter(names(COLUMNS).chain(references).chain(names(LAST_COLUMNS)));

    let line = |entry: Unfinished| {
        let own = labels_of(&entry);
        let reference = |label| entry.derived_key(label).filter(|_| own.contains(&label));
        let references =
            Vec::from_iter(labels.iter().map(|label| reference(label).unwrap_or_default()));
        let (caller, row) = (entry.caller().map(shown).unwrap_or_default(), Row::of(entry, query));
        let [started, last_attempt] = [row.started(), row.last_attempt()]
            .map(|time| time.map(|it| it.exact).unwrap_or_default());
        let warning =
            if row.is_young() { "tried just now: a charge may be on its way" } else { "" };
        let first = [
            row.mark(),
            row.name.clone(),
            row.operation.clone(),
            caller,
            row.key.clone(),
            row.note.clone(),
            row.state.name(),
            row.attempt.to_string(),
            row.steps.last().cloned().unwrap_or_default(),
            row.last_error().to_owned(),
            started,
        ];
        let end = lines::end_of(&row.mark());
        let last = [last_attempt, warning.to_owned(), end, String::new(), String::new()];
        [&first[..], &references, &last].concat()
    };
    Ok(sheet::download("held.csv", [head].into_iter().chain(entries.into_iter().map(line))))
}
