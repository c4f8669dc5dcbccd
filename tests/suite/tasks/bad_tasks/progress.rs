//! A long task outlasts any number of interruptions, as long as it gets further each time.

use std::{sync::Arc, time::Duration};

use anyhow::ensure;
use idempotent_actix::{Attempt, Idempotency, MemoryStore, OnUnknown, testing::TestStore};
use idempotent_tests::{pause, until};
use tokio::sync::Semaphore;

use super::{LONG, SECOND, Tally, result_of, submitter, the_held};

const LAST_ATTEMPT: u32 = 6;

/// Each attempt saves one more step, up to `steps`.
async fn climb(attempt: Attempt, steps: u32) -> anyhow::Result<u32> {
    for step in 1..=attempt.number().min(steps) {
        attempt.step(&format!("part-{step}"), async { anyhow::Ok(()) }).await?;
    }
    Ok(attempt.number())
}

async fn climb_and_fall(attempt: Attempt, steps: u32) -> anyhow::Result<u32> {
    let number = climb(attempt, steps).await?;
    ensure!(number == LAST_ATTEMPT, "cut short");
    Ok(number)
}

/// Runs the store's clock fast until `work` is done, so that no delay or lease is waited out.
async fn hurried<T>(store: &TestStore, work: impl Future<Output = T>) -> T {
    let clock = async {
        loop {
            store.advance(SECOND);
            pause(50).await;
        }
    };
    tokio::select! {
        result = work => result,
        never = clock => never,
    }
}

async fn climbs_with_two_attempts(
    store: TestStore,
    work: impl AsyncFn(Attempt, u32) -> anyhow::Result<u32> + Send + Sync + 'static,
) {
    let idempotency = Idempotency::new(store.clone());
    let task = idempotency.task("climb", work).attempts(2).lease(Duration::from_hours(1)).start();
    task.submit(1, &LAST_ATTEMPT).await.unwrap();
    assert_eq!(hurried(&store, result_of::<u32>(&idempotency, "climb", 1)).await, LAST_ATTEMPT);
}

#[tokio::test]
async fn failures_that_each_follow_a_new_step_do_not_hold_a_task() {
    climbs_with_two_attempts(TestStore::new(), climb_and_fall).await;
}

#[tokio::test]
async fn crashes_that_each_follow_a_new_step_do_not_hold_a_task() {
    let store = TestStore::new();
    (1..LAST_ATTEMPT).for_each(|_| store.abandon_next_attempt());
    climbs_with_two_attempts(store, climb).await;
}

#[tokio::test]
async fn a_step_that_an_earlier_attempt_saved_is_no_progress() {
    let store = TestStore::new();
    let idempotency = Idempotency::new(store.clone());
    idempotency.task("climb", climb_and_fall).attempts(2).start().submit(1, &1).await.unwrap();
    assert_eq!(hurried(&store, the_held(&idempotency)).await.last_error(), Some("cut short"));
}

#[tokio::test]
async fn a_drain_that_gives_up_hands_its_tasks_back_with_their_steps_and_attempts() {
    const DEPLOYS: u32 = 3;
    let (store, tally) = (MemoryStore::new(), Tally::default());
    let own = tally.clone();
    let work = async move |attempt: Attempt, _: u32| {
        let first = attempt.step("first", async { anyhow::Ok(attempt.number()) }).await?;
        if own.begun() < DEPLOYS {
            own.hang().await;
        }
        anyhow::Ok((first, attempt.number()))
    };
    let deploy = || {
        let server = Idempotency::new(store.clone());
        // No lease lapses while the test runs.
        server.task("long", work.clone()).attempts(1).lease(10 * LONG).start();
        server
    };
    submitter(&Idempotency::new(store.clone()), "long").submit(1, &0).await.unwrap();
    for count in 1..=DEPLOYS {
        let server = deploy();
        tally.reaches(count).await;
        assert!(!server.drain(SECOND / 10).await);
        until("it is cancelled", async || tally.gone() == count).await;
    }
    assert_eq!(result_of::<(u32, u32)>(&deploy(), "long", 1).await, (1, DEPLOYS + 1));
}

#[tokio::test]
async fn a_drain_that_gives_up_lets_a_task_that_holds_run_on() {
    let idempotency = Idempotency::memory();
    let (tally, gate) = (Tally::default(), Arc::new(Semaphore::new(0)));
    let (own, own_gate) = (tally.clone(), gate.clone());
    let work = async move |attempt: Attempt, (): ()| {
        let _run = own.enter();
        own_gate.acquire().await.map(|_| attempt.number())
    };
    let task = idempotency.task("charge", work).on_unknown(OnUnknown::Hold).start();
    task.submit(1, &()).await.unwrap();
    tally.reaches(1).await;
    assert!(!idempotency.drain(SECOND / 10).await);
    pause(300).await;
    assert_eq!(tally.gone(), 0);
    gate.add_permits(1);
    assert_eq!(result_of::<u32>(&idempotency, "charge", 1).await, 1);
}
