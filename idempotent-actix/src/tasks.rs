//! Tasks on the service's own store.

use std::{fmt, rc::Rc, time::Duration};

use idempotent_core::OnUnknown;
use serde::{Serialize, de::DeserializeOwned};

#[cfg(feature = "postgres")]
use crate::transaction::Transaction;
use crate::{
    attempt::Attempt,
    context::Context,
    detach::{begin_work, in_context},
    http::refusal::Refusal,
    idempotency::Idempotency,
};

/// A declared task, through which work is submitted and awaited. `I` is its input and `O` its result.
///
/// Once [`submit`](Self::submit) has returned, the task ends in a result or before a person, on any
/// server that declares it. Make one with [`Idempotency::task`], and give it to the app in `web::Data`.
pub struct Task<I, O>(idempotent_core::Task<I, O>);

/// A task's options. Nothing is declared until [`start`](Self::start).
#[must_use = "call `start`"]
pub struct TaskBuilder<I, O>(idempotent_core::TaskBuilder<I, O>);

impl Idempotency {
    /// Declares the task `name`. Do it once at start-up, on every server, **outside** the
    /// `HttpServer::new` closure. Keep the name: it is stored.
    ///
    /// An `Err`, a panic or a crash is tried again later, after the saved steps. So a business "no"
    /// is an `Ok`. The work runs on threads of the library's own, each with a tokio runtime, and
    /// its future need not be `Send`. It takes none of the routes' defaults.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # async fn charge(_key: String, _cents: u64) -> anyhow::Result<String> { Ok("paid".into()) }
    /// use idempotent_actix::{Attempt, Idempotency};
    ///
    /// async fn pay(attempt: Attempt, cents: u64) -> anyhow::Result<String> {
    ///     attempt.step("charge", charge(attempt.derived_key("charge"), cents)).await
    /// }
    ///
    /// # #[actix_web::main] async fn main() -> anyhow::Result<()> {
    /// let payments = Idempotency::memory().task("pay", pay).start();
    /// payments.submit("order-7", &500).await?;
    /// assert_eq!(payments.wait("order-7", Duration::from_secs(30)).await?.unwrap(), "paid");
    /// # Ok(()) }
    /// ```
    pub fn task<I, O, E>(
        &self,
        name: impl Into<String>,
        work: impl AsyncFn(Attempt, I) -> Result<O, E> + Send + Sync + 'static,
    ) -> TaskBuilder<I, O>
    where
        I: Serialize + DeserializeOwned + 'static,
        O: Serialize + DeserializeOwned + 'static,
        E: fmt::Display,
    {
        let name = name.into();
        #[cfg(feature = "dashboard")]
        self.0.operations.add(&name, &self.0.engine);
        TaskBuilder(self.0.engine.task(name, async move |attempt, input| {
            let context = Rc::<Context>::default();
            let work = async {
                begin_work(&context, &attempt);
                work(Attempt(context.clone()), input).await
            };
            in_context(&context, work).await
        }))
    }
}

impl<I, O> TaskBuilder<I, O> {
    /// After how many failed attempts it is parked. At least 1. Default: 10, over about 40 minutes.
    pub fn attempts(self, attempts: u32) -> Self {
        Self(self.0.attempts(attempts))
    }

    /// How many this server runs at once. With 0 it only submits. Default: 64.
    pub fn concurrency(self, most: usize) -> Self {
        Self(self.0.concurrency(most))
    }

    /// How long the result is kept, and its key makes no second task. Default: a day.
    pub fn ttl(self, ttl: Duration) -> Self {
        Self(self.0.ttl(ttl))
    }

    /// How long a silent server keeps the task, before another takes it over. Default: 20 seconds.
    pub fn lease(self, lease: Duration) -> Self {
        Self(self.0.lease(lease))
    }

    /// Cancels an attempt that takes longer, which then counts as failed. Default: no limit.
    pub fn max_run(self, max_run: Duration) -> Self {
        Self(self.0.max_run(max_run))
    }

    /// With [`OnUnknown::Hold`], the first `Err`, panic or crash parks it. Default: it is tried again.
    pub fn on_unknown(self, on_unknown: OnUnknown) -> Self {
        Self(self.0.on_unknown(on_unknown))
    }

    /// Says that the work uses its transaction. If it also holds, an attempt then starts only once
    /// it has a connection, so that a busy pool does not park it.
    #[cfg(feature = "postgres")]
    pub fn with_transaction(self) -> Self {
        Self(self.0.with_transaction())
    }

    /// From now until it drains, this server takes its share, whether or not the handle is kept.
    pub fn start(self) -> Task<I, O> {
        Task(self.0.start())
    }
}

impl<I, O> Task<I, O>
where
    I: Serialize + DeserializeOwned,
    O: Serialize + DeserializeOwned,
{
    /// The same task, with keys that belong to `caller`. Default: shared by all callers.
    #[must_use]
    pub fn caller(&self, caller: impl Serialize) -> Self {
        Self(self.0.caller(caller))
    }

    /// The same task, with what a person sees beside what it submits, such as an order's number. At
    /// most 512 bytes of its JSON are kept. Default: none.
    #[must_use]
    pub fn note(&self, value: impl Serialize) -> Self {
        Self(self.0.note(value))
    }

    /// Stores the task for `key`, and starts it here at once if there is room. The same key and
    /// input again make no second task. In a handler, make the key with [`Attempt::derived_key`].
    ///
    /// # Errors
    /// `request-mismatch` if the key has another input. `request-too-large` for an input of over
    /// 256 KiB as JSON. `not-configured` if the store cannot keep tasks, or the input would not come
    /// back from its JSON. After `store-unavailable` the task may still run: submit it again.
    pub async fn submit(&self, key: impl Serialize, input: &I) -> Result<(), Refusal> {
        Ok(self.0.submit(key, input).await?)
    }

    /// As [`submit`](Self::submit), inside a transaction: the task exists if and only if that commits.
    ///
    /// # Errors
    /// As `submit`. `not-configured` if the transaction is on another store.
    #[cfg(feature = "postgres")]
    pub async fn submit_in(
        &self,
        transaction: &mut Transaction,
        key: impl Serialize,
        input: &I,
    ) -> Result<(), Refusal> {
        let submitted = self.0.submit_in(transaction.begun(), key, input).await;
        submitted.map_err(|refusal| transaction.attempt.refused(refusal.into()))
    }

    /// The result for `key`, as soon as there is one. `None` if there is none after `limit`: the
    /// task still runs, waits or is parked, or was never submitted.
    ///
    /// # Errors
    /// `response-unavailable` if the result was not kept or was erased; `record-unreadable` if it is
    /// not an `O`; otherwise if the key is invalid or the store fails.
    pub async fn wait(&self, key: impl Serialize, limit: Duration) -> Result<Option<O>, Refusal> {
        Ok(self.0.wait(key, limit).await?)
    }
}

impl<I, O> Clone for Task<I, O> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<I, O> fmt::Debug for Task<I, O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl<I, O> fmt::Debug for TaskBuilder<I, O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
