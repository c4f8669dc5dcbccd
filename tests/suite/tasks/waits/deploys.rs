//! A deploy changes a task while it waits, or while one of its steps is in doubt.

mod in_doubt;

use std::{sync::Arc, time::Duration};

use anyhow::bail;
use futures::future::try_join;
use idempotent_actix::{
    Attempt, Database, Idempotency, KeyState, Lookup, OnUnknown, Task, testing::TestStore,
};
use idempotent_tests::{app::Probe, pause, receipts::shop, until};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Value, json};
use sqlx::SqlitePool;
use tempfile::TempDir;

use super::{DAY, LONG, MINUTE, soon, status, test_service};

#[derive(Deserialize, Serialize)]
struct Paid {
    cents: u64,
}

#[derive(Deserialize, Serialize)]
enum Event {
    Paid { cents: u64 },
}

#[derive(Deserialize, Serialize)]
struct PaidWithTip {
    cents: u64,
    tip: u64,
}

#[derive(Deserialize, Serialize)]
enum NewEvent {
    Refunded,
}

const WITH_TIP: PaidWithTip = PaidWithTip { cents: 500, tip: 50 };

/// A server whose result is the signal, as its type `T` has read it.
fn reading<T>(store: &TestStore) -> (Idempotency, Task<(), Value>)
where
    T: Serialize + DeserializeOwned + 'static,
{
    let work = async |attempt: Attempt, (): ()| {
        let paid = attempt.signal::<T>("paid", DAY).await?;
        anyhow::Ok(serde_json::to_value(paid)?)
    };
    let server = Idempotency::new(store.clone());
    let task = server.task("order", work).on_unknown(OnUnknown::Hold).start();
    (server, task)
}

async fn signalled<T>(store: &TestStore, value: &(impl Serialize + DeserializeOwned)) -> Idempotency
where
    T: Serialize + DeserializeOwned + 'static,
{
    let (server, task) = reading::<T>(store);
    task.submit(1, &()).await.unwrap();
    task.send(1, "paid", value).await.unwrap();
    server.run_due_tasks().await.unwrap();
    server
}

async fn state(server: &Idempotency) -> KeyState {
    status(server, "order", 1).await.state
}

async fn result<T: Serialize + DeserializeOwned>(server: &Idempotency) -> Option<T> {
    server.result(&Lookup::new("order", 1)).await.unwrap()
}

async fn release(server: &Idempotency, store: &TestStore) {
    assert!(server.release(&Lookup::new("order", 1)).await.unwrap());
    server.finish_tasks(store).await.unwrap();
}

/// Gives the cause.
async fn is_held(server: &Idempotency, store: &TestStore) -> String {
    server.finish_tasks(store).await.unwrap();
    let held = status(server, "order", 1).await;
    assert_eq!(held.state, KeyState::Unknown);
    held.last_error.unwrap()
}

async fn is_left_to_a_newer_server<Old, New>(value: New)
where
    Old: Serialize + DeserializeOwned + 'static,
    New: Serialize + DeserializeOwned + 'static,
{
    let store = TestStore::new();
    let old = signalled::<Old>(&store, &value).await;
    for _ in 0..4 {
        let left = status(&old, "order", 1).await;
        assert_eq!((left.state, left.attempt), (KeyState::Waiting, 1));
        store.advance(MINUTE);
        old.run_due_tasks().await.unwrap();
    }
    assert!(old.drain(LONG).await);
    let (new, _) = reading::<New>(&store);
    new.finish_tasks(&store).await.unwrap();
    assert_eq!(result(&new).await, Some(json!(value)));
    assert_eq!(status(&new, "order", 1).await.attempt, 1);
}

#[tokio::test]
async fn a_signal_with_a_new_field_or_variant_is_left_to_a_server_that_reads_it() {
    is_left_to_a_newer_server::<Paid, _>(WITH_TIP).await;
    is_left_to_a_newer_server::<Event, _>(NewEvent::Refunded).await;
}

