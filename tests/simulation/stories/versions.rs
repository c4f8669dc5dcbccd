//! A rolling deploy adds a field and a variant to a task's input or signal. It goes on, stalls or is undone.

use std::{cell::Cell, rc::Rc, sync::Arc, time::Duration};

use futures::future::join_all;
use idempotent_core::{Attempt, Engine, Lookup, Task};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tokio::time::{Instant, sleep};

use crate::{
    LEASE,
    fleet::{Fleet, SERVERS, Seen, until},
    ledger::Running,
    ms,
    network::Node,
    world::World,
};

const ORDERS: u64 = 6;
/// Those from this key on come as a signal.
const FIRST_SIGNALLED: u64 = 3;
const LEFT_TO_OTHERS_FOR: Duration = Duration::from_secs(4 * 60);

#[derive(Deserialize, Serialize)]
struct OldOrder {
    key: u64,
    payment: OldPayment,
}

#[derive(Deserialize, Serialize)]
enum OldPayment {
    Card,
}

#[derive(Clone, Copy, Deserialize, PartialEq, Serialize)]
struct Order {
    key: u64,
    payment: Payment,
    #[serde(default)]
    discount: u64,
}

#[derive(Clone, Copy, Deserialize, PartialEq, Serialize)]
enum Payment {
    Card,
    Voucher,
}

impl From<OldOrder> for Order {
    fn from(OldOrder { key, payment: OldPayment::Card }: OldOrder) -> Self {
        Self { key, payment: Payment::Card, discount: 0 }
    }
}

impl Order {
    fn of(key: u64) -> Self {
        let payment = if key % 3 == 2 { Payment::Voucher } else { Payment::Card };
        Self { key, payment, discount: if key % 3 == 1 { 20 } else { 0 } }
    }

    /// Whether the old version can say all of it.
    fn is_old(self) -> bool {
        self.payment == Payment::Card && self.discount == 0
    }
}

enum Version {
    Old(Task<Option<OldOrder>, u64>),
    New(Task<Option<Order>, u64>),
}

#[derive(Clone, Copy, PartialEq)]
enum Rollout {
    GoesOn,
    Stalls,
    IsUndone,
}

fn declare<I>(engine: &Engine, node: &Node, concurrency: usize) -> Task<Option<I>, u64>
where
    I: Into<Order> + Serialize + DeserializeOwned + 'static,
{
    let node = node.clone();
    let work = async move |attempt: Attempt, input: Option<I>| {
        let whole = async {
            let order = match input {
                Some(order) => order,
                None => attempt.signal("order", Duration::MAX).await.ok()??,
            };
            work(&node, order.into()).await
        };
        node.on_worker(whole).await.flatten().ok_or("it failed")
    };
    engine.task("task", work).lease(LEASE).concurrency(concurrency).start()
}

async fn work(node: &Node, order: Order) -> Option<u64> {
    let (world, running) = (&node.world, Running::begin(node, order.key));
    let is_whole = order == Order::of(order.key);
    world.note(if is_whole { "read-whole" } else { "dropped-by-leave" }, order.key);
    world.require(is_whole || world.truth(order.key).releases > 0, "a task ran on half an input");
    world.take_time().await;
    if world.is_stormy() && world.below(2) == 0 {
        return None;
    }
    running.succeed();
    Some(order.key)
}

pub async fn play(world: &Arc<World>) {
    use Rollout::*;
    let rollout = [GoesOn, GoesOn, Stalls, Stalls, IsUndone][world.below(5) as usize];
    let is_new = Rc::new(Cell::new(false));
    let starts_new = is_new.clone();
    let fleet = Fleet::start(world, move |engine, node| match starts_new.get() {
        true => Version::New(declare(engine, node, 1)),
        false => Version::Old(declare(engine, node, 2)),
    });
    is_new.set(true);
    fleet.replace(0, LEASE).await;
    let began = Instant::now();
    join_all((0..ORDERS).map(|key| submit(&fleet, Order::of(key)))).await;
    match rollout {
        GoesOn => {
            for place in 1..SERVERS {
                sleep(ms(world.below(4000))).await;
                fleet.replace(place, LEASE).await;
            }
        }
        Stalls => {}
        IsUndone => {
            is_new.set(false);
            fleet.replace(0, LEASE).await;
        }
    }
    fleet.await_calm().await;
    for key in 0..ORDERS {
        if let Seen::Held(_) = fleet.await_seen(&Lookup::new("task", key)).await {
            world.note("held-unread", key);
            let has_no_reader = rollout == IsUndone && !Order::of(key).is_old();
            world.require(has_no_reader, "a task was held though a server could read it");
            let has_waited = began.elapsed() > LEFT_TO_OTHERS_FOR;
            world.require(has_waited, "a task was held with no wait for a reader");
            release(&fleet, key).await;
        }
    }
}

async fn submit(fleet: &Fleet<Version>, order: Order) {
    let (world, key) = (&fleet.world, order.key);
    sleep(ms(world.below(3000))).await;
    let server = fleet.at(usize::from(order.is_old()));
    let submit = async || match &server.tasks {
        Version::Old(task) => give(task, key, OldOrder { key, payment: OldPayment::Card }).await,
        Version::New(task) => give(task, key, order).await,
    };
    world.require(until(submit).await, "a task is never accepted");
    world.accept(key);
}

async fn give<I>(task: &Task<Option<I>, u64>, key: u64, order: I) -> bool
where
    I: Serialize + DeserializeOwned,
{
    if key < FIRST_SIGNALLED {
        return task.submit(key, &Some(order)).await.is_ok();
    }
    task.submit(key, &None).await.is_ok() && task.send(key, "order", &order).await.is_ok()
}

/// A release accepts a dropped field. Nothing makes an old server read a new variant.
async fn release(fleet: &Fleet<Version>, key: u64) {
    let (world, lookup) = (&fleet.world, Lookup::new("task", key));
    if Order::of(key).payment == Payment::Card {
        world.task(key, |it| it.releases += 1);
        let released = fleet.for_staff().engine.release(&lookup).await;
        let has_run = released.is_ok() && fleet.await_seen(&lookup).await.result() == Some(key);
        world.require(has_run, "a release did not accept a dropped field");
    }
}
