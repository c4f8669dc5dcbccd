//! What a service asks of its store outside a route: jobs, tasks, and the calls for support staff.

use std::{fmt, rc::Rc};

use actix_web::HttpResponse;
use futures::{FutureExt, Stream, TryStreamExt};
use idempotent_core::{
    Erasure, Event, Job, KeyStatus, Lookup, Unfinished,
    adapter::{self, Desk, Response, refuse},
};
use serde::{Serialize, de::DeserializeOwned};
use tracing::Instrument;

use crate::{
    attempt::Attempt,
    context::Context,
    detach::{Detachable, begin_work, in_context, is_inside_running_work},
    http::{refusal::Refusal, response},
    idempotency::Idempotency,
    options::Options,
};

/// What became of a [`Job`]: `Ran`, `Replayed`, `Failed` or `Refused`.
pub type Outcome<T, E> = idempotent_core::Outcome<T, E, Refusal>;

/// A declared task, through which work is submitted and awaited. `I` is its input and `O` its result.
///
/// Make one with [`Idempotency::task`], and give it to the app in `web::Data`. Its methods are those
/// of [`idempotent_core::Task`].
pub type Task<I, O> = idempotent_core::Task<I, O, Refusal>;

/// A task's options, which are those of [`idempotent_core::TaskBuilder`].
pub type TaskBuilder<I, O> = idempotent_core::TaskBuilder<I, O, Refusal>;

impl Idempotency {
    /// Runs `work` once for the job's key, on this service's store and prefix, and gives every
    /// repeat its result. The job has its own options, and takes none of the routes' defaults.
    ///
    /// Once it has started it outlives its client, on actix's runtime. A [drain](Self::drain)
    /// waits for it from this call on, and still admits it if a protected handler or job makes
    /// the call. It does not outlive its server: for that, use a [task](Self::task).
    ///
    /// An `Ok` is stored as JSON. An `Err` or a panic is an unknown outcome.
    ///
    /// ```
    /// use idempotent_actix::{Idempotency, Job, Outcome};
    ///
    /// # #[actix_web::main] async fn main() {
    /// let idempotency = Idempotency::memory();
    /// let ship = |cents: u32| {
    ///     idempotency.run(Job::new("ship", "parcel-7"), async move |_| Ok::<_, ()>(cents))
    /// };
    /// assert!(matches!(ship(3).await, Outcome::Ran(3)));
    /// assert!(matches!(ship(4).await, Outcome::Replayed(3)));
    /// # }
    /// ```
    #[must_use = "a job starts when its future is awaited or spawned"]
    pub fn run<W, F, T, E>(
        &self,
        mut job: Job,
        work: W,
    ) -> impl Future<Output = Outcome<T, E>> + use<W, F, T, E>
    where
        W: FnOnce(Attempt) -> F + 'static,
        F: Future<Output = Result<T, E>> + 'static,
        T: Serialize + DeserializeOwned + 'static,
        E: 'static,
    {
        let engine = self.settings.engine.clone();
        let admission = adapter::admit(&engine, &mut job, is_inside_running_work());
        #[cfg(feature = "dashboard")]
        self.settings.operations.add(job.operation(), &engine);
        let run = move |context: Rc<Context>| async move {
            context.must_finish.set(true);
            let work = |attempt| {
                begin_work(&context, &attempt);
                work(Attempt { context: context.clone() })
            };
            let outcome = engine.run(job, work).await;
            drop(admission);
            outcome
        };
        // It may go on in a task of its own, and its span must keep its parent.
        let run = |context| run(context).in_current_span();
        Detachable::new(Rc::default(), run).map(|it| it.map_refusal(Refusal::from))
    }

