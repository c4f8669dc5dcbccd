//! Runs work once for a key. `driver` is the path of a request, and `decide` makes its decisions.

mod admin;
pub(crate) mod attempt;
mod claim;
#[cfg(feature = "postgres")]
pub(crate) mod commit;
mod decide;
pub(crate) mod desk;
pub(crate) mod driver;
pub(crate) mod erasure;
#[cfg(feature = "metrics")]
mod gauges;
pub(crate) mod history;
mod index;
pub(crate) mod job;
mod keeper;
mod lease;
mod listings;
pub(crate) mod lookup;
mod moving;
mod own;
mod records;
mod results;
pub(crate) mod status;
mod steps;
mod sweep;
pub(crate) mod tasks;
mod waiting;
mod write;

use std::{fmt, future::ready, sync::Arc, time::Duration};

use futures::{Stream, TryStreamExt};
use serde::{Serialize, de::DeserializeOwned};
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use self::{
    admin::Admin,
    attempt::Attempt,
    driver::{Answer, Driver, Work},
    erasure::Erasure,
    history::{Actor, Event},
    job::{Closure, Job, Outcome},
    keeper::Keeper,
    lookup::Lookup,
    records::Records,
    results::Readers,
    status::{KeyStatus, Unfinished},
    tasks::Board,
    waiting::Rooms,
};
use crate::{
    Refusal,
    policy::{MAX_TIME, Policy},
    record::Response,
    request::{Identity, Request},
    store::{Listing, Store, Terms, Wanted, address::AddressError, connect},
    telemetry::Trace,
};

/// Short enough that a record's name fits Redis's smallest allocation for it.
const DEFAULT_PREFIX: &str = "idem";

