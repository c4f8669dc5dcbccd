//! Orders wait for a signal that races its limit, then sleep, and are turned away by a provider.

use std::{collections::HashMap, sync::Arc, time::Duration};

use futures::{
    FutureExt,
    future::{join, join_all},
};
use idempotent_core::{Attempt, Engine, Lookup, Sent, Task};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use crate::{
    LEASE,
    fleet::{Fleet, Seen, until},
    ms,
    network::Node,
    world::World,
};

const ORDERS: u64 = 4;
const LIMIT: Duration = Duration::from_secs(3);
const NIGHT: Duration = Duration::from_secs(4);
/// The result of an order that no signal reached. Any other has its signal's value.
const UNPAID: u64 = 0;

/// By order: what its first attempt past the signal got, and when.
type Answers = Arc<Mutex<HashMap<u64, (Option<u64>, Instant)>>>;

fn declare(engine: &Engine, node: &Node, answers: &Answers) -> Task<u64, u64> {
    let (node, answers) = (node.clone(), answers.clone());
    let work = async move |attempt: Attempt, key| {
        let work = order(&node.world, &answers, attempt, key);
        node.on_worker(work).await.unwrap_or(Err(anyhow::anyhow!("its server is gone")))
    };
    engine.task("task", work).lease(LEASE).concurrency(2).start()
}

async fn order(
    world: &World,
    answers: &Answers,
    attempt: Attempt,
    key: u64,
) -> anyhow::Result<u64> {
    attempt.step("authorise", world.take_time().map(anyhow::Ok)).await?;
    let paid = attempt.signal::<u64>("paid", LIMIT).await?;
    let (first, answered_at) = *answers.lock().entry(key).or_insert((paid, Instant::now()));
    world.require(paid == first, "two attempts got other answers from one signal");
    let Some(paid) = paid else { return Ok(UNPAID) };
    attempt.sleep("night", NIGHT).await?;
    world.require(answered_at.elapsed() >= NIGHT - ms(2), "a sleep was cut short");
    let pay_out = async {
        if world.below(3) == 0 {
            world.note("turned-away", key);
            attempt.retry_after(ms(500));
            anyhow::bail!("429");
        }
        Ok(paid)
    };
    attempt.step("pay-out", pay_out).await
}

pub async fn play(world: &Arc<World>) {
    let answers = Answers::default();
    let fleet = Fleet::start(world, move |engine, node| declare(engine, node, &answers));
    join(fleet.suffer(), join_all((0..ORDERS).map(|key| follow(&fleet, key)))).await;
}

async fn follow(fleet: &Fleet<Task<u64, u64>>, key: u64) {
    let world = &fleet.world;
    let submit = async {
        sleep(ms(world.below(2000))).await;
        fleet.submit(key, |task| task).await;
    };
    let senders = (1..=world.below(3)).map(|value| send(fleet, key, value));
    let (told, ()) = join(join_all(senders), submit).await;
    fleet.await_calm().await;

    let lookup = Lookup::new("task", key);
    let mut seen = fleet.await_seen(&lookup).await;
    if matches!(seen, Seen::Held(_)) {
        fleet.for_staff().engine.release(&lookup).await.unwrap();
        seen = fleet.await_seen(&lookup).await;
    }
    let Some(result) = seen.result() else {
        return world.require(world.plan.harsh, "an order that waited has no result");
    };
    world.note(if result == UNPAID { "limit-won" } else { "signal-won" }, key);
    let truth = if result == UNPAID { Sent::TooLate } else { Sent::Accepted };
    world.require(told.iter().all(|it| *it == truth), "a sender was told what did not happen");
    world.require(result <= told.len() as u64, "an order got a signal that nobody sent");
}

/// Sends until it has an answer, as a provider does.
async fn send(fleet: &Fleet<Task<u64, u64>>, key: u64, value: u64) -> Sent {
    let (world, mut told) = (&fleet.world, None);
    sleep(ms(world.below(3 * LIMIT.as_millis() as u64))).await;
    let is_answered = async || {
        let server = fleet.any();
        told = server
            .node
            .on_worker(server.tasks.send(key, "paid", &value))
            .await
            .and_then(Result::ok);
        told.is_some()
    };
    world.require(until(is_answered).await, "a signal is never taken");
    if told == Some(Sent::TooLate) {
        world.note("too-late", key);
    }
    told.unwrap_or(Sent::TooLate)
}
