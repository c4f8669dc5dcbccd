//! An owner's write: fenced by its revision, and safe to repeat.

use std::{sync::Arc, time::Duration};

use super::{Extras, MAX_RACES, Records};
use crate::{
    record::{Record, Revision, State, TaskState},
    store::{
        Action, Purpose, RecordId, StoreError,
        index::{Entry, Filing},
    },
};

pub(crate) struct Write {
    pub id: RecordId,
    pub expected: Revision,
    /// With the time for which to keep it. `None` deletes the record.
    pub new: Option<(Record, Duration)>,
    /// The claim, if nothing has been written since.
    pub written: Option<Arc<Record>>,
    /// For a task, the ticket that it had at the claim.
    pub ticket: Option<u64>,
    /// The claim's entry in the index, if this write ends the need for it.
    pub spent_entry: Option<Entry>,
}

/// What came of the write that ends an attempt.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Saved {
    /// It has landed, and the index has yet to follow.
    Alone,
    AndFiled,
    /// Another attempt has the record.
    TakenOver,
}

impl Write {
    /// One call. Returns whether the record was the expected one.
    pub async fn send(&self, records: &Records, purpose: Purpose) -> Result<bool, StoreError> {
        Ok(records.call(&self.id, self.action(), purpose, self.written.as_ref()).await?.changed)
    }

    fn action(&self) -> Action<'_> {
        match &self.new {
            Some((record, keep)) => Action::Replace(self.expected, record, *keep),
            None => Action::Delete(Some(self.expected)),
        }
    }

    /// Records how work ended.
    pub async fn save(&mut self, records: &Records, purpose: Purpose) -> Result<Saved, StoreError> {
        let removal = self.spent_entry.map(Filing::Remove);
        loop {
            let extras = Extras { written: self.written.as_ref(), filing: removal.as_ref() };
            let saved = match records.call_with(&self.id, self.action(), purpose, extras).await {
                Ok(reply) if reply.is_filed => Ok(Saved::AndFiled),
                Ok(reply) if reply.changed => Ok(Saved::Alone),
                Ok(_) => {
                    let is_put_back = Box::pin(self.put_back(records, purpose)).await;
                    is_put_back.map(|is| if is { Saved::Alone } else { Saved::TakenOver })
                }
                Err(error) => Err(error),
            };
            if !(saved.as_ref().is_err_and(|error| error.is_too_large()) && self.drop_body()) {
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
            let is_trace = found.is_vacant() && !found.follows_unknown;
            if is_trace || self.ticket.is_some_and(|it| takes_late_result(&found, it, record)) {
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

/// Whether an owner's `result` may replace `found`, which has another token. It may where it was
/// only given up for dead: no later attempt has begun, and no person has settled the task.
fn takes_late_result(found: &Record, ticket: u64, result: &Record) -> bool {
    result.response().is_some()
        && matches!(found.task_state(), Some(TaskState::Held | TaskState::Retrying))
        && found.attempt == result.attempt
        && found.task.as_ref().is_some_and(|task| task.ticket == ticket)
}
