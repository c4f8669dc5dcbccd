//! The HTTP boundary, which the attribute and the filter share.
//!
//! [`Prepared::serve`] hands a request's identity to the engine's driver, with the handler as its
//! work, and turns the driver's answer into a response.

use std::{panic::AssertUnwindSafe, pin::pin, rc::Rc};

use actix_web::{HttpRequest, HttpResponse};
use futures::FutureExt;
use idempotent_core::{
    Attempt, Disposition, RefusalCode,
    adapter::{self, Answer, Ending, Finding, Policy, Response, Trace, Work, request::Identity},
};
use tracing::Instrument;

use crate::{
    context::Context,
    credentials::KeyFacts,
    detach::begin_work,
    header::{DECLINED, IDEMPOTENT_OUTCOME, UNKNOWN},
    http::{
        extractor_errors,
        refusal::{Interruption, Refusal, Stop},
        response,
    },
    idempotency::{Idempotency, Settings},
    options::{Keeping, Options, is_success},
    recover::Recovery,
    route::{OnSuccess, RouteValues},
};

/// The way to a handler: the attribute's body, or the service inside a filter.
pub(crate) trait Door {
    /// Whether the extractors have yet to run, so that a response may be one's error.
    const IS_BEFORE_EXTRACTORS: bool;

    /// `None` once a middleware has dropped it.
    fn request(&self) -> Option<&HttpRequest>;

    async fn recover(&mut self) -> Recovery;

    /// Whether the handler with this mark shares the route with this one.
    fn has_rival(&self, _mark: [u8; 6]) -> bool {
        false
    }

    /// Fails if the handler cannot start.
    async fn call(&mut self, attempt: &Attempt) -> Result<HttpResponse, Refusal>;
}

/// A route's options, with the service's defaults filled in.
pub(crate) struct Prepared {
    idempotency: Idempotency,
    pub policy: Policy,
    keeping: Keeping,
    key_header: Option<String>,
    on_success: Option<Rc<OnSuccess>>,
}

impl Prepared {
    pub fn new(
        request: &HttpRequest,
        options: &Options,
        route: &mut RouteValues,
        recovers: bool,
    ) -> Result<Self, Stop> {
        let idempotency = Idempotency::of(request)?.clone();
        idempotency.settings.check_move()?;
        let service = &idempotency.settings.options;
        let (policy, keeping) = (options.policy(service, recovers), options.keeping(service));
        let key_header = options.key_header(service).map(str::to_owned);
        Ok(Self { idempotency, policy, keeping, key_header, on_success: route.take_on_success() })
    }

    pub fn service(&self) -> &Settings {
        &self.idempotency.settings
    }

    /// `identity` is `None` if the request has no key and needs none.
    pub async fn serve(
        &self,
        identity: Option<&Identity>,
        door: &mut impl Door,
        context: &Context,
        trace: &Trace,
    ) -> Result<HttpResponse, Stop> {
        context.must_finish.set(identity.is_some());
        let (service, keeping) = (self.service(), self.keeping);
        let mut handler = HandlerWork { door, context, service, keeping, output: None };
        let engine = &self.idempotency.settings.engine;
        let answer = {
            // Pinned here, so that the span's wrapper does not move it.
            let drive = pin!(adapter::drive(engine, &self.policy, identity, &mut handler));
            drive.instrument(trace.span.clone()).await
        };
        if answer.as_ref().is_err_and(|it| it.code() == RefusalCode::CallerMismatch)
            && let Some(request) = handler.door.request()
        {
            trace.span.in_scope(|| self.warn_of_other_caller(request, identity));
        }
        let answer = answer?;
        let (outcome, response) = match (answer, handler.output) {
            (Answer::Replayed(stored), _) => ("replayed", response::replay(stored)?),
            (_, Some(Err(refusal))) => return Err(refusal.into()),
            (_, None) => ("panicked", after_panic()),
            (Answer::Recovered, Some(Ok(found))) => ("replayed", response::mark_replayed(found)),
            (Answer::Ran(fate), Some(Ok(mut response))) => {
                if fate == Disposition::Hold {
                    response.headers_mut().insert(IDEMPOTENT_OUTCOME, UNKNOWN);
                } else if fate == Disposition::Free && is_plain_success(&response) {
                    response.headers_mut().insert(IDEMPOTENT_OUTCOME, DECLINED);
                }
                ("ran", response)
            }
            (Answer::Unprotected, Some(Ok(response))) => ("unprotected", response),
        };
        trace.answered(outcome);
        if let Some(on_success) = &self.on_success
            && let Some(request) = handler.door.request()
            && is_plain_success(&response)
            && !context.is_detached.get()
        {
            on_success(request, &response);
        }
        Ok(response)
    }

