//! One input kills each process that works on it. The tasks beside it must finish.

use std::{future::pending, pin::pin, sync::Arc};

use futures::future::{join_all, select};
use idempotent_core::{Attempt, Engine, Lookup, Refusal, Task};
use tokio::time::sleep;

use crate::{
    LEASE,
    fleet::{Fleet, Seen},
    ledger::Running,
    ms,
    network::Node,
    world::World,
};

const KILLER: u64 = 0;
const TASKS: u64 = 7;

fn declare(engine: &Engine, node: &Node) -> Task<u64, u64> {
    let node = node.clone();
    let work = async move |attempt: Attempt, key| {
        node.on_worker(work(&node, attempt, key)).await.flatten().ok_or("it failed")
    };
    engine.task("task", work).lease(LEASE).start()
}

async fn work(node: &Node, attempt: Attempt, key: u64) -> Option<u64> {
    let (world, running) = (&node.world, Running::begin(node, key));
    if world.plan.steps {
        attempt.step("step", async { Ok::<_, Refusal>(()) }).await.ok()?;
    }
    if key == KILLER {
        sleep(ms(world.below(500))).await;
        node.crash();
        return pending().await;
    }
    // Longer than the killer takes, so that they die with it and come due with it.
    sleep(ms(1000 + world.below(1000))).await;
    running.succeed();
    Some(key)
}

pub async fn play(world: &Arc<World>) {
    let fleet = Fleet::start(world, declare);
    let supervise = async {
        loop {
            sleep(ms(500)).await;
            fleet.restart_the_dead().await;
        }
    };
    select(pin!(supervise), pin!(submit_and_check(&fleet))).await;
}

async fn submit_and_check(fleet: &Fleet<Task<u64, u64>>) {
    let world = &fleet.world;
    join_all((0..TASKS).map(|key| fleet.submit(key, |task| task))).await;
    fleet.await_calm().await;
    for key in 0..TASKS {
        let seen = fleet.await_seen(&Lookup::new("task", key)).await;
        if key == KILLER {
            let says_why = |error: &str| error.contains("kills");
            let is_named = matches!(seen, Seen::Held(it) if it.last_error().is_some_and(says_why));
            world.require(is_named, "a task that kills is not named as the cause");
            world.note("killer-named", world.truth(key).begun.into());
        } else {
            world.require(seen.result() == Some(key), "a killer's neighbour did not finish");
        }
    }
}
