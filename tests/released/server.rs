//! Serves `routes` on `STORE`. With `SERVER` set to its name, it also serves `tasks`, and runs
//! those in `TAKES`.

use actix_web::{App, HttpServer};
use idempotent_actix::{AspNetRedisStore, Idempotency, PostgresStore, sqlx::PgPool};

use super::{routes, tasks::Tasks};

pub async fn serve() -> Result<(), Box<dyn std::error::Error>> {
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
    let tasks = match std::env::var("SERVER") {
        Ok(name) => Some(Tasks::start(&idempotency, &name, &std::env::var("TAKES")?)),
        Err(_) => None,
    };
    let listener = std::net::TcpListener::bind("127.0.0.1:0")?;
    println!("Listening on http://{}", listener.local_addr()?);
    let app = move || {
        let app = App::new().app_data(idempotency.clone()).configure(routes::all);
        app.configure(|app| tasks.iter().for_each(|tasks| tasks.routes(app)))
    };
    Ok(HttpServer::new(app).workers(1).listen(listener)?.run().await?)
}
