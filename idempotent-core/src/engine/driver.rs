//! The one path of every request and job: claim, run, finish.
//!
//! It calls the store and the work, and asks `decide` what each answer means.

use std::pin::pin;

use futures::future::{Either, select};
use tokio::time::Instant;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::{
    Core,
    attempt::Attempt,
    claim::{Claim, Over, Race},
    current,
    decide::{self, Ending, Fate, Start, Verdict, task::Cause},
    guard::LeaseGuard,
    lease::ClaimedRecords,
    stops, transaction,
    waiting::{Until, Waited},
    watch::{Cut, Stop},
};
use crate::{
    Disposition, Refusal, RefusalCode,
    policy::Policy,
    record::{Response, State},
    records::MAX_RACES,
    request::{Identity, Target},
    store::{Action, Purpose, RecordId, StoreError, Stored},
    telemetry,
};

/// A handler or a job. It keeps its own output, and tells the driver only what bears on the key.
#[expect(async_fn_in_trait, reason = "a handler's futures are not `Send`, and a job's may be")]
pub trait Work {
    /// Finds out what became of an earlier attempt. Called only if the policy `recovers`.
    async fn recover(&mut self, attempt: &Attempt) -> Finding;

    /// Does the work.
    async fn run(&mut self, attempt: &Attempt) -> Ending;

    /// For a task whose work was dropped between its steps, and counts as having given this error.
    fn dropped_for(&mut self, _attempt: &Attempt, _error: String) -> Ending {
        Ending::Errored
    }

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
    /// The work's own output, and what became of its key. An unknown outcome counts as `Hold`.
    Ran(Disposition),
    /// The work's own output, with no record behind it.
    Unprotected,
    /// The result that `recover` found.
    Recovered,
    /// The first result.
    Replayed(Response),
}

/// What came of trying to claim.
enum Taken<'a, C> {
    Claimed(C),
    Finished(Response),
    /// Another attempt runs under this record.
    Busy(&'a RecordId),
    Refused(RefusalCode),
}

/// One request on its way.
pub(crate) struct Driver<'a, W> {
    core: &'a Core,
    policy: &'a Policy,
    work: &'a mut W,
    /// Makes a drain wait for this request. `None` while it waits, and once a drain has begun.
    admission: Option<TaskTrackerToken>,
    /// A key that is known to be in use never runs unprotected.
    has_met_record: bool,
}

impl<'a, W: Work> Driver<'a, W> {
    pub fn new(core: &'a Core, policy: &'a Policy, work: &'a mut W) -> Self {
        Self { core, policy, work, admission: None, has_met_record: false }
    }

    /// `identity` is `None` for a request that has no key and needs none.
    pub async fn drive(mut self, identity: Option<&'a Identity>) -> Result<Answer, Refusal> {
        self.policy.validate()?;
        let Some(identity) = identity else {
            self.admission = self.core.keeper.admit(self.policy);
            return self.run_unprotected(None, "no-key").await;
        };
        loop {
            let (claims, start) = match self.claim_or_wait(identity).await {
                Ok(Taken::Claimed(claimed)) => claimed,
                Ok(Taken::Finished(response)) => return Ok(Answer::Replayed(response)),
                Ok(Taken::Refused(code)) => return Err(Refusal::new(code)),
                Ok(Taken::Busy(_)) => return Err(Refusal::new(RefusalCode::InProgress)),
                Err(error) if self.may_run_despite(&error) => {
                    tracing::warn!(
                        cause = error.to_string(),
                        "running unprotected: the store failed"
                    );
                    return self.run_unprotected(Some(identity), "store-error").await;
                }
                Err(error) => return Err(error.into()),
            };
            // From here on the keeper renews the lease.
            let guard = LeaseGuard::start(self.core, self.policy, Some(identity), Some(claims));
            if guard.lease.claimed().any(|(_, claim)| claim.hold) {
                Box::pin(guard.enter(self.core)).await?;
            }
            let Err(refusal) = guard.lease.make_sure("start").await else {
                return self.run(guard, start).await;
            };
            // If another request has taken the key over, this one is now its duplicate.
            if refusal.code() != RefusalCode::InProgress {
                return Err(refusal);
            }
            self.has_met_record = true;
        }
    }

