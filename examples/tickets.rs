//! A form that buys tickets once, in the shop's own SQLite file. It is safe from a double click, Back
//! and a reload, and needs no server.

mod common;

use std::{
    env,
    future::{Ready, ready},
    time::Duration,
};

use actix_session::{Session, SessionExt, SessionMiddleware, storage::CookieSessionStore};
use actix_web::{
    App, FromRequest, HttpRequest, HttpServer, Responder, Result,
    cookie::Key,
    dev::Payload,
    error::{ErrorInternalServerError, ErrorUnauthorized},
    get, post,
    web::{Data, Form, Html, Path, Redirect},
};
use actix_web_flash_messages::{
    FlashMessage, FlashMessagesFramework, IncomingFlashMessages, storage::CookieMessageStore,
};
use idempotent_actix::{Attempt, Database, KeepRunning, idempotent};
use serde::Deserialize;
use sqlx::{SqliteConnection, SqlitePool, sqlite::SqliteConnectOptions};
use uuid::Uuid;

const HINTS: &str = "
Open URL/ in a browser, and buy some tickets. Click twice, or go Back and send the form again: there is one order.
Then restart this service, which forgets every key, and send that form once more. The database still knows it.
";

type Shop = Data<Database<SqlitePool>>;

#[derive(Deserialize)]
struct Order {
    tickets: u8,
}

/// Stands in for a login. As an extractor, it is checked on a replay too.
struct Buyer(Uuid);

impl FromRequest for Buyer {
    type Error = actix_web::Error;
    type Future = Ready<Result<Self>>;

    fn from_request(request: &HttpRequest, _: &mut Payload) -> Self::Future {
        let buyer = request.get_session().get("buyer").ok().flatten();
        ready(buyer.map(Self).ok_or_else(|| ErrorUnauthorized("Open the first page first.")))
    }
}

fn page(content: &str) -> Html {
    Html::new(format!("<!doctype html><html lang=en><title>Tickets</title><main>{content}</main>"))
}

#[get("/")]
async fn home(session: Session, shop: Shop, flash: IncomingFlashMessages) -> Result<Html> {
    let buyer = session.get("buyer")?.unwrap_or_else(Uuid::new_v4);
    session.insert("buyer", buyer)?;
    let count =
        sqlx::query_scalar("SELECT count(*) FROM orders WHERE buyer = ?").bind(buyer.to_string());
    let orders: i64 = count.fetch_one(shop.pool()).await.map_err(ErrorInternalServerError)?;
    let messages = String::from_iter(flash.iter().map(FlashMessage::content));
    Ok(page(&format!("<p>{messages}<p>Your orders: {orders}<p><a href=/new>Buy tickets</a>")))
}

/// The key is in the form's address. Back and a reload then lead to the same key, even where the browser
/// fetches the page again.
#[get("/new")]
async fn new_form() -> Redirect {
    Redirect::to(format!("/orders/{}", Uuid::new_v4())).see_other()
}

#[get("/orders/{key}")]
async fn form(_key: Path<Uuid>) -> Html {
    page(
        "<form method=post><label>Tickets <input name=tickets type=number min=1 max=9 value=2></label>
         <button>Buy</button></form>",
    )
}

async fn insert(connection: &mut SqliteConnection, buyer: &Buyer, tickets: u8) -> Result<i64> {
    let insert =
        sqlx::query_scalar("INSERT INTO orders (buyer, tickets) VALUES (?, ?) RETURNING id");
    let insert = insert.bind(buyer.0.to_string()).bind(tickets);
    insert.fetch_one(connection).await.map_err(ErrorInternalServerError)
}

#[post("/orders/{key}")]
#[idempotent(
    key = *key,
    credentials = buyer.0,
    on_success = |_, _| FlashMessage::info("Thank you for your order.").send()
)]
async fn buy(
    key: Path<Uuid>,
    buyer: Buyer,
    attempt: Attempt,
    shop: Shop,
    order: Form<Order>,
) -> Result<impl Responder> {
    attempt.step_in(&shop, "order", async |open| insert(open, &buyer, order.tickets).await).await?;
    // Long enough for a second click.
    tokio::time::sleep(Duration::from_millis(500)).await;
    Ok(Redirect::to("/").see_other())
}

#[actix_web::main]
async fn main() -> anyhow::Result<()> {
    let file =
        env::var_os("DATABASE_FILE").map_or(env::temp_dir().join("tickets.sqlite"), Into::into);
    let options = SqliteConnectOptions::new().filename(file).create_if_missing(true);
    let pool = SqlitePool::connect_with(options).await?;
    let orders =
        "CREATE TABLE IF NOT EXISTS orders (id INTEGER PRIMARY KEY, buyer TEXT, tickets INTEGER)";
    sqlx::query(orders).execute(&pool).await?;
    let database = Database::new(pool);
    database.migrate().await?;

    let idempotency = common::idempotency().await?;
    // A real service keeps this secret.
    let secret = Key::from(&[7; 64]);
    let app = move || {
        let flash =
            FlashMessagesFramework::builder(CookieMessageStore::builder(secret.clone()).build());
        App::new()
            .app_data(idempotency.clone())
            .app_data(Data::new(database.clone()))
            .service((home, new_form, form, buy))
            .wrap(flash.build())
            .wrap(SessionMiddleware::new(CookieSessionStore::default(), secret.clone()))
            .wrap(KeepRunning)
    };
    Ok(HttpServer::new(app).listen(common::listen(HINTS)?)?.run().await?)
}
