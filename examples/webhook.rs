//! A signed webhook that reports on messages, keyed by what names one event for one subscriber.
//!
//! The signature is checked in an extractor, so a forged event can neither use up an id nor get
//! a replay.

mod common;

use std::{
    pin::Pin,
    sync::atomic::{AtomicU64, Ordering},
};

use actix_web::{
    App, FromRequest, HttpRequest, HttpServer, Responder, Result,
    dev::Payload,
    error::{ErrorBadRequest, ErrorUnauthorized},
    post, web,
};
use hmac::{Hmac, KeyInit, Mac};
use idempotent_actix::idempotent;
use serde::Deserialize;
use serde_json::json;

const SECRET: &[u8] = b"example-secret";

const HINTS: &str = r#"
Deliver this twice, or with another "delivery": it is handled once. Another "status" or "account" is
another event. A wrong signature gets 401.

body='{"account": "shop-1", "id": "msg_1", "status": "sent", "delivery": 1}'
curl -i URL/webhook --json "$body" -H "Signature: $(printf %s "$body" | openssl dgst -sha256 -hmac example-secret -r | cut -c1-64)"
"#;

#[derive(Deserialize)]
struct SignedEvent {
    account: String,
    /// The message's, so it is the same for each of its statuses.
    id: String,
    status: String,
}

fn is_signed(body: &[u8], signature: &[u8]) -> bool {
    let mac = Hmac::<sha2::Sha256>::new_from_slice(SECRET);
    mac.is_ok_and(|mac| mac.chain_update(body).verify_slice(signature).is_ok())
}

impl FromRequest for SignedEvent {
    type Error = actix_web::Error;
    type Future = Pin<Box<dyn Future<Output = Result<Self>>>>;

    fn from_request(request: &HttpRequest, payload: &mut Payload) -> Self::Future {
        let signature = request.headers().get("signature").and_then(|it| hex::decode(it).ok());
        let body = web::Bytes::from_request(request, payload);
        Box::pin(async move {
            let body = body.await?;
            if !signature.is_some_and(|signature| is_signed(&body, &signature)) {
                return Err(ErrorUnauthorized("the signature does not match"));
            }
            serde_json::from_slice(&body).map_err(ErrorBadRequest)
        })
    }
}

/// Senders change counters and timestamps between deliveries, so the body is not compared.
#[post("/webhook")]
#[idempotent(key = (&event.id, &event.status), caller = event.account, fingerprint = (), ttl_days = 3)]
async fn receive(event: SignedEvent, handled: web::Data<AtomicU64>) -> impl Responder {
    let count = handled.fetch_add(1, Ordering::Relaxed) + 1;
    web::Json(json!({ "status": event.status, "events_handled": count }))
}

#[actix_web::main]
async fn main() -> anyhow::Result<()> {
    let (idempotency, handled) = (common::idempotency().await?, web::Data::new(AtomicU64::new(0)));
    let app =
        move || App::new().app_data(idempotency.clone()).app_data(handled.clone()).service(receive);
    Ok(HttpServer::new(app).listen(common::listen(HINTS)?)?.run().await?)
}
