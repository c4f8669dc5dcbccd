//! What the example services share.
#![allow(dead_code, reason = "each example uses a part of it")]

use std::{env, net::TcpListener};

use actix_web::HttpRequest;
use idempotent_actix::Idempotency;

/// The store at `STORE_URL` or `REDIS_URL`, or else the memory store.
pub async fn idempotency() -> anyhow::Result<Idempotency> {
    let address = env::var("STORE_URL").or_else(|_| env::var("REDIS_URL"));
    Ok(Idempotency::connect(address.as_deref().unwrap_or("memory:")).await?)
}

/// Starts the log, listens on 127.0.0.1 at `PORT` (8080), and prints `hints` with `URL` filled in.
pub fn listen(hints: &str) -> anyhow::Result<TcpListener> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let port = env::var("PORT").map_or(Ok(8080), |port| port.parse())?;
    let listener = TcpListener::bind(("127.0.0.1", port))?;
    let url = format!("http://{}", listener.local_addr()?);
    println!("Listening on {url}\n\n{}\n", hints.trim().replace("URL/", &format!("{url}/")));
    Ok(listener)
}

/// Stands in for a real staff check. Behind a proxy, this one would let everyone in.
pub fn staff(request: &HttpRequest) -> Option<String> {
    request.peer_addr()?.ip().is_loopback().then(|| "Local user".to_owned())
}
