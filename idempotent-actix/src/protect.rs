//! The path that the attribute and the filter share: claim, handler, store, response.

use std::{
    cell::{Cell, OnceCell},
    panic::AssertUnwindSafe,
    rc::Rc,
};

use actix_web::{
    HttpMessage, HttpRequest, HttpResponse,
    error::{InternalError, JsonPayloadError, PayloadError, QueryPayloadError, UrlencodedError},
};
use futures::FutureExt;
use idempotent_core::{
    __private::{Begin, Claim, Verdict, answered, refused},
    Disposition,
};
use tracing::Span;

use crate::{
    Idempotency, Recovery, Refusal, Remember,
    options::{Keeping, Options, is_success},
    refusal::not_configured,
    response,
    route::Route,
    tap::Tap,
};

/// What one protected request shares with its extractors, through the request's extensions.
#[derive(Default)]
pub(crate) struct Shared {
    /// Set before the handler or `recover` runs.
    pub attempt: OnceCell<idempotent_core::Attempt>,
    /// Set once the store may have a claim. From then on the request finishes without its client.
    pub must_finish: Cell<bool>,
    /// Set when something inside a filter refused the request before the handler ran.
    pub never_ran: Cell<bool>,
    /// Set when a step or the transaction gave the handler a refusal.
    pub was_refused: Cell<bool>,
    pub is_filter: bool,
}

impl Shared {
    /// Marks the request as protected. Fails if it already is.
    pub fn attach(request: &HttpRequest, is_filter: bool) -> Result<Rc<Self>, Refusal> {
        let mut extensions = request.extensions_mut();
        if let Some(outer) = extensions.get::<Rc<Self>>() {
            outer.never_ran.set(true);
            return Err(not_configured(
                "this route is protected twice: remove its `#[idempotent]` or inner filter, \
                 or leave it out of the outer filter with `skip`",
            ));
        }
        let shared = Rc::new(Self { is_filter, ..Self::default() });
        extensions.insert(shared.clone());
        Ok(shared)
    }
}

/// Why a request is answered without its handler.
pub(crate) enum Stop {
    Replayed(HttpResponse),
    Refused(Refusal),
    /// The body broke off.
    Failed(actix_web::Error),
}

impl<T: Into<Refusal>> From<T> for Stop {
    fn from(refusal: T) -> Self {
        Self::Refused(refusal.into())
    }
}

impl Stop {
    pub fn respond(self, request: &HttpRequest, span: &Span) -> HttpResponse {
        match self {
            Self::Replayed(response) => {
                answered(span, "replayed");
                response
            }
            Self::Refused(refusal) => {
                refused(span, &refusal.0);
                Idempotency::render(refusal, request)
            }
            Self::Failed(error) => {
                answered(span, "body-broken");
                HttpResponse::from_error(error)
            }
        }
    }
}

/// A request whose handler may run.
pub(crate) struct Admitted {
    claim: Claim,
    keeping: Keeping,
}

pub(crate) async fn admit(
    request: &HttpRequest,
    options: &Options,
    route: &mut Route,
    tap: Option<Tap>,
    shared: &Shared,
    span: &Span,
) -> Result<Admitted, Stop> {
    let service = &*Idempotency::of(request)?.0;
    let policy = options.policy(&service.options, route.recover.is_some());
    let identified = route.identify(request, options, service, tap);
    let wants = identified.await?.map(|request| service.engine.wants(request, &policy));
    let begin = match wants {
        Some(wants) => {
            shared.must_finish.set(true);
            service.engine.begin(wants, &policy, span).await?
        }
        None => Begin::Run(service.engine.begin_keyless()),
    };
    let (claim, recover) = match begin {
        Begin::Replay(stored) => return Err(Stop::Replayed(response::replay(stored)?)),
        Begin::Run(claim) => (claim, None),
        Begin::Recover(claim) => (claim, route.recover.as_ref()),
    };
    shared.attempt.get_or_init(|| claim.attempt().clone());
    let admitted = Admitted { claim, keeping: options.keeping(&service.options) };
    let Some(recover) = recover else {
        return Ok(admitted);
    };
    Box::pin(async {
        match admitted.claim.renewing(recover.ask(request)).await {
            Recovery::Rerun => {
                admitted.claim.confirm().await?;
                Ok(admitted)
            }
            Recovery::Replay(found) => {
                Err(Stop::Replayed(response::mark_replayed(admitted.store(found).await?)))
            }
            Recovery::Hold => Err(admitted.claim.keep_held().await.into()),
        }
    })
    .await
}

impl Admitted {
    /// Runs the handler, and records what its response means for the key.
    pub async fn run(
        self,
        handler: impl Future<Output = HttpResponse>,
        shared: &Shared,
        span: &Span,
    ) -> Result<HttpResponse, Refusal> {
        let outcome = if self.claim.is_protected() { "ran" } else { "unprotected" };
        let Ok(response) = self.claim.renewing(AssertUnwindSafe(handler).catch_unwind()).await
        else {
            tracing::error!(parent: span, "the handler panicked, so its outcome is unknown");
            self.claim.abandon().await;
            answered(span, "panicked");
            return Ok(HttpResponse::InternalServerError().finish());
        };

        // A step or a transaction failed, and the handler passed that on.
        let refusal = response.error().and_then(|error| error.as_error::<Refusal>()).cloned();
        let status = response.status();
        let verdict = match self.claim.disposition() {
            _ if status.is_informational() => Some(Verdict::Free),
            Some(Disposition::Store) => None,
            Some(Disposition::Free) => Some(Verdict::Free),
            Some(_) => Some(Verdict::Hold),
            None if is_success(status) => None,
            None if shared.never_ran.get() => Some(Verdict::Free),
            None if shared.is_filter && is_extractor_error(&response) => Some(Verdict::Free),
            None if refusal.is_some() || shared.was_refused.get() => Some(Verdict::Unknown),
            None if self.keeping.remember == Remember::All => None,
            None if status.is_server_error() => Some(Verdict::Unknown),
            None => Some(Verdict::Free),
        };
        let response = match verdict {
            None => self.store(response).await?,
            Some(verdict) => {
                self.claim.finish(verdict, is_success(status)).await?;
                refusal.map_or(Ok(response), Err)?
            }
        };
        answered(span, outcome);
        Ok(response)
    }

    async fn store(self, response: HttpResponse) -> Result<HttpResponse, Refusal> {
        let succeeded = is_success(response.status());
        let (response, stored) = if self.claim.is_protected() {
            self.claim.renewing(response::collect(response, self.keeping)).await
        } else {
            let unread = idempotent_core::__private::Response::new(200, [], None);
            (response, unread)
        };
        self.claim.finish(Verdict::Store(stored), succeeded).await?;
        Ok(response)
    }
}

/// A filter claims before the extractors run, so it has to recognise their errors afterwards.
fn is_extractor_error(response: &HttpResponse) -> bool {
    response.error().filter(|_| response.status().is_client_error()).is_some_and(|error| {
        error.as_error::<JsonPayloadError>().is_some()
            || error.as_error::<UrlencodedError>().is_some()
            || error.as_error::<QueryPayloadError>().is_some()
            || error.as_error::<InternalError<serde::de::value::Error>>().is_some()
            || error.as_error::<PayloadError>().is_some()
    })
}
