//! A handler's writes commit with its response, or not at all.

mod neighbours;
mod overload;

use std::time::Duration;

use actix_web::{App, HttpResponse, Result, http::StatusCode, post, test, web};
use futures::future::join_all;
use idempotent_actix::{
    Attempt, Idempotency, OnStoreError, OnUnknown, PostgresStore, Transaction, idempotent,
};
use idempotent_core::{Engine, Job, Outcome};
use idempotent_tests::{
    app::{Runs, Server},
    logs::Logs,
    new_key,
    postgres::Postgres,
    proxy::Proxy,
    until,
};
use sqlx::PgPool;

const TABLE: &str =
    "CREATE TABLE credits (key text, once int UNIQUE DEFERRABLE INITIALLY DEFERRED)";

/// Its first run does as the path says. Later ones succeed.
#[post("/credit/{first}")]
#[idempotent(wait_ms = 60_000)]
async fn credit(
    first: web::Path<String>,
    attempt: Attempt,
    mut transaction: Transaction,
    runs: Runs,
) -> Result<HttpResponse> {
    let db = transaction.connection().await?;
    let insert = sqlx::query("INSERT INTO credits VALUES ($1)").bind(attempt.key());
    insert.execute(&mut *db).await.unwrap();
    let run = if *first == "gated" { runs.add_and_wait().await } else { runs.add() };
    let mut status = StatusCode::CREATED;
    match first.as_str() {
        _ if run > 1 => {}
        "panic" => panic!("on purpose"),
        "swallowed" => drop(sqlx::query("SELECT 1 / 0").execute(db).await),
        "deferred" => {
            let twice = sqlx::query("INSERT INTO credits VALUES ('', 1), ('', 1)");
            twice.execute(db).await.unwrap();
        }
        "step" => _ = attempt.step("a", async { Result::<_>::Ok(runs.add()) }).await?,
        other => status = other.parse().unwrap_or(status),
    }
    Ok(HttpResponse::build(status).json(run))
}

async fn start(pool_size: u32) -> (Postgres, PgPool, Idempotency) {
    let postgres = Postgres::start().await;
    let (pool, store) = (postgres.pool(1).await, postgres.store(pool_size).await);
    sqlx::query(TABLE).execute(&pool).await.unwrap();
    (postgres, pool, Idempotency::new(store).store_timeout_ms(30_000))
}

fn serve(idempotency: &Idempotency) -> Server {
    Server::start(idempotency.clone(), |app| _ = app.service(credit))
}

async fn count(pool: &PgPool, sql: &'static str) -> i64 {
    sqlx::query_scalar(sql).fetch_one(pool).await.unwrap()
}

async fn credits(pool: &PgPool, key: &str) -> i64 {
    let count = sqlx::query_scalar("SELECT count(*) FROM credits WHERE key = $1").bind(key);
    count.fetch_one(pool).await.unwrap()
}

#[tokio::test]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn whatever_the_first_attempt_does_the_writes_commit_once() {
    let (postgres, pool, _) = start(4).await;
    for (first, summary) in [
        ("201", "201"),
        ("303", "303"),
        ("422", "422"),
        ("500", "500"),
        ("panic", "500"),
        ("swallowed", "500 not-configured"),
        ("deferred", "500 not-configured"),
        ("step", "500 not-configured"),
    ] {
        let server = serve(&Idempotency::new(postgres.store(4).await));
        let path = format!("/credit/{first}");
        let mut reply = server.keyed(&path, first).await.is(summary);
        if reply.status >= 400 {
            assert_eq!((credits(&pool, first).await, server.runs.count()), (0, 1), "{first}");
            reply = server.keyed(&path, first).await.is("201");
        }
        server.keyed(&path, first).await.replays(&reply);
        assert_eq!(credits(&pool, first).await, 1, "{first}");
    }
}

