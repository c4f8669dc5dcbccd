//! From an actix response to a stored one, and back.

use std::{future::poll_fn, io, panic::AssertUnwindSafe, pin::Pin};

use actix_web::{
    HttpResponse,
    body::{BodySize, BodyStream, BoxBody, MessageBody, SizedStream},
    http::{
        StatusCode,
        header::{CONTENT_TYPE, HeaderName, HeaderValue},
    },
    web::{Bytes, BytesMut},
};
use futures::{FutureExt, StreamExt, stream};
use idempotent_core::{
    Refusal, RefusalCode,
    adapter::{Response, refuse},
};
use tokio::time::Instant;

use crate::{header::IDEMPOTENT_REPLAYED, options::Keeping};

/// Reads the body within the limits. Returns the response to send, and the one to store.
pub(crate) async fn collect(response: HttpResponse, keeping: Keeping) -> (HttpResponse, Response) {
    let (head, body) = response.into_parts();
    let (body, whole) = match (body.size(), body.try_into_bytes()) {
        (BodySize::None, Ok(_)) => (BoxBody::new(actix_web::body::None::new()), Some(Bytes::new())),
        (_, Ok(bytes)) => (BoxBody::new(bytes.clone()), Some(bytes)),
        (_, Err(stream)) => collect_stream(stream, keeping).await,
    };
    let headers = || {
        let kept = head.headers().iter().filter(|(name, _)| is_kept(name, keeping));
        kept.map(|(name, value)| (name.as_str(), value.as_bytes()))
    };
    let status = head.status().as_u16();
    let stored = whole
        .map(|body| Response::new(status, headers(), Some(body)))
        .filter(|stored| stored.size() <= keeping.max_bytes)
        .unwrap_or_else(|| {
            tracing::warn!("a response was too large, too slow or broke off, and is not stored");
            Response::new(status, headers(), None).without_body()
        });
    (head.set_body(body), stored)
}

/// Leaves out what belongs to one connection, or to one browser.
fn is_kept(name: &HeaderName, keeping: Keeping) -> bool {
    match name.as_str() {
        "set-cookie" => keeping.cookies,
        "connection" | "keep-alive" | "transfer-encoding" | "upgrade" | "content-length" => false,
        _ => true,
    }
}

async fn collect_stream(mut body: BoxBody, keeping: Keeping) -> (BoxBody, Option<Bytes>) {
    let declared = match body.size() {
        BodySize::Sized(length) if length > keeping.max_bytes as u64 => return (body, None),
        BodySize::Sized(length) => Some(length),
        _ => None,
    };
    let (mut collected, start) = (BytesMut::new(), Instant::now());
    let read = async {
        // The timer alone would never stop a stream that is always ready.
        while collected.len() <= keeping.max_bytes && start.elapsed() < keeping.max_time {
            match poll_fn(|cx| Pin::new(&mut body).poll_next(cx)).await {
                Some(chunk) => collected.extend_from_slice(&chunk?),
                None => return Ok(true),
            }
        }
        Ok(false)
    };
    let read = AssertUnwindSafe(read).catch_unwind();
    let broke = |what| Err(io::Error::other(what).into());
    let rest = match tokio::time::timeout(keeping.max_time, read).await {
        Ok(Ok(Ok(true))) if declared.is_none_or(|length| length == collected.len() as u64) => {
            let whole = collected.freeze();
            return (BoxBody::new(whole.clone()), Some(whole));
        }
        Ok(Ok(Ok(true))) => broke("the body is not of its declared length"),
        Ok(Ok(Ok(false))) | Err(_) => Ok(body),
        Ok(Ok(Err(error))) => Err(error),
        Ok(Err(_)) => broke("the body's stream panicked"),
    };
    let rest = match rest {
        Ok(mut body) => stream::poll_fn(move |cx| Pin::new(&mut body).poll_next(cx)).left_stream(),
        // The pause lets actix flush what came before, ahead of closing the connection.
        Err(error) => tokio::task::yield_now().map(|()| Err(error)).into_stream().right_stream(),
    };
    let all = stream::iter([Ok(collected.freeze())]).chain(rest);
    let body = match declared {
        Some(length) => BoxBody::new(SizedStream::new(length, all)),
        None => BoxBody::new(BodyStream::new(all)),
    };
    (body, None)
}

pub(crate) fn replay(mut stored: Response) -> Result<HttpResponse, Refusal> {
    let body = stored.take_body()?;
    let build = || {
        let mut response =
            HttpResponse::with_body(StatusCode::from_u16(stored.status()).ok()?, body);
        for (name, value) in stored.headers() {
            let (name, value) = match (name, value) {
                ("content-type", b"application/json") => {
                    (CONTENT_TYPE, const { HeaderValue::from_static("application/json") })
                }
                _ => (name.parse().ok()?, HeaderValue::from_bytes(value).ok()?),
            };
            response.headers_mut().append(name, value);
        }
        Some(mark_replayed(response.map_into_boxed_body()))
    };
    build().ok_or_else(|| {
        let fix = io::Error::other("a stored header is invalid: `forget` the key");
        refuse::caused(RefusalCode::RecordUnreadable, fix)
    })
}

pub(crate) fn mark_replayed(mut response: HttpResponse) -> HttpResponse {
    response.headers_mut().insert(IDEMPOTENT_REPLAYED, const { HeaderValue::from_static("true") });
    response
}
