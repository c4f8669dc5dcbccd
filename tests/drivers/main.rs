//! The other drivers and utoipa 5, which take minutes to build. Run it with `tests/drivers/run`.

mod for_diesel;
mod for_diesel_async;
mod for_tokio_postgres;

/// Here the name `sqlx` is taken by the later version.
mod for_sqlx_0_8 {
    use sqlx08 as sqlx;
    include!("for_sqlx_0_8.rs");
}

use diesel_async::pooled_connection::{AsyncDieselConnectionManager, deadpool};
use idempotent_actix::openapi::{KeyHeader, Refusals};
use idempotent_tests::{mariadb::MariaDb, postgres::Postgres, receipts::check};
use utoipa5 as utoipa;

#[test]
fn the_manual_has_the_adapters_that_are_tested_here() {
    for adapter in [
        include_str!("for_sqlx_0_8.rs"),
        include_str!("for_tokio_postgres.rs"),
        include_str!("for_diesel.rs"),
        include_str!("for_diesel_async.rs"),
    ] {
        let page = include_str!("../../docs/drivers.md");
        assert!(page.contains(adapter), "put this in docs/drivers.md:\n{adapter}");
    }
}

#[tokio::test]
async fn steps_commit_once_through_sqlx_0_8() {
    let postgres = Postgres::start().await;
    check(for_sqlx_0_8::Pool(sqlx08::PgPool::connect(&postgres.url()).await.unwrap())).await;
}

#[tokio::test]
async fn so_too_through_tokio_postgres() {
    let postgres = Postgres::start().await;
    let manager =
        deadpool_postgres::Manager::new(postgres.url().parse().unwrap(), tokio_postgres::NoTls);
    check(for_tokio_postgres::Pool(deadpool_postgres::Pool::builder(manager).build().unwrap()))
        .await;
}

#[tokio::test]
async fn so_too_through_diesel() {
    let postgres = Postgres::start().await;
    let manager = diesel::r2d2::ConnectionManager::new(postgres.url());
    check(for_diesel::Pool(diesel::r2d2::Pool::new(manager).unwrap())).await;
}

#[tokio::test]
async fn so_too_through_diesel_async() {
    let postgres = Postgres::start().await;
    let manager = AsyncDieselConnectionManager::new(postgres.url());
    check(for_diesel_async::Pool(deadpool::Pool::builder(manager).build().unwrap())).await;
}

#[tokio::test]
async fn so_too_through_sea_orm_on_each_database() {
    let (postgres, mariadb) = (Postgres::start().await, MariaDb::start("REPEATABLE READ").await);
    let folder = tempfile::TempDir::new().unwrap();
    let sqlite = format!("sqlite://{}/shop.sqlite?mode=rwc", folder.path().display());
    for url in [postgres.url(), mariadb.url(), sqlite] {
        let mut options = sea_orm::ConnectOptions::new(url);
        options.max_connections(8);
        check(sea_orm::Database::connect(options).await.unwrap()).await;
    }
}

#[test]
fn utoipa_5_documents_the_key_and_the_refusals() {
    #[utoipa::path(post, path = "/orders", params(KeyHeader), responses(
        Refusals, (status = 409, description = "Out of stock.")
    ))]
    #[allow(dead_code, reason = "only its description is used")]
    fn order() {}

    #[derive(utoipa::OpenApi)]
    #[openapi(paths(order), modifiers(&Refusals))]
    struct Api;

    let document = serde_json::to_value(<Api as utoipa::OpenApi>::openapi()).unwrap();
    let operation = &document["paths"]["/orders"]["post"];
    assert_eq!(operation["parameters"][0]["name"], "Idempotency-Key");
    let conflict = operation["responses"]["409"]["description"].as_str().unwrap();
    assert!(
        conflict.starts_with("Out of stock.") && conflict.contains("`in-progress`"),
        "{conflict}"
    );
    assert!(operation["responses"]["503"]["headers"]["Retry-After"].is_object());
}
