//! Records in which the library keeps JSON of its own, such as its history. To a store, and to an
//! older release, each is a finished job.

use std::time::{Duration, SystemTime};

use serde::{Serialize, de::DeserializeOwned};
use uuid::Uuid;

use super::{claim::new_token, records::Records, results, write::MAX_RACES};
use crate::{
    record::{OWN_RETENTION, State},
    request::{id::Checks, key::Key, value::Caller},
    store::{Action, Purpose, Record, RecordId, Revision, StoreError},
    wire::put_bytes,
};

impl Records {
    /// A key that is the same for the same parts. It is a GUID, which every store takes.
    pub fn own_key(&self, parts: &[&[u8]]) -> Uuid {
        let mut all = Vec::new();
        [self.prefix.as_bytes()].iter().chain(parts).for_each(|part| put_bytes(&mut all, part));
        let hash = blake3::hash(&all);
        uuid::Builder::from_random_bytes(std::array::from_fn(|at| hash.as_bytes()[at])).into_uuid()
    }

    pub fn own_id(&self, key: Uuid) -> Result<RecordId, StoreError> {
        let key = Key::new(&key.to_string()).map_err(StoreError::refusing)?;
        Ok(RecordId::new(&self.prefix, "idempotent".into(), Caller::default(), key))
    }

    pub async fn read_own<T>(&self, id: &RecordId) -> Result<Option<(T, Revision)>, StoreError>
    where
        T: Serialize + DeserializeOwned,
    {
        let Some(found) = self.get(id).await? else { return Ok(None) };
        let json =
            found.record.response().and_then(|it| it.body().ok()).cloned().unwrap_or_default();
        Ok(Some((results::read(&json).map_err(StoreError::refusing)?, found.record.revision)))
    }

    /// Writes what `change` makes of the value that is there, unless that is `None`. Gives the value
    /// that then stands.
    pub async fn change_own<T>(
        &self,
        id: &RecordId,
        keep: Duration,
        change: impl Fn(Option<&T>) -> Option<T>,
    ) -> Result<Option<T>, StoreError>
    where
        T: Serialize + DeserializeOwned,
    {
        for _ in 0..=2 * MAX_RACES {
            let (old, expected) = self.read_own(id).await?.unzip();
            let Some(new) = change(old.as_ref()) else { return Ok(old) };
            let json =
                results::response(serde_json::to_vec(&new).map_err(StoreError::unavailable)?);
            let revision = Revision { token: new_token(SystemTime::now()), sequence: 0 };
            let checks = Some(Checks { fingerprint: [0; 16], credentials: None });
            let record = Record {
                retention: OWN_RETENTION,
                ..Record::new(revision, checks, State::Finished(json))
            };
            let action = expected
                .map_or(Action::Insert(&record, keep), |it| Action::Replace(it, &record, keep));
            let reply = self.call(id, action, Purpose::Other, None).await?;
            if reply.changed || expected.is_none() && reply.found.is_none() {
                return Ok(Some(new));
            }
        }
        Err(StoreError::unavailable("the record keeps changing hands"))
    }
}
