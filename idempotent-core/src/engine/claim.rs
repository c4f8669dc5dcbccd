//! A claim on one record, from when it is sent until work runs under it.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use tokio::time::Instant;

use super::{
    Core,
    backlog::Chore,
    decide::{self, Bid, Doubt},
    lease::ClaimedRecords,
};
use crate::{
    policy::Policy,
    record::{Record, Response, Revision, State, new_token},
    records::{Extras, entries::entry_for, write::Write},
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

/// What a claim takes the place of.
pub(crate) enum Over {
    Nothing,
    Found(Stored),
    /// A task that starts as it is submitted. Its untried record is written only if the claim is
    /// taken back, so that the task is then left for any server.
    NewTask {
        untried: Stored,
        purpose: Purpose,
    },
}

impl Over {
    /// What the claim goes on from, and what taking it back leaves.
    fn previous(&self) -> Option<&Stored> {
        match self {
            Self::Nothing => None,
            Self::Found(stored) | Self::NewTask { untried: stored, .. } => Some(stored),
        }
    }

    /// The revision that is in the store.
    fn revision(&self) -> Option<Revision> {
        match self {
            Self::Found(found) => Some(found.record.revision),
            Self::Nothing | Self::NewTask { .. } => None,
        }
    }

    fn purpose(&self) -> Purpose {
        match self {
            Self::NewTask { purpose, .. } => *purpose,
            Self::Found(found) if found.record.task.is_some() => Purpose::Accept,
            Self::Found(_) | Self::Nothing => Purpose::Claim,
        }
    }
}

/// If it is dropped where it may have landed, the keeper takes it back.
pub(crate) struct Claim<'a> {
    core: &'a Core,
    target: &'a Target,
    pub record: Arc<Record>,
    keep: Duration,
    over: Over,
    /// When it was made, which is no later than when its lease began.
    since: Instant,
    may_have_landed: bool,
    /// Enters it in the index. `None` if it needs no entry, or may well be given back.
    filing: Option<Filing>,
    is_filed: bool,
}

impl<'a> Claim<'a> {
    pub fn new(
        core: &'a Core,
        (identity, target): (&Identity, &'a Target),
        policy: &Policy,
        holds: bool,
        over: Over,
    ) -> Self {
        let record = decide::claim(identity, target, policy, Bid::now(holds), over.previous());
        let is_first_and_alone = matches!(over, Over::Nothing) && identity.business.is_none();
        let entry = entry_for(&target.id, &record).filter(|_| is_first_and_alone);
        Self {
            core,
            target,
            keep: decide::keep(&record, target, policy),
            record: Arc::new(record),
            over,
            since: Instant::now(),
            may_have_landed: false,
            filing: entry.map(|entry| Filing::Put(entry, due_in(policy.lease))),
            is_filed: false,
        }
    }

    /// Writes it where there is no record, or over the previous one.
    pub async fn write(&mut self) -> Result<Race, StoreError> {
        let written = self.send().await?;
        if matches!(written, Race::Won) {
            // It may have been held up on its way, and a move have closed the store meanwhile.
            self.core.records.check_open().await?;
        }
        Ok(written)
    }

    async fn send(&mut self) -> Result<Race, StoreError> {
        let (records, id) = (&self.core.records, &self.target.id);
        let replaced = self.over.revision();
        let action = match replaced {
            None => Action::Insert(&self.record, self.keep),
            Some(replaced) => Action::Replace(replaced, &self.record, self.keep),
        };
        self.may_have_landed = true;
        let extras = Extras { written: None, filing: self.filing.as_ref() };
        let reply = records.call_with(id, action, self.over.purpose(), extras).await;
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
        decide::doubt(&self.record, self.over.previous())
    }

    /// Keeps this claim on a key, and any on its business key, for work to run under.
    pub fn keep(mut self, mut business: Option<Self>) -> ClaimedRecords {
        let mut is_in_doubt = false;
        for claim in business.iter_mut().chain([&mut self]) {
            claim.may_have_landed = false;
            is_in_doubt |= claim.doubt() != Doubt::None;
        }
        let Self { target, over, .. } = business.as_ref().unwrap_or(&self);
        let is_trace =
            |it: &Stored| it.record.is_vacant() && decide::is_trace_of(target, &it.record);
        ClaimedRecords {
            follows_trace: over.previous().is_some_and(is_trace),
            since: self.since,
            key: self.record.clone(),
            business: business.map(|claim| claim.record.clone()),
            is_in_doubt,
            // A claim with a business key is never filed, so the key speaks for both.
            are_filed: self.is_filed,
        }
    }

    /// Takes it back before its request is answered.
    pub async fn give_back(self) {
        let previous = self.over.previous().map(|it| (Record::clone(&it.record), it.expires_in()));
        Box::pin(self.end(previous)).await;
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

    fn undo(&self) -> Chore {
        let Some(previous) = self.over.previous() else {
            let vacant = decide::vacant(self.target, self.record.revision.token);
            return Chore::Vacate(self.target.id.clone(), vacant.into());
        };
        let (expires_in, mut old) = (previous.expires_in(), previous.record.clone());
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
