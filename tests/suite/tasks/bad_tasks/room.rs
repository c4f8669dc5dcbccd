//! Tasks leave room for each other and for handlers: in Redis, in the pool and in their places.

use std::sync::{Arc, OnceLock};

use actix_web::{HttpResponse, Result, error::ErrorInternalServerError, post};
use anyhow::Context;
use futures::future::try_join_all;
use idempotent_actix::{
    Attempt, Idempotency, MemoryStore, OnUnknown, PostgresStore, RefusalCode, Task, Transaction,
    idempotent,
};
use idempotent_tests::{app::Server, pause, postgres::Postgres, redis::Redis, until};
use parking_lot::Mutex;
use sqlx::{PgPool, postgres::PgPoolOptions};
use tokio::sync::Semaphore;

use super::{LONG, SECOND, Tally, lasting_redis, result_of, submitter};

async fn a_backlog_drains(redis: Redis) {
    let work = async |attempt: Attempt, text: String| {
        let length = attempt.step("measure", async { anyhow::Ok(text.len()) }).await?;
        anyhow::Ok((length, attempt.number()))
    };
    let connect = || redis.idempotency().store_timeout_ms(20_000);
    let (idempotency, input) = (connect(), "x".repeat(100_000));
    let task = idempotency.task("large", work).concurrency(0).start();
    for key in 0..60 {
        task.submit(key, &input).await.unwrap();
    }
    // The inputs alone are larger, and an empty server is well below it.
    redis.run("CONFIG SET maxmemory 5mb").await;
    let server = Server::start(idempotency.clone(), crate::basic_routes);
    assert_eq!(server.keyed("/orders", "refused").await.status, 503);
    assert_eq!(task.submit(60, &input).await.unwrap_err().code(), RefusalCode::StoreUnavailable);

    connect().task("large", work).concurrency(8).start();
    for key in 0..60 {
        assert_eq!(result_of::<(usize, u32)>(&idempotency, "large", key).await, (100_000, 1));
    }
    until("routes recover", async || server.keyed("/orders", "served").await.status == 201).await;
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn a_backlog_that_fills_redis_drains_unaided() {
    a_backlog_drains(lasting_redis().await).await;
}

#[tokio::test]
#[ignore = "needs Redis 6.2: use tests/run"]
async fn a_backlog_that_fills_redis_drains_unaided_on_redis_6() {
    let program = std::env::var_os("REDIS_6_SERVER").expect("tests/run sets REDIS_6_SERVER");
    a_backlog_drains(Redis::launch(program.into(), "appendonly yes", &[]).await).await;
}

#[post("/transaction")]
#[idempotent]
async fn transact(mut transaction: Transaction) -> Result<HttpResponse> {
    let query = sqlx::query("SELECT 1").execute(transaction.connection().await?);
    query.await.map_err(ErrorInternalServerError)?;
    Ok(HttpResponse::Created().finish())
}

/// Both the pool and the store give up on a connection after three seconds.
async fn on_a_pool_of_four(postgres: &Postgres) -> (PgPool, Idempotency) {
    let options = PgPoolOptions::new().max_connections(4).acquire_timeout(3 * SECOND);
    let pool = options.connect_lazy(&postgres.url()).unwrap();
    let store = PostgresStore::new(pool.clone());
    store.migrate().await.unwrap();
    (pool, Idempotency::new(store).store_timeout_ms(3000))
}

#[tokio::test]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn tasks_of_all_names_together_leave_half_of_the_pool_to_handlers() {
    let postgres = Postgres::start().await;
    let (_, idempotency) = on_a_pool_of_four(&postgres).await;
    let (tally, gate) = (Tally::default(), Arc::new(Semaphore::new(0)));
    let (own, own_gate) = (tally.clone(), gate.clone());
    let work = async move |attempt: Attempt, _: u32| {
        let mut transaction = attempt.transaction();
        sqlx::query("SELECT 1").execute(transaction.connection().await?).await?;
        let _run = own.enter();
        drop(own_gate.acquire().await?);
        anyhow::Ok(attempt.number())
    };
    let names = ["reruns", "holds", "reserves"];
    let elsewhere = Idempotency::new(postgres.store(2).await).store_timeout_ms(20_000);
    for task in names.map(|name| submitter(&elsewhere, name)) {
        try_join_all((0..4).map(|key| task.submit(key, &0))).await.unwrap();
    }
    idempotency.task("reruns", work.clone()).start();
    idempotency.task("holds", work.clone()).on_unknown(OnUnknown::Hold).start();
    idempotency.task("reserves", work).on_unknown(OnUnknown::Hold).with_transaction().start();
    tally.reaches(2).await;
    pause(4000).await;
    let server = Server::start(idempotency.clone(), |app| _ = app.service(transact));
    server.keyed("/transaction", "k").await.is("201");
    assert_eq!(tally.begun(), 2);
    gate.add_permits(1);
    for (name, key) in names.into_iter().flat_map(|name| (0..4).map(move |key| (name, key))) {
        assert_eq!(result_of::<u32>(&elsewhere, name, key).await, 1, "{name} {key}");
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn a_task_that_holds_outwaits_a_pool_that_others_have_emptied() {
    let postgres = Postgres::start().await;
    let (pool, idempotency) = on_a_pool_of_four(&postgres).await;
    let (tally, gate) = (Tally::default(), Arc::new(Semaphore::new(0)));
    let (own, own_gate) = (tally.clone(), gate.clone());
    let work = async move |attempt: Attempt, (): ()| {
        let _run = own.enter();
        drop(own_gate.acquire().await?);
        sqlx::query("SELECT 1").execute(attempt.transaction().connection().await?).await?;
        anyhow::Ok(attempt.number())
    };
    let task = idempotency.task("holds", work).on_unknown(OnUnknown::Hold).start();
    task.submit(1, &()).await.unwrap();
    tally.reaches(1).await;
    let all = try_join_all((0..4).map(|_| pool.acquire())).await.unwrap();
    gate.add_permits(1);
    pause(4000).await;
    drop(all);
    assert_eq!(result_of::<u32>(&idempotency, "holds", 1).await, 1);
}

const PARENTS: [u32; 6] = [1, 2, 3, 4, 5, 6];

/// Each parent waits for a child of the same name, whose number is 100 higher. Gives the order in
/// which they all began.
async fn run_families(places: usize) -> Vec<u32> {
    let store = MemoryStore::new();
    let (elsewhere, idempotency) = (Idempotency::new(store.clone()), Idempotency::new(store));
    let parents = submitter(&elsewhere, "family");
    for parent in PARENTS {
        parents.submit(parent, &parent).await.unwrap();
        pause(5).await;
    }
    let (handle, begun) =
        (Arc::new(OnceLock::<Task<u32, u32>>::new()), Arc::new(Mutex::new(vec![])));
    let (own_handle, own_begun) = (handle.clone(), begun.clone());
    let work = async move |_, number: u32| {
        own_begun.lock().push(number);
        if number > 100 {
            return Ok(number);
        }
        until("the task is declared", async || own_handle.get().is_some()).await;
        let (family, child) = (own_handle.get().unwrap(), number + 100);
        family.submit(child, &child).await?;
        family.wait(child, 2 * LONG).await?.context("the child did not end")
    };
    handle.set(idempotency.task("family", work).concurrency(places).start()).unwrap();
    for parent in PARENTS {
        assert_eq!(result_of::<u32>(&elsewhere, "family", parent).await, parent + 100);
    }
    begun.lock().clone()
}

#[tokio::test]
async fn parents_that_wait_leave_their_places_to_their_children() {
    assert_eq!(run_families(3).await.len(), 2 * PARENTS.len());
}

#[tokio::test]
async fn a_child_goes_before_the_parents_that_were_submitted_after_its_own() {
    let begun = run_families(1).await;
    let place_of = |number| begun.iter().position(|&it| it == number).unwrap();
    // A poll may take the next parent just before a child is submitted. All six would begin otherwise.
    for parent in PARENTS {
        assert!(place_of(parent + 100) - place_of(parent) <= 4, "{begun:?}");
    }
}
