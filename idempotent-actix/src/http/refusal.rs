//! A refusal as an HTTP response.

use std::{error::Error, fmt, sync::Arc, time::Duration};

use actix_web::{
    HttpResponse, ResponseError,
    body::MessageBody,
    http::{StatusCode, header},
    web::Bytes,
};
use idempotent_core::RefusalCode;
use idempotent_core::adapter::refuse;
use serde_json::json;

use crate::{
    detach::is_inside_running_work,
    header::{DECLINED, IDEMPOTENT_OUTCOME, UNKNOWN},
};

/// A decision not to run a handler, or not to report it as done.
///
/// As a `ResponseError` it is an RFC 9457 `application/problem+json` response. Its `Display` and
/// accessors are fit for clients; its [`source`](Error::source) and `Debug` are for the log only.
#[derive(Clone, Debug)]
pub struct Refusal {
    pub(crate) inner: idempotent_core::Refusal,
    /// Whether it refuses a call that running work made, and not the client's own request.
    is_for_service: bool,
    /// What the service's hook made of it, where actix renders it without the request.
    rendered: Option<Arc<Rendered>>,
}

type Rendered = (StatusCode, Vec<(header::HeaderName, header::HeaderValue)>, Bytes);

/// Marks the response of a refusal that cut a handler short, also where the handler's own error type
/// has passed that on.
pub(crate) struct Interruption;

/// Why a request gets neither its handler's response nor a replay.
pub(crate) enum Stop {
    Refused(Refusal),
    /// The body broke off.
    Failed(actix_web::Error),
}

impl<T: Into<Refusal>> From<T> for Stop {
    #[cold]
    fn from(refusal: T) -> Self {
        Self::Refused(refusal.into())
    }
}

impl Refusal {
    /// Why the request was refused.
    pub fn code(&self) -> RefusalCode {
        self.inner.code()
    }

    /// What the client should do about it.
    pub fn detail(&self) -> &str {
        self.inner.detail()
    }

    /// How long to wait, where the same request is likely to succeed soon.
    pub fn retry_after(&self) -> Option<Duration> {
        self.inner.retry_after()
    }

    /// For `response-unavailable`, the status of the first response.
    pub fn original_status(&self) -> Option<StatusCode> {
        StatusCode::from_u16(self.inner.original_status()?).ok()
    }

    /// For `response-unavailable`, the `Location` of the first response.
    pub fn original_location(&self) -> Option<&str> {
        self.inner.original_location()
    }

    /// For an erasure that failed on its way, how many records it had erased.
    pub fn erased(&self) -> Option<u64> {
        self.inner.erased()
    }

    /// One that is about the client's own request, even if running work is given it.
    pub(crate) fn of_request(inner: idempotent_core::Refusal) -> Self {
        Self { inner, is_for_service: false, rendered: None }
    }

    pub(crate) fn rendered_as(mut self, response: HttpResponse) -> Self {
        let (head, body) = response.into_parts();
        let headers = head.headers().clone().into_iter().collect();
        self.rendered =
            body.try_into_bytes().ok().map(|body| Arc::new((head.status(), headers, body)));
        self
    }

    /// Whether a handler that passes it on was cut short. A failed step is part of its work.
    pub(crate) fn interrupts(&self) -> bool {
        self.code() != RefusalCode::StepFailed
    }

    /// What a client is told in its place, if it would blame the client for a key that the service
    /// chose. The client would be told to use a new key, and so have the work done again.
    pub(crate) fn for_client(&self) -> Option<Self> {
        let fix = "the handler gave a task or a job a key that has another input: make the key with \
                   `derived_key`, or keep what changes between attempts out of the input";
        (self.is_for_service && self.code() == RefusalCode::RequestMismatch)
            .then(|| refuse::not_configured(fix).into())
    }

    pub(crate) fn is_rendered(&self) -> bool {
        self.rendered.is_some()
    }

    /// Whether it stopped a malformed request before any record was read or any work began.
    pub(crate) fn is_of_malformed_request(&self) -> bool {
        use RefusalCode::{KeyInvalid, KeyMissing, RequestTooLarge};
        !self.is_for_service && matches!(self.code(), KeyMissing | KeyInvalid | RequestTooLarge)
    }

    /// Adds what a client must know, however the refusal is rendered: whether the work may have been
    /// done, and when to retry, unless the response says that.
    pub(crate) fn with_headers(&self, mut response: HttpResponse) -> HttpResponse {
        let outcome = if self.is_of_malformed_request() { DECLINED } else { UNKNOWN };
        response.headers_mut().insert(IDEMPOTENT_OUTCOME, outcome);
        if self.is_for_service && self.interrupts() {
            response.extensions_mut().insert(Interruption);
        }
        if let Some(wait) = self.retry_after()
            && !response.headers().contains_key(header::RETRY_AFTER)
        {
            response.headers_mut().insert(header::RETRY_AFTER, wait.as_secs().into());
        }
        response
    }
}

impl From<idempotent_core::Refusal> for Refusal {
    #[cold]
    fn from(refusal: idempotent_core::Refusal) -> Self {
        Self { inner: refusal, is_for_service: is_inside_running_work(), rendered: None }
    }
}

impl AsRef<idempotent_core::Refusal> for Refusal {
    fn as_ref(&self) -> &idempotent_core::Refusal {
        &self.inner
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.fmt(f)
    }
}

impl Error for Refusal {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        self.inner.source()
    }
}

impl ResponseError for Refusal {
    fn status_code(&self) -> StatusCode {
        let code = self.for_client().map_or(self.code(), |it| it.code());
        StatusCode::from_u16(code.status()).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR)
    }

    fn error_response(&self) -> HttpResponse {
        if let Some(refusal) = self.for_client() {
            // The handler's own error type may be what renders it, and then nothing else logs it.
            tracing::error!(cause = refusal.source().map(ToString::to_string), "not-configured");
            return refusal.error_response();
        }
        if let Some((status, headers, body)) = self.rendered.as_deref().cloned() {
            let mut response = HttpResponse::build(status);
            for header in headers {
                response.append_header(header);
            }
            return response.body(body);
        }
        let status = self.status_code();
        let mut problem = json!({
            "type": "about:blank",
            "title": status.canonical_reason(),
            "status": status.as_u16(),
            "code": self.code().as_str(),
            "detail": self.detail(),
        });
        if let Some(original) = self.inner.original_status() {
            problem["original_status"] = original.into();
        }
        if let Some(location) = self.original_location() {
            problem["location"] = location.into();
        }
        let mut response = HttpResponse::build(status);
        self.with_headers(response.content_type("application/problem+json").json(problem))
    }
}
