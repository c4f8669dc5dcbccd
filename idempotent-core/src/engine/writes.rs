//! An owner's writes: fenced, safe to repeat, and retried in the background when they fail.

use std::{sync::Arc, time::Duration};

use tokio::{
    runtime::Handle,
    sync::Semaphore,
    time::{Instant, sleep},
};

use super::{Engine, seat::MAX_RACES};
use crate::{
    RefusalCode,
    store::{Record, RecordId, Revision, StoreError},
    telemetry,
};

const RETRY_FOR: Duration = Duration::from_secs(10 * 60);
const FIRST_PAUSE: Duration = Duration::from_millis(25);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// Each waiting write is charged its record's size plus this, which also bounds their number.
const WRITE_OVERHEAD: usize = 4 << 10;
const SAVE_BUDGET: usize = 128 << 20;
const UNDO_BUDGET: usize = 32 << 20;

/// Separate, so that a flood of failed claims cannot crowd out the results of work that ran.
pub(super) struct Budgets {
    saves: Arc<Semaphore>,
    undos: Arc<Semaphore>,
}

impl Default for Budgets {
    fn default() -> Self {
        Self {
            saves: Arc::new(Semaphore::new(SAVE_BUDGET)),
            undos: Arc::new(Semaphore::new(UNDO_BUDGET)),
        }
    }
}

pub(super) struct Write {
    pub id: RecordId,
    pub expected: Revision,
    pub change: Change,
}

pub(super) enum Change {
    /// Replaces the record. If the store has lost it, puts it back.
    Put(Record, Duration),
    /// Replaces the record, with no interest in the answer.
    Restore(Record, Duration),
    Delete,
}

impl Engine {
    /// Returns false if another attempt has taken the record over.
    pub(super) async fn apply(&self, write: &Write) -> Result<bool, StoreError> {
        let Write { id, expected, change } = write;
        let (record, keep) = match change {
            Change::Put(record, keep) | Change::Restore(record, keep) => (record, *keep),
            Change::Delete => return self.delete(id, Some(*expected)).await.map(|_| true),
        };
        for _ in 0..MAX_RACES {
            if self.replace(id, *expected, record, keep).await?
                || matches!(change, Change::Restore(..))
            {
                return Ok(true);
            }
            let Some(found) = self.insert(id, record, keep).await? else {
                return Ok(true);
            };
            let found = found.record;
            if found.revision.token != expected.token {
                if found.checks.is_none() && record.response().is_some() {
                    tracing::error!(record = ?id, "double run: the C# service also ran this key");
                }
                return Ok(false);
            }
            // Either this write or a later one has landed, or an earlier one has just come back
            // because a takeover was undone.
            if !expected.covers(found.revision) {
                return Ok(true);
            }
        }
        Err(StoreError::unavailable("the record keeps changing hands"))
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Purpose {
    /// Records how an attempt ended.
    Save,
    /// Takes back a claim under which no work ran.
    Undo,
}

/// One or two writes that must land in order. What is left when this is dropped goes on in the
/// background.
pub(super) struct Pending<'a> {
    engine: &'a Engine,
    purpose: Purpose,
    writes: [Option<Write>; 2],
}

impl<'a> Pending<'a> {
    pub fn new(engine: &'a Engine, purpose: Purpose, writes: [Option<Write>; 2]) -> Self {
        Self { engine, purpose, writes }
    }

    /// Tries once in place.
    pub async fn flush(mut self) {
        if let Err(error) = advance(self.engine, self.purpose, &mut self.writes).await {
            tracing::warn!(error = error.to_string(), "a write failed, and will be retried");
        }
    }
}

async fn advance(
    engine: &Engine,
    purpose: Purpose,
    writes: &mut [Option<Write>; 2],
) -> Result<(), StoreError> {
    for slot in &mut *writes {
        let Some(write) = slot else { continue };
        if !engine.apply(write).await? && purpose == Purpose::Save {
            lost_lease(&write.id, "save");
            // The key's record must not be given a result that the business record refused.
            break;
        }
        *slot = None;
    }
    *writes = [None, None];
    Ok(())
}

pub(super) fn lost_lease(id: &RecordId, at: &'static str) {
    tracing::error!(record = ?id, at, "lost the lease: the work may have run twice");
    telemetry::count("idempotent_lost_leases_total", "at", at);
}

fn give_up(writes: &[Option<Write>; 2], reason: &'static str) {
    for write in writes.iter().flatten() {
        tracing::error!(record = ?write.id, reason, "gave up on a write: the outcome is unknown");
    }
    telemetry::count("idempotent_dropped_writes_total", "reason", reason);
}

impl Drop for Pending<'_> {
    fn drop(&mut self) {
        if self.writes.iter().all(Option::is_none) {
            return;
        }
        let (engine, purpose) = (self.engine.clone(), self.purpose);
        let mut writes = std::mem::take(&mut self.writes);
        let budget = match purpose {
            Purpose::Save => &engine.shared.budgets.saves,
            Purpose::Undo => &engine.shared.budgets.undos,
        };
        let sizes = writes.iter().flatten().map(|write| match &write.change {
            Change::Put(record, _) | Change::Restore(record, _) => record.size(),
            Change::Delete => 0,
        });
        let cost = u32::try_from(WRITE_OVERHEAD + sizes.sum::<usize>()).unwrap_or(u32::MAX);
        let Ok(permit) = budget.clone().try_acquire_many_owned(cost) else {
            return give_up(&writes, "backlog");
        };
        let Ok(runtime) = Handle::try_current() else {
            return give_up(&writes, "shutdown");
        };
        let busy = engine.shared.busy.token();
        runtime.spawn(async move {
            let _held = (permit, busy);
            let (start, mut pause) = (Instant::now(), FIRST_PAUSE);
            while let Err(error) = advance(&engine, purpose, &mut writes).await {
                if error.code() != RefusalCode::StoreUnavailable || start.elapsed() > RETRY_FOR {
                    return give_up(&writes, "store");
                }
                sleep(pause).await;
                pause = LONGEST_PAUSE.min(pause * 2);
            }
        });
    }
}
