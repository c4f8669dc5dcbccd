//! Parents submit children and wait for them. There are more parents than places, and some are
//! held until their child's TTL is over.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use futures::future::join_all;
use idempotent_core::{Attempt, Disposition, Engine, Lookup, Task};
use tokio::time::sleep;

use crate::{
    LEASE,
    fleet::{Fleet, Seen},
    ledger::Running,
    network::Node,
    world::World,
};

const PARENTS: u64 = 6;
/// The parents below this have a child of another name, with a short TTL, and are held once.
const HELD_ONCE: u64 = 2;
const FIRST_CHILD: u64 = 100;
const SHORT_TTL: Duration = Duration::from_secs(10);
const LONG_WAIT: Duration = Duration::from_secs(3600);

struct Tasks {
    task: Task<u64, u64>,
    brief: Task<u64, u64>,
}

/// The work needs the handles that own it, so it has only a weak reference to them.
type Handles = Arc<OnceLock<Tasks>>;

fn declare(engine: &Engine, node: &Node) -> Handles {
    let handles = Handles::default();
    let builder = |name| {
        let (node, handles) = (node.clone(), Arc::downgrade(&handles));
        let work = async move |attempt: Attempt, key| {
            let handles = handles.upgrade().ok_or("its server is gone")?;
            let work = work(&node, handles.get().unwrap(), attempt, key);
            node.on_worker(work).await.flatten().ok_or("it failed")
        };
        engine.task(name, work).lease(LEASE).concurrency(1)
    };
    let (task, brief) = (builder("task").start(), builder("brief").ttl(SHORT_TTL).start());
    handles.get_or_init(|| Tasks { task, brief });
    handles
}

async fn work(node: &Node, tasks: &Tasks, attempt: Attempt, key: u64) -> Option<u64> {
    let (world, running) = (&node.world, Running::begin(node, key));
    world.take_time().await;
    if key < FIRST_CHILD {
        let (task, child) =
            (if key < HELD_ONCE { &tasks.brief } else { &tasks.task }, FIRST_CHILD + key);
        let name =
            if key.is_multiple_of(2) { attempt.derived_key("child") } else { child.to_string() };
        task.submit(&name, &child).await.ok()?;
        let result = task.wait(&name, LONG_WAIT).await.ok()?;
        world.require(result == Some(child), "a parent did not get its child's result");
    }
    if key < HELD_ONCE && world.truth(key).releases == 0 {
        attempt.overrule(Disposition::Hold);
        return None;
    }
    running.succeed();
    Some(key)
}

pub async fn play(world: &Arc<World>) {
    let fleet = Fleet::start(world, declare);
    join_all((0..PARENTS).map(|key| fleet.submit(key, |it| &it.get().unwrap().task))).await;
    fleet.await_calm().await;
    join_all((0..PARENTS).map(|key| see_through(&fleet, key))).await;
}

async fn see_through(fleet: &Fleet<Handles>, key: u64) {
    let (world, lookup) = (&fleet.world, Lookup::new("task", key));
    let mut seen = fleet.await_seen(&lookup).await;
    if key < HELD_ONCE && matches!(seen, Seen::Held(_)) {
        sleep(2 * SHORT_TTL).await;
        world.note("parent-released", key);
        world.task(key, |it| it.releases += 1);
        fleet.for_staff().engine.release(&lookup).await.unwrap();
        seen = fleet.await_seen(&lookup).await;
    }
    world.require(seen.result() == Some(key), "a parent did not finish");
}
