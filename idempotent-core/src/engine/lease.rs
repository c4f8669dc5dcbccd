//! An attempt's lease on its records, which its worker and the keeper share.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

use super::{
    Engine,
    decide::{self, Ending, Fate, Standing, Trail},
    keeper::{Chore, Due, Keeper},
    records::Records,
    steps::Steps,
    write::{MAX_RACES, Write},
};
use crate::{
    Disposition, Refusal, RefusalCode,
    policy::Policy,
    record::{Response, State},
    request::{Identity, Target, id::Checks},
    store::{Purpose, Record, RecordId, Revision, StoreError},
    telemetry,
};

/// The claims that an attempt runs under, as they were written.
pub(super) struct Claims {
    /// When the first was sent, which is no later than when the lease began.
    pub since: Instant,
    pub key: Arc<Record>,
    pub business: Option<Arc<Record>>,
    /// Whether one replaced an attempt that may have done the work.
    pub is_in_doubt: bool,
}

pub(super) struct Lease {
    pub records: Arc<Records>,
    pub keeper: Arc<Keeper>,
    pub policy: Policy,
    /// `None` if the request has no key.
    pub identity: Option<Identity>,
    /// With its place in the keeper's timetable. `None` if the work runs unprotected.
    claims: Option<(Claims, Due)>,
    pub progress: Mutex<Progress>,
    #[cfg(feature = "postgres")]
    pub transaction: super::commit::Slot,
}

#[derive(Default)]
pub(super) struct Progress {
    pub phase: Phase,
    pub standing: Standing,
    pub steps: Steps,
    /// Whether the work ended so that it waits for a person.
    is_held: bool,
    pub overruled: Option<Disposition>,
    /// When the last renewal that landed was sent.
    renewed: Option<Instant>,
    /// What derived keys rest on, where there is no key.
    pub seed: Option<uuid::Uuid>,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Phase {
    #[default]
    Running,
    /// The work has ended, and the write that says so has not landed.
    Saving,
    /// That write has landed, or the lease is lost.
    Over,
}

impl Lease {
    #[inline]
    fn new(
        engine: &Engine,
        policy: &Policy,
        identity: Option<Identity>,
        claims: Option<(Claims, Due)>,
    ) -> Self {
        let mut standing = Standing { number: 1, ..Standing::default() };
        if let Some((Claims { key, business, .. }, _)) = &claims {
            let authority = business.as_ref().unwrap_or(key);
            (standing.number, standing.steps) = (authority.attempt, authority.steps.clone());
            standing.task.clone_from(&authority.task);
            standing.hold = authority.hold || key.hold;
            standing.follows_unknown = authority.follows_unknown || key.follows_unknown;
        }
        Self {
            records: engine.records.clone(),
            keeper: engine.keeper.clone(),
            policy: *policy,
            identity,
            claims,
            progress: Mutex::new(Progress { standing, ..Progress::default() }),
            #[cfg(feature = "postgres")]
            transaction: Default::default(),
        }
    }

    pub fn is_protected(&self) -> bool {
        self.claims.is_some()
    }

    fn authority(&self) -> Option<&Record> {
        self.claims.as_ref().map(|(it, _)| &**it.business.as_ref().unwrap_or(&it.key))
    }

    /// What derived keys rest on.
    pub fn checks(&self) -> Option<Checks> {
        self.authority()?.checks
    }

    pub fn retention(&self) -> Duration {
        self.authority().map_or(Duration::ZERO, |claim| claim.retention)
    }

    /// Each of its records, with its claim.
    pub fn claimed(&self) -> impl Iterator<Item = (&RecordId, &Record)> {
        let both = self.identity.as_ref().zip(self.claims.as_ref());
        both.into_iter().flat_map(|(identity, (claims, _))| {
            let business = identity.business.as_deref().zip(claims.business.as_deref());
            business.into_iter().chain([(&identity.key, &*claims.key)]).map(|it| (&it.0.id, it.1))
        })
    }

    /// Keeps a task's latest error, for the person who may have to look at it.
    pub fn note_error(&self, error: &str) {
        self.progress.lock().standing.task.iter_mut().for_each(|task| task.note_error(error));
    }

