//! A declared fingerprint never lets one account's key replay for another.

use actix_web::{post, web};
use idempotent_actix::{IdempotencyFilter, idempotent};
use idempotent_tests::{app::Server, new_key};

#[post("/plain/{id}")]
#[idempotent(fingerprint = ())]
async fn plain() -> String {
    new_key()
}

#[idempotent(fingerprint = (), operation = "withdraw")]
async fn named() -> String {
    new_key()
}

#[post("/invoices/{account}/{key}")]
#[idempotent(key = path.1, fingerprint = (), business_key = 1)]
async fn invoice(path: web::Path<(u32, String)>) -> String {
    new_key()
}

fn routes(app: &mut web::ServiceConfig) {
    let filter = || IdempotencyFilter::new().fingerprint(|_| ());
    let bare = || web::post().to(async || new_key());
    app.service((plain, invoice))
        .route("/named/{id}", web::post().to(named))
        .route("/by-iban/{iban}", web::post().to(named))
        .route("/route/{id}", bare().wrap(filter()))
        .service(web::scope("/scope").route("/{id}", bare()).wrap(filter()));
}

#[tokio::test]
async fn another_parameter_is_another_request() {
    let server = Server::in_memory(routes);
    for route in ["plain", "named", "route", "scope"] {
        let first = server.keyed(&format!("/{route}/1"), "k").await.is("200");
        server.keyed(&format!("/{route}/2"), "k").await.is("422 request-mismatch");
        server.keyed(&format!("/{route}/1?sent=2"), "k").await.replays(&first);
    }
}

#[tokio::test]
async fn routes_with_other_parameters_still_share_an_operation() {
    let server = Server::in_memory(routes);
    let first = server.keyed("/named/1", "k").await.is("200");
    server.keyed("/by-iban/DE02", "k").await.replays(&first);
}

#[tokio::test]
async fn a_business_key_counts_every_parameter_but_the_key() {
    let server = Server::in_memory(routes);
    let first = server.post("/invoices/1/a").send().await.is("200");
    server.post("/invoices/1/b").send().await.replays(&first);
    server.post("/invoices/2/c").send().await.is("409 business-key-conflict");
}
