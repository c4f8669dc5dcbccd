//! The one way to the store. Each call is encrypted, measured and held to the time limit, and during
//! a move goes to both stores. Beside the records are the index, and the library's own notes.
//!
//! It uses `store`, `record` and `runtime`, and makes no decision about work.

pub(crate) mod entries;
pub(crate) mod index;
pub(crate) mod lookup;
pub(crate) mod moving;
pub(crate) mod overdue;
pub(crate) mod own;
pub(crate) mod owners;
pub(crate) mod signals;
#[cfg(feature = "postgres")]
pub(crate) mod transactions;
pub(crate) mod write;

use std::{panic::AssertUnwindSafe, sync::Arc, time::Duration};

use futures::{
    FutureExt, StreamExt,
    future::Either,
    stream::{self, FuturesUnordered},
};
use tokio::time::{timeout, timeout_at};

use self::{
    index::{Index, Pace},
    moving::{
        Moving, Old,
        duty::{self, Known},
    },
    owners::Owners,
};
use crate::{
    record::{NO_REQUEST, Record, Revision, State, holders_id},
    request::{key::Key, value::Caller},
    store::{
        Action, Call, Listed, Listing, Purpose, RecordId, Reply, Store, StoreError, Stored, Terms,
        Wanted, index::Filing,
    },
    telemetry,
};

/// Short enough that a record's name fits Redis's smallest allocation for it.
pub(crate) const DEFAULT_PREFIX: &str = "idem";

/// After losing this many races for one record, a request waits like any duplicate, and a
/// write counts as failed.
pub(crate) const MAX_RACES: usize = 3;

/// How many keys a ping tries, so that one shard that is down does not fail it.
const PROBES: u32 = 10;

#[derive(Clone)]
pub(crate) struct Records {
    pub store: Arc<dyn Store>,
    /// The store that the service is moving from.
    pub old: Option<Arc<Old>>,
    /// What this server may do, by the stage of any move.
    pub duty: Arc<Known>,
    pub prefix: String,
    pub terms: Terms,
    pub pace: Arc<Pace>,
    pub owners: Arc<Owners>,
    #[cfg(feature = "encryption")]
    pub keyring: Option<crate::Keyring>,
}

/// One store, and the terms of the calls to it.
#[derive(Clone, Copy)]
pub(crate) struct Side<'a> {
    pub store: &'a dyn Store,
    pub terms: Terms,
}

/// What may spare a store some work. It can do without either.
#[derive(Clone, Copy, Default)]
pub(crate) struct Extras<'a> {
    /// What the attempt last wrote there.
    pub written: Option<&'a Arc<Record>>,
    pub filing: Option<&'a Filing>,
}

impl Records {
    pub fn on(store: Arc<dyn Store>) -> Self {
        Self {
            store,
            old: None,
            duty: Arc::default(),
            prefix: DEFAULT_PREFIX.into(),
            terms: Terms::DEFAULT,
            pace: Arc::default(),
            owners: Owners::new(),
            #[cfg(feature = "encryption")]
            keyring: None,
        }
    }

