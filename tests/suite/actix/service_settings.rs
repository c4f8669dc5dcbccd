//! What a service says once, for all its routes.

use actix_web::{HttpResponse, ResponseError, http::StatusCode, post, web};
use idempotent_actix::{
    Idempotency, IdempotencyFilter, OnUnknown, RefusalCode, idempotent,
    openapi::{KeyHeader, Refusals},
};
use idempotent_tests::app::{Runs, Server};
use utoipa::OpenApi;

/// Both are a 400.
#[derive(Debug)]
enum AppError {
    Invalid,
    ProviderTimedOut,
}

impl std::fmt::Display for AppError {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{self:?}")
    }
}

impl ResponseError for AppError {
    fn status_code(&self) -> StatusCode {
        StatusCode::BAD_REQUEST
    }
}

async fn pay(runs: Runs, how: web::Path<String>) -> Result<&'static str, AppError> {
    runs.add();
    Err(if *how == "invalid" { AppError::Invalid } else { AppError::ProviderTimedOut })
}

#[post("/attribute/{how}")]
#[idempotent]
async fn pay_with_attribute(runs: Runs, how: web::Path<String>) -> Result<&'static str, AppError> {
    pay(runs, how).await
}

#[tokio::test]
async fn a_service_that_answers_every_error_with_400_can_still_hold() {
    let judge = |response: &HttpResponse| match response.error().and_then(|it| it.as_error()) {
        Some(AppError::ProviderTimedOut) => StatusCode::BAD_GATEWAY,
        _ => response.status(),
    };
    let server =
        Server::start(Idempotency::memory().on_unknown(OnUnknown::Hold).judge_by(judge), |app| {
            let filtered = web::post().to(pay).wrap(IdempotencyFilter::new());
            app.service(pay_with_attribute).route("/filter/{how}", filtered);
        });
    for door in ["attribute", "filter"] {
        for (how, again) in [("invalid", "400"), ("timeout", "409 outcome-unknown")] {
            server.keyed(&format!("/{door}/{how}"), how).await.is("400");
            server.keyed(&format!("/{door}/{how}"), how).await.is(again);
        }
    }
    assert_eq!(server.runs.count(), 6);
}

#[tokio::test]
async fn ping_fails_for_a_setting_that_no_request_could_pass() {
    let new = Idempotency::memory;
    for (idempotency, setting) in [
        (new().ttl_minutes(0), "`ttl`"),
        (new().ttl_days(4000), "`ttl`"),
        (new().business_ttl_days(0), "`business_ttl`"),
        (new().lease_seconds(0), "`lease`"),
        (new().max_run_seconds(0), "`max_run`"),
        (new().header("no name"), "`header`"),
        (new().credentials([""; 0]), "`credentials`"),
        (new().store_timeout_ms(0), "timeout"),
    ] {
        let refusal = idempotency.ping().await.unwrap_err();
        assert_eq!(refusal.code(), RefusalCode::NotConfigured);
        assert!(format!("{refusal:?}").contains(setting), "{refusal:?}");
    }
    new().wait_ms(0).ping().await.unwrap();
}

#[test]
fn the_refusals_are_added_to_a_routes_own_409() {
    #[utoipa::path(post, path = "/orders", params(KeyHeader), responses(
        Refusals, (status = 409, description = "Out of stock.", body = String)
    ))]
    #[allow(dead_code, reason = "only its description is used")]
    fn order() {}

    #[utoipa::path(post, path = "/search", responses((status = 200)))]
    #[allow(dead_code, reason = "only its description is used")]
    fn search() {}

    #[derive(OpenApi)]
    #[openapi(paths(order, search), modifiers(&Refusals, &Refusals))]
    struct Api;

    let paths = &serde_json::to_value(Api::openapi()).unwrap()["paths"];
    let conflict = &paths["/orders"]["post"]["responses"]["409"];
    let both =
        "Out of stock.\n\nRefused: `in-progress`, `outcome-unknown`, `business-key-conflict`.";
    assert_eq!(conflict["description"], both);
    assert_eq!(conflict["content"].as_object().unwrap().len(), 2, "{conflict}");
    assert!(conflict["headers"]["Retry-After"].is_object());
    assert_eq!(paths["/search"]["post"]["responses"].as_object().unwrap().len(), 1);
}
