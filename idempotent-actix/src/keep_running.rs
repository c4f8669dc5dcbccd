//! Lets the middleware around a protected handler outlive the client too.

use std::future::{Ready, ready};

use actix_web::dev::{Service, ServiceRequest, Transform};
use futures::{FutureExt, future::LocalBoxFuture};

use crate::{context::Context, detach::Detachable};

/// Middleware for a service whose protected handlers use a task-local of another middleware, as
/// `FlashMessage::send` does.
///
/// A protected handler goes on when its client resets, but actix drops the middleware around it, and
/// the task-local with that. Whatever is inside this one goes on with the handler. So wrap it after
/// that middleware, and before any that sets a timeout. Other requests are dropped as usual.
///
/// ```
/// # use actix_web::{App, middleware::DefaultHeaders};
/// # use idempotent_actix::KeepRunning;
/// # let flash_messages = DefaultHeaders::new();
/// let app = App::new().wrap(flash_messages).wrap(KeepRunning);
/// ```
#[derive(Clone, Copy, Debug, Default)]
pub struct KeepRunning;

/// A service inside [`KeepRunning`].
pub struct KeptRunning<S> {
    service: S,
}

impl<S: Service<ServiceRequest, Future: 'static>> Transform<S, ServiceRequest> for KeepRunning {
    type Response = S::Response;
    type Error = S::Error;
    type Transform = KeptRunning<S>;
    type InitError = ();
    type Future = Ready<Result<KeptRunning<S>, ()>>;

    fn new_transform(&self, service: S) -> Self::Future {
        ready(Ok(KeptRunning { service }))
    }
}

impl<S: Service<ServiceRequest, Future: 'static>> Service<ServiceRequest> for KeptRunning<S> {
    type Response = S::Response;
    type Error = S::Error;
    type Future = LocalBoxFuture<'static, Result<S::Response, S::Error>>;

    fn poll_ready(&self, cx: &mut std::task::Context<'_>) -> std::task::Poll<Result<(), S::Error>> {
        self.service.poll_ready(cx)
    }

    fn call(&self, request: ServiceRequest) -> Self::Future {
        let context = Context::shared_with(request.request());
        Detachable::new(context, |_| self.service.call(request)).boxed_local()
    }
}