/// Runs work once for a key, on one store. Clones share the store and what is running.
///
/// It needs a tokio runtime, of either flavour, with timers on. Leases are renewed, and failed saves
/// retried, on one thread of the library's own.
#[derive(Clone)]
pub struct Engine {
    records: Arc<Records>,
    keeper: Arc<Keeper>,
    rooms: Arc<Rooms>,
    unfinished: Arc<Listing>,
    board: Arc<Board>,
    readers: Arc<Readers>,
    actor: Arc<Actor>,
    gauges: Option<Arc<AbortOnDropHandle<()>>>,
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
        let records = Arc::new(Records {
            store,
            old: None,
            prefix: DEFAULT_PREFIX.into(),
            terms: Terms::DEFAULT,
            pace: Arc::default(),
            #[cfg(feature = "encryption")]
            keyring: None,
        });
        let unfinished = Arc::new(records.listing(Wanted::Unfinished));
        let (keeper, rooms, board, readers, actor, gauges) = Default::default();
        Self { records, keeper, rooms, unfinished, board, readers, actor, gauges }.with(|_| {})
    }

    fn with(mut self, change: impl FnOnce(&mut Records)) -> Self {
        change(Arc::make_mut(&mut self.records));
        (self.board, self.gauges) = Default::default();
        self.unfinished = Arc::new(self.records.listing(Wanted::Unfinished));
        #[cfg(feature = "metrics")]
        {
            self.gauges = gauges::start(self.clone());
        }
        self
    }

    /// Keeps services on one store apart, and starts each record's name. Default: `idem`.
    ///
    /// Records made under another prefix are not found, so their keys run again.
    #[must_use]
    pub fn prefix(self, prefix: &str) -> Self {
        self.with(|records| records.prefix = prefix.into())
    }

    /// How long one store call may take before it counts as failed. Default: 2 seconds.
    #[must_use]
    pub fn store_timeout(self, timeout: Duration) -> Self {
        self.with(|records| records.terms.limit = timeout.min(MAX_TIME))
    }

    /// Accepts a store that may evict records, and with it that an evicted key runs again.
    /// Default: new work on such a store is `not-configured`, and [`ping`](Self::ping) fails.
    #[must_use]
    pub fn allow_eviction(self) -> Self {
        self.with(|records| records.terms.allows_eviction = true)
    }

    /// Encrypts results, steps, callers and keys before they reach the store. Default: off.
    ///
    /// Records in clear text still replay. One that no key opens is `record-unreadable`.
    #[cfg(feature = "encryption")]
    #[must_use]
    pub fn encrypt_with(self, keyring: crate::Keyring) -> Self {
        self.with(|records| {
            (records.terms.encrypts, records.keyring) = (keyring.encrypts(), Some(keyring))
        })
    }

    /// Serves on this store and on `old`'s together, so that the service can move with no second run.
    /// Of `old`, only its store is used. Default: no move.
    ///
    /// Deploy this everywhere, call [`finish_move`](Self::finish_move), then deploy without it. If
    /// either store is down, nothing new runs. Two names for one store are `not-configured`.
    #[must_use]
    pub fn moving_from(self, old: Self) -> Self {
        self.with(|records| records.old = Some(moving::Old::new(old.records.store.clone())))
    }

    /// Brings over all that only the old store has, each with the time that it has left, and returns how
    /// many records that was. Call it once no server has the old store alone.
    ///
    /// It can be dropped and called again, also on several servers at once.
    ///
    /// # Errors
    /// If a store fails or a record is unreadable, so that one may be missing. `not-configured` if the
    /// old store cannot list: then wait until its records have expired.
    pub async fn finish_move(&self) -> Result<u64, Refusal> {
        moving::finish::finish(&self.records).await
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
        self.readers.learn::<T>(job.operation());
        let (trace, mut task) = (Trace::start(), Closure::new(&job, work));
        let answer = match job.identify(&self.records.prefix) {
            Ok(identity) => {
                self.drive(&job.policy, Some(&identity), &mut task, &trace)
                    .instrument(trace.0.clone())
                    .await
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

    /// Checks that new work can be protected, for a readiness probe.
    ///
    /// # Errors
    /// If the store does not take a write in time, while saves are behind, or after [`drain`](Self::drain).
    pub async fn ping(&self) -> Result<(), Refusal> {
        if self.keeper.busy.is_closed() {
            return Err(Refusal::draining());
        }
        self.keeper.check_room()?;
        Ok(self.records.ping().await?)
    }

    /// Stops claiming keys and taking tasks, then waits until running work has finished and is saved.
    ///
    /// From then on new keys get `store-unavailable`, and finished ones still replay. Returns
    /// whether everything finished within `limit`.
    pub async fn drain(&self, limit: Duration) -> bool {
        let busy = &self.keeper.busy;
        busy.close();
        let drained = tokio::time::timeout(limit, busy.wait()).await.is_ok();
        if !drained {
            tracing::warn!(unfinished = busy.len(), "gave up waiting for the drain");
        }
        drained
    }

    fn admin(&self) -> Admin<'_> {
        Admin(&self.records, self)
    }

    /// Looks a key up. `None` if it was never used, was freed, or has expired.
    ///
    /// # Errors
    /// If the lookup is invalid, or the store fails.
    pub async fn status(&self, lookup: &Lookup) -> Result<Option<KeyStatus>, Refusal> {
        self.admin().status(lookup).await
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
        self.admin().response(lookup).await?.map(|it| results::read(it.body()?)).transpose()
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
        self.admin().derived_key(lookup, label).await
    }

    /// All work that is running or has an unknown outcome, and tasks that wait, in no order. It
    /// walks the whole store.
    ///
    /// A store that cannot list gives `not-configured`. An unreadable record is listed by its
    /// name if its state can still be told, and is otherwise logged and skipped.
    pub fn unfinished(&self) -> impl Stream<Item = Result<Unfinished, Refusal>> + Send + '_ {
        listings::unfinished(&self.records, &self.unfinished).err_into()
    }

    /// What [needs a person](Unfinished::is_held), in no order. It reads the index.
    ///
    /// The first call on a store also walks it once. A store that has no index is walked each time.
    pub fn held(&self) -> impl Stream<Item = Result<Unfinished, Refusal>> + Send + '_ {
        let watched = listings::watched(self);
        watched.try_filter(|it| ready(it.is_held())).err_into()
    }

    /// The entry that [`unfinished`](Self::unfinished) has for one key, if it has one.
    ///
    /// # Errors
    /// If the lookup is invalid, or the store fails.
    pub async fn find_unfinished(&self, lookup: &Lookup) -> Result<Option<Unfinished>, Refusal> {
        self.admin().entry(lookup).await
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
    /// `in-progress` while an attempt runs. `not-configured` if this engine knows the work's type, and
    /// `result` is not one. Otherwise if the lookup is invalid or the store fails.
    pub async fn resolve(&self, lookup: &Lookup, result: impl Serialize) -> Result<bool, Refusal> {
        let response = results::response(results::write(&result)?);
        self.resolve_with(lookup, response).await
    }

    /// Frees a key whose outcome is unknown, so that the next repeat runs, after its saved steps.
    /// A task gets new attempts.
    /// Returns false, and changes nothing, if the key is in any other settled state.
    ///
    /// # Errors
    /// `in-progress` while an attempt runs; otherwise if the lookup is invalid or the store fails.
    pub async fn release(&self, lookup: &Lookup) -> Result<bool, Refusal> {
        Ok(self.admin().settle(lookup, None).await?.is_some())
    }

    /// Deletes a key's record, and its business key's, so that the next request runs. It also
    /// deletes a record that is unreadable, unless that may be running. Returns whether there
    /// was one.
    ///
    /// # Errors
    /// `in-progress` while an attempt runs; otherwise if the lookup is invalid or the store fails.
    pub async fn forget(&self, lookup: &Lookup) -> Result<bool, Refusal> {
        self.admin().forget(lookup).await
    }

    /// Removes one caller's stored results, and those of the steps of work that was given up. Their
    /// keys stay protected: a repeat gets `response-unavailable`. It walks the whole store.
    ///
    /// `caller` is the value that the work's `caller` gives. `7` and `"7"` differ.
    ///
    /// # Errors
    /// If the caller is empty, or the store fails before anything is erased. A later failure is in
    /// the [`Erasure`], with how far it got.
    pub async fn erase(&self, caller: impl Serialize) -> Result<Erasure, Refusal> {
        erasure::erase(self, caller).await
    }

    /// As [`erase`](Self::erase), and gives only the count. It does not tell of work that is left.
    ///
    /// # Errors
    /// If the caller is empty, the store fails or cannot list, or a record that may be the caller's
    /// is unreadable. Calling it again is safe.
    pub async fn erase_caller(&self, caller: impl Serialize) -> Result<u64, Refusal> {
        let Erasure { erased, failure, .. } = self.erase(caller).await?;
        failure.map_or(Ok(erased), Err)
    }

    /// A clone whose `resolve`, `release`, `forget` and erasures are in the history under this name
    /// and reason. At most 500 bytes of each are kept.
    #[must_use]
    pub fn acting_as(&self, who: &str, why: &str) -> Self {
        Self { actor: Arc::new(Actor::new(who, why)), ..self.clone() }
    }

    /// What was resolved, released, forgotten or erased in the last 30 days, the newest first. A store
    /// that has no index gives `not-configured`.
    pub fn history(&self) -> impl Stream<Item = Result<Event, Refusal>> + Send + '_ {
        history::until(&self.records, u64::MAX).err_into()
    }
}

