//! The one path of every request and job: claim, run under a lease, finish.
//!
//! It calls the store and the work, and asks `decide` what each answer means.

use std::sync::Arc;

use tokio::time::Instant;
use tokio_util::task::task_tracker::TaskTrackerToken;

pub use super::decide::Ending;
use super::{
    attempt::Attempt,
    claim::{Claim, Race},
    decide::{self, Fate, Start, Verdict},
    lease::{Claims, Lease, Tenure},
    waiting::Rooms,
    writes::{MAX_RACES, Writer},
};
use crate::{
    Refusal, RefusalCode,
    policy::Policy,
    record::{Response, State},
    request::{Identity, Target},
    store::{RecordId, StoreError, Stored},
    telemetry::{self, Trace},
};

/// A handler or a job. It keeps its own output, and tells the driver only what bears on the key.
#[expect(async_fn_in_trait, reason = "a handler's futures are not `Send`, and a job's may be")]
pub trait Work {
    /// Finds out what became of an earlier attempt. Called only if the policy `recovers`.
    async fn recover(&mut self, attempt: &Attempt) -> Finding;

    /// Does the work.
    async fn run(&mut self, attempt: &Attempt) -> Ending;

    /// What to store of the output of `run`, or of what `recover` found.
    async fn result(&mut self) -> Response;

    /// Whether the handler with this mark serves the same operation beside this one. If not, it
    /// is this one under an earlier name.
    fn has_rival(&self, _mark: [u8; 6]) -> bool {
        false
    }
}

/// What [`Work::recover`] found out.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Finding {
    /// The work was done, and there is a result.
    Done,
    /// The work may run.
    NotDone,
    /// Nobody knows yet.
    Unknown,
}

/// What the client or the consumer gets, unless it is refused.
pub enum Answer {
    /// The work's own output.
    Ran,
    /// The work's own output, with no record behind it.
    Unprotected,
    /// The result that `recover` found.
    Recovered,
    /// The first result.
    Replayed(Response),
}

/// How the claims ended.
enum Begun<'a> {
    Claimed(Claims, Start),
    Finished(Response),
    /// Another attempt runs under this record.
    Busy(&'a RecordId),
}

/// How the claim on one record ended.
enum Taken<'a> {
    Claimed(Claim<'a>),
    Finished(Response),
    Busy,
}

enum Stop {
    Refused(Refusal),
    StoreFailed(StoreError),
    /// Another handler made the record. If that is a rival, the request gets this refusal.
    OtherHandler([u8; 6], RefusalCode),
}

impl From<StoreError> for Stop {
    fn from(error: StoreError) -> Self {
        Self::StoreFailed(error)
    }
}

fn refuse(code: RefusalCode) -> Stop {
    Stop::Refused(Refusal::new(code))
}

/// One request on its way.
pub struct Driver<'a> {
    writer: &'a Arc<Writer>,
    rooms: &'a Rooms,
    policy: &'a Policy,
    /// Makes a drain wait for this request. `None` while it waits, and once a drain has begun.
    admission: Option<TaskTrackerToken>,
    /// The marks of handlers that have turned out to be no rivals.
    earlier_names: Vec<[u8; 6]>,
}

impl<'a> Driver<'a> {
    #[inline]
    pub(super) fn new(writer: &'a Arc<Writer>, rooms: &'a Rooms, policy: &'a Policy) -> Self {
        Self { writer, rooms, policy, admission: None, earlier_names: Vec::new() }
    }