    /// `None` also once step 3 has begun, since the old store is then out of date.
    pub fn moving(&self) -> Option<Moving<'_>> {
        let old = self.old.as_deref().filter(|_| !self.duty.has_moved())?;
        Some(Moving::new(self, old))
    }

    /// The ASP.NET layout knows a record by its key, so during a move a name alone may miss a copy.
    pub fn full_id(&self, id: &RecordId, found: &Stored) -> Option<RecordId> {
        let is_a_keys =
            found.record.business_key.is_some() || found.record.origin.as_ref()?.business.is_none();
        holders_id(id, &found.record)
            .filter(|_| self.moving().is_some() && id.is_only_a_name() && is_a_keys)
    }

    pub fn index(&self) -> Index<'_> {
        Index { records: self }
    }

    /// Fails where new work, or a person's action, would be missed by the rest of the service,
    /// because of a slip in a move.
    pub fn check_open(self: &Arc<Self>) -> impl Future<Output = Result<(), StoreError>> {
        duty::check(self)
    }

    pub fn side(&self) -> Side<'_> {
        Side { store: &*self.store, terms: self.terms }
    }

    pub fn list<'a>(&'a self, listing: &'a Listing) -> Listed<'a> {
        match self.moving() {
            Some(both) => self.list_new(listing).chain(list(both.sides[0].store, listing)).boxed(),
            None => self.list_new(listing),
        }
    }

    /// Leaves out a store that the service is moving from.
    pub fn list_new<'a>(&'a self, listing: &'a Listing) -> Listed<'a> {
        list(&*self.store, listing)
    }

    pub fn listing(&self, wanted: Wanted) -> Listing {
        Listing { prefix: self.prefix.clone(), limit: self.terms.limit, wanted }
    }

    pub async fn get(&self, id: &RecordId) -> Result<Option<Stored>, StoreError> {
        Ok(self.call(id, Action::Get, Purpose::Other, None).await?.found)
    }

    /// Returns whether `new` has replaced `old`. A store may repeat a call, and then finds what the first one wrote.
    pub async fn swap(
        &self,
        id: &RecordId,
        old: &Record,
        new: &Record,
        keep: Duration,
    ) -> Result<bool, StoreError> {
        let replace = Action::Replace(old.revision, new, keep);
        Ok(self.call(id, replace, Purpose::Other, None).await?.changed
            || self.get(id).await?.is_some_and(|now| now.record.revision == new.revision))
    }

    /// `written` is what the attempt last wrote there, if that is known.
    #[inline]
    pub fn call<'a>(
        &'a self,
        id: &'a RecordId,
        action: Action<'a>,
        purpose: Purpose,
        written: Option<&'a Arc<Record>>,
    ) -> impl Future<Output = Result<Reply, StoreError>> {
        self.call_with(id, action, purpose, Extras { written, filing: None })
    }

    /// During a move the extras are left out, since the two stores may differ.
    #[inline]
    pub fn call_with<'a>(
        &'a self,
        id: &'a RecordId,
        action: Action<'a>,
        purpose: Purpose,
        extras: Extras<'a>,
    ) -> impl Future<Output = Result<Reply, StoreError>> {
        let call = if self.moving().is_some() || self.duty.notes_endings() {
            Either::Left(Box::pin(moving::call(self, id, action, purpose)))
        } else {
            Either::Right(self.call_on(self.side(), id, action, purpose, extras))
        };
        call.map(|reply| self.after_outages(id, reply))
    }

    /// Notes whether the store answers, and judges a lapsed lease by that.
    fn after_outages(
        &self,
        id: &RecordId,
        mut reply: Result<Reply, StoreError>,
    ) -> Result<Reply, StoreError> {
        match &mut reply {
            Ok(Reply { found, .. }) => {
                self.owners.note_answer();
                if let Some(found) = found {
                    self.owners.spare(id.hash(), found);
                }
            }
            Err(error) if error.is_outage() => self.owners.note_failure(),
            Err(_) => {}
        }
        reply
    }

    pub async fn call_on(
        &self,
        Side { store, terms }: Side<'_>,
        id: &RecordId,
        mut action: Action<'_>,
        purpose: Purpose,
        Extras { written, filing }: Extras<'_>,
    ) -> Result<Reply, StoreError> {
        let sealed;
        if let Action::Insert(record, _) | Action::Replace(_, record, _) = &mut action
            && purpose != Purpose::Sign
        {
            sealed = self.seal(id, record)?;
            *record = sealed.as_deref().unwrap_or(record);
        }
        let written = written.filter(|it| !(self.terms.encrypts && it.has_secrets()));
        let filing = filing.filter(|_| !self.index().skips_holds());
        let call = Call { written, filing, ..Call::on_terms(id, action, purpose, terms) };
        let stop_timer = telemetry::time_store_call(action.name());
        let reply =
            timeout_at(call.deadline, without_panic(async { store.call(call).await })).await;
        let reply = reply.unwrap_or_else(|_| Err(StoreError::late(self.terms.limit)));
        stop_timer(reply.is_ok());
        let mut reply = reply?;
        if let Some(found) = &mut reply.found {
            self.open(id, found)?;
        }
        Ok(reply)
    }

    /// Measures and limits what is no call on one record.
    pub async fn timed<T>(
        &self,
        name: &'static str,
        call: impl Future<Output = Result<T, StoreError>>,
    ) -> Result<T, StoreError> {
        let stop_timer = telemetry::time_store_call(name);
        let result = crate::store::within(self.terms.limit, without_panic(call)).await;
        stop_timer(result.is_ok());
        result
    }

    /// A claim on a key that nobody has.
    pub fn probe(&self) -> (RecordId, Record) {
        let id = RecordId::new(&self.prefix, "".into(), Caller::default(), Key::random());
        (id, Record::new(Revision { token: 1, sequence: 0 }, Some(NO_REQUEST), State::Running))
    }

    /// Succeeds if the store takes a claim, which a replica or a full server does not.
    pub async fn ping(self: &Arc<Self>) -> Result<(), StoreError> {
        self.ping_on(self.side()).await?;
        duty::check(self).await?;
        match self.moving() {
            Some(both) => self.ping_on(both.sides[0]).await,
            None => Ok(()),
        }
    }

    async fn ping_on(&self, Side { store, terms }: Side<'_>) -> Result<(), StoreError> {
        let probe = async || {
            let (id, claim) = self.probe();
            let insert = Action::Insert(&claim, Duration::from_millis(1));
            store.call(Call::on_terms(&id, insert, Purpose::Probe, terms)).await.map(drop)
        };
        let ping = async {
            store.ping().await?;
            let mut probes = FuturesUnordered::new();
            for _ in 1..PROBES {
                probes.push(probe());
                if let Ok(Some(Ok(()))) =
                    timeout(self.terms.limit / (PROBES + 2), probes.next()).await
                {
                    return Ok(());
                }
            }
            let mut last = probe().await;
            while last.is_err()
                && let Some(earlier) = probes.next().await
            {
                last = earlier;
            }
            last
        };
        self.timed("ping", ping).await
    }

    pub fn has_keyring(&self) -> bool {
        #[cfg(feature = "encryption")]
        return self.keyring.is_some();
        #[cfg(not(feature = "encryption"))]
        false
    }

    /// The record as the store gets it. `None` if that is the record itself.
    #[cfg_attr(not(feature = "encryption"), expect(unused_variables))]
    pub fn seal(&self, id: &RecordId, record: &Record) -> Result<Option<Box<Record>>, StoreError> {
        #[cfg(feature = "encryption")]
        if let Some(keyring) = &self.keyring {
            return Ok(keyring.seal(id, record).map_err(StoreError::unavailable)?.map(Box::new));
        }
        Ok(None)
    }

    #[cfg_attr(not(feature = "encryption"), expect(unused_variables))]
    pub fn open(&self, id: &RecordId, found: &mut Stored) -> Result<(), StoreError> {
        let Some(sealed) = &found.record.sealed else { return Ok(()) };
        #[cfg(feature = "encryption")]
        if let Some(record) = self.keyring.as_ref().and_then(|keyring| keyring.open(id, sealed)) {
            *found.record = Record { retention: found.record.retention, ..record };
            return Ok(());
        }
        let fix = "the record is encrypted with a key that this server lacks, or was changed: \
                   give `encrypt_with` every key that is in use";
        Err(StoreError::unreadable(fix).about(sealed).expiring_in(found.expires_in()))
    }
}

/// A store's panic fails its call. It would otherwise end the loop that made the call, such as a
/// lease's renewals.
fn without_panic<T>(
    call: impl Future<Output = Result<T, StoreError>>,
) -> impl Future<Output = Result<T, StoreError>> {
    AssertUnwindSafe(call).catch_unwind().map(|ended| ended.unwrap_or_else(|_| Err(panicked())))
}

fn list<'a>(store: &'a dyn Store, listing: &'a Listing) -> Listed<'a> {
    let listed = stream::once(async move { store.list(listing) }).flatten();
    AssertUnwindSafe(listed).catch_unwind().map(|it| it.unwrap_or_else(|_| Err(panicked()))).boxed()
}

fn panicked() -> StoreError {
    StoreError::unavailable("the store panicked")
}
