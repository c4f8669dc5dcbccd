//! What a task knows of its steps, beyond their results. A deploy may change the steps under it.
//!
//! Each time here is an age of the task: the time from its first attempt since its submit or
//! its last release, by the store's clock.

use std::{collections::BTreeSet, time::Duration};

use super::Fit;
use crate::wire::{Reader, put_bytes, put_number};

#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Progress {
    /// When it first tried the step that it is at. `None` if its next attempt is the first to.
    pub at_step_since: Option<Duration>,
    /// The steps that may have acted, and have no saved outcome.
    pub open_steps: Vec<OpenStep>,
    /// Whether a step that 0.2.0 began may be open. That release names none, so the next step to run
    /// is taken for it.
    pub has_unnamed_step: bool,
    /// Set if its last attempt has ended at a result that its server could not read whole.
    pub misfit: Option<Misfit>,
    /// The steps of whose results a person has allowed a part to be dropped.
    pub accepted: Vec<String>,
}

#[derive(Clone, PartialEq, Eq)]
pub(crate) struct OpenStep {
    pub name: String,
    pub first_tried: Duration,
}

#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Misfit {
    pub step: String,
    pub fit: Fit,
    /// Every attempt since then has ended at such a result.
    pub since: Duration,
}

impl Progress {
    pub const START: Self = Self {
        at_step_since: Some(Duration::ZERO),
        open_steps: Vec::new(),
        has_unnamed_step: false,
        misfit: None,
        accepted: Vec::new(),
    };

    /// `None` if the step is not in doubt.
    pub fn first_try_of(&self, step: &str) -> Option<Duration> {
        let open = self.open_steps.iter().find(|open| open.name == step);
        open.map(|open| open.first_tried).or(self.has_unnamed_step.then_some(Duration::ZERO))
    }

    /// Notes that a step begins. Returns whether it was not in doubt before.
    pub fn open(&mut self, step: &str, now: Duration) -> bool {
        let earlier = self.first_try_of(step);
        self.has_unnamed_step = false;
        self.open_steps.retain(|open| open.name != step);
        self.open_steps.push(OpenStep { name: step.into(), first_tried: earlier.unwrap_or(now) });
        earlier.is_none()
    }

    /// What is left after a release. If the task was held for a part that would be dropped, that is
    /// accepted for all that it has `saved` so far. A step in doubt may run now, and for one more day.
    pub fn released<'a>(&'a self, saved: impl Iterator<Item = &'a str>) -> Self {
        let mut accepted = BTreeSet::from_iter(self.accepted.iter().map(String::as_str));
        if let Some(misfit) = self.misfit.as_ref().filter(|misfit| misfit.fit == Fit::Partial) {
            accepted.extend(saved.chain([misfit.step.as_str()]));
        }
        let renewed = |open: &OpenStep| OpenStep { first_tried: Duration::ZERO, ..open.clone() };
        Self {
            open_steps: self.open_steps.iter().map(renewed).collect(),
            has_unnamed_step: self.has_unnamed_step,
            accepted: accepted.into_iter().map(String::from).collect(),
            ..Self::START
        }
    }

    pub(super) fn write(&self, out: &mut Vec<u8>) {
        let millis = |age: Duration| age.as_millis() as u64;
        put_number(out, self.at_step_since.map_or(0, |age| millis(age) + 1));
        put_number(out, self.open_steps.len() as u64);
        for open in &self.open_steps {
            put_bytes(out, open.name.as_bytes());
            put_number(out, millis(open.first_tried));
        }
        out.push(self.has_unnamed_step.into());
        out.push(self.misfit.as_ref().map_or(Fit::Whole, |misfit| misfit.fit) as u8);
        if let Some(misfit) = &self.misfit {
            put_bytes(out, misfit.step.as_bytes());
            put_number(out, millis(misfit.since));
        }
        put_number(out, self.accepted.len() as u64);
        self.accepted.iter().for_each(|step| put_bytes(out, step.as_bytes()));
    }

    pub(super) fn read(field: &mut Reader<'_>) -> Option<Self> {
        let mut progress = Self::START;
        progress.at_step_since = field.number()?.checked_sub(1).map(Duration::from_millis);
        for _ in 0..field.number()? {
            let (name, first_tried) = name_and_age(field)?;
            progress.open_steps.push(OpenStep { name, first_tried });
        }
        progress.has_unnamed_step = field.byte()? > 0;
        let fit = Fit::numbered(field.byte()?);
        if fit.is_misfit() {
            let (step, since) = name_and_age(field)?;
            progress.misfit = Some(Misfit { step, fit, since });
        }
        for _ in 0..field.number()? {
            progress.accepted.push(field.text()?.to_owned());
        }
        Some(progress)
    }
}

fn name_and_age(field: &mut Reader<'_>) -> Option<(String, Duration)> {
    Some((field.text()?.to_owned(), Duration::from_millis(field.number()?)))
}
