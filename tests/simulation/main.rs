//! The real engine on several nodes in virtual time, under seeded faults.
//!
//! `SEEDS=n` runs that many seeds, and `SEED=n` starts from that one. Each plays the storm, and
//! some also another story. With `STORY=name`, each plays only that one.

mod fleet;
mod history;
mod ledger;
mod network;
mod plan;
mod service;
mod stories;
mod tasks;
mod world;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use idempotent_core::adapter::on_this_runtime;
use idempotent_core::{Engine, MemoryStore};
use parking_lot::Mutex;

use self::{
    history::History,
    plan::{Plan, Removed, Stage},
    stories::Story,
    world::World,
};

const LEASE: Duration = Duration::from_secs(3);

fn ms(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

/// The old store and the new. Step 3 of a move can begin only after step 2.
async fn stores_for(plan: &Plan) -> [MemoryStore; 2] {
    let stores = <[MemoryStore; 2]>::default();
    if plan.stages[1] == Stage::New {
        let [old, new] = stores.clone().map(Engine::new);
        on_this_runtime(new.moving_from(old)).finish_move().await.unwrap();
    }
    stores
}

fn simulate(seed: u64, story: Story, removed: Removed) -> (Plan, History) {
    let mut random = fastrand::Rng::with_seed(seed);
    let plan = Plan::draw(seed, story, removed, &mut random);
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.enable_time().start_paused(true).build_local(Default::default()).unwrap();
    let (world, history) = runtime.block_on(async {
        let world = Arc::new(World::new(plan, random, stores_for(&plan).await));
        story.play(&world).await;
        // Work that is dropped with the runtime is no part of it.
        let history = std::mem::replace(&mut *world.history.lock(), History::new(plan));
        (world, history)
    });
    drop(runtime);
    // With `metrics`, the gauges let go of their engines on another thread.
    let ended = std::time::Instant::now();
    while Arc::strong_count(&world) > 1 {
        assert!(ended.elapsed() < Duration::from_secs(60), "an engine outlived its runtime");
        std::thread::yield_now();
    }
    (plan, history)
}

/// Seeds that meet a rare race during a move.
const RARE: [u64; 11] =
    [42448, 139737, 171507, 265679, 299909, 300973, 308981, 350367, 366481, 504761, 574450];

/// Seeds in which a person resolves a task before its first attempt, which few do.
const RESOLVED_UNTRIED: [u64; 2] = [1, 4];

/// Seeds in which a deploy is undone, so that no server reads a new field.
const UNDONE: [u64; 2] = [3, 8];

const DEFAULT_SEEDS: u64 = 208;
/// One seed in this many plays a second story.
const STORY_EVERY: u64 = 2;

fn stories_of(seed: u64) -> Vec<Story> {
    let others = &Story::ALL[1..];
    let other = others[(seed / STORY_EVERY) as usize % others.len()];
    if seed.is_multiple_of(STORY_EVERY) { vec![Story::Storm, other] } else { vec![Story::Storm] }
}

#[test]
fn the_guarantees_hold_for_every_seed() {
    let setting =
        |name, default: u64| std::env::var(name).map_or(default, |it| it.parse().unwrap());
    let (first, count) = (setting("SEED", 0), setting("SEEDS", DEFAULT_SEEDS));
    let only = std::env::var("STORY").ok().map(|name| Story::named(&name));
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    let totals = Mutex::new(BTreeMap::<_, u64>::new());
    let failures = Mutex::new(BTreeMap::<_, Vec<u64>>::new());
    let check = |seed, story: Story| {
        let again =
            format!("STORY={story:?} SEED={seed} SEEDS=1 cargo test -p idempotent-simulation");
        let (plan, history) = std::panic::catch_unwind(|| simulate(seed, story, Removed::Nothing))
            .unwrap_or_else(|_| panic!("seed {seed} panicked. Again: {again}"));
        if let Some(rule) = history.broken {
            let mut failures = failures.lock();
            let seeds = failures.entry((story, rule)).or_default();
            if seeds.is_empty() {
                println!("seed {seed}: {rule}. Again: {again}\n{plan:?}\n{:?}", history.events);
            }
            seeds.push(seed);
        }
        let mut totals = totals.lock();
        for (_, what, _) in history.events {
            *totals.entry(what).or_default() += 1;
        }
    };
    let play = |seed| {
        for story in only.map_or_else(|| stories_of(seed), |story| vec![story]) {
            check(seed, story);
        }
    };
    std::thread::scope(|scope| {
        for thread in 0..threads as u64 {
            scope.spawn(move || (first + thread..first + count).step_by(threads).for_each(play));
        }
    });
    if first == 0 && only.is_none() {
        RARE.into_iter().for_each(|seed| check(seed, Story::Storm));
        RESOLVED_UNTRIED.into_iter().for_each(|seed| check(seed, Story::People));
        UNDONE.into_iter().for_each(|seed| check(seed, Story::Versions));
    }
    let (totals, failures) = (totals.into_inner(), failures.into_inner());
    println!("{count} seeds: {totals:?}");
    for ((story, rule), seeds) in &failures {
        let some = &seeds[..seeds.len().min(8)];
        println!("broken in {story:?}: {rule} ({} seeds, such as {some:?})", seeds.len());
    }
    assert!(failures.is_empty(), "a guarantee is broken");
    for story in Story::ALL.into_iter().filter(|&story| only.is_none_or(|only| only == story)) {
        for what in story.must_meet() {
            assert!(count < DEFAULT_SEEDS || totals.contains_key(what), "no seed had {what}");
        }
    }
}

#[test]
fn a_seed_always_gives_the_same_history() {
    for story in Story::ALL {
        for seed in 0..if story == Story::Storm { 20 } else { 2 } {
            // The checks in the calm read the index, whose order is random.
            let is_early = |event: &(u128, _, _)| event.0 < 60_000;
            let events = || {
                let (_, history) = simulate(seed, story, Removed::Nothing);
                Vec::from_iter(history.events.into_iter().filter(is_early))
            };
            assert_eq!(events(), events(), "seed {seed} of {story:?}");
        }
    }
}

#[test]
fn it_fails_without_fencing_and_without_renewal() {
    for (removed, rule) in [
        (Removed::Fencing, "a stored result was overwritten or deleted"),
        (Removed::Renewal, "two runs at a time"),
    ] {
        let breaks_it = |seed| simulate(seed, Story::Storm, removed).1.broken == Some(rule);
        assert!((0..200).any(breaks_it), "no seed finds that {removed:?} is missing");
    }
}
