use std::{error::Error, fmt, time::Duration};

use actix_web::{
    HttpResponse, ResponseError,
    http::{StatusCode, header},
};
use idempotent_core::{__private::caused, RefusalCode};
use serde_json::json;

/// A decision not to run a handler, or not to report it as done.
///
/// As a `ResponseError` it is an RFC 9457 `application/problem+json` response. Its `Display` and
/// accessors are fit for clients; its [`source`](Error::source) and `Debug` are for the log only.
#[derive(Clone, Debug)]
pub struct Refusal(pub(crate) idempotent_core::Refusal);

impl Refusal {
    /// Why the request was refused.
    pub fn code(&self) -> RefusalCode {
        self.0.code()
    }

    /// What the client should do about it.
    pub fn detail(&self) -> &str {
        self.0.detail()
    }

    /// How long to wait, where the same request is likely to succeed soon.
    pub fn retry_after(&self) -> Option<Duration> {
        self.0.retry_after()
    }

    /// For `response-unavailable`, the status of the first response.
    pub fn original_status(&self) -> Option<StatusCode> {
        StatusCode::from_u16(self.0.original_status()?).ok()
    }

    /// For `response-unavailable`, the `Location` of the first response.
    pub fn original_location(&self) -> Option<&str> {
        self.0.original_location()
    }

    /// Gives a response `Retry-After`, where this refusal has one and the response has none.
    pub(crate) fn with_retry_after(&self, mut response: HttpResponse) -> HttpResponse {
        if let Some(wait) = self.retry_after()
            && !response.headers().contains_key(header::RETRY_AFTER)
        {
            response.headers_mut().insert(header::RETRY_AFTER, wait.as_secs().into());
        }
        response
    }
}

pub(crate) fn not_configured(fix: &str) -> Refusal {
    Refusal(caused(RefusalCode::NotConfigured, fix))
}

impl From<idempotent_core::Refusal> for Refusal {
    fn from(refusal: idempotent_core::Refusal) -> Self {
        Self(refusal)
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl Error for Refusal {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        self.0.source()
    }
}

impl ResponseError for Refusal {
    fn status_code(&self) -> StatusCode {
        StatusCode::from_u16(self.code().status()).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR)
    }

    fn error_response(&self) -> HttpResponse {
        let status = self.status_code();
        let mut problem = json!({
            "type": "about:blank",
            "title": status.canonical_reason(),
            "status": status.as_u16(),
            "code": self.code().as_str(),
            "detail": self.detail(),
        });
        if let Some(original) = self.0.original_status() {
            problem["original_status"] = original.into();
        }
        if let Some(location) = self.original_location() {
            problem["location"] = location.into();
        }
        let mut response = HttpResponse::build(status);
        self.with_retry_after(response.content_type("application/problem+json").json(problem))
    }
}
