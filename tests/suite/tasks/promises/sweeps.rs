//! A walk through the store is made by one server, and not again and again.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::SeqCst},
    },
    time::Duration,
};

use futures::future::try_join_all;
use idempotent_core::{
    Attempt, Engine, Job, OnUnknown,
    store::{Call, Listed, Listing, Reply, Store, StoreError, async_trait},
    testing::TestStore,
};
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

/// Counts the walks through a store.
#[derive(Clone, Default)]
struct Walked {
    store: TestStore,
    walks: Arc<AtomicU32>,
}

#[async_trait]
impl Store for Walked {
    async fn call(&self, call: Call<'_>) -> Result<Reply, StoreError> {
        self.store.call(call).await
    }

    async fn ping(&self) -> Result<(), StoreError> {
        self.store.ping().await
    }

    fn list<'a>(&'a self, listing: &'a Listing) -> Listed<'a> {
        self.walks.fetch_add(1, SeqCst);
        self.store.list(listing)
    }
}

#[tokio::test]
async fn sleeping_tasks_are_swept_only_once_a_day_while_no_server_has_work() {
    const HOUR: Duration = Duration::from_hours(1);
    let walked = Walked::default();
    let put_to_sleep = async |key: u32| {
        let server = Engine::new(walked.clone()).allow_data_loss();
        let sleep = async |attempt: Attempt, (): ()| attempt.sleep("a month", 720 * HOUR).await;
        server.task("sleeper", sleep).start().submit(key, &()).await.unwrap();
        server.run_due_tasks().await.unwrap();
        assert!(server.drain(HOUR).await);
    };
    let idle = Engine::new(walked.clone());
    // A list begins a sweep in the background, if one is due.
    let walks_in_two_hours = async || {
        walked.store.advance(2 * HOUR);
        assert_eq!(idle.count_held().await.unwrap(), 0);
        pause(1000).await;
        walked.walks.swap(0, SeqCst)
    };

    put_to_sleep(1).await;
    assert_eq!(walks_in_two_hours().await, 1);
    assert_eq!(walks_in_two_hours().await, 0);
    put_to_sleep(2).await;
    assert_eq!(walks_in_two_hours().await, 1);
    assert_eq!(walks_in_two_hours().await, 0);
    walked.store.advance(24 * HOUR);
    assert_eq!(walks_in_two_hours().await, 1);
}
