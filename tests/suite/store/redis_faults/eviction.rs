//! No work starts on a server that may evict, unless the service accepts that.

use std::time::Duration;

use deadpool_redis::{Config, Runtime, cluster};
use futures::future::join_all;
use idempotent_actix::OnStoreError;
use idempotent_core::{
    AspNetRedisStore, Engine, Job, Lookup, OnUnknown, Outcome, RedisStore, RefusalCode,
};
use idempotent_tests::{
    app::Server,
    jobs::{all_are, engine_at, fix_for, guid, run, summary},
    logs::Logs,
    pause,
    proxy::Proxy,
    redis::Redis,
    topology::Cluster,
    until,
};

use crate::basic_routes;

const EVICTS: &str = "maxmemory 100mb\nmaxmemory-policy volatile-lru";

async fn records(redis: &Redis) -> usize {
    redis.keys().await.iter().filter(|name| !name.contains("probe")).count()
}

fn engines(redis: &Redis) -> [Engine; 3] {
    let pool = Config::from_url(redis.url()).create_pool(Some(Runtime::Tokio1)).unwrap();
    [
        Engine::new(redis.store()),
        Engine::new(RedisStore::from_pool(pool)).prefix("pooled"),
        Engine::new(AspNetRedisStore::new(redis.store())),
    ]
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn no_work_runs_until_the_policy_is_mended_or_accepted() {
    let (redis, logs) = (Redis::with(EVICTS).await, Logs::capture());
    let engines = engines(&redis);
    for engine in &engines {
        all_are("not-configured", engine, 0..30).await;
        assert_eq!(engine.ping().await.unwrap_err().code(), RefusalCode::NotConfigured);
    }
    assert!(logs.text().contains("noeviction") && logs.text().contains("allow_eviction()"));
    let server = Server::start(redis.idempotency().on_store_error(OnStoreError::Run), basic_routes);
    server.keyed("/orders", "k").await.is("500 not-configured");
    assert_eq!((server.runs.count(), records(&redis).await), (0, 0));

    for engine in &engines {
        let accepts = engine.clone().allow_eviction();
        all_are("ran", &accepts, 100..101).await;
        accepts.ping().await.unwrap();
    }
    redis.run("CONFIG SET maxmemory-policy noeviction").await;
    for engine in &engines {
        until("it is ready", async || engine.ping().await.is_ok()).await;
        all_are("ran", engine, 0..30).await;
    }
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn only_a_server_that_says_that_it_evicts_is_refused() {
    for (settings, expected) in [
        (format!("{EVICTS}\nrename-command CONFIG \"\""), "not-configured"),
        ("maxmemory 100mb\nmaxmemory-policy allkeys-lfu".into(), "not-configured"),
        ("maxmemory 100mb\nmaxmemory-policy noeviction".into(), "ran"),
        ("maxmemory-policy allkeys-lru".into(), "ran"),
        (format!("{EVICTS}\nrename-command INFO \"\""), "ran"),
        (format!("{EVICTS}\nuser default on nopass ~* +@all -info"), "ran"),
    ] {
        let redis = Redis::with(&settings).await;
        all_are(expected, &Engine::new(redis.store()), 0..30).await;
    }
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn a_proxy_that_drops_or_ignores_the_question_is_served_and_asked_once() {
    let redis = Redis::with(EVICTS).await;
    for (first, drops) in [(0, true), (100, false)] {
        let proxy = Proxy::to(redis.port).await;
        if drops {
            proxy.cut_after(b"INFO")
        } else {
            proxy.hold_back("INFO")
        }
        let engine = engine_at(&proxy.url());
        for key in first..first + 5 {
            all_are("ran", &engine, key..key + 1).await;
        }
        assert_eq!(proxy.connections(), 2, "one for the calls, and one for the question");
    }
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn a_change_to_evicting_stops_only_new_work() {
    let check = async |which: usize| {
        let redis = Redis::with("maxmemory 100mb").await;
        let engine = &engines(&redis)[which];
        all_are("ran", engine, 0..1).await;
        for key in [1, 2] {
            let job = Job::new("job", guid(key)).on_unknown(OnUnknown::Hold);
            assert_eq!(summary(&engine.run(job, async |_| Err::<u32, _>(())).await), "failed");
        }
        let running = Job::new("job", guid(3)).lease(Duration::from_secs(3));
        let work = async |_| {
            redis.run("CONFIG SET maxmemory-policy volatile-ttl").await;
            until("it is not ready", async || engine.ping().await.is_err()).await;
            pause(3500).await;
            let retry = Job::new("job", guid(3)).wait(Duration::ZERO);
            assert_eq!(summary(&engine.run(retry, async |_| Ok::<_, ()>(0)).await), "in-progress");
            Ok::<_, ()>(3)
        };
        assert!(matches!(engine.run(running, work).await, Outcome::Ran(3)));
        assert!(engine.resolve(&Lookup::new("job", guid(1)), 1).await.unwrap());
        assert!(engine.release(&Lookup::new("job", guid(2))).await.unwrap());
        let outcomes = join_all((0..5).map(async |key| summary(&run(engine, key).await))).await;
        let refused = "not-configured";
        assert_eq!(outcomes, ["replayed", "replayed", refused, "replayed", refused]);
        assert!(engine.forget(&Lookup::new("job", guid(0))).await.unwrap());
    };
    tokio::join!(check(0), check(2));
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn an_idle_service_asks_nothing_and_checks_before_its_next_work() {
    let redis = Redis::with("maxmemory 100mb").await;
    let proxy = Proxy::to(redis.port).await;
    let engine = engine_at(&proxy.url());
    all_are("ran", &engine, 0..1).await;
    proxy.take_sent();
    redis.run("CONFIG SET maxmemory-policy allkeys-lru").await;
    pause(5100).await;
    assert!(proxy.take_sent().is_empty());
    assert!(fix_for(&engine, 1).await.contains("allkeys-lru"));
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn the_next_server_at_an_address_is_checked_before_its_first_claim() {
    let (old, new) = (Redis::start().await, Redis::with(EVICTS).await);
    let proxy = Proxy::to(old.port).await;
    let engine = engine_at(&proxy.url());
    all_are("ran", &engine, 0..1).await;
    proxy.redirect(new.port);
    proxy.cut();
    all_are("not-configured", &engine, 1..30).await;
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn each_primary_of_a_cluster_is_checked() {
    let cluster = Cluster::of(3, "maxmemory 100mb").await;
    cluster.nodes[1].run("CONFIG SET maxmemory-policy volatile-lru").await;
    let config = cluster::Config::from_urls(Vec::from_iter(cluster.nodes.iter().map(Redis::url)));
    let pool = config.create_pool(Some(Runtime::Tokio1)).unwrap();
    let pooled = Engine::new(RedisStore::from_cluster_pool(pool)).prefix("pooled");
    for engine in [engine_at(&cluster.nodes[0].url()), pooled] {
        for _ in 0..5 {
            assert_eq!(engine.ping().await.unwrap_err().code(), RefusalCode::NotConfigured);
        }
        let mut outcomes = join_all((0..40).map(async |it| summary(&run(&engine, it).await))).await;
        outcomes.sort();
        outcomes.dedup();
        assert_eq!(outcomes, ["not-configured", "ran"]);
        assert_eq!(records(&cluster.nodes[1]).await, 0);
    }
}
