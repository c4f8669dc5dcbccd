//! A service whose tasks kill it, hang, or block its task threads. A task that blocks does so until
//! the file `GATE` exists.

use std::{env, future::pending, net::TcpListener, path::Path, time::Duration};

use actix_web::{
    App, HttpResponse, HttpServer, Result, error::ErrorInternalServerError, post, web,
};
use futures::future::try_join_all;
use idempotent_actix::{Idempotency, OnUnknown, PostgresStore, Task, Transaction, idempotent};
use idempotent_tests::{client::Client, pause};
use sqlx::{PgPool, postgres::PgPoolOptions};

const LEASE: Duration = Duration::from_secs(2);
const POOL_SIZE: u32 = 4;

/// Order 0 kills the process while the others are still at work.
async fn order(number: u32) -> anyhow::Result<u32> {
    if number == 0 {
        pause(200).await;
        std::process::exit(1);
    }
    pause(600).await;
    Ok(number)
}

fn block() -> anyhow::Result<()> {
    let gate = env::var("GATE")?;
    println!("A thread is blocked");
    while !Path::new(&gate).exists() {
        std::thread::sleep(Duration::from_millis(20));
    }
    Ok(())
}

/// Leaves the pool and the client with connections that were opened in a task.
async fn connect_and_block(pool: Option<&PgPool>, client: &Client) -> anyhow::Result<()> {
    if let Some(pool) = pool {
        for connection in try_join_all((0..POOL_SIZE).map(|_| pool.acquire())).await? {
            connection.close().await?;
        }
        for mut connection in try_join_all((0..POOL_SIZE).map(|_| pool.acquire())).await? {
            sqlx::query("SET application_name = 'task'").execute(&mut *connection).await?;
        }
    }
    client.get("/ping").try_send().await?;
    // Connections go back to their pools in the background.
    pause(200).await;
    block()
}

#[post("/quick/{key}")]
async fn submit(key: web::Path<u32>, quick: web::Data<Task<u32, u32>>) -> Result<HttpResponse> {
    quick.submit(*key, &key).await?;
    Ok(HttpResponse::Accepted().finish())
}

/// Says `task` if a task opened its connection.
#[post("/transaction")]
#[idempotent]
async fn transact(mut transaction: Transaction) -> Result<HttpResponse> {
    let query = sqlx::query_scalar::<_, String>("SHOW application_name");
    let opener = query.fetch_one(transaction.connection().await?).await;
    Ok(HttpResponse::Created().body(opener.map_err(ErrorInternalServerError)?))
}

#[post("/relay")]
async fn relay(client: web::Data<Client>) -> Result<HttpResponse> {
    client.get("/ping").try_send().await.map_err(ErrorInternalServerError)?;
    Ok(HttpResponse::Ok().finish())
}

#[actix_web::main]
async fn main() -> anyhow::Result<()> {
    tracing_subscriber::fmt().with_max_level(tracing::Level::ERROR).init();
    let listener = TcpListener::bind("127.0.0.1:0")?;
    println!("Listening on http://{}", listener.local_addr()?);
    let (url, client) = (env::var("STORE_URL")?, Client::new(listener.local_addr()?));
    let pool = PgPoolOptions::new().max_connections(POOL_SIZE);
    let pool = url.starts_with("postgres").then(|| pool.connect_lazy(&url)).transpose()?;
    let idempotency = match &pool {
        Some(pool) => Idempotency::new(PostgresStore::new(pool.clone())),
        None => Idempotency::connect(url).await?,
    };
    let idempotency = idempotency.store_timeout_ms(10_000);

    let attempts = env::var("ATTEMPTS").map_or(Ok(10), |it| it.parse())?;
    let orders = idempotency.task("order", async |_, number| order(number).await);
    orders.lease(LEASE).attempts(attempts).start();
    let hang = idempotency.task("hang", async |_, _: u32| pending::<anyhow::Result<u32>>().await);
    hang.overdue_after(Duration::from_secs(1)).start();
    idempotency.task("block", async |_, _: u32| block().map(|()| 0)).lease(LEASE).start();
    let shared = client.clone();
    let work = async move |_, _: u32| connect_and_block(pool.as_ref(), &shared).await.map(|()| 0);
    idempotency.task("connect-and-block", work).start();
    let quick = idempotency.task("quick", async |_, number: u32| anyhow::Ok(number));
    let quick = web::Data::new(quick.lease(LEASE).attempts(1).on_unknown(OnUnknown::Hold).start());

    let app = move || {
        App::new()
            .app_data(idempotency.clone())
            .app_data(quick.clone())
            .app_data(web::Data::new(client.clone()))
            .service((submit, transact, relay))
            .route("/ping", web::get().to(HttpResponse::Ok))
    };
    Ok(HttpServer::new(app).workers(2).listen(listener)?.run().await?)
}