    /// Declares the task `name`. Do it once at start-up, on every server, **outside** the
    /// `HttpServer::new` closure and after the store's settings. Keep the name: it is stored.
    ///
    /// An `Err`, a panic or a crash is tried again later, after the saved steps. So a business "no"
    /// is an `Ok`. The work runs on threads of the library's own, within a tokio runtime but no
    /// actix `System`, and its future need not be `Send`. It takes none of the routes' defaults.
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
        self.settings.operations.add(&name, &self.settings.engine);
        adapter::declare(&self.settings.engine, name, async move |attempt, input| {
            let context = Rc::<Context>::default();
            let work = async {
                begin_work(&context, &attempt);
                work(Attempt { context: context.clone() }, input).await
            };
            in_context(&context, work).await
        })
    }

    /// For a test: runs each task that is due, and returns once all have ended, are held, or wait.
    ///
    /// # Errors
    /// If the store fails.
    #[cfg(feature = "testing")]
    pub async fn run_due_tasks(&self) -> Result<(), Refusal> {
        Ok(self.settings.engine.run_due_tasks().await?)
    }

    /// For a test: runs the tasks until each has ended or is held, and advances the clock of this
    /// service's `store` whenever all of them wait. A signal that has not been sent reaches its limit,
    /// and results expire as their time passes.
    ///
    /// # Errors
    /// If the store fails.
    #[cfg(feature = "testing")]
    pub async fn finish_tasks(&self, store: &crate::testing::TestStore) -> Result<(), Refusal> {
        Ok(self.settings.engine.finish_tasks(store).await?)
    }

    /// Looks a key up. `None` if it was never used, was freed, or has expired.
    ///
    /// # Errors
    /// If the lookup is invalid, or the store fails.
    pub async fn status(&self, lookup: &Lookup) -> Result<Option<KeyStatus>, Refusal> {
        Ok(self.settings.engine.status(lookup).await?)
    }

    /// Reads a job's stored result, or a route's JSON body, and runs nothing. `None` until there
    /// is one. It checks no credentials, so give the lookup the caller who is asking.
    ///
    /// # Errors
    /// `response-unavailable` if it was not kept; `record-unreadable` if it is not a `T`;
    /// otherwise if the lookup is invalid or the store fails.
    pub async fn result<T>(&self, lookup: &Lookup) -> Result<Option<T>, Refusal>
    where
        T: Serialize + DeserializeOwned,
    {
        Ok(self.settings.engine.result(lookup).await?)
    }

    /// What [`Attempt::derived_key`](crate::Attempt::derived_key) gave this key for `label`.
    /// `None` if there is no record, or it is a finished one that was looked up by name.
    ///
    /// # Errors
    /// If the lookup is invalid, or the store fails.
    pub async fn derived_key(
        &self,
        lookup: &Lookup,
        label: &str,
    ) -> Result<Option<String>, Refusal> {
        Ok(self.settings.engine.derived_key(lookup, label).await?)
    }

    /// All work that is running or has an unknown outcome, and tasks that wait, in no order. It
    /// walks the whole store.
    ///
    /// A store that cannot list gives `not-configured`. An unreadable record is listed by its
    /// name if its state can still be told, and is otherwise logged and skipped.
    pub fn unfinished(&self) -> impl Stream<Item = Result<Unfinished, Refusal>> + Send + '_ {
        self.settings.engine.unfinished().err_into()
    }

    /// What [is held](Unfinished::is_held), in no order. It reads the index.
    ///
    /// The first call on a store also walks it once. A store that has no index is walked each time.
    pub fn held(&self) -> impl Stream<Item = Result<Unfinished, Refusal>> + Send + '_ {
        self.settings.engine.held().err_into()
    }

    /// The entry that [`unfinished`](Self::unfinished) has for one key, if it has one.
    ///
    /// # Errors
    /// If the lookup is invalid, or the store fails.
    pub async fn find_unfinished(&self, lookup: &Lookup) -> Result<Option<Unfinished>, Refusal> {
        Ok(self.settings.engine.find_unfinished(lookup).await?)
    }

    /// How many entries [`held`](Self::held) has.
    ///
    /// # Errors
    /// If the store fails or cannot list.
    pub async fn count_held(&self) -> Result<u64, Refusal> {
        Ok(self.settings.engine.count_held().await?)
    }

    /// Gives a key whose outcome is unknown the response that retries will get from now on. For a
    /// job or a task, its body is the result as JSON. Returns false, and changes nothing, if the key is in
    /// any other settled state.
    ///
    /// # Errors
    /// `in-progress` while work runs and is not overdue; otherwise if the lookup is invalid, the response is
    /// too large to store or is not of the job's or the task's type, or the store fails.
    pub async fn resolve(&self, lookup: &Lookup, response: HttpResponse) -> Result<bool, Refusal> {
        Ok(Desk::of(&self.settings.engine).resolve(lookup, self.to_stored(response).await?).await?)
    }

    pub(crate) async fn to_stored(&self, response: HttpResponse) -> Result<Response, Refusal> {
        let (_, stored) =
            response::collect(response, self.settings.options.keeping(&Options::UNSET)).await;
        if stored.body().is_err() || stored.status() < 200 {
            let fix = "resolve a key with a whole response that fits the limit";
            return Err(refuse::not_configured(fix).into());
        }
        Ok(stored)
    }

    /// Frees a key whose outcome is unknown, so that the next retry runs, after its saved steps.
    /// A task gets new attempts.
    /// Returns false, and changes nothing, if the key is in any other settled state.
    ///
    /// # Errors
    /// `in-progress` while work runs and is not overdue; otherwise if the lookup is invalid or the store fails.
    pub async fn release(&self, lookup: &Lookup) -> Result<bool, Refusal> {
        Ok(self.settings.engine.release(lookup).await?)
    }

    /// As [`release`](Self::release), and its [failed steps](Unfinished::failed_steps) run again.
    /// First check that no later step has made up for one, as a refund does.
    ///
    /// # Errors
    /// As `release`.
    pub async fn release_with_failed_steps(&self, lookup: &Lookup) -> Result<bool, Refusal> {
        Ok(self.settings.engine.release_with_failed_steps(lookup).await?)
    }

    /// Ends a task with no result. None of its further steps runs, and nothing is undone. Until its
    /// TTL is over it is [`KeyState::Stopped`](crate::KeyState::Stopped), and `wait` and `result` give
    /// `stopped`. Returns false, and changes nothing, if it has ended.
    ///
    /// # Errors
    /// `in-progress` while an attempt runs and is not overdue. `not-configured` for work that is no task.
    /// Otherwise if the lookup is invalid or the store fails.
    pub async fn stop(&self, lookup: &Lookup) -> Result<bool, Refusal> {
        Ok(self.settings.engine.stop(lookup).await?)
    }

    /// Makes a task that has failed due now, in place of its next try. Returns false, and changes
    /// nothing, for any other work, such as a task that sleeps.
    ///
    /// # Errors
    /// If the lookup is invalid, or the store fails.
    pub async fn retry_now(&self, lookup: &Lookup) -> Result<bool, Refusal> {
        Ok(self.settings.engine.retry_now(lookup).await?)
    }

    /// Deletes a key's record, and its business key's, so that the next request runs. It also
    /// deletes a record that is unreadable, unless that may be running. Returns whether there
    /// was one.
    ///
    /// # Errors
    /// `in-progress` while work runs and is not overdue; otherwise if the lookup is invalid or the store fails.
    pub async fn forget(&self, lookup: &Lookup) -> Result<bool, Refusal> {
        Ok(self.settings.engine.forget(lookup).await?)
    }

    /// Removes one caller's stored results, and those of the steps of work that was given up. Their
    /// keys stay protected. It walks the whole store, and names the work that has not ended.
    ///
    /// `caller` is the value that the work's `caller` gives. `7` and `"7"` differ.
    ///
    /// # Errors
    /// If the caller is empty, the store fails or cannot list, or a record that may be the caller's
    /// is unreadable. [`Refusal::erased`] says how far it got, and calling it again is safe.
    pub async fn erase(&self, caller: impl Serialize) -> Result<Erasure, Refusal> {
        Ok(self.settings.engine.erase(caller).await?)
    }

    /// A clone whose actions, such as `release` and `erase`, are in the history under this name
    /// and reason. At most 500 bytes of each are kept.
    pub fn acting_as(&self, who: &str, why: &str) -> Self {
        let mut acting = self.clone();
        acting.settings_mut().engine = self.settings.engine.acting_as(who, why);
        acting
    }

    /// What people and reconcilers have done in the last 30 days, the newest first. A store
    /// that has no index gives `not-configured`.
    pub fn history(&self) -> impl Stream<Item = Result<Event, Refusal>> + Send + '_ {
        self.settings.engine.history().err_into()
    }
}
