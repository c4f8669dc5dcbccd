//! A service with its keys in `REDIS_URL` and its orders in `DATABASE_URL`, to be killed and frozen.
//! A first attempt stops for a while at the place that its `attempt-stop` header names.

use actix_web::{App, HttpRequest, HttpServer, Result, error::ErrorInternalServerError, web};
use idempotent_actix::{Attempt, Database, Dialect, Idempotency, SqlError, SqlPool, idempotent};
use idempotent_tests::{
    pause,
    receipts::{insert, shop},
};
use sqlx::{MySqlPool, PgPool, SqlitePool};

tokio::task_local! {
    static STOP: String;
}

async fn reach(place: &str) {
    if STOP.try_with(|stop| stop == place) == Ok(true) {
        println!("stopped at {place}");
        pause(1500).await;
    }
}

struct Stopping<P>(P);

impl<P: SqlPool> SqlPool for Stopping<P> {
    type Transaction = P::Transaction;

    fn dialect(&self) -> Dialect {
        self.0.dialect()
    }

    async fn begin(&self) -> Result<P::Transaction, SqlError> {
        self.0.begin().await
    }

    async fn run(
        open: &mut P::Transaction,
        sql: &str,
        texts: &[&str],
    ) -> Result<Vec<String>, SqlError> {
        P::run(open, sql, texts).await
    }

    async fn commit(open: P::Transaction) -> Result<(), SqlError> {
        reach("before-commit").await;
        P::commit(open).await?;
        reach("after-commit").await;
        Ok(())
    }
}

#[idempotent(lease_seconds = 1)]
async fn order<P>(
    request: HttpRequest,
    attempt: Attempt,
    database: web::Data<Database<Stopping<P>>>,
) -> Result<String>
where
    P: SqlPool,
{
    let stop = request.headers().get("attempt-stop").map_or("", |it| it.to_str().unwrap());
    let work = async |open: &mut P::Transaction| {
        let run = insert::<P>(open, attempt.key().unwrap()).await;
        reach("in-work").await;
        run.map_err(ErrorInternalServerError)
    };
    STOP.scope(stop.to_owned(), attempt.step_in(&database, "insert", work)).await
}

async fn serve<P: SqlPool>(pool: P) -> anyhow::Result<()> {
    let database = web::Data::new(shop(Stopping(pool)).await);
    let idempotency = Idempotency::redis(std::env::var("REDIS_URL")?)?;
    let app = move || {
        let app = App::new().app_data(idempotency.clone()).app_data(database.clone());
        app.route("/orders", web::post().to(order::<P>))
    };
    let listener = std::net::TcpListener::bind("127.0.0.1:0")?;
    println!("Listening on http://{}", listener.local_addr()?);
    Ok(HttpServer::new(app).workers(1).listen(listener)?.run().await?)
}

#[actix_web::main]
async fn main() -> anyhow::Result<()> {
    let url = std::env::var("DATABASE_URL")?;
    match url.split(':').next() {
        Some("postgres") => serve(PgPool::connect(&url).await?).await,
        Some("mysql") => serve(MySqlPool::connect(&url).await?).await,
        _ => serve(SqlitePool::connect(&url).await?).await,
    }
}
