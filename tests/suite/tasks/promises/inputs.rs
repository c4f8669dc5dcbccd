//! Two versions of a task's input run side by side, as in a rolling deploy.

use std::{collections::HashSet, time::Duration};

use idempotent_actix::{Idempotency, KeyState, Lookup, Task, testing::TestStore};
use idempotent_tests::{pause, until};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::{LONG, MINUTE, end_of, once_held, state};

#[derive(Deserialize, Serialize)]
struct Order {
    cents: u64,
}

#[derive(Deserialize, Serialize)]
struct Basket {
    orders: Vec<Order>,
}

#[derive(Deserialize, Serialize)]
struct Flattened {
    id: u32,
    #[serde(flatten)]
    order: Order,
}

#[derive(Deserialize, Serialize)]
#[serde(tag = "kind")]
enum Tagged {
    Card { cents: u64 },
}

#[derive(Deserialize, Serialize)]
enum Method {
    Card,
}

#[derive(Deserialize, Serialize)]
#[serde(tag = "kind")]
enum Lenient {
    Card,
    #[serde(other)]
    Other,
}

/// A server of its own, whose result is its `version`.
fn server<I: Serialize + DeserializeOwned + 'static>(
    store: &TestStore,
    version: &'static str,
) -> Task<I, String> {
    let work = async move |_, _: I| anyhow::Ok(version.to_owned());
    Idempotency::new(store.clone()).task("pay", work).start()
}

/// Submits `input` under the key 1, from a server that takes nothing.
async fn submit(store: &TestStore, input: Value) -> (Idempotency, Task<Value, String>) {
    let idempotency = Idempotency::new(store.clone());
    let work = async |_, _: Value| anyhow::Ok(String::new());
    let task = idempotency.task("pay", work).concurrency(0).start();
    task.submit(1, &input).await.unwrap();
    (idempotency, task)
}

/// Gives a server time to look at what is due.
async fn a_few_polls() {
    pause(2200).await;
}

async fn is_left_to_a_newer_server<Old: Serialize + DeserializeOwned + 'static>(input: Value) {
    let store = TestStore::new();
    let (idempotency, task) = submit(&store, input).await;
    server::<Old>(&store, "old");
    a_few_polls().await;
    assert_eq!(state(&idempotency, "pay", 1).await, Some(KeyState::Waiting));

    server::<Value>(&store, "new");
    until("a server takes it", async || {
        store.advance(Duration::from_millis(80));
        state(&idempotency, "pay", 1).await != Some(KeyState::Waiting)
    })
    .await;
    assert_eq!(end_of(&idempotency, "pay", 1).await, KeyState::Succeeded);
    assert_eq!(task.wait(1, LONG).await.unwrap().unwrap(), "new");
    assert_eq!(idempotency.status(&Lookup::new("pay", 1)).await.unwrap().unwrap().attempt, 1);
}

#[tokio::test]
async fn a_new_field_is_left_to_a_server_that_reads_it() {
    is_left_to_a_newer_server::<Order>(json!({"cents": 500, "discount": 50})).await;
}

#[tokio::test]
async fn a_new_nested_field_is_left_to_a_server_that_reads_it() {
    let input = json!({"orders": [{"cents": 100}, {"cents": 500, "discount": 50}]});
    is_left_to_a_newer_server::<Basket>(input).await;
}

#[tokio::test]
async fn a_new_flattened_field_is_left_to_a_server_that_reads_it() {
    is_left_to_a_newer_server::<Flattened>(json!({"id": 1, "cents": 500, "discount": 50})).await;
}

#[tokio::test]
async fn a_new_field_of_a_tagged_enum_is_left_to_a_server_that_reads_it() {
    is_left_to_a_newer_server::<Tagged>(json!({"kind": "Card", "cents": 500, "discount": 50}))
        .await;
}

#[tokio::test]
async fn a_new_variant_is_left_to_a_server_that_reads_it() {
    is_left_to_a_newer_server::<Method>(json!("Voucher")).await;
}

#[tokio::test]
async fn a_new_variant_is_not_run_as_the_catch_all() {
    is_left_to_a_newer_server::<Lenient>(json!({"kind": "Voucher"})).await;
}

async fn is_whole<I: Serialize + DeserializeOwned + 'static>(input: Value) {
    let store = TestStore::new();
    let (_, task) = submit(&store, input.clone()).await;
    server::<I>(&store, "ran");
    assert_eq!(task.wait(1, LONG).await.unwrap().as_deref(), Some("ran"), "{input}");
}

#[tokio::test]
async fn an_input_that_loses_nothing_is_whole() {
    #[derive(Deserialize, Serialize)]
    struct Discounted {
        cents: u64,
        #[serde(default)]
        discount: u64,
    }

    #[derive(Deserialize, Serialize)]
    struct Renamed {
        #[serde(alias = "cents")]
        amount: u64,
    }

    tokio::join!(
        is_whole::<Order>(json!({"cents": 500, "coupon": null})),
        is_whole::<Flattened>(json!({"id": 1, "cents": 500, "coupon": null})),
        is_whole::<Tagged>(json!({"kind": "Card", "cents": 500})),
        is_whole::<Discounted>(json!({"cents": 500})),
        is_whole::<Renamed>(json!({"cents": 500})),
        is_whole::<HashSet<u32>>(json!(Vec::from_iter(0..50))),
    );
}

/// Gives the submitter, once an old server has held `input`.
async fn is_held_after_five_minutes<Old: Serialize + DeserializeOwned + 'static>(
    store: &TestStore,
    input: Value,
) -> (Idempotency, Task<Value, String>) {
    let (idempotency, task) = submit(store, input).await;
    // The time before any server looked does not count.
    store.advance(60 * MINUTE);
    server::<Old>(store, "old");
    a_few_polls().await;
    store.advance(4 * MINUTE);
    a_few_polls().await;
    assert_eq!(state(&idempotency, "pay", 1).await, Some(KeyState::Waiting));

    until("it waits no more", async || {
        store.advance(Duration::from_secs(1));
        state(&idempotency, "pay", 1).await != Some(KeyState::Waiting)
    })
    .await;
    let entry = once_held(&idempotency, "pay", 1).await;
    assert!(entry.attempt() == 0 && entry.last_error().unwrap().contains("input"), "{entry:?}");
    assert!(idempotency.release(&entry.lookup()).await.unwrap());
    (idempotency, task)
}

#[tokio::test]
async fn a_field_that_no_server_reads_is_held_later_and_a_release_drops_it() {
    let input = json!({"cents": 500, "discount": 50});
    let (_, task) = is_held_after_five_minutes::<Order>(&TestStore::new(), input).await;
    assert_eq!(task.wait(1, LONG).await.unwrap().as_deref(), Some("old"));
}

#[tokio::test]
async fn a_variant_that_no_server_reads_is_held_later_and_still_needs_one_that_does() {
    let store = TestStore::new();
    let (idempotency, task) = is_held_after_five_minutes::<Method>(&store, json!("Voucher")).await;
    server::<Value>(&store, "new");
    until("a server takes it", async || {
        store.advance(Duration::from_millis(80));
        state(&idempotency, "pay", 1).await != Some(KeyState::Waiting)
    })
    .await;
    assert_eq!(task.wait(1, LONG).await.unwrap().as_deref(), Some("new"));
}
