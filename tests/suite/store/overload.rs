//! Under overload new work is refused, running work keeps its lease, and the load ends with its
//! cause. These take the whole machine, so `tests/run` runs them one at a time.

use std::{
    cell::{Cell, RefCell},
    sync::LazyLock,
    time::{Duration, Instant},
};

use actix_web::{post, web};
use futures::future::join_all;
use idempotent_actix::{Idempotency, OnUnknown, idempotent};
use idempotent_tests::{app::Server, new_key, pause, proxy::Proxy, redis::Redis, until};

use crate::basic_routes;

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn a_stall_under_steady_load_ends_with_its_cause() {
    let redis = Redis::start().await;
    let proxy = Proxy::to(redis.port).await;
    proxy.delay_replies(60);
    let idempotency = Idempotency::redis(proxy.url()).unwrap().on_unknown(OnUnknown::Hold);
    let server = Server::start(idempotency.clone(), basic_routes);
    let stall = async {
        pause(1000).await;
        proxy.set_stalled(true);
        pause(6000).await;
        proxy.set_stalled(false);
        Instant::now()
    };
    let send = async |index: u64| {
        pause(index * 1000 / 60).await;
        let key = new_key();
        (Instant::now(), server.keyed("/orders", &key).await.status, key)
    };
    let (replies, ended) = tokio::join!(join_all((0..11 * 60).map(send)), stall);

    let refused: Vec<_> = replies.iter().filter(|(_, status, _)| *status != 201).collect();
    assert!(refused.len() > 100, "the stall refused only {}", refused.len());
    let last = refused.iter().map(|(sent, ..)| sent.saturating_duration_since(ended)).max();
    assert!(last < Some(Duration::from_secs(2)), "refused {last:?} after the stall");
    assert!(proxy.connections() < 100, "{} connections", proxy.connections());
    for some in refused.chunks(50) {
        for retry in join_all(some.iter().map(|(.., key)| server.keyed("/orders", key))).await {
            retry.is("201");
        }
    }
    assert!(idempotency.drain(Duration::from_secs(5)).await);
}

#[post("/large")]
#[idempotent]
async fn large() -> web::Bytes {
    static BODY: LazyLock<web::Bytes> = LazyLock::new(|| {
        let mut body = vec![0; 1_000_000];
        fastrand::Rng::with_seed(1).fill(&mut body);
        body.into()
    });
    BODY.clone()
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn large_replays_hold_up_no_renewal_and_leave_no_load_behind() {
    let redis = Redis::start().await;
    let routes = |app: &mut web::ServiceConfig| basic_routes(app.service(large));
    let idempotency = redis.idempotency().lease_seconds(3);
    let server = Server::start(idempotency.clone(), routes);
    let other = Server::start(redis.idempotency().wait_ms(0), routes);
    other.runs.open_gate();
    server.keyed("/large", "k").await.is("200");

    let (is_over, replays) = (Cell::new(false), Cell::new(0));
    let client = async |_| {
        while !is_over.get() {
            // The server closes a connection whose client is this slow to send again.
            let reply = server.post("/large").key("k").try_send().await;
            replays.set(replays.get() + usize::from(reply.is_ok_and(|it| it.is_replay())));
        }
    };
    let retries = RefCell::new(Vec::new());
    let retry_meanwhile = async {
        let start = Instant::now();
        while start.elapsed() < Duration::from_secs(8) {
            let reply = other.keyed("/gated", "running").await;
            retries.borrow_mut().push(reply.summary());
            pause(200).await;
        }
        is_over.set(true);
    };
    let load = async {
        server.runs.reaches(1).await;
        tokio::join!(join_all((0..700).map(client)), retry_meanwhile);
        server.runs.open_gate();
    };
    tokio::join!(server.keyed("/gated", "running"), load).0.is("201");
    let ended = Instant::now();
    assert_eq!(other.runs.count(), 0, "the lease lapsed: {retries:?}");
    assert!(replays.get() > 100 && retries.borrow().contains(&"409 in-progress".to_owned()));

    for server in [&server, &other] {
        until("it serves", async || server.keyed("/orders", &new_key()).await.status == 201).await;
    }
    assert!(idempotency.drain(Duration::from_secs(5)).await, "background work goes on");
    assert!(ended.elapsed() < Duration::from_secs(5), "{:?}", ended.elapsed());
}
