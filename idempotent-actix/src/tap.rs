//! Sees a request's body on its way to the extractors, and reads what they leave.

use std::{
    cell::RefCell,
    future::poll_fn,
    pin::Pin,
    rc::Rc,
    task::{Context, Poll, ready},
};

use actix_web::{
    HttpRequest,
    dev::Payload,
    error::PayloadError,
    http::header::{CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE},
    web::{Bytes, BytesMut},
};
use futures::{Stream, StreamExt};
use idempotent_core::__private::BodyHasher;

/// A buffered body is handed on in pieces of the size that actix reads from a socket.
const PIECE_BYTES: usize = 32 << 10;

/// Why a body has no fingerprint.
pub(crate) enum BodyFault {
    TooLarge,
    /// Something outside took the body before the tap was in place.
    Taken,
    Broken(PayloadError),
}

#[derive(Clone)]
pub(crate) struct Tap(Rc<RefCell<State>>);

struct State {
    source: Payload,
    hasher: Option<BodyHasher>,
    read: usize,
    broken: bool,
    /// What was read for the fingerprint, and has yet to reach the handler.
    unread: BytesMut,
}

impl Tap {
    /// Puts a tap in the payload's place.
    pub fn install(request: &HttpRequest, payload: &mut Payload) -> Self {
        let header = |name| request.headers().get(name).map(|value| value.as_bytes());
        let tap = Self(Rc::new(RefCell::new(State {
            source: payload.take(),
            hasher: Some(BodyHasher::new(header(CONTENT_TYPE), header(CONTENT_ENCODING))),
            read: 0,
            broken: false,
            unread: BytesMut::new(),
        })));
        if !matches!(tap.0.borrow().source, Payload::None) {
            *payload = Payload::Stream { payload: Box::pin(tap.clone()) };
        }
        tap
    }

    /// Reads the rest of the body, keeping at most `limit` bytes of it for the handler.
    pub async fn finish(
        self,
        request: &HttpRequest,
        limit: usize,
    ) -> Result<BodyHasher, BodyFault> {
        poll_fn(|cx| {
            let state = &mut *self.0.borrow_mut();
            if !matches!(state.source, Payload::None)
                && declared_length(request).saturating_sub(state.read) > limit - state.unread.len()
            {
                return Poll::Ready(Err(BodyFault::TooLarge));
            }
            while let Some(chunk) = ready!(state.poll_source(cx)) {
                let chunk = chunk.map_err(BodyFault::Broken)?;
                if chunk.len() > limit - state.unread.len() {
                    return Poll::Ready(Err(BodyFault::TooLarge));
                }
                state.unread.extend_from_slice(&chunk);
            }
            if state.read == 0 && !state.broken && declared_length(request) > 0 {
                return Poll::Ready(Err(BodyFault::Taken));
            }
            // An extractor such as `Option<Json<_>>` may have swallowed the error.
            let hasher = state.hasher.take().filter(|_| !state.broken);
            Poll::Ready(hasher.ok_or(BodyFault::Broken(PayloadError::Incomplete(None))))
        })
        .await
    }
}

fn declared_length(request: &HttpRequest) -> usize {
    let length = request.headers().get(CONTENT_LENGTH);
    length.and_then(|value| value.to_str().ok()?.parse().ok()).unwrap_or(0)
}

impl State {
    fn poll_source(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Bytes, PayloadError>>> {
        let item = ready!(self.source.poll_next_unpin(cx));
        if let (Some(Ok(chunk)), Some(hasher)) = (&item, &mut self.hasher) {
            self.read = self.read.saturating_add(chunk.len());
            hasher.update(chunk);
        } else {
            self.broken |= item.is_some();
            self.source = Payload::None;
        }
        Poll::Ready(item)
    }
}

impl Stream for Tap {
    type Item = Result<Bytes, PayloadError>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let mut state = self.0.borrow_mut();
        match state.unread.len().min(PIECE_BYTES) {
            0 => state.poll_source(cx),
            length => Poll::Ready(Some(Ok(state.unread.split_to(length).freeze()))),
        }
    }
}
