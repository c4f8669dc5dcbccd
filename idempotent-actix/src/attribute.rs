//! What `#[idempotent]` expands to.

use std::{
    convert::Infallible,
    fmt,
    future::{Ready, ready},
    rc::Rc,
};

use actix_web::{FromRequest, HttpRequest, HttpResponse, Responder, dev::Payload};
use futures::future::Either;
use idempotent_core::{Attempt, adapter::Trace};

use crate::{
    context::Context,
    detach::Detachable,
    handlers::Handler,
    http::{refusal::Refusal, tap::Tap},
    protect::{Door, Prepared, respond},
    recover::{Asker, Recovery},
    route::{RouteValues, method_and_pattern},
};

/// The extractor that goes in front of the handler's own.
///
/// actix calls each `from_request` in order before it polls any, so the others read the body
/// through this one's tap, with their limits and errors unchanged.
pub struct Entry<const TAP: bool> {
    request: HttpRequest,
    context: Result<Rc<Context>, idempotent_core::Refusal>,
    tap: Option<Tap>,
}

impl<const TAP: bool> FromRequest for Entry<TAP> {
    type Error = Infallible;
    type Future = Ready<Result<Self, Infallible>>;

    fn from_request(request: &HttpRequest, payload: &mut Payload) -> Self::Future {
        ready(Ok(Self {
            request: request.clone(),
            context: Context::attach(request),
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
    entry: Entry<TAP>,
    handler: &'static Handler,
    route: RouteValues,
    body: impl Future<Output = R> + 'static,
) -> impl Future<Output = HttpResponse> {
    enter(entry, handler, route, None::<fn(Asker) -> Ready<(_,)>>, Some(body))
}

/// As [`run`], for a handler with `recover`. `ask_then_body` asks that if it is told to, and then
/// gives the body, in a tuple so that it is not mistaken for a future to await.
pub fn run_or_recover<const TAP: bool, R, B, F>(
    entry: Entry<TAP>,
    handler: &'static Handler,
    route: RouteValues,
    ask_then_body: impl FnOnce(Asker) -> F + 'static,
) -> impl Future<Output = HttpResponse>
where
    R: Responder,
    B: Future<Output = R> + 'static,
    F: Future<Output = (B,)> + 'static,
{
    enter(entry, handler, route, Some(ask_then_body), None)
}

fn enter<const TAP: bool, B, F>(
    Entry { request, context, tap }: Entry<TAP>,
    handler: &'static Handler,
    mut route: RouteValues,
    mut ask_then_body: Option<impl FnOnce(Asker) -> F + 'static>,
    mut body: Option<B>,
) -> impl Future<Output = HttpResponse>
where
    B: Future<Output: Responder> + 'static,
    F: Future<Output = (B,)> + 'static,
{
    let refuse = |stop, request: &HttpRequest| respond(stop, request, &Trace::start(None));
    let context = match context {
        Ok(context) => context,
        Err(refusal) => return Either::Left(ready(refuse(refusal.into(), &request))),
    };
    route.handler = Some(handler);
    let protected = move |context: Rc<Context>| async move {
        let (request, context, options) = (&request, &*context, handler.options);
        let prepared = match Prepared::new(request, options, &mut route, ask_then_body.is_some()) {
            Ok(prepared) => prepared,
            Err(stop) => return refuse(stop, request),
        };
        let identity = match route.identify(request, options, prepared.service(), tap).await {
            Ok(identity) => identity,
            Err(stop) => return refuse(stop, request),
        };
        let trace = Trace::start(identity.as_ref());
        let (ask_then_body, body) = (&mut ask_then_body, &mut body);
        let mut door = AttributeDoor { handler, request, context, ask_then_body, body };
        let served = prepared.serve(identity.as_ref(), &mut door, context, &trace).await;
        served.unwrap_or_else(|stop| respond(stop, request, &trace))
    };
    Either::Right(Detachable::new(context, protected))
}

struct AttributeDoor<'a, S, B> {
    handler: &'static Handler,
    request: &'a HttpRequest,
    #[cfg_attr(not(feature = "postgres"), expect(dead_code))]
    context: &'a Context,
    ask_then_body: &'a mut Option<S>,
    body: &'a mut Option<B>,
}

impl<S, F, B> Door for AttributeDoor<'_, S, B>
where
    S: FnOnce(Asker) -> F,
    F: Future<Output = (B,)>,
    B: Future<Output: Responder>,
{
    const IS_BEFORE_EXTRACTORS: bool = false;

    fn request(&self) -> Option<&HttpRequest> {
        Some(self.request)
    }

    async fn recover(&mut self) -> Recovery {
        let asker = Asker::about(self.request);
        if let Some(ask_then_body) = self.ask_then_body.take() {
            *self.body = Some(Box::pin(ask_then_body(asker.clone())).await.0);
        }
        asker.answer()
    }

    fn has_rival(&self, mark: [u8; 6]) -> bool {
        self.handler.has_rival(self.request, &method_and_pattern(self.request), mark)
    }

    #[cfg_attr(not(feature = "postgres"), expect(unused_variables))]
    async fn call(&mut self, attempt: &Attempt) -> Result<HttpResponse, Refusal> {
        #[cfg(feature = "postgres")]
        if self.context.takes_transaction.get() {
            Box::pin(idempotent_core::adapter::transaction::reserve(attempt)).await?;
        }
        if let Some(ask_then_body) = self.ask_then_body.take() {
            *self.body = Some(Box::pin(ask_then_body(Asker::default())).await.0);
        }
        // Boxed, so that a replay sets aside no room for running the handler.
        Ok(match self.body.take().map(Box::pin) {
            Some(body) => body.await.respond_to(self.request).map_into_boxed_body(),
            None => HttpResponse::InternalServerError().finish(),
        })
    }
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
