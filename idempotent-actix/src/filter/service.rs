//! The service behind a filter, as a door to the shared path.

use std::{any::TypeId, future::ready, rc::Rc};

use actix_web::{
    Error, HttpRequest, HttpResponse,
    body::MessageBody,
    dev::{Service, ServiceRequest, ServiceResponse},
    error::InternalError,
    http::header::{ACCEPT_ENCODING, CONTENT_ENCODING},
};
use futures::{FutureExt, TryFutureExt, future::LocalBoxFuture};
use idempotent_core::{
    Attempt,
    adapter::{Trace, refuse},
};

use crate::{
    context::Context,
    detach::Detachable,
    http::{
        refusal::{Refusal, Stop},
        tap::Tap,
    },
    options::Options,
    protect::{Door, Prepared, respond},
    recover::Recovery,
    route::RouteValues,
};

type Skip = dyn Fn(&HttpRequest) -> bool;
type Fill = dyn Fn(RouteValues, &HttpRequest) -> RouteValues;
type Recover = dyn Fn(HttpRequest) -> LocalBoxFuture<'static, Recovery>;

/// What actix gives a middleware that wraps a route, and not a resource, a scope or an app.
type OneRoute = Box<
    dyn Service<
            ServiceRequest,
            Response = ServiceResponse,
            Error = Error,
            Future = LocalBoxFuture<'static, Result<ServiceResponse, Error>>,
        >,
>;

#[derive(Clone)]
pub(super) struct Settings {
    pub options: Options,
    pub skip: Option<Rc<Skip>>,
    pub fills: Vec<Rc<Fill>>,
    pub recover: Option<Rc<Recover>>,
}

/// A service behind an [`IdempotencyFilter`](crate::IdempotencyFilter).
pub struct Filtered<S>(Rc<Inner<S>>);

struct Inner<S> {
    service: S,
    settings: Settings,
    #[cfg(feature = "postgres")]
    habits: crate::transaction::Habits,
}

impl<S> Filtered<S> {
    pub(super) fn new(service: S, settings: Settings) -> Self {
        Self(Rc::new(Inner {
            service,
            settings,
            #[cfg(feature = "postgres")]
            habits: Default::default(),
        }))
    }
}

impl<S, B> Service<ServiceRequest> for Filtered<S>
where
    S: Service<ServiceRequest, Response = ServiceResponse<B>, Error = Error> + 'static,
    B: MessageBody + 'static,
{
    type Response = ServiceResponse;
    type Error = Error;
    type Future = LocalBoxFuture<'static, Result<ServiceResponse, Error>>;

    fn poll_ready(&self, cx: &mut std::task::Context<'_>) -> std::task::Poll<Result<(), Error>> {
        self.0.service.poll_ready(cx)
    }

    fn call(&self, request: ServiceRequest) -> Self::Future {
        let skips = |skip: &Rc<Skip>| skip(request.request());
        if request.method().is_safe() || self.0.settings.skip.as_ref().is_some_and(skips) {
            let passed = self.0.service.call(request);
            return passed.map_ok(ServiceResponse::map_into_boxed_body).boxed_local();
        }
        match self
            .0
            .check_formerly(request.request())
            .and_then(|()| Context::attach(request.request()))
        {
            Ok(context) => {
                let inner = self.0.clone();
                let protected = |context| async move { inner.protect(request, context).await };
                Detachable::new(context, protected).boxed_local()
            }
            Err(refusal) => {
                let response = respond(refusal.into(), request.request(), &Trace::start(None));
                ready(Ok(request.into_response(response))).boxed_local()
            }
        }
    }
}