#[tokio::test]
async fn a_signal_that_no_server_reads_whole_is_held_and_a_release_drops_only_a_field() {
    let store = TestStore::new();
    let server = signalled::<Paid>(&store, &WITH_TIP).await;
    let cause = is_held(&server, &store).await;
    assert!(cause.contains("`paid`") && cause.contains("without such parts"), "{cause}");
    release(&server, &store).await;
    assert_eq!(result(&server).await, Some(json!({"cents": 500})));

    let store = TestStore::new();
    let server = signalled::<Event>(&store, &NewEvent::Refunded).await;
    assert!(is_held(&server, &store).await.contains("does not fit"));
    release(&server, &store).await;
    assert!(is_held(&server, &store).await.contains("does not fit"));
}

#[tokio::test]
async fn a_signal_that_was_sent_as_plain_json_may_be_read_in_part() {
    let server = signalled::<Paid>(&TestStore::new(), &json!(WITH_TIP)).await;
    assert_eq!(result(&server).await, Some(json!({"cents": 500})));

    #[derive(Deserialize, Serialize)]
    struct Wrapped<T> {
        cents: u64,
        event: T,
    }
    let typed = Wrapped { cents: 500, event: json!(1) };
    assert_eq!(state(&signalled::<Paid>(&TestStore::new(), &typed).await).await, KeyState::Waiting);
}

/// Reads its quote beside a slow step that has another inside it.
fn quoting<T>(store: &TestStore, quote: fn() -> T, mails: &Arc<Probe>) -> Idempotency
where
    T: Serialize + DeserializeOwned + 'static,
{
    let mails = mails.clone();
    let work = async move |attempt: Attempt, (): ()| {
        attempt.sleep("night", DAY).await?;
        let mail = async {
            mails.add();
            pause(50).await;
            attempt.step("mail-sent", async { anyhow::Ok(()) }).await
        };
        let quote = attempt.step("quote", async { anyhow::Ok(quote()) });
        let (_, quote) = try_join(attempt.independent_step("mail", mail), quote).await?;
        anyhow::Ok(serde_json::to_value(quote)?)
    };
    let server = Idempotency::new(store.clone());
    server.task("order", work).on_unknown(OnUnknown::Hold).start();
    server
}

#[tokio::test]
async fn a_steps_result_with_a_new_field_is_left_too_once_the_steps_beside_it_have_ended() {
    let (store, mails) = (with_two_quotes().await, Arc::default());
    let old = quoting(&store, || Paid { cents: 0 }, &mails);
    old.run_due_tasks().await.unwrap();
    assert_eq!(state(&old).await, KeyState::Waiting);
    assert!(old.drain(LONG).await);
    let new = quoting(&store, || PaidWithTip { cents: 0, tip: 0 }, &mails);
    new.finish_tasks(&store).await.unwrap();
    assert_eq!((result(&new).await, mails.count()), (Some(json!(WITH_TIP)), 1));
}

/// A store with a task that has saved two quotes, each with a tip, and is due.
async fn with_two_quotes() -> TestStore {
    let (store, first) = test_service();
    let work = async |attempt: Attempt, (): ()| {
        for name in ["quote", "second-quote"] {
            attempt.step(name, async { anyhow::Ok(WITH_TIP) }).await?;
        }
        anyhow::Ok(attempt.sleep("night", DAY).await?)
    };
    first.task("order", work).start().submit(1, &()).await.unwrap();
    first.run_due_tasks().await.unwrap();
    assert!(first.drain(LONG).await);
    store.advance(DAY);
    store
}

/// Reads a saved quote without its tip.
async fn cents_of(attempt: Attempt, quote: &str) -> anyhow::Result<u64> {
    Ok(attempt.step(quote, async { anyhow::Ok(Paid { cents: 0 }) }).await?.cents)
}

