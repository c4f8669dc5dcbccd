//! Serves `routes` on `STORE`. `tests/released/run` builds it against the latest release.

mod routes;

use actix_web::{App, HttpServer};
use idempotent_actix::{AspNetRedisStore, Idempotency, PostgresStore, sqlx::PgPool};

#[actix_web::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let url = std::env::var("URL")?;
    let idempotency = match std::env::var("STORE")?.as_str() {
        "redis" => Idempotency::redis(url)?,
        "encrypted" => Idempotency::redis(url)?.encrypt_with(routes::KEYS.parse()?),
        "aspnet" => Idempotency::new(AspNetRedisStore::from_url(&url)?),
        _ => {
            let store = PostgresStore::new(PgPool::connect(&url).await?);
            store.migrate().await?;
            Idempotency::new(store)
        }
    };
    let idempotency = idempotency.lease_seconds(3600);
    let listener = std::net::TcpListener::bind("127.0.0.1:0")?;
    println!("Listening on http://{}", listener.local_addr()?);
    let app = move || App::new().app_data(idempotency.clone()).configure(routes::all);
    Ok(HttpServer::new(app).workers(1).listen(listener)?.run().await?)
}
