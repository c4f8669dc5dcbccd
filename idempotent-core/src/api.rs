//! [`Engine`], which joins the folders and makes no decision of its own.

use std::{fmt, future::ready, sync::Arc, time::Duration};

use futures::{Stream, TryStreamExt};
use serde::{Serialize, de::DeserializeOwned};
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use crate::{
    Refusal,
    admin::{
        Admin,
        decide::Settlement,
        erasure::{self, Erasure},
        failing,
        history::{self, Actor, Event},
        listings,
        moving::Unlisted,
        status::{KeyStatus, Unfinished},
        sweep,
    },
    engine::{
        Core,
        attempt::Attempt,
        driver::Driver,
        job::{Closure, Job, Outcome},
        keeper::Keeper,
    },
    policy::MAX_TIME,
    record::results::{self, Readers},
    records::{Records, lookup::Lookup, moving::Old},
    store::{Store, StoreError, Wanted, address::AddressError, connect},
    tasks::{builder::TaskBuilder, kind::Roster, poll::Host},
    telemetry::Trace,
};

/// Runs work once for a key, on one store. Clones share the store and what is running.
///
/// It needs a tokio runtime, of either flavour, with timers on. Leases are renewed, and failed saves
/// retried, on one thread of the library's own.
///
/// # Panics
/// A [task](Self::task) keeps the settings that it was declared with. So a method that changes one
/// panics after that.
#[derive(Clone)]
pub struct Engine {
    pub(crate) core: Core,
    pub(crate) admin: Admin,
    roster: Arc<Roster>,
    pub(crate) gauges: Option<Arc<AbortOnDropHandle<()>>>,
}

impl Engine {
    /// An engine on `store`.
    pub fn new(store: impl Store) -> Self {
        Self::on(Arc::new(store))
    }

    /// An engine on the store at `address`: `memory:`, a Redis, PostgreSQL or Memcached URL, or a
    /// StackExchange.Redis or Npgsql connection string. On PostgreSQL it migrates, and the other
    /// stores connect on first use.
    ///
    /// # Errors
    /// If the address is malformed or needs a cargo feature that is off, or the migration fails.
    pub async fn connect(address: impl AsRef<str>) -> Result<Self, AddressError> {
        connect::to(address.as_ref()).await.map(Self::on)
    }

    fn on(store: Arc<dyn Store>) -> Self {
        let core = Core::new(Arc::new(Records::on(store)), Keeper::default(), sweep::now_and_then);
        Self::joining(core, Arc::default(), Arc::default(), Arc::default())
    }

    fn joining(core: Core, roster: Arc<Roster>, readers: Arc<Readers>, actor: Arc<Actor>) -> Self {
        let admin = Admin {
            records: core.records.clone(),
            keeper: core.keeper.clone(),
            board: Arc::default(),
            readers,
            actor,
            unfinished: Arc::new(core.records.listing(Wanted::Unfinished)),
        };
        #[cfg(feature = "metrics")]
        let gauges = crate::admin::gauges::start(admin.clone());
        #[cfg(not(feature = "metrics"))]
        let gauges = None;
        Self { core, admin, roster, gauges }
    }

    #[track_caller]
    fn check_no_tasks(&self, setting: &str) {
        assert!(
            !self.admin.board.has_tasks(),
            "`{setting}` comes after `task`, so that task would go without it: \
             give all settings first, then declare the tasks"
        );
    }

    #[track_caller]
    fn with(mut self, setting: &str, change: impl FnOnce(&mut Records)) -> Self {
        self.check_no_tasks(setting);
        let records = Arc::make_mut(&mut self.core.records);
        change(records);
        records.duty = Arc::default();
        Self::joining(self.core, self.roster, self.admin.readers, self.admin.actor)
    }

    /// Keeps services on one store apart, and starts each record's name. Default: `idem`.
    ///
    /// Records made under another prefix are not found, so their keys run again.
    #[must_use]
    pub fn prefix(self, prefix: &str) -> Self {
        self.with("prefix", |records| records.prefix = prefix.into())
    }

    /// How long one store call may take before it counts as failed. Default: 2 seconds.
    #[must_use]
    pub fn store_timeout(self, timeout: Duration) -> Self {
        self.with("store_timeout", |records| records.terms.limit = timeout.min(MAX_TIME))
    }

    /// Accepts a store that may evict records, and with it that an evicted key runs again.
    /// Default: new work on such a store is `not-configured`, and [`ping`](Self::ping) fails.
    #[must_use]
    pub fn allow_eviction(self) -> Self {
        self.with("allow_eviction", |records| records.terms.allows_eviction = true)
    }

