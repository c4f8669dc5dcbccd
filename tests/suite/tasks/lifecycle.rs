//! Accepted work ends in a result or before a person.

mod inputs;
pub(crate) mod stores;
mod transactions;

use std::{
    rc::Rc,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::SeqCst},
    },
    time::Duration,
};

use actix_web::HttpResponse;
use anyhow::ensure;
use futures::TryStreamExt;
use idempotent_actix::{
    Attempt, Idempotency, Job, KeyState, Lookup, MemoryStore, OnUnknown, testing::TestStore,
};
use idempotent_tests::{jobs::summary, redis::Redis, until};
use tokio::sync::Semaphore;

use super::{LONG, state, the_held};

/// Fails its first `failures` attempts, after a step. Gives the attempt of the step, and its own.
async fn flaky(attempt: Attempt, failures: u32) -> anyhow::Result<(u32, u32)> {
    let not_send = Rc::new(attempt.number());
    let first = attempt.step("first", async { anyhow::Ok(*not_send) }).await?;
    ensure!(attempt.number() > failures, "attempt {not_send} failed");
    ensure!(attempt.follows_unknown() == (failures > 0));
    Ok((first, attempt.number()))
}

#[tokio::test]
async fn under_hold_a_panic_holds_it_and_a_person_gives_the_result() {
    let idempotency = Idempotency::memory();
    let work = async |_, _: ()| -> anyhow::Result<u32> { panic!("no {}", 7) };
    let task = idempotency.task("odd", work).on_unknown(OnUnknown::Hold).start();
    task.submit(1, &()).await.unwrap();
    let entry = the_held(&idempotency).await;
    assert_eq!((entry.last_error(), entry.attempt()), (Some("it panicked: no 7"), 1));
    let job = idempotency.run(Job::new("odd", 1), async |_| anyhow::Ok(1)).await;
    assert_eq!(summary(&job), "request-mismatch", "a job must not take a task's record");
    assert!(idempotency.resolve(&entry.lookup(), HttpResponse::Ok().json(5)).await.unwrap());
    assert_eq!(task.wait(1, LONG).await.unwrap(), Some(5));
}

#[tokio::test]
async fn a_lapsed_lease_is_taken_over_and_each_crash_counts() {
    let store = TestStore::new();
    let idempotency = Idempotency::new(store.clone());
    // Only a crash ends this lease, however far the clock runs ahead of a slow attempt.
    let task = idempotency.task("flaky", flaky).attempts(2).lease(Duration::from_hours(1)).start();
    for (key, crashes) in [(1, 1), (2, 2)] {
        (0..crashes).for_each(|_| store.abandon_next_attempt());
        task.submit(key, &(crashes.min(1))).await.unwrap();
        until("it ends", async || {
            store.advance(Duration::from_secs(1));
            matches!(
                state(&idempotency, "flaky", key).await,
                Some(KeyState::Succeeded | KeyState::Unknown)
            )
        })
        .await;
    }
    assert_eq!(task.wait(1, LONG).await.unwrap(), Some((1, 2)));
    let entry = the_held(&idempotency).await;
    assert!(entry.attempt() == 2 && entry.last_error().unwrap().contains("server stopped"));
}

#[tokio::test]
async fn the_delay_grows_and_a_task_that_wakes_a_day_later_is_held() {
    let store = TestStore::new();
    let idempotency = Idempotency::new(store.clone());
    idempotency.task("flaky", flaky).start().submit(1, &99).await.unwrap();
    let mut seconds = 1.0;
    for attempt in 1..=6 {
        let mut next_try = None;
        until("the attempt fails", async || {
            let entry = idempotency.find_unfinished(&Lookup::new("flaky", 1)).await.unwrap();
            next_try = entry.filter(|it| it.attempt() == attempt).and_then(|it| it.next_try_at());
            next_try.is_some()
        })
        .await;
        let delay =
            next_try.unwrap().duration_since(std::time::SystemTime::now()).unwrap_or_default();
        assert!(
            (0.75 * seconds - 2.0..=1.25 * seconds).contains(&delay.as_secs_f64()),
            "{delay:?}"
        );
        idempotency.run_due_tasks().await.unwrap();
        store.advance(if attempt < 6 { delay } else { Duration::from_secs(24 * 3600) });
        seconds *= 2.5;
    }
    let entry = the_held(&idempotency).await;
    assert!(
        entry.attempt() == 6
            && entry.last_error().unwrap().contains("longer ago than its `retry_for`"),
        "{entry:?}"
    );
}

#[tokio::test]
async fn work_that_no_server_takes_or_can_read_comes_before_a_person_and_is_kept() {
    let store = TestStore::new();
    let server = || Idempotency::new(store.clone());
    let (old, new) = (server(), server());
    new.task("other", flaky).start();
    let task = old.task("flaky", flaky).concurrency(0).start();
    task.submit(1, &0).await.unwrap();
    assert_eq!(new.count_held().await.unwrap(), 0);
    store.advance(Duration::from_secs(3 * 24 * 3600));
    assert!(the_held(&new).await.last_error().unwrap().contains("no server takes"));
    assert_eq!(new.unfinished().try_collect::<Vec<_>>().await.unwrap().len(), 1);

    new.task("flaky", async |_, text: String| anyhow::Ok(text)).start();
    until("it is held", async || {
        store.advance(Duration::from_secs(10));
        state(&new, "flaky", 1).await == Some(KeyState::Unknown)
    })
    .await;
    let entry = the_held(&old).await;
    assert_eq!(
        (entry.last_error(), entry.attempt()),
        (Some("its input no longer fits its type"), 0)
    );
    assert!(new.drain(LONG).await);
    server().task("flaky", flaky).start();
    assert!(old.release(&entry.lookup()).await.unwrap());
    assert_eq!(task.wait(1, LONG).await.unwrap(), Some((1, 1)));
}

#[tokio::test]
async fn concurrency_bounds_a_server_and_a_drain_waits_and_takes_no_more() {
    let (store, gate, begun) =
        (MemoryStore::new(), Arc::new(Semaphore::new(0)), Arc::new(AtomicU32::new(0)));
    let declare = |idempotency: &Idempotency| {
        let (gate, begun) = (gate.clone(), begun.clone());
        let work = async move |_, _: ()| {
            begun.fetch_add(1, SeqCst);
            gate.acquire().await.map(|turn| turn.forget())
        };
        idempotency.task("gated", work).concurrency(3).start()
    };
    let first = Idempotency::new(store.clone());
    let task = declare(&first);
    for key in 0..300 {
        task.submit(key, &()).await.unwrap();
    }
    until("three run", async || begun.load(SeqCst) == 3).await;
    let mut drain = Box::pin(first.drain(LONG));
    assert!(tokio::time::timeout(Duration::from_millis(1200), &mut drain).await.is_err());
    task.submit(300, &()).await.unwrap();
    gate.add_permits(301);
    assert!(drain.await);
    assert_eq!(begun.load(SeqCst), 3);
    declare(&Idempotency::new(store));
    for key in 0..=300 {
        assert_eq!(task.wait(key, LONG).await.unwrap(), Some(()));
    }
    assert_eq!(begun.load(SeqCst), 301);
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn a_task_that_no_server_can_open_is_counted() {
    let redis = Redis::with("appendonly yes").await;
    let sealed = redis.idempotency().encrypt_with("A".repeat(43).parse().unwrap());
    sealed.task("flaky", flaky).concurrency(0).start().submit(1, &0).await.unwrap();
    redis.idempotency().task("flaky", flaky).start();
    the_held(&redis.idempotency()).await;
}
