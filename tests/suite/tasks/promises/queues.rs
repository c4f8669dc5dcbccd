//! The order and the count of what is due.

use std::{sync::Arc, time::Duration};

use idempotent_actix::{Idempotency, MemoryStore};
use idempotent_core::{Engine, adapter::Desk};
use idempotent_tests::{app::Probe, pause, postgres::Postgres, proxy::Proxy, until};
use parking_lot::Mutex;

use super::{LONG, double, durable_redis};

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn new_submits_do_not_overtake_a_backlog() {
    const BACKLOG: u32 = 10;
    let redis = durable_redis().await;
    let submitter = redis.idempotency().task("queued", double).concurrency(0).start();
    for key in 0..BACKLOG {
        submitter.submit(key, &key).await.unwrap();
    }
    // While the server asks what is due, its place is free.
    let proxy = Proxy::to(redis.port).await;
    proxy.delay_replies(20);
    let begun = Arc::new(Mutex::new(Vec::new()));
    let noted = begun.clone();
    let work = async move |_, key: u32| {
        noted.lock().push(key);
        anyhow::Ok(key)
    };
    let idempotency = Idempotency::redis(proxy.url()).unwrap();
    let task = idempotency.task("queued", work).concurrency(1).start();
    until("the first begins", async || !begun.lock().is_empty()).await;
    let submits = (0..100).map(async |number| {
        pause(10 * u64::from(number)).await;
        task.submit(BACKLOG + number, &(BACKLOG + number)).await
    });
    futures::future::try_join_all(submits).await.unwrap();
    until("as many have begun as were waiting", async || begun.lock().len() >= BACKLOG as usize)
        .await;
    assert!(idempotency.drain(LONG).await);
    let order = begun.lock().clone();
    assert!(order[..BACKLOG as usize].iter().all(|key| *key < BACKLOG), "{order:?}");
}

async fn counts_only_the_one_that_waits(engine: Engine) {
    let gate = Arc::<Probe>::default();
    let inside = gate.clone();
    let work = async move |_, _: ()| anyhow::Ok(inside.add_and_wait().await);
    let task = engine.task("gated", work).concurrency(2).lease(Duration::from_secs(3)).start();
    for key in 0..3 {
        task.submit(key, &()).await.unwrap();
    }
    gate.reaches(2).await;
    // A slow first poll may take the third, and so put it off for one lease.
    pause(1000).await;
    until("one is due", async || Desk::of(&engine).tasks_due().await.unwrap() == 1).await;
    for second in 1..=6 {
        pause(1000).await;
        assert_eq!(Desk::of(&engine).tasks_due().await.unwrap(), 1, "after {second} s");
    }
    gate.open_gate();
    until("none is due", async || Desk::of(&engine).tasks_due().await.unwrap() == 0).await;
}

#[tokio::test]
async fn a_running_task_is_not_due() {
    counts_only_the_one_that_waits(Engine::new(MemoryStore::new())).await;
}

#[tokio::test]
#[ignore = "needs Redis and PostgreSQL: use tests/run"]
async fn a_running_task_is_not_due_on_any_shared_store() {
    let (redis, postgres) = tokio::join!(durable_redis(), Postgres::start());
    let on = async |address: String| {
        counts_only_the_one_that_waits(Engine::connect(address).await.unwrap()).await
    };
    tokio::join!(on(redis.url()), on(postgres.url()));
}
