use actix_web::{Responder, post, web};
use idempotent_actix::{Idempotency, idempotent};

#[derive(serde::Deserialize)]
struct Config {
    ttl_minutes: u64,
    payments_ttl_hours: u64,
}

#[post("/create")]
#[idempotent] // a TTL here would override the configured one
async fn create() -> impl Responder {
    "created"
}

fn routes(app: &mut web::ServiceConfig, idempotency: &Idempotency, config: &Config) {
    let for_payments = idempotency.clone().ttl_hours(config.payments_ttl_hours);
    app.app_data(idempotency.clone().ttl_minutes(config.ttl_minutes))
        .service(web::scope("/orders").service(create))
        .service(web::scope("/payments").app_data(for_payments).service(create));
}

#[tokio::test]
async fn each_scope_has_its_configured_ttl_and_one_drain_stops_all() {
    let store = idempotent_actix::testing::TestStore::new();
    let idempotency = Idempotency::new(store.clone());
    let shared = idempotency.clone();
    let server = idempotent_tests::app::Server::bare(true, move |app| {
        routes(app, &shared, &Config { ttl_minutes: 5, payments_ttl_hours: 2 });
    });
    for (order, payment, minutes) in [
        ("200", "200", 6),
        ("200", "200 replay", 100),
        ("200", "200 replay", 20),
        ("200", "200", 0),
    ] {
        server.keyed("/orders/create", "k").await.is(order);
        server.keyed("/payments/create", "k").await.is(payment);
        store.advance(std::time::Duration::from_secs(minutes * 60));
    }
    idempotency.drain(std::time::Duration::ZERO).await;
    server.keyed("/payments/create", "new").await.is("503 store-unavailable");
}
