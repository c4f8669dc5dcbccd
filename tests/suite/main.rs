//! Black-box tests, in folders named for the source that they test. They
//! share one program, because each program takes a while to link.

mod actix;
mod admin;
mod database;
mod engine;
mod records;
mod services;
mod store;
mod tasks;

use actix_web::{HttpResponse, post, web};
use idempotent_actix::idempotent;
use idempotent_tests::{app::Runs, new_key, process::Service};

const LEDGER_SERVICE: &str = env!("CARGO_BIN_EXE_ledger_service");

/// Answers differently on every run.
#[post("/orders")]
#[idempotent]
async fn order(runs: Runs) -> HttpResponse {
    HttpResponse::Created().json((runs.add(), new_key()))
}

/// Runs until the test opens its gate.
#[post("/gated")]
#[idempotent]
async fn gated(runs: Runs) -> HttpResponse {
    HttpResponse::Created().json((runs.add_and_wait().await, new_key()))
}

fn basic_routes(app: &mut web::ServiceConfig) {
    app.service((order, gated));
}

async fn start_example(name: &str, environment: &[(&str, &str)]) -> Service {
    Service::start(idempotent_tests::process::example(name), environment).await
}
