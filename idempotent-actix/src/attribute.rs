//! What `#[idempotent]` expands to.

use std::{
    convert::Infallible,
    fmt,
    future::{Ready, ready},
    rc::Rc,
};

use actix_web::{FromRequest, HttpRequest, HttpResponse, Responder, dev::Payload};
use futures::future::Either;
use idempotent_core::__private::span;

use crate::{
    Refusal,
    detach::Detachable,
    options::Options,
    protect::{Shared, Stop, admit},
    route::Route,
    tap::Tap,
};

/// The extractor that goes in front of the handler's own.
///
/// actix calls each `from_request` in order before it polls any, so the others read the body
/// through this one's tap, with their limits and errors unchanged.
pub struct Entry<const TAP: bool> {
    request: HttpRequest,
    shared: Result<Rc<Shared>, Box<Refusal>>,
    tap: Option<Tap>,
}

impl<const TAP: bool> FromRequest for Entry<TAP> {
    type Error = Infallible;
    type Future = Ready<Result<Self, Infallible>>;

    fn from_request(request: &HttpRequest, payload: &mut Payload) -> Self::Future {
        ready(Ok(Self {
            request: request.clone(),
            shared: Shared::attach(request, false).map_err(Box::new),
            tap: TAP.then(|| Tap::install(request, payload)),
        }))
    }
}

impl<const TAP: bool> fmt::Debug for Entry<TAP> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("..")
    }
}

/// Runs the handler's body, unless the request is a retry or is refused.
pub fn run<const TAP: bool, R: Responder>(
    Entry { request, shared, tap }: Entry<TAP>,
    options: &'static Options,
    mut route: Route,
    body: impl Future<Output = R> + 'static,
) -> impl Future<Output = HttpResponse> {
    let span = span();
    let shared = match shared {
        Ok(shared) => shared,
        Err(refusal) => {
            return Either::Left(ready(Stop::Refused(*refusal).respond(&request, &span)));
        }
    };
    let protected = move |shared: Rc<Shared>, span| async move {
        let stop = match admit(&request, options, &mut route, tap, &shared, &span).await {
            Ok(admitted) => {
                let handler = async { body.await.respond_to(&request).map_into_boxed_body() };
                // Boxed, so that a replay need not make room for it.
                match Box::pin(admitted.run(handler, &shared, &span)).await {
                    Ok(response) => return response,
                    Err(refusal) => Stop::Refused(refusal),
                }
            }
            Err(stop) => stop,
        };
        stop.respond(&request, &span)
    };
    Either::Right(Detachable::new(shared, span, protected))
}

/// The types that a number option takes.
#[diagnostic::on_unimplemented(
    message = "this option takes a whole number, not `{Self}`",
    label = "use a smaller unit for a fraction"
)]
pub trait WholeNumber {}

macro_rules! whole_numbers {
    ($($number:ty)*) => { $(#[diagnostic::do_not_recommend] impl WholeNumber for $number {})* };
}

whole_numbers!(u8 u16 u32 u64 usize i8 i16 i32 i64 isize);

/// Lets only whole numbers through, since a cast alone would cut `0.5` down to nothing.
pub const fn whole_number<T: WholeNumber>(number: T) -> T {
    number
}
