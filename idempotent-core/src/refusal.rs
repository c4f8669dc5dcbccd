//! Why work is not run, and what its client is told.

use std::{borrow::Cow, error::Error, fmt, sync::Arc, time::Duration};

/// Why a request was refused. [`as_str`](Self::as_str) is the `code` that clients see.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum RefusalCode {
    /// 400: the request has no key.
    KeyMissing,
    /// 400: the key is malformed, or there are two.
    KeyInvalid,
    /// 409: the first request with this key still runs.
    InProgress,
    /// 409: the key is held, because nobody knows whether its work was done.
    OutcomeUnknown,
    /// 409: the business key was used with a different request.
    BusinessKeyConflict,
    /// 410: the work was done, but its response could not be stored.
    ResponseUnavailable,
    /// 410: a person has stopped the task, so it has no result.
    Stopped,
    /// 413: the request is too large or too deep to fingerprint.
    RequestTooLarge,
    /// 422: the key was used with a different request.
    RequestMismatch,
    /// 422: the key was used with other credentials.
    CallerMismatch,
    /// 424: a step failed in an earlier attempt, which went on without it.
    StepFailed,
    /// 500: the service is set up wrongly. The log names the fix.
    NotConfigured,
    /// 500: the stored record cannot be read.
    RecordUnreadable,
    /// 503: the store did not answer in time, or the service is draining.
    StoreUnavailable,
    /// 504: the work took too long and was cancelled, so its outcome is unknown.
    TimedOut,
}

impl RefusalCode {
    /// The stable name, such as `key-missing`.
    pub const fn as_str(self) -> &'static str {
        self.facts().0
    }

    /// The HTTP status.
    pub const fn status(self) -> u16 {
        self.facts().1
    }

    const fn facts(self) -> (&'static str, u16, &'static str) {
        match self {
            Self::KeyMissing => {
                ("key-missing", 400, "Send an idempotency key, and the same key with every retry.")
            }
            Self::KeyInvalid => ("key-invalid", 400, "The idempotency key is malformed."),
            Self::InProgress => {
                ("in-progress", 409, "The first request is still running. Retry with the same key.")
            }
            Self::OutcomeUnknown => (
                "outcome-unknown",
                409,
                "An earlier attempt may or may not have taken effect. Do not send a new key: \
                 retry later with this one, or contact the service's support.",
            ),
            Self::BusinessKeyConflict => (
                "business-key-conflict",
                409,
                "This work was already submitted with different details. \
                 Look it up instead of submitting it again.",
            ),
            Self::ResponseUnavailable => (
                "response-unavailable",
                410,
                "The request was processed, but its response was not kept. \
                 Do not send it again: fetch the result instead.",
            ),
            Self::Stopped => (
                "stopped",
                410,
                "This work was stopped, and a part of it may be done. Contact the service's support.",
            ),
            Self::RequestTooLarge => ("request-too-large", 413, "Send a smaller request."),
            Self::RequestMismatch => (
                "request-mismatch",
                422,
                "This key was used with a different request. \
                 Retry with the original request, or use a new key for new work.",
            ),
            Self::CallerMismatch => (
                "caller-mismatch",
                422,
                "This key was used with other credentials. Retry with the original ones. \
                 Do not send a new key: the work may already be done.",
            ),
            Self::StepFailed => (
                "step-failed",
                424,
                "A part of this work failed in an earlier attempt, and will not be tried again.",
            ),
            Self::NotConfigured => (
                "not-configured",
                500,
                "The service cannot protect this request. Contact its support, and keep the key.",
            ),
            Self::RecordUnreadable => (
                "record-unreadable",
                500,
                "The record of this key cannot be read. \
                 Do not send a new key: contact the service's support.",
            ),
            Self::StoreUnavailable => (
                "store-unavailable",
                503,
                "The request cannot be protected just now. Retry with the same key.",
            ),
            Self::TimedOut => (
                "timed-out",
                504,
                "The work took too long, and may or may not have taken effect. \
                 Retry with the same key.",
            ),
        }
    }
}

impl fmt::Display for RefusalCode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

