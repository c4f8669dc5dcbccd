//! Deploys cut long tasks short more often than they have attempts, with drains that give up.

use std::{sync::Arc, time::Duration};

use futures::future::join_all;
use idempotent_core::{Attempt, Engine, Lookup, Refusal, Task};
use tokio::time::sleep;

use crate::{
    LEASE,
    fleet::{Fleet, SERVERS},
    ledger::Running,
    ms,
    network::Node,
    world::World,
};

const TASKS: u64 = 3;
const ATTEMPTS: u32 = 3;
const DEPLOYS: u32 = 6;
const STEPS: u32 = 12;

fn declare(engine: &Engine, node: &Node) -> Task<u64, u64> {
    let (plan, node) = (node.world.plan, node.clone());
    let work = async move |attempt: Attempt, key| {
        node.on_worker(work(&node, attempt, key)).await.flatten().ok_or("it failed")
    };
    let task = engine.task("task", work).attempts(ATTEMPTS).lease(LEASE);
    task.on_unknown(plan.on_unknown_task()).start()
}

async fn work(node: &Node, attempt: Attempt, key: u64) -> Option<u64> {
    let (world, running) = (&node.world, Running::begin(node, key));
    if world.plan.tasks_hold() {
        running.require_leave();
    }
    if world.plan.steps {
        for step in 0..STEPS {
            let work = async {
                sleep(ms(1500)).await;
                Ok::<_, Refusal>(())
            };
            attempt.step(&step.to_string(), work).await.ok()?;
        }
    } else {
        sleep(ms(world.below(12_000))).await;
    }
    running.succeed();
    Some(key)
}

pub async fn play(world: &Arc<World>) {
    let fleet = Fleet::start(world, declare);
    join_all((0..TASKS).map(|key| fleet.submit(key, |task| task))).await;
    for _ in 0..DEPLOYS {
        sleep(ms(2000 + world.below(2000))).await;
        join_all((0..SERVERS).map(|place| fleet.replace(place, ms(world.below(500))))).await;
    }
    fleet.await_calm().await;
    // A task whose handing back is lost looks like one whose server died.
    let may_be_held = world.plan.tasks_hold() || world.plan.storm > Duration::ZERO;
    for key in 0..TASKS {
        let has_result = fleet.await_seen(&Lookup::new("task", key)).await.result() == Some(key);
        world.require(has_result || may_be_held, "deploys used up a task's attempts");
    }
}
