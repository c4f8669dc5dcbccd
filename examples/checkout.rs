//! An order that finishes with no client, also if its server is killed half-way.

mod common;

use std::{
    env,
    future::{Ready, ready},
    process::Command,
    time::Duration,
};

use actix_web::{
    App, FromRequest, HttpRequest, HttpResponse, HttpServer, Result, dev::Payload,
    error::ErrorUnauthorized, get, post, rt::time::sleep, web,
};
use idempotent_actix::{Attempt, Dashboard, Idempotency, KeyState, Lookup, Sent, Task, idempotent};
use serde::{Deserialize, Serialize};

const HINTS: &str = r#"
Place an order. It takes ten seconds, so the answer is a 202:
  curl -i URL/api/orders -b user=ada -H 'Idempotency-Key: order-1' --json '{"item": "lamp", "cents": 500}'
Meanwhile kill this server, and start it again with the same command:
  kill -9 PID
It ships the order without a second charge. The 202's Location has the result, and URL/idempotency the task.
The item "unicorn" is out of stock, and is refunded.
With "card": "pending", the order waits ten minutes for the provider's webhook, and this server prints how to send that.
"#;

/// Stands in for a real session.
struct User {
    id: String,
}

impl FromRequest for User {
    type Error = actix_web::Error;
    type Future = Ready<Result<Self>>;

    fn from_request(request: &HttpRequest, _: &mut Payload) -> Self::Future {
        let user = request.cookie("user").map(|it| Self { id: it.value().to_owned() });
        ready(user.ok_or(ErrorUnauthorized("send the cookie `user`")))
    }
}

#[derive(Deserialize, Serialize)]
struct Order {
    item: String,
    cents: u64,
    #[serde(default)]
    card: Card,
}

#[derive(Default, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Card {
    #[default]
    Good,
    Pending,
}

/// What the provider sends once a pending charge has gone through.
#[derive(Deserialize, Serialize)]
struct Paid {
    user: String,
    order: String,
}

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
enum Receipt {
    Shipped,
    Refunded,
    Unpaid,
}

type Checkout = web::Data<Task<Order, Receipt>>;

/// Stands in for a provider that acts once for each key.
async fn call_provider(what: String, key: String) -> anyhow::Result<()> {
    println!("{what}, with the key {key}");
    Ok(())
}

async fn reserve(item: &str) -> anyhow::Result<bool> {
    sleep(Duration::from_secs(10)).await;
    Ok(item != "unicorn")
}

/// "Out of stock" is a step's result, so every attempt takes the same branch. An `Err` is tried again.
async fn place(attempt: Attempt, Order { item, cents, card }: Order) -> anyhow::Result<Receipt> {
    let step = |name, what| attempt.step(name, call_provider(what, attempt.derived_key(name)));
    step("charge", format!("Charged {cents} cents")).await?;
    if card == Card::Pending
        && attempt.signal::<Paid>("paid", Duration::from_mins(10)).await?.is_none()
    {
        step("cancel", "Cancelled the charge".into()).await?;
        return Ok(Receipt::Unpaid);
    }
    if attempt.step("reserve", reserve(&item)).await? {
        step("ship", format!("Shipped {}", item.escape_debug())).await?;
        Ok(Receipt::Shipped)
    } else {
        step("refund", format!("Refunded {cents} cents")).await?;
        Ok(Receipt::Refunded)
    }
}

#[post("/api/orders")]
#[idempotent(caller = user.id)]
async fn order(
    request: HttpRequest,
    user: User,
    attempt: Attempt,
    order: web::Json<Order>,
    checkout: Checkout,
) -> Result<HttpResponse> {
    let (checkout, id) = (checkout.caller(&user.id), attempt.derived_key("checkout"));
    checkout.note((&order.item, order.cents)).submit(&id, &order).await?;
    if order.card == Card::Pending {
        let paid = serde_json::to_string(&Paid { user: user.id.clone(), order: id.clone() })?;
        let address = request.app_config().local_addr();
        println!(
            "The card is pending. Send its webhook:\n  curl http://{address}/webhooks/paid --json '{}'",
            paid.replace('\'', r"\u0027")
        );
    }
    Ok(match checkout.wait(&id, Duration::from_secs(1)).await? {
        Some(receipt) => HttpResponse::Created().json(receipt),
        None => HttpResponse::Accepted()
            .insert_header(("Location", format!("/api/orders/{id}")))
            .finish(),
    })
}

/// A real one checks the provider's signature first, as the example `webhook` does.
#[post("/webhooks/paid")]
async fn webhook(paid: web::Json<Paid>, checkout: Checkout) -> Result<&'static str> {
    Ok(match checkout.caller(&paid.user).send(&paid.order, "paid", &*paid).await? {
        Sent::Accepted => "The order goes on.\n",
        Sent::TooLate => "The order has ended without this payment, so refund it.\n",
    })
}

#[get("/api/orders/{id}")]
async fn result(
    user: User,
    id: web::Path<String>,
    idempotency: web::Data<Idempotency>,
) -> Result<HttpResponse> {
    let lookup = Lookup::new("checkout", &*id).caller(&user.id);
    Ok(match idempotency.status(&lookup).await?.map(|status| status.state) {
        None => HttpResponse::NotFound().finish(),
        Some(KeyState::Succeeded) => {
            HttpResponse::Ok().json(idempotency.result::<Receipt>(&lookup).await?)
        }
        Some(state) => HttpResponse::Accepted().json(state),
    })
}

/// A task outlives its server only in a shared store. Without one, this starts a Redis that stays.
async fn store() -> anyhow::Result<Idempotency> {
    if env::var("STORE_URL").or(env::var("REDIS_URL")).is_ok() {
        return common::idempotency().await;
    }
    let folder = env::temp_dir().join("idempotent-checkout");
    std::fs::create_dir_all(&folder)?;
    let socket = folder.join("redis.sock").display().to_string();
    let idempotency = Idempotency::redis(format!("unix://{socket}"))?;
    if idempotency.ping().await.is_err() {
        let mut redis = Command::new("redis-server");
        redis.args(["--port", "0", "--unixsocket", &socket, "--daemonize", "yes"]);
        let started = redis.args(["--appendonly", "yes"]).current_dir(&folder).output();
        anyhow::ensure!(started.is_ok(), "install redis-server, or name a store in STORE_URL");
    }
    println!("A Redis keeps the orders. To stop it: redis-cli -s {socket} shutdown");
    Ok(idempotency)
}

#[actix_web::main]
async fn main() -> anyhow::Result<()> {
    let idempotency = store().await?;
    let listener = common::listen(&HINTS.replace("PID", &std::process::id().to_string()))?;
    let checkout = idempotency.task("checkout", place).lease(Duration::from_secs(3));
    let checkout = web::Data::new(checkout.start());
    let stop = idempotency.drain_on_signal(Duration::from_secs(25));
    let app = move || {
        App::new()
            .app_data(web::Data::new(idempotency.clone()))
            .app_data(checkout.clone())
            .service((order, result, webhook))
            .service(
                Dashboard::new("/idempotency", idempotency.clone(), common::staff)
                    .reference("POST /api/orders", "checkout")
                    .reference("checkout", "charge"),
            )
    };
    Ok(HttpServer::new(app).shutdown_signal(stop).listen(listener)?.run().await?)
}