#[actix_web::test]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn the_handlers_own_sql_is_blamed_for_a_rollback_which_holds_no_key() {
    let (_postgres, pool, idempotency) = start(4).await;
    let idempotency = idempotency.on_unknown(OnUnknown::Hold);
    for first in ["swallowed", "deferred"] {
        let (logs, app) = (Logs::capture(), App::new().app_data(Runs::default()));
        let app = test::init_service(app.app_data(idempotency.clone()).service(credit)).await;
        for status in [500, 201] {
            let request = test::TestRequest::post().uri(&format!("/credit/{first}"));
            let request = request.insert_header(("Idempotency-Key", first)).to_request();
            let response = test::call_service(&app, request).await;
            assert_eq!(response.status(), status, "{first}");
            assert!(!response.headers().contains_key("Retry-After"));
        }
        assert!(logs.text().contains("the handler's SQL"), "{}", logs.text());
        assert_eq!(credits(&pool, first).await, 1);
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn a_commit_without_a_reply_is_no_success_and_the_retry_finds_out() {
    let (postgres, pool, _) = start(4).await;
    let proxy = Proxy::to(postgres.port).await;
    let store = PostgresStore::new(PgPool::connect_lazy(&Postgres::url_at(proxy.port)).unwrap());
    let server = serve(&Idempotency::new(store));
    proxy.cut_after(b"COMMIT");
    server.keyed("/credit/201", "k").await.is("503 store-unavailable");
    assert_eq!(server.keyed("/credit/201", "k").await.status, 201);
    assert_eq!(credits(&pool, "k").await, 1);
}

#[tokio::test]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn an_owner_that_lost_its_lease_cannot_commit() {
    let (postgres, pool, idempotency) = start(4).await;
    let slow = serve(&idempotency.lease_seconds(3600));
    let other = serve(&Idempotency::new(postgres.store(4).await));
    other.runs.open_gate();
    let take_over = async {
        slow.runs.reaches(1).await;
        sqlx::query("UPDATE idempotent_records SET expires_at = now() + interval '1 minute'")
            .execute(&pool)
            .await
            .unwrap();
        other.keyed("/credit/gated", "k").await.is("201");
        slow.runs.open_gate();
    };
    tokio::join!(slow.keyed("/credit/gated", "k"), take_over).0.is("409 in-progress");
    assert_eq!(credits(&pool, "k").await, 1);
}

#[tokio::test]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn an_owner_whose_record_is_gone_cannot_commit() {
    let (_postgres, pool, idempotency) = start(4).await;
    let slow = serve(&idempotency.lease_seconds(3600));
    let delete = async {
        slow.runs.reaches(1).await;
        sqlx::query("DELETE FROM idempotent_records").execute(&pool).await.unwrap();
        slow.runs.open_gate();
    };
    tokio::join!(slow.keyed("/credit/gated", "k"), delete).0.is("409 in-progress");
    assert_eq!(credits(&pool, "k").await, 0);
}

#[tokio::test]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn waiting_duplicates_leave_the_pool_to_other_work() {
    let (_postgres, pool, idempotency) = start(3).await;
    let server = serve(&idempotency);
    let other_work = async {
        server.runs.reaches(1).await;
        server.runs.sees_requests(100).await;
        let keys: Vec<_> = (0..20).map(|_| new_key()).collect();
        for reply in join_all(keys.iter().map(|key| server.keyed("/credit/201", key))).await {
            reply.is("201");
        }
        server.runs.open_gate();
    };
    let duplicates = join_all((0..100).map(|_| server.keyed("/credit/gated", "k")));
    let (replies, ()) = tokio::join!(duplicates, other_work);
    assert!(replies.iter().all(|reply| reply.status == 201 && reply.text() == "1"));
    assert_eq!(count(&pool, "SELECT count(*) FROM credits").await, 21);
}

