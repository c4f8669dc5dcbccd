//! Black-box tests. They share one program, because each program takes a while to link.

mod aspnet;
mod bodies;
mod branches;
mod business_keys;
mod changing_servers;
mod chaos;
mod checkouts;
mod clients_leaving;
mod composing;
mod connecting;
mod credentials;
mod dashboard;
mod deploys;
mod encryption;
mod examples;
mod filter;
mod fitting_in;
mod holds;
mod index;
mod interruptions;
mod jobs;
mod keeper;
mod memcached;
mod monitoring;
mod moving;
mod names_that_move;
mod operating;
mod outcomes;
mod overload;
mod own_stores;
mod path_parameters;
mod pgbouncer;
mod postgres;
mod postgres_addresses;
mod postgres_setups;
mod processes;
mod reconciling;
mod redis_cost;
mod redis_failovers;
mod redis_faults;
mod redis_listings;
mod redis_shards;
mod released;
mod replays;
mod requests;
mod service_jobs;
mod steps;
mod stores;
mod tasks;
mod uploads;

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
