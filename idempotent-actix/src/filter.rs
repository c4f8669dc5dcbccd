//! The middleware, and its options.

mod service;

use std::{
    fmt,
    future::{Ready, ready},
    rc::Rc,
};

use actix_web::{
    Error, FromRequest, Handler, HttpRequest, HttpResponse,
    body::MessageBody,
    dev::{Service, ServiceRequest, ServiceResponse, Transform},
};
use futures::{FutureExt, future::LocalBoxFuture};
use serde::Serialize;

use self::service::{Filtered, Settings};
use crate::{
    options::Options,
    recover::{Recovers, Recovery},
    route::RouteValues,
};

/// Middleware that does for a route, resource, scope or app what
/// [`#[idempotent]`](macro@crate::idempotent) does for one handler. It lets `GET`, `HEAD`,
/// `OPTIONS` and `TRACE` through.
///
/// It runs before extractors, so **authentication must be a middleware that wraps outside it**:
/// a replay never reaches an extractor's check. In actix, the last `wrap` is the outermost.
/// Wrap `Compress` and `NormalizePath` outside it too, or a retry may get the first request's
/// encoding, or miss its record.
///
/// ```
/// # use actix_web::{App, web};
/// # use idempotent_actix::{Idempotency, IdempotencyFilter};
/// let app = App::new().app_data(Idempotency::memory()).route(
///     "/api/orders_mini",
///     web::post().to(async || "placed").wrap(IdempotencyFilter::new().ttl_minutes(60)),
/// );
/// ```
///
/// - With `Remember::All`, an error from `Json`, `Form`, `Query`, `Path`, `String`, `Bytes`, `Header` or
///   `MultipartForm` frees the key. Three kinds cannot be told from a handler's own error, and are stored:
///   those of your own extractors, those that an `error_handler` has replaced, and a multipart body
///   that is malformed half-way.
/// - A filter sees no handler. If guards put two handlers on one route, give each a filter with its own
///   `operation`.
/// - If a middleware inside the filter returns `Err`, actix drops the request. A refusal that follows is
///   then problem+json, because `on_refusal` needs the request.
#[derive(Clone)]
#[must_use]
pub struct IdempotencyFilter {
    settings: Settings,
}

impl IdempotencyFilter {
    /// A filter with the service's defaults.
    pub fn new() -> Self {
        Self {
            settings: Settings {
                options: Options::UNSET,
                skip: None,
                fills: Vec::new(),
                recover: None,
            },
        }
    }

    fn options_mut(&mut self) -> &mut Options {
        &mut self.settings.options
    }

    fn fill(mut self, fill: impl Fn(RouteValues, &HttpRequest) -> RouteValues + 'static) -> Self {
        self.settings.fills.push(Rc::new(fill));
        self
    }

    idempotent_macros::option_setters!();

    /// The method and the whole pattern that this route had before it was renamed, such as
    /// `POST /accounts/{id}/pay`. It then keeps that route's records and derived keys.
    ///
    /// The filter must wrap one route, which has the old one's parameters. Anything else is
    /// `not-configured`.
    pub fn formerly(mut self, route: impl Into<String>) -> Self {
        self.options_mut().formerly = Some(route.into().into());
        self
    }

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

    /// Says who is calling, as [`Idempotency::credentials_from`](crate::Idempotency::credentials_from) does.
    pub fn credentials<T: Serialize>(self, value: impl Fn(&HttpRequest) -> T + 'static) -> Self {
        self.fill(move |route, request| route.credentials(&value(request)))
    }

    /// Calls `hook` before each 2xx or 3xx is sent, the first and every replay, and never for a refusal.
    /// It is the place for a flash message or a change to the session.
    pub fn on_success(self, hook: impl Fn(&HttpRequest, &HttpResponse) + 'static) -> Self {
        let hook = Rc::new(hook);
        self.fill(move |route, _| {
            let hook = hook.clone();
            route.on_success(move |request, response| hook(request, response))
        })
    }

    /// Compares this value in place of the query and the body. The path's parameters still count.
    pub fn fingerprint<T: Serialize>(self, value: impl Fn(&HttpRequest) -> T + 'static) -> Self {
        self.fill(move |route, request| route.fingerprint(&value(request)))
    }

    /// A natural key that catches the same work under a new key. It costs a second record.
    pub fn business_key<T: Serialize>(self, value: impl Fn(&HttpRequest) -> T + 'static) -> Self {
        self.fill(move |route, request| route.business_key(&value(request)))
    }

    /// What a person sees beside a held key. At most 512 bytes of its JSON are kept.
    pub fn note<T: Serialize>(self, value: impl Fn(&HttpRequest) -> T + 'static) -> Self {
        self.fill(move |route, request| route.note(&value(request)))
    }

    /// Asks `function` about an unknown outcome. See [`Recovery`].
    pub fn recover<Args: FromRequest + 'static>(
        mut self,
        function: impl Handler<Args, Output = Recovery>,
    ) -> Self {
        let ask = move |request: HttpRequest| -> LocalBoxFuture<'static, Recovery> {
            let function = function.clone();
            async move { Recovers::<(Args,)>::ask(function, &request).await }.boxed_local()
        };
        self.settings.recover = Some(Rc::new(ask));
        self
    }

    /// Lets the requests for which `skip` is true through untouched.
    pub fn skip(mut self, skip: impl Fn(&HttpRequest) -> bool + 'static) -> Self {
        self.settings.skip = Some(Rc::new(skip));
        self
    }
}

impl Default for IdempotencyFilter {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for IdempotencyFilter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("IdempotencyFilter")
            .field("options", &self.settings.options)
            .finish_non_exhaustive()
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
        ready(Ok(Filtered::new(service, self.settings.clone())))
    }
}
