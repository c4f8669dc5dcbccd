//! Tasks and a move, for the benchmark to load. They are apart from the main service, which must
//! also build against the latest release.

use std::{
    env,
    net::TcpListener,
    sync::atomic::{AtomicU32, Ordering::Relaxed},
    time::{Duration, Instant},
};

use actix_web::{
    App, HttpRequest, HttpResponse, HttpServer, Result,
    error::{ErrorBadRequest, ErrorInternalServerError as failed},
    post,
    rt::time::sleep,
    web,
};
use dbos::{Config, DBOS, RunOptions, WorkflowRef};
use futures::{StreamExt, TryStreamExt, stream};
use idempotent_actix::{Attempt, Idempotency, Task, Transaction, idempotent};
use serde::Deserialize;
use uuid::Uuid;

const STEPS: [&str; 3] = ["reserve", "charge", "ship"];
const LONG: Duration = Duration::from_secs(60);

static ASLEEP: AtomicU32 = AtomicU32::new(0);

type Workflow = WorkflowRef<u64, u64>;

#[derive(Deserialize)]
struct Order {
    buyer: u64,
}

fn key_of(request: &HttpRequest) -> Result<&str> {
    let key = request.headers().get("idempotency-key").and_then(|key| key.to_str().ok());
    key.ok_or_else(|| ErrorBadRequest("no key"))
}

async fn our_steps(attempt: Attempt, mut value: u64) -> anyhow::Result<u64> {
    for name in STEPS {
        value = attempt.step(name, async { anyhow::Ok(value + 1) }).await?;
    }
    Ok(value)
}

async fn dbos_steps(mut value: u64) -> dbos::Result<u64> {
    for name in STEPS {
        value = dbos::step(name, move || async move { Ok(value + 1) }).await?;
    }
    Ok(value)
}

#[post("/steps")]
#[idempotent]
async fn in_a_handler(attempt: Attempt, order: web::Json<Order>) -> Result<String> {
    Ok(our_steps(attempt, order.buyer).await.map_err(failed)?.to_string())
}

#[post("/task")]
async fn as_a_task(
    request: HttpRequest,
    order: web::Json<Order>,
    task: web::Data<Task<u64, u64>>,
) -> Result<String> {
    let key = key_of(&request)?;
    task.submit(key, &order.buyer).await?;
    Ok(task.wait(key, LONG).await?.ok_or_else(|| failed("no result"))?.to_string())
}

#[post("/dbos")]
async fn on_dbos(
    request: HttpRequest,
    order: web::Json<Order>,
    workflow: web::Data<Option<Workflow>>,
) -> Result<String> {
    let workflow = workflow.as_ref().as_ref().ok_or_else(|| failed("no database"))?;
    let options = RunOptions { workflow_id: Some(key_of(&request)?), ..Default::default() };
    Ok(workflow.run_with(order.buyer, options).await.map_err(failed)?.to_string())
}

/// Submits the tasks while nobody takes them. Gives the seconds from then until all have ended.
#[post("/backlog/{count}")]
async fn backlog(count: web::Path<u32>, idempotency: web::Data<Idempotency>) -> Result<String> {
    static DONE: AtomicU32 = AtomicU32::new(0);
    let work = async |attempt, value| {
        our_steps(attempt, value).await.inspect(|_| _ = DONE.fetch_add(1, Relaxed))
    };
    // A name is started once on each `Idempotency`.
    let apart = Idempotency::connect(store_address().map_err(failed)?).await.map_err(failed)?;
    let submitter = apart.task("backlog", work).concurrency(0).start();
    let submits = stream::iter(0..*count).map(|key| submitter.submit(key, &0));
    submits.buffer_unordered(64).try_collect::<()>().await?;

    let start = Instant::now();
    idempotency.task("backlog", work).start();
    while DONE.load(Relaxed) < *count {
        sleep(Duration::from_millis(20)).await;
    }
    idempotency.drain(LONG).await.then_some(()).ok_or_else(|| failed("results are unsaved"))?;
    Ok(start.elapsed().as_secs_f64().to_string())
}

async fn sleeps(attempt: Attempt, (): ()) -> anyhow::Result<()> {
    ASLEEP.fetch_add(1, Relaxed);
    Ok(attempt.sleep("cooling-off", Duration::from_hours(14 * 24)).await?)
}

