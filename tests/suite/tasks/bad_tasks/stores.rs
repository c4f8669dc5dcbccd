//! Stores that panic, and stores that lose entries of the index.

use std::sync::Arc;

use futures::{StreamExt, TryStreamExt};
use idempotent_actix::{
    Attempt, Idempotency, Lookup, MemoryStore, RefusalCode,
    store::{Call, Listed, Listing, Reply, Store, StoreError, async_trait},
};
use idempotent_tests::{shards::Twemproxy, until};
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::{SECOND, Tally, lasting_redis, result_of, submitter};

/// A memory store that panics once when it is told to.
#[derive(Clone, Default)]
struct Panicky {
    inner: MemoryStore,
    doomed: Arc<Mutex<Option<&'static str>>>,
    calls: Arc<Mutex<Vec<String>>>,
}

impl Panicky {
    fn panic_in_next(&self, call: &'static str) {
        *self.doomed.lock() = Some(call);
    }

    async fn has_panicked(&self) {
        until("the store panics", async || self.doomed.lock().is_none()).await;
    }

    fn count(&self, call: &str) -> usize {
        self.calls.lock().iter().filter(|it| it.starts_with(call)).count()
    }

    fn enter(&self, call: &str) {
        self.calls.lock().push(call.to_owned());
        let doomed = self.doomed.lock().take_if(|doomed| call.starts_with(*doomed));
        assert!(doomed.is_none(), "the store panics on purpose");
    }
}

#[async_trait]
impl Store for Panicky {
    async fn ping(&self) -> Result<(), StoreError> {
        self.enter("ping");
        self.inner.ping().await
    }

    async fn call(&self, call: Call<'_>) -> Result<Reply, StoreError> {
        self.enter(&format!("{call:?}"));
        self.inner.call(call).await
    }

    fn list<'a>(&'a self, listing: &'a Listing) -> Listed<'a> {
        self.enter("list");
        self.inner.list(listing).inspect(|_| self.enter("next of list")).boxed()
    }
}

#[tokio::test]
async fn the_poller_goes_on_after_the_store_panics() {
    let store = Panicky::default();
    let taker = Idempotency::new(store.clone());
    taker.task("echo", async |_, number: u32| anyhow::Ok(number)).start();
    store.panic_in_next("index");
    store.has_panicked().await;
    let elsewhere = Idempotency::new(store.inner.clone());
    submitter(&elsewhere, "echo").submit(1, &7).await.unwrap();
    assert_eq!(result_of::<u32>(&elsewhere, "echo", 1).await, 7);
}

#[tokio::test]
async fn renewals_go_on_after_the_store_panics() {
    let (store, tally, gate) = (Panicky::default(), Tally::default(), Arc::new(Semaphore::new(0)));
    let (idempotency, own, own_gate) =
        (Idempotency::new(store.clone()), tally.clone(), gate.clone());
    let work = async move |attempt: Attempt, (): ()| {
        let _run = own.enter();
        own_gate.acquire().await.map(|_| attempt.number())
    };
    idempotency.task("slow", work).lease(2 * SECOND).start().submit(1, &()).await.unwrap();
    tally.reaches(1).await;
    store.panic_in_next("replace");
    store.has_panicked().await;
    let before = store.count("replace");
    until("it is renewed past its lease", async || store.count("replace") >= before + 4).await;
    gate.add_permits(1);
    assert_eq!((result_of::<u32>(&idempotency, "slow", 1).await, tally.begun()), (1, 1));
}

#[tokio::test]
async fn a_panic_in_a_ping_a_read_or_a_listing_is_a_failed_call() {
    let store = Panicky::default();
    submitter(&Idempotency::new(store.inner.clone()), "echo").submit(1, &7).await.unwrap();
    let idempotency = Idempotency::new(store.clone());
    let list = async || idempotency.unfinished().try_collect::<Vec<_>>().await;
    for call in ["ping", "get", "list", "next of list"] {
        store.panic_in_next(call);
        let refusal = match call {
            "ping" => idempotency.ping().await.unwrap_err(),
            "get" => idempotency.status(&Lookup::new("echo", 1)).await.unwrap_err(),
            _ => list().await.unwrap_err(),
        };
        assert_eq!(refusal.code(), RefusalCode::StoreUnavailable, "{call}");
    }
    idempotency.ping().await.unwrap();
    assert_eq!(list().await.unwrap().len(), 1);
}

async fn submit_is_refused_unless_loss_is_allowed(connect: impl Fn() -> Idempotency) {
    let careful = connect();
    let refusal = submitter(&careful, "echo").submit(1, &7).await.unwrap_err();
    assert_eq!(refusal.code(), RefusalCode::NotConfigured);
    let cause = format!("{refusal:?}");
    assert!(cause.to_lowercase().contains("scan") && cause.contains("allow_data_loss"), "{cause}");
    assert_eq!(careful.status(&Lookup::new("echo", 1)).await.unwrap(), None);

    let bold = connect().allow_data_loss();
    let task = bold.task("echo", async |_, number: u32| anyhow::Ok(number)).start();
    task.submit(1, &7).await.unwrap();
    assert_eq!(result_of::<u32>(&bold, "echo", 1).await, 7);
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn submit_names_the_rights_that_a_user_lacks_to_mend_the_index() {
    for lacking in ["-scan -getrange", "-scan", "-getrange"] {
        let redis = lasting_redis().await;
        redis.run(&format!("ACL SETUSER default {lacking}")).await;
        submit_is_refused_unless_loss_is_allowed(|| redis.idempotency()).await;
    }
}

#[tokio::test]
#[ignore = "needs twemproxy: use tests/run"]
async fn submit_says_that_the_index_cannot_be_mended_behind_twemproxy() {
    let proxy = Twemproxy::over([lasting_redis().await, lasting_redis().await]).await;
    let connect = || Idempotency::redis(format!("127.0.0.1:{}", proxy.port)).unwrap();
    submit_is_refused_unless_loss_is_allowed(connect).await;
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn a_user_with_the_rights_for_tasks_has_lost_entries_mended() {
    let redis = lasting_redis().await;
    let page = include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/stores.md"));
    let table = page.split("### An ACL user").nth(1).unwrap();
    let rights_for = |row| table.split(row).nth(1).expect(row).split('`').nth(1).unwrap();
    let rights = [rights_for("| Every service"), rights_for("| Tasks")].join(" ");
    redis.run(&format!("ACL SETUSER shop on >secret {rights}")).await;
    let url = format!("redis://shop:secret@127.0.0.1:{}", redis.port);
    let (idempotency, taker) =
        (Idempotency::redis(&url).unwrap(), Idempotency::redis(&url).unwrap());
    let task = submitter(&idempotency, "echo");
    for key in 0..5 {
        task.submit(key, &key).await.unwrap();
    }
    redis.run("DEL idem:index").await;
    idempotency.count_held().await.unwrap();
    taker.task("echo", async |_, number: u32| anyhow::Ok(number)).start();
    for key in 0..5 {
        assert_eq!(result_of::<u32>(&idempotency, "echo", key).await, key);
    }
}
