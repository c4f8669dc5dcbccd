//! Which steps an attempt has reached, what became of each, and the limits on them.

use std::time::Duration;

use bytes::Bytes;
use compact_str::CompactString;

use super::decide::{Draft, Trail};
use crate::{Refusal, RefusalCode, record::Step};

const MAX_STEPS: usize = 64;
pub(crate) const MAX_NAME_BYTES: usize = 128;
pub(crate) const MAX_RESULTS_BYTES: usize = 256 << 10;
pub(crate) const TOO_LARGE: &str = "step results exceed 256 KiB: return ids, not data";

/// What the work may do because a step has failed.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Role {
    /// It may take another branch, such as a refund. So the step must then fail in every attempt.
    Branch,
    /// It does the same either way, so the step may run again.
    Independent,
    /// It is a wait, which has no work that could fail.
    Wait,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Stage {
    /// It is reached, and its work has not begun.
    Starting,
    Running,
    Failed,
    /// Its work is done, and its save is on the way.
    Saving,
    /// Its work is done, and its save failed or was dropped.
    Unconfirmed,
    Done,
}

#[derive(Default)]
pub(crate) struct Steps {
    reached: Vec<(String, Stage)>,
    /// The last step whose work was begun, of those that are not inside another.
    pub last_begun: String,
    independent: Vec<String>,
    /// The steps that gave an earlier attempt's failure.
    pub refused: Vec<String>,
    /// The steps that were dropped in flight, and have not succeeded since.
    dropped: Vec<String>,
    /// Whether the last step that was called gave an earlier attempt's failure. That attempt went
    /// on to another step, and this one has not.
    is_short_of_branch: bool,
    /// Whether a failure must be saved before another step runs.
    pub has_unsaved_failure: bool,
    /// Why nobody knows whether a step has committed in its database. No other step runs then.
    pub doubt: Option<Refusal>,
    excuse: Option<Excuse>,
}

/// What the work has said with `retry_after`.
#[derive(Default)]
struct Excuse {
    /// The longest that it has asked for.
    time: Duration,
    /// The steps in whose last try nothing happened.
    steps: Vec<CompactString>,
    /// Whether no step has begun since.
    is_latest: bool,
}

impl Steps {
    /// Notes that a step is reached. Returns its stage, and its result if it has one.
    pub fn enter(
        &mut self,
        name: &str,
        role: Role,
        saved: &mut Vec<Step>,
    ) -> Result<(Stage, Option<Bytes>), Refusal> {
        if let Some(refusal) = &self.doubt {
            return Err(refusal.clone());
        }
        // That step's work is done, though it gave an error. Going on may be making up for it.
        let is_unsaved_branch = |(other, stage): &(String, Stage)| {
            *stage == Stage::Unconfirmed && other != name && !self.independent.contains(other)
        };
        if self.reached.iter().any(is_unsaved_branch) {
            let cause = anyhow::anyhow!("the step `{name}` follows one that could not be saved");
            return Err(Refusal::caused(RefusalCode::StoreUnavailable, cause));
        }
        let counts = |step: &&Step| role != Role::Independent || !step.has_failed();
        let earlier = saved.iter().find(|step| step.name == name).filter(counts);
        let is_full = saved.len().max(self.reached.len()) >= MAX_STEPS;
        let stage = match (self.reached.iter().find(|(reached, _)| reached == name), earlier) {
            (Some((_, Stage::Unconfirmed)), _) => Stage::Saving,
            (Some((_, Stage::Failed)), _) => Stage::Starting,
            (Some(_), _) => {
                return Err(Refusal::not_configured("two steps have one name: give each its own"));
            }
            (None, Some(step)) if step.has_failed() => {
                self.is_short_of_branch = true;
                self.refused.retain(|refused| refused != name);
                self.refused.push(name.to_owned());
                let cause = anyhow::anyhow!("the step `{name}` failed, and the work went on");
                return Err(Refusal::caused(RefusalCode::StepFailed, cause));
            }
            (None, Some(_)) => Stage::Done,
            (None, None) if is_full || name.len() > MAX_NAME_BYTES => {
                return Err(Refusal::not_configured(
                    "use at most 64 steps, with names of 128 bytes",
                ));
            }
            (None, None) => Stage::Starting,
        };
        let result = earlier.filter(|step| !step.has_failed()).map(|step| step.json.clone());
        self.is_short_of_branch = false;
        self.set(name, Some(stage));
        if role == Role::Independent && !self.independent.iter().any(|it| it == name) {
            self.independent.push(name.to_owned());
        }
        if stage == Stage::Starting {
            self.keep_failures(role, saved);
            if let Some(excuse) = &mut self.excuse {
                excuse.is_latest = false;
                excuse.steps.retain(|excused| excused != name);
            }
        }
        Ok((stage, result))
    }

    /// The work takes another branch, so the steps that have failed must fail in every retry. One that
    /// was only turned away is tried again before any wait.
    fn keep_failures(&mut self, next: Role, saved: &mut Vec<Step>) {
        let failed = self.reached.iter().filter(|(_, stage)| *stage == Stage::Failed);
        for name in Vec::from_iter(failed.map(|(name, _)| name.clone())) {
            if !(next == Role::Wait && self.is_excused(&name)) {
                self.keep_failure(name, saved);
            }
        }
    }

