//! `credentials = expr`, which is compared and renames nothing.

use actix_web::{HttpRequest, HttpResponse, http::StatusCode, web};
use futures::future::join_all;
use idempotent_actix::{Attempt, Idempotency, IdempotencyFilter, Lookup, MemoryStore, idempotent};
use idempotent_tests::{
    app::{Runs, Server},
    client::{Call, Client},
    new_key, pause,
};

/// A token is the user, a dot, and whatever a refresh changes.
fn user_of(request: &HttpRequest) -> Option<String> {
    let token = request.headers().get("authorization")?.to_str().ok()?;
    Some(token.split_once('.')?.0.to_owned())
}

/// Answers with its derived key, and with the status in `attempt-status`.
async fn pay(request: HttpRequest, attempt: Attempt, runs: Runs) -> HttpResponse {
    runs.add();
    pause(5).await;
    let status =
        request.headers().get("attempt-status").map(|it| StatusCode::from_bytes(it.as_bytes()));
    HttpResponse::build(status.map_or(StatusCode::CREATED, Result::unwrap))
        .body(attempt.derived_key("charge"))
}

#[idempotent(credentials = user_of(&request))]
async fn after(request: HttpRequest, attempt: Attempt, runs: Runs) -> HttpResponse {
    pay(request, attempt, runs).await
}

fn filtered(filter: fn() -> IdempotencyFilter, idempotency: Idempotency) -> Server {
    Server::start(idempotency, move |app| _ = app.route("/pay", web::post().to(pay).wrap(filter())))
}

/// On the attribute, the filter and the service.
fn each_way(store: &MemoryStore) -> [Server; 3] {
    let on = || Idempotency::new(store.clone());
    [
        Server::start(on(), |app| _ = app.route("/pay", web::post().to(after))),
        filtered(|| IdempotencyFilter::new().credentials(user_of), on()),
        filtered(IdempotencyFilter::new, on().credentials_from(user_of)),
    ]
}

fn call(client: &Client, key: &str, token: &str) -> Call {
    client.post("/pay").key(key).header("Authorization", token)
}

#[tokio::test]
async fn a_refreshed_token_replays_and_another_user_is_refused() {
    for server in each_way(&MemoryStore::new()) {
        let key = format!("order-{}", server.address.port());
        let first = call(&server, &key, "ada.1").send().await.is("201");
        call(&server, &key, "ada.2").header("X-Anything", "new").send().await.replays(&first);
        call(&server, &key, "eve.1").send().await.is("422 caller-mismatch");
        server.keyed("/pay", &new_key()).await.is("500 not-configured");
        assert_eq!(server.runs.count(), 1);
    }
}

#[tokio::test]
async fn derived_keys_stay_when_the_token_changes_between_attempts() {
    for server in each_way(&MemoryStore::new()) {
        let key = new_key();
        let mut derived = Vec::new();
        for (token, status) in
            [("ada.1", "429"), ("ada.2", "502"), ("ada.3", "402"), ("ada.4", "201")]
        {
            let reply = call(&server, &key, token).header("attempt-status", status).send().await;
            derived.push(reply.is(status).text());
        }
        assert!(derived.iter().all(|it| *it == derived[0]), "{derived:?}");

        let key = new_key();
        let freed = call(&server, &key, "ada.1").header("attempt-status", "402").send().await;
        assert_ne!(call(&server, &key, "eve.1").send().await.is("201").text(), freed.text());
    }
}

#[tokio::test]
async fn it_can_be_added_in_one_rolling_deploy() {
    let store = MemoryStore::new();
    let on = || Idempotency::new(store.clone());
    let old = filtered(IdempotencyFilter::new, on());
    let new = filtered(|| IdempotencyFilter::new().credentials(user_of), on());
    let race = async |key: String| {
        let replies = join_all([&old, &new].map(|it| call(it, &key, "ada.1").send())).await;
        assert!(
            replies.iter().all(|it| it.status == 201 && it.body == replies[0].body),
            "{replies:?}"
        );
        for server in [&old, &new] {
            call(server, &key, "eve.1").send().await.is("422 caller-mismatch");
        }
    };
    join_all((0..50).map(|_| race(new_key()))).await;
    assert_eq!(old.runs.count() + new.runs.count(), 50);
}

#[tokio::test]
async fn an_erasure_finds_its_records_and_a_lookup_needs_no_caller() {
    let store = MemoryStore::new();
    let (idempotency, [server, ..]) = (Idempotency::new(store.clone()), each_way(&store));
    for (key, token) in [("a", "ada.1"), ("e", "eve.1")] {
        call(&server, key, token).send().await.is("201");
    }
    assert!(idempotency.status(&Lookup::new("POST /pay", "a")).await.unwrap().is_some());
    assert_eq!(idempotency.erase("ada").await.unwrap().erased, 1);
    call(&server, "a", "ada.2").send().await.is("410 response-unavailable");
    call(&server, "e", "eve.2").send().await.is("201 replay");
}

#[tokio::test]
async fn the_services_value_is_not_asked_on_a_public_route_and_may_not_be_the_same_for_all() {
    let strict = Idempotency::memory().credentials_from(user_of);
    filtered(|| IdempotencyFilter::new().caller(|_| ()), strict).keyed("/pay", "k").await.is("201");
    let slip = Idempotency::memory().credentials_from(|_| ());
    filtered(IdempotencyFilter::new, slip).keyed("/pay", "k").await.is("500 not-configured");
}
