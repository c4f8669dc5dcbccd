use std::{
    fmt,
    future::{Ready, ready},
    rc::Rc,
};

use actix_web::{
    Error, FromRequest, Handler, HttpRequest,
    body::MessageBody,
    dev::{Service, ServiceRequest, ServiceResponse, Transform, forward_ready},
    error::InternalError,
    http::header::{ACCEPT_ENCODING, CONTENT_ENCODING},
};
use futures::{FutureExt, TryFutureExt, future::LocalBoxFuture};
use idempotent_core::__private::{refused, span};
use serde::Serialize;
use tracing::Span;

use crate::{
    Recovery,
    detach::Detachable,
    options::{Options, setters},
    protect::{Shared, Stop, admit},
    recover::Recover,
    route::Route,
    tap::Tap,
};

type Skip = dyn Fn(&HttpRequest) -> bool;
type Fill = dyn Fn(Route, &HttpRequest) -> Route;

/// Middleware that does for a route, resource, scope or app what
/// [`#[idempotent]`](macro@crate::idempotent) does for one handler. It lets `GET`, `HEAD`,
/// `OPTIONS` and `TRACE` through.
///
/// It runs before extractors, so **authentication must be a middleware that wraps outside it**:
/// a replay never reaches an extractor's check. In actix, the last `wrap` is the outermost.
/// Wrap `Compress` outside it too, or a retry may get the first request's encoding.
///
/// ```
/// # use actix_web::{App, web};
/// # use idempotent_actix::{Idempotency, IdempotencyFilter};
/// let app = App::new().app_data(Idempotency::memory()).route(
///     "/api/orders_mini",
///     web::post().to(async || "placed").wrap(IdempotencyFilter::new().ttl_minutes(60)),
/// );
/// ```
#[derive(Clone)]
#[must_use]
pub struct IdempotencyFilter {
    options: Rc<Options>,
    skip: Option<Rc<Skip>>,
    fills: Vec<Rc<Fill>>,
    recover: Option<Recover>,
}

impl IdempotencyFilter {
    /// A filter with the service's defaults.
    pub fn new() -> Self {
        Self { options: Rc::new(Options::UNSET), skip: None, fills: Vec::new(), recover: None }
    }

    fn options_mut(&mut self) -> &mut Options {
        Rc::make_mut(&mut self.options)
    }

    fn fill(mut self, fill: impl Fn(Route, &HttpRequest) -> Route + 'static) -> Self {
        self.fills.push(Rc::new(fill));
        self
    }

    setters!();

    /// A fixed name for the records, in place of the method and the route's pattern. The method
    /// and the whole path then count towards the fingerprint.
    ///
    /// Set it on a scope or an app whose patterns overlap. The filter runs before routing there,
    /// and takes the first pattern that fits the path, so a new route could rename the records.
    pub fn operation(mut self, name: impl Into<String>) -> Self {
        self.options_mut().operation = Some(name.into().into());
        self
    }

    /// Takes the key from the request, not from the key headers. `None` is a missing key.
    pub fn key<T: Serialize>(self, key: impl Fn(&HttpRequest) -> T + 'static) -> Self {
        self.fill(move |route, request| route.key(&key(request)))
    }

    /// Says whose key it is, as [`Idempotency::caller`](crate::Idempotency::caller) does.
    pub fn caller<T: Serialize>(self, caller: impl Fn(&HttpRequest) -> T + 'static) -> Self {
        self.fill(move |route, request| route.caller(&caller(request)))
    }

    /// Compares only this value, and leaves the body alone. Default: the whole request.
    pub fn fingerprint<T: Serialize>(self, value: impl Fn(&HttpRequest) -> T + 'static) -> Self {
        self.fill(move |route, request| route.fingerprint(&value(request)))
    }

    /// A natural key that catches the same work under a new key. It costs a second record.
    pub fn business_key<T: Serialize>(self, value: impl Fn(&HttpRequest) -> T + 'static) -> Self {
        self.fill(move |route, request| route.business_key(&value(request)))
    }

    /// Asks `function` about an unknown outcome. See [`Recovery`].
    pub fn recover<Args: FromRequest + 'static>(
        mut self,
        function: impl Handler<Args, Output = Recovery>,
    ) -> Self {
        self.recover = Some(Recover::new(function));
        self
    }

    /// Lets the requests for which `skip` is true through untouched.
    pub fn skip(mut self, skip: impl Fn(&HttpRequest) -> bool + 'static) -> Self {
        self.skip = Some(Rc::new(skip));
        self
    }

    fn route(&self, request: &HttpRequest) -> Route {
        let mut route = Route::default();
        (route.is_filter, route.recover) = (true, self.recover.clone());
        self.fills.iter().fold(route, |route, fill| fill(route, request))
    }
}