#[tokio::test]
async fn one_release_accepts_all_that_is_saved_in_any_order_and_under_any_retry_for() {
    for retry_for in [DAY, MINUTE] {
        let (store, calls) = (with_two_quotes().await, Probe::default());
        let work = async move |attempt: Attempt, (): ()| {
            let mut quotes = ["quote", "second-quote"];
            quotes.rotate_left(calls.add() % 2);
            let first = cents_of(attempt.clone(), quotes[0]).await?;
            anyhow::Ok(first + cents_of(attempt, quotes[1]).await?)
        };
        let server = Idempotency::new(store.clone());
        server.task("order", work).retry_for(retry_for).start();
        for _ in 0..8 {
            server.run_due_tasks().await.unwrap();
            store.advance(MINUTE);
        }
        assert_eq!(state(&server).await, KeyState::Unknown);
        release(&server, &store).await;
        assert_eq!(result(&server).await, Some(1000));
    }
}

#[tokio::test]
async fn a_step_that_awaits_such_a_result_does_not_keep_its_task_from_other_servers() {
    let server = Idempotency::new(with_two_quotes().await);
    let work = async |attempt: Attempt, (): ()| {
        let spawned = async { actix_web::rt::spawn(cents_of(attempt.clone(), "quote")).await? };
        attempt.step("outer", spawned).await
    };
    server.task("order", work).lease(Duration::from_secs(3)).start();
    let error = async || status(&server, "order", 1).await.last_error;
    until("its attempt ends", async || error().await.is_some_and(|it| it.contains("`quote`")))
        .await;
}

#[tokio::test]
async fn steps_in_flight_end_first_also_if_such_a_result_is_inside_another() {
    let server = Idempotency::new(with_two_quotes().await);
    let work = async |attempt: Attempt, (): ()| {
        let outer = attempt.step("outer", cents_of(attempt.clone(), "quote"));
        try_join(attempt.step("mail", soon(Ok(()))), outer).await
    };
    server.task("order", work).attempts(1).start();
    server.run_due_tasks().await.unwrap();
    assert_eq!(status(&server, "order", 1).await.last_step.unwrap(), "mail");
}

#[tokio::test]
async fn a_step_that_fails_beside_such_a_result_keeps_its_own_error() {
    let server = Idempotency::new(with_two_quotes().await);
    let work = async |attempt: Attempt, (): ()| {
        let mail = async {
            pause(50).await;
            bail!("the mail bounced")
        };
        try_join(attempt.step::<(), _>("mail", mail), cents_of(attempt.clone(), "quote")).await
    };
    server.task("order", work).attempts(1).start();
    server.run_due_tasks().await.unwrap();
    assert_eq!(status(&server, "order", 1).await.last_error.unwrap(), "the mail bounced");
}

/// A task that commits a quote in `database`, on a store that knows nothing of it.
async fn committing<T>(
    database: &Database<SqlitePool>,
    quote: fn() -> T,
) -> (TestStore, Idempotency)
where
    T: Serialize + DeserializeOwned + 'static,
{
    let ((store, server), database) = (test_service(), database.clone());
    let work = async move |attempt: Attempt, (): ()| {
        let quote = attempt.step_in(&database, "quote", async |_| anyhow::Ok(quote())).await?;
        anyhow::Ok(serde_json::to_value(quote)?)
    };
    server.task("order", work).start().submit(1, &()).await.unwrap();
    server.run_due_tasks().await.unwrap();
    (store, server)
}

#[tokio::test]
async fn a_receipt_with_a_new_field_is_not_read_in_part_before_a_release() {
    let folder = TempDir::new().unwrap();
    let url = format!("sqlite://{}/shop.sqlite?mode=rwc", folder.path().display());
    let database = shop(SqlitePool::connect(&url).await.unwrap()).await;
    let _new = committing(&database, || WITH_TIP).await;
    let (store, old) = committing(&database, || Paid { cents: 0 }).await;
    assert!(is_held(&old, &store).await.contains("`quote`"));
    release(&old, &store).await;
    assert_eq!(result(&old).await, Some(json!({"cents": 500})));
}