    /// Accepts a store that may lose accepted tasks: a Redis with neither an append-only file nor a
    /// replica, or one that cannot list its keys. Default: `submit` is `not-configured` there.
    #[must_use]
    pub fn allow_data_loss(self) -> Self {
        self.with("allow_data_loss", |records| records.terms.allows_data_loss = true)
    }

    /// Encrypts results, steps, callers and keys before they reach the store. Default: off.
    ///
    /// Records in clear text still replay. One that no key opens is `record-unreadable`.
    #[cfg(feature = "encryption")]
    #[must_use]
    pub fn encrypt_with(self, keyring: crate::Keyring) -> Self {
        self.with("encrypt_with", |records| {
            (records.terms.encrypts, records.keyring) = (keyring.encrypts(), Some(keyring))
        })
    }

    /// Serves on this store and on `old`'s together, so that the service can move with no second run.
    /// Of `old`, only its store is used. Default: no move.
    ///
    /// Deploy this everywhere, call [`finish_move`](Self::finish_move), then deploy without it. If
    /// either store is down, nothing new runs. A step that is skipped, two names for one store, or a
    /// setting on `old` alone is `not-configured`.
    #[must_use]
    pub fn moving_from(self, old: Self) -> Self {
        old.check_no_tasks("moving_from");
        self.with("moving_from", |records| records.old = Some(Old::new(&old.core.records, records)))
    }

    /// Closes the old store, and brings over all that only it has, each with the time that it has
    /// left. Returns how many records that was. Call it once no server has the old store alone: one
    /// that does refuses new work from then on. The new store serves alone only after this.
    ///
    /// It takes some seconds at least. It can be dropped and called again, also on several servers at once.
    ///
    /// # Errors
    /// If a store fails or a record is unreadable, so that one may be missing, or if work on the old
    /// store alone has not ended within a minute. `not-configured` if the old store cannot list: see
    /// [`finish_move_after_waiting`](Self::finish_move_after_waiting).
    pub async fn finish_move(&self) -> Result<u64, Refusal> {
        crate::admin::moving::finish(&self.core.records, Unlisted::Nothing).await
    }

    /// As [`finish_move`](Self::finish_move), for an old store that cannot list. With it you say that
    /// its held keys are settled, and that all its other records have expired.
    ///
    /// # Errors
    /// As `finish_move`, except that the store need not list.
    pub async fn finish_move_after_waiting(&self) -> Result<u64, Refusal> {
        crate::admin::moving::finish(&self.core.records, Unlisted::WaitedFor).await
    }

    /// Takes [`finish_move`](Self::finish_move) back, so that servers may have the old store alone again.
    ///
    /// # Errors
    /// `not-configured` once a server has had the new store alone. Otherwise if a store fails.
    pub async fn reopen_old_store(&self) -> Result<(), Refusal> {
        crate::admin::moving::reopen(&self.core.records).await
    }

    /// Runs `work` once for the job's key, and gives every repeat its result.
    ///
    /// An `Ok` is stored as JSON. If it is over 1 MiB or cannot be read back, repeats get
    /// `response-unavailable` instead. An `Err`, a panic, or dropping this future while the work
    /// runs is an unknown outcome, unless the work [overrules](Attempt::overrule) that. An `Err`
    /// cannot be stored, so [`Disposition::Store`](crate::Disposition::Store) holds its key.
    pub async fn run<T, E, F>(&self, job: Job, work: impl FnOnce(Attempt) -> F) -> Outcome<T, E>
    where
        T: Serialize + DeserializeOwned,
        F: Future<Output = Result<T, E>>,
    {
        self.admin.readers.learn::<T>(job.operation());
        let (identity, mut task) = (job.identify(&self.core.records.prefix), Closure::new(work));
        let trace = Trace::start(identity.as_ref().ok());
        let answer = match identity {
            Ok(identity) => {
                let driver = Driver::new(&self.core, &job.policy, &mut task);
                driver.drive(Some(&identity)).instrument(trace.span.clone()).await
            }
            Err(refusal) => Err(refusal),
        };
        let outcome = answer.map_or_else(Outcome::Refused, |answer| task.outcome(answer));
        match &outcome {
            Outcome::Refused(refusal) => trace.refused(refusal),
            Outcome::Replayed(_) => trace.answered("replayed"),
            Outcome::Ran(_) | Outcome::Failed(_) => trace.answered("ran"),
        }
        outcome
    }

