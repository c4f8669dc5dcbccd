//! The real engine on several nodes in virtual time, under seeded faults.
//!
//! `SEEDS=n` runs that many seeds, and `SEED=n` starts from that one.

mod history;
mod network;
mod service;
mod tasks;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use idempotent_core::RefusalCode;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use self::{
    history::{End, History},
    network::World,
    service::{Ask, Reply, Service},
};

const LEASE: Duration = Duration::from_secs(3);
const STORM: Duration = Duration::from_secs(15);
const WORKS: [&str; 2] = ["pay", "ship"];

fn ms(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Mode {
    Rerun,
    Hold,
    Recover,
    /// Half-way through a deploy from `rerun` to `hold`.
    Mixed,
}

/// Which stores the servers have. Two neighbouring stages serve side by side.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Stage {
    Old,
    Both,
    New,
}

/// A protection to take out, to show that the checks notice.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Removed {
    Nothing,
    Fencing,
    Renewal,
}

#[derive(Clone, Copy, Debug)]
struct Plan {
    mode: Mode,
    /// Whether a live owner may be frozen or cut off for longer than its lease.
    harsh: bool,
    steps: bool,
    business_keys: bool,
    removed: Removed,
    stages: [Stage; 2],
}

type Services = Arc<Mutex<Vec<Service>>>;

async fn client(world: Arc<World>, services: Services) {
    let ask = Ask {
        work: WORKS[world.below(2) as usize],
        key: if world.plan.business_keys { world.below(3) } else { 0 },
        variant: [0, 0, 0, 0, 0, 0, 1, 2][world.below(8) as usize],
    };
    for _ in 0..4 {
        sleep(ms(world.below(4000))).await;
        let service = services.lock()[world.below(3) as usize].clone();
        // The client may give up on a reply, and the service goes on without it.
        let served = tokio::spawn(async move { service.serve(ask).await });
        if let Ok(reply) = tokio::time::timeout(ms(world.below(3000)), served).await {
            reply.unwrap();
        }
    }
}

async fn storm(world: &Arc<World>, services: &Services) {
    let crashes = world.below(3) > 0;
    for process in 3.. {
        sleep(ms(world.below(2500))).await;
        if Instant::now() >= world.storm_ends {
            return;
        }
        let service = &mut services.lock()[world.below(3) as usize];
        match world.below(4) {
            0 if crashes => {
                service.node.crash();
                world.history.lock().crash(service.process);
                let dead = std::mem::replace(service, Service::in_turn(world, process));
                // Its polls reach no store, and only cost time.
                tokio::spawn(async move { dead.engine.drain(ms(0)).await });
            }
            1 => service.node.cut_off(),
            2 => service.node.block_worker(),
            _ => service.node.pause(),
        }
    }
}

/// In the calm, every key must have a final answer, and every piece of work a result or a hold.
async fn settle(world: &World, service: &Service) {
    use RefusalCode::*;
    for work in WORKS {
        let mut is_settled = false;
        for key in 0..if world.plan.business_keys { 6 } else { 1 } {
            // The keys from 3 on are new, and each tries one variant.
            for variant in (0..3).filter(|&variant| key < 3 || u64::from(variant) == key - 3) {
                let ask = Ask { work, key, variant };
                let (mut asker, mut reply) = service.serve(ask).await;
                if reply == Reply::Ran(End::Succeeded) {
                    (asker, reply) = service.serve(ask).await;
                }
                let mut history = world.history.lock();
                match reply {
                    Reply::Replayed => {}
                    // A save that keeps failing while renewals land is made without its body.
                    Reply::Refused(ResponseUnavailable) if world.plan.harsh => {}
                    Reply::Refused(OutcomeUnknown) => history.stays_held(&asker),
                    Reply::Refused(RequestMismatch | CallerMismatch | BusinessKeyConflict) => {
                        continue;
                    }
                    _ => history.require(false, "a key has no final state"),
                }
                is_settled = true;
            }
        }
        world.history.lock().require(is_settled, "every request is refused");
    }
}

