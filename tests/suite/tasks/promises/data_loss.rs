//! A Redis that would forget accepted tasks at a restart accepts none, unless the service agrees.

use actix_web::{HttpResponse, post};
use idempotent_actix::{Idempotency, RefusalCode, idempotent};
use idempotent_core::Engine;
use idempotent_tests::{app::Server, redis::Redis, until};

use super::{LONG, double, durable_redis, state};

async fn is_served(idempotency: Idempotency) {
    let task = idempotency.task("double", double).start();
    task.submit(1, &2).await.unwrap();
    assert_eq!(task.wait(1, LONG).await.unwrap(), Some(4));
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn a_redis_without_a_file_or_a_replica_refuses_a_task_and_stores_nothing() {
    let redis = Redis::start().await;
    for room in [0, 8] {
        let idempotency = redis.idempotency();
        let task = idempotency.task("double", double).concurrency(room).start();
        for _ in 0..2 {
            let refusal = task.submit(1, &2).await.unwrap_err();
            assert_eq!(refusal.code(), RefusalCode::NotConfigured);
            assert!(format!("{refusal:?}").contains("allow_data_loss"), "{refusal:?}");
        }
        assert_eq!(state(&idempotency, "double", 1).await, None);
    }
    assert_eq!(redis.keys().await, [""; 0]);
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn a_service_may_allow_the_loss() {
    let redis = Redis::start().await;
    is_served(redis.idempotency().allow_data_loss()).await;
    let engine = Engine::new(redis.store()).allow_data_loss();
    let task = engine.task("same", async |_, number: u32| anyhow::Ok(number)).start();
    task.submit(1, &2).await.unwrap();
    assert_eq!(task.wait(1, LONG).await.unwrap(), Some(2));
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn a_redis_with_a_file_or_a_replica_or_that_will_not_tell_is_served() {
    let (with_file, primary, silent) =
        tokio::join!(durable_redis(), Redis::start(), Redis::start());
    let replica = Redis::with(&format!("replicaof 127.0.0.1 {}", primary.port)).await;
    until("it follows", async || primary.info("replication").await.contains("state=online")).await;
    primary.run("SET probe 1").await;
    until("writes reach it", async || replica.keys().await == ["probe"]).await;
    silent.run("ACL SETUSER default -info").await;
    for redis in [&with_file, &primary, &silent] {
        is_served(redis.idempotency()).await;
    }
}

#[post("/orders")]
#[idempotent]
async fn order() -> HttpResponse {
    HttpResponse::Created().finish()
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn routes_and_tasks_that_are_already_stored_go_on() {
    let redis = Redis::start().await;
    let submitter =
        redis.idempotency().allow_data_loss().task("double", double).concurrency(0).start();
    submitter.submit(1, &2).await.unwrap();
    let idempotency = redis.idempotency();
    let task = idempotency.task("double", double).start();
    assert_eq!(task.wait(1, LONG).await.unwrap(), Some(4));
    assert_eq!(task.submit(2, &2).await.unwrap_err().code(), RefusalCode::NotConfigured);

    idempotency.ping().await.unwrap();
    let server = Server::start(idempotency, |app| _ = app.service(order));
    server.keyed("/orders", "k").await.is("201");
    server.keyed("/orders", "k").await.is("201 replay");
}
