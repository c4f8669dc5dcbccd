//! The handler's side of an attempt.

use std::{
    fmt,
    future::{Ready, ready},
    rc::Rc,
    time::{Duration, SystemTime},
};

use actix_web::{FromRequest, HttpRequest, dev::Payload};
use futures::future::LocalBoxFuture;
use idempotent_core::{Database, Disposition, SqlPool};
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

/// An error type that a step's work may have: any that a [`Refusal`] converts into.
#[diagnostic::on_unimplemented(
    message = "a step's error must be able to hold a `Refusal`, and `{Self}` cannot: convert it inside \
               the step, as with `.map_err(ErrorInternalServerError)` or into `anyhow::Error`",
    label = "this step fails with `{Self}`",
    note = "an error type of your own needs `impl From<idempotent_actix::Refusal>`"
)]
pub trait StepError: Sized {
    /// The same as `From`.
    fn from_refusal(refusal: Refusal) -> Self;
}

#[diagnostic::do_not_recommend]
impl<E: From<Refusal>> StepError for E {
    fn from_refusal(refusal: Refusal) -> Self {
        refusal.into()
    }
}

/// Keeps a step's own error apart from a refusal.
enum Failure<E> {
    Work(E),
    Refused(idempotent_core::Refusal),
}

impl<E> From<idempotent_core::Refusal> for Failure<E> {
    fn from(refusal: idempotent_core::Refusal) -> Self {
        Self::Refused(refusal)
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

    /// Which attempt this is, from 1. A key that was freed without steps starts again at 1. A task's
    /// waits do not count.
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
    pub fn step<'a, T, E>(
        &'a self,
        name: &'a str,
        work: impl Future<Output = Result<T, E>> + 'a,
    ) -> LocalBoxFuture<'a, Result<T, E>>
    where
        T: Serialize + DeserializeOwned + 'a,
        E: StepError + 'a,
    {
        let work = async { work.await.map_err(Failure::Work) };
        self.with_own_error(self.begun().step(name, work))
    }

    /// As [`step`](Self::step), for one whose failure changes nothing in what the work does next,
    /// such as one mail of several. If it fails, the next attempt runs it again.
    ///
    /// # Errors
    /// As `step`.
    pub fn independent_step<'a, T, E>(
        &'a self,
        name: &'a str,
        work: impl Future<Output = Result<T, E>> + 'a,
    ) -> LocalBoxFuture<'a, Result<T, E>>
    where
        T: Serialize + DeserializeOwned + 'a,
        E: StepError + 'a,
    {
        let work = async { work.await.map_err(Failure::Work) };
        self.with_own_error(self.begun().independent_step(name, work))
    }

    /// A [`step`](Self::step) whose writes commit once in the service's own database, whatever the
    /// store: through crashes, a server that freezes, and a Redis that is flushed.
    ///
    /// `work` gets a transaction from the database's pool. An `Ok` commits, together with a *receipt*
    /// that holds the result. An `Err` rolls back. If an earlier attempt has committed, this gives
    /// its result, and whatever `work` did is rolled back. So `work` should do nothing but use its
    /// transaction, and must return the errors of its statements.
    ///
    /// ```
    /// # use actix_web::{Result, web};
    /// # use idempotent_actix::{Attempt, Database, SqlPool};
    /// # async fn insert<T>(_: &mut T) -> Result<i64> { Ok(1) }
    /// # async fn place<P: SqlPool>(attempt: Attempt, database: web::Data<Database<P>>) -> Result<()> {
    /// let id = attempt.step_in(&database, "insert", async |open| insert(open).await).await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As `step`. `store-unavailable` if the database fails, and `not-configured` if it lacks the table.
    /// While nobody knows whether this step has committed, every further step is refused too.
    pub fn step_in<'a, P: SqlPool, T, E>(
        &'a self,
        database: &'a Database<P>,
        name: &'a str,
        work: impl AsyncFnOnce(&mut P::Transaction) -> Result<T, E> + 'a,
    ) -> LocalBoxFuture<'a, Result<T, E>>
    where
        T: Serialize + DeserializeOwned + 'a,
        E: StepError + 'a,
    {
        let work = async move |open: &mut P::Transaction| work(open).await.map_err(Failure::Work);
        self.with_own_error(self.begun().step_in(database, name, work))
    }

    /// Lets a task go on after `time`, on any server. Meanwhile it is only in the store.
    ///
    /// The time is saved under `name`, which counts as a step's, so a crash neither restarts nor
    /// shortens it. Steps that are in flight beside it end first. The task then starts again from
    /// its top, and skips its saved steps and this wait. A time over 3650 days counts as that.
    ///
    /// # Errors
    /// `not-configured` in a handler or a job, or after the transaction has begun. Otherwise as
    /// [`step`](Self::step). Inside a step, or beside another wait, it does not return: the task is held.
    pub async fn sleep(&self, name: &str, time: Duration) -> Result<(), Refusal> {
        Ok(self.begun().sleep(name, time).await?)
    }

    /// As [`sleep`](Self::sleep), until a time by the clock of the server that first gets here.
    ///
    /// # Errors
    /// As `sleep`.
    pub async fn sleep_until(&self, name: &str, time: SystemTime) -> Result<(), Refusal> {
        Ok(self.begun().sleep_until(name, time).await?)
    }

    /// As [`sleep`](Self::sleep), until a value is [sent](idempotent_core::Task::send) to this task under
    /// `name`. `None` if there is none after `limit`. Every later attempt gets the same answer.
    ///
    /// # Errors
    /// As `sleep`. `record-unreadable` if the value is not a `T`.
    pub async fn signal<T>(&self, name: &str, limit: Duration) -> Result<Option<T>, Refusal>
    where
        T: Serialize + DeserializeOwned,
    {
        Ok(self.begun().signal(name, limit).await?)
    }

    /// Says that the `Err` that follows means "nothing happened; try again after `time`", as a 429 does.
    ///
    /// It costs a task no attempt, and one with `OnUnknown::Hold` goes on. The task waits at least a second,
    /// and longer where many were turned away with it. It is held once its
    /// [`retry_for`](idempotent_core::TaskBuilder::retry_for) is over. Call it inside the step that was turned
    /// away, or right after it. If another step has failed too, the `Err` counts as any other.
    ///
    /// In a handler or a job it does nothing but log the fix.
    pub fn retry_after(&self, time: Duration) {
        self.begun().retry_after(time);
    }

    /// It is boxed so that its type does not mention `E: StepError`. rustc would report a wrong error
    /// type once for each use of a future that did.
    fn with_own_error<'a, T, E: StepError>(
        &'a self,
        step: impl Future<Output = Result<T, Failure<E>>> + 'a,
    ) -> LocalBoxFuture<'a, Result<T, E>> {
        Box::pin(async { step.await.map_err(|failure| self.error_of(failure)) })
    }

    fn error_of<E: StepError>(&self, failure: Failure<E>) -> E {
        match failure {
            Failure::Work(error) => error,
            // A handler's step is refused for the client's own key, and never for one that the service chose.
            Failure::Refused(refusal) if self.context.is_request.get() => {
                E::from_refusal(Refusal::of_request(refusal))
            }
            Failure::Refused(refusal) => E::from_refusal(refusal.into()),
        }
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
