//! An owner's write: fenced by its revision, and safe to repeat.

use std::{sync::Arc, time::Duration};

use super::records::Records;
use crate::{
    record::State,
    store::{Action, Purpose, Record, RecordId, Revision, StoreError},
};

/// After losing this many races for one record, a request waits like any duplicate, and a
/// write counts as failed.
pub(super) const MAX_RACES: usize = 3;

pub(super) struct Write {
    pub id: RecordId,
    pub expected: Revision,
    /// With the time for which to keep it. `None` deletes the record.
    pub new: Option<(Record, Duration)>,
    /// The claim, if nothing has been written since.
    pub written: Option<Arc<Record>>,
}

impl Write {
    /// One call. Returns whether the record was the expected one.
    pub async fn send(&self, records: &Records, purpose: Purpose) -> Result<bool, StoreError> {
        let action = match &self.new {
            Some((record, keep)) => Action::Replace(self.expected, record, *keep),
            None => Action::Delete(Some(self.expected)),
        };
        Ok(records.call(&self.id, action, purpose, self.written.as_ref()).await?.changed)
    }

    /// Records how work ended. Returns false if another attempt has taken the record over.
    pub async fn save(&mut self, records: &Records, purpose: Purpose) -> Result<bool, StoreError> {
        loop {
            let saved = match self.send(records, purpose).await {
                Ok(false) => Box::pin(self.put_back(records, purpose)).await,
                sent => sent,
            };
            if !(saved.as_ref().is_err_and(|error| error.is_too_large) && self.drop_body()) {
                return saved;
            }
        }
    }

    /// Finds out why a write was not taken, and makes it if the record is gone or still ours.
    pub async fn put_back(&self, records: &Records, purpose: Purpose) -> Result<bool, StoreError> {
        let Some((record, keep)) = &self.new else { return Ok(true) };
        for _ in 0..MAX_RACES {
            let reply =
                records.call(&self.id, Action::Insert(record, *keep), purpose, None).await?;
            let Some(found) = reply.found.map(|it| it.record) else { return Ok(true) };
            // The trace of a claim that was taken back. A key that a person released looks alike.
            if found.is_vacant() && !found.follows_unknown {
                let replace = Action::Replace(found.revision, record, *keep);
                if records.call(&self.id, replace, purpose, None).await?.changed {
                    return Ok(true);
                }
                continue;
            }
            if found.revision.token != self.expected.token {
                if found.checks.is_none() && record.response().is_some() {
                    tracing::error!(record = ?self.id, "double run: the C# service also ran this key");
                }
                return Ok(false);
            }
            // Either this write or a later one has landed, or an earlier one has just come back
            // because a takeover was undone.
            if !self.expected.covers(found.revision) || self.send(records, purpose).await? {
                return Ok(true);
            }
        }
        Err(StoreError::unavailable("the record keeps changing hands"))
    }

    /// Leaves the response's body out, so that the key can still be finished. Returns whether
    /// there was one.
    pub fn drop_body(&mut self) -> bool {
        let Some((record, _)) = &mut self.new else { return false };
        let Some(response) = record.response().filter(|it| it.body().is_ok()) else { return false };
        tracing::warn!(record = ?self.id, "a response is saved without its body");
        record.state = State::Finished(response.without_body());
        true
    }

    pub fn size(&self) -> usize {
        self.new.as_ref().map_or(0, |(record, _)| record.size())
    }
}
