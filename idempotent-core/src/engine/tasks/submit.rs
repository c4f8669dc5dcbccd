//! Storing a task, and waiting for its result.

use std::{sync::Arc, time::Duration};

use serde::{Serialize, de::DeserializeOwned};
use tokio::time::{Instant, sleep_until, timeout_at};
use tracing::{Instrument, Span};

use super::{Kind, Task, run::Place};
#[cfg(feature = "postgres")]
use crate::Transaction;
use crate::{
    Job, Refusal, RefusalCode,
    engine::{
        decide::{self, Bid},
        index::{self, entry_for},
        lookup::key_of,
        results,
        write::MAX_RACES,
    },
    policy::MAX_TIME,
    request::Identity,
    store::{Action, Purpose, RecordId, StoreError, Stored},
    telemetry::if_wanted,
};

const MAX_INPUT_BYTES: usize = 256 << 10;
const ANNOUNCE_EVERY: Duration = Duration::from_secs(600);

const FIRST_PAUSE: Duration = Duration::from_millis(5);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);

impl<I, O> Task<I, O>
where
    I: Serialize + DeserializeOwned,
    O: Serialize + DeserializeOwned,
{
    /// Stores the task for `key`, and starts it here at once if there is room. The same key and
    /// input again make no second task.
    ///
    /// # Errors
    /// `request-mismatch` if the key has another input. `request-too-large` for an input of over
    /// 256 KiB as JSON. `not-configured` if the store cannot keep tasks, or the input would not come
    /// back from its JSON. After `store-unavailable` the task may still run: submit it again.
    pub async fn submit(&self, key: impl Serialize, input: &I) -> Result<(), Refusal> {
        let (identity, waiting) = self.first_record(key, input)?;
        let span = self.span_for(&identity.key.id);
        self.kind.submit(identity, waiting).instrument(span).await
    }

    /// As [`submit`](Self::submit), inside a transaction: the task exists if and only if that commits.
    ///
    /// # Errors
    /// As `submit`. `not-configured` if the transaction is on another store.
    #[cfg(feature = "postgres")]
    pub async fn submit_in(
        &self,
        transaction: &mut Transaction,
        key: impl Serialize,
        input: &I,
    ) -> Result<(), Refusal> {
        let (Identity { key: target, .. }, waiting) = self.first_record(key, input)?;
        let (engine, id) = (&self.kind.engine, &target.id);
        let entry = entry_for(id, &waiting.record).ok_or(Refusal::new(RefusalCode::KeyMissing))?;
        let records = &engine.records;
        self.kind.announce().await?;
        let open = transaction.for_task(records, &engine.board.bell).await?;
        if records.old.is_some()
            && let Some(found) = records.get(id).await?
        {
            return decide::task::on_repeat(&target, &found.record).map_err(Refusal::new);
        }
        let sealed = records.seal(id, &waiting.record)?;
        let submitted = open.submit(id, sealed.as_deref().unwrap_or(&waiting.record), entry);
        match submitted.instrument(self.span_for(id)).await? {
            Some(mut found) => {
                records.open(id, &mut found)?;
                decide::task::on_repeat(&target, &found.record).map_err(Refusal::new)?;
                // Only a task that is committed may lack its entry, and only its entry is not locked.
                let Some(committed) = records.get(id).await? else { return Ok(()) };
                Ok(records.file(id, &committed).await?)
            }
            None => Ok(()),
        }
    }

    /// The result for `key`, as soon as there is one. `None` if there is none after `limit`: the
    /// task still runs, waits or is parked, or was never submitted.
    ///
    /// # Errors
    /// `response-unavailable` if the result was not kept or was erased; `record-unreadable` if it is
    /// not an `O`; otherwise if the key is invalid or the store fails.
    pub async fn wait(&self, key: impl Serialize, limit: Duration) -> Result<Option<O>, Refusal> {
        let (engine, lookup) = (&self.kind.engine, self.job_for(key).lookup);
        let (hash, deadline) =
            (lookup.id(&engine.records.prefix)?.hash(), Instant::now() + limit.min(MAX_TIME));
        let mut pause = FIRST_PAUSE;
        loop {
            let running_here = self.kind.running.lock().get(&hash).cloned();
            if let Some(mut attempt) = running_here {
                let _ = timeout_at(deadline, attempt.changed()).await;
            }
            match engine.result(&lookup).await? {
                None if Instant::now() < deadline => {}
                result => return Ok(result),
            }
            sleep_until(deadline.min(Instant::now() + pause)).await;
            pause = LONGEST_PAUSE.min(2 * pause);
        }
    }

    /// It is inside the span of the request, and has the record that the task's own spans have.
    fn span_for(&self, id: &RecordId) -> Span {
        let span =
            if_wanted(|| tracing::info_span!("submit", operation = id.operation(), record = ?id));
        tracing::debug!(parent: &span, "submitting a task");
        span
    }

    fn job_for(&self, key: impl Serialize) -> Job {
        let mut job = self.job.clone();
        job.lookup.key = key_of(key);
        job
    }

    fn first_record(&self, key: impl Serialize, input: &I) -> Result<(Identity, Stored), Refusal> {
        let policy = &self.job.policy;
        policy.validate()?;
        let json = results::write_readable(input)?;
        if json.len() > MAX_INPUT_BYTES {
            let detail =
                "A task's input may have at most 256 KiB as JSON. Send an id in place of the data.";
            return Err(Refusal::explained(RefusalCode::RequestTooLarge, detail));
        }
        let identity =
            self.job_for(key).fingerprint(input).identify(&self.kind.engine.records.prefix)?;
        let waiting = decide::task::waiting(&identity, policy, Bid::now(false), json.into());
        Ok((identity, waiting))
    }
}

