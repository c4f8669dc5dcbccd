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
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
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

#[actix_web::main]
async fn main() -> anyhow::Result<()> {
    let idempotency = common::idempotency().await?;
    let prometheus = web::Data::new(PrometheusBuilder::new().install_recorder()?);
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
