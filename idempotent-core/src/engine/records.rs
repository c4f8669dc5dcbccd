//! The engine's calls to its store: each is encrypted, measured and held to the time limit.

use std::{sync::Arc, time::Duration};

use futures::{StreamExt, future::Either, stream::FuturesUnordered};
use tokio::time::{timeout, timeout_at};

use super::{index::Pace, moving::Old};
#[cfg(feature = "encryption")]
use crate::record::keyring::Keyring;
use crate::{
    record::State,
    request::{id::Checks, key::Key, value::Caller},
    store::{
        Action, Call, Listed, Listing, Purpose, Record, RecordId, Reply, Revision, Store,
        StoreError, Stored, Terms, Wanted,
    },
    telemetry,
};

/// How many keys a ping tries, so that one shard that is down does not fail it.
const PROBES: u32 = 10;

#[derive(Clone)]
pub(super) struct Records {
    pub store: Arc<dyn Store>,
    /// The store that the service is moving from.
    pub old: Option<Arc<Old>>,
    pub prefix: String,
    pub terms: Terms,
    pub pace: Arc<Pace>,
    #[cfg(feature = "encryption")]
    pub keyring: Option<Keyring>,
}

/// One store, and the terms of the calls to it.
#[derive(Clone, Copy)]
pub(super) struct Side<'a> {
    pub store: &'a dyn Store,
    pub terms: Terms,
}

impl Records {
    pub fn side(&self) -> Side<'_> {
        Side { store: &*self.store, terms: self.terms }
    }

    pub fn list<'a>(&'a self, listing: &'a Listing) -> Listed<'a> {
        match &self.old {
            Some(old) => self.store.list(listing).chain(old.store.list(listing)).boxed(),
            None => self.store.list(listing),
        }
    }

    pub fn listing(&self, wanted: Wanted) -> Listing {
        Listing { prefix: self.prefix.clone(), limit: self.terms.limit, wanted }
    }

    pub async fn get(&self, id: &RecordId) -> Result<Option<Stored>, StoreError> {
        Ok(self.call(id, Action::Get, Purpose::Other, None).await?.found)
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
        match self.moving() {
            Some(moving) => Either::Left(Box::pin(moving.call(id, action, purpose))),
            None => Either::Right(self.call_on(self.side(), id, action, purpose, written)),
        }
    }

    pub async fn call_on(
        &self,
        Side { store, terms }: Side<'_>,
        id: &RecordId,
        mut action: Action<'_>,
        purpose: Purpose,
        written: Option<&Arc<Record>>,
    ) -> Result<Reply, StoreError> {
        let sealed;
        if let Action::Insert(record, _) | Action::Replace(_, record, _) = &mut action {
            sealed = self.seal(id, record)?;
            *record = sealed.as_deref().unwrap_or(record);
        }
        let written = written.filter(|it| !(self.terms.encrypts && it.has_secrets()));
        let call = Call { written, ..Call::new(id, action, purpose, terms) };
        let stop_timer = telemetry::time_store_call(action.name());
        let reply = timeout_at(call.deadline, store.call(call)).await;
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
        let result = crate::store::within(self.terms.limit, call).await;
        stop_timer(result.is_ok());
        result
    }

    /// A claim on a key that nobody has.
    pub fn probe(&self) -> (RecordId, Record) {
        let id = RecordId::new(&self.prefix, "".into(), Caller::default(), Key::random());
        let checks = Checks { fingerprint: [0; 16], credentials: None };
        (id, Record::new(Revision { token: 1, sequence: 0 }, Some(checks), State::Running))
    }

    /// Succeeds if the store takes a claim, which a replica or a full server does not.
    pub async fn ping(&self) -> Result<(), StoreError> {
        if let Some(moving) = self.moving() {
            self.ping_on(moving.sides[0]).await?;
            moving.check_two().await?;
        }
        self.ping_on(self.side()).await
    }

    async fn ping_on(&self, Side { store, terms }: Side<'_>) -> Result<(), StoreError> {
        let probe = async || {
            let (id, claim) = self.probe();
            let insert = Action::Insert(&claim, Duration::from_millis(1));
            store.call(Call::new(&id, insert, Purpose::Probe, terms)).await.map(drop)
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
        Err(StoreError::unreadable(fix).about(sealed).expiring_in(found.expires_in))
    }
}
