//! A service moves to another store with no second run.

mod slips;

use std::{future::pending, time::Duration};

use futures::{FutureExt, future::join_all};
use idempotent_actix::{
    AspNetRedisStore, Idempotency, KeyState, Lookup, MemoryStore, RefusalCode, testing::TestStore,
};
use idempotent_core::{Attempt, Engine, Job, OnUnknown, PostgresStore};
use idempotent_tests::{
    jobs::{all_are, engine_at, fix_for, guid, run, summary},
    ledger::Ledger,
    memcached::Memcached,
    pause,
    postgres::Postgres,
    process::Service,
    proxy::Proxy,
    redis::Redis,
    topology::Cluster,
    until,
};
use parking_lot::Mutex;

use crate::{
    LEDGER_SERVICE,
    admin::settling::{can_be_operated, fail, serve},
    tasks::checkouts,
    tasks::{LONG, held, lifecycle::stores::keeps_tasks},
};

#[tokio::test]
async fn all_that_only_the_old_store_has_comes_over_with_its_time() {
    let (old, new) = (TestStore::new(), TestStore::new());
    let on = |store: &TestStore| {
        Idempotency::new(store.clone()).encrypt_with("A".repeat(43).parse().unwrap())
    };
    let (before, after, moving) = (on(&old), on(&new), on(&new).moving_from(on(&old)));
    let server = serve(&before);
    let first = server.keyed("/invoice/7", "paid").await.is("201");
    let failed = fail(&server, "/hold/7", "held").await.json();
    fail(&server, "/hold/7", "released").await;
    let lookup = |key| Lookup::new("POST /hold/{user}", key).caller(7);
    assert!(before.acting_as("Ada", "").release(&lookup("released")).await.unwrap());
    let double = async |_, n: u32| anyhow::Ok(2 * n);
    before.task("double", double).concurrency(0).start().submit(1, &21).await.unwrap();
    old.advance(Duration::from_secs(1800));

    let (a, b) = tokio::join!(moving.finish_move(), moving.finish_move());
    assert!(a.unwrap() + b.unwrap() >= 6);
    assert_eq!(moving.finish_move().await.unwrap(), 0);
    let server = serve(&after);
    for key in ["paid", "a new key"] {
        server.keyed("/invoice/7", key).await.replays(&first);
    }
    assert_eq!(held(&after).await[0].derived_key("charge").unwrap(), failed[0]);
    server.keyed("/hold/7", "released").await.is("201");
    assert_eq!(server.runs.count(), 0, "a saved step ran again");
    assert_eq!(after.task("double", double).start().wait(1, LONG).await.unwrap(), Some(42));
    assert_eq!(futures::StreamExt::count(after.history()).await, 1);
    new.advance(Duration::from_secs(1801));
    assert_eq!(
        after.status(&Lookup::new("POST /invoice/{user}", "paid").caller(7)).await.unwrap(),
        None
    );
}

/// The old store, the new one, and a service on the old alone, on both and on the new alone.
fn stages() -> ([TestStore; 2], [Engine; 3]) {
    let stores = [TestStore::new(), TestStore::new()];
    let [old, new] = stores.clone().map(Engine::new);
    let both = Engine::new(stores[1].clone()).moving_from(old.clone());
    (stores, [old, both, new])
}

#[tokio::test]
async fn a_call_that_fails_does_not_end_the_move() {
    let (stores, [old, both, new]) = stages();
    all_are("ran", &old, 0..10).await;
    (0..3).for_each(|_| stores[1].fail_next_call());
    assert_eq!(both.finish_move().await.unwrap(), 10);
    all_are("replayed", &new, 0..10).await;
}

#[tokio::test]
async fn a_result_never_gives_way_to_a_claim_that_got_half_way() {
    let (_, [old, both, new]) = stages();
    let job = || Job::new("job", 1).caller(7);
    let mut half_way = Box::pin(old.run(job(), async |_| pending::<Result<u32, ()>>().await));
    assert!(half_way.as_mut().now_or_never().is_none());
    assert_eq!(summary(&new.run(job(), async |_| Ok::<_, ()>(1)).await), "ran");
    let _ = both.erase(7).await;
    let status = new.status(&Lookup::new("job", 1).caller(7)).await.unwrap().unwrap();
    assert_eq!(status.state, KeyState::Succeeded);
}

