//! A deploy puts a long wait before a charge that is in doubt.

use std::{cell::Cell, collections::HashMap, rc::Rc, sync::Arc, time::Duration};

use futures::future::join_all;
use idempotent_core::{Attempt, Engine, Lookup, Task};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use crate::{
    LEASE,
    fleet::{Fleet, SERVERS, Seen},
    ms,
    network::Node,
    world::World,
};

const ORDERS: u64 = 4;
const RETRY_FOR: Duration = Duration::from_secs(60);
/// For how long the provider remembers a key. A write that is held up stops a task's clock.
const REMEMBERED_FOR: Duration = Duration::from_secs(90);
const NEW_WAIT: Duration = Duration::from_secs(120);

/// By order: when its charge was first tried.
type FirstTries = Arc<Mutex<HashMap<u64, Instant>>>;

fn declare(engine: &Engine, node: &Node, is_new: bool, tries: &FirstTries) -> Task<u64, u64> {
    let (node, tries) = (node.clone(), tries.clone());
    let work = async move |attempt: Attempt, key| {
        let order = async {
            if is_new {
                attempt.sleep("notice", NEW_WAIT).await?;
            }
            attempt.step("charge", charge(&node.world, &tries, key)).await
        };
        node.on_worker(order).await.unwrap_or(Err(anyhow::anyhow!("its server is gone")))
    };
    engine.task("task", work).lease(LEASE).retry_for(RETRY_FOR).start()
}

async fn charge(world: &World, tries: &FirstTries, key: u64) -> anyhow::Result<u64> {
    let first_try = *tries.lock().entry(key).or_insert_with(Instant::now);
    world.require(first_try.elapsed() < REMEMBERED_FOR, "a forgotten key was charged again");
    sleep(ms(world.below(200))).await;
    anyhow::ensure!(!world.is_stormy(), "the reply was lost");
    Ok(key)
}

pub async fn play(world: &Arc<World>) {
    let (tries, is_new) = (FirstTries::default(), Rc::new(Cell::new(false)));
    let (own_tries, starts_new) = (tries.clone(), is_new.clone());
    let fleet = Fleet::start(world, move |engine, node| {
        declare(engine, node, starts_new.get(), &own_tries)
    });
    join_all((0..ORDERS / 2).map(|key| fleet.submit(key, |task| task))).await;
    sleep(ms(world.below(4000))).await;
    is_new.set(true);
    for place in 0..SERVERS {
        fleet.replace(place, 10 * LEASE).await;
    }
    join_all((ORDERS / 2..ORDERS).map(|key| fleet.submit(key, |task| task))).await;
    fleet.await_calm().await;
    for key in 0..ORDERS {
        if let Seen::Held(_) = fleet.await_seen(&Lookup::new("task", key)).await {
            world.note("held-in-doubt", key);
            world.require(tries.lock().contains_key(&key), "a wait held a task with no doubt");
        }
    }
}
