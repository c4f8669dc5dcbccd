//! What a database's statistics, encoding and policies make of the store.

use futures::TryStreamExt;
use idempotent_core::{Engine, Job, PostgresStore};
use idempotent_tests::{
    jobs::{all_are, fix_for, summary},
    postgres::Postgres,
    until,
};
use sqlx::{Executor, PgPool};

use super::{credit, credits, retry, start};

async fn commit(engine: &Engine, key: &str, first: &'static str) -> &'static str {
    summary(&engine.run(Job::new("credit", key), async |it| credit(&it, first).await).await)
}

#[tokio::test]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn a_commit_counts_as_no_rollback() {
    let (postgres, admin) = start("").await;
    let pool = PgPool::connect_lazy(&(postgres.url() + "?application_name=store")).unwrap();
    let engine = Engine::new(PostgresStore::new(pool.clone()));
    for key in 0..10 {
        assert_eq!(commit(&engine, &key.to_string(), "").await, "ran");
    }
    // A session reports its counts as it ends.
    pool.close().await;
    let number = async |query| sqlx::query_scalar::<_, i64>(query).fetch_one(&admin).await.unwrap();
    let sessions = "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'store'";
    until("the sessions have ended", async || number(sessions).await == 0).await;
    let rollbacks = "SELECT xact_rollback FROM pg_stat_database WHERE datname = 'postgres'";
    assert_eq!((credits(&admin).await, number(rollbacks).await), (10, 0));
}

#[tokio::test]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn a_handler_that_ends_the_transaction_itself_gets_no_success() {
    let (_postgres, admin) = start("").await;
    let engine = Engine::new(PostgresStore::new(admin));
    let outcome = engine.run(Job::new("credit", "k"), async |attempt| {
        credit(&attempt, "").await?;
        attempt.transaction().connection().await?.execute("ROLLBACK").await?;
        anyhow::Ok(())
    });
    assert_eq!(summary(&outcome.await), "store-unavailable");
    assert_eq!(retry(&engine, "k").await, "ran");
}

#[tokio::test]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn names_outside_ascii_work_in_any_encoding_that_has_their_letters() {
    let postgres = Postgres::start().await;
    let create = "CREATE DATABASE western ENCODING 'WIN1252' TEMPLATE template0";
    postgres.pool(1).await.execute(create).await.unwrap();
    let url = format!("postgres://test@127.0.0.1:{}/western", postgres.port);
    let admin = PgPool::connect_lazy(&url).unwrap();
    let set_up = "CREATE TABLE credits (key text); CREATE SCHEMA läden;
        ALTER DATABASE western SET search_path = läden, public";
    admin.execute(set_up).await.unwrap();

    let engine = Engine::connect(&url).await.unwrap().prefix("bücher");
    for first in ["", "SET LOCAL search_path = public"] {
        let key = format!("key {first}");
        assert_eq!(commit(&engine, &key, first).await, "ran");
        assert_eq!(retry(&engine, &key).await, "replayed");
    }
    assert_eq!(credits(&admin).await, 2);
    let list = async |_| engine.unfinished().try_collect::<Vec<_>>().await.map(|all| all.len());
    let listed = engine.run(Job::new("list", "k"), list).await;
    assert!(matches!(listed, idempotent_core::Outcome::Ran(1)), "{listed:?}");

    let foreign = Engine::connect(&url).await.unwrap().prefix("книги");
    assert!(fix_for(&foreign, 0).await.contains("`prefix`"));
}

#[tokio::test]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn row_level_security_is_named_as_the_cause() {
    let (postgres, admin) = start("").await;
    let set_up = "CREATE ROLE shop LOGIN; GRANT ALL ON ALL TABLES IN SCHEMA public TO shop;
        ALTER TABLE idempotent_records ENABLE ROW LEVEL SECURITY;
        ALTER TABLE idempotent_schema ENABLE ROW LEVEL SECURITY;
        CREATE POLICY another ON idempotent_records TO test USING (true)";
    admin.execute(set_up).await.unwrap();
    let url = postgres.url().replace("test@", "shop@");
    let engine = Engine::new(PostgresStore::new(PgPool::connect_lazy(&url).unwrap()));
    for shown in [
        fix_for(&engine, 0).await,
        format!("{:?}", engine.ping().await),
        format!("{:?}", Engine::connect(&url).await),
    ] {
        assert!(shown.contains("row-level security hides") && !shown.contains("grant"), "{shown}");
    }

    let policies = "CREATE POLICY store ON idempotent_records TO shop USING (true);
        CREATE POLICY store ON idempotent_schema TO shop USING (true)";
    admin.execute(policies).await.unwrap();
    let engine = Engine::connect(&url).await.unwrap();
    engine.ping().await.unwrap();
    all_are("ran", &engine, 1..3).await;
    assert_eq!(commit(&engine, "k", "").await, "ran");
}