    pub fn fate(&self, ending: Ending) -> Fate {
        let progress = self.progress.lock();
        let keeps_doubt =
            ending == Ending::NeverRan && self.claims.as_ref().is_some_and(|it| it.0.is_in_doubt);
        let trail = if keeps_doubt { Trail::InDoubt } else { progress.steps.trail() };
        decide::on_ending(ending, progress.overruled, trail, &self.policy)
    }

    pub fn is_parked(&self) -> bool {
        self.progress.lock().is_held
    }

    fn is_running(&self) -> bool {
        self.progress.lock().phase == Phase::Running
    }

    /// Whether at least half of the lease is known to be left.
    pub fn is_fresh(&self) -> bool {
        let Some((claims, _)) = &self.claims else { return true };
        let Progress { phase, renewed, .. } = *self.progress.lock();
        phase != Phase::Over && renewed.unwrap_or(claims.since).elapsed() < self.policy.lease / 2
    }

    /// Work starts only after this, since its worker may have been blocked since the last renewal.
    pub async fn make_sure(&self, at: &'static str) -> Result<(), Refusal> {
        let mut confirmed = Ok(());
        for _ in 0..MAX_RACES {
            if self.is_fresh() && self.is_running() {
                return Ok(());
            }
            confirmed?;
            confirmed = Box::pin(self.confirm(at)).await;
        }
        Err(StoreError::unavailable("the store answers too slowly for so short a lease").into())
    }

    /// A renewal that the work may go on after.
    pub async fn confirm(&self, at: &'static str) -> Result<(), Refusal> {
        let stands = self.renew(at).await? && self.is_running();
        stands.then_some(()).ok_or_else(|| Refusal::new(RefusalCode::InProgress))
    }

    /// Renews the lease, and saves the steps so far. Returns false once the lease is over.
    pub async fn renew(&self, at: &'static str) -> Result<bool, StoreError> {
        let (sent, phase, writes) = {
            let Progress { phase, standing, .. } = &mut *self.progress.lock();
            let expected = standing.sequence;
            match phase {
                Phase::Running => standing.sequence = expected.saturating_add(1),
                // The next number is the save's, which must be able to follow.
                Phase::Saving => {}
                Phase::Over => return Ok(false),
            }
            (
                Instant::now(),
                *phase,
                self.writes(standing, expected, standing.sequence, Some(State::Running)),
            )
        };
        let Some((authority, follower)) = writes.split_first() else { return Ok(true) };
        if self.renew_authority(authority).await?
            || (self.is_running() && authority.put_back(&self.records, Purpose::Renewal).await?)
        {
            let renewed = &mut self.progress.lock().renewed;
            *renewed = Some(sent).max(*renewed);
        } else if phase == Phase::Running && self.is_running() {
            self.progress.lock().phase = Phase::Over;
            lost_lease(&authority.id, at);
            return Ok(false);
        }
        for write in follower {
            // Whoever takes this record over consults the authority, so its lease is a courtesy.
            let _ =
                timeout(self.policy.lease / 3, write.send(&self.records, Purpose::Renewal)).await;
        }
        Ok(true)
    }

    #[cfg(not(feature = "postgres"))]
    async fn renew_authority(&self, write: &Write) -> Result<bool, StoreError> {
        write.send(&self.records, Purpose::Renewal).await
    }

    /// Ends the work. Returns the writes that leave its records in `state`, or delete them.
    pub fn last_writes(&self, state: Option<State>) -> Vec<Write> {
        let Progress { phase, standing, is_held, .. } = &mut *self.progress.lock();
        (*phase, *is_held) = (Phase::Saving, standing.hold && state == Some(State::Unknown));
        self.writes(standing, standing.sequence, standing.sequence.saturating_add(1), state)
    }

