//! An attempt's lease on its records, which its worker and the keeper share.

mod writes;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::Instant;
use uuid::Uuid;

use super::{
    Core,
    decide::{self, Draft, Ending, Fate, Remains, Trail},
    keeper::{Due, Keeper},
    pause::Pause,
    slot::Slot,
    steps::Steps,
    watch::{Cut, Watch},
};
use crate::{
    Disposition, Refusal, RefusalCode,
    database::table,
    policy::Policy,
    record::{Assignment, Record},
    records::{Records, owners::Here},
    request::{
        Identity,
        checks::{Checks, CredentialsMarks},
        name::Hash,
    },
    store::RecordId,
    telemetry,
};

/// The claims that an attempt runs under, as they were written.
pub(crate) struct ClaimedRecords {
    /// When the first was sent, which is no later than when the lease began.
    pub since: Instant,
    pub key: Arc<Record>,
    pub business: Option<Arc<Record>>,
    /// Whether one replaced an attempt that may have done the work.
    pub is_in_doubt: bool,
    /// Whether the store entered them in the index as it wrote them.
    pub are_filed: bool,
    /// Whether one replaced what a freed key had left for its retry, which counts no attempts.
    pub follows_trace: bool,
}

pub(crate) struct Lease {
    pub records: Arc<Records>,
    pub keeper: Arc<Keeper>,
    pub policy: Policy,
    /// `None` if the request has no key.
    pub identity: Option<Identity>,
    /// With its place in the keeper's timetable. `None` if the work runs unprotected.
    claims: Option<(ClaimedRecords, Due)>,
    pub live: Mutex<LeaseState>,
    pub watch: Watch,
    pub transaction: Slot,
}

/// All that changes while the work runs.
#[derive(Default)]
pub(crate) struct LeaseState {
    pub phase: Phase,
    pub draft: Draft,
    pub steps: Steps,
    pub pause: Pause,
    /// Whether the work ended so that it waits for a person.
    is_held: bool,
    pub overruled: Option<Disposition>,
    /// When the last renewal that landed was sent.
    renewed: Option<Instant>,
    /// What derived keys rest on, where there is no key.
    pub seed: Option<Uuid>,
    /// The keys that the work has derived, and the first input that it submitted under each.
    pub derived: BTreeSet<Uuid>,
    pub submitted: BTreeMap<Hash, Checks>,
    /// Whether it gave two inputs one derived key. The next attempt may skip the first in a saved
    /// step, and the second would then be dropped in silence.
    pub has_label_clash: bool,
    /// Whether the work was given a refusal, which it may pass on inside an error of its own.
    pub is_interrupted: bool,
    /// Keeps this process from taking its own work over.
    here: Vec<Here>,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Phase {
    #[default]
    Running,
    /// The work has ended, and the write that says so has not landed.
    Saving,
    /// That write has landed, or the lease is lost.
    Over,
}

impl Lease {
    #[inline]
    pub fn new(
        core: &Core,
        policy: &Policy,
        identity: Option<Identity>,
        claims: Option<(ClaimedRecords, Due)>,
    ) -> Self {
        let mut draft = Draft { number: 1, ..Draft::default() };
        if let Some((ClaimedRecords { key, business, follows_trace, .. }, _)) = &claims {
            let authority = business.as_ref().unwrap_or(key);
            (draft.number, draft.steps) = (authority.attempt, authority.steps.clone());
            draft.task.clone_from(&authority.task);
            if let Some(task) = &mut draft.task {
                task.progress.misfit = None;
            }
            draft.signals.clone_from(&authority.signals);
            draft.hold = authority.hold || key.hold;
            draft.follows_unknown = authority.follows_unknown || key.follows_unknown;
            if *follows_trace {
                draft.remains = Remains::Always;
            }
        }
        let start = claims.as_ref().map_or_else(Instant::now, |(claims, _)| claims.since);
        Self {
            watch: Watch::new(start),
            records: core.records.clone(),
            keeper: core.keeper.clone(),
            policy: *policy,
            identity,
            claims,
            live: Mutex::new(LeaseState { draft, ..LeaseState::default() }),
            transaction: Slot::default(),
        }
    }

    pub fn is_protected(&self) -> bool {
        self.claims.is_some()
    }

    pub fn is_filed(&self) -> bool {
        self.claims.as_ref().is_some_and(|(claims, _)| claims.are_filed)
    }

    fn authority(&self) -> Option<&Record> {
        self.claims.as_ref().map(|(it, _)| &**it.business.as_ref().unwrap_or(&it.key))
    }

    /// What derived keys rest on.
    pub fn checks(&self) -> Option<Checks> {
        self.authority()?.checks
    }

    /// The marks of the request's credentials.
    pub fn credentials(&self) -> CredentialsMarks {
        self.authority().map(|it| it.marks.credentials).unwrap_or_default()
    }

