//! Work hangs in its first attempt. It must come before a person, go on running, and end at their
//! word. Work that is slow and saves steps is left alone.

use std::{future::pending, sync::Arc, time::Duration};

use futures::future::join_all;
use idempotent_core::{Attempt, Engine, Job, Lookup, OnUnknown, Refusal, Task};
use tokio::{task::spawn_local, time::sleep};

use crate::{
    LEASE,
    fleet::{Fleet, Seen},
    ledger::Running,
    ms,
    network::Node,
    world::World,
};

type Tasks = Task<u64, u64>;

const OVERDUE_AFTER: Duration = Duration::from_secs(10);
const SLOW: u64 = 3;
/// The key of a job that holds. The others are tasks.
const JOB: u64 = 4;
const BY_HAND: u64 = 1000;

fn lookup(key: u64) -> Lookup {
    Lookup::new(if key == JOB { "job" } else { "task" }, key)
}

fn declare(engine: &Engine, node: &Node) -> Tasks {
    let (plan, node) = (node.world.plan, node.clone());
    let work = async move |attempt: Attempt, key| work(&node, attempt, key).await;
    let task = engine.task("task", work).lease(LEASE).overdue_after(OVERDUE_AFTER);
    task.on_unknown(plan.on_unknown_task()).start()
}

async fn work(node: &Node, attempt: Attempt, key: u64) -> Result<u64, Refusal> {
    let (world, running) = (&node.world, Running::begin(node, key));
    let step = async |number: u32, length| {
        let work = async {
            sleep(length).await;
            Ok::<_, Refusal>(())
        };
        attempt.step(&number.to_string(), work).await
    };
    if key == SLOW {
        for number in 0..8 {
            step(number, OVERDUE_AFTER / 2).await?;
        }
    } else if world.truth(key).begun == 1 {
        if world.plan.steps && key != JOB {
            step(0, ms(world.below(3000))).await?;
        }
        attempt.step("provider", pending::<Result<(), Refusal>>()).await?;
    }
    running.succeed();
    Ok(key)
}

pub async fn play(world: &Arc<World>) {
    let fleet = Fleet::start(world, declare);
    let server = fleet.any();
    spawn_local(async move {
        let job = Job::new("job", JOB).lease(LEASE).overdue_after(OVERDUE_AFTER);
        let job = job.on_unknown(OnUnknown::Hold);
        server.engine.run(job, |attempt| work(&server.node, attempt, JOB)).await
    });
    join_all((0..JOB).map(|key| fleet.submit(key, |task| task))).await;
    fleet.await_calm().await;
    for key in [0, 1, 2, JOB] {
        // A claim whose reply was lost may have kept it from running at all.
        if !world.truth(key).running.is_empty() {
            end_by_hand(&fleet, key).await;
        }
    }
    for key in 0..JOB {
        if !world.truth(key).may_be_forgotten {
            let seen = fleet.await_seen(&lookup(key)).await;
            let is_overdue = matches!(seen, Seen::Held(it) if it.is_overdue());
            world.require(key != SLOW || !is_overdue, "work that makes progress is overdue");
        }
    }
}

async fn end_by_hand(fleet: &Fleet<Tasks>, key: u64) {
    let (world, lookup, engine) = (&fleet.world, lookup(key), fleet.for_staff().engine.clone());
    let is_overdue = matches!(fleet.await_seen(&lookup).await, Seen::Held(it) if it.is_overdue());
    world.require(is_overdue, "hung work is not shown as overdue");
    world.require(!world.truth(key).running.is_empty(), "overdue work was cancelled unasked");
    world.note("overdue", key);
    let (settled, result) = match world.below(3) {
        0 => (engine.resolve(&lookup, BY_HAND).await, Some(BY_HAND)),
        1 => (engine.release(&lookup).await, Some(key).filter(|_| key != JOB)),
        _ => {
            world.task(key, |it| it.may_be_forgotten = true);
            (engine.forget(&lookup).await, None)
        }
    };
    world.require(matches!(settled, Ok(true)), "a person cannot end overdue work");
    sleep(2 * LEASE).await;
    world.require(world.truth(key).running.is_empty(), "settled work goes on running");
    let has_its_end = fleet.look(&lookup).await.result() == result;
    world.require(has_its_end, "overdue work did not end as the person said");
}
