//! A list as CSV, with what is needed to ask a provider about each key.

use std::collections::BTreeSet;

use actix_web::{HttpResponse, http::header};

use super::{
    failure::Failure,
    list::Backlog,
    page::{Query, Visit},
    row::{Row, shown},
};

const COLUMNS: [&str; 11] = [
    "outcome",
    "record",
    "operation",
    "caller",
    "key",
    "note",
    "state",
    "attempt",
    "last_step",
    "last_error",
    "started",
];

/// A spreadsheet would run a cell that starts like a formula, and round one that is a long number.
fn cell(text: &str) -> String {
    let is_formula = text.trim_start().starts_with(['=', '+', '-', '@', '＝', '＋', '－', '＠'])
        || text.starts_with(['\t', '\r', '\n']);
    let is_number = text.parse::<f64>().is_ok();
    let would_change = is_number && !text.parse::<u32>().is_ok_and(|it| it.to_string() == text);
    format!(
        "\"{}{}\"",
        if is_formula || would_change { "'" } else { "" },
        text.replace('"', "\"\"")
    )
}

fn line(cells: impl IntoIterator<Item = String>) -> String {
    Vec::from_iter(cells.into_iter().map(|text| cell(&text))).join(",") + "\r\n"
}

pub(super) async fn download(visit: &Visit<'_>, query: &Query) -> Result<HttpResponse, Failure> {
    let entries = Backlog::read(visit, query).await?.entries;
    let labels_of =
        |operation: Option<&str>| visit.labels(operation.unwrap_or_default(), &query.label);
    let labels = BTreeSet::from_iter(entries.iter().flat_map(|it| labels_of(it.operation())));
    // The mark tells a spreadsheet that this is UTF-8.
    let mut csv = String::from('\u{FEFF}');
    csv += &line(
        COLUMNS
            .map(String::from)
            .into_iter()
            .chain(labels.iter().map(|it| format!("reference:{it}"))),
    );
    for entry in entries {
        let own = labels_of(entry.operation());
        let reference = |label: &&str| {
            entry.derived_key(label).filter(|_| own.contains(label)).unwrap_or_default()
        };
        let (references, caller) =
            (Vec::from_iter(labels.iter().map(reference)), entry.caller().map(shown));
        let mut row = Row::of(entry, query);
        let (mark, state, attempt) =
            (row.mark(), row.state.to_lowercase(), row.attempt.to_string());
        let (step, started) = (
            row.steps.pop().unwrap_or_default(),
            row.started.map(|it| it.exact).unwrap_or_default(),
        );
        let cells = [
            mark,
            row.name,
            row.operation,
            caller.unwrap_or_default(),
            row.key,
            row.note,
            state,
            attempt,
            step,
            row.last_error,
            started,
        ];
        csv += &line(cells.into_iter().chain(references));
    }
    let as_file = (header::CONTENT_DISPOSITION, "attachment; filename=\"held.csv\"");
    Ok(HttpResponse::Ok().content_type("text/csv; charset=utf-8").insert_header(as_file).body(csv))
}
