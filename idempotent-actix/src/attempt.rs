//! The handler's side of an attempt.

use std::{
    fmt,
    future::{Ready, ready},
    rc::Rc,
};

use actix_web::{FromRequest, HttpRequest, dev::Payload};
use idempotent_core::Disposition;
use serde::{Serialize, de::DeserializeOwned};

use crate::{context::Context, http::refusal::Refusal, idempotency::Idempotency};

/// An extractor for one run of a protected handler: its key, its history and its steps.
///
/// ```
/// # use actix_web::{Responder, Result};
/// # use idempotent_actix::{Attempt, idempotent};
/// # async fn reserve_seat() -> Result<u32> { Ok(12) }
/// # async fn charge(_key: String) -> Result<String> { Ok("receipt".into()) }
/// #[idempotent]
/// async fn book(attempt: Attempt) -> Result<impl Responder> {
///     let seat = attempt.step("reserve", reserve_seat()).await?;
///     let receipt = attempt.step("charge", charge(attempt.derived_key("charge"))).await?;
///     Ok(format!("seat {seat}, {receipt}"))
/// }
/// ```
///
/// # Panics
/// The attempt begins after all extractors have run. Its methods panic before that: inside
/// another extractor, or in one of the attribute's expressions.
#[derive(Clone)]
pub struct Attempt {
    pub(crate) context: Rc<Context>,
}

/// Keeps a step's own error apart from a refusal.
enum StepError<E> {
    Work(E),
    Refused(Refusal),
}

impl<E: From<Refusal>> StepError<E> {
    fn into_own(self) -> E {
        match self {
            Self::Work(error) => error,
            Self::Refused(refusal) => refusal.into(),
        }
    }
}

impl<E> From<idempotent_core::Refusal> for StepError<E> {
    fn from(refusal: idempotent_core::Refusal) -> Self {
        Self::Refused(refusal.into())
    }
}

impl Attempt {
    pub(crate) fn begun(&self) -> &idempotent_core::Attempt {
        self.context
            .attempt
            .get()
            .expect("an `Attempt` can be used only inside the handler or `recover`")
    }

    /// The key, with a GUID in lower case and hyphenated. `None` if the request has none,
    /// and a random one if it has only a business key.
    pub fn key(&self) -> Option<&str> {
        self.begun().key()
    }

    /// Which attempt this is, from 1. A key that was freed without steps starts again at 1.
    pub fn number(&self) -> u32 {
        self.begun().number()
    }

    /// Whether an earlier attempt died, panicked or gave a 5xx, so that some of the work may
    /// already be done.
    pub fn follows_unknown(&self) -> bool {
        self.begun().follows_unknown()
    }

    /// A UUID to give a payment provider as its idempotency key.
    ///
    /// It is the same in every attempt, and differs between keys, callers, operations, labels and
    /// fingerprints, so a corrected request gets a new one. Use one label for each call. With a
    /// business key it follows that key. A request without a key gets one that no other has.
    pub fn derived_key(&self, label: &str) -> String {
        self.begun().derived_key(label)
    }

    /// Decides what this response does to the key, whatever `remember` and `on_unknown` say. It
    /// takes effect when the handler ends, so a crash or a panic still counts as an unknown outcome.
    pub fn overrule(&self, disposition: Disposition) {
        self.begun().overrule(disposition);
    }

    /// Runs `work` and saves its result, unless an earlier attempt did: then returns that result
    /// and does not poll `work`. Each save costs a round trip.
    ///
    /// A step that fails runs again in the next attempt, unless the work went on to another step,
    /// such as a refund. Then it gives `step-failed` in every later attempt, so that the work takes
    /// the same branch. In a task, that goes for any step that was begun after it, also beside it.
    /// One that is dropped in flight counts as failed, and makes the outcome unknown unless the work
    /// succeeds.
    ///
    /// A crash between the work and its save runs the step again, so give a provider a
    /// [`derived_key`](Self::derived_key). A handler has at most 64 steps, with names of at most
    /// 128 bytes, each used once, and 256 KiB of results as JSON. They come before its transaction.
    ///
    /// # Errors
    /// `work`'s own error, or a [`Refusal`] if the step could not be saved, breaks a limit, or
    /// belongs to an attempt that has lost its lease. Return it: no further step should run.
    /// A result that JSON cannot give back, such as NaN, also holds the key.
    pub async fn step<T, E>(
        &self,
        name: &str,
        work: impl Future<Output = Result<T, E>>,
    ) -> Result<T, E>
    where
        T: Serialize + DeserializeOwned,
        E: From<Refusal>,
    {
        let work = async { work.await.map_err(StepError::Work) };
        self.begun().step(name, work).await.map_err(StepError::into_own)
    }

    /// As [`step`](Self::step), for one whose failure changes nothing in what the work does next,
    /// such as one mail of several. If it fails, the next attempt runs it again.
    ///
    /// # Errors
    /// As `step`.
    pub async fn independent_step<T, E>(
        &self,
        name: &str,
        work: impl Future<Output = Result<T, E>>,
    ) -> Result<T, E>
    where
        T: Serialize + DeserializeOwned,
        E: From<Refusal>,
    {
        let work = async { work.await.map_err(StepError::Work) };
        self.begun().independent_step(name, work).await.map_err(StepError::into_own)
    }
}

impl FromRequest for Attempt {
    type Error = Refusal;
    type Future = Ready<Result<Self, Refusal>>;

    fn from_request(request: &HttpRequest, _: &mut Payload) -> Self::Future {
        let attempt = Context::of(request).map(|context| Self { context });
        ready(attempt.map_err(|it| Idempotency::for_extractor(it, request)))
    }
}

impl fmt::Debug for Attempt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Attempt").field(&self.context.attempt.get().map(|it| it.number())).finish()
    }
}
