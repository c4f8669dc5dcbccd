//! The writes that renew a lease, and those that end it.

use std::sync::Arc;

use tokio::time::{Instant, timeout};

use super::{Lease, LeaseState, Phase};
use crate::{
    Refusal, RefusalCode,
    engine::{
        decide::{self, Draft},
        patience,
    },
    record::{Record, Revision, State},
    records::{
        MAX_RACES,
        entries::entry_for,
        index,
        write::{Saved, Write},
    },
    request::Target,
    store::{Purpose, StoreError, Stored},
};

impl Lease {
    /// Whether at least half of the lease is known to be left.
    pub fn is_fresh(&self) -> bool {
        let Some((claims, _)) = &self.claims else { return true };
        let LeaseState { phase, renewed, .. } = *self.live.lock();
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
        let is_renewed = patience::call(self.is_task(), || self.renew(at)).await?;
        if is_renewed && self.is_running() {
            Ok(())
        } else {
            Err(Refusal::new(RefusalCode::InProgress))
        }
    }

    /// Renews the lease, and saves the steps so far. Returns false once the lease is over.
    pub async fn renew(&self, at: &'static str) -> Result<bool, StoreError> {
        let (sent, phase, writes) = {
            let LeaseState { phase, draft, .. } = &mut *self.live.lock();
            let expected = draft.sequence;
            match phase {
                Phase::Running => draft.sequence = expected.saturating_add(1),
                // The next number is the save's, which must be able to follow.
                Phase::Saving => {}
                Phase::Over => return Ok(false),
            }
            (
                Instant::now(),
                *phase,
                self.writes(draft, expected, draft.sequence, Some(State::Running)),
            )
        };
        let Some((authority, follower)) = writes.split_first() else { return Ok(true) };
        if self.transaction.renew(&self.records, authority).await?
            || (self.is_running() && authority.put_back(&self.records, Purpose::Renewal).await?)
        {
            let renewed = &mut self.live.lock().renewed;
            *renewed = Some(sent).max(*renewed);
        } else if phase == Phase::Running && self.is_running() {
            self.live.lock().phase = Phase::Over;
            self.note_loss(&authority.id, at);
            return Ok(false);
        }
        for write in follower {
            // Whoever takes this record over consults the authority, so its lease is a courtesy.
            let _ =
                timeout(self.policy.lease / 3, write.send(&self.records, Purpose::Renewal)).await;
        }
        Ok(true)
    }

    /// Ends the work. Returns the writes that leave its records in `state`, or delete them.
    pub fn last_writes(&self, state: Option<State>) -> Vec<Write> {
        let LeaseState { phase, draft, is_held, .. } = &mut *self.live.lock();
        (*phase, *is_held) = (Phase::Saving, draft.hold && state == Some(State::Unknown));
        self.writes(draft, draft.sequence, draft.sequence.saturating_add(1), state)
    }

    /// Authority first.
    fn writes(
        &self,
        draft: &Draft,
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
                    decide::next(identity, target, &self.policy, (claim, draft), state);
                record.revision.sequence = sequence;
                let mut keep = decide::keep(&record, target, &self.policy);
                if record.task.is_some() {
                    keep = decide::task::date(&mut record, draft, (self.age(), keep), &self.policy);
                }
                (record, keep)
            });
            let needs_entry = new.as_ref().is_some_and(|it| entry_for(&target.id, &it.0).is_some());
            let is_spent = claim.task.is_none() && !needs_entry;
            let spent_entry = entry_for(&target.id, claim).filter(|_| is_spent);
            let written = (expected == 0).then(|| claim.clone());
            Write {
                id: target.id.clone(),
                expected: Revision { sequence: expected, ..claim.revision },
                new,
                written,
                ticket: claim.task.as_ref().map(|task| task.ticket),
                spent_entry,
            }
        };
        let business = identity.business.as_deref().zip(claims.business.as_ref());
        let Some((target, claim)) = business else {
            return vec![write(&identity.key, &claims.key, state)];
        };
        vec![write(target, claim, state.clone()), write(&identity.key, &claims.key, state)]
    }

    pub fn last_purpose(&self) -> Purpose {
        if self.is_task() { Purpose::Finish } else { Purpose::Save }
    }

    /// Makes the last writes in order, and ends the lease. Leaves those that have not landed.
    pub async fn save(&self, writes: &mut Vec<Write>) -> Result<(), StoreError> {
        let purpose = self.last_purpose();
        while let Some(write) = writes.first_mut() {
            self.live.lock().pause.shorten(write);
            match write.save(&self.records, purpose).await? {
                Saved::Alone => self.refile(&writes.remove(0)),
                Saved::AndFiled => _ = writes.remove(0),
                Saved::TakenOver => {
                    self.live.lock().is_held = false;
                    self.note_loss(&write.id, "save");
                    // The key's record must not be given a result that the business record refused.
                    writes.clear();
                }
            }
        }
        self.end();
        Ok(())
    }

    /// Follows a last write that has landed, in the background. If that fails, the next one to
    /// read the entry does it.
    pub fn refile(&self, Write { id, new, .. }: &Write) {
        let claim = self.claimed().find(|it| it.0.hash() == id.hash());
        let old = claim.and_then(|(id, claim)| entry_for(id, claim));
        if old.is_none() && !new.as_ref().is_some_and(|(record, _)| record.hold) {
            return;
        }
        index::note_work(&self.records, &self.keeper.runtime);
        let needs_entry = new.as_ref().filter(|(record, _)| entry_for(id, record).is_some());
        let new = needs_entry.map(|(record, keep)| Stored::new(record.clone(), *keep));
        let (records, id) = (Arc::clone(&self.records), id.clone());
        let errand = self.is_task().then(|| self.keeper.errands.token());
        tokio::spawn(async move {
            let _errand = errand;
            match (old, &new) {
                (Some(old), _) => records.index().refile(old, &id, new.as_ref()).await,
                (None, Some(held)) => records.index().file(&id, held).await,
                (None, None) => Ok(()),
            }
        });
    }

    pub fn end(&self) {
        {
            let mut live = self.live.lock();
            live.phase = Phase::Over;
            live.here.clear();
        }
        if let Some((_, due)) = &self.claims {
            self.keeper.forget(*due);
        }
        for notice in self.watch.notices() {
            let records = self.records.clone();
            self.keeper.runtime.spawn(async move { _ = notice.take_down(&records).await });
        }
    }
}
