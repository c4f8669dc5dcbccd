//! The attribute beside other attributes, and on every shape of handler.
#![deny(warnings, clippy::pedantic)]
#![allow(clippy::unused_async, reason = "handlers are async")]

use std::{collections::HashSet, fmt::Display};

use actix_web::{
    HttpResponse, Responder, Result, dev::ServiceRequest, error::ErrorBadRequest, post, web,
};
use actix_web_grants::{GrantsMiddleware, protect};
use idempotent_actix::idempotent;
use idempotent_tests::app::{Runs, Server};

const TTL: u32 = 30;
const NAME: &str = "constant";

#[idempotent(ttl_minutes = 2 * TTL, wait_ms = 0, operation = NAME, required, remember = "Success",)]
#[post("/above")]
async fn above(runs: Runs) -> impl Responder {
    runs.add().to_string()
}

#[post("/early/{number}")]
#[idempotent]
async fn early(number: web::Path<String>, mut text: String, runs: Runs) -> Result<impl Responder> {
    let number: u8 = number.parse().map_err(ErrorBadRequest)?;
    if number == 0 {
        return Ok(web::Json("zero".to_owned()));
    }
    text.push_str(&runs.add().to_string());
    Ok(web::Json(text))
}

#[derive(serde::Deserialize)]
struct Who {
    #[serde(default)]
    tenant: String,
    #[serde(default)]
    name: String,
}

#[post("/destructured")]
#[idempotent(caller = (tenant, name))]
async fn destructured(web::Query(Who { tenant, name }): web::Query<Who>, runs: Runs) -> String {
    tenant + &name + &runs.add().to_string()
}

#[idempotent]
async fn generic<T>(value: web::Data<T>, other: web::Data<impl Display>, runs: Runs) -> String
where
    T: Display,
{
    format!("{} {} {}", **value, **other, runs.add())
}

#[post("/coerced")]
#[idempotent]
async fn coerced(runs: Runs) -> std::result::Result<String, Box<dyn std::error::Error>> {
    if runs.add() == 0 {
        return Err(Box::new(std::fmt::Error));
    }
    Ok("1".parse::<u8>()?.to_string())
}

#[post("/traced-above")]
#[tracing::instrument(skip(runs), err)]
#[idempotent]
async fn traced_above(runs: Runs) -> Result<String> {
    Ok(runs.add().to_string())
}

#[post("/traced-below")]
#[idempotent(ttl_days = 1)]
#[tracing::instrument(skip(runs), err, ret)]
async fn traced_below(runs: Runs) -> Result<String> {
    Ok(runs.add().to_string())
}

#[utoipa::path(responses((status = 200)))]
#[post("/documented-above/{id}")]
#[idempotent]
async fn documented_above(id: web::Path<u8>, runs: Runs) -> String {
    format!("{id} {}", runs.add())
}

#[idempotent]
#[utoipa::path(responses((status = 200)))]
#[post("/documented-below/{id}")]
async fn documented_below(id: web::Path<u8>, runs: Runs) -> String {
    format!("{id} {}", runs.add())
}

#[post("/sixteen")]
#[idempotent]
#[expect(clippy::too_many_arguments)]
#[rustfmt::skip]
async fn sixteen(
    body: String, _: Runs, _: Runs, _: Runs, _: Runs, _: Runs, _: Runs, _: Runs,
    _: Runs, _: Runs, _: Runs, _: Runs, _: Runs, _: Runs, _: Runs, runs: Runs,
) -> String {
    format!("{body} {}", runs.add())
}

#[tokio::test]
async fn every_shape_of_handler_is_protected() {
    let server = Server::in_memory(|app| {
        app.service((above, early, destructured, coerced, traced_above, traced_below, sixteen))
            .service((documented_above, documented_below))
            .service(web::scope("/a").service(web::scope("/{b}").service(coerced)))
            .app_data(web::Data::new(1_u8))
            .route("/generic", web::post().to::<_, (_, web::Data<u8>, web::Data<u8>, _)>(generic));
    });
    let paths = "/above /early/1 /destructured /coerced /traced-above /traced-below /sixteen \
                 /documented-above/1 /documented-below/1 /a/b/coerced /generic";
    for (index, path) in paths.split(' ').enumerate() {
        let send = |body| server.post(path).key("k").body("text/plain", body).send();
        let first = send("a").await.is("200");
        send("a").await.replays(&first);
        send("b").await.is("422 request-mismatch");
        assert_eq!(server.runs.count(), index + 1, "{path}");
    }
    server.keyed("/early/x", "x").await.is("400");
    assert_eq!(server.keyed("/early/0", "0").await.json(), "zero");
}

#[post("/granted")]
#[idempotent]
#[protect("pay")]
async fn granted(runs: Runs) -> HttpResponse {
    HttpResponse::Ok().json(runs.add())
}

#[tokio::test]
async fn a_caller_who_has_lost_access_gets_no_replay() {
    async fn grants(request: &ServiceRequest) -> Result<HashSet<String>> {
        let grant = request
            .headers()
            .get("attempt-grant")
            .ok_or_else(|| actix_web::error::ErrorUnauthorized(""))?;
        Ok([grant.to_str().unwrap().to_owned()].into())
    }
    let server = Server::in_memory(|app| {
        app.service(web::scope("").service(granted).wrap(GrantsMiddleware::with_extractor(grants)));
    });
    let send = |grant| server.post("/granted").key("k").header("attempt-grant", grant).send();
    let first = send("pay").await.is("200");
    send("read").await.is("403");
    server.keyed("/granted", "k").await.is("401");
    send("pay").await.replays(&first);
}
