//! Redis endpoints that are not one keyspace, and the ways in which teams name them.

use std::time::Duration;

use idempotent_core::{AspNetRedisStore, Engine, RedisStore, testing::check_store};
use idempotent_tests::{
    jobs::{all_are, each_runs_once, engine_at, fix_for, run, summary},
    redis::Redis,
    shards::{ShardingProxy, Twemproxy},
    topology::{Cluster, replica_of},
    until,
};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
};

fn at(port: u16) -> String {
    format!("127.0.0.1:{port}")
}

async fn native_and_aspnet_keys_run_once(address: &str) {
    each_runs_once(&engine_at(address), &engine_at(address), 0..400).await;
    let aspnet = || AspNetRedisStore::from_url(address).unwrap();
    each_runs_once(&Engine::new(aspnet()), &Engine::new(aspnet()), 0..100).await;
    check_store(RedisStore::from_url(address).unwrap()).await;
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn a_proxy_that_sends_a_script_to_its_first_keys_shard() {
    let proxy = ShardingProxy::start(2).await;
    native_and_aspnet_keys_run_once(&at(proxy.port)).await;
}

#[tokio::test]
#[ignore = "needs Redis and twemproxy: use tests/run"]
async fn twemproxy() {
    let proxy = Twemproxy::start().await;
    native_and_aspnet_keys_run_once(&at(proxy.port)).await;
    for shard in &proxy.shards {
        assert!(shard.keys().await.len() > 100);
    }
    let two_proxies = format!("{0},localhost:{1},proxy=Twemproxy", at(proxy.port), proxy.port);
    all_are("replayed", &engine_at(&two_proxies), 0..30).await;
    engine_at(&at(proxy.port)).ping().await.unwrap();

    let waits = RedisStore::from_url(&at(proxy.port)).unwrap().wait_for_replicas(1);
    assert!(fix_for(&Engine::new(waits), 2000).await.contains("wait_for_replicas"));
}

/// One connection then leads to a server that has the plain commands, and to one that has neither.
#[tokio::test]
#[ignore = "needs Valkey, Redis 6.2 and twemproxy: use tests/run"]
async fn twemproxy_over_shards_on_valkey_and_on_redis_6() {
    let shards = [Redis::build("VALKEY_SERVER").await, Redis::build("REDIS_6_SERVER").await];
    let proxy = Twemproxy::over(shards).await;
    native_and_aspnet_keys_run_once(&at(proxy.port)).await;
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn one_endpoint_that_checks_slots() {
    let cluster = Cluster::of(1, "").await;
    native_and_aspnet_keys_run_once(&cluster.address()).await;
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn a_cluster_given_as_a_plain_connection_string() {
    let cluster = Cluster::start().await;
    let one_node = format!("{},abortConnect=False", at(cluster.nodes[1].port));
    native_and_aspnet_keys_run_once(&one_node).await;
    all_are("replayed", &engine_at(&cluster.address()), 0..400).await;

    let config = deadpool_redis::Config::from_url(cluster.nodes[0].url());
    let plain_pool = Engine::new(RedisStore::from_pool(config.create_pool(None).unwrap()));
    let mut refusals = Vec::new();
    for key in 0..20 {
        refusals.push(format!("{:?}", run(&plain_pool, key).await));
    }
    refusals.retain(|outcome| !outcome.starts_with("Replayed"));
    assert!(!refusals.is_empty() && refusals.iter().all(|it| it.contains("from_cluster_pool")));
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn batching_stops_when_an_endpoint_gains_a_shard() {
    let proxy = ShardingProxy::start(1).await;
    let (engine, mut next) = (engine_at(&at(proxy.port)), 0);
    let mut scripts_for_30_keys = async || {
        for shard in &proxy.shards {
            shard.run("CONFIG RESETSTAT").await;
        }
        next += 30;
        all_are("ran", &engine, next - 30..next).await;
        proxy.shards[0].calls("evalsha").await + proxy.shards[1].calls("evalsha").await
    };
    until("calls are batched", async || scripts_for_30_keys().await < 30).await;
    proxy.add_shard();
    let mut single_rounds = 0;
    until("calls go singly", async || {
        // With more, saves went to the wrong shard and were sent again.
        single_rounds = if scripts_for_30_keys().await == 30 { single_rounds + 1 } else { 0 };
        single_rounds == 3
    })
    .await;
    each_runs_once(&engine, &engine_at(&at(proxy.port)), 1_000_000..1_000_100).await;
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn of_a_primary_and_its_replica_the_primary_is_used() {
    let mut old = Redis::start().await;
    let new = replica_of(&old).await;
    let engine = engine_at(&format!("{},{}", at(new.port), at(old.port)));
    all_are("ran", &engine, 0..1).await;
    until("it is copied", async || new.keys().await.len() == 1).await;
    old.process.kill();
    new.run("REPLICAOF NO ONE").await;
    until("it moves", async || summary(&run(&engine, 1).await) == "ran").await;

    old.restart().await;
    // A server that is much slower to answer than the first is not waited for.
    until("both answer, and are refused", async || {
        let outcome = run(&engine_at(&format!("{},{}", at(new.port), at(old.port))), 2).await;
        summary(&outcome) == "not-configured"
            && format!("{outcome:?}").contains("several primaries")
    })
    .await;
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn every_option_of_stackexchange_redis_is_taken() {
    let redis = Redis::start().await;
    let options = "abortConnect=false,allowAdmin=true,asyncTimeout=1,channelPrefix=a,\
        checkCertificateRevocation=false,configChannel=b,configCheckSeconds=1,connectRetry=1,\
        connectTimeout=1,defaultDatabase=0,defaults=enterprise,highIntegrity=true,\
        highPriorityThreads=true,keepAlive=-1,maintNotifications=auto,maintPostEventRelaxed=1,\
        maintRelaxedTimeout=1,maintRelaxedWindowMax=1,name=c,password=,preserveAsyncOrder=false,\
        protocol=resp3,proxy=None,resolveDns=true,responseTimeout=1,sentinelPassword=d,\
        sentinelUser=e,serviceName=,setlib=false,ssl=false,sslHost=f,sslProtocols=Tls12|Tls13,\
        syncTimeout=1,tcpKeepAlive=true,tiebreaker=,topologyRefreshSeconds=1,tunnel=,user=,\
        version=7.4,writeBuffer=1,$CLIENT=,$CONFIG=cfg";
    let engine = engine_at(&format!("{},{options}", at(redis.port)));
    all_are("ran", &engine, 0..1).await;

    // The kernel lists a socket's keep-alive timer as kind 2.
    if cfg!(target_os = "linux") {
        let peer = format!(":{:04X}", redis.port);
        until("the connection has keep-alive", async || {
            std::fs::read_to_string("/proc/net/tcp").unwrap().lines().any(|socket| {
                let columns: Vec<_> = socket.split_whitespace().collect();
                columns[2].ends_with(&peer) && columns[5].starts_with("02:")
            })
        })
        .await;
    }
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn a_tunnel_is_gone_through() {
    let (redis, tunnel) = (Redis::start().await, TcpListener::bind("127.0.0.1:0").await.unwrap());
    let address = format!("{},tunnel=http:{}", at(redis.port), tunnel.local_addr().unwrap());
    let engine = engine_at(&address).store_timeout(Duration::from_secs(30));
    let relay = async {
        let (mut client, mut head) =
            (BufReader::new(tunnel.accept().await.unwrap().0), String::new());
        while !head.ends_with("\r\n\r\n") {
            client.read_line(&mut head).await.unwrap();
        }
        assert!(head.starts_with(&format!("CONNECT {} HTTP/1.1\r\n", at(redis.port))), "{head}");
        client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await.unwrap();
        let mut server = TcpStream::connect(at(redis.port)).await.unwrap();
        tokio::io::copy_bidirectional(&mut client, &mut server).await
    };
    tokio::select! {
        ended = relay => panic!("{ended:?}"),
        () = all_are("ran", &engine, 0..1) => {}
    }
}
