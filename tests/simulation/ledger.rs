//! What really happened to each task, and the rules that every attempt must keep.

use std::collections::BTreeMap;

use crate::{network::Node, world::World};

pub type Ledger = BTreeMap<u64, Truth>;

#[derive(Clone, Default)]
pub struct Truth {
    pub is_accepted: bool,
    /// The processes that are in an attempt at it.
    pub running: Vec<usize>,
    /// How many attempts have begun.
    pub begun: u32,
    /// The numbers that they were given.
    pub numbers: Vec<u32>,
    /// How many had begun when its step last ran.
    pub begun_at_step: u32,
    pub is_step_saved: bool,
    /// The process on which its work succeeded, for as long as that lives.
    pub succeeded_on: Option<usize>,
    /// The result that a person was told it now has.
    pub resolved: Option<u64>,
    /// A release or a forget may have landed even if it was refused, so each try counts.
    pub releases: u32,
    pub may_be_forgotten: bool,
}

impl Truth {
    pub fn lose(&mut self, process: usize) {
        self.running.retain(|&it| it != process);
        self.succeeded_on.take_if(|it| *it == process);
    }
}

impl World {
    pub fn task<T>(&self, key: u64, with: impl FnOnce(&mut Truth) -> T) -> T {
        with(self.history.lock().tasks.entry(key).or_default())
    }

    pub fn truth(&self, key: u64) -> Truth {
        self.task(key, |it| it.clone())
    }

    pub fn accept(&self, key: u64) {
        self.note("accepted", key);
        self.task(key, |it| it.is_accepted = true);
    }

    pub fn accepted(&self) -> Vec<u64> {
        let history = self.history.lock();
        history.tasks.iter().filter(|(_, it)| it.is_accepted).map(|(&key, _)| key).collect()
    }
}

/// An attempt at a task, until its work ends or is cancelled.
pub struct Running {
    node: Node,
    key: u64,
}

impl Running {
    pub fn begin(node: &Node, key: u64) -> Self {
        let (world, before) = (&node.world, node.world.truth(key));
        world.note("attempt", key);
        world.task(key, |it| {
            it.running.push(node.process);
            it.begun += 1;
        });
        // Nobody can tell an owner that is frozen or cut off alone from one that has died.
        if !world.plan.harsh {
            world.require(before.running.is_empty(), "two attempts at a task at a time");
        }
        if !world.plan.harsh && !before.may_be_forgotten {
            world.require(before.resolved.is_none(), "a resolved task did not stay resolved");
            world.require(before.succeeded_on.is_none(), "a task ran again after it succeeded");
        }
        let is_twice_here = before.running.contains(&node.process);
        world.require(!is_twice_here, "one process runs a task twice at a time");
        Self { node: node.clone(), key }
    }

    /// For a task that holds, which runs again only at a person's word.
    pub fn require_leave(&self) {
        let truth = self.node.world.truth(self.key);
        let has_leave = truth.begun <= 1 + truth.releases || truth.may_be_forgotten;
        self.node.world.require(has_leave, "a task that holds ran again unasked");
    }

    pub fn succeed(self) {
        self.node.world.note("task-succeeded", self.key);
        self.node.world.task(self.key, |it| it.succeeded_on = Some(self.node.process));
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let Self { node, key } = self;
        node.world.note("task-ended", *key);
        node.world.task(*key, |it| it.running.retain(|&other| other != node.process));
    }
}