#[tokio::test]
async fn what_the_new_store_alone_knows_of_a_task_is_not_undone() {
    let (stores, [_, both, new]) = stages();
    both.finish_move().await.unwrap();
    let fails_once =
        async |attempt: Attempt, n: u32| attempt.follows_unknown().then_some(n).ok_or("no");
    let failing = both.task("task", fails_once).attempts(1).start();
    failing.submit(1, &21).await.unwrap();
    until("it is held", async || both.count_held().await.unwrap() == 1).await;
    assert!(both.drain(LONG).await);

    let lookup = Lookup::new("task", 1);
    assert!(new.release(&lookup).await.unwrap());
    assert_eq!(both.status(&lookup).await.unwrap().unwrap().state, KeyState::Waiting);
    let task = new.task("task", fails_once).ttl(Duration::from_secs(60)).start();
    assert_eq!(task.wait(1, LONG).await.unwrap(), Some(21));
    assert_eq!(both.result(&lookup).await.unwrap(), Some(21));
    stores.iter().for_each(|store| store.advance(Duration::from_secs(2 * 86_400)));
    assert_eq!(both.status(&lookup).await.unwrap(), None, "it would run again");
}

#[tokio::test]
#[ignore = "needs Redis and PostgreSQL: use tests/run"]
async fn tasks_and_support_calls_work_throughout() {
    let (redis, postgres) = tokio::join!(Redis::with("appendonly yes"), Postgres::start());
    // Five stores open their connections at once, which takes a while on a busy machine.
    let connect = async |url: &str, prefix| {
        Idempotency::connect(url).await.unwrap().prefix(prefix).store_timeout_ms(20_000)
    };
    let (old, new) = (redis.url(), postgres.url());
    let both = async |prefix| connect(&new, prefix).await.moving_from(connect(&old, prefix).await);
    tokio::join!(
        async { can_be_operated(both("a").await, true).await },
        async { keeps_tasks(connect(&old, "b").await, both("b").await).await },
        async {
            let both = both("c").await;
            both.finish_move().await.unwrap();
            keeps_tasks(both, connect(&new, "c").await).await
        },
    );
}

