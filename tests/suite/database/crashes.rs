//! Real processes that are killed or frozen around a commit, and a real connection that breaks.

use idempotent_actix::{Database, SqlPool};
use idempotent_tests::{
    mariadb::MariaDb,
    postgres::Postgres,
    process::Service,
    proxy::Proxy,
    receipts::{forgetful, orders, place, ran, shop},
    redis::Redis,
    until,
};
use sqlx::{MySqlPool, PgPool, SqlitePool};
use tempfile::TempDir;

async fn commits_once(url: &str, pool: impl SqlPool) {
    let (redis, database) = (Redis::start().await, Database::new(pool));
    let environment = [("REDIS_URL", &*redis.url()), ("DATABASE_URL", url)];
    let start = || Service::start(env!("CARGO_BIN_EXE_order_service"), &environment);
    let other = start().await;
    for stop in ["in-work", "before-commit", "after-commit"] {
        for signal in ["KILL", "STOP"] {
            let (owner, key) = (start().await, format!("{stop}-{signal}"));
            let first = owner.client.post("/orders").key(&key).header("attempt-stop", stop);
            let first = tokio::spawn(first.try_send());
            owner.process.says("stopped at").await;
            owner.process.signal(signal);
            let (client, retried) = (other.client.clone(), key.clone());
            let retry = tokio::spawn(async move { client.keyed("/orders", &retried).await });
            let idempotency = redis.idempotency();
            let lookup = idempotent_actix::Lookup::new("POST /orders", &key);
            let attempt = async || idempotency.status(&lookup).await.unwrap().map(|it| it.attempt);
            until("the retry has taken over", async || attempt().await > Some(1)).await;
            if signal == "STOP" {
                owner.process.signal("CONT");
            }
            let mut answers = Vec::from_iter(first.await.unwrap());
            answers.push(retry.await.unwrap().is("200"));
            redis.run("FLUSHALL").await;
            answers.push(other.client.keyed("/orders", &key).await.is("200"));
            let committed = orders(&database, &key).await;
            for answer in answers.iter().filter(|it| it.status == 200) {
                assert_eq!(committed, [answer.text()], "{key}");
            }
        }
    }
}

#[tokio::test]
#[ignore = "needs Redis and PostgreSQL: use tests/run"]
async fn writes_commit_once_through_kills_freezes_and_flushes_on_postgres() {
    let postgres = Postgres::start().await;
    commits_once(&postgres.url(), postgres.pool(1).await).await;
}

#[tokio::test]
#[ignore = "needs Redis and MariaDB: use tests/run"]
async fn so_too_on_mariadb() {
    let mariadb = MariaDb::start("REPEATABLE READ").await;
    commits_once(&mariadb.url(), MySqlPool::connect(&mariadb.url()).await.unwrap()).await;
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn so_too_on_sqlite() {
    let folder = TempDir::new().unwrap();
    let url = super::sqlite_url(&folder);
    commits_once(&url, SqlitePool::connect(&url).await.unwrap()).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn a_commit_whose_connection_breaks_before_its_reply_gives_its_result() {
    let postgres = Postgres::start().await;
    let proxy = Proxy::to(postgres.port).await;
    let database = shop(PgPool::connect(&Postgres::url_at(proxy.port)).await.unwrap()).await;
    proxy.cut_after(b"COMMIT");
    let run = ran(place(&forgetful(), &database, "cut").await);
    assert_eq!(orders(&database, "cut").await, [run]);
}