/// Returns once this many tasks have begun to sleep.
#[post("/sleepers/{count}")]
async fn sleepers(count: web::Path<u32>, task: web::Data<Task<(), ()>>) -> Result<String> {
    for first in (0..*count).step_by(1000) {
        task.submit_all((first..first + 1000).map(|key| (key, ()))).await?;
    }
    while ASLEEP.load(Relaxed) < *count {
        sleep(Duration::from_millis(20)).await;
    }
    Ok(String::new())
}

#[post("/held")]
async fn held(idempotency: web::Data<Idempotency>) -> Result<String> {
    Ok(idempotency.count_held().await?.to_string())
}

#[post("/stuck")]
#[idempotent(on_unknown = "hold")]
async fn stuck() -> HttpResponse {
    HttpResponse::BadGateway().finish()
}

/// Submits 5,000 tasks with its transaction, one by one or in one call.
#[post("/submit/{how}")]
#[idempotent]
async fn submit(
    attempt: Attempt,
    mut transaction: Transaction,
    how: web::Path<String>,
    mails: web::Data<Task<String, ()>>,
) -> Result<String> {
    let campaign = attempt.derived_key("mails");
    let all = (0..5000).map(|user| ((&campaign, user), format!("user-{user}@example.com")));
    if *how == "all" {
        mails.submit_all_in(&mut transaction, all).await?;
    } else {
        for (key, address) in all {
            mails.submit_in(&mut transaction, key, &address).await?;
        }
    }
    Ok(String::new())
}

/// 196 bytes, as the main service answers a small request.
#[post("/order")]
#[idempotent]
async fn place(order: web::Json<Order>) -> HttpResponse {
    let (id, note) = (Uuid::new_v4(), &"Thank you. ".repeat(11)[..118]);
    let order = serde_json::json!({ "id": id, "buyer": order.buyer, "note": note, "items": [] });
    HttpResponse::Created().json(order)
}

#[post("/finish")]
async fn finish(idempotency: web::Data<Idempotency>) -> Result<String> {
    Ok(idempotency.finish_move().await?.to_string())
}

async fn launch_dbos(address: &str) -> anyhow::Result<(DBOS, Workflow)> {
    let dbos = DBOS::new(Config { app_version: Some("1".into()), ..Config::new("bench", address) });
    let workflow = dbos.register_workflow("steps", dbos_steps)?;
    dbos.launch().await?;
    Ok((dbos, workflow))
}

fn store_address() -> Result<String, env::VarError> {
    env::var("STORE").and_then(|it| if it == "redis" { env::var("REDIS_URL") } else { Ok(it) })
}

#[actix_web::main]
async fn main() -> anyhow::Result<()> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let (redis, store) = (env::var("REDIS_URL")?, store_address()?);
    let (old, new) = (Idempotency::connect(&redis).await?, Idempotency::connect(&store).await?);
    let moving = Idempotency::connect(&store).await?.moving_from(old.clone());
    let task = web::Data::new(new.task("steps", our_steps).start());
    let sleeping = web::Data::new(new.task("sleep", sleeps).start());
    let mails = new.task("mail", async |_, _: String| anyhow::Ok(())).concurrency(0);
    let mails = web::Data::new(mails.start());
    let (_dbos, workflow) = match store.starts_with("postgres") {
        true => Some(launch_dbos(&store).await?).unzip(),
        false => (None, None),
    };
    let workflow = web::Data::new(workflow);
    let app = move || {
        let on = |path, store: &Idempotency| {
            web::scope(path).app_data(web::Data::new(store.clone())).service(place)
        };
        App::new()
            .app_data(web::Data::new(new.clone()))
            .app_data(task.clone())
            .app_data(sleeping.clone())
            .app_data(mails.clone())
            .app_data(workflow.clone())
            .service((in_a_handler, as_a_task, on_dbos, backlog, sleepers, held, stuck, submit))
            .service((on("/old", &old), on("/new", &new), on("/moving", &moving).service(finish)))
    };
    let listener = TcpListener::bind("127.0.0.1:0")?;
    println!("Listening on http://{}", listener.local_addr()?);
    Ok(HttpServer::new(app).workers(1).listen(listener)?.run().await?)
}
