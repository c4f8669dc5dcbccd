//! Each module is a snippet from docs/recipes.md, followed by its test.

mod graphql;
mod json_rpc;
mod session;
mod signature;
mod ttl;

use actix_web::{HttpMessage, dev::Service, web};
use idempotent_actix::Idempotency;
use idempotent_tests::app::{Routes, Server};

/// Serves the routes behind a middleware that takes the user from the header `User`.
fn serve(routes: impl Routes) -> Server {
    let idempotency = web::Data::new(Idempotency::memory());
    Server::bare(true, move |app| {
        let scope = web::scope("").configure(routes.clone()).wrap_fn(|request, next| {
            let user = request.headers().get("user").and_then(|it| it.to_str().ok()?.parse().ok());
            request.extensions_mut().insert::<u64>(user.unwrap_or_default());
            next.call(request)
        });
        app.app_data(idempotency.clone()).service(scope);
    })
}

#[test]
fn the_page_shows_the_code_that_is_tested() {
    let page = include_str!("../../../../docs/recipes.md");
    for module in [
        include_str!("recipes/graphql.rs"),
        include_str!("recipes/json_rpc.rs"),
        include_str!("recipes/session.rs"),
        include_str!("recipes/signature.rs"),
        include_str!("recipes/ttl.rs"),
    ] {
        let snippet = module.split_once("\n#[tokio::test]").unwrap().0;
        assert!(page.contains(&format!("```rust\n{snippet}```")), "{snippet}");
    }
}
