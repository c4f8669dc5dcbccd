//! Before the handler, a Redis fault is a 503 and no run. After it, the client gets the real
//! response and the save lands later. Neither needs a restart.

use std::time::Duration;

use actix_web::{HttpResponse, post, web};
use deadpool_redis::{Config, Pool, PoolConfig, Runtime, redis};
use idempotent_actix::{
    Idempotency, IdempotencyFilter, Lookup, OnStoreError, OnUnknown, RedisStore, idempotent,
};
use idempotent_tests::{
    app::Server, client::Reply, jobs::engine_at, process::free_port, proxy::Proxy, redis::Redis,
    topology::replica_of, until,
};

use crate::basic_routes;

mod eviction;

/// Holds unknown outcomes, so that a claim or a save that is left behind shows.
fn serve(store: RedisStore) -> Server {
    Server::start(Idempotency::new(store).on_unknown(OnUnknown::Hold), basic_routes)
}

async fn behind_proxy() -> (Redis, Proxy, Server) {
    let redis = Redis::start().await;
    let proxy = Proxy::to(redis.port).await;
    let server = serve(RedisStore::from_url(&proxy.url()).unwrap());
    (redis, proxy, server)
}

/// Sends the key `k`, with `fault` happening while its handler runs.
async fn mid_handler(server: &Server, fault: impl Future<Output = ()>) -> Reply {
    let runs = server.runs.count();
    let inject = async {
        server.runs.reaches(runs + 1).await;
        fault.await;
        server.runs.open_gate();
    };
    tokio::join!(server.keyed("/gated", "k"), inject).0.is("201")
}

