//! Sees a request's body on its way to the extractors, and reads what they leave.

use std::{
    cell::RefCell,
    future::poll_fn,
    io,
    pin::Pin,
    rc::Rc,
    task::{Context, Poll},
};

use actix_web::{
    HttpRequest,
    dev::Payload,
    error::PayloadError,
    http::header::{CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE},
    web::Bytes,
};
use futures::{Stream, StreamExt};
use idempotent_core::{
    Refusal, RefusalCode,
    adapter::{refuse, request::BodyHasher},
};
use tokio::sync::Semaphore;

use super::{refusal::Stop, spool::Spool};

/// No more than this of a body that no extractor reads is kept in memory.
const UNREAD_BYTES_IN_MEMORY: usize = 256 << 10;

/// A larger JSON or form body is put in order on another thread, so that its worker goes on.
const INLINE_BYTES: usize = 64 << 10;

/// How much of such bodies the process works on at a time. One that is larger goes alone.
const LARGE_BYTES_AT_ONCE: usize = 8 << 20;
static LARGE_BODIES: Semaphore = Semaphore::const_new(LARGE_BYTES_AT_ONCE);

type Chunk = Result<Bytes, PayloadError>;

#[derive(Clone)]
pub(crate) struct Tap(Rc<RefCell<Tapped>>);

struct Tapped {
    source: Payload,
    hasher: Option<BodyHasher>,
    /// What the extractors have read, if the hasher would only hold it in memory.
    seen: Spool,
    read: usize,
    broken: bool,
}

/// A body that has arrived in full.
pub(crate) enum Body {
    Hashed(BodyHasher),
    Large(Box<LargeBody>),
}

pub(crate) struct LargeBody {
    tap: Tap,
    hasher: BodyHasher,
    /// The hasher has yet to see this, and then `unread`, which is for the handler too.
    seen: Spool,
    unread: Spool,
}

impl Tap {
    /// Puts a tap in the payload's place.
    pub fn install(request: &HttpRequest, payload: &mut Payload) -> Self {
        let header = |name| request.headers().get(name).map(|value| value.as_bytes());
        let tap = Self(Rc::new(RefCell::new(Tapped {
            source: payload.take(),
            hasher: Some(BodyHasher::new(header(CONTENT_TYPE), header(CONTENT_ENCODING))),
            seen: Spool::default(),
            read: 0,
            broken: false,
        })));
        if !matches!(tap.0.borrow().source, Payload::None) {
            *payload = Payload::Stream { payload: tap.clone().boxed_local() };
        }
        tap
    }

    /// Reads the rest of the body, and keeps at most `limit` bytes of it for the handler.
    pub async fn finish(self, request: &HttpRequest, limit: usize) -> Result<Body, Stop> {
        let broken = || Stop::Failed(PayloadError::Incomplete(None).into());
        let mut hasher = self.0.borrow_mut().hasher.take().ok_or_else(broken)?;
        let seen = std::mem::take(&mut self.0.borrow_mut().seen);
        let mut unread = Spool::default();
        if !matches!(self.0.borrow().source, Payload::None) {
            unread = self.read_ahead(request, limit, &mut hasher).await?;
        }
        let Tapped { read, broken: is_broken, .. } = *self.0.borrow();
        // An extractor such as `Option<Json<_>>` may have swallowed the error.
        if is_broken {
            return Err(broken());
        }
        if read == 0 && declared_length(request) > 0 {
            return Err(Stop::from(refuse::not_configured(
                "a middleware read the body: put it back with `set_payload`, \
                 or declare a `fingerprint`",
            )));
        }
        if hasher.holds(0) {
            if read > INLINE_BYTES {
                return Ok(Body::Large(LargeBody { tap: self, hasher, seen, unread }.into()));
            }
            show(seen, &unread, &mut hasher)?;
        }
        self.hand_on(unread);
        Ok(Body::Hashed(hasher))
    }