    /// For a task's step that fails once a later one has begun. Had it failed a moment sooner, that
    /// one would have kept its failure, and timing must not decide what the next attempt does.
    pub fn keep_late_failure(&mut self, name: &str, saved: &mut Vec<Step>) {
        if self.last_begun != name && !self.is_excused(name) {
            self.keep_failure(name.to_owned(), saved);
        }
    }

    fn keep_failure(&mut self, name: String, saved: &mut Vec<Step>) {
        let is_branch = self.doubt.is_none() && !self.independent.contains(&name);
        if is_branch && saved.iter().all(|step| step.name != name) {
            saved.push(Step { name, json: Bytes::new() });
            self.has_unsaved_failure = true;
        }
    }

    /// Notes the stage in which a step was left. It can be called again unless it is done.
    pub fn leave(&mut self, name: &str, stage: Stage) {
        match stage {
            Stage::Running => self.dropped.push(name.to_owned()),
            Stage::Starting | Stage::Failed => {}
            _ => self.dropped.retain(|dropped| dropped != name),
        }
        let stage = match stage {
            Stage::Starting => None,
            Stage::Running | Stage::Failed => Some(Stage::Failed),
            Stage::Saving | Stage::Unconfirmed => Some(Stage::Unconfirmed),
            Stage::Done => Some(Stage::Done),
        };
        self.set(name, stage);
    }

    fn set(&mut self, name: &str, stage: Option<Stage>) {
        self.reached.retain(|(reached, _)| reached != name);
        self.reached.extend(stage.map(|stage| (name.to_owned(), stage)));
    }

    /// The steps that have failed, and that the next attempt would run again.
    fn open_failures(&self, saved: &[Step]) -> impl Iterator<Item = &str> {
        let failed = self.reached.iter().filter(|(_, stage)| *stage == Stage::Failed);
        failed.map(|(name, _)| name.as_str()).filter(|name| saved.iter().all(|it| it.name != *name))
    }

    /// Whether a step has failed, and the next attempt would run it again.
    pub fn has_open_failure(&self, saved: &[Step]) -> bool {
        self.doubt.is_some() || self.open_failures(saved).next().is_some()
    }

    /// How many steps have given the work an error.
    pub fn failures(&self) -> usize {
        let has_failed = |it: &&(_, Stage)| matches!(it.1, Stage::Failed | Stage::Unconfirmed);
        self.refused.len() + self.reached.iter().filter(has_failed).count()
    }

    /// Whether each step that it has reached, other than this one, has its result or failure for good.
    pub fn is_all_settled_but(&self, name: &str, saved: &[Step]) -> bool {
        let is_saved = |other: &String| saved.iter().any(|step| step.name == *other);
        self.reached.iter().all(|(other, _)| other == name || is_saved(other))
    }

    /// Notes that nothing happened in `step`, or else in the step that has just failed.
    pub fn excuse(&mut self, step: Option<CompactString>, time: Duration) {
        let last = self.reached.last().filter(|(_, stage)| *stage == Stage::Failed);
        let excuse = self.excuse.get_or_insert_default();
        excuse.steps.extend(step.or(last.map(|(name, _)| name.into())));
        (excuse.time, excuse.is_latest) = (excuse.time.max(time), true);
    }

    fn is_excused(&self, name: &str) -> bool {
        self.excuse.as_ref().is_some_and(|it| it.steps.iter().any(|step| step == name))
    }

    /// The time that the work has asked for, unless something else has failed too, or is in doubt.
    pub fn excused_for(&self, saved: &[Step]) -> Option<Duration> {
        let (excuse, mut failures) = (self.excuse.as_ref()?, self.open_failures(saved).peekable());
        let is_about_this_error = match failures.peek() {
            Some(_) => failures.all(|name| self.is_excused(name)),
            None => excuse.is_latest,
        };
        (is_about_this_error && self.trail() != Trail::InDoubt).then_some(excuse.time)
    }

    pub fn is_done(&self, name: &str) -> bool {
        self.reached.iter().any(|(reached, stage)| reached == name && *stage == Stage::Done)
    }

    pub fn under_way(&self) -> impl Iterator<Item = &str> {
        let is_under_way = |it: &&(_, Stage)| matches!(it.1, Stage::Starting | Stage::Saving);
        self.reached.iter().filter(is_under_way).map(|(name, _)| name.as_str())
    }

    pub fn has_one_under_way(&self) -> bool {
        self.under_way().next().is_some()
    }

    pub fn trail(&self) -> Trail {
        let has_lost_one = self.doubt.is_some() || !self.dropped.is_empty();
        if self.is_short_of_branch || has_lost_one || self.has_one_under_way() {
            Trail::InDoubt
        } else if self.reached.iter().any(|(_, stage)| *stage != Stage::Failed) {
            Trail::Saved
        } else {
            Trail::Empty
        }
    }
}

/// How many bytes a further result may have. A signal has a limit of its own, and takes none of them.
pub(crate) fn room_beside(draft: &Draft) -> usize {
    let results = draft.steps.iter().filter(|step| !draft.signals.contains(&step.name));
    MAX_RESULTS_BYTES.saturating_sub(results.map(|step| step.json.len()).sum())
}

pub(crate) fn add(draft: &mut Draft, name: &str, json: Vec<u8>) -> Result<(), Refusal> {
    if json.len() > room_beside(draft) {
        return Err(Refusal::not_configured(TOO_LARGE));
    }
    draft.steps.retain(|failed| failed.name != name);
    draft.steps.push(Step { name: name.to_owned(), json: json.into() });
    Ok(())
}