    /// Declares the task `name`. Do it once at start-up, on every server, after the engine's
    /// settings. Keep the name: it is stored.
    ///
    /// An `Err`, a panic or a crash is tried again later, after the saved steps. So a business "no"
    /// is an `Ok`. The work runs on threads of the library's own, within a tokio runtime.
    ///
    /// ```
    /// # use std::time::Duration;
    /// use idempotent_core::{Engine, MemoryStore};
    ///
    /// # #[tokio::main] async fn main() -> anyhow::Result<()> {
    /// let engine = Engine::new(MemoryStore::new());
    /// let double = engine.task("double", async |_, n: u32| anyhow::Ok(2 * n)).start();
    ///
    /// double.submit("a", &21).await?;
    /// assert_eq!(double.wait("a", Duration::from_secs(30)).await?, Some(42));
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
        self.declare(name.into(), work)
    }

    pub(crate) fn declare<I, O, E, R>(
        &self,
        name: String,
        work: impl AsyncFn(Attempt, I) -> Result<O, E> + Send + Sync + 'static,
    ) -> TaskBuilder<I, O, R>
    where
        I: Serialize + DeserializeOwned + 'static,
        O: Serialize + DeserializeOwned + 'static,
        E: fmt::Display,
    {
        self.admin.readers.learn::<O>(&name);
        let host = Host {
            core: self.core.clone(),
            board: self.admin.board.clone(),
            roster: self.roster.clone(),
            _gauges: self.gauges.clone().map(|gauges| gauges as _),
        };
        TaskBuilder::new(host, name, work)
    }

    /// Checks that new work can be protected, for a readiness probe.
    ///
    /// # Errors
    /// If the store does not take a write in time, while saves are behind, while the library's own
    /// threads are in trouble, or after [`drain`](Self::drain).
    pub async fn ping(&self) -> Result<(), Refusal> {
        if self.core.keeper.busy.is_closed() {
            return Err(Refusal::draining());
        }
        let limit = self.core.records.terms.limit;
        if limit.is_zero() {
            return Err(Refusal::not_configured("set the store's timeout to at least 1 ms"));
        }
        self.core.check_room()?;
        self.core.keeper.runtime.check(limit).await.map_err(StoreError::unavailable)?;
        Ok(self.core.records.ping().await?)
    }

    /// Stops claiming keys and taking tasks, then waits until running work has finished and is saved.
    ///
    /// From then on new keys get `store-unavailable`, and finished ones still replay. Returns
    /// whether everything finished within `limit`. If not, it cancels the tasks that do not hold,
    /// and takes up to one store timeout more to hand them to other servers.
    pub async fn drain(&self, limit: Duration) -> bool {
        let busy = &self.core.keeper.busy;
        busy.close();
        let drained = tokio::time::timeout(limit, busy.wait()).await.is_ok();
        if !drained {
            tracing::warn!(unfinished = busy.len(), "gave up waiting for the drain");
            let tasks = &self.core.keeper.to_hand_back;
            tasks.close();
            self.core.keeper.gave_up.cancel();
            let _ = tokio::time::timeout(self.core.records.terms.limit, tasks.wait()).await;
        }
        drained
    }

    /// Looks a key up. `None` if it was never used, was freed, or has expired.
    ///
    /// # Errors
    /// If the lookup is invalid, or the store fails.
    pub async fn status(&self, lookup: &Lookup) -> Result<Option<KeyStatus>, Refusal> {
        self.admin.status(lookup).await
    }

    /// Reads a job's stored result, and runs nothing. `None` until there is one.
    ///
    /// # Errors
    /// `response-unavailable` if it was not kept; `record-unreadable` if it is not a `T`;
    /// otherwise if the lookup is invalid or the store fails.
    pub async fn result<T>(&self, lookup: &Lookup) -> Result<Option<T>, Refusal>
    where
        T: Serialize + DeserializeOwned,
    {
        self.admin.result(lookup).await?.map(|json| results::read(&json)).transpose()
    }

    /// What [`Attempt::derived_key`] gave this key for `label`. `None` if there is no record, or
    /// it is a finished one that was looked up by name.
    ///
    /// # Errors
    /// If the lookup is invalid, or the store fails.
    pub async fn derived_key(
        &self,
        lookup: &Lookup,
        label: &str,
    ) -> Result<Option<String>, Refusal> {
        self.admin.derived_key(lookup, label).await
    }

    /// All work that is running or has an unknown outcome, and tasks that wait, in no order. It
    /// walks the whole store.
    ///
    /// A store that cannot list gives `not-configured`. An unreadable record is listed by its
    /// name if its state can still be told, and is otherwise logged and skipped.
    pub fn unfinished(&self) -> impl Stream<Item = Result<Unfinished, Refusal>> + Send + '_ {
        listings::unfinished(&self.core.records, &self.admin.unfinished).err_into()
    }

    /// What [is held](Unfinished::is_held), in no order. It reads the index.
    ///
    /// The first call on a store also walks it once. A store that has no index is walked each time.
    pub fn held(&self) -> impl Stream<Item = Result<Unfinished, Refusal>> + Send + '_ {
        listings::held(&self.admin).err_into()
    }

    /// The entry that [`unfinished`](Self::unfinished) has for one key, if it has one.
    ///
    /// # Errors
    /// If the lookup is invalid, or the store fails.
    pub async fn find_unfinished(&self, lookup: &Lookup) -> Result<Option<Unfinished>, Refusal> {
        self.admin.entry(lookup).await
    }

    /// How many entries [`held`](Self::held) has.
    ///
    /// # Errors
    /// If the store fails or cannot list.
    pub async fn count_held(&self) -> Result<u64, Refusal> {
        self.held().try_fold(0, |count, _| ready(Ok(count + 1))).await
    }

    /// Gives a job whose outcome is unknown, or a task, the result that repeats will get from now on.
    /// Returns false, and changes nothing, if the key is in any other settled state.
    ///
    /// # Errors
    /// `in-progress` while an attempt runs and is not overdue. `not-configured` if this engine knows the work's type, and
    /// `result` is not one. Otherwise if the lookup is invalid or the store fails.
    pub async fn resolve(&self, lookup: &Lookup, result: impl Serialize) -> Result<bool, Refusal> {
        let settlement = Settlement::Resolve(results::of_person(&result)?);
        Ok(self.admin.settle(lookup, settlement).await?.is_some())
    }

    /// Frees a key whose outcome is unknown, so that the next repeat runs, after its saved steps.
    /// A task gets new attempts.
    /// Returns false, and changes nothing, if the key is in any other settled state.
    ///
    /// # Errors
    /// `in-progress` while an attempt runs and is not overdue; otherwise if the lookup is invalid or the store fails.
    pub async fn release(&self, lookup: &Lookup) -> Result<bool, Refusal> {
        Ok(self.admin.settle(lookup, Settlement::Release).await?.is_some())
    }

    /// As [`release`](Self::release), and its [failed steps](Unfinished::failed_steps) run again.
    /// First check that no later step has made up for one, as a refund does.
    ///
    /// # Errors
    /// As `release`.
    pub async fn release_with_failed_steps(&self, lookup: &Lookup) -> Result<bool, Refusal> {
        Ok(self.admin.settle(lookup, Settlement::ReleaseWithFailedSteps).await?.is_some())
    }

    /// Ends a task with no result. None of its further steps runs, and nothing is undone. Until its
    /// TTL is over it is [`KeyState::Stopped`](crate::KeyState::Stopped), and `wait` and `result` give
    /// `stopped`. Returns false, and changes nothing, if it has ended.
    ///
    /// # Errors
    /// `in-progress` while an attempt runs and is not overdue. `not-configured` for work that is no task.
    /// Otherwise if the lookup is invalid or the store fails.
    pub async fn stop(&self, lookup: &Lookup) -> Result<bool, Refusal> {
        Ok(self.admin.settle(lookup, Settlement::Stop).await?.is_some())
    }

    /// Makes a task that has failed due now, in place of its next try. Returns false, and changes
    /// nothing, for any other work, such as a task that sleeps.
    ///
    /// # Errors
    /// If the lookup is invalid, or the store fails.
    pub async fn retry_now(&self, lookup: &Lookup) -> Result<bool, Refusal> {
        Ok(failing::retry_now(&self.admin, lookup).await?.is_some())
    }

    /// Deletes a key's record, and its business key's, so that the next request runs. It also
    /// deletes a record that is unreadable, unless that may be running. Returns whether there
    /// was one.
    ///
    /// # Errors
    /// `in-progress` while an attempt runs and is not overdue; otherwise if the lookup is invalid or the store fails.
    pub async fn forget(&self, lookup: &Lookup) -> Result<bool, Refusal> {
        self.admin.forget(lookup).await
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
        erasure::erase(&self.admin, caller).await
    }

    /// A clone whose actions, such as `release` and `erase`, are in the history under this name
    /// and reason. At most 500 bytes of each are kept.
    #[must_use]
    pub fn acting_as(&self, who: &str, why: &str) -> Self {
        let mut acting = self.clone();
        acting.admin.actor = Arc::new(Actor::new(who, why));
        acting
    }

    /// What people and reconcilers have done in the last 30 days, the newest first. A store
    /// that has no index gives `not-configured`.
    pub fn history(&self) -> impl Stream<Item = Result<Event, Refusal>> + Send + '_ {
        history::until(&self.core.records, u64::MAX).err_into()
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let prefix = &self.core.records.prefix;
        f.debug_struct("Engine").field("prefix", prefix).finish_non_exhaustive()
    }
}