    /// Claims again each time that a running attempt ends, until the policy's wait is over.
    async fn claim_or_wait(
        &mut self,
        identity: &'a Identity,
    ) -> Result<Taken<'a, (ClaimedRecords, Start)>, StoreError> {
        let (mut seen, mut seat, mut deadline) = (None, None, None);
        loop {
            let taken = self.claim(identity, seen).await?;
            let Taken::Busy(id) = taken else { return Ok(taken) };
            self.admission = None;
            let deadline = *deadline.get_or_insert_with(|| Instant::now() + self.policy.wait);
            let seat = self.core.rooms.join(id, &mut seat);
            match seat.wait(&self.core.records, deadline, Until::NotLive).await? {
                Waited::Met(found) => seen = found.map(|found| (id, found)),
                Waited::TooLong => return Ok(Taken::Busy(id)),
            }
        }
    }

    /// Claims the key's record, then the business key's. `seen` is a record that was just read.
    async fn claim(
        &mut self,
        identity: &'a Identity,
        mut seen: Option<(&RecordId, Stored)>,
    ) -> Result<Taken<'a, (ClaimedRecords, Start)>, StoreError> {
        self.admission = self.core.keeper.admit(self.policy);
        let mut seen =
            |target: &Target| seen.take_if(|it| it.0.hash() == target.id.hash()).map(|it| it.1);
        let target = &identity.key;
        let key = match self.take((identity, target), self.policy.holds(), seen(target)).await? {
            Taken::Claimed(claim) => claim,
            Taken::Finished(response) => return Ok(Taken::Finished(response)),
            Taken::Busy(id) => return Ok(Taken::Busy(id)),
            Taken::Refused(code) => return Ok(Taken::Refused(code)),
        };
        let mut business = None;
        if let Some(target) = identity.business.as_deref() {
            match self.take((identity, target), key.record.hold, seen(target)).await {
                Ok(Taken::Claimed(claim)) => business = Some(claim),
                Ok(Taken::Finished(response)) => {
                    key.finish_with(response.clone(), self.policy).await;
                    return Ok(Taken::Finished(response));
                }
                Ok(Taken::Busy(id)) => {
                    key.give_back().await;
                    return Ok(Taken::Busy(id));
                }
                Ok(Taken::Refused(code)) => {
                    key.give_back().await;
                    return Ok(Taken::Refused(code));
                }
                // The keeper takes the key back, without a second wait for a failing store.
                Err(error) if error.is_outage() => return Err(error),
                Err(error) => {
                    key.give_back().await;
                    return Err(error);
                }
            }
        }
        let start =
            decide::on_claimed(self.policy, key.doubt(), business.as_ref().map(Claim::doubt));
        if start == Start::Refuse {
            for claim in business.into_iter().chain([key]) {
                claim.give_back().await;
            }
            return Ok(Taken::Refused(RefusalCode::OutcomeUnknown));
        }
        Ok(Taken::Claimed((key.keep(business), start)))
    }

    /// Claims one record, if what is there allows it.
    async fn take(
        &mut self,
        (identity, target): (&'a Identity, &'a Target),
        holds: bool,
        mut seen: Option<Stored>,
    ) -> Result<Taken<'a, Claim<'a>>, StoreError> {
        let (core, policy, id) = (self.core, self.policy, &target.id);
        for _ in 0..=MAX_RACES {
            if let Some(found) = seen.take() {
                self.has_met_record = true;
                match decide::on_found(target, policy, holds, &found, |mark| {
                    self.work.has_rival(mark)
                }) {
                    Verdict::Replay | Verdict::Wait => {
                        return Ok(match found.record.state {
                            State::Finished(response) => Taken::Finished(response),
                            _ => Taken::Busy(id),
                        });
                    }
                    Verdict::Refuse(RefusalCode::OutcomeUnknown) => {
                        // It may have no entry yet, as when an older release wrote it.
                        let _ = Box::pin(core.records.index().file(id, &found)).await;
                        return Ok(Taken::Refused(RefusalCode::OutcomeUnknown));
                    }
                    Verdict::Refuse(code) => return Ok(Taken::Refused(code)),
                    Verdict::MarkHeld => {
                        if Box::pin(self.mark_held((identity, target), found)).await? {
                            return Ok(Taken::Refused(RefusalCode::OutcomeUnknown));
                        }
                    }
                    Verdict::TakeOver => seen = Some(found),
                }
            }
            let has_room = match self.check_room() {
                Ok(()) => match core.records.check_open().await {
                    Err(error) if error.is_outage() => return Err(error),
                    allowed => allowed,
                },
                no_room => no_room,
            };
            if let Err(no_room) = has_room {
                if seen.is_some() {
                    return Err(no_room);
                }
                // A finished key still replays.
                seen = Some(core.records.get(id).await?.ok_or(no_room)?);
                continue;
            }
            let over = seen.map_or(Over::Nothing, Over::Found);
            let mut claim = Claim::new(core, (identity, target), policy, holds, over);
            match claim.write().await? {
                Race::Won => return Ok(Taken::Claimed(claim)),
                Race::Lost(found) => seen = found,
            }
        }
        // Others won every race.
        Ok(Taken::Busy(id))
    }

    /// Holds an abandoned record. Returns false if another write to it comes first.
    async fn mark_held(
        &self,
        (identity, target): (&Identity, &Target),
        found: Stored,
    ) -> Result<bool, StoreError> {
        let (records, id) = (&self.core.records, &target.id);
        let held = decide::held(identity, target, self.policy, *found.record);
        let (mark, keep) = (Action::Replace(held.revision, &held, held.retention), held.retention);
        let is_marked = records.call(id, mark, Purpose::Other, None).await?.changed;
        if is_marked {
            let _ = records.index().file(id, &Stored::new(held, keep)).await;
        }
        Ok(is_marked)
    }

    /// New work is refused during a drain, and while saves are behind.
    fn check_room(&self) -> Result<(), StoreError> {
        match self.admission {
            Some(_) => self.core.check_room(),
            None => Err(StoreError::refusing(Refusal::draining())),
        }
    }

    fn may_run_despite(&self, error: &StoreError) -> bool {
        let is_in_use = self.has_met_record || error.is_in_use;
        self.policy.run_on_store_error
            && error.is_outage()
            && !is_in_use
            && self.admission.is_some()
    }

    async fn run_unprotected(
        self,
        identity: Option<&Identity>,
        reason: &'static str,
    ) -> Result<Answer, Refusal> {
        telemetry::count("idempotent_unprotected_runs_total", "reason", reason);
        let guard = LeaseGuard::start(self.core, self.policy, identity, None);
        self.run(guard, Start::Run).await.map(|_| Answer::Unprotected)
    }

    /// Runs the work, and records how it ended. If this future is dropped, the guard makes the
    /// outcome unknown.
    pub async fn run(mut self, mut guard: LeaseGuard, start: Start) -> Result<Answer, Refusal> {
        guard.has_begun = true;
        let attempt = Attempt { lease: guard.lease.clone() };
        let may_be_cut = self.policy.max_run.is_some() || attempt.lease.may_be_overdue();
        let worked = {
            let work = pin!(current::within(attempt.lease.clone(), self.attempt(&attempt, start)));
            if may_be_cut {
                match select(work, Box::pin(stops::until_one(&attempt.lease))).await {
                    Either::Left((worked, _)) => {
                        let has_succeeded = matches!(worked, Ok((_, Ending::Succeeded)));
                        stops::at_end(&attempt.lease, has_succeeded).map_or(Ok(worked), Err)
                    }
                    Either::Right((stop, _)) => Err(stop),
                }
            } else {
                Ok(work.await)
            }
        };
        let worked = match worked {
            Ok(worked) => worked,
            Err(Stop::Paused) => Ok((Finding::NotDone, Ending::Paused)),
            Err(Stop::Failed(error)) => {
                Ok((Finding::NotDone, self.work.dropped_for(&attempt, error)))
            }
            Err(Stop::Cut(cut)) => return Err(Box::pin(cancel(guard, cut)).await),
        };
        let (ending, fate, answer) = match worked? {
            (Finding::NotDone, ending) => {
                count_run(&attempt, ending);
                let fate = attempt.lease.fate(ending);
                (ending, fate, Answer::Ran(fate.into()))
            }
            (Finding::Done, ending) => (ending, Fate::Store, Answer::Recovered),
            (Finding::Unknown, _) => {
                attempt.uncount();
                guard.finish(Fate::Hold, None).await;
                return Err(Refusal::new(RefusalCode::OutcomeUnknown));
            }
        };
        let mut result = None;
        if fate == Fate::Store && attempt.lease.is_protected() {
            telemetry::measure_record(result.insert(self.work.result().await).size());
        }
        if transaction::commits(&attempt.lease, ending) {
            return Box::pin(transaction::commit(guard, fate, result)).await.map(|()| answer);
        }
        guard.finish(fate, result).await;
        Ok(answer)
    }

    /// Asks `recover` if there is a doubt, and runs the work unless that finds it done.
    async fn attempt(
        &mut self,
        attempt: &Attempt,
        start: Start,
    ) -> Result<(Finding, Ending), Refusal> {
        if start == Start::Recover {
            match self.work.recover(attempt).await {
                Finding::NotDone => Box::pin(attempt.lease.confirm("recover")).await?,
                finding => return Ok((finding, Ending::Succeeded)),
            }
            attempt.lease.make_sure("recover").await?;
        }
        Ok((Finding::NotDone, self.work.run(attempt).await))
    }
}

