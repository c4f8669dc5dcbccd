//! Steps inside steps, and tasks that wait for others.

use std::sync::Arc;

use anyhow::{Context, ensure};
use idempotent_actix::{Attempt, Idempotency, MemoryStore};
use idempotent_tests::{pause, postgres::Postgres, until};

use super::{LONG, SECOND, Tally, lasting_redis, result_of, submitter, the_held};

#[tokio::test]
async fn a_step_that_fails_with_the_one_inside_it_runs_again() {
    let idempotency = Idempotency::memory();
    let work = async |attempt: Attempt, (): ()| {
        let inner = async {
            ensure!(attempt.number() > 1, "503");
            Ok(attempt.number())
        };
        attempt.step("outer", attempt.step("inner", inner)).await
    };
    idempotency.task("nested", work).start().submit(1, &()).await.unwrap();
    assert_eq!(result_of::<u32>(&idempotency, "nested", 1).await, 2);
}

#[tokio::test]
async fn a_second_input_under_one_label_is_not_dropped_by_the_next_attempt() {
    let idempotency = Idempotency::memory();
    let child = submitter(&idempotency, "child");
    let work = async move |attempt: Attempt, (): ()| {
        attempt.step("first", child.submit(attempt.derived_key("child"), &1)).await?;
        child.submit(attempt.derived_key("child"), &2).await
    };
    idempotency.task("parent", work).start().submit(1, &()).await.unwrap();
    let parent = the_held(&idempotency).await;
    assert!(parent.attempt() == 1 && parent.last_error().unwrap().contains("request-mismatch"));
}

#[tokio::test]
async fn a_parent_goes_on_when_the_task_in_its_place_waits_for_what_it_holds() {
    let idempotency = Idempotency::memory();
    let (child, lock) = (submitter(&idempotency, "child"), Arc::new(tokio::sync::Mutex::new(())));
    let work = async move |_, number: u32| {
        let _held = lock.lock().await;
        anyhow::Ok(child.wait(number, SECOND).await?.unwrap_or(number))
    };
    let parents = idempotency.task("parent", work).concurrency(1).start();
    for number in 0..2 {
        parents.submit(number, &number).await.unwrap();
    }
    for number in 0..2 {
        assert_eq!(result_of::<u32>(&idempotency, "parent", number).await, number);
    }
}

#[tokio::test]
async fn only_so_many_parents_wait_at_once() {
    let (idempotency, tally) = (Idempotency::new(MemoryStore::new()), Tally::default());
    let (child, own) = (submitter(&idempotency, "child"), tally.clone());
    let work = async move |_, (): ()| {
        let _run = own.enter();
        child.wait(0, LONG).await?.context("no result")
    };
    let parents = idempotency.task("parent", work).concurrency(8).start();
    for number in 0..1200 {
        parents.submit(number, &()).await.unwrap();
    }
    tally.reaches(1024).await;
    pause(1500).await;
    assert!(tally.begun() <= 1024 + 8, "{} wait", tally.begun());
    idempotency.drain(SECOND / 10).await;
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn overdue_work_is_listed_and_ended_on_a_full_redis() {
    let (redis, tally) = (lasting_redis().await, Tally::default());
    let (idempotency, own) = (redis.idempotency(), tally.clone());
    let work = async move |_, (): ()| {
        own.hang().await;
        anyhow::Ok(())
    };
    let task = idempotency.task("hangs", work).overdue_after(2 * SECOND).start();
    task.submit(1, &()).await.unwrap();
    redis.run("CONFIG SET maxmemory 1").await;
    let overdue = the_held(&idempotency).await;
    assert!(idempotency.forget(&overdue.lookup()).await.unwrap());
    assert_eq!(tally.gone(), 1);
}

#[tokio::test]
async fn a_drain_holds_a_task_that_is_overdue() {
    let (idempotency, tally) = (Idempotency::memory(), Tally::default());
    let work = async move |_, (): ()| {
        tally.hang().await;
        anyhow::Ok(())
    };
    let task = idempotency.task("hangs", work).overdue_after(SECOND / 10).start();
    task.submit(1, &()).await.unwrap();
    assert!(the_held(&idempotency).await.is_overdue());
    assert!(!idempotency.drain(SECOND / 10).await);
    until("it is held", async || !the_held(&idempotency).await.is_overdue()).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn a_task_cannot_wait_while_it_holds_a_connection_that_its_child_may_need() {
    let postgres = Postgres::start().await;
    let idempotency = Idempotency::new(postgres.store(2).await);
    let child = submitter(&idempotency, "child");
    let work = async move |attempt: Attempt, (): ()| {
        attempt.transaction().connection().await?;
        anyhow::Ok(child.wait(1, LONG).await?)
    };
    idempotency.task("parent", work).attempts(1).start().submit(1, &()).await.unwrap();
    let parent = the_held(&idempotency).await;
    assert!(parent.last_error().unwrap().contains("before its own transaction"));
}