    /// `keyed` is `None` for a request that has no key and needs none. It is taken if work runs.
    pub async fn drive(
        &mut self,
        keyed: &mut Option<Identity>,
        work: &mut impl Work,
        trace: &Trace,
    ) -> Result<Answer, Refusal> {
        let Some(identity) = &*keyed else {
            self.admission = self.writer.admit(self.policy);
            return Box::pin(self.run_unprotected(None, "no-key", work)).await;
        };
        self.policy.validate()?;
        trace.0.record("operation", identity.key.id.operation());
        trace.0.record("record", tracing::field::debug(&identity.key.id));

        let begun = loop {
            let mut begun = self.begin(identity, None).await;
            if let Ok(Begun::Busy(id)) = begun {
                // Rare and large futures are boxed, here and below, since every replay carries this.
                begun = Box::pin(self.wait(identity, id)).await;
            }
            match begun {
                Err(Stop::OtherHandler(mark, _)) if !work.has_rival(mark) => {
                    self.earlier_names.push(mark)
                }
                begun => break begun,
            }
        };
        match begun {
            Ok(Begun::Claimed(claims, start)) => {
                let lease = Lease::new(self.writer, self.policy, keyed.take(), Some(claims));
                Box::pin(self.run(lease, start, work)).await
            }
            Ok(Begun::Finished(response)) => Ok(Answer::Replayed(response)),
            Ok(Begun::Busy(_)) => Err(Refusal::new(RefusalCode::InProgress)),
            Err(Stop::StoreFailed(error)) if self.may_run_despite(&error, identity) => {
                tracing::warn!(cause = error.to_string(), "running unprotected: the store failed");
                Box::pin(self.run_unprotected(keyed.take(), "store-error", work)).await
            }
            Err(Stop::StoreFailed(error)) => Err(error.into()),
            Err(Stop::OtherHandler(_, code)) => Err(Refusal::new(code)),
            Err(Stop::Refused(refusal)) => Err(refusal),
        }
    }

    /// A key that is known to be in use never runs unprotected.
    fn may_run_despite(&self, error: &StoreError, identity: &Identity) -> bool {
        let is_in_use =
            error.is_in_use || identity.key.id.was_seen() || identity.authority().id.was_seen();
        self.policy.run_on_store_error && error.is_outage && !is_in_use && self.admission.is_some()
    }

