//! The key in a request's headers.

use actix_web::{HttpRequest, http::header::HeaderName};
use idempotent_core::{
    Refusal, RefusalCode,
    adapter::{refuse, request::Key},
};

use crate::header::KEY_HEADERS;

static DEFAULT_KEY_HEADERS: [HeaderName; 3] = KEY_HEADERS;

pub(crate) fn header_named(name: Option<&str>) -> Result<Option<HeaderName>, Refusal> {
    let name = name.map(HeaderName::try_from).transpose();
    name.map_err(|_| refuse::not_configured("`header` must be a valid header name"))
}

pub(crate) fn from_headers(
    request: &HttpRequest,
    only: Option<&str>,
) -> Result<Option<Key>, Refusal> {
    let custom = header_named(only)?;
    let names = if custom.is_some() { custom.as_slice() } else { &DEFAULT_KEY_HEADERS };
    Key::from_headers(names.iter().flat_map(|name| {
        request.headers().get_all(name).map(move |value| (name.as_str(), value.as_bytes()))
    }))
}

pub(crate) fn missing(header: Option<&str>, is_own_key: bool) -> Refusal {
    let place = match header {
        _ if is_own_key => "the request's id field".to_owned(),
        Some(name) => format!("the {name} header"),
        None => "the Idempotency-Key or Idempotence-Key header".to_owned(),
    };
    let detail = format!("Send a new GUID in {place}, and the same one with every retry.");
    refuse::explained(RefusalCode::KeyMissing, detail)
}
