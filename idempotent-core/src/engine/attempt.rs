//! The handle that running work has on its claim.

use std::{fmt, sync::Arc};

use parking_lot::Mutex;
use serde::{Serialize, de::DeserializeOwned};
use tokio::time::Instant;
use uuid::Uuid;

use super::{
    Engine,
    seat::{Seat, Want, Wants},
    writes::{Change, Write, lost_lease},
};
use crate::{
    Disposition, Refusal, RefusalCode,
    policy::Policy,
    record::{State, Step},
    store::{Record, Revision, StoreError},
};

const MAX_STEPS: usize = 64;
const MAX_STEP_NAME_BYTES: usize = 128;
const MAX_STEP_RESULTS_BYTES: usize = 256 << 10;

/// One run of the work for a key. Clones refer to the same attempt.
#[derive(Clone)]
pub struct Attempt(pub(super) Arc<Shared>);

pub(super) struct Shared {
    pub engine: Engine,
    /// `None` if the request has no key.
    pub wants: Option<Wants>,
    /// `None` if the work runs unprotected.
    pub lease: Option<Lease>,
    pub progress: Mutex<Progress>,
}

pub(super) struct Lease {
    pub policy: Policy,
    /// When the claim was sent, which is no later than when the lease began.
    pub since: Instant,
    /// This attempt's tokens for the key's record and, if there is one, the business key's.
    tokens: (u64, Option<u64>),
}

#[derive(Default)]
pub(super) struct Progress {
    pub number: u32,
    pub hold: bool,
    follows_unknown: bool,
    /// The sequence number of the latest write.
    pub sequence: u32,
    pub steps: Vec<Step>,
    /// The steps that this attempt has run, skipped or is running.
    pub visited: Vec<String>,
    pub disposition: Option<Disposition>,
    /// Set once the attempt has ended or lost its lease.
    pub closed: bool,
    seed: Option<Uuid>,
    #[cfg(feature = "postgres")]
    pub transaction: super::transaction::Slot,
}

impl Attempt {
    pub(super) fn claimed(
        engine: Engine,
        policy: &Policy,
        since: Instant,
        key: Seat<'_>,
        business: Option<Seat<'_>>,
    ) -> Self {
        let ((key, claim), (business, decisive)) = (key.keep(), business.map(Seat::keep).unzip());
        let tokens = (claim.revision.token, decisive.as_ref().map(|it| it.revision.token));
        let (key_in_doubt, key_hold) = (claim.follows_unknown, claim.hold);
        let claim = decisive.unwrap_or(claim);
        let progress = Progress {
            number: claim.attempt,
            hold: claim.hold || key_hold,
            follows_unknown: claim.follows_unknown || key_in_doubt,
            steps: claim.steps,
            ..Progress::default()
        };
        let (wants, lease) =
            (Some(Wants { key, business }), Some(Lease { policy: *policy, since, tokens }));
        Self(Arc::new(Shared { engine, wants, lease, progress: Mutex::new(progress) }))
    }

    pub(super) fn unprotected(engine: Engine, wants: Option<Wants>) -> Self {
        let progress = Mutex::new(Progress { number: 1, ..Progress::default() });
        Self(Arc::new(Shared { engine, wants, lease: None, progress }))
    }

    /// The key, with a GUID in lower case and hyphenated. `None` if the request has none,
    /// and a random one if it has only a business key.
    pub fn key(&self) -> Option<&str> {
        self.0.wants.as_ref()?.key.id.key()
    }

    /// Which attempt this is, from 1. A key that was freed without steps starts again at 1.
    pub fn number(&self) -> u32 {
        self.0.progress.lock().number
    }

    /// Whether an earlier attempt died or failed with an unknown outcome, so that some of the
    /// work may already be done.
    pub fn follows_unknown(&self) -> bool {
        self.0.progress.lock().follows_unknown
    }

    /// A UUID to give a provider as its idempotency key.
    ///
    /// It is the same in every attempt, and differs between keys, callers, operations, labels and
    /// fingerprints, so a corrected request gets a new one. Use one label for each call. With a
    /// business key it follows that key. A request without a key gets one that no other has.
    pub fn derived_key(&self, label: &str) -> String {
        let label = blake3::hash(label.as_bytes());
        let derived = match &self.0.wants {
            Some(Wants { key, business }) => {
                let Want { id, checks, .. } = business.as_ref().unwrap_or(key);
                id.derive(label.as_bytes(), checks)
            }
            None => {
                let seed = *self.0.progress.lock().seed.get_or_insert_with(Uuid::new_v4);
                let hash = blake3::keyed_hash(label.as_bytes(), seed.as_bytes());
                let bytes = std::array::from_fn(|index| hash.as_bytes()[index]);
                uuid::Builder::from_random_bytes(bytes).into_uuid()
            }
        };
        derived.to_string()
    }

    /// Decides what this attempt's result does to the key, whatever the options say. It takes
    /// effect when the work ends, so a crash or a panic still counts as an unknown outcome.
    pub fn overrule(&self, disposition: Disposition) {
        self.0.progress.lock().disposition = Some(disposition);
    }

