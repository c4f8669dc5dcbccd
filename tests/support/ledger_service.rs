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
use idempotent_actix::{Attempt, Idempotency, idempotent};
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
    let idempotency = Idempotency::connect(env::var("STORE_URL")?).await?;
    let idempotency = idempotency.lease_seconds(2).wait_ms(20_000);
    let ledger = web::Data::new(File::options().append(true).open(env::var("LEDGER")?)?);
    let stop = idempotency.drain_on_signal(Duration::from_secs(20));
    let listener = TcpListener::bind("127.0.0.1:0")?;
    println!("Listening on http://{}", listener.local_addr()?);
    let app = move || {
        App::new()
            .app_data(idempotency.clone())
            .app_data(ledger.clone())
            .service((hold, rerun, brief))
            .wrap(from_fn(tell_of_drops))
    };
    Ok(HttpServer::new(app).workers(2).shutdown_signal(stop).listen(listener)?.run().await?)
}