/// What came of claiming a task.
pub(crate) enum Started {
    Under(LeaseGuard),
    /// Another write came first. With what is there now.
    Lost(Option<Stored>),
}

/// Claims a task, whose turn `tasks::decide` has found to have come. It goes on to another thread,
/// and there to [`Driver::run`].
pub(crate) async fn claim_task(
    core: &Core,
    policy: &Policy,
    identity: &Identity,
    over: Over,
) -> Result<Started, StoreError> {
    let mut claim = Claim::new(core, (identity, &identity.key), policy, policy.holds(), over);
    if let Race::Lost(found) = claim.write().await? {
        return Ok(Started::Lost(found));
    }
    let guard = LeaseGuard::start(core, policy, Some(identity), Some(claim.keep(None)));
    guard.lease.note_here();
    Ok(Started::Under(guard))
}

/// Records that the work was dropped, and gives what its client is told.
async fn cancel(guard: LeaseGuard, cut: Cut) -> Refusal {
    let attempt = Attempt { lease: guard.lease.clone() };
    // One that hangs must stay before a person, however often its servers are replaced.
    let is_overdue = attempt.lease.watch.time_left(attempt.lease.policy.overdue_after).is_zero();
    let cause = match cut {
        Cut::RanOut => "it ran past `max_run`, and was cancelled",
        Cut::Ended => Cause::EndedByAPerson.as_str(),
        Cut::HandedBack if is_overdue => "it was overdue when its server stopped",
        Cut::HandedBack => "its server was stopping, and handed it back",
        Cut::BadWait(cause) => cause,
    };
    match cut {
        Cut::HandedBack if is_overdue => attempt.overrule(Disposition::Hold),
        Cut::HandedBack => attempt.lease.hand_back(),
        Cut::RanOut | Cut::Ended | Cut::BadWait(_) => count_run(&attempt, Ending::Vanished),
    }
    attempt.lease.note_error(cause);
    guard.finish(attempt.lease.fate(Ending::Vanished), None).await;
    Refusal::caused(RefusalCode::TimedOut, anyhow::Error::msg(cause))
}

fn count_run(attempt: &Attempt, ending: Ending) {
    let result = match ending {
        Ending::NeverRan | Ending::Paused => return,
        Ending::Succeeded | Ending::Upgraded => "success",
        Ending::Declined | Ending::Deferred => "4xx",
        Ending::Failed | Ending::Errored | Ending::Interrupted | Ending::Vanished => "5xx",
    };
    telemetry::count_run(
        attempt.lease.identity.as_ref().map_or("no key", |it| it.key.id.operation()),
        result,
    );
}