#[tokio::test]
#[ignore = "needs Redis and PostgreSQL: use tests/run"]
async fn a_long_transaction_commits_once_and_both_stores_have_its_result() {
    let (redis, postgres) = tokio::join!(Redis::start(), Postgres::start());
    let (store, pool) = (postgres.store(4).await, postgres.pool(1).await);
    sqlx::query("CREATE TABLE credits ()").execute(&pool).await.unwrap();
    let (on_redis, on_postgres) =
        (|| engine_at(&redis.url()), || Engine::new(PostgresStore::clone(&store)));
    for (key, moving) in
        [(1, on_postgres().moving_from(on_redis())), (2, on_redis().moving_from(on_postgres()))]
    {
        let prefix = format!("move-{key}");
        let (on_redis, on_postgres) = (on_redis().prefix(&prefix), on_postgres().prefix(&prefix));
        let moving = moving.prefix(&prefix);
        let job = Job::new("job", guid(key)).lease(Duration::from_millis(1500));
        let credit = moving.run(job, async |attempt| {
            let sql = "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; INSERT INTO credits SELECT FROM pg_sleep(3)";
            sqlx::raw_sql(sql).execute(attempt.transaction().connection().await?).await?;
            anyhow::Ok(key)
        });
        let retry = async {
            pause(1000).await;
            moving.finish_move().await.unwrap();
            all_are("replayed", &on_redis, key..key + 1).await;
        };
        assert_eq!(summary(&tokio::join!(credit, retry).0), "ran");
        all_are("replayed", &on_postgres, key..key + 1).await;
    }
    assert_eq!(
        sqlx::query_scalar("SELECT count(*) FROM credits").fetch_one(&pool).await.ok(),
        Some(2_i64)
    );
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn nothing_runs_while_either_store_is_down_or_both_are_one() {
    let (old, new) =
        tokio::join!(Redis::with("maxmemory 50mb\nmaxmemory-policy volatile-lru"), Redis::start());
    let doors = [Proxy::to(old.port).await, Proxy::to(new.port).await];
    let moving = engine_at(&doors[1].url()).moving_from(engine_at(&doors[0].url()));
    for (key, door) in (0..).zip(&doors) {
        door.set_down(true);
        all_are("store-unavailable", &moving, key..key + 1).await;
        assert!(moving.ping().await.is_err() && moving.finish_move().await.is_err());
        door.set_down(false);
        until("it runs", async || summary(&run(&moving, key).await) == "ran").await;
    }
    let memory = MemoryStore::new();
    for same in [
        engine_at(&new.url()).moving_from(engine_at(&doors[1].url())),
        Engine::new(memory.clone()).moving_from(Engine::new(memory)),
    ] {
        assert!(fix_for(&same, 9).await.contains("`moving_from`"));
        assert_eq!(same.ping().await.unwrap_err().code(), RefusalCode::NotConfigured);
    }
}

async fn is_left_by_waiting(old: Engine, new: Engine, lists_held_keys: bool) {
    let hold = async |engine: &Engine| {
        let job = Job::new("job", guid(99)).on_unknown(OnUnknown::Hold);
        summary(&engine.run(job, async |_| Err::<u32, _>(())).await)
    };
    all_are("ran", &old, 0..10).await;
    assert_eq!(hold(&old).await, "failed");
    let moving = new.clone().moving_from(old.clone());
    all_are("replayed", &moving, 0..5).await;
    all_are("ran", &moving, 10..20).await;
    all_are("replayed", &old, 0..20).await;
    assert!(format!("{:?}", moving.finish_move().await.unwrap_err()).contains("cannot list"));
    all_are("replayed", &new, 10..20).await;
    assert!(fix_for(&new, 20).await.contains("`finish_move`"));
    assert_eq!(hold(&moving).await, "outcome-unknown");
    if lists_held_keys {
        let held: Vec<_> = futures::TryStreamExt::try_collect(moving.held()).await.unwrap();
        assert_eq!((held.len(), hold(&new).await), (1, "outcome-unknown"));
        assert!(moving.resolve(&held[0].lookup(), 99).await.unwrap());
        assert_eq!([hold(&old).await, hold(&new).await], ["replayed"; 2]);
    }
    moving.finish_move_after_waiting().await.unwrap();
    until("the new store serves", async || summary(&run(&new, 20).await) == "ran").await;
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn the_aspnet_layout_is_left_on_a_cluster() {
    let cluster = Cluster::start().await;
    let old = Engine::new(AspNetRedisStore::from_url(&cluster.address()).unwrap());
    is_left_by_waiting(old, engine_at(&cluster.address()), true).await;
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn a_held_key_that_is_missed_is_told_before_the_list_that_cannot_be_made() {
    let redis = Redis::start().await;
    let old = Engine::new(AspNetRedisStore::from_url(&redis.url()).unwrap());
    let job = Job::new("job", guid(1)).on_unknown(OnUnknown::Hold);
    assert_eq!(summary(&old.run(job, async |_| Err::<u32, _>(())).await), "failed");
    let name = &redis.keys().await[0];
    let data: String = redis.query(&["HGET", name, "data"]).await;
    redis.query::<()>(&["HSET", name, "data", &data[..data.len() - 4]]).await;
    let moving = engine_at(&redis.url()).moving_from(old);
    assert_eq!(moving.finish_move().await.unwrap_err().code(), RefusalCode::RecordUnreadable);
}

#[tokio::test]
#[ignore = "needs Redis and Memcached: use tests/run"]
async fn memcached_is_left_by_waiting() {
    let (memcached, redis) = tokio::join!(Memcached::start(), Redis::start());
    is_left_by_waiting(
        Engine::connect(memcached.url()).await.unwrap(),
        engine_at(&redis.url()),
        false,
    )
    .await;
}

/// Each key goes to all three servers at once, and again at the end.
async fn under_load_and_kills(old: &str, new: &str) {
    let (ledger, mut random) = (Ledger::new(LEDGER_SERVICE), fastrand::Rng::with_seed(1));
    let stages = [
        &[("STORE_URL", old)][..],
        &[("STORE_URL", new), ("OLD_STORE_URL", old)],
        &[("STORE_URL", new)],
    ];
    let start =
        async |stage: usize| ledger.service_with(&[stages[stage], &[("TASKS", "")]].concat()).await;
    let mut services: Vec<Service> = join_all([0; 3].map(start)).await;
    let clients = Mutex::new(Vec::from_iter(services.iter().map(|it| it.client.clone())));
    let (answers, accepted, is_over) =
        (Mutex::new(Vec::new()), Mutex::new(Vec::new()), Mutex::new(false));
    let load = async |first: u64| {
        for number in (first..).step_by(4).take_while(|_| !*is_over.lock()) {
            let (clients, key) = (clients.lock().clone(), number.to_string());
            let replies =
                join_all(clients.iter().map(|it| it.post("/hold/20").key(&key).try_send())).await;
            let receipts = replies.into_iter().flatten().filter(|it| it.status == 201);
            answers.lock().extend(receipts.map(|it| (key.clone(), it.text())));
            if checkouts::submit(&clients[number as usize % 3], number).await {
                accepted.lock().push(number);
            }
            pause(100).await;
        }
    };
    let deploys = async {
        // The first deploy is begun, rolled back, and then made.
        let mut deployed = [0; 3];
        for (server, stage) in
            [(0, 1), (1, 1), (0, 0), (1, 0), (0, 1), (1, 1), (2, 1), (0, 2), (1, 2), (2, 2)]
        {
            if (server, stage) == (0, 2) {
                let moving = Engine::connect(new)
                    .await
                    .unwrap()
                    .store_timeout(Duration::from_secs(20))
                    .moving_from(Engine::connect(old).await.unwrap());
                assert!(moving.finish_move().await.unwrap() > 0);
            }
            deployed[server] = stage;
            for killed in [server, random.usize(..3)] {
                pause(600).await;
                services[killed].process.kill();
                services[killed] = start(deployed[killed]).await;
                clients.lock()[killed] = services[killed].client.clone();
            }
        }
        *is_over.lock() = true;
    };
    tokio::join!(join_all((0..4).map(load)), deploys);

    checkouts::all_end_once(&ledger, new, &accepted.into_inner()).await;
    let answers = answers.into_inner();
    let mut asked = std::collections::HashSet::new();
    for (key, receipt) in &answers {
        if asked.insert(key) {
            assert_eq!(
                services[0].client.keyed("/hold/20", key).await.is("201 replay").text(),
                *receipt
            );
        }
    }
    let runs = ledger.runs();
    assert!(
        answers.len() > 50 && answers.iter().all(|(key, receipt)| runs[key] == [receipt.clone()])
    );
    assert!(runs.iter().all(|(key, runs)| key.contains('-') || runs.len() == 1), "a key ran twice");
}

#[tokio::test]
#[ignore = "needs Redis and PostgreSQL: use tests/run"]
async fn from_redis_to_postgres_under_load_and_kills() {
    let (redis, postgres) = tokio::join!(Redis::with("appendonly yes"), Postgres::start());
    under_load_and_kills(&redis.url(), &postgres.url()).await;
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn from_redis_to_a_cluster_under_load_and_kills() {
    let (redis, cluster) = tokio::join!(Redis::with("appendonly yes"), Cluster::start());
    under_load_and_kills(&redis.url(), &cluster.address()).await;
}
