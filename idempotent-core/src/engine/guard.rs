//! The worker's hold on a lease, from its start to the write that ends it.

use std::sync::Arc;

use futures::future::try_join_all;

use super::{
    Core,
    backlog::{Backlog, Chore},
    decide::{self, Ending, Fate},
    lease::{ClaimedRecords, Lease},
};
use crate::{
    policy::Policy,
    record::{Response, State},
    records::{entries::entry_for, write::Write},
    request::Identity,
    store::{Purpose, StoreError, index::due_in},
};

/// Ends a lease however its worker leaves it. What it leaves undone goes to the backlog.
pub(crate) struct LeaseGuard {
    pub lease: Arc<Lease>,
    backlog: Arc<Backlog>,
    /// Until then, dropping it takes the claims back.
    pub has_begun: bool,
    /// The last writes that have not landed. `None` until the work has ended.
    pub unsaved: Option<Vec<Write>>,
}

impl LeaseGuard {
    pub fn start(
        core: &Core,
        policy: &Policy,
        identity: Option<&Identity>,
        claims: Option<ClaimedRecords>,
    ) -> Self {
        let identity = identity.cloned();
        let lease = match claims {
            None => Arc::new(Lease::new(core, policy, identity, None)),
            Some(claims) => {
                let first_renewal = claims.since + policy.overdue_after.min(policy.lease / 3);
                let lease = |due| Lease::new(core, policy, identity, Some((claims, due)));
                core.keeper.enter(first_renewal, lease)
            }
        };
        Self { lease, backlog: core.backlog.clone(), has_begun: false, unsaved: None }
    }

    /// Enters its records in the index, before any work begins.
    pub async fn enter(&self, core: &Core) -> Result<(), StoreError> {
        let lease = &self.lease;
        core.note_work();
        (core.tend_index)(core);
        if lease.is_filed() {
            return Ok(());
        }
        let entries = Vec::from_iter(lease.claimed().filter_map(|(id, it)| entry_for(id, it)));
        let put =
            |entry| lease.records.index().put(entry, due_in(lease.policy.lease), Purpose::Accept);
        try_join_all(entries.into_iter().map(put)).await.map(drop)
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
        self.lease.transaction.roll_back();
        let state = {
            let draft = &mut self.lease.live.lock().draft;
            match &mut draft.task {
                Some(task) if self.has_begun => task.deaths = 0,
                Some(task) => {
                    draft.number -= 1;
                    task.age_when_due.take_if(|_| draft.number == 0);
                }
                None => {}
            }
            decide::state_after(fate, result, draft, &self.lease.policy)
        };
        // It would bring back a record that the person has deleted.
        let is_unwanted = self.lease.watch.is_ended() && !matches!(state, Some(State::Finished(_)));
        if is_unwanted {
            self.lease.end();
            return Vec::new();
        }
        self.lease.last_writes(state)
    }
}

impl Drop for LeaseGuard {
    fn drop(&mut self) {
        let lease = &self.lease;
        if !self.has_begun && self.unsaved.is_none() {
            let writes = self.close(lease.fate(Ending::NeverRan), None);
            lease.end();
            return self.backlog.retry(&lease.records, Chore::Undo(writes));
        }
        let writes =
            self.unsaved.take().unwrap_or_else(|| self.close(lease.fate(Ending::Vanished), None));
        if !writes.is_empty() {
            self.backlog.retry(&lease.records, Chore::Save(writes, lease.clone()));
        }
    }
}
