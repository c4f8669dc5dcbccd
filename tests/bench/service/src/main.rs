//! One order handler behind each kind of protection, for the benchmark to load.

#[cfg(not(feature = "released"))]
mod own_database;
mod postgres;
mod stalled;

use std::{env, net::TcpListener, time::Duration};

use actix_web::{
    App, HttpRequest, HttpResponse, HttpServer, Result,
    error::{ErrorBadRequest, ErrorInternalServerError as failed},
    post, web,
};
use futures::TryStreamExt;
use idempotent::{
    CachedResponse, ExecutionOutcome, IdempotencyKey, IdempotencyStore, Metadata,
    valkey::ValkeyStore,
};
use idempotent_actix::{
    AspNetRedisStore, Idempotency, MemoryStore, PostgresStore,
    deadpool_redis::redis::{self, AsyncCommands, aio::MultiplexedConnection},
    idempotent,
    sqlx::PgPool,
};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

const JSON: &str = "application/json";
const TTL: Duration = Duration::from_secs(3600);

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
struct Order {
    id: Uuid,
    buyer: u64,
    note: String,
    items: Vec<Item>,
}

#[derive(Deserialize, Serialize)]
struct Item {
    sku: String,
    quantity: u32,
    cents: u32,
}

/// The order under a new id, which makes the response as long as the request. A request that names
/// only its buyer gets 196 bytes.
fn place(mut order: Order) -> web::Bytes {
    if order.items.is_empty() {
        order.note = "Thank you. ".repeat(11)[..118].to_owned();
    }
    serde_json::to_vec(&Order { id: Uuid::new_v4(), ..order }).unwrap().into()
}

fn created(body: web::Bytes) -> HttpResponse {
    HttpResponse::Created().content_type(JSON).body(body)
}

fn key_of(request: &HttpRequest) -> Result<&str> {
    let key = request.headers().get("idempotency-key").and_then(|key| key.to_str().ok());
    key.ok_or_else(|| ErrorBadRequest("no key"))
}

#[post("/none")]
async fn none(order: web::Json<Order>) -> HttpResponse {
    created(place(order.0))
}

#[post("/ours")]
#[idempotent]
async fn ours(order: web::Json<Order>) -> HttpResponse {
    created(place(order.0))
}

/// Keeps its duplicates waiting for two seconds.
#[post("/slow")]
#[idempotent(wait_ms = 30_000)]
async fn slow(order: web::Json<Order>) -> HttpResponse {
    actix_web::rt::time::sleep(Duration::from_secs(2)).await;
    created(place(order.0))
}

/// Has no extractor whose own limit would turn a body away first.
#[post("/unread")]
#[idempotent]
async fn unread() -> HttpResponse {
    HttpResponse::Created().finish()
}

#[post("/upload/none")]
async fn bare_upload(body: web::Payload) -> Result<String> {
    Ok(body.try_fold(0, async |sum, chunk| Ok(sum + chunk.len())).await?.to_string())
}

#[post("/upload/ours")]
#[idempotent(max_request_bytes = 50_000_000)]
async fn upload(body: web::Payload) -> Result<String> {
    Ok(body.try_fold(0, async |sum, chunk| Ok(sum + chunk.len())).await?.to_string())
}

#[post("/stuck")]
#[idempotent(on_unknown = "hold")]
async fn stuck() -> HttpResponse {
    HttpResponse::BadGateway().finish()
}

async fn count_held(idempotency: web::Data<Idempotency>) -> Result<String> {
    Ok(idempotency.count_held().await?.to_string())
}

async fn walk(idempotency: web::Data<Idempotency>) -> Result<String> {
    Ok(idempotency
        .unfinished()
        .try_collect::<Vec<_>>()
        .await?
        .iter()
        .filter(|it| it.is_held())
        .count()
        .to_string())
}

#[post("/holding")]
#[idempotent(on_unknown = "hold")]
async fn holding(order: web::Json<Order>) -> HttpResponse {
    created(place(order.0))
}

/// GET then SET on one multiplexed connection. Concurrent duplicates all run.
#[post("/floor")]
async fn floor(
    request: HttpRequest,
    order: web::Json<Order>,
    redis: web::Data<MultiplexedConnection>,
) -> Result<HttpResponse> {
    let (name, mut redis) = (format!("floor:{}", key_of(&request)?), (**redis).clone());
    if let Some(body) = redis.get::<_, Option<Vec<u8>>>(&name).await.map_err(failed)? {
        return Ok(created(body.into()));
    }
    let body = place(order.0);
    let () = redis.set_ex(&name, &body[..], TTL.as_secs()).await.map_err(failed)?;
    Ok(created(body))
}

#[post("/peer")]
async fn peer(
    request: HttpRequest,
    body: web::Bytes,
    store: web::Data<ValkeyStore>,
) -> Result<HttpResponse> {
    let order = serde_json::from_slice(&body).map_err(ErrorBadRequest)?;
    let key = IdempotencyKey::new(key_of(&request)?).map_err(ErrorBadRequest)?;
    let claim = store.claim(&key, Duration::from_secs(20)).fingerprint("POST /peer", &body);
    let outcome = claim.execute_or_replay(TTL, |_| async {
        let mut headers = Metadata::new();
        headers.append("content-type", JSON.into());
        Ok(CachedResponse::new(201, headers, place(order)))
    });
    Ok(match outcome.await.map_err(failed)? {
        ExecutionOutcome::Executed(it) | ExecutionOutcome::Replayed(it) => created(it.body),
        _ => HttpResponse::Conflict().finish(),
    })
}

#[actix_web::main]
async fn main() -> anyhow::Result<()> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let (url, mut database) = (env::var("REDIS_URL")?, None);
    let idempotency = match env::var("STORE")?.as_str() {
        "redis" => Idempotency::redis(&url)?,
        "memory" => Idempotency::new(MemoryStore::with_max_bytes(4 << 30)),
        "aspnet" => Idempotency::new(AspNetRedisStore::from_url(&url)?),
        "encrypted" => Idempotency::redis(&url)?.encrypt_with("A".repeat(43).parse()?),
        other if !other.starts_with("postgres") => Idempotency::connect(other).await?,
        address => {
            let pool = PgPool::connect(address).await?;
            let store = PostgresStore::new(pool.clone());
            store.migrate().await?;
            database = Some(postgres::with_tables(pool).await?);
            Idempotency::new(store)
        }
    };
    #[cfg(not(feature = "released"))]
    let own = own_database::connect(&mut database).await?;
    let app = move || {
        let (for_floor, for_peer) = (redis::Client::open(&*url).unwrap(), url.clone());
        let app = App::new();
        #[cfg(not(feature = "released"))]
        let app = app.app_data(own.clone()).service(own_database::in_step);
        app.app_data(web::Data::new(idempotency.clone()))
            .app_data(database.clone())
            .app_data(web::PayloadConfig::new(2 << 20))
            .data_factory(move || {
                let client = for_floor.clone();
                async move { client.get_multiplexed_async_connection().await }
            })
            .data_factory(move || ValkeyStore::with_url(&for_peer).try_build())
            .service((none, ours, floor, peer, slow, unread, stuck, upload, bare_upload))
            .service((holding, postgres::in_transaction, postgres::by_hand))
            .configure(stalled::routes)
            .route("/held", web::get().to(count_held))
            .route("/walk", web::get().to(walk))
    };
    let listener = TcpListener::bind("127.0.0.1:0")?;
    println!("Listening on http://{}", listener.local_addr()?);
    let server = HttpServer::new(app).workers(1);
    Ok(server.listen(listener)?.run().await?)
}
