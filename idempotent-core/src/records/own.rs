//! Records in which the library keeps JSON of its own, such as its history. To a store, and to an
//! older release, each is a finished job.

use std::time::{Duration, SystemTime};

use serde::{Serialize, de::DeserializeOwned};
use uuid::Uuid;

use super::{MAX_RACES, Records};
use crate::{
    record::{NO_REQUEST, Record, Revision, State, new_token, results},
    request::{key::Key, value::Caller},
    store::{Action, Purpose, RecordId, StoreError},
    wire::put_bytes,
};

pub(crate) const OPERATION: &str = "idempotent";

pub(crate) fn record_of(value: &impl Serialize, token: u64) -> Result<Record, StoreError> {
    let json = results::response(serde_json::to_vec(value).map_err(StoreError::unavailable)?);
    Ok(Record::new(Revision { token, sequence: 0 }, Some(NO_REQUEST), State::Finished(json)))
}

pub(crate) fn value_in<T: Serialize + DeserializeOwned>(record: &Record) -> Result<T, StoreError> {
    let json = record.response().and_then(|it| it.body().ok()).cloned().unwrap_or_default();
    results::read(&json).map_err(StoreError::refusing)
}

/// A key that is the same for the same parts. It is a GUID, which every store takes.
pub(crate) fn key(records: &Records, parts: &[&[u8]]) -> Uuid {
    let mut all = Vec::new();
    put_bytes(&mut all, records.prefix.as_bytes());
    for part in parts {
        put_bytes(&mut all, part);
    }
    let hash = blake3::hash(&all);
    uuid::Builder::from_random_bytes(std::array::from_fn(|at| hash.as_bytes()[at])).into_uuid()
}

pub(crate) fn id(records: &Records, key: Uuid) -> Result<RecordId, StoreError> {
    let key = Key::new(&key.to_string()).map_err(StoreError::refusing)?;
    Ok(RecordId::new(&records.prefix, OPERATION.into(), Caller::default(), key))
}

pub(crate) async fn read<T>(
    records: &Records,
    id: &RecordId,
) -> Result<Option<(T, Revision)>, StoreError>
where
    T: Serialize + DeserializeOwned,
{
    let Some(found) = records.get(id).await? else { return Ok(None) };
    Ok(Some((value_in(&found.record)?, found.record.revision)))
}

/// Writes what `change` makes of the value that is there, unless that is `None`. Gives the value
/// that then stands.
pub(crate) async fn change<T>(
    records: &Records,
    id: &RecordId,
    keep: Duration,
    change: impl Fn(Option<&T>) -> Option<T>,
) -> Result<Option<T>, StoreError>
where
    T: Serialize + DeserializeOwned,
{
    for _ in 0..=2 * MAX_RACES {
        let (old, expected) = read(records, id).await?.unzip();
        let Some(new) = change(old.as_ref()) else { return Ok(old) };
        let record = record_of(&new, new_token(SystemTime::now()))?;
        let action =
            expected.map_or(Action::Insert(&record, keep), |it| Action::Replace(it, &record, keep));
        let reply = records.call(id, action, Purpose::Own, None).await?;
        if reply.changed || expected.is_none() && reply.found.is_none() {
            return Ok(Some(new));
        }
    }
    Err(StoreError::unavailable("the record keeps changing hands"))
}
