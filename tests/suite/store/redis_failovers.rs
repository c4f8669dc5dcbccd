//! Primaries that change, freeze or cannot write, and replicas that are waited for.

use std::{
    cell::Cell,
    time::{Duration, Instant},
};

use deadpool_redis::{Runtime, cluster, sentinel};
use futures::future::join_all;
use idempotent_core::{Engine, Job, OnUnknown, Outcome, RedisStore};
use idempotent_tests::{
    jobs::{all_are, each_runs_once, engine_at, fix_for, guid, run, summary},
    pause,
    proxy::Proxy,
    redis::Redis,
    topology::{Cluster, Sentinels, replica_of},
    until,
};

mod holding;
mod idle;
mod placeholders;

async fn is_primary(redis: &Redis) -> bool {
    // A Sentinel closes the connections of a server whose role it changes.
    redis
        .try_query::<String>(&["INFO", "replication"])
        .await
        .is_ok_and(|it| it.contains("role:master"))
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn a_planned_failover_loses_no_key_claimed_two_seconds_after_the_promotion() {
    let group = Sentinels::start().await;
    let urls: Vec<_> = group.sentinels.iter().map(Redis::url).collect();
    let config =
        sentinel::Config::from_urls(urls, "shop".into(), sentinel::SentinelServerType::Master);
    let pool = config.create_pool(Some(Runtime::Tokio1)).unwrap();
    let (busy, idle) = (engine_at(&group.address()), engine_at(&group.address()));
    let pooled = Engine::new(RedisStore::from_sentinel_pool(pool));
    for (key, engine) in [(0, &busy), (1, &idle), (2, &pooled)] {
        all_are("ran", engine, key..key + 1).await;
    }

    let fail_over = ["SENTINEL", "FAILOVER", "shop"];
    until("it starts", async || group.sentinels[2].try_query::<()>(&fail_over).await.is_ok()).await;
    until("the replica is promoted", async || is_primary(&group.replica).await).await;
    let (promoted, mut key) = (Instant::now(), 1000);
    while promoted.elapsed() < Duration::from_secs(2) {
        key += 1;
        let _ = run(&busy, key).await;
        pause(20).await;
    }
    let other = engine_at(&group.address());
    for (first, engine) in [(100, &busy), (200, &idle), (300, &pooled)] {
        each_runs_once(engine, &other, first..first + 20).await;
    }
    assert!(is_primary(&group.primary).await, "the old primary must still take writes");
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn sentinels_have_no_password_the_primarys_or_their_own() {
    let check = async |sentinels: &str, option: &str| {
        let sentinels = format!("sentinel auth-pass shop secret\n{sentinels}");
        let group = Sentinels::with("requirepass secret\nmasterauth secret", &sentinels).await;
        let engine = engine_at(&format!("{},password=secret{option}", group.address()));
        all_are("ran", &engine, 0..1).await;
        group
    };
    let (_, _, own) = tokio::join!(
        check("", ""),
        check("requirepass secret", ""),
        check("requirepass other", ",sentinelPassword=other"),
    );
    let fix = fix_for(&engine_at(&format!("{},password=secret", own.address())), 0).await;
    assert!(fix.contains("sentinelPassword") && !fix.contains("secret"), "{fix}");
    let misnamed = own.address().replace("=shop", "=shoe,sentinelPassword=other");
    assert!(fix_for(&engine_at(&misnamed), 0).await.contains("serviceName"));
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn keys_are_served_while_every_sentinel_is_frozen() {
    let group = Sentinels::start().await;
    let engine = engine_at(&group.address());
    all_are("ran", &engine, 0..1).await;
    group.sentinels.iter().for_each(|sentinel| sentinel.process.signal("STOP"));
    for key in 1..30 {
        all_are("ran", &engine, key..key + 1).await;
        pause(100).await;
    }
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn a_frozen_cluster_node_costs_only_its_own_keys() {
    let (cluster, replica) = Cluster::with_replica().await;
    let from_url = || Engine::new(RedisStore::from_url(&cluster.address()).unwrap());
    let config = cluster::Config::from_urls(Vec::from_iter(cluster.nodes.iter().map(Redis::url)));
    let pool = config.create_pool(Some(Runtime::Tokio1)).unwrap();
    let (owner, pooled) = (from_url(), Engine::new(RedisStore::from_cluster_pool(pool)));

    // Each key is run and forgotten, to learn where it lives.
    let (mut frozen, mut healthy) = (Vec::new(), Vec::new());
    for key in 0..60 {
        all_are("ran", &pooled, key..key + 1).await;
        let is_first = !cluster.nodes[0].keys().await.is_empty();
        if is_first { &mut frozen } else { &mut healthy }.push(key);
        join_all(cluster.nodes.iter().map(|node| node.run("FLUSHALL"))).await;
    }
    let (running, new) = healthy.split_at(healthy.len() / 2);

    let (started, may_end) = (Cell::new(0), Cell::new(false));
    let long_job = async |key: &u32| {
        let job = Job::new("job", guid(*key)).lease(Duration::from_secs(3));
        let work = async |_| {
            started.set(started.get() + 1);
            until("the test is over", async || may_end.get()).await;
            Ok::<_, ()>(*key)
        };
        summary(&[&owner, &pooled][*key as usize % 2].run(job, work).await)
    };
    let meanwhile = async {
        until("the jobs run", async || started.get() == running.len()).await;
        cluster.nodes[0].process.signal("STOP");
        let latecomer = from_url();
        let engines = [&owner, &pooled, &latecomer];
        let refused = join_all(engines.map(|engine| run(engine, frozen[0]))).await;
        assert!(refused.iter().all(|it| summary(it) == "store-unavailable"), "{refused:?}");
        for (key, engine) in new.iter().zip(engines.iter().cycle()) {
            all_are("ran", engine, *key..key + 1).await;
        }
        latecomer.ping().await.unwrap();

        until("the replica takes over", async || is_primary(&replica).await).await;
        for (key, engine) in frozen[1..].iter().zip(engines) {
            until("its keys are served", async || summary(&run(engine, *key).await) == "ran").await;
        }
        for key in running {
            let retry = Job::new("job", guid(*key)).wait(Duration::ZERO);
            assert_eq!(
                summary(&latecomer.run(retry, async |_| Ok::<_, ()>(0)).await),
                "in-progress"
            );
        }
        may_end.set(true);
    };
    let (outcomes, ()) = tokio::join!(join_all(running.iter().map(long_job)), meanwhile);
    assert!(outcomes.iter().all(|outcome| *outcome == "ran"));
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn a_replica_and_a_full_server_are_not_ready() {
    let primary = Redis::start().await;
    let replica = replica_of(&primary).await;
    primary.idempotency().ping().await.unwrap();
    assert!(replica.idempotency().ping().await.is_err());
    primary.run("CONFIG SET maxmemory 1").await;
    assert!(primary.idempotency().ping().await.is_err());
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn waiting_for_replicas_holds_up_no_other_call() {
    let primary = Redis::start().await;
    let replica = replica_of(&primary).await;
    let engine = Engine::new(primary.store().wait_for_replicas(1));
    all_are("ran", &engine, 0..60).await;
    replica.process.signal("STOP");
    let is_waiting = async || primary.info("clients").await.contains("blocked_clients:1");
    tokio::join!(all_are("store-unavailable", &engine, 100..130), async {
        until("a claim waits", is_waiting).await;
        all_are("replayed", &engine, 0..1).await;
        assert!(is_waiting().await, "the replay came only after the wait");
    });
    replica.process.signal("CONT");
    all_are("ran", &engine, 200..230).await;
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn a_claim_counts_as_replicated_only_on_the_connection_that_wrote_it() {
    const WAIT: &str = "WAIT\r\n$1\r\n1\r\n";
    let primary = Redis::start().await;
    let (replica, proxy) = (replica_of(&primary).await, Proxy::to(primary.port).await);
    let engine = Engine::new(RedisStore::from_url(&proxy.url()).unwrap().wait_for_replicas(1));
    proxy.take_sent();
    proxy.cut_after(WAIT.as_bytes());
    let work = async |_| Ok::<_, ()>(replica.keys().await.len());
    let outcome = engine.run(Job::new("job", "k"), work).await;
    assert!(matches!(outcome, Outcome::Ran(1)), "{outcome:?}");
    let sent = proxy.take_sent();
    let waits =
        sent.iter().map(|write| String::from_utf8_lossy(write)).filter(|it| it.contains(WAIT));
    assert_eq!(Vec::from_iter(waits.map(|write| write.contains("idem:"))), [true, true]);
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn a_server_without_wait_names_the_setting_and_keeps_the_key_free() {
    let redis = Redis::with("rename-command WAIT \"\"").await;
    let waits = Engine::new(redis.store().wait_for_replicas(1));
    assert!(fix_for(&waits, 0).await.contains("wait_for_replicas"));
    let (mended, job) = (Engine::new(redis.store()), Job::new("job", guid(0)));
    let outcome = mended.run(job.on_unknown(OnUnknown::Hold), async |_| Ok::<_, ()>(0)).await;
    assert_eq!(summary(&outcome), "ran");
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn a_call_that_times_out_cancels_no_handshake() {
    let redis = Redis::with("requirepass secret").await;
    let proxy = Proxy::to(redis.port).await;
    proxy.delay_replies(600);
    let patient = engine_at(&format!("127.0.0.1:{},password=secret", proxy.port));
    let patient = patient.store_timeout(Duration::from_secs(30));
    let hasty = patient.clone().store_timeout(Duration::from_millis(200));
    for key in 0..10 {
        all_are("store-unavailable", &hasty, key..key + 1).await;
    }
    all_are("ran", &patient, 10..11).await;
    assert!(proxy.connections() <= 9, "{} connections", proxy.connections());
}

/// Runs a job on a thread and a runtime of its own, which is then kept idle.
async fn ran_on_a_new_thread(engine: &Engine, key: u32) -> std::sync::mpsc::Sender<()> {
    let (engine, (keep, idle)) = (engine.clone(), std::sync::mpsc::channel());
    let (tell, told) = tokio::sync::oneshot::channel();
    std::thread::spawn(move || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        tell.send(summary(&runtime.block_on(run(&engine, key)))).unwrap();
        let _ = idle.recv();
    });
    assert_eq!(told.await.unwrap(), "ran");
    keep
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn a_new_thread_finds_the_primary_while_every_sentinel_is_frozen() {
    let group = Sentinels::start().await;
    let engine = engine_at(&group.address());
    all_are("ran", &engine, 0..1).await;
    group.sentinels.iter().for_each(|sentinel| sentinel.process.signal("STOP"));
    pause(600).await;
    ran_on_a_new_thread(&engine, 1).await;
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn a_sentinel_pool_needs_nothing_of_a_thread_that_is_idle() {
    let group = Sentinels::start().await;
    let urls: Vec<_> = group.sentinels.iter().map(Redis::url).collect();
    let config =
        sentinel::Config::from_urls(urls, "shop".into(), sentinel::SentinelServerType::Master);
    let pool = config.create_pool(Some(Runtime::Tokio1)).unwrap();
    let engine = Engine::new(RedisStore::from_sentinel_pool(pool));
    let mut idle = Vec::new();
    for key in 0..4 {
        idle.push(ran_on_a_new_thread(&engine, key).await);
        // The next thread then reads the layout in the background, and may go idle half-way.
        pause(300).await;
    }
    all_are("replayed", &engine, 0..4).await;
}
