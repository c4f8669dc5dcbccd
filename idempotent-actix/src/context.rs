//! What one protected request or job shares with its extractors and its `Attempt`.

use std::{
    cell::{Cell, OnceCell},
    rc::Rc,
};

use actix_web::{HttpMessage, HttpRequest};
use idempotent_core::Refusal;
use idempotent_core::adapter::refuse;

#[derive(Default)]
pub(crate) struct Context {
    /// Set before the handler or `recover` runs.
    pub attempt: OnceCell<idempotent_core::Attempt>,
    /// Set once the store may have a claim. From then on the request finishes without its client.
    pub must_finish: Cell<bool>,
    /// Set once its client has gone, and it runs on by itself.
    pub is_detached: Cell<bool>,
    /// Set once an attribute or a filter protects the request. Never for a job or a task.
    pub is_request: Cell<bool>,
    /// Set when something inside a filter refused the request before the handler ran.
    pub never_ran: Cell<bool>,
    /// Set by the `Transaction` extractor.
    #[cfg(feature = "postgres")]
    pub takes_transaction: Cell<bool>,
    /// Why a filter could not set a connection aside for that extractor.
    #[cfg(feature = "postgres")]
    pub no_connection: Cell<Option<Refusal>>,
}

impl Context {
    /// The one that the request has, or else a new one.
    pub fn shared_with(request: &HttpRequest) -> Rc<Self> {
        let mut extensions = request.extensions_mut();
        let context = extensions.get::<Rc<Self>>().cloned();
        context.unwrap_or_else(|| {
            let context = Rc::<Self>::default();
            extensions.insert(context.clone());
            context
        })
    }

    /// Marks the request as protected. Fails if it already is.
    pub fn attach(request: &HttpRequest) -> Result<Rc<Self>, Refusal> {
        let context = Self::shared_with(request);
        if context.is_request.replace(true) {
            context.never_ran.set(true);
            return Err(refuse::not_configured(
                "this route is protected twice: remove its `#[idempotent]` or inner filter, \
                 or leave it out of the outer filter with `skip`",
            ));
        }
        Ok(context)
    }

    pub fn of(request: &HttpRequest) -> Result<Rc<Self>, Refusal> {
        let context = request.extensions().get::<Rc<Self>>().cloned();
        context.filter(|context| context.is_request.get()).ok_or_else(|| {
            refuse::not_configured("add `#[idempotent]` or an `IdempotencyFilter` to this route")
        })
    }
}
