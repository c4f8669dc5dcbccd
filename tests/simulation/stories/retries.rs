//! A protected handler submits a task under a derived key, with an input that differs in each
//! attempt. It fails or dies after that, and its client retries.

use std::{cell::RefCell, collections::BTreeSet, sync::Arc};

use futures::future::{join, join_all};
use idempotent_core::{Attempt, Engine, Job, Lookup, Outcome, RefusalCode, Task};
use tokio::time::sleep;

use crate::{
    LEASE,
    fleet::{Fleet, Server, until},
    ledger::Running,
    ms,
    network::Node,
    world::World,
};

/// The order, and a trace id. The task's result is that id.
type Tasks = Task<(u64, u64), u64>;

const ORDERS: u64 = 4;

fn declare(engine: &Engine, node: &Node) -> Tasks {
    let (concurrency, node) = (node.process % 3 + 1, node.clone());
    let work = async move |_: Attempt, (order, trace)| {
        let work = async {
            let running = Running::begin(&node, order);
            node.world.take_time().await;
            running.succeed();
            trace
        };
        node.on_worker(work).await.ok_or("it crashed")
    };
    engine.task("task", work).lease(LEASE).concurrency(concurrency).start()
}

#[derive(Default)]
struct Submits {
    keys: BTreeSet<String>,
    traces: u64,
    /// How many traces had been sent when one was first accepted.
    accepted_at: Option<u64>,
}

pub async fn play(world: &Arc<World>) {
    let fleet = Fleet::start(world, declare);
    join(fleet.suffer(), join_all((0..ORDERS).map(|order| client(&fleet, order)))).await;
}

async fn client(fleet: &Fleet<Tasks>, order: u64) {
    let (world, submits) = (&fleet.world, RefCell::default());
    sleep(ms(world.below(10_000))).await;
    let retry = async || {
        fleet.restart_the_dead().await;
        let (server, job) = (fleet.any(), Job::new("order", order).lease(LEASE).wait(ms(150)));
        let run = server.engine.run(job, |attempt| handle(&server, attempt, order, &submits));
        matches!(server.node.on_worker(run).await, Some(Outcome::Ran(()) | Outcome::Replayed(())))
    };
    world.require(until(retry).await, "a retry never succeeds");
    fleet.await_calm().await;
    let Submits { keys, accepted_at, .. } = submits.take();
    world.require(keys.len() == 1, "a derived key changed");
    for key in keys {
        let trace = fleet.await_seen(&Lookup::new("task", key)).await.result();
        let is_first = trace.is_none_or(|trace| Some(trace) <= accepted_at);
        world.require(is_first, "a later input replaced the first");
    }
}

async fn handle(
    server: &Server<Tasks>,
    attempt: Attempt,
    order: u64,
    submits: &RefCell<Submits>,
) -> Result<(), &'static str> {
    let (world, key) = (&server.node.world, attempt.derived_key("task"));
    submits.borrow_mut().keys.insert(key.clone());
    submits.borrow_mut().traces += 1;
    let trace = submits.borrow().traces;
    if let Err(refusal) = server.tasks.submit(key, &(order, trace)).await {
        let is_mismatch = refusal.code() == RefusalCode::RequestMismatch;
        world.require(!is_mismatch, "a retry was refused for its submit");
        return Err("it could not submit");
    }
    let is_again = *submits.borrow_mut().accepted_at.get_or_insert(trace) != trace;
    world.note(if is_again { "submitted-again" } else { "submitted" }, order);
    match world.below(4) {
        0 if world.is_stormy() => {
            server.node.crash();
            Err("it crashed")
        }
        1 | 2 if world.is_stormy() => Err("it failed"),
        _ => Ok(()),
    }
}