impl Kind {
    /// Lets every server find this name's list. It fails on a store that cannot keep tasks.
    async fn announce(&self) -> Result<(), StoreError> {
        if self.announced_at.lock().is_none_or(|at| at.elapsed() > ANNOUNCE_EVERY) {
            self.engine.records.put(index::kind(self.list, false), 0, Purpose::Accept).await?;
            *self.announced_at.lock() = Some(Instant::now());
        }
        Ok(())
    }

    async fn submit(self: &Arc<Self>, identity: Identity, waiting: Stored) -> Result<(), Refusal> {
        self.announce().await?;
        let (records, id) = (&self.engine.records, &identity.key.id);
        let mut found = match self.place_now() {
            Some(place) => match self.start_here(&identity, waiting, place).await? {
                None => return Ok(()),
                Some(found) => found,
            },
            None => {
                let insert = Action::Insert(&waiting.record, waiting.expires_in);
                match records.call(id, insert, Purpose::Accept, None).await?.found {
                    None => return Ok(self.enter(&identity, &waiting).await?),
                    Some(found) => found,
                }
            }
        };
        // The first submit may have failed half-way, so a repeat does all of it again.
        for _ in 0..MAX_RACES {
            decide::task::on_repeat(&identity.key, &found.record).map_err(Refusal::new)?;
            let again = Action::Replace(found.record.revision, &found.record, found.expires_in);
            let is_untried = found.record.attempt == 0;
            if !is_untried || records.call(id, again, Purpose::Accept, None).await?.changed {
                return Ok(self.enter(&identity, &found).await?);
            }
            found = records.get(id).await?.ok_or(Refusal::new(RefusalCode::InProgress))?;
        }
        Err(Refusal::new(RefusalCode::InProgress))
    }

    async fn enter(&self, identity: &Identity, stored: &Stored) -> Result<(), StoreError> {
        if let Some(entry) = entry_for(&identity.key.id, &stored.record) {
            self.engine.records.put(entry, stored.due_in(), Purpose::Accept).await?;
            self.engine.board.ring_for(self);
        }
        Ok(())
    }

    /// Stores the task as already claimed, and hands it to a thread. Gives the record that was there
    /// instead, if there was one.
    async fn start_here(
        self: &Arc<Self>,
        identity: &Identity,
        waiting: Stored,
        place: Place,
    ) -> Result<Option<Stored>, StoreError> {
        let tenure = match self.claim(identity, waiting, true).await? {
            Ok(tenure) => tenure,
            Err(found) => return Ok(found),
        };
        tenure.lease.enter().await?;
        let (kind, ended, cause) = (self.clone(), self.note_running(identity), Span::current());
        self.engine.keeper.spawn_work(async move || {
            kind.run(tenure, None, cause).await;
            drop((ended, place));
        });
        Ok(None)
    }
}
