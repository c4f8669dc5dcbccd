//! Claiming one record: the decision table for whatever a claim finds.

use std::time::Duration;

use super::{
    Engine, draining, new_token,
    writes::{Change, Pending, Purpose, Write},
};
use crate::{
    Refusal, RefusalCode,
    policy::{self, Policy},
    record::{Checks, Response, State},
    store::{Record, RecordId, Revision, StoreError, Stored},
    value::Digest,
};

/// How long a vacant record keeps out a claim that timed out but may still be on its way.
const VACANT_FOR: Duration = Duration::from_secs(60);

/// After losing this many races for one record, a request waits like any duplicate, and a
/// write counts as failed.
pub(super) const MAX_RACES: usize = 3;

/// A record that a request wants, and what it would write there.
#[derive(Clone)]
pub(super) struct Want {
    pub id: RecordId,
    pub checks: Checks,
    pub ttl: Duration,
    pub hold: bool,
    /// Set, masked, on a key's record when a business record is the authority.
    pub business_key: Option<Box<Digest>>,
}

/// The records that a request needs. If there is a business record, it is the authority.
pub struct Wants {
    pub(super) key: Want,
    pub(super) business: Option<Want>,
}

impl Want {
    /// Fills in what follows from the identity, and says how long to keep the record.
    pub fn seal(&self, record: &mut Record, lease: Duration) -> Duration {
        record.checks = Some(self.checks);
        record.business_key.clone_from(&self.business_key);
        if record.response().is_some() {
            return self.ttl;
        }
        record.retention = policy::retention(self.ttl, record.hold);
        let lease = if record.state == State::Running { lease } else { Duration::ZERO };
        record.retention + lease
    }

    fn check(&self, record: &Record) -> Result<(), Refusal> {
        match record.checks {
            Some(checks) if checks.credentials != self.checks.credentials => {
                Err(Refusal::new(RefusalCode::CallerMismatch))
            }
            Some(checks) if checks.fingerprint != self.checks.fingerprint => {
                Err(Refusal::new(match self.id.key() {
                    Some(_) => RefusalCode::RequestMismatch,
                    None => RefusalCode::BusinessKeyConflict,
                }))
            }
            _ => Ok(()),
        }
    }
}

/// A claim that has been sent, under which no work has run. Dropping it takes the claim back.
pub(super) struct Seat<'a> {
    engine: &'a Engine,
    want: &'a Want,
    /// The claim as it was written.
    pub record: Record,
    keep: Duration,
    /// What it replaced.
    pub previous: Option<Box<Stored>>,
    settled: bool,
}

impl<'a> Seat<'a> {
    fn new(engine: &'a Engine, want: &'a Want, policy: &Policy, previous: Option<Stored>) -> Self {
        let revision = Revision { token: new_token(), sequence: 0 };
        let mut record = Record::new(revision, None, State::Running);
        record.hold = want.hold;
        if let Some(previous) = previous.as_ref().filter(|it| !it.record.is_vacant()) {
            let in_doubt = previous.is_unknown() && !defers_to_business(want, policy, previous);
            record.attempt = previous.record.attempt.saturating_add(1);
            record.steps.clone_from(&previous.record.steps);
            record.follows_unknown = previous.record.follows_unknown || in_doubt;
            record.hold |= previous.is_unknown() && previous.record.hold;
        }
        let keep = want.seal(&mut record, policy.lease);
        Self { engine, want, record, keep, previous: previous.map(Box::new), settled: false }
    }

    /// Whether this claim replaced an attempt that may have done the work.
    pub fn is_in_doubt(&self) -> bool {
        self.record.follows_unknown && self.previous.as_ref().is_some_and(|it| it.is_unknown())
    }

    /// Keeps the claim, for work to run under.
    pub fn keep(mut self) -> (Want, Record) {
        self.settled = true;
        let emptied = Record::new(self.record.revision, None, State::Running);
        (self.want.clone(), std::mem::replace(&mut self.record, emptied))
    }

    fn write(&mut self, change: Change) -> [Option<Write>; 2] {
        self.settled = true;
        [Some(Write { id: self.want.id.clone(), expected: self.record.revision, change }), None]
    }

    fn next(&self, state: State) -> Record {
        Record::new(Revision { sequence: 1, ..self.record.revision }, Some(self.want.checks), state)
    }

    fn restored(&mut self) -> Option<Change> {
        let Stored { record, expires_in } = *self.previous.take()?;
        Some(Change::Restore(record, expires_in))
    }

    /// Takes back a claim that is known to have landed.
    pub async fn give_back(mut self) {
        let change = self.restored().unwrap_or(Change::Delete);
        Pending::new(self.engine, Purpose::Undo, self.write(change)).flush().await;
    }

    /// Stores the response that the business record already has.
    pub async fn finish_with(mut self, response: Response) {
        let mut record = self.next(State::Finished(response));
        let keep = self.want.seal(&mut record, Duration::ZERO);
        let writes = self.write(Change::Put(record, keep));
        Pending::new(self.engine, Purpose::Undo, writes).flush().await;
    }
}

