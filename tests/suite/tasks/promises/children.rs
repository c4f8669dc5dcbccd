//! A child's result is kept for as long as its parent may ask for it again.

use std::{sync::Arc, time::Duration};

use actix_web::{HttpResponse, Result, post, web};
use anyhow::ensure;
use idempotent_actix::{
    Idempotency, Job, KeyState, Lookup, OnUnknown, Outcome, Task, idempotent, testing::TestStore,
};
use idempotent_tests::{
    app::{Probe, Runs, Server},
    jobs::summary,
    pause,
    postgres::Postgres,
    until,
};

use super::{LONG, MINUTE, durable_redis, once_held, state};

const DAY: Duration = Duration::from_secs(24 * 3600);

/// Its result is the number of its run.
fn child(idempotency: &Idempotency, ttl: Duration) -> Task<(), usize> {
    let runs = Arc::<Probe>::default();
    idempotency.task("child", async move |_, _: ()| anyhow::Ok(runs.add())).ttl(ttl).start()
}

async fn ask_and_fail_once(child: &Task<(), usize>, runs: &Probe) -> anyhow::Result<Option<usize>> {
    child.submit(1, &()).await?;
    let run = child.wait(1, LONG).await?;
    ensure!(runs.add() > 1, "the first attempt fails");
    Ok(run)
}

/// `outlast` lets more than `ttl` go by.
async fn outlives_its_ttl(idempotency: Idempotency, ttl: Duration, outlast: impl AsyncFn()) {
    let child = child(&idempotency, ttl);
    let runs = Probe::default();
    let work = async move |_, _: ()| ask_and_fail_once(&child, &runs).await;
    let parent = idempotency.task("parent", work).attempts(1).start();
    parent.submit(1, &()).await.unwrap();
    let entry = once_held(&idempotency, "parent", 1).await;
    outlast().await;
    assert!(idempotency.release(&entry.lookup()).await.unwrap());
    assert_eq!(parent.wait(1, LONG).await.unwrap(), Some(Some(1)));
}

/// A parent that was unfinished is looked at again each minute.
async fn child_is_deleted(store: &TestStore) {
    let idempotency = Idempotency::new(store.clone());
    until("the child is deleted", async || {
        store.advance(MINUTE);
        state(&idempotency, "child", 1).await.is_none()
    })
    .await;
}

#[tokio::test]
async fn a_parent_that_is_released_weeks_later_finds_its_childs_result() {
    let store = TestStore::new();
    let outlast = async || {
        store.advance(20 * DAY);
        pause(1500).await;
    };
    outlives_its_ttl(Idempotency::new(store.clone()), DAY, outlast).await;
    child_is_deleted(&store).await;
}

#[tokio::test]
#[ignore = "needs Redis and PostgreSQL: use tests/run"]
async fn a_child_outlives_its_ttl_on_every_shared_store() {
    let (redis, postgres) = tokio::join!(durable_redis(), Postgres::start());
    let on = async |address: String| {
        let idempotency = Idempotency::connect(address).await.unwrap();
        outlives_its_ttl(idempotency, Duration::from_secs(2), async || pause(3500).await).await;
    };
    tokio::join!(on(redis.url()), on(postgres.url()));
}

#[tokio::test]
async fn a_child_of_a_parent_that_has_ended_has_its_own_ttl() {
    let store = TestStore::new();
    let idempotency = Idempotency::new(store.clone());
    let child = child(&idempotency, 10 * MINUTE);
    let work = async move |_, _: ()| {
        child.submit(1, &()).await?;
        anyhow::Ok(child.wait(1, LONG).await?)
    };
    let parent = idempotency.task("parent", work).start();
    parent.submit(1, &()).await.unwrap();
    assert_eq!(parent.wait(1, LONG).await.unwrap(), Some(Some(1)));
    // A result is there before its entry in the index, whose time counts from when it is written.
    idempotency.run_due_tasks().await.unwrap();
    store.advance(8 * MINUTE);
    idempotency.run_due_tasks().await.unwrap();
    assert_eq!(state(&idempotency, "child", 1).await, Some(KeyState::Succeeded));
    store.advance(3 * MINUTE);
    until("the child is deleted", async || state(&idempotency, "child", 1).await.is_none()).await;
}

#[tokio::test]
async fn a_held_job_finds_its_childs_result() {
    let store = TestStore::new();
    let idempotency = Idempotency::new(store.clone());
    let child = child(&idempotency, MINUTE);
    let runs = Arc::<Probe>::default();
    let run = || {
        let runs = runs.clone();
        let (job, child) = (Job::new("parent", 1).on_unknown(OnUnknown::Hold), child.clone());
        idempotency.run(job, async move |_| ask_and_fail_once(&child, &runs).await)
    };
    assert_eq!(summary(&run().await), "failed");
    store.advance(2 * DAY);
    pause(1500).await;
    assert!(idempotency.release(&Lookup::new("parent", 1)).await.unwrap());
    let retry = run().await;
    assert!(matches!(retry, Outcome::Ran(Some(1))), "{retry:?}");
    child_is_deleted(&store).await;
}

#[post("/orders")]
#[idempotent(operation = "parent", on_unknown = "hold")]
async fn holds(runs: Runs, child: web::Data<Task<(), usize>>) -> Result<HttpResponse> {
    let run = ask_and_fail_once(&child, &runs).await;
    Ok(HttpResponse::Created().json(run.map_err(actix_web::error::ErrorBadGateway)?))
}

#[tokio::test]
async fn a_held_request_finds_its_childs_result() {
    let store = TestStore::new();
    let idempotency = Idempotency::new(store.clone());
    let child = web::Data::new(child(&idempotency, MINUTE));
    let server = Server::start(idempotency.clone(), move |app| {
        _ = app.app_data(child.clone()).service(holds)
    });
    server.keyed("/orders", "k").await.is("502");
    store.advance(2 * DAY);
    pause(1500).await;
    assert!(idempotency.release(&Lookup::new("parent", "k")).await.unwrap());
    assert_eq!(server.keyed("/orders", "k").await.is("201").json(), 1);
    child_is_deleted(&store).await;
}
