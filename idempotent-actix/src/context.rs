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
    /// Marks the request as protected. Fails if it already is.
    pub fn attach(request: &HttpRequest) -> Result<Rc<Self>, Refusal> {
        let mut extensions = request.extensions_mut();
        if let Some(outer) = extensions.get::<Rc<Self>>() {
            outer.never_ran.set(true);
            return Err(refuse::not_configured(
                "this route is protected twice: remove its `#[idempotent]` or inner filter, \
                 or leave it out of the outer filter with `skip`",
            ));
        }
        let context = Rc::<Self>::default();
        extensions.insert(context.clone());
        Ok(context)
    }

    pub fn of(request: &HttpRequest) -> Result<Rc<Self>, Refusal> {
        request.extensions().get::<Rc<Self>>().cloned().ok_or_else(|| {
            refuse::not_configured("add `#[idempotent]` or an `IdempotencyFilter` to this route")
        })
    }
}
