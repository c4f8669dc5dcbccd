//! A service that fits in: metrics for Prometheus, an OpenAPI document, and CORS for a browser.

mod common;

use std::time::Duration;

use actix_cors::Cors;
use actix_web::{App, HttpResponse, HttpServer, Responder, get, post, web};
use idempotent_actix::{
    header::{EXPOSED_HEADERS, KEY_HEADERS},
    idempotent,
    openapi::{KeyHeader, Refusals},
};
use metrics_exporter_prometheus::{BuildError, Matcher, PrometheusBuilder, PrometheusHandle};
use utoipa::OpenApi;

const HINTS: &str = r#"
curl -i -X POST URL/api/tickets -H 'Idempotency-Key: ticket-1' -H 'Origin: http://localhost:3000'
curl -X POST URL/api/refunds -H 'Idempotency-Key: refund-1'
curl URL/metrics
curl URL/openapi.json
"#;

#[utoipa::path(
    post,
    path = "/api/tickets",
    params(KeyHeader),
    responses(Refusals, (status = 200, description = "The ticket's id", body = String)),
)]
#[post("/api/tickets")]
#[idempotent]
async fn open_ticket() -> impl Responder {
    uuid::Uuid::new_v4().to_string()
}

/// Its provider is down, so each key is held, and the gauges show it.
#[post("/api/refunds")]
#[idempotent(on_unknown = "hold")]
async fn refund() -> impl Responder {
    HttpResponse::BadGateway().finish()
}

#[derive(OpenApi)]
#[openapi(paths(open_ticket))]
struct Api;

#[get("/openapi.json")]
async fn document() -> impl Responder {
    web::Json(Api::openapi())
}

#[get("/metrics")]
async fn metrics(prometheus: web::Data<PrometheusHandle>) -> impl Responder {
    prometheus.render()
}

/// Without buckets, a histogram is exported as a summary, which cannot be added up across servers.
fn install_recorder() -> Result<PrometheusHandle, BuildError> {
    let seconds = [0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.5, 1.0, 5.0];
    let bytes = [256.0, 1024.0, 4096.0, 16384.0, 65536.0, 262144.0, 1048576.0];
    PrometheusBuilder::new()
        .set_buckets_for_metric(Matcher::Full("idempotent_store_seconds".into()), &seconds)?
        .set_buckets_for_metric(Matcher::Full("idempotent_record_bytes".into()), &bytes)?
        .install_recorder()
}

#[actix_web::main]
async fn main() -> anyhow::Result<()> {
    let idempotency = common::idempotency().await?;
    let prometheus = web::Data::new(install_recorder()?);
    let upkeep = prometheus.clone();
    // The exporter keeps every sample until this runs.
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(Duration::from_secs(5)).await;
            upkeep.run_upkeep();
        }
    });
    let app = move || {
        let cors = Cors::default()
            .allowed_origin("http://localhost:3000")
            .allowed_methods(["POST"])
            .allowed_header("content-type")
            .allowed_headers(KEY_HEADERS)
            .expose_headers(EXPOSED_HEADERS);
        App::new()
            .app_data(idempotency.clone())
            .app_data(prometheus.clone())
            .service((open_ticket, refund, document, metrics))
            .wrap(cors)
    };
    Ok(HttpServer::new(app).listen(common::listen(HINTS)?)?.run().await?)
}
