//! A step of a move that is skipped, repeated or done early is refused, and nothing runs twice.

use std::time::Duration;

use idempotent_actix::{Idempotency, MemoryStore, OnUnknown, RefusalCode, testing::TestStore};
use idempotent_core::{Engine, Job, Task};
use idempotent_tests::{
    app::{Probe, Server},
    jobs::{all_are, fix_for, guid, run, summary},
    pause,
    postgres::Postgres,
    redis::Redis,
    until,
};

use crate::{basic_routes, tasks::LONG};

const DAY: Duration = Duration::from_hours(24);

/// Each call gives a server that has just started.
#[derive(Default)]
struct Stores {
    old: TestStore,
    new: TestStore,
}

impl Stores {
    fn old(&self) -> Engine {
        Engine::new(self.old.clone())
    }

    fn new_alone(&self) -> Engine {
        Engine::new(self.new.clone())
    }

    fn both(&self) -> Engine {
        self.new_alone().moving_from(self.old())
    }

    fn advance(&self, time: Duration) {
        self.old.advance(time);
        self.new.advance(time);
    }
}

fn counted(engine: &Engine, runs: &'static Probe, concurrency: usize) -> Task<(), ()> {
    let work = async move |_, (): ()| anyhow::Ok(_ = runs.add());
    engine.task("counted", work).ttl(Duration::from_secs(60)).concurrency(concurrency).start()
}

async fn submit_ten(engine: Engine, runs: &'static Probe) {
    let task = counted(&engine, runs, 0);
    for key in 0..10 {
        task.submit(key, &()).await.unwrap();
    }
}

async fn run_ten(engine: Engine, runs: &'static Probe) {
    let task = counted(&engine, runs, 4);
    for key in 0..10 {
        assert_eq!(task.wait(key, LONG).await.unwrap(), Some(()));
    }
    assert!(engine.drain(LONG).await);
}

/// Once a new task has ended, the server has taken all that was due before it.
async fn takes_nothing_else(engine: Engine, runs: &'static Probe, key: u32) {
    let (task, before) = (counted(&engine, runs, 4), runs.count());
    pause(1200).await;
    task.submit(key, &()).await.unwrap();
    assert_eq!(task.wait(key, LONG).await.unwrap(), Some(()));
    assert!(engine.drain(LONG).await);
    assert_eq!(runs.count(), before + 1, "a finished task ran again");
}

#[tokio::test]
async fn a_setting_on_the_old_value_alone_is_refused_by_name() {
    type Set = fn(Idempotency) -> Idempotency;
    let settings: [(&str, Set); 5] = [
        ("`prefix`", |it| it.prefix("shop")),
        ("`encrypt_with`", |it| it.encrypt_with("A".repeat(43).parse().unwrap())),
        ("`caller`", |it| it.caller(|_| 7)),
        ("`ttl`", |it| it.ttl_hours(24)),
        ("`on_unknown`", |it| it.on_unknown(OnUnknown::Hold)),
    ];
    for (name, set) in settings {
        let slipped = Idempotency::memory().moving_from(set(Idempotency::memory()));
        for refusal in [slipped.ping().await.unwrap_err(), slipped.finish_move().await.unwrap_err()]
        {
            assert!(format!("{refusal:?}").contains(name), "{refusal:?}");
        }
        Server::start(slipped.clone(), basic_routes)
            .keyed("/orders", "k")
            .await
            .is("500 not-configured");
        Server::start(set(slipped), basic_routes).keyed("/orders", "k").await.is("201");
    }
}

#[tokio::test]
#[ignore = "needs Redis and PostgreSQL: use tests/run"]
async fn the_new_store_serves_alone_only_after_step_2_and_the_old_only_before() {
    let (redis, postgres) = tokio::join!(Redis::start(), Postgres::start());
    let old = async || Engine::connect(redis.url()).await.unwrap();
    let new = async || Engine::connect(postgres.url()).await.unwrap();
    let (left_behind, too_soon) = (old().await, new().await);
    all_are("ran", &left_behind, 0..50).await;
    let both = new().await.moving_from(old().await);
    all_are("ran", &both, 50..60).await;

    assert!(fix_for(&too_soon, 0).await.contains("`finish_move`"));
    assert_eq!(too_soon.ping().await.unwrap_err().code(), RefusalCode::NotConfigured);
    let task = too_soon.task("task", async |_, (): ()| anyhow::Ok(())).start();
    assert_eq!(task.submit(1, &()).await.unwrap_err().code(), RefusalCode::NotConfigured);

    assert_eq!(both.finish_move().await.unwrap(), 50);
    assert!(fix_for(&left_behind, 60).await.contains("`reopen_old_store`"));
    assert!(left_behind.ping().await.is_err());
    until("the new store serves", async || too_soon.ping().await.is_ok()).await;
    all_are("replayed", &too_soon, 0..60).await;
}

