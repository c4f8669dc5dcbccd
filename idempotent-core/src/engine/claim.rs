//! A claim on one record, from when it is sent until work runs under it.

use std::{
    hash::{BuildHasher, RandomState},
    sync::Arc,
    time::{Duration, SystemTime},
};

use super::{
    Engine,
    decide::{self, Bid, Doubt},
    keeper::Chore,
    write::Write,
};
use crate::{
    policy::Policy,
    record::{Response, State},
    request::{Identity, Target},
    store::{Action, Purpose, Record, Revision, StoreError, Stored},
};

/// Each `RandomState` has keys of its own, without a system call. The time keeps apart copies of
/// one process that were restored from a snapshot.
pub(super) fn new_token(now: SystemTime) -> u64 {
    RandomState::new().hash_one(now)
}

impl Bid {
    pub fn now(holds: bool) -> Self {
        let now = SystemTime::now();
        let since_1970 = now.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        Self { token: new_token(now), unix_millis: since_1970.as_millis() as u64, holds }
    }
}

/// If it is dropped where it may have landed, the keeper takes it back.
pub(super) struct Claim<'a> {
    engine: &'a Engine,
    target: &'a Target,
    pub record: Arc<Record>,
    keep: Duration,
    /// What it replaces.
    previous: Option<Stored>,
    /// For a new task, `previous` was never written, and is only what an undo leaves.
    pub is_first: bool,
    may_have_landed: bool,
}

impl<'a> Claim<'a> {
    pub fn new(
        engine: &'a Engine,
        (identity, target): (&Identity, &'a Target),
        policy: &Policy,
        holds: bool,
        previous: Option<Stored>,
    ) -> Self {
        let bid = Bid::now(holds);
        let record = Arc::new(decide::claim(identity, target, policy, bid, previous.as_ref()));
        let keep = decide::keep(&record, target, policy);
        let is_first = previous.is_none();
        Self { engine, target, record, keep, previous, is_first, may_have_landed: false }
    }

    /// Writes it where there is no record, or over the previous one. If another write came first,
    /// gives what is there now in its place.
    pub async fn write(&mut self) -> Result<Result<(), Option<Stored>>, StoreError> {
        let (records, id) = (&self.engine.records, &self.target.id);
        let replaced =
            self.previous.as_ref().filter(|_| !self.is_first).map(|it| it.record.revision);
        let action = match replaced {
            None => Action::Insert(&self.record, self.keep),
            Some(replaced) => Action::Replace(replaced, &self.record, self.keep),
        };
        let purpose = if self.record.task.is_some() { Purpose::Accept } else { Purpose::Claim };
        self.may_have_landed = true;
        let reply = records.call(id, action, purpose, None).await;
        let reply = reply.inspect_err(|error| self.may_have_landed = error.may_have_landed)?;
        let found = match (replaced, reply.found) {
            (None, None) => return Ok(Ok(())),
            (Some(_), _) if reply.changed => return Ok(Ok(())),
            (None, found) => found,
            (Some(_), _) => records.get(id).await?,
        };
        // A store may repeat a call, and then finds what the first one wrote.
        self.may_have_landed =
            found.as_ref().is_some_and(|it| it.record.revision == self.record.revision);
        Ok(if self.may_have_landed { Ok(()) } else { Err(found) })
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
        Box::pin(self.end(previous.map(|it| (*it.record, it.expires_in)))).await;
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
        self.may_have_landed = write.send(&self.engine.records, Purpose::Undo).await.is_err();
    }

    fn write_over(&self, expected: Revision, new: Option<(Record, Duration)>) -> Write {
        Write { id: self.target.id.clone(), expected, new, written: None }
    }

    fn undo(&mut self) -> Chore {
        let Some(Stored { record: mut old, expires_in }) = self.previous.take() else {
            let vacant = decide::vacant(self.target, self.record.revision.token);
            return Chore::Vacate(self.target.id.clone(), vacant.into());
        };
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
            self.engine.keeper.retry(&self.engine.records, self.undo());
        }
    }
}
