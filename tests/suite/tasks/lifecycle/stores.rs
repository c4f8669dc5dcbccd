//! Which stores keep tasks, and what each is asked.

use std::time::Duration;

use idempotent_actix::{Idempotency, KeyState, MemoryStore, RefusalCode};
use idempotent_tests::{
    faulty::Faulty,
    memcached::Memcached,
    pause,
    postgres::Postgres,
    proxy::Proxy,
    redis::Redis,
    shards::Twemproxy,
    topology::{Cluster, Sentinels},
    until,
};

use super::flaky;
use crate::tasks::{LONG, state, the_held};

/// One server only submits, and the other takes.
pub async fn keeps_tasks(submitter: Idempotency, taker: Idempotency) {
    // The burst queues on two rows, which takes a while on a busy machine.
    let submitter = submitter.store_timeout_ms(20_000);
    let submit = submitter.task("flaky", flaky).concurrency(0).start();
    let burst = [1, 2].repeat(60).into_iter().map(async |key| submit.submit(key, &(key - 1)).await);
    futures::future::try_join_all(burst).await.unwrap();
    assert_eq!(submit.submit(1, &9).await.unwrap_err().code(), RefusalCode::RequestMismatch);
    submit.caller(7).submit(1, &2).await.unwrap();
    assert_eq!(state(&taker, "flaky", 1).await, Some(KeyState::Waiting));
    assert_eq!(submit.wait(1, Duration::from_millis(30)).await.unwrap(), None);

    let take = taker.task("flaky", flaky).attempts(2).start();
    assert_eq!(submit.wait(1, LONG).await.unwrap(), Some((1, 1)));
    assert_eq!(submit.wait(2, LONG).await.unwrap(), Some((1, 2)));
    let entry = the_held(&submitter).await;
    assert_eq!((entry.last_error(), entry.attempt()), (Some("attempt 2 failed"), 2));
    assert!(entry.is_task() && entry.caller().is_some_and(|it| it == 7));
    assert!(submitter.release(&entry.lookup()).await.unwrap());
    assert_eq!(submit.caller(7).wait(1, LONG).await.unwrap(), Some((1, 3)));

    for key in [3, 3, 1] {
        take.submit(key, &0).await.unwrap();
        assert_eq!(take.wait(key, LONG).await.unwrap(), Some((1, 1)));
    }
    assert_eq!(take.submit(3, &9).await.unwrap_err().code(), RefusalCode::RequestMismatch);
    assert!(taker.drain(LONG).await);
    assert_eq!(submitter.count_held().await.unwrap(), 0);
}

#[tokio::test]
async fn tasks_in_memory() {
    let store = MemoryStore::new();
    keeps_tasks(Idempotency::new(store.clone()), Idempotency::new(store)).await;
}

async fn keeps_tasks_at(address: &str) {
    let connect = async || Idempotency::connect(address).await.unwrap().prefix("o'{a}%");
    keeps_tasks(connect().await, connect().await).await;
}

#[tokio::test]
#[ignore = "needs Redis and PostgreSQL: use tests/run"]
async fn tasks_on_every_shared_store() {
    let (redis, sentinels, cluster, postgres) = tokio::join!(
        Redis::with("appendonly yes"),
        Sentinels::start(),
        Cluster::start(),
        Postgres::start()
    );
    let addresses = [redis.url(), sentinels.address(), cluster.address(), postgres.url()];
    futures::future::join_all(addresses.iter().map(|it| keeps_tasks_at(it))).await;
    let (index, rows) = (["ZCARD", "o'{a}%:index"], "SELECT count(*) FROM idempotent_index");
    let pool = postgres.pool(1).await;
    until(
        "only the name, its takers, the three times of sweeps and one event have entries",
        async || {
            let rows: i64 = sqlx::query_scalar(rows).fetch_one(&pool).await.unwrap();
            (redis.query::<u32>(&index).await, rows) == (14, 7)
        },
    )
    .await;
}

#[tokio::test]
#[ignore = "needs twemproxy: use tests/run"]
async fn tasks_behind_twemproxy() {
    let proxy = Twemproxy::start().await;
    let connect =
        || Idempotency::redis(format!("127.0.0.1:{}", proxy.port)).unwrap().allow_data_loss();
    keeps_tasks(connect(), connect()).await;
}

#[tokio::test]
#[ignore = "needs Redis 6.2: use tests/run"]
async fn tasks_on_redis_6() {
    let redis = Redis::build("REDIS_6_SERVER").await;
    redis.run("CONFIG SET appendonly yes").await;
    keeps_tasks_at(&redis.url()).await;
}

#[tokio::test]
#[ignore = "needs Memcached: use tests/run"]
async fn memcached_and_a_store_without_an_index_refuse_a_task() {
    let memcached = Memcached::start().await;
    let connected = Idempotency::connect(memcached.url()).await.unwrap();
    for idempotency in [connected, Idempotency::new(Faulty::default())] {
        let refusal = idempotency.task("flaky", flaky).start().submit(1, &0).await.unwrap_err();
        assert!(format!("{refusal:?}").contains("cannot keep tasks"), "{refusal:?}");
        assert_eq!(state(&idempotency, "flaky", 1).await, None);
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn a_burst_on_a_row_that_was_locked_does_not_queue_one_by_one() {
    let postgres = Postgres::start().await;
    let (proxy, pool) = tokio::join!(Proxy::to(postgres.port), postgres.pool(1));
    let start = async |url: String| {
        let connected = Idempotency::connect(url).await.unwrap().store_timeout_ms(20_000);
        connected.task("flaky", flaky).concurrency(0).start()
    };
    start(postgres.url()).await.submit(0, &0).await.unwrap();
    let submit = start(Postgres::url_at(proxy.port)).await;
    let mut other = pool.begin().await.unwrap();
    sqlx::query("SELECT FROM idempotent_index FOR UPDATE").execute(&mut *other).await.unwrap();
    proxy.delay_replies(100);
    // Each begins by announcing the task's name, in one row.
    let burst = futures::future::try_join_all((0..1500).map(|key| submit.submit(key, &0)));
    let unlock = async {
        pause(3000).await;
        other.rollback().await.unwrap();
    };
    assert_eq!(tokio::join!(burst, unlock).0.unwrap().len(), 1500);
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn an_idle_server_asks_once_for_all_its_names() {
    let redis = Redis::with("appendonly yes").await;
    let idempotency = redis.idempotency();
    for name in 0..20 {
        idempotency.task(format!("name-{name}"), flaky).start();
    }
    until("all are told", async || redis.query::<u32>(&["ZCARD", "idem:index"]).await == 40).await;
    let (before, start) = (redis.calls("evalsha").await, std::time::Instant::now());
    pause(3000).await;
    assert!(redis.calls("evalsha").await - before <= start.elapsed().as_secs() + 2);
}
