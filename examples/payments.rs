//! Payments that never charge twice. A key whose outcome is unknown is held until the provider has
//! been asked: by the client's retry, by a reconciler, or by a person at the dashboard.
//!
//! It is its own provider, unless `PROVIDER_URL` names another's.

mod common;
mod provider;

use std::{
    future::{Ready, ready},
    pin::pin,
    time::Duration,
};

use actix_web::{
    App, FromRequest, HttpRequest, HttpResponse, HttpServer, Responder, Result,
    dev::Payload,
    error::{ErrorBadGateway, ErrorForbidden, ErrorNotFound, ErrorUnauthorized},
    get, post, web,
};
use common::staff;
use futures::TryStreamExt;
use idempotent_actix::{Attempt, Dashboard, Idempotency, Recovery, Unfinished, idempotent};
use provider::{Payment, Receipt};

const HINTS: &str = r#"
The dashboard: URL/idempotency

Get four payments held. The provider loses its answer to two, and never gets the other two:
  for card in answer-lost request-lost; do for user in ada bo; do curl -w '\n' URL/api/payments -H "Authorization: Bearer $user.1" -H "Idempotency-Key: order-$RANDOM" --json "{\"cents\": 500, \"card\": \"$card\"}"; done; done
Settle them at the dashboard. A record's page has its REFERENCE under "Ask the provider".
On a 200, resolve it with status 201 and that body. On a 404, release it.
  curl -i URL/provider/charges/REFERENCE
Or let the reconciler settle them all, without waiting until they are 15 minutes old:
  curl -X POST 'URL/reconcile?min_age_seconds=0'

A retry settles its own key. Run this twice: 502, then the receipt. The count goes up by one.
  curl -i URL/api/payments -H 'Authorization: Bearer ada.2' -H 'Idempotency-Key: pay-1' --json '{"cents": 500, "card": "answer-lost"}'
  curl URL/provider/count
Other cards: "good", "slow", "silent" and "declined". Readiness: curl -i URL/ready
"#;

const PAYMENTS: &str = "POST /api/payments";

/// Stands in for real token validation: a token is `<user>.<anything>`.
struct User {
    id: String,
}

impl FromRequest for User {
    type Error = actix_web::Error;
    type Future = Ready<Result<Self>>;

    fn from_request(request: &HttpRequest, _: &mut Payload) -> Self::Future {
        let header = request.headers().get("authorization").and_then(|it| it.to_str().ok());
        let id = header.and_then(|it| Some(it.strip_prefix("Bearer ")?.split_once('.')?.0));
        ready(id.map(|id| Self { id: id.to_owned() }).ok_or(ErrorUnauthorized("send a token")))
    }
}

struct Provider {
    client: reqwest::Client,
    url: String,
}

impl Provider {
    /// `None` if the card was declined.
    async fn charge(&self, reference: &str, payment: &Payment) -> Result<Option<Receipt>> {
        let call = self.client.post(format!("{}/charges/{reference}", self.url));
        Self::receipt(call.json(payment), 402).await
    }

    /// `None` if it made no such charge.
    async fn find(&self, reference: &str) -> Result<Option<Receipt>> {
        Self::receipt(self.client.get(format!("{}/charges/{reference}", self.url)), 404).await
    }

    async fn receipt(call: reqwest::RequestBuilder, no: u16) -> Result<Option<Receipt>> {
        let no_answer = |_| ErrorBadGateway("the provider did not answer: retry with the same key");
        match call.send().await.map_err(no_answer)? {
            answer if answer.status() == no => Ok(None),
            answer => answer.error_for_status().map_err(no_answer)?.json().await.map_err(no_answer),
        }
    }
}

/// A 4xx says that nothing happened, and frees the key. A 5xx says that nobody knows, and holds it.
#[post("/api/payments")]
#[idempotent(
    ttl_hours = 24,
    lease_seconds = 5,
    caller = user.id,
    on_unknown = "hold",
    note = format!("{} cents", payment.cents),
    recover = ask_provider(&attempt, &provider, &payment),
)]
async fn pay(
    user: User,
    attempt: Attempt,
    provider: web::Data<Provider>,
    payment: web::Json<Payment>,
) -> Result<HttpResponse> {
    Ok(match provider.charge(&attempt.derived_key("charge"), &payment).await? {
        Some(receipt) => created(&receipt),
        None => HttpResponse::PaymentRequired().body("the card was declined"),
    })
}