#[tokio::test]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn a_job_commits_once_and_expired_rows_are_purged_in_batches() {
    let (postgres, pool, _) = start(1).await;
    let store = postgres.store(2).await;
    let engine = Engine::new(store.clone());
    let run = async |key: u32, ttl| {
        let work = async |attempt: idempotent_core::Attempt| {
            let insert = sqlx::query("INSERT INTO credits VALUES ($1)").bind(attempt.key());
            insert.execute(attempt.transaction().connection().await?).await?;
            anyhow::Ok(())
        };
        engine.run(Job::new("credit", key).ttl(Duration::from_secs(ttl)), work).await
    };
    assert!(matches!(run(0, 600).await, Outcome::Ran(())));
    assert!(matches!(run(0, 600).await, Outcome::Replayed(())));
    assert_eq!(credits(&pool, "0").await, 1);

    let expired = "INSERT INTO idempotent_records
        SELECT n, 0, 0, '', now() - interval '1 s' FROM generate_series(1, 1500) n";
    let rows = async || count(&pool, "SELECT count(*) FROM idempotent_records").await;
    sqlx::query(expired).execute(&pool).await.unwrap();
    assert_eq!((store.purge(100).await.unwrap(), rows().await), (100, 1401));
    for key in 1..=512 {
        assert!(matches!(run(key, 600).await, Outcome::Ran(())));
    }
    until("new rows have pushed out the expired ones", async || rows().await == 513).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn the_schema_comes_from_migrate_or_from_the_users_own_tool() {
    let postgres = Postgres::start().await;
    let pool = postgres.pool(8).await;
    let store = PostgresStore::new(pool.clone());
    let server = Server::start(
        Idempotency::new(PostgresStore::new(postgres.pool(2).await)),
        crate::basic_routes,
    );
    server.keyed("/orders", "k").await.is("500 not-configured");
    for sql in PostgresStore::MIGRATIONS {
        sqlx::raw_sql(*sql).execute(&pool).await.unwrap();
    }
    let first = server.keyed("/orders", "k").await.is("201");
    store.migrate().await.unwrap();
    server.keyed("/orders", "k").await.replays(&first);

    sqlx::query("DROP TABLE idempotent_records, idempotent_schema").execute(&pool).await.unwrap();
    join_all((0..8).map(|_| store.migrate())).await.into_iter().for_each(Result::unwrap);
    assert_eq!(count(&pool, "SELECT sum(version) FROM idempotent_schema").await, 1 + 2);
}

#[tokio::test]
async fn a_transaction_on_another_store_is_refused_before_the_handler() {
    let server = serve(&Idempotency::memory());
    server.keyed("/credit/201", "k").await.is("500 not-configured");
    let hooked =
        serve(&Idempotency::memory().on_refusal(|_, _| HttpResponse::ImATeapot().finish()));
    hooked.keyed("/credit/201", "k").await.is("418");
    assert_eq!(server.runs.count() + hooked.runs.count(), 0);
}

#[tokio::test]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn a_step_before_the_transaction_outlives_its_rollback() {
    #[post("/book")]
    #[idempotent]
    async fn book(
        attempt: Attempt,
        mut transaction: Transaction,
        runs: Runs,
    ) -> Result<HttpResponse> {
        let charge = attempt.step("charge", async { Result::<_>::Ok(runs.add()) }).await?;
        let insert = sqlx::query("INSERT INTO credits VALUES ($1)").bind(attempt.key());
        insert.execute(transaction.connection().await?).await.unwrap();
        let status = if attempt.number() == 1 { StatusCode::BAD_GATEWAY } else { StatusCode::OK };
        Ok(HttpResponse::build(status).json(charge))
    }
    let (_postgres, pool, idempotency) = start(4).await;
    let server = Server::start(idempotency, |app| _ = app.service(book));
    for (summary, booked) in [("502", 0), ("200", 1), ("200 replay", 1)] {
        assert_eq!(server.keyed("/book", "k").await.is(summary).text(), "1");
        assert_eq!(credits(&pool, "k").await, booked);
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn an_owner_that_vanishes_before_its_commit_does_not_keep_the_row_locked() {
    let (postgres, pool, idempotency) = start(4).await;
    let proxy = Proxy::to(postgres.port).await;
    let store = PostgresStore::new(PgPool::connect_lazy(&Postgres::url_at(proxy.port)).unwrap());
    let vanishing = serve(&Idempotency::new(store));
    proxy.hold_back("COMMIT");
    vanishing.keyed("/credit/201", "k").await.is("503 store-unavailable");
    serve(&idempotency).keyed("/credit/201", "k").await.is("201");
    assert_eq!(credits(&pool, "k").await, 1);
}

#[tokio::test]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn an_unprotected_run_gets_no_transaction() {
    let (_postgres, pool, idempotency) = start(4).await;
    let server = serve(&idempotency.on_store_error(OnStoreError::Run));
    sqlx::query("ALTER TABLE idempotent_records ADD CHECK (false)").execute(&pool).await.unwrap();
    server.keyed("/credit/201", "k").await.is("503 store-unavailable");
    assert_eq!(credits(&pool, "k").await, 0);
}