    /// Whether the store knows of no attempt before this one.
    pub fn is_first_attempt(&self) -> bool {
        self.claims.as_ref().is_none_or(|(claims, _)| !claims.follows_trace)
            && self.authority().is_none_or(|claim| claim.attempt <= 1)
    }

    /// When the work began, or the task was submitted, in Unix milliseconds.
    pub fn first_attempt_at(&self) -> u64 {
        let origin = self.authority().and_then(|claim| claim.origin.as_ref());
        origin.map_or_else(table::now, |origin| origin.started)
    }

    /// The time since its claim was sent.
    pub fn age(&self) -> Duration {
        self.claims.as_ref().map_or(Duration::ZERO, |(claims, _)| claims.since.elapsed())
    }

    /// The task as it was when this attempt began.
    pub fn claimed_task(&self) -> Option<&Assignment> {
        self.authority()?.task.as_deref()
    }

    pub fn is_task(&self) -> bool {
        self.claimed_task().is_some()
    }

    /// The time since a task's first attempt.
    pub fn task_age(&self) -> Duration {
        let age = |claim| decide::task::age_under(claim, self.age(), &self.policy);
        self.claimed_task().map_or(Duration::ZERO, age)
    }

    /// Whether it comes before a person if it makes no progress.
    pub fn may_be_overdue(&self) -> bool {
        self.authority().is_some_and(|claim| claim.hold || claim.task.is_some())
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

    /// From now until its last write has landed, this process counts its records as live.
    pub fn note_here(&self) {
        let LeaseState { phase, here, .. } = &mut *self.live.lock();
        if here.is_empty() && *phase != Phase::Over {
            here.extend(self.claimed().map(|(id, _)| self.records.owners.enter(id.hash())));
        }
    }

    /// Keeps a task's latest error, for the person who may have to look at it. If that is an earlier
    /// attempt's failed step, every later attempt would end the same way, so the task is held.
    pub fn note_error(&self, error: &str) {
        let LeaseState { draft, steps, overruled, .. } = &mut *self.live.lock();
        let Some(task) = &mut draft.task else { return };
        if let Some(step) = steps.refused.first()
            && error.contains(RefusalCode::StepFailed.as_str())
        {
            *overruled = Some(Disposition::Hold);
            let first = if task.step_error.is_empty() { "not known" } else { &task.step_error };
            return task.note_error(&format!(
                "the step `{step}` failed, and does not run again because the work went on to \
                 others. The first error: {first}"
            ));
        }
        task.note_error(error);
        if task.step_error.is_empty() && draft.steps.iter().any(|step| step.has_failed()) {
            task.step_error.clone_from(&task.error);
        }
    }

    /// Notes a refusal that the work is given. A failed step is a part of the work, and cuts nothing short.
    pub fn interrupt(&self, refusal: Refusal) -> Refusal {
        self.live.lock().is_interrupted |= refusal.code() != RefusalCode::StepFailed;
        refusal
    }

    /// Returns once the work must be cancelled.
    pub async fn cut(&self) -> Cut {
        let drain = (self.is_task() && !self.policy.holds()).then_some(&self.keeper.gave_up);
        let after_loss = self.is_task().then_some(self.policy.overdue_after);
        self.watch.cut(self.policy.max_run, after_loss, drain).await
    }

    /// A deploy is no fault of the task's, so its attempts begin again, and it is due at once.
    pub fn hand_back(&self) {
        let Draft { task, number, .. } = &mut self.live.lock().draft;
        if let Some(task) = task {
            task.earlier_attempts = *number;
        }
    }

    /// Its record is another's, which is no alarm if a person has ended it.
    pub fn note_loss(&self, id: &RecordId, at: &'static str) {
        self.watch.note_loss();
        if !self.watch.is_ended() {
            tracing::error!(record = ?id, at, "lost the lease: another attempt may have run");
            telemetry::count("idempotent_lost_leases_total", "at", at);
        }
    }

    pub fn fate(&self, ending: Ending) -> Fate {
        let live = self.live.lock();
        let keeps_doubt =
            ending == Ending::NeverRan && self.claims.as_ref().is_some_and(|it| it.0.is_in_doubt);
        let trail = if keeps_doubt { Trail::InDoubt } else { live.steps.trail() };
        match decide::on_ending(ending, live.overruled, trail, &self.policy) {
            Fate::Unknown if live.has_label_clash && trail != Trail::Empty => Fate::Hold,
            Fate::Free if live.has_label_clash && live.draft.pause.is_some() => Fate::Hold,
            fate => fate,
        }
    }

    pub fn is_held(&self) -> bool {
        self.live.lock().is_held
    }

    pub fn is_running(&self) -> bool {
        self.live.lock().phase == Phase::Running
    }
}