/// For `idempotent-actix`. These may change in any release.
#[doc(hidden)]
impl Engine {
    pub fn identify(&self, request: Request) -> Identity {
        request.identify(&self.records.prefix)
    }

    /// Takes one request from its claim to its answer. `identity` is `None` if it has no key.
    pub fn drive<'a>(
        &'a self,
        policy: &'a Policy,
        identity: Option<&'a Identity>,
        work: &'a mut impl Work,
        trace: &'a Trace,
    ) -> impl Future<Output = Result<Answer, Refusal>> {
        Driver::new(self, policy, work).drive(identity, trace)
    }

    /// Runs the keeper on the current runtime, for tests in virtual time.
    #[must_use]
    pub fn keep_on_this_runtime(self) -> Self {
        Self {
            keeper: Arc::new(Keeper::on(tokio::runtime::Handle::current())),
            gauges: None,
            ..self
        }
    }

    /// Lets a job start later, and returns what makes a drain wait for it. Once a drain has begun,
    /// only a job that `is_part_of_running_work` is let in.
    pub fn admit(&self, job: &mut Job, is_part_of_running_work: bool) -> impl Sized + use<> {
        job.policy.is_admitted = is_part_of_running_work;
        let admission = self.keeper.admit(&job.policy);
        job.policy.is_admitted = admission.is_some();
        admission
    }

    pub async fn resolve_with(&self, lookup: &Lookup, response: Response) -> Result<bool, Refusal> {
        Ok(self.admin().settle(lookup, Some(response)).await?.is_some())
    }

    #[cfg(feature = "postgres")]
    pub fn check_transactions(&self) -> Result<(), Refusal> {
        commit::transactions(&self.records).map(drop)
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let prefix = &self.records.prefix;
        f.debug_struct("Engine").field("prefix", prefix).finish_non_exhaustive()
    }
}
