//! The one contract, on every store and on Redis as it runs in production.

use std::{cell::Cell, process::Command};

use deadpool_redis::{Config, Runtime};
use idempotent_actix::{
    AspNetRedisStore, Idempotency, MemoryStore, RedisStore,
    testing::{TestStore, check_store},
};
use idempotent_tests::{
    app::Server,
    new_key,
    postgres::Postgres,
    redis::Redis,
    topology::{Cluster, Sentinels, Tls},
    until,
};

use crate::{admin::settling, basic_routes, engine::business_keys, store::redis_faults};

#[tokio::test]
async fn contract_in_memory() {
    tokio::join!(check_store(MemoryStore::new()), check_store(TestStore::new()));
}

async fn check_server(redis: Redis) {
    let aspnet = AspNetRedisStore::new(redis.store());
    tokio::join!(check_store(redis.store()), check_store(aspnet),);
    for key in redis.keys().await {
        assert_ne!(redis.query::<i64>(&["PTTL", &key]).await, -1, "{key} never expires");
    }
    // Each version words a script's errors in its own way.
    redis.run("FLUSHALL").await;
    redis_faults::garbled_records_are_refused(&redis).await;
    redis_faults::a_full_server_refuses_new_keys_and_still_replays(&redis).await;
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn contract_on_redis() {
    check_server(Redis::start().await).await;
}

#[tokio::test]
#[ignore = "needs Redis 6.2: use tests/run"]
async fn contract_on_redis_6() {
    let redis = Redis::build("REDIS_6_SERVER").await;
    assert!(redis.info("server").await.contains("redis_version:6."));
    check_server(redis).await;
}

#[tokio::test]
#[ignore = "needs Valkey: use tests/run"]
async fn contract_on_valkey() {
    let valkey = Redis::build("VALKEY_SERVER").await;
    assert!(valkey.info("server").await.contains("valkey_version"));
    check_server(valkey).await;
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn contract_on_the_services_own_pool() {
    let redis = Redis::start().await;
    let pool = Config::from_url(redis.url()).create_pool(Some(Runtime::Tokio1)).unwrap();
    check_store(RedisStore::from_pool(pool)).await;
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn contract_as_an_acl_user_with_the_least_rights() {
    let rights = "~contract:* +eval +evalsha +get +mget +set +del +pttl +ping +select";
    let redis = Redis::with(&format!("user default off\nuser shop on >p@ss {rights}")).await;
    let at = format!("127.0.0.1:{}", redis.port);
    for address in [
        format!("redis://shop:p%40ss@{at}/2"),
        format!("{at},user=shop,password=p@ss,defaultDatabase=2,abortConnect=False"),
    ] {
        check_store(RedisStore::from_url(&address).unwrap()).await;
    }
    let wrong = Idempotency::redis(format!("{at},user=shop,password=hunter2")).unwrap();
    let shown = format!("{wrong:?} {:?}", wrong.ping().await.unwrap_err());
    assert!(shown.contains("NotConfigured") && !shown.contains("hunter2"), "{shown}");
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn the_documented_rights_are_enough_to_operate_a_cluster() {
    let page = include_str!("../../../docs/stores.md").replace("\\|", "|");
    let table = page.split("### An ACL user").nth(1).unwrap().split("###").next().unwrap();
    let rights = Vec::from_iter(table.split('`').filter(|it| it.starts_with(['~', '+'])));
    let user = format!("user shop on >secret {}", rights.join(" "));
    let cluster = Cluster::of(3, &user).await;
    let address = format!("{},user=shop,password=secret", cluster.address());
    settling::can_be_operated(Idempotency::redis(address).unwrap(), true).await;
    for node in &cluster.nodes {
        let denied: Vec<deadpool_redis::redis::Value> = node.query(&["ACL", "LOG"]).await;
        assert_eq!(denied, []);
    }
}

/// Trust comes from `SSL_CERT_FILE`, so this test runs itself again with that set.
#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn contract_over_tls() {
    if let Ok(address) = std::env::var("TRUSTED_REDIS") {
        return check_store(RedisStore::from_url(&address).unwrap()).await;
    }
    let tls = Tls::start("requirepass secret").await;
    for address in [
        format!("rediss://:secret@localhost:{}", tls.port),
        format!("localhost:{},password=secret,ssl=True,abortConnect=False", tls.port),
        format!("127.0.0.1:{},password=secret,ssl=True,sslHost=localhost", tls.port),
    ] {
        let untrusted = Idempotency::redis(&address).unwrap().ping().await.unwrap_err();
        assert!(format!("{untrusted:?}").contains("certificate"), "{untrusted:?}");
        let mut trusting = Command::new(std::env::current_exe().unwrap());
        trusting.args(["--ignored", "--exact", "store::contract::contract_over_tls"]);
        trusting.env("TRUSTED_REDIS", address).env("SSL_CERT_FILE", &tls.certificate);
        let output = trusting.output().unwrap();
        assert!(String::from_utf8_lossy(&output.stdout).contains(" 1 passed"), "{output:?}");
    }
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn contract_through_a_sentinel_failover() {
    let mut sentinels = Sentinels::start().await;
    let store = RedisStore::from_url(&sentinels.address()).unwrap();
    check_store(store.clone()).await;

    let idempotency = Idempotency::new(store.clone()).lease_seconds(120);
    let server = Server::start(idempotency.clone(), basic_routes);
    let before = server.keyed("/orders", "before").await.is("201");
    let fail_over = async {
        server.runs.reaches(2).await;
        let sees_claim = async || {
            sentinels.replica.keys().await.iter().filter(|key| key.starts_with("idem:")).count()
                == 2
        };
        until("the replica has both records", sees_claim).await;
        sentinels.primary.process.kill();
        server.runs.open_gate();
    };
    let (during, ()) = tokio::join!(server.keyed("/gated", "during"), fail_over);
    let during = during.is("201");

    until("the save lands", async || server.keyed("/gated", "during").await.status == 201).await;
    server.keyed("/gated", "during").await.replays(&during);
    server.keyed("/orders", "before").await.replays(&before);
    assert_eq!(server.runs.count(), 2);
    assert!(sentinels.replica.info("replication").await.contains("role:master"));
    check_store(store).await;
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn contract_on_a_cluster_while_slots_move() {
    let cluster = Cluster::start().await;
    let store = RedisStore::from_url(&cluster.address()).unwrap();
    let idempotency = Idempotency::new(store.clone());
    let (orders, invoices) =
        (Server::start(idempotency.clone(), basic_routes), business_keys::serve(idempotency));
    let (is_done, moved) = (Cell::new(false), Cell::new(0));
    let move_slots = async {
        for from in (0..).take_while(|_| !is_done.get()) {
            moved.set(moved.get() + cluster.move_occupied_slots(from).await);
        }
    };
    let work = async {
        let mut replies = Vec::new();
        while replies.len() < 2 || moved.get() < 100 {
            check_store(store.clone()).await;
            check_store(AspNetRedisStore::new(store.clone())).await;
            business_keys::one_invoice_is_paid_once(&invoices).await;
            let key = format!("{{tag}}}}{{{}", new_key());
            replies.push((orders.keyed("/orders", &key).await.is("201"), key));
        }
        for (first, key) in &replies {
            orders.keyed("/orders", key).await.replays(first);
        }
        is_done.set(true);
    };
    tokio::join!(move_slots, work);
    println!("{} slots moved", moved.get());
}

#[tokio::test]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn contract_on_postgres() {
    let postgres = Postgres::start().await;
    let store = postgres.store(4).await;
    check_store(store.clone()).await;
    business_keys::one_invoice_is_paid_once(&business_keys::serve(Idempotency::new(store))).await;
}