fn simulate(seed: u64, removed: Removed) -> (Plan, History) {
    use Stage::*;
    let mut random = fastrand::Rng::with_seed(seed);
    let plan = Plan {
        mode: [Mode::Rerun, Mode::Hold, Mode::Recover, Mode::Mixed][random.usize(..4)],
        harsh: random.bool(),
        steps: random.bool(),
        business_keys: random.bool(),
        removed,
        stages: [[Old, Old], [Old, Old], [Old, Both], [Both, New]][random.usize(..4)],
    };
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.enable_time().start_paused(true).build_local(Default::default()).unwrap();
    let world = runtime.block_on(async {
        let world = Arc::new(World::new(plan, random, STORM));
        let services = Arc::new(Mutex::new((0..3).map(|n| Service::in_turn(&world, n)).collect()));
        let clients = [(); 6].map(|()| tokio::spawn(client(world.clone(), services.clone())));
        for _ in 0..4 {
            tokio::spawn(tasks::client(world.clone(), services.clone()));
        }
        storm(&world, &services).await;
        for client in clients {
            client.await.unwrap();
        }
        let mut last = Service::start(&world, 1001, plan.stages[1]);
        sleep(20 * LEASE).await;
        // The first deploy is rolled back, or the move goes on.
        if plan.stages == [Old, Both] && seed.is_multiple_of(2) {
            last = Service::start(&world, 1004, Old);
        } else if plan.stages == [Old, Both] {
            services.lock().iter().for_each(|service| service.node.crash());
            last.engine.finish_move().await.unwrap();
            last = Service::start(&world, 1004, New);
        }
        tasks::settle(&world, &last).await;
        settle(&world, &last).await;
        world
    });
    drop(runtime);
    // With `metrics`, the gauges let go of their engines on another thread.
    let ended = std::time::Instant::now();
    while Arc::strong_count(&world) > 1 {
        assert!(ended.elapsed() < Duration::from_secs(60), "an engine outlived its runtime");
        std::thread::yield_now();
    }
    (plan, Arc::into_inner(world).unwrap().history.into_inner())
}

/// Seeds that meet a rare race during a move.
const RARE: [u64; 11] =
    [42448, 139737, 171507, 265679, 299909, 300973, 308981, 350367, 366481, 504761, 574450];

#[test]
fn the_guarantees_hold_for_every_seed() {
    let setting =
        |name, default: u64| std::env::var(name).map_or(default, |it| it.parse().unwrap());
    let (first, count) = (setting("SEED", 0), setting("SEEDS", 500));
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    let totals = Mutex::new(BTreeMap::<_, u64>::new());
    let check = |seed| {
        let again = format!("SEED={seed} SEEDS=1 cargo test -p idempotent-simulation");
        let (plan, history) = std::panic::catch_unwind(|| simulate(seed, Removed::Nothing))
            .unwrap_or_else(|_| panic!("seed {seed} panicked. Again: {again}"));
        if let Some(rule) = history.broken {
            panic!("seed {seed}: {rule}. Again: {again}\n{plan:?}\n{:?}", history.events);
        }
        let mut totals = totals.lock();
        for (_, what, _) in history.events {
            *totals.entry(what).or_default() += 1;
        }
    };
    std::thread::scope(|scope| {
        for thread in 0..threads as u64 {
            scope.spawn(move || (first + thread..first + count).step_by(threads).for_each(check));
        }
    });
    RARE.into_iter().filter(|_| first == 0).for_each(check);
    let totals = totals.into_inner();
    println!("{count} seeds: {totals:?}");
    for what in [
        "replay",
        "crash",
        "blocked",
        "outcome-unknown",
        "business-key-conflict",
        "verify",
        "parked",
    ] {
        assert!(count < 100 || totals.contains_key(what), "no seed had {what}");
    }
}

#[test]
fn a_seed_always_gives_the_same_history() {
    for seed in 0..20 {
        // The checks in the calm read the index, whose order is random.
        let is_early = |event: &(u128, _, _)| event.0 < 60_000;
        let events = || {
            Vec::from_iter(simulate(seed, Removed::Nothing).1.events.into_iter().filter(is_early))
        };
        assert_eq!(events(), events());
    }
}

#[test]
fn it_fails_without_fencing_and_without_renewal() {
    for (removed, rule) in [
        (Removed::Fencing, "a stored result was overwritten or deleted"),
        (Removed::Renewal, "two runs at a time"),
    ] {
        let breaks_it = |seed| simulate(seed, removed).1.broken == Some(rule);
        assert!((0..200).any(breaks_it), "no seed finds that {removed:?} is missing");
    }
}