fn created(receipt: &Receipt) -> HttpResponse {
    HttpResponse::Created().json(receipt)
}

async fn ask_provider(attempt: &Attempt, provider: &Provider, payment: &Payment) -> Recovery {
    match provider.find(&attempt.derived_key("charge")).await {
        Ok(Some(receipt)) if receipt.cents == payment.cents => Recovery::Replay(created(&receipt)),
        // The first charge may still be on its way. This is safe only with a provider that charges
        // once for a reference. With any other, hold the key and leave it to the reconciler.
        Ok(None) => Recovery::Rerun,
        _ => Recovery::Hold,
    }
}

/// A younger charge may still be on its way to the provider, which would say that it has none.
const MIN_AGE_SECONDS: u64 = 15 * 60;

#[derive(serde::Deserialize)]
struct Round {
    min_age_seconds: Option<u64>,
}

#[derive(Default, serde::Serialize)]
struct Counts {
    resolved: u32,
    released: u32,
    /// Still held, for the next round or a person.
    left: u32,
}

/// Settles the payments whose clients have given up. Call it from a schedule. Any number of servers
/// may run it at once, since an entry's lookup acts only on the outcome that was listed.
#[post("/reconcile")]
async fn reconcile(
    request: HttpRequest,
    round: web::Query<Round>,
    idempotency: web::Data<Idempotency>,
    provider: web::Data<Provider>,
) -> Result<impl Responder> {
    staff(&request).ok_or(ErrorForbidden("for staff only"))?;
    let idempotency = idempotency.acting_as("The reconciler", "It asked the provider");
    let min_age = Duration::from_secs(round.min_age_seconds.unwrap_or(MIN_AGE_SECONDS));
    let (mut held, mut counts) = (pin!(idempotency.held()), Counts::default());
    while let Some(entry) = held.try_next().await? {
        if entry.operation() != Some(PAYMENTS) {
            continue;
        }
        let age = entry.started_at().and_then(|start| start.elapsed().ok());
        if age.is_none_or(|age| age < min_age) {
            counts.left += 1;
        } else if let Err(error) = settle(&entry, &idempotency, &provider, &mut counts).await {
            eprintln!("{} stays held: {error}", entry.name());
            counts.left += 1;
        }
    }
    Ok(web::Json(counts))
}

/// `resolve` runs none of the handler. Whatever that does after its charge must be done here too.
async fn settle(
    entry: &Unfinished,
    idempotency: &Idempotency,
    provider: &Provider,
    counts: &mut Counts,
) -> Result<()> {
    let reference = entry.derived_key("charge").ok_or(ErrorNotFound("it has no reference"))?;
    let lookup = entry.lookup();
    match provider.find(&reference).await? {
        Some(receipt) => {
            counts.resolved += u32::from(idempotency.resolve(&lookup, created(&receipt)).await?)
        }
        // The age is the first attempt's, and a later one's charge may be on its way.
        None if entry.attempt() > 1 => counts.left += 1,
        None => counts.released += u32::from(idempotency.release(&lookup).await?),
    }
    Ok(())
}

#[get("/ready")]
async fn readiness(idempotency: web::Data<Idempotency>) -> Result<impl Responder> {
    idempotency.ping().await?;
    Ok("ready")
}

#[actix_web::main]
async fn main() -> anyhow::Result<()> {
    let idempotency = common::idempotency().await?;
    let stop = idempotency.drain_on_signal(Duration::from_secs(25));
    let listener = common::listen(HINTS)?;
    let own_url = format!("http://{}/provider", listener.local_addr()?);
    let url = std::env::var("PROVIDER_URL").unwrap_or(own_url);
    let client = reqwest::Client::builder().no_proxy().timeout(Duration::from_secs(30));
    let provider = web::Data::new(Provider { client: client.build()?, url });
    let charges = provider::Charges::default();
    let app = move || {
        App::new()
            .app_data(web::Data::new(idempotency.clone()))
            .app_data(provider.clone())
            .service((pay, reconcile, readiness, provider::routes(&charges)))
            .service(
                Dashboard::new("/idempotency", idempotency.clone(), staff)
                    .reference(PAYMENTS, "charge"),
            )
    };
    Ok(HttpServer::new(app).shutdown_signal(stop).listen(listener)?.run().await?)
}
