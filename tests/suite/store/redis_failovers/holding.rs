//! By default, work that holds starts only once a replica has its claim.

use std::time::Duration;

use deadpool_redis::{Runtime, cluster};
use idempotent_core::{AspNetRedisStore, Engine, Job, Keyring, Lookup, OnUnknown, RedisStore};
use idempotent_tests::{
    jobs::{all_are, engine_at, guid, summary},
    pause,
    proxy::Proxy,
    redis::Redis,
    topology::{Cluster, replica_of},
    until,
};

fn holding(key: u32) -> Job {
    Job::new("job", guid(key)).on_unknown(OnUnknown::Hold)
}

pub(super) async fn hold(engine: &Engine, key: u32) -> &'static str {
    summary(&engine.run(holding(key), async |_| Ok::<_, ()>(key)).await)
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn a_lagging_replica_stops_only_work_that_holds() {
    let primary = Redis::start().await;
    let replica = replica_of(&primary).await;
    let aspnet = || AspNetRedisStore::new(primary.store());
    let keyring: Keyring = "A".repeat(43).parse().unwrap();
    let engines = [
        Engine::new(primary.store()),
        Engine::new(primary.store()).encrypt_with(keyring),
        Engine::new(aspnet()),
    ];
    let each = || (0..).step_by(10).zip(&engines);
    for (key, engine) in each() {
        assert_eq!(hold(engine, key).await, "ran");
        let failed = engine.run(holding(key + 1), async |_| Err::<u32, _>(())).await;
        assert_eq!(summary(&failed), "failed");
        assert!(engine.release(&Lookup::new("job", guid(key + 1))).await.unwrap());
    }
    replica.process.signal("STOP");
    for (key, engine) in each() {
        assert_eq!(hold(engine, key).await, "replayed");
        assert_eq!(hold(engine, key + 1).await, "store-unavailable", "a takeover, {key}");
        assert_eq!(hold(engine, key + 2).await, "store-unavailable", "a first claim, {key}");
        all_are("ran", engine, key + 3..key + 4).await;
    }
    assert_eq!(hold(&Engine::new(primary.store().wait_for_replicas(0)), 100).await, "ran");
    replica.process.signal("CONT");
    for (key, engine) in each() {
        until("it runs", async || hold(engine, key + 2).await == "ran").await;
    }
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn only_the_claim_waits() {
    let primary = Redis::start().await;
    let _replica = replica_of(&primary).await;
    let engine = Engine::new(primary.store());
    all_are("ran", &engine, 0..30).await;
    assert_eq!(primary.calls("wait").await, 0);
    let mut at_the_start = 0;
    let work = async |_| {
        at_the_start = primary.calls("wait").await;
        pause(800).await;
        Ok::<_, ()>(0)
    };
    assert_eq!(summary(&engine.run(holding(100).lease(Duration::from_secs(1)), work).await), "ran");
    assert!(at_the_start > 0 && primary.calls("wait").await == at_the_start);
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn a_primary_that_has_no_wait_or_forbids_it_is_served() {
    for settings in ["rename-command WAIT \"\"", "user default on nopass ~* +@all -wait"] {
        let primary = Redis::with(settings).await;
        let _replica = replica_of(&primary).await;
        let engine = Engine::new(primary.store());
        assert_eq!([hold(&engine, 0).await, hold(&engine, 1).await], ["ran"; 2]);
    }
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn a_replica_that_has_just_gone_or_is_still_syncing_is_not_waited_for() {
    let primary = Redis::start().await;
    let mut replica = replica_of(&primary).await;
    let engine = Engine::new(primary.store());
    assert_eq!(hold(&engine, 0).await, "ran");
    replica.process.kill();
    assert_eq!(hold(&engine, 1).await, "ran");

    primary.run("CONFIG SET rdb-key-save-delay 20000000").await;
    let _next = Redis::with(&format!("replicaof 127.0.0.1 {}", primary.port)).await;
    until("it syncs", async || primary.info("replication").await.contains("wait_bgsave")).await;
    assert_eq!(hold(&Engine::new(primary.store()), 2).await, "ran");
    primary.run("CLIENT KILL TYPE replica").await;
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn a_failover_keeps_the_claim_and_the_lone_new_primary_is_served() {
    let mut old = Redis::start().await;
    let (new, proxy) = (replica_of(&old).await, Proxy::to(old.port).await);
    let engine = engine_at(&proxy.url());
    let work = async |_| {
        old.process.kill();
        new.run("REPLICAOF NO ONE").await;
        proxy.redirect(new.port);
        assert_eq!(new.keys().await.len(), 1);
        Err::<u32, _>(())
    };
    assert_eq!(summary(&engine.run(holding(0), work).await), "failed");
    assert_eq!([hold(&engine, 0).await, hold(&engine, 1).await], ["outcome-unknown", "ran"]);
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn the_wait_moves_on_from_a_demoted_primary() {
    let old = Redis::start().await;
    let (new, proxy) = (replica_of(&old).await, Proxy::to(old.port).await);
    let engine = engine_at(&proxy.url());
    assert_eq!(hold(&engine, 0).await, "ran");
    new.run("REPLICAOF NO ONE").await;
    old.run(&format!("REPLICAOF 127.0.0.1 {}", new.port)).await;
    proxy.redirect(new.port);
    until("they have swapped", async || {
        new.run("SET probe 1").await;
        new.query::<u32>(&["WAIT", "1", "100"]).await == 1
            && old.keys().await.contains(&"probe".into())
    })
    .await;
    assert_eq!(hold(&engine, 1).await, "ran");
    assert!(new.calls("eval").await > 0, "the claim was written again for its `WAIT`");
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn in_a_cluster_only_the_primary_with_a_replica_waits() {
    let (cluster, _replica) = Cluster::with_replica().await;
    let config = cluster::Config::from_urls(Vec::from_iter(cluster.nodes.iter().map(Redis::url)));
    let pool = config.create_pool(Some(Runtime::Tokio1)).unwrap();
    let pooled = Engine::new(RedisStore::from_cluster_pool(pool));
    for engine in [engine_at(&cluster.address()), pooled] {
        cluster.nodes[0].run("FLUSHALL").await;
        let (engine, before) =
            (engine.prefix(&idempotent_tests::new_key()), cluster.nodes[0].calls("wait").await);
        for key in 0..40 {
            assert_eq!(hold(&engine, key).await, "ran");
        }
        let claims = cluster.nodes[0].keys().await.len() as u64;
        assert!(claims > 0 && cluster.nodes[0].calls("wait").await - before >= claims);
    }
}
