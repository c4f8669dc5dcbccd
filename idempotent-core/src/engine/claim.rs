//! A claim on one record, from when it is sent until work runs under it.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use super::{
    Core,
    backlog::Chore,
    decide::{self, Bid, Doubt},
};
use crate::{
    policy::Policy,
    record::{Record, Response, Revision, State, new_token},
    records::{Extras, index::entry_for, moving::duty, write::Write},
    request::{Identity, Target},
    store::{
        Action, Purpose, StoreError, Stored,
        index::{Filing, due_in},
    },
};

impl Bid {
    pub fn now(holds: bool) -> Self {
        let now = SystemTime::now();
        let since_1970 = now.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        Self { token: new_token(now), unix_millis: since_1970.as_millis() as u64, holds }
    }
}

pub(crate) enum Race {
    Won,
    /// Another write came first. With what is there now.
    Lost(Option<Stored>),
}

/// If it is dropped where it may have landed, the keeper takes it back.
pub(crate) struct Claim<'a> {
    core: &'a Core,
    target: &'a Target,
    pub record: Arc<Record>,
    keep: Duration,
    /// What it replaces.
    previous: Option<Stored>,
    /// For a submit, `previous` was never written, and is only what an undo leaves.
    pub purpose: Purpose,
    may_have_landed: bool,
    /// Enters it in the index. `None` if it needs no entry, or may well be given back.
    filing: Option<Filing>,
    pub is_filed: bool,
}

impl<'a> Claim<'a> {
    pub fn new(
        core: &'a Core,
        (identity, target): (&Identity, &'a Target),
        policy: &Policy,
        holds: bool,
        previous: Option<Stored>,
    ) -> Self {
        let bid = Bid::now(holds);
        let record = Arc::new(decide::claim(identity, target, policy, bid, previous.as_ref()));
        let keep = decide::keep(&record, target, policy);
        let is_first_and_alone = previous.is_none() && identity.business.is_none();
        let entry = entry_for(&target.id, &record).filter(|_| is_first_and_alone);
        let filing = entry.map(|entry| Filing::Put(entry, due_in(policy.lease)));
        let (purpose, may_have_landed, is_filed) = (Purpose::Claim, false, false);
        Self { core, target, record, keep, previous, purpose, may_have_landed, filing, is_filed }
    }

    /// Writes it where there is no record, or over the previous one.
    pub async fn write(&mut self) -> Result<Race, StoreError> {
        let written = self.send().await?;
        if matches!(written, Race::Won) {
            // It may have been held up on its way, and a move have closed the store meanwhile.
            duty::check(&self.core.records).await?;
        }
        Ok(written)
    }

    async fn send(&mut self) -> Result<Race, StoreError> {
        let (records, id) = (&self.core.records, &self.target.id);
        let replaced = self
            .previous
            .as_ref()
            .filter(|_| !self.purpose.is_submit())
            .map(|it| it.record.revision);
        let action = match replaced {
            None => Action::Insert(&self.record, self.keep),
            Some(replaced) => Action::Replace(replaced, &self.record, self.keep),
        };
        self.may_have_landed = true;
        let extras = Extras { written: None, filing: self.filing.as_ref() };
        let reply = records.call_with(id, action, self.purpose, extras).await;
        let reply = reply.inspect_err(|error| self.may_have_landed = error.may_have_landed)?;
        self.is_filed = reply.is_filed;
        let found = match (replaced, reply.found) {
            (None, None) => return Ok(Race::Won),
            (Some(_), _) if reply.changed => return Ok(Race::Won),
            (None, found) => found,
            (Some(_), _) => records.get(id).await?,
        };
        // A store may repeat a call, and then finds what the first one wrote.
        self.may_have_landed =
            found.as_ref().is_some_and(|it| it.record.revision == self.record.revision);
        Ok(if self.may_have_landed { Race::Won } else { Race::Lost(found) })
    }

    pub fn doubt(&self) -> Doubt {
        decide::doubt(&self.record, self.previous.as_ref())
    }

    /// Keeps the claim, for work to run under.
    pub fn into_record(mut self) -> Arc<Record> {
        self.may_have_landed = false;
        self.record.clone()
    }

    /// Takes it back before its request is answered.
    pub async fn give_back(self) {
        let previous = self.previous.clone();
        Box::pin(self.end(previous.map(|it| (Record::clone(&it.record), it.expires_in())))).await;
    }

    /// Stores the response that the business record already has.
    pub async fn finish_with(self, response: Response, policy: &Policy) {
        let revision = Revision { sequence: 1, ..self.record.revision };
        let record = self.record.successor(revision, State::Finished(response));
        let keep = decide::keep(&record, self.target, policy);
        Box::pin(self.end(Some((record, keep)))).await;
    }

    async fn end(mut self, new: Option<(Record, Duration)>) {
        let write = self.write_over(self.record.revision, new);
        self.may_have_landed = write.send(&self.core.records, Purpose::Undo).await.is_err();
    }

    fn write_over(&self, expected: Revision, new: Option<(Record, Duration)>) -> Write {
        Write {
            id: self.target.id.clone(),
            expected,
            new,
            written: None,
            ticket: None,
            spent_entry: None,
        }
    }

    fn undo(&mut self) -> Chore {
        let Some(previous) = self.previous.take() else {
            let vacant = decide::vacant(self.target, self.record.revision.token);
            return Chore::Vacate(self.target.id.clone(), vacant.into());
        };
        let (expires_in, mut old) = (previous.expires_in(), previous.record);
        // A takeover that is still on its way would make a released key look abandoned. Moving
        // the old record on by one write keeps it out, as a vacant record keeps out an insert.
        let fence = (old.state == State::Released).then(|| {
            let expected = old.revision;
            old.revision.sequence = expected.sequence.saturating_add(1);
            self.write_over(expected, Some(((*old).clone(), expires_in)))
        });
        let restore = self.write_over(self.record.revision, Some((*old, expires_in)));
        Chore::Undo(fence.into_iter().chain([restore]).collect())
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        if self.may_have_landed {
            self.core.backlog.retry(&self.core.records, self.undo());
        }
    }
}
