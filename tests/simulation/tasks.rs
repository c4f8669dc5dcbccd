//! The task that runs beside the storm's requests. Each one that was accepted must end in a result
//! or before a person.

use futures::TryStreamExt;
use idempotent_core::{Attempt, Engine, Refusal, RefusalCode, Task};

use crate::{
    LEASE, ledger::Running, ms, network::Node, service::Service, stories::Story, world::World,
};

const ATTEMPTS: u32 = 4;

pub fn declare(engine: &Engine, node: &Node) -> Task<u64, u64> {
    let (plan, node) = (node.world.plan, node.clone());
    // A server that takes no tasks makes no call of its own, and so may not see an outage.
    let concurrency = if plan.story == Story::Outage { 4 } else { node.process % 3 };
    let work = async move |attempt: Attempt, key| {
        node.on_worker(work(&node, attempt, key)).await.flatten().ok_or("it failed")
    };
    let task = engine.task("task", work).attempts(ATTEMPTS).lease(LEASE);
    task.on_unknown(plan.on_unknown_task()).concurrency(concurrency).start()
}

async fn work(node: &Node, attempt: Attempt, key: u64) -> Option<u64> {
    let (world, running) = (&node.world, Running::begin(node, key));
    if world.plan.tasks_hold() {
        running.require_leave();
    }
    let truth = world.truth(key);
    let is_within_limit = truth.begun - truth.begun_at_step <= ATTEMPTS;
    let is_counted = is_within_limit && !truth.numbers.contains(&attempt.number());
    world.require(is_counted, "an attempt was not counted");
    world.task(key, |it| it.numbers.push(attempt.number()));

    let step = attempt.step("step", async {
        world.note("task-step", key);
        let was_saved = world.truth(key).is_step_saved;
        world.require(!was_saved || world.plan.harsh, "a task's saved step ran again");
        // A saved step renews the attempts.
        world.task(key, |it| it.begun_at_step = it.begun);
        Ok::<_, Refusal>(())
    });
    let is_saved = step.await.is_ok();
    world.note("task-saved", key);
    world.task(key, |it| it.is_step_saved |= is_saved);
    world.take_time().await;
    world.require(is_saved || world.plan.harsh, "a task's step failed for want of the store");
    let fails = world.is_stormy() && world.below(3) == 0;
    if !is_saved || fails {
        return None;
    }
    running.succeed();
    Some(key)
}

pub async fn submit(key: u64, service: Service) {
    if let Some(Ok(())) = service.node.on_worker(service.task.submit(key, &key)).await {
        service.node.world.accept(key);
    }
}

pub async fn settle(world: &World, service: &Service) {
    let held: Vec<_> = service.engine.held().try_collect().await.unwrap();
    for key in world.accepted() {
        let has_result = match service.task.wait(key, ms(0)).await {
            Ok(result) => result == Some(key),
            Err(refusal) => world.plan.harsh && refusal.code() == RefusalCode::ResponseUnavailable,
        };
        let is_held = held.iter().any(|it| it.is_task() && it.key() == Some(&key.to_string()));
        world.note(if is_held { "task-held" } else { "task-not-held" }, key);
        world.require(is_held || has_result, "an accepted task has not ended");
        let is_owed = world.truth(key).succeeded_on.is_some() && !world.plan.harsh;
        world.require(has_result || !is_owed, "a task's result was lost");
    }
}
