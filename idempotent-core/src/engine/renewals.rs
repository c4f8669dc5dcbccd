//! What the keeper does for a lease, from its first renewal until its last write has landed.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use tokio::time::Instant;

use super::{keeper::Renewed, lease::Lease};
use crate::{
    records::{
        entries::entry_for,
        overdue::{self, Notice},
    },
    store::{Purpose, StoreError, index::due_in},
};

/// After an outage, other servers wait only some seconds for a renewal.
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

#[async_trait]
impl Renewed for Lease {
    async fn renew_in_turn(self: Arc<Self>) -> Option<Instant> {
        let sent = Instant::now();
        self.note_here();
        match self.renew("renew").await {
            Ok(true) => {
                let next = sent + time_to_next(&self);
                if self.may_be_overdue() && self.is_running() {
                    tokio::spawn(report(self));
                }
                Some(next)
            }
            Ok(false) => None,
            Err(error) => {
                tracing::warn!(error = error.to_string(), "could not renew a lease");
                Some(Instant::now() + LONGEST_PAUSE.min(self.policy.lease / 20))
            }
        }
    }
}

fn time_to_next(lease: &Lease) -> Duration {
    let third = lease.policy.lease / 3;
    match lease.watch.time_left(lease.policy.overdue_after) {
        _ if !lease.may_be_overdue() => third,
        Duration::ZERO => third.min(overdue::RENEW_EVERY),
        until_overdue => third.min(until_overdue),
    }
}

/// Tells other servers how the work stands. What fails here is done after the next renewal.
async fn report(lease: Arc<Lease>) {
    if lease.is_task() {
        let _ = put_entry_off(&lease).await;
    }
    if !lease.is_running() || !lease.watch.time_left(lease.policy.overdue_after).is_zero() {
        return;
    }
    if let Some((id, _)) = lease.claimed().next().filter(|_| lease.watch.is_news()) {
        let operation = id.operation();
        tracing::error!(operation, record = ?id, "work is overdue: it needs a person");
    }
    if lease.watch.must_tell() && post_notices(&lease).await.is_ok() {
        lease.watch.note_told();
    }
}

/// Keeps a running task's entry from coming due, which would count it among those that wait.
async fn put_entry_off(lease: &Lease) -> Result<(), StoreError> {
    let Some(entry) = lease.claimed().find_map(|(id, claim)| entry_for(id, claim)) else {
        return Ok(());
    };
    lease.records.index().put(entry, due_in(lease.policy.lease), Purpose::Other).await?;
    if !lease.is_running() {
        // It may have undone what followed the last write. Whoever takes the entry mends it.
        lease.records.index().put(entry, 0, Purpose::Other).await?;
    }
    Ok(())
}

async fn post_notices(lease: &Lease) -> Result<(), StoreError> {
    let steps = lease.live.lock().draft.steps.iter().filter(|it| !it.has_failed()).count();
    for (id, claim) in Vec::from_iter(lease.claimed()) {
        let notice = Arc::new(Notice::of(&lease.records, claim, steps)?);
        lease.watch.add_notice(notice.clone());
        notice.post(&lease.records).await?;
        if claim.task.is_some() {
            lease
                .records
                .index()
                .put(overdue::entry_of_overdue(id, claim), 0, Purpose::Other)
                .await?;
        }
    }
    Ok(())
}
