//! Tasks under the same faults: each one that was accepted must end in a result or before a person.

use std::{collections::BTreeMap, sync::Arc};

use futures::TryStreamExt;
use idempotent_core::{Attempt, Engine, OnUnknown, RefusalCode, Task};
use tokio::time::{Instant, sleep};

use super::{
    LEASE, Mode, ms,
    network::{Node, World},
    service::Service,
};

const ATTEMPTS: u32 = 4;

/// What really happened to one task.
#[derive(Default)]
pub struct Truth {
    is_accepted: bool,
    /// The processes that are in an attempt at it.
    pub running: Vec<usize>,
    attempts: Vec<u32>,
    is_step_saved: bool,
}

pub type Truths = BTreeMap<u64, Truth>;

pub fn declare(engine: &Engine, world: &Arc<World>, node: &Node, process: usize) -> Task<u64, u64> {
    let on_unknown = if world.plan.mode == Mode::Hold { OnUnknown::Hold } else { OnUnknown::Rerun };
    let (world, node) = (world.clone(), node.clone());
    let work = async move |attempt: Attempt, key| {
        node.on_worker(work(&world, process, attempt, key)).await.flatten().ok_or("it failed")
    };
    let task = engine.task("task", work).attempts(ATTEMPTS).lease(LEASE).on_unknown(on_unknown);
    task.concurrency(process % 3).start()
}

async fn work(world: &World, process: usize, attempt: Attempt, key: u64) -> Option<u64> {
    let note = |what, change: &dyn Fn(&mut Truth) -> bool, otherwise| {
        let mut history = world.history.lock();
        history.note(what, key as usize);
        let holds = change(history.tasks.entry(key).or_default());
        history.require(holds, otherwise);
    };
    let (number, is_harsh) = (attempt.number(), world.plan.harsh);
    let begin = |it: &mut Truth| {
        it.running.push(process);
        it.running.len() == 1 || is_harsh
    };
    note("attempt", &begin, "two attempts at a task at a time");
    let most = if world.plan.mode == Mode::Hold { 1 } else { ATTEMPTS };
    let count = |it: &mut Truth| {
        it.attempts.push(number);
        it.attempts.len() <= most as usize
            && it.attempts.iter().filter(|&&it| it == number).count() == 1
    };
    note("counted", &count, "an attempt was not counted");
    let step = attempt.step("step", async {
        note("task-step", &|it| !it.is_step_saved || is_harsh, "a task's saved step ran again");
        Ok::<_, idempotent_core::Refusal>(())
    });
    let is_saved = step.await.is_ok();
    note(
        "task-saved",
        &|it| {
            it.is_step_saved |= is_saved;
            true
        },
        "",
    );
    world.take_time().await;
    note(
        "task-ended",
        &|it| {
            it.running.retain(|&other| other != process);
            true
        },
        "",
    );
    let fails = Instant::now() < world.storm_ends && world.below(3) == 0;
    (is_saved && !fails).then_some(key)
}

/// It submits once, and never again.
pub async fn client(world: Arc<World>, services: super::Services) {
    sleep(ms(world.below(12_000))).await;
    let (key, service) = (world.below(3), services.lock()[world.below(3) as usize].clone());
    if let Some(Ok(())) = service.node.on_worker(service.task.submit(key, &key)).await {
        world.history.lock().tasks.entry(key).or_default().is_accepted = true;
    }
}

pub async fn settle(world: &World, service: &Service) {
    let held: Vec<_> = service.engine.held().try_collect().await.unwrap();
    for key in 0..3 {
        let has_result = match service.task.wait(key, ms(0)).await {
            Ok(result) => result == Some(key),
            Err(refusal) => world.plan.harsh && refusal.code() == RefusalCode::ResponseUnavailable,
        };
        let is_parked = held.iter().any(|it| it.is_task() && it.key() == Some(&key.to_string()));
        let mut history = world.history.lock();
        let is_accepted = history.tasks.get(&key).is_some_and(|it| it.is_accepted);
        history.note(if is_parked { "parked" } else { "not-parked" }, key as usize);
        history.require(!is_accepted || is_parked || has_result, "an accepted task has not ended");
    }
}
