//! A signal that cannot reach its task is never left unseen, and `finish_tasks` finishes.

use serde_json::{Value, json};

use super::*;

#[tokio::test]
async fn a_signal_that_no_server_can_decrypt_holds_its_task_until_one_can() {
    let (store, without_key) = test_service();
    let with_key = || Idempotency::new(store.clone()).encrypt_with(KEY.parse().unwrap());
    let order = async |attempt: Attempt, _: u32| anyhow::Ok(attempt.signal("paid", DAY).await?);
    let orders_on = |it: &Idempotency| -> Orders { it.task("order", order).attempts(1).start() };
    orders_on(&without_key).submit(1, &0).await.unwrap();
    without_key.run_due_tasks().await.unwrap();
    let sender = with_key().task("order", order).concurrency(0).start();
    assert_eq!(send(&sender, 1, "paid").await, Sent::Accepted);
    without_key.finish_tasks(&store).await.unwrap();
    let entry = held(&without_key).await.remove(0);
    assert!(entry.last_error().unwrap().contains("record-unreadable"), "{entry:?}");

    assert!(without_key.drain(LONG).await);
    let mended = with_key();
    let orders = orders_on(&mended);
    assert!(mended.release(&entry.lookup()).await.unwrap());
    mended.finish_tasks(&store).await.unwrap();
    assert_eq!(paid(&orders, 1).await.unwrap(), "paid");
}

#[tokio::test]
async fn a_task_that_has_its_signal_and_no_server_is_stranded() {
    let (store, gone) = test_service();
    orders_on(&gone).submit_all([(1, 0), (2, 0)]).await.unwrap();
    gone.run_due_tasks().await.unwrap();
    assert!(gone.drain(LONG).await);
    let idempotency = Idempotency::new(store.clone());
    send(&idempotency.task("order", order).concurrency(0).start(), 1, "paid").await;
    store.advance(5 * MINUTE);
    let held = held(&idempotency).await;
    assert_eq!(Vec::from_iter(held.iter().map(|it| it.key())), [Some("1")]);
}

#[tokio::test]
async fn a_signal_that_was_too_late_reaches_no_later_task() {
    let (store, idempotency) = test_service();
    let work = async |attempt: Attempt, (): ()| {
        attempt.sleep("night", DAY / 2).await?;
        anyhow::Ok(attempt.signal::<u32>("paid", MINUTE).await?)
    };
    let (task, lookup) = (idempotency.task("order", work).start(), Lookup::new("order", 1));
    task.submit(1, &()).await.unwrap();
    idempotency.run_due_tasks().await.unwrap();
    assert_eq!(task.send(1, "paid", &5).await.unwrap(), Sent::Accepted);
    assert!(idempotency.stop(&lookup).await.unwrap());
    assert_eq!(task.send(1, "paid", &5).await.unwrap(), Sent::TooLate);
    assert!(idempotency.forget(&lookup).await.unwrap());
    task.submit(1, &()).await.unwrap();
    idempotency.finish_tasks(&store).await.unwrap();
    assert_eq!(task.wait(1, LONG).await.unwrap(), Some(None));

    let deep = (0..127).fold(Value::Null, |inner, _| json!([inner]));
    assert_eq!(task.send(2, "paid", &deep).await.unwrap_err().code(), RefusalCode::RequestTooLarge);
}

#[tokio::test]
async fn finish_tasks_keeps_a_signal_for_a_year_and_ends_a_parent_of_a_sleeper() {
    let (store, idempotency) = test_service();
    let child = async |attempt: Attempt, (): ()| {
        attempt.sleep("year", 365 * DAY).await?;
        anyhow::Ok(attempt.signal::<u32>("paid", MINUTE).await?)
    };
    let child = idempotency.task("child", child).start();
    child.send(1, "paid", &5).await.unwrap();
    let parent = async move |_, (): ()| {
        child.submit(1, &()).await?;
        anyhow::Ok(child.wait(1, LONG).await?.flatten())
    };
    let parent = idempotency.task("parent", parent).start();
    parent.submit(1, &()).await.unwrap();
    idempotency.finish_tasks(&store).await.unwrap();
    assert_eq!(parent.wait(1, Duration::ZERO).await.unwrap(), Some(Some(5)));
}

#[tokio::test]
async fn finish_tasks_goes_on_through_two_crashes() {
    for _ in 0..20 {
        let (store, idempotency) = test_service();
        let orders = idempotency.task("order", order).start();
        (0..2).for_each(|_| store.abandon_next_attempt());
        orders.submit(1, &0).await.unwrap();
        idempotency.finish_tasks(&store).await.unwrap();
        assert_eq!(orders.wait(1, Duration::ZERO).await.unwrap(), Some(None));
    }
}
