//! PostgreSQL behind a pooler that gives each transaction another session.

use futures::future::join_all;
use idempotent_core::{Engine, Job, OnUnknown, PostgresStore, testing::check_store};
use idempotent_tests::{
    jobs::{all_are, fix_for, summary},
    postgres::Postgres,
};
use sqlx::{Executor, PgPool};

#[tokio::test]
#[ignore = "needs pgbouncer 1.21 or later: name it in PGBOUNCER, and use tests/run"]
async fn transactions_and_listings_work_in_transaction_mode() {
    let postgres = Postgres::start().await;
    let (_pooler, url, pool) = postgres.pooler("max_prepared_statements = 100").await;
    let engine = Engine::connect(&url).await.unwrap();
    check_store(PostgresStore::new(pool.clone())).await;

    pool.execute("CREATE TABLE credits (key int)").await.unwrap();
    let credit = async |key: i32| {
        let job = Job::new("credit", key).on_unknown(OnUnknown::Hold);
        let outcome = engine.run(job, async |attempt| {
            let insert = sqlx::query("INSERT INTO credits VALUES ($1)").bind(key);
            insert.execute(attempt.transaction().connection().await?).await?;
            anyhow::ensure!(key >= 5, "the provider timed out");
            Ok(())
        });
        summary(&outcome.await)
    };
    assert_eq!(join_all((0..5).map(credit)).await, ["failed"; 5]);
    assert_eq!(join_all((5..45).map(credit)).await, ["ran"; 40]);
    assert_eq!(join_all((5..45).map(credit)).await, ["replayed"; 40]);
    let credits = sqlx::query_scalar::<_, i64>("SELECT count(*) FROM credits");
    assert_eq!(credits.fetch_one(&pool).await.unwrap(), 40);

    assert_eq!(engine.count_held().await.unwrap(), 5);
    let (held, ()) = tokio::join!(engine.count_held(), all_are("ran", &engine, 0..600));
    assert_eq!(held.unwrap(), 5);
}

#[tokio::test]
#[ignore = "needs pgbouncer 1.21 or later: name it in PGBOUNCER, and use tests/run"]
async fn a_setting_that_the_pooler_lacks_is_named() {
    let postgres = Postgres::start().await;
    postgres.store(1).await;
    for (settings, fix) in [
        ("", "ignore_startup_parameters"),
        (
            "ignore_startup_parameters = extra_float_digits\nmax_prepared_statements = 0",
            "the pooler must support prepared statements",
        ),
    ] {
        let (_pooler, url, _) = postgres.pooler(settings).await;
        let engine = Engine::new(PostgresStore::new(PgPool::connect_lazy(&url).unwrap()));
        let cause = fix_for(&engine, 0).await;
        assert!(cause.contains(fix), "{cause}");
    }
}