    /// A hasher that would keep the body in memory is not shown it yet.
    async fn read_ahead(
        &self,
        request: &HttpRequest,
        limit: usize,
        hasher: &mut BodyHasher,
    ) -> Result<Spool, Stop> {
        let too_large = || {
            let detail = format!("The body is larger than {limit} bytes. Send a smaller one.");
            Stop::from(refuse::explained(RefusalCode::RequestTooLarge, detail))
        };
        let (mut spool, start) = (Spool::default(), self.0.borrow().read);
        if declared_length(request).saturating_sub(start) > limit {
            return Err(too_large());
        }
        while let Some(chunk) = poll_fn(|cx| self.0.borrow_mut().poll(cx, Some(&mut spool))).await {
            let chunk = chunk.map_err(|error| Stop::Failed(error.into()))?;
            if self.0.borrow().read - start > limit {
                return Err(too_large());
            }
            if !hasher.holds(0) {
                hasher.update(&chunk);
            }
            spool.push(&chunk);
            if spool.tail.len() > UNREAD_BYTES_IN_MEMORY {
                spool.write_out().map_err(no_room)?;
            }
        }
        Ok(spool)
    }

    fn hand_on(&self, unread: Spool) {
        self.0.borrow_mut().source = unread.into_payload();
    }
}

fn show(seen: Spool, unread: &Spool, hasher: &mut BodyHasher) -> Result<(), Refusal> {
    seen.drain(|piece| hasher.take(piece)).map_err(no_room)?;
    unread.read(|piece| hasher.update(piece)).map_err(no_room)
}

impl LargeBody {
    /// Gives the hasher to `reduce` on another thread, once there is memory for it.
    pub async fn reduce<T: Send + 'static>(
        self,
        reduce: impl FnOnce(BodyHasher) -> Result<T, Refusal> + Send + 'static,
    ) -> Result<T, Refusal> {
        let Self { tap, mut hasher, seen, unread } = self;
        let bytes = tap.0.borrow().read.min(LARGE_BYTES_AT_ONCE);
        let room = LARGE_BODIES.acquire_many(bytes as u32).await;
        let work = tokio::task::spawn_blocking(move || {
            let _room = room;
            show(seen, &unread, &mut hasher)?;
            Ok::<_, Refusal>((reduce(hasher)?, unread))
        });
        let (reduced, unread) = work.await.map_err(|error| no_room(error.into()))??;
        tap.hand_on(unread);
        Ok(reduced)
    }
}

fn no_room(error: io::Error) -> Refusal {
    let fix = "cannot keep an upload in a temporary file: make room in TMPDIR, or set it";
    refuse::caused(RefusalCode::StoreUnavailable, io::Error::other(format!("{fix}: {error}")))
}

fn declared_length(request: &HttpRequest) -> usize {
    let length = request.headers().get(CONTENT_LENGTH);
    length.and_then(|value| value.to_str().ok()?.parse().ok()).unwrap_or(0)
}

impl Tapped {
    /// `unread` is the spool that is being filled, once the extractors are done.
    fn poll(&mut self, cx: &mut Context<'_>, unread: Option<&mut Spool>) -> Poll<Option<Chunk>> {
        let item = self.source.poll_next_unpin(cx);
        match &item {
            Poll::Pending => unread.unwrap_or(&mut self.seen).wait(),
            Poll::Ready(Some(Ok(chunk))) => {
                self.read = self.read.saturating_add(chunk.len());
                match &mut self.hasher {
                    Some(hasher) if hasher.holds(self.read) => self.seen.push(chunk),
                    Some(hasher) => {
                        let seen = std::mem::take(&mut self.seen);
                        self.broken |= seen.drain(|piece| hasher.take(piece)).is_err();
                        hasher.update(chunk);
                    }
                    None => {}
                }
            }
            Poll::Ready(end) => {
                self.broken |= end.is_some();
                self.source = Payload::None;
            }
        }
        item
    }
}

impl Stream for Tap {
    type Item = Chunk;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.0.borrow_mut().poll(cx, None)
    }
}
