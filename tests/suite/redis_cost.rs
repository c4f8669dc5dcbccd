//! What each request sends to Redis, counted on the wire.

use std::time::{Duration, Instant};

use futures::future::join_all;
use idempotent_actix::{Idempotency, RedisStore};
use idempotent_core::{Engine, Job, Outcome};
use idempotent_tests::{app::Server, new_key, pause, proxy::Proxy, redis::Redis};

use crate::basic_routes;

/// Each command is an array that starts with a short upper-case name.
fn commands(proxy: &Proxy) -> usize {
    let sent = proxy.take_sent().concat();
    let lines: Vec<_> = sent.split(|&byte| byte == b'\n').collect();
    let starts_command = |three: &&[&[u8]]| {
        three[0].starts_with(b"*") && three[1].starts_with(b"$") && three[2][0].is_ascii_uppercase()
    };
    lines.windows(3).filter(starts_command).count()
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
    let server = warmed(&proxy).await;
    for _ in 0..20 {
        let key = new_key();
        for (summary, trips) in [("201", 2), ("201 replay", 1)] {
            server.keyed("/orders", &key).await.is(summary);
            assert_eq!(commands(&proxy), trips, "{summary}");
        }
    }
    server.post("/orders").send().await.is("400 key-missing");
    assert_eq!(commands(&proxy), 0);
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
        server.runs.reaches(3).await;
        pause(1500).await;
        server.runs.open_gate();
    };
    let (replies, ()) =
        tokio::join!(join_all((0..=WAITERS).map(|_| server.keyed("/gated", "k"))), open);
    assert!(replies.iter().all(|reply| reply.body == replies[0].body));
    // One call each on arrival, and one poller for all.
    let polls = start.elapsed().div_duration_f32(Duration::from_millis(50)) as usize;
    let sent = String::from_utf8_lossy(&proxy.take_sent().concat()).matches("idem:").count();
    assert!((WAITERS..WAITERS + polls + 20).contains(&sent), "{sent} with {polls} polls");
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

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn calls_made_at_once_share_a_command_and_fail_one_by_one() {
    let redis = Redis::start().await;
    let proxy = Proxy::to(redis.port).await;
    let engine = Engine::new(RedisStore::from_url(&proxy.url()).unwrap());
    let run =
        async |key: u32| match engine.run(Job::new("job", key), async |_| anyhow::Ok(key)).await {
            Outcome::Ran(value) if value == key => "ran",
            Outcome::Replayed(value) if value == key => "replayed",
            Outcome::Refused(refusal) => refusal.code().as_str(),
            wrong => panic!("{key}: {wrong:?}"),
        };
    run(0).await;
    let name = redis.keys().await.remove(0);
    proxy.take_sent();
    assert_eq!(join_all((1..=20).map(run)).await, ["ran"; 20]);
    assert_eq!(commands(&proxy), 2);
    // More than fit in one command.
    assert_eq!(join_all((21..=220).map(run)).await, ["ran"; 200]);

    for line in [format!("DEL {name}"), format!("LPUSH {name} x"), "CONFIG SET maxmemory 1".into()]
    {
        redis.run(&line).await;
    }
    let outcomes = join_all([1, 0, 999, 2].map(run)).await;
    assert_eq!(outcomes, ["replayed", "record-unreadable", "store-unavailable", "replayed"]);
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn a_small_batch_stays_open_for_one_turn_and_a_large_one_for_none() {
    let redis = Redis::start().await;
    let proxy = Proxy::to(redis.port).await;
    let engine = Engine::new(RedisStore::from_url(&proxy.url()).unwrap());
    let run = async || engine.run(Job::new("job", "k"), async |_| anyhow::Ok(1)).await;
    let replay_after = async |turns| {
        for _ in 0..turns {
            tokio::task::yield_now().await;
        }
        assert!(matches!(run().await, Outcome::Replayed(1)));
    };
    assert!(matches!(run().await, Outcome::Ran(1)));
    proxy.take_sent();
    for (at_once, turns, expected) in [(1, 1, 1), (15, 1, 1), (16, 1, 2), (1, 2, 2)] {
        tokio::join!(join_all((0..at_once).map(|_| replay_after(0))), replay_after(turns));
        assert_eq!(commands(&proxy), expected, "{at_once} calls, then one after {turns} turns");
    }
}
