//! A service for tests that kill, freeze and stop it. Each run appends its key and a receipt to
//! the file `LEDGER`, then takes the milliseconds in its path to answer with that receipt.

use std::{env, fs::File, io::Write, net::TcpListener, time::Duration};

use actix_web::{
    App, HttpRequest, HttpResponse, HttpServer, Result,
    body::BoxBody,
    dev::{ServiceRequest, ServiceResponse},
    middleware::{Next, from_fn},
    post, web,
};
use idempotent_actix::{Attempt, Idempotency, Task, idempotent};
use idempotent_tests::{new_key, pause};

async fn charge(attempt: &Attempt, mut ledger: &File, milliseconds: u64) -> HttpResponse {
    let receipt = new_key();
    let line = format!("{} {receipt}\n", attempt.key().unwrap_or_default());
    ledger.write_all(line.as_bytes()).expect("the ledger takes a line");
    if milliseconds > 0 {
        pause(milliseconds).await;
    }
    HttpResponse::Created().body(receipt)
}

#[post("/hold/{ms}")]
#[idempotent(on_unknown = "hold")]
async fn hold(attempt: Attempt, ledger: web::Data<File>, ms: web::Path<u64>) -> HttpResponse {
    charge(&attempt, &ledger, *ms).await
}

/// Its time is its query, so that a retry may be quicker.
#[post("/rerun")]
#[idempotent(fingerprint = ())]
async fn rerun(attempt: Attempt, ledger: web::Data<File>, request: HttpRequest) -> HttpResponse {
    charge(&attempt, &ledger, request.query_string().parse().expect("milliseconds")).await
}

#[post("/brief/{ms}")]
#[idempotent(ttl_seconds = 2)]
async fn brief(attempt: Attempt, ledger: web::Data<File>, ms: web::Path<u64>) -> HttpResponse {
    charge(&attempt, &ledger, *ms).await
}

/// Each call to the provider is a line of the ledger, with its derived key. One order in four is
/// declined, and gets its refund.
async fn checkout(attempt: Attempt, order: u64, ledger: &File) -> anyhow::Result<bool> {
    let call = async |step| {
        let line = format!("{step}-{order} {}\n", attempt.derived_key(step));
        { ledger }.write_all(line.as_bytes())?;
        pause(60).await;
        anyhow::Ok(!order.is_multiple_of(4))
    };
    attempt.step("charge", call("charge")).await?;
    let is_in_stock = attempt.step("reserve", call("reserve")).await?;
    let last = if is_in_stock { "ship" } else { "refund" };
    attempt.step(last, call(last)).await
}

#[post("/checkout/{order}")]
async fn submit(order: web::Path<u64>, task: web::Data<Task<u64, bool>>) -> Result<HttpResponse> {
    task.submit(*order, &order).await?;
    Ok(HttpResponse::Accepted().finish())
}

/// Waits for its payment, and then for a moment. Gives whether it was paid out.
async fn payout(attempt: Attempt, order: u64, ledger: &File) -> anyhow::Result<bool> {
    let call = async |step| {
        { ledger }
            .write_all(format!("{step}-{order} {}\n", attempt.derived_key(step)).as_bytes())?;
        pause(60).await;
        anyhow::Ok(step == "pay")
    };
    attempt.step("authorise", call("authorise")).await?;
    if attempt.signal::<u64>("paid", Duration::from_secs(2)).await? != Some(order) {
        return attempt.step("cancel", call("cancel")).await;
    }
    attempt.sleep("cooling-off", Duration::from_secs(1)).await?;
    attempt.step("pay", call("pay")).await
}

struct Unanswered;

impl Drop for Unanswered {
    fn drop(&mut self) {
        println!("actix dropped a request");
    }
}

async fn tell_of_drops(request: ServiceRequest, next: Next<BoxBody>) -> Result<ServiceResponse> {
    let unanswered = Unanswered;
    let response = next.call(request).await;
    std::mem::forget(unanswered);
    response
}

#[actix_web::main]
async fn main() -> anyhow::Result<()> {
    tracing_subscriber::fmt().with_max_level(tracing::Level::ERROR).init();
    let mut idempotency = Idempotency::connect(env::var("STORE_URL")?).await?;
    if let Ok(old) = env::var("OLD_STORE_URL") {
        idempotency = idempotency.moving_from(Idempotency::connect(old).await?);
    }
    let idempotency = idempotency.lease_seconds(2).wait_ms(20_000);
    let ledger = web::Data::new(File::options().append(true).open(env::var("LEDGER")?)?);
    let own = ledger.clone();
    let task = idempotency.task("checkout", async move |it, order| checkout(it, order, &own).await);
    let task = task.lease(Duration::from_secs(2)).concurrency(env::var("TASKS").map_or(0, |_| 8));
    let task = web::Data::new(task.start());
    let own = ledger.clone();
    let payouts = idempotency.task("payout", async move |it, order| payout(it, order, &own).await);
    payouts.lease(Duration::from_secs(2)).concurrency(env::var("PAYOUTS").map_or(0, |_| 8)).start();
    let stop = idempotency.drain_on_signal(Duration::from_secs(20));
    let listener = TcpListener::bind("127.0.0.1:0")?;
    println!("Listening on http://{}", listener.local_addr()?);
    let app = move || {
        App::new()
            .app_data(idempotency.clone())
            .app_data(ledger.clone())
            .app_data(task.clone())
            .service((hold, rerun, brief, submit))
            .wrap(from_fn(tell_of_drops))
    };
    Ok(HttpServer::new(app).workers(2).shutdown_signal(stop).listen(listener)?.run().await?)
}
