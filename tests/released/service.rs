//! The program that `tests/released/run` builds against the latest release.

mod routes;
mod server;
#[allow(dead_code, reason = "the tests use the rest")]
mod tasks;

#[actix_web::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    server::serve().await
}