    /// Authority first.
    fn writes(
        &self,
        standing: &Standing,
        expected: u32,
        sequence: u32,
        state: Option<State>,
    ) -> Vec<Write> {
        let (Some((claims, _)), Some(identity)) = (&self.claims, &self.identity) else {
            return Vec::new();
        };
        let write = |target: &Target, claim: &Arc<Record>, state: Option<State>| {
            let new = state.map(|state| {
                let mut record =
                    decide::next(identity, target, &self.policy, (claim, standing), state);
                record.revision.sequence = sequence;
                let keep = decide::keep(&record, target, &self.policy);
                if record.task.is_some() {
                    decide::task::date(&mut record, claims.since.elapsed(), keep, &self.policy);
                }
                (record, keep)
            });
            let written = (expected == 0).then(|| claim.clone());
            Write {
                id: target.id.clone(),
                expected: Revision { sequence: expected, ..claim.revision },
                new,
                written,
            }
        };
        let business = identity.business.as_deref().zip(claims.business.as_ref());
        let Some((target, claim)) = business else {
            return vec![write(&identity.key, &claims.key, state)];
        };
        vec![write(target, claim, state.clone()), write(&identity.key, &claims.key, state)]
    }

    /// Makes the last writes in order, and ends the lease. Leaves those that have not landed.
    pub async fn save(&self, writes: &mut Vec<Write>) -> Result<(), StoreError> {
        let is_task = self.authority().is_some_and(|claim| claim.task.is_some());
        let purpose = if is_task { Purpose::Finish } else { Purpose::Save };
        while let Some(write) = writes.first_mut() {
            if write.save(&self.records, purpose).await? {
                self.refile(write);
                writes.remove(0);
            } else {
                lost_lease(&write.id, "save");
                // The key's record must not be given a result that the business record refused.
                writes.clear();
            }
        }
        self.end();
        Ok(())
    }

    pub fn end(&self) {
        self.progress.lock().phase = Phase::Over;
        self.claims.as_ref().inspect(|(_, due)| self.keeper.forget(*due));
    }
}

/// The worker's duty to end a lease. What it leaves undone goes to the keeper.
pub(super) struct Tenure {
    pub lease: Arc<Lease>,
    /// Until then, dropping it takes the claims back.
    pub has_begun: bool,
    /// The last writes that have not landed. `None` until the work has ended.
    pub unsaved: Option<Vec<Write>>,
}

impl Tenure {
    pub fn start(
        engine: &Engine,
        policy: &Policy,
        identity: Option<&Identity>,
        claims: Option<Claims>,
    ) -> Self {
        let identity = identity.cloned();
        let lease = match claims {
            None => Arc::new(Lease::new(engine, policy, identity, None)),
            Some(claims) => engine.keeper.enter(claims.since + policy.lease / 3, |due| {
                Lease::new(engine, policy, identity, Some((claims, due)))
            }),
        };
        Self { lease, has_begun: false, unsaved: None }
    }

    /// Records the fate, with the result if it is stored. If that fails, the keeper goes on.
    pub async fn finish(mut self, fate: Fate, result: Option<Response>) {
        self.unsaved = Some(self.close(fate, result));
        self.save().await;
    }

    pub async fn save(&mut self) {
        if let Some(writes) = &mut self.unsaved
            && let Err(error) = self.lease.save(writes).await
        {
            tracing::warn!(error = error.to_string(), "a write failed, and will be retried");
        }
    }

    /// Rolls back what the work did not commit, and returns the writes that say how it ended.
    fn close(&self, fate: Fate, result: Option<Response>) -> Vec<Write> {
        #[cfg(feature = "postgres")]
        self.lease.transaction.roll_back();
        let state = {
            let standing = &mut self.lease.progress.lock().standing;
            standing.number -= u32::from(standing.task.is_some() && !self.has_begun);
            decide::state_after(fate, result, standing, &self.lease.policy)
        };
        self.lease.last_writes(state)
    }
}

impl Drop for Tenure {
    fn drop(&mut self) {
        let lease = &self.lease;
        if !self.has_begun {
            let writes = self.close(lease.fate(Ending::NeverRan), None);
            lease.end();
            return lease.keeper.retry(&lease.records, Chore::Undo(writes));
        }
        let writes =
            self.unsaved.take().unwrap_or_else(|| self.close(lease.fate(Ending::Vanished), None));
        if !writes.is_empty() {
            lease.keeper.retry(&lease.records, Chore::Save(writes, lease.clone()));
        }
    }
}

pub(super) fn lost_lease(id: &RecordId, at: &'static str) {
    tracing::error!(record = ?id, at, "lost the lease: another attempt may have run");
    telemetry::count("idempotent_lost_leases_total", "at", at);
}
