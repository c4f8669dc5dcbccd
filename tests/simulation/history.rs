//! What really happened to each piece of work, checked against the guarantees as it happens.

use std::collections::BTreeMap;

use tokio::time::Instant;

use crate::{
    ledger::Ledger,
    plan::{Mode, Plan},
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum End {
    Succeeded,
    /// A 4xx: the handler turned the work down.
    Declined,
    Unknown,
}

/// One request, as the checks need to know it.
#[derive(Clone, Copy, Debug)]
pub struct Asker {
    /// The operation, which is also what tells one piece of work from another.
    pub work: &'static str,
    /// Requests that differ in this differ in their body or their credentials.
    pub variant: u8,
    pub process: usize,
    pub holds: bool,
    /// The length of the history when the request arrived.
    pub arrived: usize,
}

struct Run {
    asker: Asker,
    started: usize,
    end: Option<End>,
    had_effect: bool,
}

#[derive(Default)]
struct Work {
    stored: Option<usize>,
    replayed: Option<usize>,
    /// When each step's save was first acknowledged.
    steps: BTreeMap<&'static str, usize>,
}

pub enum Truth {
    Done(usize),
    Pending,
    NotDone,
}

pub struct History {
    plan: Plan,
    began: Instant,
    runs: Vec<Run>,
    works: BTreeMap<String, Work>,
    /// A crash or a late claim may leave a key held though nothing ran.
    holds_excused: bool,
    pub tasks: Ledger,
    pub events: Vec<(u128, &'static str, usize)>,
    pub broken: Option<&'static str>,
}

impl History {
    pub fn new(plan: Plan) -> Self {
        Self {
            plan,
            began: Instant::now(),
            runs: Vec::new(),
            works: BTreeMap::new(),
            holds_excused: false,
            tasks: Ledger::new(),
            events: Vec::new(),
            broken: None,
        }
    }

    pub fn note(&mut self, what: &'static str, number: usize) -> usize {
        self.events.push((self.began.elapsed().as_millis(), what, number));
        self.events.len()
    }

    pub fn require(&mut self, holds: bool, otherwise: &'static str) {
        if !holds && self.broken.is_none() {
            self.note(otherwise, 0);
            self.broken = Some(otherwise);
        }
    }

    fn work(&mut self, name: &str) -> &mut Work {
        self.works.entry(name.to_owned()).or_default()
    }

    fn runs_of(&self, asker: &Asker) -> impl Iterator<Item = &Run> {
        self.runs.iter().filter(|run| run.asker.work == asker.work)
    }

    /// Whether `asker` must know of something that happened `at`. An owner that is frozen for
    /// longer than its lease may miss what happened after it arrived: the guarantees stop there.
    fn must_know(&self, asker: &Asker, at: Option<usize>) -> bool {
        at.is_some_and(|at| !self.plan.harsh || at <= asker.arrived)
    }

    pub fn excuse_holds(&mut self) {
        self.holds_excused = true;
    }

    pub fn stored(&mut self, work: &str) {
        let now = self.note("stored", 0);
        self.work(work).stored.get_or_insert(now);
    }

    /// Returns the run's number.
    pub fn start(&mut self, asker: Asker) -> usize {
        let started = self.note("run", self.runs.len());
        let stored = self.work(asker.work).stored;
        self.require(!self.must_know(&asker, stored), "a run after a stored success");
        let overlaps = self.runs_of(&asker).any(|run| run.end.is_none());
        self.require(self.plan.harsh || !overlaps, "two runs at a time");
        let follows_held = self.runs_of(&asker).any(|run| {
            run.asker.holds
                && run.end != Some(End::Declined)
                && (self.plan.mode == Mode::Hold || self.must_know(&asker, Some(run.started)))
        });
        self.require(!follows_held, "a second run under hold");
        self.runs.push(Run { asker, started, end: None, had_effect: false });
        self.runs.len() - 1
    }

    pub fn effect(&mut self, run: usize) {
        let is_first = !self.runs_of(&self.runs[run].asker).any(|run| run.had_effect);
        let may_repeat = self.plan.mode != Mode::Recover || self.plan.harsh;
        self.require(is_first || may_repeat, "a second effect despite recover");
        self.runs[run].had_effect = true;
    }

    pub fn end(&mut self, run: usize, end: End) {
        self.note(["succeeded", "declined", "unknown"][end as usize], run);
        self.runs[run].end = Some(end);
    }

    pub fn crash(&mut self, process: usize) {
        self.note("crash", process);
        self.excuse_holds();
        self.tasks.values_mut().for_each(|task| task.lose(process));
        for run in self.runs.iter_mut().filter(|run| run.asker.process == process) {
            run.end.get_or_insert(End::Unknown);
        }
    }

    pub fn step_runs(&mut self, asker: &Asker, step: &'static str) {
        let saved = self.work(asker.work).steps.get(step).copied();
        self.require(!self.must_know(asker, saved), "a saved step ran again");
    }

    pub fn step_saved(&mut self, asker: &Asker, step: &'static str, result_of: usize) {
        let now = self.note(step, result_of);
        self.work(asker.work).steps.entry(step).or_insert(now);
        self.require_own(asker, result_of);
    }

    /// What a truthful provider tells `recover`.
    pub fn find(&self, asker: &Asker) -> Truth {
        let is_own = |run: &Run| run.asker.work == asker.work && run.asker.variant == asker.variant;
        match self.runs.iter().position(|run| is_own(run) && run.had_effect) {
            Some(run) => Truth::Done(run),
            None if self.runs_of(asker).any(|run| run.end.is_none()) => Truth::Pending,
            None => Truth::NotDone,
        }
    }

    fn require_own(&mut self, asker: &Asker, run: usize) {
        let owner = self.runs[run].asker;
        let is_own = (owner.work, owner.variant) == (asker.work, asker.variant);
        self.require(is_own, "another request's result");
    }

    pub fn replayed(&mut self, asker: &Asker, run: usize) {
        self.note("replay", run);
        self.require_own(asker, run);
        let first = *self.work(asker.work).replayed.get_or_insert(run);
        self.require(first == run, "two replays differ");
    }

    /// Called once the faults are over and everything has had time to land.
    pub fn stays_held(&mut self, asker: &Asker) {
        let in_doubt = self.runs_of(asker).any(|run| run.end == Some(End::Unknown));
        let is_fair = matches!(self.plan.mode, Mode::Hold | Mode::Mixed)
            && (in_doubt || self.holds_excused || self.plan.mode == Mode::Mixed);
        self.require(is_fair, "a key is held without a cause");
    }
}
