//! People resolve, release, forget and erase tasks and keys, while those are submitted and run.

use std::{cell::Cell, sync::Arc};

use futures::future::{join, join_all};
use idempotent_core::{Attempt, Engine, Job, Lookup, OnUnknown, Outcome, RefusalCode, Task};
use tokio::time::sleep;

use crate::{
    LEASE,
    fleet::{Fleet, Seen, Server},
    ledger::Running,
    ms,
    network::Node,
    world::World,
};

type Tasks = Task<u64, u64>;

/// The keys from here on are those of a job that holds.
const TASKS: u64 = 4;
const KEYS: u64 = 6;
/// Nobody forgets the others, so that they must stay as they were settled.
const FORGETTABLE: [u64; 2] = [3, 5];
const ERASED_CALLER: u64 = 1;
/// Work gives its key as its result, and people give numbers from here on.
const BY_HAND: u64 = 1000;

fn caller_of(key: u64) -> u64 {
    key % 2
}

fn lookup(key: u64) -> Lookup {
    Lookup::new(if key < TASKS { "task" } else { "job" }, key).caller(caller_of(key))
}

fn declare(engine: &Engine, node: &Node) -> Tasks {
    let (plan, concurrency, node) = (node.world.plan, node.process % 3, node.clone());
    let work = async move |_: Attempt, key| {
        node.on_worker(work(&node, key)).await.flatten().ok_or("it failed")
    };
    let task = engine.task("task", work).attempts(2).lease(LEASE);
    task.on_unknown(plan.on_unknown_task()).concurrency(concurrency).start()
}

async fn work(node: &Node, key: u64) -> Option<u64> {
    let (world, running) = (&node.world, Running::begin(node, key));
    if key >= TASKS || world.plan.tasks_hold() {
        running.require_leave();
    }
    world.take_time().await;
    if world.is_stormy() && world.below(3) > 0 {
        return None;
    }
    running.succeed();
    Some(key)
}

struct Desk {
    fleet: Fleet<Tasks>,
    answers: Cell<u64>,
}

pub async fn play(world: &Arc<World>) {
    let desk = Desk { fleet: Fleet::start(world, declare), answers: Cell::new(BY_HAND) };
    // Two for each key, who may act at once.
    let people = (0..2 * KEYS).map(|person| desk.person(person % KEYS));
    join(desk.fleet.suffer(), join_all(people)).await;
    desk.fleet.await_calm().await;
    for key in 0..KEYS {
        desk.settle(key).await;
    }
    desk.check_erasure().await;
}

impl Desk {
    async fn person(&self, key: u64) {
        let world = &self.fleet.world;
        loop {
            let longest_pause = if world.below(2) == 0 { 6000 } else { 20 };
            sleep(ms(world.below(longest_pause))).await;
            if !world.is_stormy() {
                return;
            }
            if world.below(2) == 0 {
                let server = self.fleet.any();
                server.node.on_worker(self.ask(&server, key)).await;
            } else {
                let server = self.fleet.for_staff();
                server.node.on_worker(self.act(&server.engine, key)).await;
            }
        }
    }

    async fn act(&self, engine: &Engine, key: u64) {
        let world = &self.fleet.world;
        match world.below(7) {
            0..3 => self.resolve(engine, key).await,
            3..5 => {
                world.task(key, |it| it.releases += 1);
                if let Ok(true) = engine.release(&lookup(key)).await {
                    world.note("released", key);
                }
            }
            5 if FORGETTABLE.contains(&key) => {
                world.task(key, |it| it.may_be_forgotten = true);
                if let Ok(true) = engine.forget(&lookup(key)).await {
                    world.note("forgot", key);
                }
            }
            6 if caller_of(key) == ERASED_CALLER => _ = engine.erase(ERASED_CALLER).await,
            _ => {}
        }
    }

    async fn resolve(&self, engine: &Engine, key: u64) {
        let (world, answer) = (&self.fleet.world, self.answers.replace(self.answers.get() + 1));
        if let Ok(true) = engine.resolve(&lookup(key), answer).await {
            let before = world.truth(key);
            world.note(if before.begun == 0 { "resolved-untried" } else { "resolved" }, key);
            let is_first = before.resolved.is_none() || before.may_be_forgotten;
            world.require(is_first, "a resolved task did not stay resolved");
            world.task(key, |it| it.resolved = Some(answer));
        }
    }

    /// Submits the task, or runs the job.
    async fn ask(&self, server: &Server<Tasks>, key: u64) {
        let world = &self.fleet.world;
        let refusal = if key < TASKS {
            let submitted = server.tasks.caller(caller_of(key)).submit(key, &key).await;
            submitted.map(|()| world.accept(key)).err()
        } else {
            let job = Job::new("job", key).caller(caller_of(key)).lease(LEASE).wait(ms(150));
            let work = async |_| work(&server.node, key).await.ok_or("it failed");
            match server.engine.run(job.on_unknown(OnUnknown::Hold), work).await {
                Outcome::Refused(refusal) => Some(refusal),
                _ => None,
            }
        };
        let is_mismatch = refusal.is_some_and(|it| it.code() == RefusalCode::RequestMismatch);
        world.require(!is_mismatch, "a repeat was refused as other work");
    }

    async fn settle(&self, key: u64) {
        let (fleet, world) = (&self.fleet, &self.fleet.world);
        let truth = world.truth(key);
        // An accepted task must get there with no help.
        if !truth.is_accepted || truth.may_be_forgotten {
            self.ask(&fleet.any(), key).await;
        }
        let seen = fleet.await_seen(&lookup(key)).await;
        if let Seen::Unavailable = seen {
            let has_cause = caller_of(key) == ERASED_CALLER || world.plan.harsh;
            world.require(has_cause, "another caller's result was erased");
        } else if truth.resolved.is_some() && !truth.may_be_forgotten {
            world.require(seen.result() == truth.resolved, "a resolved task did not stay resolved");
        }
        let is_own = seen.result().is_none_or(|result| result == key || result >= BY_HAND);
        world.require(is_own, "another request's result");
    }

    /// An erasure takes one caller's results, and their keys stay protected.
    async fn check_erasure(&self) {
        let (fleet, world) = (&self.fleet, &self.fleet.world);
        let look =
            async || join_all((0..KEYS).map(async |key| fleet.look(&lookup(key)).await)).await;
        let before = look().await;
        let erasure = fleet.for_staff().engine.erase(ERASED_CALLER).await;
        world.require(erasure.is_ok(), "an erasure failed");
        let ended = || (0..KEYS).filter(|&key| before[key as usize].result().is_some());
        for key in ended() {
            self.ask(&fleet.any(), key).await;
        }
        let after = look().await;
        for key in ended() {
            let (before, after) = (&before[key as usize], &after[key as usize]);
            if caller_of(key) == ERASED_CALLER {
                world.note("erased", key);
                world.require(matches!(after, Seen::Unavailable), "an erased result is back");
            } else {
                let is_kept = before.result() == after.result();
                world.require(is_kept, "another caller's result was erased");
            }
        }
    }
}