impl Default for IdempotencyFilter {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for IdempotencyFilter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("IdempotencyFilter").field("options", &self.options).finish_non_exhaustive()
    }
}

impl<S, B> Transform<S, ServiceRequest> for IdempotencyFilter
where
    S: Service<ServiceRequest, Response = ServiceResponse<B>, Error = Error> + 'static,
    B: MessageBody + 'static,
{
    type Response = ServiceResponse;
    type Error = Error;
    type Transform = Filtered<S>;
    type InitError = ();
    type Future = Ready<Result<Filtered<S>, ()>>;

    fn new_transform(&self, service: S) -> Self::Future {
        ready(Ok(Filtered { service: Rc::new(service), filter: self.clone() }))
    }
}

/// A service behind an [`IdempotencyFilter`].
pub struct Filtered<S> {
    service: Rc<S>,
    filter: IdempotencyFilter,
}

impl<S, B> Service<ServiceRequest> for Filtered<S>
where
    S: Service<ServiceRequest, Response = ServiceResponse<B>, Error = Error> + 'static,
    B: MessageBody + 'static,
{
    type Response = ServiceResponse;
    type Error = Error;
    type Future = LocalBoxFuture<'static, Result<ServiceResponse, Error>>;

    forward_ready!(service);

    fn call(&self, request: ServiceRequest) -> Self::Future {
        let skips = |skip: &Rc<Skip>| skip(request.request());
        if request.method().is_safe() || self.filter.skip.as_ref().is_some_and(skips) {
            let passed = self.service.call(request);
            return passed.map_ok(ServiceResponse::map_into_boxed_body).boxed_local();
        }
        let span = span();
        match Shared::attach(request.request(), true) {
            Ok(shared) => {
                let route = self.filter.route(request.request());
                let (service, options) = (self.service.clone(), self.filter.options.clone());
                let protected =
                    |shared, span| protect(service, request, options, route, shared, span);
                Detachable::new(shared, span, protected).boxed_local()
            }
            Err(refusal) => ready(Ok(stop(request, refusal.into(), &span))).boxed_local(),
        }
    }
}

fn stop(request: ServiceRequest, stop: Stop, span: &Span) -> ServiceResponse {
    let response = stop.respond(request.request(), span);
    request.into_response(response)
}

/// Holds no clone of the request while the inner service runs, because routing needs it unshared.
async fn protect<S, B>(
    service: Rc<S>,
    mut request: ServiceRequest,
    options: Rc<Options>,
    mut route: Route,
    shared: Rc<Shared>,
    span: Span,
) -> Result<ServiceResponse, Error>
where
    S: Service<ServiceRequest, Response = ServiceResponse<B>, Error = Error>,
    B: MessageBody + 'static,
{
    let (head, payload) = request.parts_mut();
    let tap = (!route.has_fingerprint()).then(|| Tap::install(head, payload));
    let admitted = match admit(head, &options, &mut route, tap, &shared, &span).await {
        Ok(admitted) => admitted,
        Err(why) => return Ok(stop(request, why, &span)),
    };
    // A `Compress` inside this filter would encode the stored body for the first client alone.
    // The headers can be changed safely only while routing, which does the same, is still ahead.
    if !request.match_info().unprocessed().is_empty() {
        request.headers_mut().remove(ACCEPT_ENCODING);
    }

    // The request comes back with a response, but not with an error or a panic.
    let mut ending = Err(None);
    let handler = async {
        let response;
        (ending, response) = match service.call(request).await {
            Ok(answer) => {
                let (request, response) = answer.map_into_boxed_body().into_parts();
                if request.headers().contains_key(ACCEPT_ENCODING)
                    && response.headers().contains_key(CONTENT_ENCODING)
                {
                    tracing::warn!("every retry will get this encoding: wrap `Compress` outside");
                }
                (Ok(request), response)
            }
            Err(error) => {
                let response = error.error_response();
                (Err(Some(error)), response)
            }
        };
        response
    };
    match (admitted.run(handler, &shared, &span).await, ending) {
        (Ok(response), Ok(request)) => Ok(ServiceResponse::new(request, response)),
        (Ok(response), Err(Some(error))) => {
            Err(InternalError::from_response(error, response).into())
        }
        (Ok(response), Err(None)) => Err(InternalError::from_response("a panic", response).into()),
        (Err(refusal), Ok(request)) => {
            let response = Stop::Refused(refusal).respond(&request, &span);
            Ok(ServiceResponse::new(request, response))
        }
        (Err(refusal), Err(_)) => {
            refused(&span, &refusal.0);
            Err(refusal.into())
        }
    }
}
