//! Stores of a service's own: one with the four short methods, one with an index, and one that wraps another.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use actix_web::{Result, post};
use futures::future::join_all;
use idempotent_actix::{
    Idempotency, MemoryStore, RefusalCode, Transaction, idempotent,
    store::{
        Action, Call, Listed, Listing, RecordId, Reply, Store, StoreError, Transactions,
        async_trait,
        index::{DueIn, Entry, Indexed, Op, PAGE},
    },
    testing::check_store,
};
use idempotent_core::Engine;
use idempotent_tests::{
    app::Server,
    faulty::Faulty,
    jobs::{all_are, run, summary},
    postgres::Postgres,
    redis::Redis,
    until,
};
use parking_lot::Mutex;

#[derive(Clone)]
struct Forwarding<S>(S);

#[async_trait]
impl<S: Store> Store for Forwarding<S> {
    async fn ping(&self) -> Result<(), StoreError> {
        self.0.ping().await
    }

    async fn call(&self, call: Call<'_>) -> Result<Reply, StoreError> {
        self.0.call(call).await
    }

    fn list<'a>(&'a self, listing: &'a Listing) -> Listed<'a> {
        self.0.list(listing)
    }

    fn transactions(&self) -> Option<&Transactions> {
        self.0.transactions()
    }
}

/// Its index is written from the public API alone.
#[derive(Clone)]
struct OwnIndex {
    records: MemoryStore,
    start: Instant,
    times: Arc<Mutex<BTreeMap<Entry, DueIn>>>,
}

#[async_trait]
impl Store for OwnIndex {
    async fn call(&self, call: Call<'_>) -> Result<Reply, StoreError> {
        let Action::Index(op) = call.action() else { return self.records.call(call).await };
        let (now, mut times) = (self.start.elapsed().as_millis() as DueIn, self.times.lock());
        let due = |times: &BTreeMap<Entry, DueIn>, list| {
            let all = times.iter().map(|(entry, at)| (*at, *entry));
            let mut due = Vec::from_iter(all.filter(|(at, it)| it.list == list && *at <= now));
            due.sort();
            due
        };
        let mut found = Indexed::default();
        match op {
            Op::Put(entry, due_in) => _ = times.insert(*entry, now + due_in),
            Op::Remove(entry) => _ = times.remove(entry),
            Op::Count(list) => found.count = due(&times, *list).len() as u64,
            Op::Read(from) => {
                let own = times.range(from..).take_while(|(it, _)| it.list == from.list);
                found.entries.extend(own.take(PAGE).map(|(entry, at)| (*entry, at - now)));
            }
            Op::Take(shares) => {
                for share in shares {
                    for (_, entry) in due(&times, share.list).into_iter().take(share.most) {
                        times.insert(entry, now + share.put_off_by);
                        found.entries.push((entry, 0));
                    }
                }
            }
        }
        Ok(Reply::indexed(found))
    }

    async fn ping(&self) -> Result<(), StoreError> {
        Ok(())
    }

    fn list<'a>(&'a self, listing: &'a Listing) -> Listed<'a> {
        self.records.list(listing)
    }
}

#[tokio::test]
async fn one_with_an_index_of_its_own_passes_the_contract_and_keeps_tasks() {
    let new =
        || OwnIndex { records: MemoryStore::new(), start: Instant::now(), times: Arc::default() };
    check_store(new()).await;
    let store = new();
    let declare = |places| {
        let double = async |_, n: u32| anyhow::Ok(2 * n);
        Engine::new(store.clone()).task("double", double).concurrency(places).start()
    };
    declare(0).submit("a", &21).await.unwrap();
    assert_eq!(declare(1).wait("a", Duration::from_secs(60)).await.unwrap(), Some(42));
}

#[tokio::test]
async fn one_with_neither_call_nor_the_short_methods_is_told_so() {
    struct Empty;

    #[async_trait]
    impl Store for Empty {
        async fn ping(&self) -> Result<(), StoreError> {
            Ok(())
        }
    }
    let refusal = Engine::new(Empty).ping().await.unwrap_err();
    assert_eq!(refusal.code(), RefusalCode::NotConfigured);
    assert!(format!("{refusal:?}").contains("Empty` must implement `call` or `insert`"));
}

#[tokio::test]
async fn one_with_five_methods_passes_the_contract_and_says_that_it_cannot_list() {
    check_store(Faulty::default()).await;
    let idempotency = Idempotency::new(Faulty::default());
    assert_eq!(idempotency.count_held().await.unwrap_err().code(), RefusalCode::NotConfigured);
    assert_eq!(idempotency.erase(7).await.unwrap_err().code(), RefusalCode::NotConfigured);
}

#[tokio::test]
async fn a_claim_that_changed_nothing_is_not_taken_back() {
    for is_unapplied in [true, false] {
        let store = Faulty::default();
        let (engine, mended) = (Engine::new(store.clone()), store.clone());
        engine.ping().await.unwrap();
        store.take_calls();
        store.before_each_call(move |_, _| {
            mended.mend();
            let error = StoreError::unavailable("down");
            std::future::ready(Err(if is_unapplied { error.unapplied() } else { error }))
        });
        assert_eq!(summary(&run(&engine, 1).await), "store-unavailable");
        assert!(engine.drain(Duration::from_secs(60)).await);
        assert_eq!(store.take_calls() == ["insert"], is_unapplied);
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn one_that_forwards_to_postgres_keeps_its_transactions() {
    #[post("/table")]
    #[idempotent]
    async fn create(mut transaction: Transaction) -> Result<&'static str> {
        let create = sqlx::query("CREATE TABLE made ()");
        create.execute(transaction.connection().await?).await.unwrap();
        Ok("made")
    }
    let postgres = Postgres::start().await;
    let idempotency = Idempotency::new(Forwarding(postgres.store(2).await));
    let server = Server::start(idempotency.clone(), |app| _ = app.service(create));
    let first = server.keyed("/table", "k").await.is("200");
    server.keyed("/table", "k").await.replays(&first);
    sqlx::query("SELECT FROM made").execute(&postgres.pool(1).await).await.unwrap();
    assert_eq!(idempotency.count_held().await.unwrap(), 0);
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn one_that_forwards_to_redis_keeps_its_batches() {
    let redis = Redis::start().await;
    let (engine, mut keys) = (Engine::new(Forwarding(redis.store())), 0..);
    until("twenty jobs take at most two scripts", async || {
        redis.run("CONFIG RESETSTAT").await;
        let outcomes = join_all(keys.by_ref().take(20).map(|key| run(&engine, key))).await;
        assert!(outcomes.iter().all(|outcome| summary(outcome) == "ran"));
        redis.calls("evalsha").await + redis.calls("eval").await <= 2
    })
    .await;
    all_are("replayed", &engine, 0..20).await;
}

#[test]
fn a_store_can_use_an_id_where_it_catches_a_panic() {
    let name = |id: Option<&RecordId>| std::panic::catch_unwind(|| id.map(RecordId::name));
    assert_eq!(name(None).unwrap(), None);
}
