//! What the other service answered.

use std::{fmt, time::Duration};

use actix_web::{
    http::header::{CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue, LOCATION, RETRY_AFTER},
    web::Bytes,
};
use serde::{Deserialize, de::DeserializeOwned};

use crate::header::{IDEMPOTENT_OUTCOME, IDEMPOTENT_REPLAYED};

/// A whole response.
#[derive(Clone)]
pub struct Answer {
    status: u16,
    headers: HeaderMap,
    body: Bytes,
}

/// The members of a refusal that say what to do next.
#[derive(Deserialize)]
pub(super) struct Problem {
    pub code: String,
    pub original_status: Option<u16>,
    pub location: Option<String>,
}

impl Answer {
    /// For [`Call::send_with`](super::Call::send_with). `headers` may be a reference to any client's map.
    pub fn new(
        status: u16,
        headers: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<[u8]>)>,
        body: impl Into<Bytes>,
    ) -> Self {
        let mut map = HeaderMap::new();
        for (name, value) in headers {
            let header =
                (HeaderName::try_from(name.as_ref()), HeaderValue::from_bytes(value.as_ref()));
            if let (Ok(name), Ok(value)) = header {
                map.append(name, value);
            }
        }
        Self { status, headers: map, body: body.into() }
    }

    /// Its status.
    pub fn status(&self) -> u16 {
        self.status
    }

    /// Its headers.
    pub fn headers(&self) -> &HeaderMap {
        &self.headers
    }

    /// Its body. That is empty if the other service did the work and did not keep its answer.
    pub fn body(&self) -> &Bytes {
        &self.body
    }

    /// Its body, read as JSON.
    ///
    /// # Errors
    /// If it is not a `T`.
    pub fn json<T: DeserializeOwned>(&self) -> serde_json::Result<T> {
        serde_json::from_slice(&self.body)
    }

    pub(super) fn is_replay(&self) -> bool {
        self.headers.get(IDEMPOTENT_REPLAYED).is_some_and(|value| value == "true")
    }

    pub(super) fn has_outcome(&self, outcome: HeaderValue) -> bool {
        self.headers.get(IDEMPOTENT_OUTCOME) == Some(&outcome)
    }

    pub(super) fn retry_after(&self) -> Option<Duration> {
        Some(Duration::from_secs(self.headers.get(RETRY_AFTER)?.to_str().ok()?.parse().ok()?))
    }

    pub(super) fn problem(&self) -> Option<Problem> {
        let kind = self.headers.get(CONTENT_TYPE)?.as_bytes().to_ascii_lowercase();
        if kind.starts_with(b"application/problem+json") { self.json().ok() } else { None }
    }

    /// As much as a `response-unavailable` tells of the first response.
    pub(super) fn original(status: u16, location: Option<String>) -> Self {
        Self::new(status, location.map(|location| (LOCATION, location)), Bytes::new())
    }
}

impl fmt::Debug for Answer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Answer").field("status", &self.status).finish_non_exhaustive()
    }
}
