//! Looking at a key, and settling it by hand.

use std::time::Duration;

use compact_str::CompactString;
use serde::Serialize;

use super::{Engine, job::json_response, new_token};
use crate::{
    Refusal, RefusalCode,
    key::Key,
    record::{Response, State},
    store::{Record, RecordId, Revision, Stored},
    value::{Caller, Digest, business_key_of},
};

/// Names a key from outside its own request.
///
/// A route's operation is its method and pattern, such as `POST /api/orders/{id}`, unless it
/// declares a name.
#[derive(Clone)]
pub struct Lookup {
    pub(super) operation: CompactString,
    pub(super) key: Result<Key, Refusal>,
    pub(super) caller: Result<Caller, Refusal>,
    business_key: Option<Result<Option<Digest>, Refusal>>,
}

impl Lookup {
    /// The key `key` of `operation`, where no caller is declared or keys are shared.
    pub fn new(operation: impl Into<String>, key: impl Serialize) -> Self {
        let key = Key::from_value(&key)
            .and_then(|key| key.ok_or_else(|| Refusal::new(RefusalCode::KeyMissing)));
        let operation = operation.into().into();
        Self { operation, key, caller: Ok(Caller::default()), business_key: None }
    }

    /// The business key `value` of `operation`. Its record outlives those of the keys that it
    /// came under, so this finds work that a key no longer leads to.
    pub fn business_key(operation: impl Into<String>, value: impl Serialize) -> Self {
        Self { business_key: Some(business_key_of(&value)), ..Self::new(operation, "unused") }
    }

    /// Whose key it is: the value that the route's `caller` gives. `7` and `"7"` differ.
    #[must_use]
    pub fn caller(mut self, caller: impl Serialize) -> Self {
        self.caller = Caller::from_value(&caller);
        self
    }
}

impl std::fmt::Debug for Lookup {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Lookup").field("operation", &self.operation).finish_non_exhaustive()
    }
}

/// Where a key stands. It serializes as its name in lower case.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum KeyState {
    /// An attempt holds the lease.
    Running,
    /// A result with a status below 400 is stored.
    Succeeded,
    /// An error is stored, or the last attempt gave up after saving steps.
    Failed,
    /// The last attempt died, panicked or ended in an error that was not stored.
    Unknown,
}

/// What is known about a key. It holds no response body and no step's result.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct KeyStatus {
    /// Where it stands.
    pub state: KeyState,
    /// The number of the latest attempt.
    pub attempt: u32,
    /// The last step that was saved, until a result is stored.
    pub last_step: Option<String>,
    /// The HTTP status of the stored result.
    pub response_status: Option<u16>,
}

impl Engine {
    /// Looks a key up. `None` if it was never used, was freed, or has expired.
    ///
    /// # Errors
    /// If the lookup is invalid, or the store fails.
    pub async fn status(&self, lookup: &Lookup) -> Result<Option<KeyStatus>, Refusal> {
        let records = self.records(self.id_of(lookup)?).await?;
        let finished = records.iter().rfind(|(_, stored)| stored.record.response().is_some());
        Ok(finished.or(records.first()).map(|(_, stored)| {
            let record = &stored.record;
            let state = match &record.state {
                State::Finished(response) if response.status() < 400 => KeyState::Succeeded,
                State::Finished(_) | State::Released => KeyState::Failed,
                _ if stored.is_live() => KeyState::Running,
                _ => KeyState::Unknown,
            };
            KeyStatus {
                state,
                attempt: record.attempt,
                last_step: record.steps.last().map(|step| step.name.clone()),
                response_status: record.response().map(Response::status),
            }
        }))
    }

    /// Gives a job whose outcome is unknown the result that repeats will get from now on.
    /// Returns false, and changes nothing, if the key is in any other settled state.
    ///
    /// # Errors
    /// `in-progress` while an attempt runs; otherwise if the lookup is invalid or the store fails.
    pub async fn resolve(&self, lookup: &Lookup, result: impl Serialize) -> Result<bool, Refusal> {
        let response = json_response(&result)?;
        self.resolve_with(lookup, response).await
    }

    /// [`resolve`](Self::resolve), with an HTTP response.
    #[doc(hidden)]
    pub async fn resolve_with(&self, lookup: &Lookup, response: Response) -> Result<bool, Refusal> {
        let records = self.idle_records(self.id_of(lookup)?).await?;
        if records.is_empty() || !records.iter().all(|(_, stored)| stored.is_unknown()) {
            return Ok(false);
        }
        for (id, Stored { record: old, .. }) in records {
            let revision = Revision { token: new_token(), sequence: 0 };
            let mut record = Record::new(revision, old.checks, State::Finished(response.clone()));
            record.attempt = old.attempt;
            record.business_key = old.business_key;
            let keep = old.retention.max(Duration::from_secs(1));
            if !self.replace(&id, old.revision, &record, keep).await?
                && self.get(&id).await?.is_none_or(|now| now.record.revision != revision)
            {
                return Err(Refusal::new(RefusalCode::InProgress));
            }
        }
        Ok(true)
    }

    /// Deletes a key's record, and its business key's, so that the next request runs. It also
    /// deletes a record that is unreadable. Returns whether there was one.
    ///
    /// # Errors
    /// `in-progress` while an attempt runs; otherwise if the lookup is invalid or the store fails.
    pub async fn forget(&self, lookup: &Lookup) -> Result<bool, Refusal> {
        let id = self.id_of(lookup)?;
        let records = match self.idle_records(id.clone()).await {
            Err(refusal) if refusal.code() == RefusalCode::RecordUnreadable => {
                if let Ok(Some(Stored { record: Record { business_key: Some(key), .. }, .. })) =
                    self.get(&id).await
                {
                    self.delete(&id.business(&id.mask(&key)), None).await?;
                }
                return Ok(self.delete(&id, None).await?);
            }
            records => records?,
        };
        for (id, stored) in &records {
            if !self.delete(id, Some(stored.record.revision)).await?
                && self.get(id).await?.is_some()
            {
                return Err(Refusal::new(RefusalCode::InProgress));
            }
        }
        Ok(!records.is_empty())
    }

    fn id_of(&self, lookup: &Lookup) -> Result<RecordId, Refusal> {
        let Lookup { operation, key, caller, business_key } = lookup.clone();
        let id = RecordId::new(self.prefix.clone(), operation, caller?, key?);
        match business_key.transpose()? {
            None => Ok(id),
            Some(Some(digest)) => Ok(id.business(&digest)),
            Some(None) => Err(Refusal::new(RefusalCode::KeyMissing)),
        }
    }

    /// The records that exist for a key, authority first.
    async fn records(&self, id: RecordId) -> Result<Vec<(RecordId, Stored)>, Refusal> {
        let mut records = Vec::new();
        let mut next = Some(id);
        while let Some(id) = next.take()
            && let Some(stored) = self.get(&id).await?.filter(|it| !it.record.is_vacant())
        {
            if records.is_empty() {
                next = stored.record.business_key.as_ref().map(|key| id.business(&id.mask(key)));
            }
            records.insert(0, (id, stored));
        }
        Ok(records)
    }

    async fn idle_records(&self, id: RecordId) -> Result<Vec<(RecordId, Stored)>, Refusal> {
        let records = self.records(id).await?;
        if records.iter().any(|(_, stored)| stored.is_live()) {
            return Err(Refusal::new(RefusalCode::InProgress));
        }
        Ok(records)
    }
}
