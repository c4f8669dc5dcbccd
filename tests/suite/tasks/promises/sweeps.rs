//! The first walk through the store is made by one server, and not again and again.

use futures::future::try_join_all;
use idempotent_core::{Job, OnUnknown};
use idempotent_tests::{
    jobs::{engine_at, summary},
    pause,
    process::{Service, example},
    proxy::Proxy,
    redis::Redis,
    until,
};

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn servers_that_start_together_share_the_first_sweep() {
    let redis = Redis::start().await;
    redis
        .query::<()>(&["EVAL", "for n = 1, 20000 do redis.call('SET', 'other:' .. n, '') end", "0"])
        .await;
    let job = Job::new("charge", 1).on_unknown(OnUnknown::Hold);
    assert_eq!(
        summary(&engine_at(&redis.url()).run(job, async |_| Err::<(), _>(())).await),
        "failed"
    );
    let proxy = Proxy::to(redis.port).await;
    proxy.delay_replies(10);
    let scans_of = async |servers: usize| {
        until("the index is gone", async || {
            pause(100).await;
            redis.query::<u32>(&["DEL", "idem:index"]).await == 0
        })
        .await;
        let before = redis.calls("scan").await;
        let counts = (0..servers).map(async |_| engine_at(&proxy.url()).count_held().await);
        assert_eq!(
            try_join_all(counts).await.unwrap(),
            vec![1; servers],
            "each has the whole answer"
        );
        redis.calls("scan").await - before
    };
    let (one, six) = (scans_of(1).await, scans_of(6).await);
    assert!(six < 2 * one, "six servers made {six} scans, and one makes {one}");
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn the_gauges_do_not_restart_a_failed_sweep_at_their_next_reading() {
    let redis = Redis::start().await;
    let proxy = Proxy::to(redis.port).await;
    proxy.hold_back_all(b"SCAN");
    let _service = Service::start(example("observed"), &[("STORE_URL", &proxy.url())]).await;
    // A scan arrives only after its sender has given up on it.
    let scans_after = async |milliseconds| {
        pause(milliseconds).await;
        proxy.deliver_held_back();
        pause(200).await;
        redis.calls("scan").await
    };
    let first = scans_after(14_000).await;
    assert!(first > 0, "no sweep began");
    assert_eq!(scans_after(15_000).await, first);
}
