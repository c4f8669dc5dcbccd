//! Steps that commit in the service's own database.

mod crashes;
mod receipts;

use idempotent_tests::{mariadb::MariaDb, postgres::Postgres, receipts::check};
use sqlx::{
    MySqlPool, SqlitePool,
    sqlite::{SqliteConnectOptions, SqlitePoolOptions},
};
use tempfile::TempDir;

fn sqlite_url(folder: &TempDir) -> String {
    format!("sqlite://{}/shop.sqlite?mode=rwc", folder.path().display())
}

/// It has one connection, and no step may need a second.
async fn in_memory() -> SqlitePool {
    SqlitePoolOptions::new().max_connections(1).connect("sqlite::memory:").await.unwrap()
}

#[tokio::test]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn steps_commit_once_on_postgres_at_each_isolation_level() {
    for level in ["read committed", "repeatable read", "serializable"] {
        let postgres = Postgres::with(&format!("default_transaction_isolation = '{level}'")).await;
        check(postgres.pool(8).await).await;
    }
}

#[tokio::test]
#[ignore = "needs MariaDB: use tests/run"]
async fn steps_commit_once_on_mariadb_at_each_isolation_level() {
    for level in ["READ UNCOMMITTED", "READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE"] {
        let mariadb = MariaDb::start(level).await;
        check(MySqlPool::connect(&mariadb.url()).await.unwrap()).await;
    }
}

#[tokio::test]
async fn steps_commit_once_on_sqlite_with_each_journal() {
    for journal in ["DELETE", "WAL"] {
        let folder = TempDir::new().unwrap();
        // Twenty writers queue for it, and must not wait for a disk that other tests fill.
        let options: SqliteConnectOptions = sqlite_url(&folder).parse().unwrap();
        let pool = SqlitePool::connect_with(options.pragma("synchronous", "OFF")).await.unwrap();
        let set = sqlx::AssertSqlSafe(format!("PRAGMA journal_mode = {journal}"));
        sqlx::query(set).execute(&pool).await.unwrap();
        check(pool).await;
    }
}
