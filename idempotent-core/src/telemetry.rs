//! Spans, events and metrics. Every label is from a bounded set, and no key, credential or body is
//! ever recorded: a record is known by its hashed name.

use tracing::{Level, Span, field::Empty, level_filters::LevelFilter};

use crate::{Refusal, request::Identity, store::RecordId};

/// Without a subscriber, `tracing` would hand each field and each poll to the `log` crate.
pub(crate) fn if_wanted(span: impl FnOnce() -> Span) -> Span {
    if LevelFilter::current() < Level::INFO { Span::none() } else { span() }
}

/// The span around one request or job, and how it was answered.
#[derive(Clone)]
pub struct Trace {
    /// The work runs inside it.
    pub span: Span,
}

impl Trace {
    /// For a request or a job. `identity` is `None` if it has no key, or was refused before it had one.
    pub fn start(identity: Option<&Identity>) -> Self {
        let id = identity.map(|identity| &identity.key.id);
        let (operation, record) = (id.map(RecordId::operation), id.map(tracing::field::debug));
        let span =
            if_wanted(|| tracing::info_span!("idempotent", operation, record, outcome = Empty));
        Self { span }
    }

    /// For an attempt at a task. The span of its submit has the same record.
    pub(crate) fn of_task(id: &RecordId, attempt: u32) -> Self {
        let span = if_wanted(
            || tracing::info_span!(parent: None, "task", operation = id.operation(), record = ?id, attempt),
        );
        Self { span }
    }

    /// Notes how the request or job was answered.
    pub fn answered(&self, outcome: &'static str) {
        self.span.record("outcome", outcome);
        tracing::debug!(parent: &self.span, outcome, "answered");
        count("idempotent_requests_total", "outcome", outcome);
    }

    /// Notes a refusal, and logs the cause that its client is not told.
    pub fn refused(&self, refusal: &Refusal) {
        let code = refusal.code().as_str();
        if let Some(cause) = refusal.cause() {
            tracing::error!(parent: &self.span, code, cause = format!("{cause:#}"), "refused");
        }
        self.answered(code);
    }
}

#[cfg(feature = "metrics")]
pub(crate) use self::enabled::{
    count, count_run, describe, measure_record, start_counters, time_store_call,
};

#[cfg(feature = "metrics")]
mod enabled {
    use std::{collections::BTreeSet, sync::Arc};

    use metrics::{describe_counter, describe_gauge, describe_histogram};
    use parking_lot::RwLock;

    const MOST_OPERATIONS: usize = 200;

    /// A client chooses its method, and a service may make up its jobs' names.
    fn label_for(operation: &str) -> Arc<str> {
        static KNOWN: RwLock<BTreeSet<Arc<str>>> = RwLock::new(BTreeSet::new());
        let is_odd = |(method, pattern): (&str, &str)| {
            pattern.starts_with(['/', '*'])
                && !["POST", "PUT", "PATCH", "DELETE", "GET"].contains(&method)
        };
        let operation =
            if operation.split_once(' ').is_some_and(is_odd) { "other" } else { operation };
        if let Some(known) = KNOWN.read().get(operation) {
            return known.clone();
        }
        let mut known = KNOWN.write();
        let label =
            Arc::<str>::from(if known.len() < MOST_OPERATIONS { operation } else { "other" });
        known.insert(label.clone());
        label
    }

    pub fn count_run(operation: &str, result: &'static str) {
        let operation = label_for(operation);
        metrics::counter!("idempotent_runs_total", "operation" => operation, "result" => result)
            .increment(1);
    }

    /// Gives each metric its help text. None has a unit, which an exporter may add to its name.
    pub fn describe() {
        describe_counter!(
            "idempotent_requests_total",
            "Requests and jobs, by how they were answered."
        );
        describe_counter!("idempotent_runs_total", "Runs of handlers, jobs and tasks, by result.");
        describe_counter!(
            "idempotent_lost_leases_total",
            "Leases that were lost. Unless at the start, work may have run twice."
        );
        describe_counter!("idempotent_unprotected_runs_total", "Runs that had no record.");
        describe_counter!(
            "idempotent_dropped_writes_total",
            "Writes to the store that were given up."
        );
        describe_gauge!("idempotent_held_keys", "Keys and tasks that wait for a person.");
        describe_gauge!(
            "idempotent_oldest_held_seconds",
            "Time since the oldest held work started."
        );
        describe_gauge!("idempotent_tasks_due", "Tasks that could start now.");
        describe_gauge!("idempotent_store_up", "1 if the store takes a claim from this server.");
        describe_gauge!("idempotent_info", "Always 1, with the library's version.");
        describe_histogram!("idempotent_store_seconds", "Time that a call to the store took.");
        describe_histogram!(
            "idempotent_record_bytes",
            "Size of a stored result, before compression."
        );
    }

    /// An alert sees a counter's first rise only if it has been 0.
    pub fn start_counters() {
        let all: [(_, _, &[&'static str]); 4] = [
            (
                "idempotent_lost_leases_total",
                "at",
                &["start", "renew", "step", "recover", "save", "commit"],
            ),
            ("idempotent_dropped_writes_total", "reason", &["store", "backlog"]),
            ("idempotent_unprotected_runs_total", "reason", &["store-error"]),
            (
                "idempotent_requests_total",
                "outcome",
                &["store-unavailable", "not-configured", "record-unreadable"],
            ),
        ];
        for (name, label, values) in all {
            values.iter().for_each(|&value| metrics::counter!(name, label => value).increment(0));
        }
    }

    pub fn count(name: &'static str, label: &'static str, value: &'static str) {
        metrics::counter!(name, label => value).increment(1);
    }

    pub fn measure_record(bytes: usize) {
        metrics::histogram!("idempotent_record_bytes").record(bytes as f64);
    }

    /// Starts a timer, and returns the function that stops it.
    pub fn time_store_call(call: &'static str) -> impl FnOnce(bool) {
        let start = std::time::Instant::now();
        move |ok| {
            let result = if ok { "ok" } else { "error" };
            metrics::histogram!("idempotent_store_seconds", "call" => call, "result" => result)
                .record(start.elapsed());
        }
    }
}

#[cfg(not(feature = "metrics"))]
pub(crate) use self::disabled::{count, count_run, measure_record, time_store_call};

#[cfg(not(feature = "metrics"))]
mod disabled {
    pub fn count(_: &str, _: &str, _: &str) {}

    pub fn count_run(_: &str, _: &str) {}

    pub fn measure_record(_: usize) {}

    pub fn time_store_call(_: &str) -> impl FnOnce(bool) {
        |_| {}
    }
}
