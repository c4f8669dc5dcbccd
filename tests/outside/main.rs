//! A service whose only dependencies are actix-web and idempotent-actix.

use std::{net::TcpListener, time::Instant};

use actix_web::{App, HttpServer, post};
use idempotent_actix::{Idempotency, idempotent};

#[post("/orders")]
#[idempotent(ttl_minutes = 60, caller = item.len(), on_unknown = "hold")]
async fn order(item: String) -> String {
    format!("{item} at {:?}", Instant::now())
}

#[actix_web::main]
async fn main() -> std::io::Result<()> {
    let (idempotency, listener) = (Idempotency::memory(), TcpListener::bind("127.0.0.1:0")?);
    println!("http://{}/orders", listener.local_addr()?);
    HttpServer::new(move || App::new().app_data(idempotency.clone()).service(order))
        .listen(listener)?
        .run()
        .await
}