#[tokio::test]
async fn down_at_the_claim_is_a_503_that_tells_nothing() {
    let port = free_port();
    let server = serve(RedisStore::from_url(&format!("127.0.0.1:{port}")).unwrap());
    let reply = server.keyed("/orders", "k").await.is("503 store-unavailable");
    assert_eq!((reply.header("retry-after"), server.runs.count()), (Some("5"), 0));
    assert!(!reply.text().contains(&port.to_string()) && !reply.text().contains("refused"));
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn a_restarted_server_is_used_again() {
    let mut redis = Redis::start().await;
    let server = serve(redis.store());
    server.keyed("/orders", "a").await.is("201");
    redis.process.kill();
    server.keyed("/orders", "b").await.is("503 store-unavailable");
    redis.restart().await;
    server.keyed("/orders", "b").await.is("201");
    // A connection that broke while idle costs no request.
    redis.restart().await;
    server.keyed("/orders", "c").await.is("201");
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn down_at_the_save_answers_and_saves_later() {
    let (_redis, proxy, server) = behind_proxy().await;
    let first = mid_handler(&server, async { proxy.set_down(true) }).await;
    server.keyed("/gated", "k").await.is("503 store-unavailable");
    proxy.set_down(false);
    server.keyed("/gated", "k").await.replays(&first);
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn a_claim_that_redis_lost_is_put_back_by_the_save() {
    let mut redis = Redis::start().await;
    let server = serve(redis.store());
    let first = mid_handler(&server, redis.restart()).await;
    server.keyed("/gated", "k").await.replays(&first);
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn a_stall_of_800_ms_fails_nothing() {
    let redis = Redis::start().await;
    let pool = Config::from_url(redis.url()).create_pool(Some(Runtime::Tokio1)).unwrap();
    for (key, store) in [("a", redis.store()), ("b", RedisStore::from_pool(pool))] {
        let server = Server::start(Idempotency::new(store).store_timeout_ms(9000), basic_routes);
        server.keyed("/orders", &format!("warm {key}")).await.is("201");
        redis.run("CLIENT PAUSE 800").await;
        server.keyed("/orders", key).await.is("201");
    }
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn a_stall_of_10_s_refuses_meanwhile_and_leaves_no_claim_behind() {
    let redis = Redis::start().await;
    let server = serve(redis.store());
    server.keyed("/orders", "warm").await.is("201");
    let first = mid_handler(&server, async { redis.process.signal("STOP") }).await;
    for _ in 0..4 {
        server.keyed("/orders", "new").await.is("503 store-unavailable");
    }
    assert_eq!(server.runs.count(), 2);
    redis.process.signal("CONT");
    server.keyed("/gated", "k").await.replays(&first);
    server.keyed("/orders", "new").await.is("201");
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn a_claim_whose_reply_is_lost_is_won_or_taken_back() {
    let (redis, proxy, server) = behind_proxy().await;
    server.keyed("/orders", "warm").await.is("201");
    proxy.cut_after(b"idem:");
    let resent = server.keyed("/orders", "resent").await.is("201");
    server.keyed("/orders", "resent").await.replays(&resent);

    // If the reply that is lost is to an earlier question, the claim is never sent.
    until("a claim has landed unanswered", async || {
        server.keyed("/orders", "resent").await.replays(&resent);
        proxy.lose_replies(server.keyed("/orders", "timed out")).await.is("503 store-unavailable");
        redis.keys().await.len() == 3
    })
    .await;
    assert_eq!(server.runs.count(), 2);
    server.keyed("/orders", "timed out").await.is("201");
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn flushed_scripts_are_sent_again() {
    let redis = Redis::start().await;
    let server = serve(redis.store());
    server.keyed("/orders", "warm").await.is("201");
    let first = mid_handler(&server, redis.run("SCRIPT FLUSH")).await;
    redis.run("SCRIPT FLUSH").await;
    server.keyed("/gated", "k").await.replays(&first);
}

#[tokio::test]
#[ignore = "needs Valkey and Redis 6.2: use tests/run"]
async fn a_claim_on_valkey_is_saved_on_redis_6_and_the_other_way_round() {
    let (new, old) = (Redis::build("VALKEY_SERVER").await, Redis::build("REDIS_6_SERVER").await);
    for (from, to) in [(&new, &old), (&old, &new)] {
        let proxy = Proxy::to(from.port).await;
        let server = serve(RedisStore::from_url(&proxy.url()).unwrap());
        let fail_over = async {
            let name = from.keys().await.remove(0);
            to.set(&name, &from.query::<Vec<u8>>(&["GET", &name]).await).await;
            proxy.redirect(to.port);
            proxy.cut();
        };
        let first = mid_handler(&server, fail_over).await;
        server.keyed("/gated", "k").await.replays(&first);
        to.run("FLUSHALL").await;
    }
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn a_demoted_primary_with_open_sockets_is_left() {
    let (old, proxy, server) = behind_proxy().await;
    let new = replica_of(&old).await;
    let demote = async {
        until("the claim is copied", async || new.keys().await.len() == 1).await;
        new.run("REPLICAOF NO ONE").await;
        old.run(&format!("REPLICAOF 127.0.0.1 {}", new.port)).await;
        proxy.redirect(new.port);
    };
    let first = mid_handler(&server, demote).await;
    server.keyed("/gated", "k").await.replays(&first);
    server.keyed("/orders", "next").await.is("201");
}

pub async fn a_full_server_refuses_new_keys_and_still_replays(redis: &Redis) {
    let server = serve(redis.store());
    let old = server.keyed("/orders", "old").await.is("201");
    let first = mid_handler(&server, redis.run("CONFIG SET maxmemory 1")).await;
    server.keyed("/orders", "new").await.is("503 store-unavailable");
    server.keyed("/orders", "old").await.replays(&old);
    redis.run("CONFIG SET maxmemory 0").await;
    server.keyed("/gated", "k").await.replays(&first);
    server.keyed("/orders", "new").await.is("201");
}

pub async fn garbled_records_are_refused(redis: &Redis) {
    let idempotency = redis.idempotency();
    let server = Server::start(idempotency.clone(), basic_routes);
    for garble in ["SET KEY junk", "SETRANGE KEY 0 9", "APPEND KEY x", "DEL KEY;LPUSH KEY x"] {
        server.keyed("/orders", "k").await.is("201");
        let (name, runs) = (redis.keys().await.remove(0), server.runs.count());
        for line in garble.split(';') {
            redis.run(&line.replace("KEY", &name)).await;
        }
        let damaged: Vec<u8> = redis.query(&["DUMP", &name]).await;
        server.keyed("/orders", "k").await.is("500 record-unreadable");
        assert_eq!((redis.query(&["DUMP", &name]).await, server.runs.count()), (damaged, runs));
        assert!(idempotency.forget(&Lookup::new("POST /orders", "k")).await.unwrap());
        assert!(!redis.keys().await.contains(&name));
        redis.run("FLUSHALL").await;
    }
}

#[post("/counts")]
#[idempotent(lease_seconds = 1)]
async fn counts(pool: web::Data<Pool>) -> String {
    let mut only_connection = pool.get().await.unwrap();
    until("a renewal lands without this connection", async || {
        let sequence = "return redis.call('GETRANGE', redis.call('KEYS', 'idem:*')[1], 9, 12)";
        let read = redis::cmd("EVAL").arg(sequence).arg(0).take();
        read.query_async::<Vec<u8>>(&mut only_connection).await.unwrap() != [0; 4]
    })
    .await;
    redis::cmd("INCR")
        .arg("n")
        .query_async(&mut only_connection)
        .await
        .map(|n: u32| n.to_string())
        .unwrap()
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn a_pool_of_one_serves_the_handler_and_the_store() {
    let redis = Redis::start().await;
    let config = Config { pool: Some(PoolConfig::new(1)), ..Config::from_url(redis.url()) };
    let pool = config.create_pool(Some(Runtime::Tokio1)).unwrap();
    let idempotency = Idempotency::new(RedisStore::from_pool(pool.clone())).wait_ms(60_000);
    let server = Server::start(idempotency, move |app| {
        app.app_data(web::Data::new(pool.clone())).service(counts);
    });
    let (a, b) = tokio::join!(server.keyed("/counts", "k"), server.keyed("/counts", "k"));
    assert_eq!([a.text(), b.text()], ["1", "1"]);
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn a_handler_runs_only_once_the_replicas_have_its_claim() {
    let primary = Redis::start().await;
    let replica = replica_of(&primary).await;
    let server = serve(primary.store().wait_for_replicas(1));
    let first = mid_handler(&server, async { assert_eq!(replica.keys().await.len(), 1) }).await;
    replica.process.signal("STOP");
    server.keyed("/orders", "new").await.is("503 store-unavailable");
    server.keyed("/gated", "k").await.replays(&first);
    assert_eq!(server.runs.count(), 1);
    replica.process.signal("CONT");
    until("it runs", async || server.keyed("/orders", "new").await.summary() == "201").await;
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn a_held_key_never_runs_unprotected_when_its_business_record_fails() {
    let redis = Redis::start().await;
    let idempotency = redis.idempotency().on_unknown(OnUnknown::Hold);
    let server = Server::start(idempotency.on_store_error(OnStoreError::Run), |app| {
        let fails = web::post().to(HttpResponse::BadGateway);
        app.route("/", fails.wrap(IdempotencyFilter::new().business_key(|_| "invoice")));
    });
    server.keyed("/", "k").await.is("502");
    let mut records = Vec::new();
    for name in redis.keys().await {
        records.push((redis.query::<usize>(&["STRLEN", &name]).await, name));
    }
    // Only the key's record has the link to the other, which makes it the longer.
    let (_, keys_own) = records.iter().max().unwrap();
    redis.run(&format!("ACL SETUSER default resetkeys ~{keys_own}")).await;
    server.keyed("/", "k").await.is("500 not-configured");
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn a_takeover_that_arrives_after_its_timeout_holds_nothing() {
    let (redis, proxy, server) = behind_proxy().await;
    let idempotency = Idempotency::redis(proxy.url()).unwrap().on_unknown(OnUnknown::Hold);
    let first = Server::start(idempotency.clone(), basic_routes);
    // If the reply that is lost is to an earlier question, the claim is never sent.
    until("a claim has landed unanswered", async || {
        first.keyed("/orders", "warm").await.is("201");
        redis.run("FLUSHALL").await;
        proxy.lose_replies(first.keyed("/orders", "k")).await.is("503 store-unavailable");
        !redis.keys().await.is_empty()
    })
    .await;
    // The write that vacates it names the same revision, and is repeated until it is answered.
    assert!(idempotency.drain(Duration::from_secs(60)).await);
    let name = redis.keys().await.remove(0);
    assert!((1..=60).contains(&redis.query::<i64>(&["TTL", &name]).await), "it is vacant");
    let vacant: Vec<u8> = redis.query(&["GET", &name]).await;

    // The takeover is now the one call that names the vacant record's revision.
    proxy.hold_back(vacant[1..13].to_vec());
    server.keyed("/orders", "k").await.is("503 store-unavailable");
    until("it is fenced", async || redis.query::<Vec<u8>>(&["GET", &name]).await != vacant).await;
    let scripts = redis.calls("evalsha").await;
    proxy.deliver_held_back();
    until("the takeover arrives", async || redis.calls("evalsha").await > scripts).await;
    server.keyed("/orders", "k").await.is("201");
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn a_key_that_a_plain_command_found_in_use_never_runs_unprotected() {
    let redis = Redis::start().await;
    let idempotency = redis.idempotency().on_unknown(OnUnknown::Hold);
    let server = Server::start(idempotency.on_store_error(OnStoreError::Run), |app| {
        app.route("/", web::post().to(HttpResponse::BadGateway).wrap(IdempotencyFilter::new()));
    });
    server.keyed("/", "k").await.is("502");
    // The claim finds the record, and the script that would read its lease fails.
    redis.run("ACL SETUSER default -eval -evalsha").await;
    server.keyed("/", "k").await.is("500 not-configured");
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn a_key_whose_lease_is_not_read_in_time_never_runs_unprotected() {
    let redis = Redis::start().await;
    let proxy = Proxy::to(redis.port).await;
    // The first goes on to file the held key, which the fault is not meant for.
    let [first, second] = [redis.url(), proxy.url()].map(|address| {
        let idempotency = Idempotency::redis(address).unwrap().on_unknown(OnUnknown::Hold);
        Server::start(idempotency.on_store_error(OnStoreError::Run), |app| {
            app.route("/", web::post().to(HttpResponse::BadGateway).wrap(IdempotencyFilter::new()));
        })
    });
    first.keyed("/", "k").await.is("502");
    // The claim is a plain command. Only a script has a count of keys before the record's name.
    let name = redis.keys().await.remove(0);
    proxy.hold_back(format!("\r\n1\r\n${}\r\n{name}", name.len()));
    second.keyed("/", "k").await.is("503 store-unavailable");
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn a_thread_that_was_blocked_past_a_timeout_keeps_its_connection() {
    let redis = Redis::start().await;
    let engine = engine_at(&redis.url());
    let connections = async || {
        let clients: String = redis.query(&["CLIENT", "LIST"]).await;
        let users = clients.lines().filter(|it| it.contains("cmd=eval"));
        Vec::from_iter(users.filter_map(|it| it.split(' ').next()).map(str::to_owned))
    };
    let lookup = Lookup::new("job", "k");
    engine.status(&lookup).await.unwrap();
    let before = connections().await;
    let block = async { std::thread::sleep(Duration::from_millis(2500)) };
    assert!(futures::future::join(engine.status(&lookup), block).await.0.is_err());
    engine.status(&lookup).await.unwrap();
    assert!(before.len() == 1 && connections().await == before, "{before:?}");
}
