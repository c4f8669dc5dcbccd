//! What one thread or one key does is no matter to the others.

use std::{cell::Cell, time::Duration};

use futures::future::join_all;
use idempotent_core::{Engine, Job, PostgresStore};
use idempotent_tests::{
    jobs::{all_are, each_runs_once, run, summary},
    pause,
    postgres::Postgres,
    proxy::Proxy,
    until,
};
use sqlx::{Executor, PgPool};
use tokio::{runtime::Builder, task::spawn_blocking};

#[tokio::test]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn runtimes_that_ran_a_job_and_then_idle_hold_nothing() {
    let postgres = Postgres::start().await;
    let store = postgres.store(10).await;
    let (engine, mut idle) = (Engine::new(store.clone()), Vec::new());
    for key in 0..5 {
        let engine = engine.clone();
        let on_its_own = spawn_blocking(move || {
            let runtime = Builder::new_current_thread().enable_all().build().unwrap();
            assert_eq!(summary(&runtime.block_on(run(&engine, key))), "ran");
            runtime.block_on(engine.count_held()).unwrap();
            runtime.block_on(engine.ping()).unwrap();
            runtime
        });
        idle.push(on_its_own.await.unwrap());
    }
    each_runs_once(&engine, &Engine::new(postgres.store(2).await), 10..40).await;
    engine.ping().await.unwrap();
    assert_eq!(engine.count_held().await.unwrap(), 0);
    store.purge(10).await.unwrap();
    idle.into_iter().for_each(|runtime| runtime.shutdown_background());
}

#[tokio::test]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn an_idle_store_sends_nothing() {
    let postgres = Postgres::start().await;
    postgres.store(1).await;
    let proxy = Proxy::to(postgres.port).await;
    let pool = PgPool::connect_lazy(&Postgres::url_at(proxy.port)).unwrap();
    let engine = Engine::new(PostgresStore::new(pool));
    let job = Job::new("job", 0).lease(Duration::from_secs(1));
    assert_eq!(summary(&engine.run(job, async |_| anyhow::Ok(())).await), "ran");
    pause(1000).await;
    proxy.take_sent();
    pause(2000).await;
    assert_eq!(proxy.take_sent().len(), 0);
}

#[tokio::test]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn saves_of_locked_rows_hold_up_no_other_key() {
    let postgres = Postgres::start().await;
    let (admin, other) = (postgres.pool(1).await, Engine::new(postgres.store(2).await));
    let engine = Engine::new(postgres.store(4).await).store_timeout(Duration::from_secs(30));
    let (started, ended, is_locked) = (Cell::new(0), Cell::new(0), Cell::new(false));
    let work = async |_| {
        started.set(started.get() + 1);
        until("its row is locked", async || is_locked.get()).await;
        ended.set(ended.get() + 1);
        anyhow::Ok(())
    };
    let job = async |key| summary(&engine.run(Job::new("locked", key), work).await);
    let others = async {
        until("all have started", async || started.get() == 8).await;
        let mut lock = admin.begin().await.unwrap();
        lock.execute("SELECT FROM idempotent_records FOR UPDATE").await.unwrap();
        is_locked.set(true);
        until("all have ended", async || ended.get() == 8).await;
        each_runs_once(&engine.clone().store_timeout(Duration::from_secs(2)), &other, 0..30).await;
        lock.commit().await.unwrap();
    };
    assert_eq!(tokio::join!(join_all((0..8).map(job)), others).0, ["ran"; 8]);
    assert_eq!(join_all((0..8).map(job)).await, ["replayed"; 8]);
}

#[tokio::test]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn claims_of_rows_in_an_open_transaction_hold_up_no_other_key() {
    let postgres = Postgres::start().await;
    let admin = postgres.pool(1).await;
    let engine = Engine::new(postgres.store(4).await);
    let patient = engine.clone().store_timeout(Duration::from_secs(30));
    all_are("ran", &engine, 0..4).await;
    admin.execute("CREATE TABLE copied AS TABLE idempotent_records").await.unwrap();
    for (before, uncommitted, keys) in [
        (
            "UPDATE idempotent_records SET expires_at = now()",
            "SELECT FROM idempotent_records FOR UPDATE",
            100..130,
        ),
        ("TRUNCATE idempotent_records", "INSERT INTO idempotent_records TABLE copied", 200..230),
    ] {
        admin.execute(before).await.unwrap();
        let mut open = admin.begin().await.unwrap();
        open.execute(uncommitted).await.unwrap();
        let others = async {
            all_are("ran", &engine, keys).await;
            open.rollback().await.unwrap();
        };
        tokio::join!(all_are("ran", &patient, 0..4), others);
    }
}
