//! Stores of a service's own: one with only the required methods, and one that wraps another.

use std::time::Duration;

use actix_web::{Result, post};
use futures::future::join_all;
use idempotent_actix::{
    Idempotency, RefusalCode, Transaction, idempotent,
    store::{
        Call, Listed, Listing, Record, RecordId, Reply, Revision, Store, StoreError, Stored,
        Transactions, async_trait,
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

#[derive(Clone)]
struct Forwarding<S>(S);

#[async_trait]
#[deny(clippy::missing_trait_methods)]
impl<S: Store> Store for Forwarding<S> {
    async fn get(&self, id: &RecordId) -> Result<Option<Stored>, StoreError> {
        self.0.get(id).await
    }

    async fn insert(
        &self,
        id: &RecordId,
        record: &Record,
        keep: Duration,
    ) -> Result<Option<Stored>, StoreError> {
        self.0.insert(id, record, keep).await
    }

    async fn replace(
        &self,
        id: &RecordId,
        expected: Revision,
        record: &Record,
        keep: Duration,
    ) -> Result<bool, StoreError> {
        self.0.replace(id, expected, record, keep).await
    }

    async fn delete(&self, id: &RecordId, expected: Option<Revision>) -> Result<bool, StoreError> {
        self.0.delete(id, expected).await
    }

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