#[tokio::test]
async fn swapped_stores_are_refused_and_stop_no_other_server() {
    let stores = Stores::default();
    all_are("ran", &stores.old(), 0..10).await;
    let swapped = || stores.old().moving_from(stores.new_alone());
    assert!(fix_for(&swapped(), 10).await.contains("swap the two"));
    assert_eq!(swapped().finish_move().await.unwrap_err().code(), RefusalCode::NotConfigured);
    all_are("ran", &stores.old(), 10..20).await;
    all_are("ran", &stores.both(), 20..30).await;
    assert!(fix_for(&swapped(), 30).await.contains("swap the two"));
}

#[tokio::test]
async fn an_early_step_2_brings_over_what_a_server_on_the_old_store_has_accepted() {
    let (stores, runs) = (Stores::default(), &*Box::leak(Box::<Probe>::default()));
    let (old, both) = (stores.old(), stores.both());
    let queue = counted(&old, runs, 0);
    let slow = old.run(Job::new("job", guid(9999)), async |_| {
        pause(4000).await;
        Ok::<u32, ()>(9999)
    });
    let accept_until_refused = async {
        let mut count = 0;
        while summary(&run(&old, count).await) == "ran" && queue.submit(count, &()).await.is_ok() {
            count += 1;
            pause(20).await;
        }
        count
    };
    let (slow, accepted, finished) = tokio::join!(slow, accept_until_refused, both.finish_move());
    assert!(summary(&slow) == "ran" && accepted > 0 && finished.is_ok());

    let new = stores.new_alone();
    all_are("replayed", &new, 0..accepted).await;
    all_are("replayed", &new, 9999..10_000).await;
    let task = counted(&new, runs, 8);
    for key in 0..accepted {
        assert_eq!(task.wait(key, LONG).await.unwrap(), Some(()));
    }
}

#[tokio::test]
async fn after_step_3_nothing_comes_back_from_the_old_store() {
    let (stores, runs) = (Stores::default(), &*Box::leak(Box::<Probe>::default()));
    submit_ten(stores.old(), runs).await;
    stores.both().finish_move().await.unwrap();
    run_ten(stores.new_alone(), runs).await;
    stores.advance(DAY / 2);

    assert_eq!(stores.both().finish_move().await.unwrap(), 0);
    takes_nothing_else(stores.both(), runs, 10).await;
    takes_nothing_else(stores.new_alone(), runs, 11).await;
    assert!(format!("{:?}", stores.both().reopen_old_store().await).contains("the other way"));

    let unrelated = Engine::new(MemoryStore::new());
    all_are("ran", &unrelated, 0..1).await;
    assert!(fix_for(&stores.new_alone().moving_from(unrelated), 0).await.contains("another move"));
}

#[tokio::test]
async fn a_second_try_drops_what_ended_during_the_rollback() {
    for runs_tasks_before_step_2 in [true, false] {
        let (stores, runs) = (Stores::default(), &*Box::leak(Box::<Probe>::default()));
        submit_ten(stores.both(), runs).await;
        run_ten(stores.old(), runs).await;
        stores.advance(DAY / 2);

        if runs_tasks_before_step_2 {
            takes_nothing_else(stores.both(), runs, 10).await;
        }
        stores.both().finish_move().await.unwrap();
        takes_nothing_else(stores.new_alone(), runs, 11).await;
    }
}

#[tokio::test]
async fn a_second_try_after_a_day_needs_an_empty_store() {
    let stores = Stores::default();
    all_are("ran", &stores.both(), 0..1).await;
    stores.advance(2 * DAY);
    all_are("ran", &stores.old(), 1..2).await;
    assert!(fix_for(&stores.both(), 2).await.contains("empty it"));
    all_are("replayed", &Engine::new(MemoryStore::new()).moving_from(stores.old()), 1..2).await;
}

#[tokio::test]
async fn a_move_is_rolled_back_after_step_2_and_made_the_other_way_after_step_3() {
    let stores = Stores::default();
    let both = stores.both();
    all_are("ran", &both, 0..10).await;
    both.finish_move().await.unwrap();
    all_are("ran", &both, 10..20).await;
    both.reopen_old_store().await.unwrap();
    all_are("replayed", &stores.old(), 0..20).await;
    all_are("ran", &stores.old(), 20..30).await;
    assert!(fix_for(&stores.new_alone(), 20).await.contains("`finish_move`"));

    assert_eq!(both.finish_move().await.unwrap(), 10);
    all_are("ran", &stores.new_alone(), 30..40).await;
    assert!(
        fix_for(&stores.old().moving_from(stores.new_alone()), 40).await.contains("empty that")
    );
    let emptied = MemoryStore::new();
    Engine::new(emptied.clone()).moving_from(stores.new_alone()).finish_move().await.unwrap();
    all_are("replayed", &Engine::new(emptied), 0..40).await;
}