/// A decision not to run the work, or not to report it as done.
///
/// Its `Display` and accessors are fit for clients. Its [`source`](Error::source) and `Debug`
/// hold the cause, which is for the service's log only.
#[derive(Clone, Debug)]
pub struct Refusal {
    code: RefusalCode,
    /// Apart, because every result on a request's way has room for a refusal.
    more: Arc<More>,
}

#[derive(Debug, Default)]
struct More {
    /// `None` for the code's own.
    detail: Option<Cow<'static, str>>,
    original: Option<(u16, Option<Box<str>>)>,
    cause: Option<anyhow::Error>,
    erased: Option<u64>,
}

impl Refusal {
    #[cold]
    pub(crate) fn new(code: RefusalCode) -> Self {
        Self { code, more: Arc::default() }
    }

    #[cold]
    pub(crate) fn explained(code: RefusalCode, detail: impl Into<Cow<'static, str>>) -> Self {
        Self { code, more: Arc::new(More { detail: Some(detail.into()), ..More::default() }) }
    }

    #[cold]
    pub(crate) fn caused(code: RefusalCode, cause: impl Into<anyhow::Error>) -> Self {
        Self { code, more: Arc::new(More { cause: Some(cause.into()), ..More::default() }) }
    }

    #[cold]
    pub(crate) fn not_configured(fix: impl Into<String>) -> Self {
        Self::caused(RefusalCode::NotConfigured, anyhow::Error::msg(fix.into()))
    }

    pub(crate) fn only_on_the_old(setting: &str) -> Self {
        Self::not_configured(format!(
            "`{setting}` is set on the value that `moving_from` is given, of which only the store is \
             used: set the same on the new one"
        ))
    }

    pub(crate) fn draining() -> Self {
        let detail = "This server is shutting down. Retry with the same key.";
        Self::explained(RefusalCode::StoreUnavailable, detail)
    }

    pub(crate) fn response_unavailable(status: u16, location: Option<&str>) -> Self {
        let more = More { original: Some((status, location.map(Box::from))), ..More::default() };
        Self { code: RefusalCode::ResponseUnavailable, more: Arc::new(more) }
    }

    /// For an erasure that has changed this many records, and then failed.
    pub(crate) fn after_erasing(self, erased: u64) -> Self {
        let detail = format!(
            "The erasure stopped after {erased} of the caller's records, and others may be left. \
             Erasing again is safe."
        );
        let cause = self.cause().map(|cause| anyhow::anyhow!("{cause:#}"));
        let more =
            More { detail: Some(detail.into()), original: None, cause, erased: Some(erased) };
        Self { code: self.code, more: Arc::new(more) }
    }

    /// For an erasure that failed on its way, how many records it had erased.
    pub fn erased(&self) -> Option<u64> {
        self.more.erased
    }

    /// Why the request was refused.
    pub fn code(&self) -> RefusalCode {
        self.code
    }

    /// What the client should do about it.
    pub fn detail(&self) -> &str {
        self.more.detail.as_deref().unwrap_or(self.code.facts().2)
    }

    /// How long to wait, where the same request is likely to succeed soon.
    pub fn retry_after(&self) -> Option<Duration> {
        match self.code {
            RefusalCode::InProgress | RefusalCode::TimedOut => Some(Duration::from_secs(1)),
            // Polly's three retries then fit its limit of 30 s. A failover may take longer.
            RefusalCode::StoreUnavailable => Some(Duration::from_secs(5)),
            _ => None,
        }
    }

    /// For `response-unavailable`, the status of the first response.
    pub fn original_status(&self) -> Option<u16> {
        self.more.original.as_ref().map(|(status, _)| *status)
    }

    /// For `response-unavailable`, the `Location` of the first response.
    pub fn original_location(&self) -> Option<&str> {
        self.more.original.as_ref()?.1.as_deref()
    }

    pub(crate) fn cause(&self) -> Option<&anyhow::Error> {
        self.more.cause.as_ref()
    }
}

impl AsRef<Self> for Refusal {
    fn as_ref(&self) -> &Self {
        self
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.code, self.detail())
    }
}

impl Error for Refusal {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        self.cause().map(AsRef::as_ref)
    }
}
