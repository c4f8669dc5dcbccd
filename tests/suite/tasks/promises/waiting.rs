//! `wait` outlasts a passing fault, and costs the store no more for many waiters than for one.

use std::{
    future::ready,
    time::{Duration, Instant},
};

use futures::future::try_join_all;
use idempotent_actix::{Idempotency, RefusalCode, Task};
use idempotent_core::store::StoreError;
use idempotent_tests::{faulty::Faulty, until};

use super::{LONG, double};

/// A server that only waits, through the faults, and one that runs the task, around them.
fn servers(store: &Faulty) -> (Task<u32, u32>, Task<u32, u32>) {
    let waiter = Idempotency::new(store.clone()).task("double", double).concurrency(0).start();
    (waiter, Idempotency::new(store.inner.clone()).task("double", double).start())
}

fn fail(store: &Faulty) {
    store.before_each_call(|_, _| ready(Err(StoreError::unavailable("down"))));
}

async fn mend_after_a_poll(store: &Faulty) {
    until("a poll fails", async || !store.take_calls().is_empty()).await;
    // A call is made again at once where that is safe.
    idempotent_tests::pause(500).await;
    store.mend();
}

#[tokio::test]
async fn a_wait_goes_on_through_failed_polls() {
    let store = Faulty::default();
    let (waiter, runner) = servers(&store);
    runner.submit(1, &2).await.unwrap();
    fail(&store);
    assert_eq!(tokio::join!(waiter.wait(1, LONG), mend_after_a_poll(&store)).0.unwrap(), Some(4));
}

#[tokio::test]
async fn a_wait_fails_only_at_its_limit_and_only_if_its_last_poll_did() {
    let store = Faulty::default();
    let (waiter, _) = servers(&store);
    fail(&store);
    let (start, limit) = (Instant::now(), Duration::from_secs(1));
    assert_eq!(waiter.wait(1, limit).await.unwrap_err().code(), RefusalCode::StoreUnavailable);
    assert!(start.elapsed() >= limit, "it gave up after {:?}", start.elapsed());
    store.take_calls();
    assert_eq!(tokio::join!(waiter.wait(1, 4 * limit), mend_after_a_poll(&store)).0.unwrap(), None);
}

#[tokio::test]
async fn waiters_on_one_key_share_a_poll() {
    const WAITERS: usize = 50;
    let store = Faulty::default();
    let (waiter, runner) = servers(&store);
    let polls_of = async |waiters| {
        try_join_all((0..waiters).map(|_| waiter.wait(1, Duration::from_secs(2)))).await.unwrap();
        store.take_calls().len()
    };
    let (one, many) = (polls_of(1).await, polls_of(WAITERS).await);
    // Each may look for itself when it begins and when it gives up.
    assert!(many <= 3 * one + 2 * WAITERS, "{many} polls, where one waiter makes {one}");

    let patient = try_join_all((0..WAITERS).map(|_| waiter.wait(1, LONG)));
    let impatient = async {
        assert_eq!(waiter.wait(1, Duration::from_millis(100)).await.unwrap(), None);
        runner.submit(1, &2).await.unwrap();
    };
    assert_eq!(tokio::join!(impatient, patient).1.unwrap(), [Some(4); WAITERS]);
}

#[tokio::test]
async fn a_waiter_that_is_dropped_takes_no_other_with_it() {
    let store = Faulty::default();
    let (waiter, runner) = servers(&store);
    let leaves = async {
        tokio::time::timeout(Duration::from_millis(100), waiter.wait(1, LONG)).await.unwrap_err();
        runner.submit(1, &2).await.unwrap();
    };
    assert_eq!(tokio::join!(leaves, waiter.wait(1, LONG)).1.unwrap(), Some(4));
}
