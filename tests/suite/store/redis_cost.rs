//! What each request sends to Redis, counted on the wire.

use std::time::{Duration, Instant};

use futures::future::join_all;
use idempotent_actix::Idempotency;
use idempotent_core::{Engine, Job, Lookup, Outcome};
use idempotent_tests::{
    app::Server,
    jobs::{all_are, run, summary},
    new_key,
    proxy::Proxy,
    redis::Redis,
    topology::Cluster,
    until,
};

use crate::basic_routes;

/// Each command is an array that starts with a short upper-case name. `INFO` goes by the clock, and
/// belongs to no request.
fn commands(proxy: &Proxy) -> usize {
    let sent = proxy.take_sent().concat();
    let lines: Vec<_> = sent.split(|&byte| byte == b'\n').collect();
    let starts_command = |three: &&[&[u8]]| {
        three[0].starts_with(b"*") && three[1].starts_with(b"$") && three[2][0].is_ascii_uppercase()
    };
    lines.windows(3).filter(starts_command).filter(|three| three[2] != b"INFO\r").count()
}

/// A server whose one client connection has loaded the scripts and connected to Redis.
async fn warmed(proxy: &Proxy) -> Server {
    let idempotency = Idempotency::redis(proxy.url()).unwrap().lease_seconds(600).wait_ms(60_000);
    let server = Server::start(idempotency, basic_routes);
    for key in ["a", "a", "b", "b"] {
        server.keyed("/orders", key).await;
    }
    proxy.take_sent();
    server
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn a_first_request_costs_two_round_trips_and_a_replay_one() {
    let redis = Redis::start().await;
    let proxy = Proxy::to(redis.port).await;
    let start = Instant::now();
    let (server, mut others) = (warmed(&proxy).await, 0);
    for _ in 0..20 {
        let key = new_key();
        for (summary, trips) in [("201", 2), ("201 replay", 1)] {
            server.keyed("/orders", &key).await.is(summary);
            others += commands(&proxy).checked_sub(trips).expect(summary);
        }
    }
    server.post("/orders").send().await.is("400 key-missing");
    others += commands(&proxy);
    // The stage of any move is read every two seconds.
    assert!(others as u64 <= start.elapsed().as_secs() / 2, "{others} other commands");
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn waiters_do_not_multiply_the_load() {
    const WAITERS: usize = 200;
    let redis = Redis::start().await;
    let proxy = Proxy::to(redis.port).await;
    let server = warmed(&proxy).await;
    let start = Instant::now();
    let open = async {
        server.runs.sees_requests(4 + 1 + WAITERS).await;
        let gets = redis.calls("mget").await;
        until("they have polled for a while", async || redis.calls("mget").await > gets + 20).await;
        server.runs.open_gate();
    };
    let (replies, ()) =
        tokio::join!(join_all((0..=WAITERS).map(|_| server.keyed("/gated", "k"))), open);
    assert!(replies.iter().all(|reply| reply.body == replies[0].body));
    // Each sends a claim and asks for the lease on arrival. Then one polls for all.
    let polls = start.elapsed().div_duration_f32(Duration::from_millis(50)) as usize;
    let sent = String::from_utf8_lossy(&proxy.take_sent().concat()).into_owned();
    let sent = sent.matches("idem:").count() - sent.matches("idem:probe-").count();
    assert!((WAITERS..2 * WAITERS + polls + 20).contains(&sent), "{sent} with {polls} polls");
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn no_key_credential_or_request_body_reaches_redis() {
    let redis = Redis::start().await;
    let proxy = Proxy::to(redis.port).await;
    let server = warmed(&proxy).await;
    let call = server.post("/orders?q=hunter2").key("hunter2").header("Authorization", "hunter2");
    call.json(r#""hunter2""#).send().await.is("201");
    let sent = String::from_utf8_lossy(&proxy.take_sent().concat()).into_owned();
    assert!(sent.contains("idem:") && !sent.contains("hunter2"), "{sent}");
}

/// An engine that has found its server to be one keyspace, and so lets calls share a script.
async fn batching(redis: &Redis) -> Engine {
    let engine = Engine::new(redis.store());
    until("reads share a script", async || scripts_for_reads(redis, &engine, 2, 0).await == 1)
        .await;
    engine
}

/// Makes some reads at once, and one more after some turns of the event loop.
async fn scripts_for_reads(redis: &Redis, engine: &Engine, at_once: usize, turns: usize) -> u64 {
    let read_after = async |turns| {
        for _ in 0..turns {
            tokio::task::yield_now().await;
        }
        engine.status(&Lookup::new("job", "k")).await.unwrap();
    };
    redis.run("CONFIG RESETSTAT").await;
    tokio::join!(join_all((0..at_once).map(|_| read_after(0))), read_after(turns));
    redis.calls("evalsha").await
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn calls_made_at_once_share_a_script_and_fail_one_by_one() {
    let redis = Redis::start().await;
    let engine = batching(&redis).await;
    all_are("ran", &engine, 0..1).await;
    let name = redis.keys().await.into_iter().find(|name| !name.contains("probe")).unwrap();
    // More than fit in one script.
    let outcomes = join_all((1..=100).map(|key| run(&engine, key))).await;
    assert!(outcomes.iter().all(|outcome| summary(outcome) == "ran"));
    assert!(redis.calls("evalsha").await < 10);

    for line in [format!("DEL {name}"), format!("LPUSH {name} x"), "CONFIG SET maxmemory 1".into()]
    {
        redis.run(&line).await;
    }
    let outcomes =
        join_all([1, 0, 999, 2].map(async |key| summary(&run(&engine, key).await))).await;
    assert_eq!(outcomes, ["replayed", "record-unreadable", "store-unavailable", "replayed"]);
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn a_small_batch_stays_open_for_one_turn_and_a_large_one_for_none() {
    let redis = Redis::start().await;
    let engine = batching(&redis).await;
    for (at_once, turns, expected) in [(1, 1, 1), (15, 1, 1), (16, 1, 2), (1, 2, 2)] {
        let scripts = scripts_for_reads(&redis, &engine, at_once, turns).await;
        assert_eq!(scripts, expected, "{at_once} calls, then one after {turns} turns");
    }
}

#[tokio::test]
#[ignore = "needs Valkey: use tests/run"]
async fn on_valkey_new_keys_and_replays_take_no_script_and_a_late_save_is_still_fenced() {
    let valkey = Cluster::of_one_valkey().await;
    let (engine, start) = (Engine::new(valkey.store()), std::time::Instant::now());
    all_are("ran", &engine, 0..60).await;
    all_are("replayed", &engine, 0..60).await;
    // The stage of any move is read every two seconds, and the first reading loads the script.
    let scripts = valkey.calls("evalsha").await + valkey.calls("eval").await;
    assert!(scripts <= 2 + start.elapsed().as_secs() / 2, "{scripts} scripts");

    let job = || Job::new("job", "late");
    valkey.run("FLUSHALL").await;
    let overtaken = engine.run(job(), async |_| {
        // With less than its retention left, the claim's lease has lapsed.
        valkey.run(&format!("PEXPIRE {} 60000", valkey.keys().await[0])).await;
        assert!(matches!(engine.run(job(), async |_| anyhow::Ok(2)).await, Outcome::Ran(2)));
        anyhow::Ok(1)
    });
    assert!(matches!(overtaken.await, Outcome::Ran(1)));
    assert!(matches!(engine.run(job(), async |_| anyhow::Ok(3)).await, Outcome::Replayed(2)));
}