    fn warn_of_other_caller(&self, request: &HttpRequest, identity: Option<&Identity>) {
        if identity.is_some_and(Identity::has_declared_credentials) {
            return tracing::warn!(
                "a key came back with another value of `credentials`; or with other headers, and its \
                 record is from before `credentials` was declared"
            );
        }
        let is_guessable = identity.is_some_and(Identity::is_guessable);
        let key = KeyFacts { is_guessable, header: self.key_header.as_deref(), own: None };
        self.service().credentials.warn_of_mismatch(request, key);
    }
}

/// The response to a request that was stopped.
#[cold]
pub(crate) fn respond(stop: Stop, request: &HttpRequest, trace: &Trace) -> HttpResponse {
    match stop {
        Stop::Refused(refusal) => {
            trace.refused(&refusal.inner);
            Idempotency::render(&refusal, request)
        }
        Stop::Failed(error) => {
            trace.answered("body-broken");
            HttpResponse::from_error(error)
        }
    }
}

fn is_plain_success(response: &HttpResponse) -> bool {
    is_success(response.status()) && !response.headers().contains_key(IDEMPOTENT_OUTCOME)
}

fn after_panic() -> HttpResponse {
    HttpResponse::InternalServerError().insert_header((IDEMPOTENT_OUTCOME, UNKNOWN)).finish()
}

/// A handler, as work for the driver.
struct HandlerWork<'a, D> {
    door: &'a mut D,
    context: &'a Context,
    service: &'a Settings,
    keeping: Keeping,
    /// `None` until it has answered, and after a panic.
    output: Option<Result<HttpResponse, Refusal>>,
}

impl<D: Door> Work for HandlerWork<'_, D> {
    async fn recover(&mut self, attempt: &Attempt) -> Finding {
        begin_work(self.context, attempt);
        match AssertUnwindSafe(self.door.recover()).catch_unwind().await {
            Ok(Recovery::Replay(found)) => {
                self.output = Some(Ok(found));
                Finding::Done
            }
            Ok(Recovery::Rerun) => Finding::NotDone,
            Ok(Recovery::Hold) | Err(_) => Finding::Unknown,
        }
    }

    async fn run(&mut self, attempt: &Attempt) -> Ending {
        begin_work(self.context, attempt);
        self.output = AssertUnwindSafe(self.door.call(attempt)).catch_unwind().await.ok();
        let response = match &self.output {
            Some(Ok(response)) => response,
            Some(Err(_)) => return Ending::NeverRan,
            None if self.context.is_detached.get() => {
                tracing::error!(
                    "the handler panicked after its client had gone, so its outcome is unknown. If it \
                     uses a middleware's task-local, add `.wrap(KeepRunning)` after that middleware"
                );
                return Ending::Vanished;
            }
            None => {
                tracing::error!("the handler panicked, so its outcome is unknown");
                return Ending::Vanished;
            }
        };
        // A step or a transaction failed, and the handler passed that on.
        let refusal = response.error().and_then(|error| error.as_error::<Refusal>()).cloned();
        let ending = match self.service.status_of(response) {
            status if status.is_informational() => Ending::Upgraded,
            status if is_success(status) => Ending::Succeeded,
            _ if self.context.never_ran.get() => Ending::NeverRan,
            _ if D::IS_BEFORE_EXTRACTORS && extractor_errors::is_one(response) => Ending::NeverRan,
            _ if adapter::is_interrupted(attempt) => Ending::Interrupted,
            _ if refusal.as_ref().is_some_and(Refusal::interrupts) => Ending::Interrupted,
            _ if response.extensions().contains::<Interruption>() => Ending::Interrupted,
            status if status.is_server_error() => Ending::Failed,
            status if matches!(status.as_u16(), 307 | 308 | 408 | 425 | 429) => Ending::Deferred,
            _ => Ending::Declined,
        };
        // One that an extractor made has been through the hook.
        if let Some(refusal) = refusal.filter(|refusal| !refusal.is_rendered()) {
            self.output = Some(Err(refusal.for_client().unwrap_or(refusal)));
        }
        // It is stored with the response, since a replay cannot be judged again.
        if let Some(Ok(response)) = &mut self.output {
            match ending {
                Ending::Succeeded | Ending::Upgraded => {}
                _ if response.headers().get(IDEMPOTENT_OUTCOME) == Some(&UNKNOWN) => {}
                Ending::Declined | Ending::Deferred | Ending::NeverRan => {
                    response.headers_mut().insert(IDEMPOTENT_OUTCOME, DECLINED);
                }
                _ => _ = response.headers_mut().insert(IDEMPOTENT_OUTCOME, UNKNOWN),
            }
        }
        ending
    }

    fn has_rival(&self, mark: [u8; 6]) -> bool {
        self.door.has_rival(mark)
    }

    async fn result(&mut self) -> Response {
        let response = match self.output.take() {
            Some(Ok(response)) => response,
            Some(Err(refusal)) => match self.door.request() {
                Some(request) => Idempotency::render(&refusal, request),
                None => HttpResponse::from_error(refusal),
            },
            None => after_panic(),
        };
        let (response, stored) = response::collect(response, self.keeping).await;
        self.output = Some(Ok(response));
        stored
    }
}