    /// Runs `work` and saves its result, unless an earlier attempt did: then returns that result
    /// and does not poll `work`. A step that fails is not saved.
    ///
    /// A crash between the work and its save runs the step again, so give a provider a
    /// [`derived_key`](Self::derived_key). An attempt has at most 64 steps, with names of at most
    /// 128 bytes, each used once, and 256 KiB of results as JSON.
    ///
    /// # Errors
    /// `work`'s own error, or a [`Refusal`] if the step could not be saved, breaks a limit, or
    /// belongs to an attempt that has lost its lease. Return it: no further step should run.
    pub async fn step<T, E>(
        &self,
        name: &str,
        work: impl Future<Output = Result<T, E>>,
    ) -> Result<T, E>
    where
        T: Serialize + DeserializeOwned,
        E: From<Refusal>,
    {
        if let Some(saved) = self.enter_step(name)? {
            return Ok(saved);
        }
        let value = work.await.inspect_err(|_| {
            self.0.progress.lock().visited.retain(|visited| visited != name);
        })?;
        self.leave_step(name, &value)?;
        self.confirm("step").await?;
        Ok(value)
    }

    /// A checkpoint that work may go on after.
    pub(super) async fn confirm(&self, at: &'static str) -> Result<(), Refusal> {
        self.checkpoint(at)
            .await?
            .then_some(())
            .ok_or_else(|| Refusal::new(RefusalCode::InProgress))
    }

    fn enter_step<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>, Refusal> {
        let mut progress = self.0.progress.lock();
        if progress.closed {
            return Err(Refusal::new(RefusalCode::InProgress));
        }
        #[cfg(feature = "postgres")]
        if progress.transaction.is_used() {
            return Err(super::transaction::no_steps());
        }
        if progress.visited.iter().any(|visited| visited == name) {
            return Err(Refusal::not_configured("two steps have one name: give each its own"));
        }
        let saved = progress.steps.iter().find(|step| step.name == name).map(|it| it.json.clone());
        let count = progress.steps.len().max(progress.visited.len());
        if saved.is_none() && (count >= MAX_STEPS || name.len() > MAX_STEP_NAME_BYTES) {
            return Err(Refusal::not_configured("use at most 64 steps, with names of 128 bytes"));
        }
        progress.visited.push(name.to_owned());
        saved.map(|json| read_result(&json)).transpose()
    }

    fn leave_step(&self, name: &str, value: &impl Serialize) -> Result<(), Refusal> {
        let json = serde_json::to_vec(value).map_err(|error| {
            Refusal::not_configured(format!("a step's result must serialize as JSON: {error}"))
        });
        let mut progress = self.0.progress.lock();
        let used: usize = progress.steps.iter().map(|step| step.json.len()).sum();
        let json = json.and_then(|json| match used + json.len() {
            ..=MAX_STEP_RESULTS_BYTES => Ok(json),
            _ => Err(Refusal::not_configured("step results exceed 256 KiB: return ids, not data")),
        });
        // The step ran and can never be saved, so every retry would run it again.
        let json = json.inspect_err(|_| progress.disposition = Some(Disposition::Hold))?;
        progress.steps.push(Step { name: name.to_owned(), json: json.into() });
        Ok(())
    }

    /// Saves the steps so far and renews the lease. Returns false if the lease is lost.
    pub(super) async fn checkpoint(&self, at: &'static str) -> Result<bool, StoreError> {
        let [authority, follower] = {
            let mut progress = self.0.progress.lock();
            if progress.closed {
                return Ok(false);
            }
            self.writes(&mut progress, Some(State::Running))
        };
        if let Some(write) = authority
            && !self.0.engine.apply(&write).await?
        {
            self.0.progress.lock().closed = true;
            lost_lease(&write.id, at);
            return Ok(false);
        }
        if let Some(write) = follower {
            // Whoever takes this record over consults the authority, so its lease is a courtesy.
            let _ = self.0.engine.apply(&write).await;
        }
        Ok(true)
    }

    /// The writes that put this attempt's records into `state`, or delete them, authority first.
    ///
    /// Each write holds everything saved so far, so a later one makes up for one that was lost.
    pub(super) fn writes(
        &self,
        progress: &mut Progress,
        state: Option<State>,
    ) -> [Option<Write>; 2] {
        let (Some(lease), Some(wants)) = (&self.0.lease, &self.0.wants) else {
            return [None, None];
        };
        let previous = progress.sequence;
        progress.sequence = previous.saturating_add(1);
        let write = |want: &Want, token: u64, state: Option<State>| {
            let change = state.map_or(Change::Delete, |state| {
                let revision = Revision { token, sequence: progress.sequence };
                let mut record = Record::new(revision, None, state);
                record.attempt = progress.number;
                if record.response().is_none() {
                    record.hold = progress.hold;
                    record.follows_unknown = progress.follows_unknown;
                    record.steps.clone_from(&progress.steps);
                }
                let keep = want.seal(&mut record, lease.policy.lease);
                Change::Put(record, keep)
            });
            let expected = Revision { token, sequence: previous };
            Write { id: want.id.clone(), expected, change }
        };
        let (key_token, business_token) = lease.tokens;
        let business = wants.business.as_ref().zip(business_token);
        match business.map(|(want, token)| write(want, token, state.clone())) {
            None => [Some(write(&wants.key, key_token, state)), None],
            authority => [authority, Some(write(&wants.key, key_token, state))],
        }
    }
}

/// Reads a saved result. The error leaves out serde's message, which may quote the data.
pub(super) fn read_result<T: DeserializeOwned>(json: &[u8]) -> Result<T, Refusal> {
    serde_json::from_slice(json).map_err(|_| {
        let fix = anyhow::anyhow!(
            "a saved result is not a `{}`: keep the type able to read what it stored",
            std::any::type_name::<T>()
        );
        Refusal::caused(RefusalCode::RecordUnreadable, fix)
    })
}

impl fmt::Debug for Attempt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Attempt").field("number", &self.number()).finish_non_exhaustive()
    }
}
