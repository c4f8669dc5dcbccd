//! A deploy changes a task while it waits, or while one of its steps is in doubt.

use std::{sync::Arc, time::Duration};

use anyhow::bail;
use futures::future::try_join;
use idempotent_actix::{
    Attempt, Idempotency, KeyState, Lookup, OnUnknown, Task, testing::TestStore,
};
use idempotent_tests::{app::Probe, pause, until};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::{DAY, LONG, MINUTE, status, test_service};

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
    assert!(cause.contains("`paid`") && cause.contains("without that part"), "{cause}");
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
}

/// Saves a quote, sleeps, and reads the quote again beside a slow step.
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
            anyhow::Ok(())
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
    let ((store, first), mails) = (test_service(), Arc::default());
    let saves_a_quote = async |attempt: Attempt, (): ()| {
        attempt.step("quote", async { anyhow::Ok(WITH_TIP) }).await?;
        anyhow::Ok(attempt.sleep("night", DAY).await?)
    };
    first.task("order", saves_a_quote).start().submit(1, &()).await.unwrap();
    first.run_due_tasks().await.unwrap();
    assert!(first.drain(LONG).await);
    store.advance(DAY);

    let old = quoting(&store, || Paid { cents: 0 }, &mails);
    old.run_due_tasks().await.unwrap();
    assert_eq!(state(&old).await, KeyState::Waiting);
    assert!(old.drain(LONG).await);
    let new = quoting(&store, || PaidWithTip { cents: 0, tip: 0 }, &mails);
    new.finish_tasks(&store).await.unwrap();
    assert_eq!((result(&new).await, mails.count()), (Some(json!(WITH_TIP)), 1));
}

/// How the first charge ends, before the deploy.
#[derive(Clone, Copy, PartialEq)]
enum Charge {
    LosesItsReply,
    IsTurnedAway,
    DiesWithItsServer,
}

/// A version that has a step and a `wait` before its charge takes over. Gives its count of charges.
async fn deploy_after(charge: Charge, wait: Duration) -> (TestStore, Idempotency, Arc<Probe>) {
    let ((store, old), calls) = (test_service(), Arc::<Probe>::default());
    let own = calls.clone();
    let old_work = async move |attempt: Attempt, (): ()| {
        let call = async {
            own.add();
            match charge {
                Charge::LosesItsReply => {}
                Charge::IsTurnedAway => attempt.retry_after(MINUTE),
                Charge::DiesWithItsServer => pause(1500).await,
            }
            bail!("no charge is confirmed")
        };
        attempt.step::<(), _>("charge", call).await
    };
    if charge == Charge::DiesWithItsServer {
        store.abandon_next_attempt();
    }
    old.task("order", old_work).start().submit(1, &()).await.unwrap();
    until("the charge begins", async || calls.count() > 0).await;
    assert!(old.drain(LONG).await);

    let (new, charges) = (Idempotency::new(store.clone()), Arc::<Probe>::default());
    let own = charges.clone();
    let new_work = async move |attempt: Attempt, (): ()| {
        attempt.step("announce", async { anyhow::Ok(()) }).await?;
        attempt.sleep("notice", wait).await?;
        attempt.step("charge", async { anyhow::Ok(own.add()) }).await
    };
    new.task("order", new_work).start();
    new.finish_tasks(&store).await.unwrap();
    (store, new, charges)
}

#[tokio::test]
async fn a_new_wait_does_not_give_a_step_that_is_in_doubt_another_day() {
    for charge in [Charge::LosesItsReply, Charge::DiesWithItsServer] {
        let (store, server, charges) = deploy_after(charge, 2 * DAY).await;
        let cause = is_held(&server, &store).await;
        assert!(cause.contains("`charge`") && cause.contains("over a day ago"), "{cause}");
        assert_eq!(charges.count(), 0);
        release(&server, &store).await;
        assert_eq!(result(&server).await, Some(1));
    }
}

#[tokio::test]
async fn a_new_wait_holds_no_task_within_its_day_or_with_nothing_in_doubt() {
    for (charge, wait) in [(Charge::LosesItsReply, DAY / 2), (Charge::IsTurnedAway, 2 * DAY)] {
        let (_, server, _) = deploy_after(charge, wait).await;
        assert_eq!(result(&server).await, Some(1));
    }
}

#[tokio::test]
async fn a_step_in_doubt_that_is_never_called_again_holds_nothing() {
    let (store, server) = test_service();
    let work = async |attempt: Attempt, (): ()| {
        if attempt.number() == 1 {
            attempt.step::<(), _>("by-card", async { bail!("the reply was lost") }).await?;
        }
        attempt.sleep("notice", 2 * DAY).await?;
        attempt.step("by-invoice", async { anyhow::Ok(()) }).await
    };
    server.task("order", work).start().submit(1, &()).await.unwrap();
    server.finish_tasks(&store).await.unwrap();
    assert_eq!(state(&server).await, KeyState::Succeeded);
}
