//! Redis servers that change, or are not what their address suggests.

use deadpool_redis::{
    Runtime,
    redis::{self, aio::MultiplexedConnection},
    sentinel::{Config, SentinelServerType},
};
use idempotent_core::{Engine, RedisStore};
use idempotent_tests::{
    jobs::{all_are, each_runs_once, engine_at, fix_for, run, summary},
    pause,
    redis::Redis,
    topology::{Cluster, Sentinels, Tls},
    until,
};

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn a_user_without_a_password_signs_in_as_that_user() {
    let redis = Redis::with("user shop on nopass ~* +@all").await;
    redis.run("ACL SETUSER default -@write -@scripting").await;
    let at = format!("127.0.0.1:{}", redis.port);
    let (first, second) = (format!("{at},user=shop"), format!("redis://shop@{at}"));
    each_runs_once(&engine_at(&first), &engine_at(&second), 0..3).await;
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn a_self_signed_redis_is_served_where_its_url_says_insecure() {
    let tls = Tls::start("requirepass secret").await;
    let url = format!("rediss://:secret@127.0.0.1:{}", tls.port);
    all_are("ran", &engine_at(&format!("{url}/#insecure")), 0..3).await;
    assert!(fix_for(&engine_at(&url), 0).await.contains("certificate"));
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn a_cluster_that_is_named_by_one_node_outlives_all_its_primaries() {
    let outlive = async |primaries| {
        let (mut cluster, replica) = Cluster::of_with_replica(primaries).await;
        let engine = engine_at(&cluster.nodes[0].url());
        for first in [0, 30] {
            all_are("ran", &engine, first..first + 30).await;
            pause(500).await;
        }
        cluster.nodes.iter_mut().for_each(|node| node.process.kill());
        // With no majority left, a person promotes it and removes the others.
        replica.run("CLUSTER FAILOVER TAKEOVER").await;
        for node in replica.query::<String>(&["CLUSTER", "NODES"]).await.lines() {
            let _ = replica.try_query::<()>(&["CLUSTER", "FORGET", &node[..40]]).await;
        }
        let rest = ["CLUSTER", "ADDSLOTSRANGE", &(16384 / primaries).to_string(), "16383"];
        let _ = replica.try_query::<()>(&rest).await;
        let mut keys = 100..;
        let runs = async || summary(&run(&engine, keys.next().unwrap()).await) == "ran";
        until("the replica serves", runs).await;
    };
    tokio::join!(outlive(1), outlive(3));
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn a_cluster_that_announces_no_names_is_reached_by_its_numbers() {
    let cluster = Cluster::of(2, "cluster-preferred-endpoint-type hostname").await;
    // Only the first node is reached at the address in the URL.
    let door = idempotent_tests::proxy::Proxy::at(
        "127.0.0.2",
        cluster.nodes[0].port,
        cluster.nodes[0].port,
    )
    .await;
    all_are("ran", &engine_at(&format!("127.0.0.2:{}", door.port)), 0..30).await;
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn redis_at_its_client_limit_is_an_outage() {
    let redis = Redis::with("requirepass secret\nmaxclients 3").await;
    let (client, mut others) = (redis::Client::open(redis.url()).unwrap(), Vec::new());
    for _ in 0..3 {
        others.push(client.get_multiplexed_async_connection().await.unwrap());
    }
    let pool = deadpool_redis::Config::from_url(redis.url()).create_pool(Some(Runtime::Tokio1));
    let engines = [engine_at(&redis.url()), Engine::new(RedisStore::from_pool(pool.unwrap()))];
    for key in 0..10 {
        all_are("store-unavailable", &engines[key as usize % 2], key..key + 1).await;
    }
    let first: &mut MultiplexedConnection = &mut others[0];
    redis::cmd("CONFIG").arg(&["SET", "maxclients", "99"]).exec_async(first).await.unwrap();
    each_runs_once(&engines[0], &engines[1], 10..13).await;
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn a_replica_that_the_sentinels_still_name_is_not_written_to() {
    let patient = "sentinel down-after-milliseconds shop 60000";
    let sentinels = Sentinels::with("replica-read-only no", patient).await;
    sentinels.replica.run("REPLICAOF NO ONE").await;
    sentinels.primary.run(&format!("REPLICAOF 127.0.0.1 {}", sentinels.replica.port)).await;
    all_are("store-unavailable", &engine_at(&sentinels.address()), 0..3).await;
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn a_sentinel_pool_that_could_miss_a_failover_is_refused() {
    let sentinels = Sentinels::start().await;
    sentinels.primary.run("ACL SETUSER shop on >secret ~* +@all -info").await;
    let urls = Vec::from_iter(sentinels.sentinels.iter().map(Redis::url));
    let mut config = Config::from_urls(urls, "shop".to_owned(), SentinelServerType::Master);
    let login = deadpool_redis::RedisConnectionInfo {
        username: Some("shop".into()),
        password: Some("secret".into()),
        ..Default::default()
    };
    config.node_connection_info = Some(deadpool_redis::sentinel::SentinelNodeConnectionInfo {
        tls_mode: None,
        redis_connection_info: Some(login),
    });
    let store = RedisStore::from_sentinel_pool(config.create_pool(Some(Runtime::Tokio1)).unwrap());
    assert!(fix_for(&Engine::new(store), 0).await.contains("`+info`"));
}
