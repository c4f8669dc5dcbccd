//! More work at once than PostgreSQL can take in time. `BURST_JOBS` sets how much.
//!
//! The runtime has several threads, or the jobs would starve the proxy.

use std::{cell::Cell, time::Duration};

use futures::future::join_all;
use idempotent_core::{Engine, Job, PostgresStore};
use idempotent_tests::{
    jobs::{all_are, each_runs_once, summary},
    pause,
    postgres::Postgres,
    proxy::Proxy,
    scale, until,
};
use sqlx::postgres::PgPoolOptions;
use tokio::sync::watch;

/// The store's own connections, beside a pool of ten.
const CONNECTIONS: usize = 10;

/// A warm store, whose connections take 40 ms to open.
async fn start() -> (Postgres, Proxy, Engine) {
    let postgres = Postgres::start().await;
    postgres.store(1).await;
    let proxy = Proxy::to(postgres.port).await;
    let pool = PgPoolOptions::new().max_connections(10).after_connect(|_, _| {
        Box::pin(async {
            pause(40).await;
            Ok(())
        })
    });
    let pool = pool.connect_lazy(&Postgres::url_at(proxy.port)).unwrap();
    let engine = Engine::new(PostgresStore::new(pool));
    all_are("ran", &engine, 0..60).await;
    (postgres, proxy, engine)
}

fn jobs() -> u64 {
    scale("BURST_JOBS", 8000)
}

async fn all_are_saved(postgres: &Postgres, engine: &Engine, outcomes: &[&str]) {
    assert!(outcomes.iter().all(|it| ["ran", "store-unavailable"].contains(it)));
    let ran = outcomes.iter().filter(|it| **it == "ran").count();
    assert!(ran > 0);
    let admin = postgres.pool(1).await;
    let finished = "SELECT count(*) FROM idempotent_records WHERE get_byte(record, 13) = 3";
    let finished = || sqlx::query_scalar::<_, i64>(finished).fetch_one(&admin);
    until("all are saved", async || finished().await.unwrap() == 60 + ran as i64).await;
    println!("{ran} of {} ran, and are saved", outcomes.len());
    each_runs_once(engine, &Engine::new(postgres.store(2).await), 100..130).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn a_burst_is_saved_or_refused_and_costs_no_connection() {
    let (postgres, proxy, engine) = start().await;
    let work = async |_| {
        pause(100).await;
        anyhow::Ok(())
    };
    let job = async |key| summary(&engine.run(Job::new("burst", key), work).await);
    let outcomes = join_all((0..jobs()).map(job)).await;
    all_are_saved(&postgres, &engine, &outcomes).await;
    assert!(proxy.connections() <= CONNECTIONS, "{} connections", proxy.connections());
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn work_that_ends_during_an_outage_is_saved_after_it() {
    let (postgres, proxy, engine) = start().await;
    let (decided, is_down) = (Cell::new(0), watch::Sender::new(false));
    let work = async |_| {
        decided.set(decided.get() + 1);
        is_down.subscribe().wait_for(|it| *it).await.map(drop)
    };
    let job = async |key| {
        let job = Job::new("burst", key).lease(Duration::from_secs(60));
        let outcome = summary(&engine.run(job, work).await);
        decided.set(decided.get() + u64::from(outcome != "ran"));
        outcome
    };
    let outage = async {
        until("each has begun or is refused", async || decided.get() == jobs()).await;
        proxy.set_down(true);
        is_down.send_replace(true);
        pause(5000).await;
        proxy.set_down(false);
        proxy.connections()
    };
    let (outcomes, before) = tokio::join!(join_all((0..jobs()).map(job)), outage);
    all_are_saved(&postgres, &engine, &outcomes).await;
    let opened = proxy.connections() - before;
    assert!(opened <= 2 * CONNECTIONS, "{opened} connections");
}