    /// Claims the key's record, then the business key's. `seen` is a record that was just read.
    async fn begin<'i>(
        &mut self,
        identity: &'i Identity,
        seen: Option<(&RecordId, Stored)>,
    ) -> Result<Begun<'i>, Stop> {
        self.admission = self.writer.admit(self.policy);
        let (since, holds) = (Instant::now(), self.policy.holds());
        let (seen_key, seen_business) = match seen {
            Some((id, stored)) if id.hash() == identity.key.id.hash() => (Some(stored), None),
            other => (None, other.map(|(_, stored)| stored)),
        };
        let key = match self.take(identity, &identity.key, holds, seen_key).await? {
            Taken::Claimed(claim) => claim,
            Taken::Finished(response) => return Ok(Begun::Finished(response)),
            Taken::Busy => return Ok(Begun::Busy(&identity.key.id)),
        };
        let Some(target) = &identity.business else {
            let start = decide::on_claimed(self.policy, key.doubt(), None);
            let claims = Claims { since, key: key.into_record(), business: None };
            return Ok(Begun::Claimed(claims, start));
        };

        Box::pin(async move {
            let begun = match self.take(identity, target, key.record.hold, seen_business).await {
                Ok(Taken::Claimed(business)) => {
                    let start =
                        decide::on_claimed(self.policy, key.doubt(), Some(business.doubt()));
                    if start != Start::Refuse {
                        let (key, business) = (key.into_record(), Some(business.into_record()));
                        return Ok(Begun::Claimed(Claims { since, key, business }, start));
                    }
                    business.give_back().await;
                    Err(refuse(RefusalCode::OutcomeUnknown))
                }
                Ok(Taken::Finished(response)) => {
                    key.finish_with(response.clone(), self.policy).await;
                    return Ok(Begun::Finished(response));
                }
                Ok(Taken::Busy) => Ok(Begun::Busy(&target.id)),
                // Dropping the claim gives it back without a second wait for a failing store.
                Err(Stop::StoreFailed(error)) if error.is_outage => return Err(error.into()),
                Err(stop) => Err(stop),
            };
            key.give_back().await;
            begun
        })
        .await
    }

    /// Claims one record, if what is there allows it.
    async fn take<'i>(
        &self,
        identity: &'i Identity,
        target: &'i Target,
        holds: bool,
        mut seen: Option<Stored>,
    ) -> Result<Taken<'i>, Stop>
    where
        'a: 'i,
    {
        let (writer, policy) = (self.writer, self.policy);
        let claim = |previous| Claim::new(writer, identity, target, policy, holds, previous);
        let draining = || Stop::Refused(Refusal::draining());
        for _ in 0..MAX_RACES {
            let found = match seen.take() {
                Some(found) => found,
                None if self.admission.is_none() => {
                    Box::pin(writer.records.get(&target.id)).await?.ok_or_else(draining)?
                }
                None => {
                    let mut first = claim(None);
                    match first.insert().await? {
                        None => return Ok(Taken::Claimed(first)),
                        Some(found) => found,
                    }
                }
            };
            self.check_handler(target, &found)?;
            target.id.note_seen();
            match decide::on_found(target, policy, holds, &found) {
                Verdict::Replay if let State::Finished(response) = found.record.state => {
                    return Ok(Taken::Finished(response));
                }
                Verdict::Replay | Verdict::Wait => return Ok(Taken::Busy),
                Verdict::Refuse(code) => return Err(refuse(code)),
                Verdict::MarkHeld => {
                    let held = Box::new(decide::held(identity, target, policy, *found.record));
                    let mark =
                        writer.records.replace(&target.id, held.revision, &held, held.retention);
                    if Box::pin(mark).await? {
                        return Err(refuse(RefusalCode::OutcomeUnknown));
                    }
                }
                Verdict::TakeOver if self.admission.is_none() => return Err(draining()),
                Verdict::TakeOver => {
                    let mut takeover = claim(Some(found));
                    match Box::pin(takeover.take_over()).await? {
                        Race::Won => return Ok(Taken::Claimed(takeover)),
                        Race::LostTo(now) => seen = now,
                    }
                }
            }
        }
        // Others won every race.
        Ok(Taken::Busy)
    }

    /// Guards can put several handlers on one route, and one must not replay another.
    #[inline]
    fn check_handler(&self, target: &Target, found: &Stored) -> Result<(), Stop> {
        match decide::other_handler(target, &found.record) {
            Some(mark) if !self.earlier_names.contains(&mark) => {
                target.id.note_seen();
                Err(Stop::OtherHandler(mark, decide::other_work(target)))
            }
            _ => Ok(()),
        }
    }

    /// Begins again each time that the running attempt ends, until the policy's wait is over.
    async fn wait<'i>(
        &mut self,
        identity: &'i Identity,
        mut busy_with: &'i RecordId,
    ) -> Result<Begun<'i>, Stop> {
        let deadline = Instant::now() + self.policy.wait;
        let mut place = self.rooms.join(busy_with);
        loop {
            self.admission = None;
            let seen = place.wait(&self.writer.records, deadline).await.map_err(Stop::Refused)?;
            match self.begin(identity, seen.map(|it| (busy_with, it))).await? {
                Begun::Busy(id) if id.hash() == busy_with.hash() => {}
                Begun::Busy(id) => (place, busy_with) = (self.rooms.join(id), id),
                begun => return Ok(begun),
            }
        }
    }

    async fn run_unprotected(
        &self,
        identity: Option<Identity>,
        reason: &'static str,
        work: &mut impl Work,
    ) -> Result<Answer, Refusal> {
        telemetry::count("idempotent_unprotected_runs_total", "reason", reason);
        let lease = Lease::new(self.writer, self.policy, identity, None);
        self.run(lease, Start::Run, work).await.map(|_| Answer::Unprotected)
    }

    /// Runs the work while its lease is renewed, and records how it ended.
    async fn run(
        &self,
        lease: Arc<Lease>,
        start: Start,
        work: &mut impl Work,
    ) -> Result<Answer, Refusal> {
        // If this future is dropped, the tenure makes the outcome unknown.
        let (attempt, tenure) = (Attempt(lease.clone()), Tenure::new(&lease));
        let finding = match start {
            Start::Recover => Box::pin(lease.renewing(work.recover(&attempt))).await,
            _ => Finding::NotDone,
        };
        let (ending, fate, answer) = match finding {
            Finding::Done => (Ending::Succeeded, Fate::Store, Answer::Recovered),
            Finding::Unknown => {
                Box::pin(tenure.hold_again()).await;
                return Err(Refusal::new(RefusalCode::OutcomeUnknown));
            }
            Finding::NotDone => {
                if start == Start::Recover {
                    // `recover` may have outlasted the lease.
                    Box::pin(lease.confirm("recover")).await?;
                }
                let ending = lease.renewing(work.run(&attempt)).await;
                (ending, lease.fate(ending), Answer::Ran)
            }
        };
        let result = match fate {
            Fate::Store if lease.is_protected() => Some(lease.renewing(work.result()).await),
            _ => None,
        };
        tenure.finish(ending, fate, result).await.map(|()| answer)
    }
}
