//! Spans, events and metrics. Every label is a fixed word, and no key, credential or body is
//! ever recorded: a record is known by its hashed name.

use tracing::{Level, Span, field::Empty, level_filters::LevelFilter};

use crate::{Refusal, store::RecordId};

/// The span around one request or job, and how it was answered.
#[derive(Clone)]
pub struct Trace(pub Span);

impl Trace {
    /// The engine fills in its fields.
    pub fn start() -> Self {
        // Without a subscriber, `tracing` would hand each field and each poll to the `log` crate.
        if LevelFilter::current() < Level::INFO {
            return Self(Span::none());
        }
        Self(tracing::info_span!("idempotent", operation = Empty, record = Empty, outcome = Empty))
    }

    /// For an attempt at a task. It follows from the span of its submit, which has the same record.
    pub(crate) fn of_task(id: &RecordId, attempt: u32, submit: &Span) -> Self {
        let span = tracing::info_span!(parent: None, "task", operation = id.operation(), record = ?id, attempt);
        span.follows_from(submit);
        Self(span)
    }

    /// Notes how the request or job was answered.
    pub fn answered(&self, outcome: &'static str) {
        self.0.record("outcome", outcome);
        tracing::debug!(parent: &self.0, outcome, "answered");
        count("idempotent_requests_total", "outcome", outcome);
    }

    /// Notes a refusal, and logs the cause that its client is not told.
    pub fn refused(&self, refusal: &Refusal) {
        let code = refusal.code().as_str();
        if let Some(cause) = refusal.cause() {
            tracing::error!(parent: &self.0, code, cause = format!("{cause:#}"), "refused");
        }
        self.answered(code);
    }
}

#[cfg(feature = "metrics")]
pub(crate) use self::enabled::{count, measure_record, time_store_call};

#[cfg(feature = "metrics")]
mod enabled {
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
pub(crate) use self::disabled::{count, measure_record, time_store_call};

#[cfg(not(feature = "metrics"))]
mod disabled {
    pub fn count(_: &str, _: &str, _: &str) {}

    pub fn measure_record(_: usize) {}

    pub fn time_store_call(_: &str) -> impl FnOnce(bool) {
        |_| {}
    }
}
