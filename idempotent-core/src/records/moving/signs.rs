//! What a move keeps in one store alone: its sign, and notes of the work that has ended there.
//!
//! They are never encrypted, so that a server with any keys can read them.

use std::time::{Duration, SystemTime};

use serde::{Serialize, de::DeserializeOwned};

use super::stage::Sign;
use crate::{
    policy::{DAY, MAX_TIME},
    record::{Revision, new_token},
    records::Extras,
    records::{Records, Side, own},
    store::{Action, Purpose, RecordId, StoreError, Stored},
};

/// The next try at a move comes within a day, or is refused. Its step 2 then has this long.
const KEEP_NOTES_FOR: Duration = Duration::from_secs(30 * DAY.as_secs());

/// A value as it was read.
#[derive(Clone, Copy)]
pub(crate) struct Posted<T> {
    pub value: T,
    revision: Revision,
    expires_in: Duration,
}

impl Posted<Sign> {
    pub fn age(self) -> Duration {
        MAX_TIME.saturating_sub(self.expires_in)
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Signpost<'a> {
    pub records: &'a Records,
    pub side: Side<'a>,
}

impl Signpost<'_> {
    pub fn id(self) -> Result<RecordId, StoreError> {
        own::id(self.records, own::key(self.records, &[b"move"]))
    }

    pub async fn read(self) -> Result<Option<Posted<Sign>>, StoreError> {
        self.get(&self.id()?).await
    }

    /// Returns false if another write has come since `seen` was read.
    pub async fn write(self, seen: Option<Posted<Sign>>, sign: Sign) -> Result<bool, StoreError> {
        self.put(&self.id()?, seen, sign, MAX_TIME).await
    }

    fn note_id(self, work: &RecordId) -> Result<RecordId, StoreError> {
        own::id(self.records, own::key(self.records, &[b"ended", &work.hash()]))
    }

    /// Comes before a write that ends work in the old store alone. Once its result has expired
    /// there, nothing else would show that the new store's copy is stale.
    pub async fn note_ending(self, work: &RecordId) -> Result<(), StoreError> {
        let id = self.note_id(work)?;
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64;
        if !self.put(&id, None, now, KEEP_NOTES_FOR).await? {
            self.put(&id, self.get(&id).await?, now, KEEP_NOTES_FOR).await?;
        }
        Ok(())
    }

    /// Whether the work that another store has a `copy` of has since ended in this one.
    pub async fn has_ended(self, work: &RecordId, copy: &Stored) -> Result<bool, StoreError> {
        let Some(origin) = copy.record.origin.as_ref().filter(|_| !copy.is_live()) else {
            return Ok(false);
        };
        let ended = self.get::<u64>(&self.note_id(work)?).await?;
        Ok(ended.is_some_and(|at| origin.started <= at.value))
    }

    async fn get<T>(self, id: &RecordId) -> Result<Option<Posted<T>>, StoreError>
    where
        T: Serialize + DeserializeOwned,
    {
        let reply = self
            .records
            .call_on(self.side, id, Action::Get, Purpose::Sign, Extras::default())
            .await?;
        let Some(found) = reply.found else { return Ok(None) };
        let (revision, expires_in) = (found.record.revision, found.expires_in());
        Ok(Some(Posted { value: own::value_in(&found.record)?, revision, expires_in }))
    }

    async fn put<T: Serialize>(
        self,
        id: &RecordId,
        seen: Option<Posted<T>>,
        value: T,
        keep: Duration,
    ) -> Result<bool, StoreError> {
        let record = own::record_of(&value, new_token(SystemTime::now()))?;
        let action = match &seen {
            Some(seen) => Action::Replace(seen.revision, &record, keep),
            None => Action::Insert(&record, keep),
        };
        let reply =
            self.records.call_on(self.side, id, action, Purpose::Sign, Extras::default()).await?;
        Ok(reply.changed || seen.is_none() && reply.found.is_none())
    }
}
