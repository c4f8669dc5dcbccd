//! A task that is submitted in a handler's transaction.

use actix_web::{HttpResponse, Result, error::ErrorInternalServerError, post, web};
use anyhow::ensure;
use idempotent_actix::{Attempt, Idempotency, Lookup, RefusalCode, Task, Transaction, idempotent};
use idempotent_tests::{app::Server, postgres::Postgres};

use crate::tasks::LONG;

#[post("/orders/{status}")]
#[idempotent]
async fn place_order(
    attempt: Attempt,
    mut transaction: Transaction,
    status: web::Path<u16>,
    ship: web::Data<Task<u32, ()>>,
) -> Result<HttpResponse> {
    let sql = "INSERT INTO orders VALUES (1); SET LOCAL search_path = ''";
    sqlx::raw_sql(sql)
        .execute(transaction.connection().await?)
        .await
        .map_err(ErrorInternalServerError)?;
    for _ in 0..2 {
        ship.submit_in(&mut transaction, attempt.key(), &7).await?;
    }
    let other = ship.submit_in(&mut transaction, attempt.key(), &8).await;
    assert_eq!(other.unwrap_err().code(), RefusalCode::RequestMismatch);
    let path = sqlx::query_scalar("SHOW search_path").fetch_one(transaction.connection().await?);
    assert_eq!(path.await.ok(), Some("\"\"".to_owned()));
    Ok(HttpResponse::new((*status).try_into().unwrap()))
}

#[tokio::test]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn a_task_in_a_transaction_exists_only_if_that_commits_and_has_its_own() {
    let postgres = Postgres::start().await;
    let pool = postgres.pool(1).await;
    sqlx::raw_sql("CREATE TABLE orders (n int); CREATE TABLE parcels (n int)")
        .execute(&pool)
        .await
        .unwrap();
    let idempotency =
        Idempotency::new(postgres.store(4).await).encrypt_with("A".repeat(43).parse().unwrap());
    let work = async |attempt: Attempt, _: u32| {
        let mut transaction = attempt.transaction();
        sqlx::query("INSERT INTO parcels VALUES (1)")
            .execute(transaction.connection().await?)
            .await?;
        ensure!(attempt.number() > 1, "the first attempt rolls back");
        Ok(())
    };
    let ship = web::Data::new(idempotency.task("ship", work).start());
    let shared = ship.clone();
    let server = Server::start(idempotency.clone(), move |app| {
        _ = app.app_data(shared.clone()).service(place_order)
    });
    server.keyed("/orders/502", "1").await.is("502");
    server.keyed("/orders/409", "2").await.is("409");
    server.keyed("/orders/201", "3").await.is("201");
    assert_eq!(ship.wait("3", LONG).await.unwrap(), Some(()));
    for key in ["1", "2"] {
        assert_eq!(idempotency.status(&Lookup::new("ship", key)).await.unwrap(), None);
    }
    let counts =
        sqlx::query_as("SELECT (SELECT count(*) FROM orders), (SELECT count(*) FROM parcels)");
    assert_eq!(counts.fetch_one(&pool).await.ok(), Some((1_i64, 1_i64)));
}
