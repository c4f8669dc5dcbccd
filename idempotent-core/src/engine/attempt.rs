//! The handle that running work has on its lease.

use std::{fmt, sync::Arc};

use serde::{Serialize, de::DeserializeOwned};
use tracing::Instrument;
use uuid::Uuid;

use super::{
    lease::{Lease, Phase},
    results,
    steps::{self, Stage},
};
use crate::{Disposition, Refusal, RefusalCode, telemetry::if_wanted};

/// One run of the work for a key. Clones refer to the same attempt.
#[derive(Clone)]
pub struct Attempt(pub(super) Arc<Lease>);

/// A step under way. However it is left, its attempt learns of it.
struct Visit<'a> {
    lease: &'a Lease,
    name: &'a str,
    stage: Stage,
}

impl Drop for Visit<'_> {
    fn drop(&mut self) {
        self.lease.progress.lock().steps.leave(self.name, self.stage);
    }
}

impl Attempt {
    /// The key, with a GUID in lower case and hyphenated. `None` if the request has none,
    /// and a random one if it has only a business key.
    pub fn key(&self) -> Option<&str> {
        self.0.identity.as_ref()?.key.id.key()
    }

    /// Which attempt this is, from 1. A key that was freed without steps starts again at 1.
    pub fn number(&self) -> u32 {
        self.0.progress.lock().standing.number
    }

    /// Whether an earlier attempt died or failed with an unknown outcome, so that some of the
    /// work may already be done.
    pub fn follows_unknown(&self) -> bool {
        self.0.progress.lock().standing.follows_unknown
    }

    /// A UUID to give a provider as its idempotency key.
    ///
    /// It is the same in every attempt, and differs between keys, callers, operations, labels and
    /// fingerprints, so a corrected request gets a new one. Use one label for each call. With a
    /// business key it follows that key. A request without a key gets one that no other has.
    pub fn derived_key(&self, label: &str) -> String {
        let derived = match self.0.identity.as_ref().map(|it| it.authority()) {
            Some(target) => target.id.derive(label, &self.0.checks().unwrap_or(target.checks)),
            None => {
                let seed = *self.0.progress.lock().seed.get_or_insert_with(Uuid::new_v4);
                let hash = blake3::hash(&[seed.as_bytes(), label.as_bytes()].concat());
                let bytes = std::array::from_fn(|index| hash.as_bytes()[index]);
                uuid::Builder::from_random_bytes(bytes).into_uuid()
            }
        };
        derived.to_string()
    }

    /// Decides what this attempt's result does to the key, whatever the options say. It takes
    /// effect when the work ends, so a crash or a panic still counts as an unknown outcome.
    pub fn overrule(&self, disposition: Disposition) {
        self.0.progress.lock().overruled = Some(disposition);
    }

    /// Runs `work` and saves its result, unless an earlier attempt did: then returns that result
    /// and does not poll `work`.
    ///
    /// A step that fails runs again in the next attempt, unless the work went on to another step,
    /// such as a refund. Then it gives `step-failed` in every later attempt, so that the work takes
    /// the same branch. One that is dropped in flight counts as failed, and makes the outcome
    /// unknown unless the work succeeds.
    ///
    /// A crash between the work and its save runs the step again, so give a provider a
    /// [`derived_key`](Self::derived_key). An attempt has at most 64 steps, with names of at most
    /// 128 bytes, each used once, and 256 KiB of results as JSON. They come before its transaction.
    ///
    /// # Errors
    /// `work`'s own error, or a [`Refusal`] if the step could not be saved, breaks a limit, or
    /// belongs to an attempt that has lost its lease. Return it: no further step should run.
    /// A result that JSON cannot give back, such as NaN, also holds the key.
    pub async fn step<T, E>(
        &self,
        name: &str,
        work: impl Future<Output = Result<T, E>>,
    ) -> Result<T, E>
    where
        T: Serialize + DeserializeOwned,
        E: From<Refusal>,
    {
        let (mut visit, saved) = self.enter(name)?;
        let value = match saved {
            Some(json) => results::read(&json)?,
            None => {
                if self.0.progress.lock().steps.has_unsaved_failure {
                    self.0.confirm("step").await?;
                    self.0.progress.lock().steps.has_unsaved_failure = false;
                }
                self.0.make_sure("step").await?;
                visit.stage = Stage::Running;
                let work = work.instrument(if_wanted(|| tracing::info_span!("step", step = name)));
                let value = work.await.inspect_err(|_| visit.stage = Stage::Failed)?;
                visit.stage = Stage::Done;
                self.keep_result(name, &value)?;
                visit.stage = Stage::Saving;
                value
            }
        };
        if visit.stage == Stage::Saving {
            self.0.confirm("step").await?;
            visit.stage = Stage::Done;
        }
        Ok(value)
    }

    /// No work ran under it, so it does not count.
    pub(super) fn uncount(&self) {
        let number = &mut self.0.progress.lock().standing.number;
        *number = number.saturating_sub(1).max(1);
    }

    fn enter<'a>(&'a self, name: &'a str) -> Result<(Visit<'a>, Option<bytes::Bytes>), Refusal> {
        let progress = &mut *self.0.progress.lock();
        if progress.phase != Phase::Running {
            return Err(Refusal::new(RefusalCode::InProgress));
        }
        // A saved step would outlive the rollback of the writes that it follows.
        #[cfg(feature = "postgres")]
        if self.0.transaction.has_begun() {
            return Err(Refusal::not_configured("run every step before the transaction begins"));
        }
        let (stage, saved) = progress.steps.enter(name, &mut progress.standing.steps)?;
        Ok((Visit { lease: &self.0, name, stage }, saved))
    }

    fn keep_result<T>(&self, name: &str, value: &T) -> Result<(), Refusal>
    where
        T: Serialize + DeserializeOwned,
    {
        let json = results::write_readable(value);
        let mut progress = self.0.progress.lock();
        let kept = json.and_then(|json| steps::add(&mut progress.standing.steps, name, json));
        // The step ran and can never be saved, so every retry would run it again.
        kept.inspect_err(|_| progress.overruled = Some(Disposition::Hold))
    }
}

impl fmt::Debug for Attempt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Attempt").field("number", &self.number()).finish_non_exhaustive()
    }
}