impl Drop for Seat<'_> {
    fn drop(&mut self) {
        if self.settled {
            return;
        }
        // A takeover that is still on its way would make a released key look abandoned. Moving
        // the old record on by one write keeps it out, as the vacant record keeps out an insert.
        let released = self.previous.as_mut().filter(|it| it.record.state == State::Released);
        let fence = released.map(|old| {
            let expected = old.record.revision;
            old.record.revision.sequence = expected.sequence.saturating_add(1);
            let change = Change::Restore(old.record.clone(), old.expires_in);
            Write { id: self.want.id.clone(), expected, change }
        });
        let vacant = Change::Put(self.next(State::Released), VACANT_FOR);
        let change = self.restored().unwrap_or(vacant);
        let [undo, _] = self.write(change);
        drop(Pending::new(self.engine, Purpose::Undo, [fence, undo]));
    }
}

/// Whether the business record alone can say what became of this unfinished attempt.
///
/// That record is claimed before any work runs, so its absence proves that none ran, unless it
/// has had time to finish and expire.
fn defers_to_business(want: &Want, policy: &Policy, previous: &Stored) -> bool {
    let age = (previous.record.retention + policy.lease).saturating_sub(previous.expires_in);
    want.business_key.is_some()
        && want.business_key == previous.record.business_key
        && age < policy.business_ttl() / 2
}

pub(super) enum Found<'a> {
    Seated(Seat<'a>),
    Finished(Response),
    Busy,
}

enum Race<'a> {
    Won(Box<Seat<'a>>),
    /// With what is there now, if that was read.
    Lost(Option<Box<Stored>>),
}

impl Engine {
    /// Claims the record if it may be claimed. `seen` saves the first call, if it was just read.
    pub(super) async fn take<'a>(
        &'a self,
        want: &'a Want,
        policy: &Policy,
        may_claim: bool,
        mut seen: Option<Box<Stored>>,
    ) -> Result<Found<'a>, Refusal> {
        for _ in 0..MAX_RACES {
            let stored = match seen.take() {
                Some(stored) => *stored,
                None if !may_claim => self.get(&want.id).await?.ok_or_else(draining)?,
                None => {
                    let mut seat = Seat::new(self, want, policy, None);
                    let found = self.insert(&want.id, &seat.record, seat.keep).await;
                    match found.inspect_err(|error| seat.settled = !error.may_have_landed)? {
                        Some(other) if other.record.revision != seat.record.revision => {
                            seat.settled = true;
                            other
                        }
                        _ => return Ok(Found::Seated(seat)),
                    }
                }
            };

            if !stored.record.is_vacant() {
                want.check(&stored.record)?;
            }
            if let State::Finished(response) = stored.record.state {
                return Ok(Found::Finished(response));
            }
            if stored.is_live() {
                return Ok(Found::Busy);
            }
            // Boxed, because few requests get here and every request carries this future.
            match Box::pin(self.take_over(want, policy, may_claim, stored)).await? {
                Race::Won(seat) => return Ok(Found::Seated(*seat)),
                Race::Lost(now) => seen = now,
            }
        }
        Ok(Found::Busy)
    }

    /// Claims an unfinished record that has no live owner, unless it is held.
    async fn take_over<'a>(
        &'a self,
        want: &'a Want,
        policy: &Policy,
        may_claim: bool,
        stored: Stored,
    ) -> Result<Race<'a>, Refusal> {
        let is_held = stored.is_unknown() && (stored.record.hold || want.hold);
        if is_held && !policy.recovers && want.business_key.is_none() {
            if stored.record.hold || self.mark_held(want, stored).await.map_err(in_use)? {
                return Err(Refusal::new(RefusalCode::OutcomeUnknown));
            }
            return Ok(Race::Lost(None));
        }
        if !may_claim {
            return Err(draining());
        }

        let expected = stored.record.revision;
        let mut seat = Seat::new(self, want, policy, Some(stored));
        let swapped = self.replace(&want.id, expected, &seat.record, seat.keep).await;
        if swapped.inspect_err(|error| seat.settled = !error.may_have_landed).map_err(in_use)? {
            return Ok(Race::Won(Box::new(seat)));
        }
        let now = self.get(&want.id).await.map_err(in_use)?;
        if now.as_ref().is_some_and(|it| it.record.revision == seat.record.revision) {
            return Ok(Race::Won(Box::new(seat)));
        }
        seat.settled = true;
        Ok(Race::Lost(now.map(Box::new)))
    }

    /// Makes a claim from a version that reruns into a held one. Its revision stays, so that the
    /// owner's late save is still accepted.
    async fn mark_held(&self, want: &Want, stored: Stored) -> Result<bool, StoreError> {
        let mut record = stored.record;
        record.hold = true;
        record.retention = policy::retention(want.ttl, true);
        self.replace(&want.id, record.revision, &record, record.retention).await
    }
}

/// The key is known to be in use, so `on_store_error = "run"` does not apply to this failure.
pub(super) fn in_use(failure: impl Into<Refusal>) -> Refusal {
    let error = failure.into();
    let cause = error.cause().map(|cause| format!("{cause:#}"));
    tracing::error!(cause, "the store failed during a takeover");
    Refusal::new(error.code())
}