impl<S, B> Inner<S>
where
    S: Service<ServiceRequest, Response = ServiceResponse<B>, Error = Error> + 'static,
    B: MessageBody + 'static,
{
    /// Several routes under one former name would replay each other's responses.
    fn check_formerly(&self, request: &HttpRequest) -> Result<(), idempotent_core::Refusal> {
        let Some(formerly) = &self.settings.options.formerly else { return Ok(()) };
        // A resource may have a route for each method, so only the former method is served there.
        let is_one_route = TypeId::of::<S>() == TypeId::of::<OneRoute>()
            || crate::formerly::operation(formerly)?.split(' ').next()
                == Some(request.method().as_str());
        if is_one_route && request.match_info().unprocessed().is_empty() {
            return Ok(());
        }
        Err(refuse::not_configured(
            "a filter with `formerly` must wrap one route, not a scope, an app or several methods: \
             use `web::post().to(..).wrap(filter)`",
        ))
    }

    async fn protect(
        &self,
        mut request: ServiceRequest,
        context: Rc<Context>,
    ) -> Result<ServiceResponse, Error> {
        let Settings { options, fills, recover, .. } = &self.settings;
        let (head, payload) = request.parts_mut();
        let mut route = fills.iter().fold(RouteValues::default(), |route, fill| fill(route, head));
        let tap = (!route.has_fingerprint()).then(|| Tap::install(head, payload));
        let prepared = async {
            let prepared = Prepared::new(head, options, &mut route, recover.is_some())?;
            Ok((route.identify(head, options, prepared.service(), tap).await?, prepared))
        };
        let prepared = prepared.await;
        let trace =
            Trace::start(prepared.as_ref().ok().and_then(|(identity, _)| identity.as_ref()));
        let mut door =
            Wrapped { inner: self, context: &context, holds: false, at: At::Waiting(request) };
        let served = match prepared {
            Ok((identity, prepared)) => {
                door.holds = prepared.policy.holds();
                prepared.serve(identity.as_ref(), &mut door, &context, &trace).await
            }
            Err(stop) => Err(stop),
        };
        let (request, served) = match (door.at, served) {
            (At::Waiting(request), served) => (request.into_parts().0, served),
            (At::Answered(request), served) => (request, served),
            (At::Failed(error), Ok(response)) => {
                return Err(InternalError::from_response(error, response).into());
            }
            (At::Inside, Ok(response)) => {
                return Err(InternalError::from_response("a panic", response).into());
            }
            (_, Err(Stop::Failed(error))) => return Err(error),
            (_, Err(Stop::Refused(refusal))) => {
                trace.refused(&refusal.inner);
                return Err(refusal.into());
            }
        };
        let response = served.unwrap_or_else(|stop| respond(stop, &request, &trace));
        Ok(ServiceResponse::new(request, response))
    }
}

/// Where the request is. Routing needs it unshared, so no clone of it is kept. It comes back with
/// a response, but not with an error or a panic.
enum At {
    Waiting(ServiceRequest),
    Inside,
    Answered(HttpRequest),
    Failed(Error),
}

#[cfg_attr(not(feature = "postgres"), expect(dead_code))]
struct Wrapped<'a, S> {
    inner: &'a Inner<S>,
    context: &'a Context,
    holds: bool,
    at: At,
}

impl<S, B> Door for Wrapped<'_, S>
where
    S: Service<ServiceRequest, Response = ServiceResponse<B>, Error = Error>,
    B: MessageBody + 'static,
{
    const IS_BEFORE_EXTRACTORS: bool = true;

    fn request(&self) -> Option<&HttpRequest> {
        match &self.at {
            At::Waiting(request) => Some(request.request()),
            At::Answered(request) => Some(request),
            At::Inside | At::Failed(_) => None,
        }
    }

    async fn recover(&mut self) -> Recovery {
        match (&self.inner.settings.recover, &self.at) {
            (Some(recover), At::Waiting(request)) => recover(request.request().clone()).await,
            _ => Recovery::Hold,
        }
    }

    #[cfg_attr(not(feature = "postgres"), expect(unused_variables))]
    async fn call(&mut self, attempt: &Attempt) -> Result<HttpResponse, Refusal> {
        let At::Waiting(mut request) = std::mem::replace(&mut self.at, At::Inside) else {
            return Ok(HttpResponse::InternalServerError().finish());
        };
        // A `Compress` inside this filter would encode the stored body for the first client alone.
        // The headers can be changed safely only while routing, which does the same, is still ahead.
        if !request.match_info().unprocessed().is_empty() {
            request.headers_mut().remove(ACCEPT_ENCODING);
        }
        #[cfg(feature = "postgres")]
        let route = self.holds.then(|| crate::route::method_and_pattern(request.request()));
        let answer = async { self.inner.service.call(request).await };
        #[cfg(feature = "postgres")]
        let answer = self.inner.habits.around(route, attempt, self.context, answer);
        let response;
        (self.at, response) = match answer.await {
            Ok(answer) => {
                let (request, response) = answer.map_into_boxed_body().into_parts();
                if request.headers().contains_key(ACCEPT_ENCODING)
                    && response.headers().contains_key(CONTENT_ENCODING)
                {
                    tracing::warn!("every retry will get this encoding: wrap `Compress` outside");
                }
                (At::Answered(request), response)
            }
            Err(error) => {
                let response = error.error_response();
                (At::Failed(error), response)
            }
        };
        Ok(response)
    }
}
