//! Tasks on the service's own store.

use std::{fmt, time::Duration};

use idempotent_core::OnUnknown;
use serde::{Serialize, de::DeserializeOwned};

use crate::http::refusal::Refusal;
#[cfg(feature = "postgres")]
use crate::transaction::Transaction;

/// A declared task, through which work is submitted and awaited. `I` is its input and `O` its result.
///
/// Once [`submit`](Self::submit) has returned, the task ends in a result or before a person, on any
/// server that declares it. Make one with [`Idempotency::task`](crate::Idempotency::task), and give it to the app in `web::Data`.
pub struct Task<I, O>(idempotent_core::Task<I, O>);

/// A task's options. Nothing is declared until [`start`](Self::start).
#[must_use = "call `start`"]
pub struct TaskBuilder<I, O>(pub(crate) idempotent_core::TaskBuilder<I, O>);

impl<I, O> TaskBuilder<I, O> {
    /// After how many failed attempts it is parked. A saved step starts the count again. At least 1.
    /// Default: 10, over about 40 minutes.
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

    /// An attempt comes before a person once it has saved no step for this long. It goes on running
    /// until they end it. Default: 10 minutes.
    pub fn overdue_after(self, time: Duration) -> Self {
        Self(self.0.overdue_after(time))
    }

    /// With [`OnUnknown::Hold`], the first `Err`, panic or crash parks it. Default: it is tried again.
    pub fn on_unknown(self, on_unknown: OnUnknown) -> Self {
        Self(self.0.on_unknown(on_unknown))
    }

    /// Says that the work uses its transaction. If it also holds, its steps then run only once
    /// it has a connection.
    #[cfg(feature = "postgres")]
    pub fn with_transaction(self) -> Self {
        Self(self.0.with_transaction())
    }

    /// From now until it drains, this server takes its share, whether or not the handle is kept.
    ///
    /// # Panics
    /// If this name has been started on this `Idempotency` or a clone of it, under the same prefix.
    #[track_caller]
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

    /// Stores the task for `key`, and starts it here at once if it is next and there is room. The
    /// same key and input again make no second task. In a handler, make the key with
    /// [`derived_key`](crate::Attempt::derived_key): the first attempt's input then wins.
    ///
    /// # Errors
    /// `request-mismatch` if any other key has another input, which a protected handler passes on as
    /// `not-configured`. `request-too-large` for an input of over 256 KiB as JSON. `not-configured`
    /// if the store cannot keep tasks or may lose them, or the input would not come back from its
    /// JSON. After `store-unavailable` the task may still run: submit it again.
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
    /// task still runs, waits or is parked, or was never submitted. A task that calls this holds no
    /// place meanwhile.
    ///
    /// # Errors
    /// `response-unavailable` if the result was erased; `record-unreadable` if it is not an `O`;
    /// otherwise if the key is invalid, or the store still fails after `limit`.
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
