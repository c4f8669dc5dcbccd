//! A service in the latest release's API, which leaves records in every state.
//! It is built against that release, and against this tree.

use actix_web::{HttpRequest, HttpResponse, Result, error::ErrorBadGateway, post, web};
use idempotent_actix::{Attempt, Transaction, idempotent};

pub const KEYS: &str = "AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh8=";

/// Each run answers with the `attempt-run` header, the first run's step and its derived key. It ends as
/// the `attempt-end` header says.
async fn work(attempt: Attempt, request: HttpRequest) -> Result<HttpResponse> {
    let header = |name| request.headers().get(name).and_then(|it| it.to_str().ok()).unwrap_or("");
    let step = attempt
        .step("reserve", async { Result::<_>::Ok(header("attempt-run").to_owned()) })
        .await?;
    let (mut response, padding) = match header("attempt-end") {
        "running" => std::future::pending().await,
        "unknown" => (HttpResponse::BadGateway(), 0),
        "released" => (HttpResponse::TooManyRequests(), 0),
        "compressed" => (HttpResponse::Created(), 2000),
        "unavailable" => (HttpResponse::Created(), 20_000),
        _ => (HttpResponse::Created(), 0),
    };
    response.insert_header(("Location", "/payments/1")).insert_header(("X-Own", "header"));
    Ok(response.json((
        header("attempt-run"),
        step,
        attempt.derived_key("charge"),
        " ".repeat(padding),
    )))
}

#[post("/hold/{user}")]
#[idempotent(caller = *user, on_unknown = "hold", max_response_bytes = 9000, wait_ms = 0)]
async fn hold(
    user: web::Path<u32>,
    attempt: Attempt,
    request: HttpRequest,
) -> Result<HttpResponse> {
    work(attempt, request).await
}

#[post("/rerun/{user}")]
#[idempotent(max_response_bytes = 9000, wait_ms = 0)]
async fn rerun(attempt: Attempt, request: HttpRequest) -> Result<HttpResponse> {
    work(attempt, request).await
}

#[post("/invoice/{user}")]
#[idempotent(
    caller = *user, business_key = 1, on_unknown = "hold", max_response_bytes = 9000, wait_ms = 0
)]
async fn invoice(
    user: web::Path<u32>,
    attempt: Attempt,
    request: HttpRequest,
) -> Result<HttpResponse> {
    work(attempt, request).await
}

/// Ships, or else refunds. Each step fails if the `attempt-fails` header names it.
#[post("/checkout/{account}")]
#[idempotent(fingerprint = ())]
async fn checkout(attempt: Attempt, request: HttpRequest) -> Result<&'static str> {
    let step = async |name: &'static str| {
        let fails = request.headers().get_all("attempt-fails").any(|it| it == name);
        let work = async { if fails { Err(ErrorBadGateway(name)) } else { Ok(()) } };
        attempt.step(name, work).await.map(|()| name)
    };
    match step("ship").await {
        Err(_) => step("refund").await,
        shipped => shipped,
    }
}

/// Adds a credit, and takes the milliseconds in its `attempt-ms` header to commit it.
#[post("/credit")]
#[idempotent(lease_seconds = 1, wait_ms = 30_000)]
async fn credit(mut transaction: Transaction, request: HttpRequest) -> Result<&'static str> {
    let ms = request.headers().get("attempt-ms").and_then(|it| it.to_str().ok()?.parse().ok());
    let insert = "INSERT INTO credits SELECT FROM pg_sleep($1::float8 / 1000)";
    let insert = idempotent_actix::sqlx::query(insert).bind(ms.unwrap_or(0.0));
    insert.execute(transaction.connection().await?).await.unwrap();
    Ok("credited")
}

pub fn all(app: &mut web::ServiceConfig) {
    app.service((hold, rerun, invoice, checkout, credit));
}
