//! The engine's calls to its store: each is measured, held to the time limit, and encrypted.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use futures::{FutureExt, StreamExt, stream::FuturesUnordered};

#[cfg(feature = "encryption")]
use crate::record::keyring::Keyring;
use crate::{
    record::State,
    request::{
        id::{Checks, Scope},
        key::Key,
        value::Caller,
    },
    store::{
        Action, Call, Purpose, Record, RecordId, Reply, Revision, Store, StoreError, Stored, Terms,
        within,
    },
    telemetry,
};

/// How many keys a ping tries, so that one shard that is down does not fail it.
const PROBES: u32 = 10;

#[derive(Clone)]
pub(super) struct Records {
    pub store: Arc<dyn Store>,
    pub scope: Arc<Scope>,
    #[cfg(feature = "encryption")]
    pub keyring: Option<Keyring>,
}

impl Records {
    pub fn new(store: Arc<dyn Store>, scope: Scope) -> Self {
        Self {
            store,
            scope: Arc::new(scope),
            #[cfg(feature = "encryption")]
            keyring: None,
        }
    }

    pub fn call<T>(
        &self,
        name: &'static str,
        call: impl Future<Output = Result<T, StoreError>> + Unpin,
    ) -> impl Future<Output = Result<T, StoreError>> {
        let stop_timer = telemetry::time_store_call(name);
        within(self.scope.timeout, call).inspect(|result| stop_timer(result.is_ok()))
    }

    async fn send(&self, id: &RecordId, action: Action<'_>) -> Result<Reply, StoreError> {
        let Scope { timeout: limit, allows_eviction, encrypts, .. } = *self.scope;
        let (purpose, terms) =
            (Call::plain(id, action).purpose, Terms { limit, allows_eviction, encrypts });
        self.call(action.name(), self.store.call(Call::new(id, action, purpose, terms))).await
    }

    pub async fn get(&self, id: &RecordId) -> Result<Option<Stored>, StoreError> {
        self.open(id, self.send(id, Action::Get).await?.found)
    }

    pub async fn insert(
        &self,
        id: &RecordId,
        record: &Record,
        keep: Duration,
    ) -> Result<Option<Stored>, StoreError> {
        let mut stand_in = self.seal(id, record)?;
        let mut may_shrink = true;
        loop {
            let insert = Action::Insert(stand_in.as_deref().unwrap_or(record), keep);
            match self.send(id, insert).await.map(|it| it.found) {
                Err(error) => stand_in = self.shrunk(id, record, error, &mut may_shrink)?,
                Ok(found) => return self.open(id, found),
            }
        }
    }

    pub async fn replace(
        &self,
        id: &RecordId,
        expected: Revision,
        record: &Record,
        keep: Duration,
    ) -> Result<bool, StoreError> {
        let mut stand_in = self.seal(id, record)?;
        let mut may_shrink = true;
        loop {
            let replace = Action::Replace(expected, stand_in.as_deref().unwrap_or(record), keep);
            match self.send(id, replace).await.map(|it| it.changed) {
                Err(error) => stand_in = self.shrunk(id, record, error, &mut may_shrink)?,
                done => return done,
            }
        }
    }

    /// A response that the store has no room for is left out, so that its key stays finished.
    /// Any other error is passed on.
    #[cold]
    fn shrunk(
        &self,
        id: &RecordId,
        record: &Record,
        error: StoreError,
        may_shrink: &mut bool,
    ) -> Result<Option<Box<Record>>, StoreError> {
        let response =
            record.response().filter(|_| error.is_too_large && std::mem::take(may_shrink));
        let smaller = record
            .successor(record.revision, State::Finished(response.ok_or(error)?.without_body()));
        tracing::warn!("a response is too large for the store, and is not stored");
        Ok(self.seal(id, &smaller)?.or(Some(Box::new(smaller))))
    }

    pub async fn delete(
        &self,
        id: &RecordId,
        expected: Option<Revision>,
    ) -> Result<bool, StoreError> {
        Ok(self.send(id, Action::Delete(expected)).await?.changed)
    }

    /// Succeeds if the store takes a claim, which a replica or a full server does not.
    pub async fn ping(&self) -> Result<(), StoreError> {
        let probe = async || {
            let id = RecordId::new(self.scope.clone(), "".into(), Caller::default(), Key::random());
            let checks = Checks { fingerprint: [0; 16], credentials: None };
            let claim =
                Record::new(Revision { token: 1, sequence: 0 }, Some(checks), State::Running);
            let Scope { timeout: limit, allows_eviction, encrypts, .. } = *self.scope;
            let (insert, terms) = (
                Action::Insert(&claim, Duration::from_millis(1)),
                Terms { limit, allows_eviction, encrypts },
            );
            self.store.call(Call::new(&id, insert, Purpose::Probe, terms)).await.map(drop)
        };
        let ping = async {
            self.store.ping().await?;
            let mut probes = FuturesUnordered::new();
            for _ in 1..PROBES {
                probes.push(probe());
                let next = tokio::time::timeout(self.scope.timeout / (PROBES + 2), probes.next());
                if let Ok(Some(Ok(()))) = next.await {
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
        self.call("ping", Box::pin(ping)).await
    }

    /// The record as the store gets it. `None` if that is the record itself.
    #[cfg_attr(not(feature = "encryption"), expect(unused_variables))]
    #[inline]
    pub fn seal(&self, id: &RecordId, record: &Record) -> Result<Option<Box<Record>>, StoreError> {
        #[cfg(feature = "encryption")]
        if let Some(keyring) = &self.keyring {
            let sealed = keyring.seal(id, record).map_err(StoreError::unavailable)?;
            return Ok(sealed.map(Box::new));
        }
        Ok(None)
    }

    #[inline]
    fn open(&self, id: &RecordId, found: Option<Stored>) -> Result<Option<Stored>, StoreError> {
        match &found {
            Some(Stored { record, expires_in }) if let Some(sealed) = &record.sealed => {
                self.unseal(id, sealed, *expires_in).map(Some)
            }
            _ => Ok(found),
        }
    }

    #[cfg_attr(not(feature = "encryption"), expect(unused_variables))]
    #[inline(never)]
    fn unseal(&self, id: &RecordId, sealed: &Bytes, left: Duration) -> Result<Stored, StoreError> {
        #[cfg(feature = "encryption")]
        if let Some(record) = self.keyring.as_ref().and_then(|keyring| keyring.open(id, sealed)) {
            return Ok(Stored::new(record, left));
        }
        let fix = "the record is encrypted with a key that this server lacks, or was changed: \
                   give `encrypt_with` every key that is in use";
        Err(StoreError::unreadable(fix).about(sealed).expiring_in(left))
    }
}
