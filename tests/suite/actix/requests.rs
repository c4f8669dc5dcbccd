//! Which requests count as the same, and what the others are told.

use actix_web::{HttpRequest, HttpResponse, Responder, post, routes, web};
use futures::future::join_all;
use idempotent_actix::{Idempotency, MemoryStore, idempotent, testing::TestStore};
use idempotent_tests::{
    app::{Runs, Server},
    new_key,
};
use reqwest::Method;
use serde::Deserialize;

use crate::basic_routes;

const GUID: &str = "1817d553-4e2f-4d26-ac45-c9bc3fd54646";

#[tokio::test]
async fn a_guid_replays_under_any_header_and_spelling() {
    let server = Server::in_memory(basic_routes);
    let first = server.post("/orders").header("Idempotence-Key", GUID).send().await.is("201");
    for (header, key) in [
        ("idempotency-key", format!("\"{GUID}\"")),
        ("IdempotencyKey", format!("{{{}}}", GUID.to_uppercase())),
        ("IDEMPOTENCE-KEY", GUID.replace('-', "")),
    ] {
        server.post("/orders").header(header, key).send().await.replays(&first);
    }
    server.post("/orders").key(GUID).key(GUID).send().await.replays(&first);
    assert_eq!(server.runs.count(), 1);
}

#[tokio::test]
async fn missing_and_malformed_keys_get_a_problem_that_says_what_to_do() {
    let server = Server::in_memory(basic_routes);
    let problem = server.post("/orders").send().await.is("400 key-missing").json();
    assert_eq!((&problem["status"], &problem["title"]), (&400.into(), &"Bad Request".into()));
    assert!(problem["detail"].as_str().unwrap().contains("Idempotency-Key"));
    for call in [
        server.post("/orders").header("Idempotence-Key", "order-1"),
        server.post("/orders").key(""),
        server.post("/orders").key(&"k".repeat(256)),
        server.post("/orders").header("Idempotency-Key", b"\xFF"),
        server.post("/orders").key("a").key("b"),
    ] {
        call.send().await.is("400 key-invalid");
    }
    assert_eq!(server.runs.count(), 0);
}

#[routes]
#[post("/carts/{cart}")]
#[put("/carts/{cart}")]
#[idempotent]
async fn cart(runs: Runs) -> impl Responder {
    runs.add().to_string()
}

#[tokio::test]
async fn another_request_with_the_key_is_refused_and_harms_nothing() {
    let server = Server::in_memory(|app| _ = app.service(cart));
    let send = |path, body| server.post(path).key("k").json(body).send();
    let first = send("/carts/1?a=1&b=2", r#"{"x":1,"y":2}"#).await.is("200");
    send("/carts/1?a=1&b=2", r#"{"x":1,"y":3}"#).await.is("422 request-mismatch");
    send("/carts/1?a=1&b=3", r#"{"x":1,"y":2}"#).await.is("422 request-mismatch");
    send("/carts/2?a=1&b=2", r#"{"x":1,"y":2}"#).await.is("422 request-mismatch");
    send("/carts/1?b=2&a=%31", r#"{ "y": 2.0, "x": 1 }"#).await.replays(&first);
    assert_eq!(server.runs.count(), 1);
    // Another method is another operation.
    server.request(Method::PUT, "/carts/1").key("k").send().await.is("200");
}

#[tokio::test]
async fn without_a_caller_a_replay_needs_the_same_credentials() {
    let server = Server::in_memory(basic_routes);
    for header in ["Authorization", "X-Api-Key"] {
        let key = new_key();
        let send = |secret| server.post("/orders").key(&key).header(header, secret).send();
        let first = send("Bearer one").await.is("201");
        let refusal = send("Bearer two").await.is("422 caller-mismatch");
        assert!(refusal.text().contains("Do not send a new key"));
        server.keyed("/orders", &key).await.is("422 caller-mismatch");
        send("Bearer one").await.replays(&first);
    }
}

fn user_of(request: &HttpRequest) -> Option<String> {
    Some(request.headers().get("user")?.to_str().ok()?.to_owned())
}

#[post("/own")]
#[idempotent(caller = user_of(&request))]
async fn own(request: HttpRequest, runs: Runs) -> impl Responder {
    runs.add().to_string()
}

#[post("/shared")]
#[idempotent(caller = ())]
async fn shared(runs: Runs) -> impl Responder {
    runs.add().to_string()
}

#[tokio::test]
async fn a_declared_caller_owns_its_keys_whatever_its_token() {
    let by_route = Server::in_memory(|app| _ = app.service(own));
    let by_service = Server::start(Idempotency::memory().caller(user_of), basic_routes);
    for (server, path) in [(by_route, "/own"), (by_service, "/orders")] {
        let send = |user| {
            server
                .post(path)
                .key("k")
                .header("user", user)
                .header("Authorization", new_key())
                .send()
        };
        let (one, two) = (send("1").await, send("2").await);
        send("1").await.replays(&one);
        send("2").await.replays(&two);
        send("").await.is("500 not-configured");
        server.keyed(path, "k").await.is("500 not-configured");
        assert_eq!(server.runs.count(), 2);
    }
}

#[tokio::test]
async fn the_unit_caller_shares_keys_and_overrides_the_service() {
    let server =
        Server::start(Idempotency::memory().caller(user_of), |app| _ = app.service(shared));
    let first = server.post("/shared").key("k").header("Authorization", "a").send().await;
    server.post("/shared").key("k").header("user", "2").send().await.replays(&first);
}

#[post("/optional")]
#[idempotent(required = false, header = "X-Request-Id")]
async fn optional(runs: Runs) -> impl Responder {
    runs.add().to_string()
}

#[tokio::test]
async fn keyless_requests_share_nothing_where_the_key_is_optional() {
    let server = Server::in_memory(|app| _ = app.service(optional));
    for run in ["1", "2"] {
        assert_eq!(server.keyed("/optional", "not this header").await.is("200").text(), run);
    }
    let send = |id| server.post("/optional").header("x-request-id", id).send();
    send("").await.is("400 key-invalid");
    let first = send("r-1").await.is("200");
    send("r-1").await.replays(&first);
}

#[routes]
#[post("/v1/{shop}/pay")]
#[post("/v2/pay/{shop}")]
#[idempotent(operation = "pay")]
async fn named(runs: Runs) -> impl Responder {
    runs.add().to_string()
}

#[tokio::test]
async fn an_operation_spans_routes_and_compares_their_parameters() {
    let server = Server::in_memory(|app| _ = app.service(named));
    let first = server.keyed("/v1/7/pay", "k").await.is("200");
    server.keyed("/v2/pay/7", "k").await.replays(&first);
    server.keyed("/v2/pay/8", "k").await.is("422 request-mismatch");
}

#[tokio::test]
async fn a_renamed_handler_replays_and_another_prefix_or_route_does_not() {
    #[post("/orders")]
    #[idempotent]
    async fn renamed() -> impl Responder {
        "renamed"
    }
    let store = MemoryStore::new();
    let before = Server::start(Idempotency::new(store.clone()), basic_routes);
    let first = before.keyed("/orders", "k").await;
    let routes = |app: &mut web::ServiceConfig| _ = app.service((renamed, shared));
    let after = Server::start(Idempotency::new(store.clone()), routes);
    after.keyed("/orders", "k").await.replays(&first);
    after.keyed("/shared", "k").await.is("200");
    Server::start(Idempotency::new(store).prefix("other"), routes)
        .keyed("/orders", "k")
        .await
        .is("200");
}

#[derive(Deserialize)]
struct Body {
    id: Option<serde_json::Value>,
    amount: u32,
}

#[post("/by-body")]
#[idempotent(key = body.id)]
async fn by_body(body: web::Json<Body>, runs: Runs) -> impl Responder {
    format!("{} {}", runs.add(), body.amount)
}

#[post("/by-amount")]
#[idempotent(fingerprint = body.amount)]
async fn by_amount(body: web::Json<Body>, runs: Runs) -> impl Responder {
    runs.add().to_string()
}

#[tokio::test]
async fn a_key_can_come_from_the_body() {
    let server = Server::in_memory(|app| _ = app.service(by_body));
    let send = |id: &str, amount| {
        server.post("/by-body").json(format!(r#"{{"id":{id},"amount":{amount}}}"#)).send()
    };
    for (id, again) in [
        ("42", "42"),
        ("\"sipariş-1\"", "\"sipari\\u015f-1\""),
        (&format!("{GUID:?}"), &format!("{:?}", GUID.to_uppercase())),
    ] {
        let first = send(id, 5).await.is("200");
        send(again, 5).await.replays(&first);
        send(id, 6).await.is("422 request-mismatch");
    }
    send("null", 5).await.is("400 key-missing");
    send("\"\"", 5).await.is("400 key-invalid");
    send(&format!("{:?}", "k".repeat(256)), 5).await.is("400 key-invalid");
    assert_eq!(server.runs.count(), 3);
}

#[tokio::test]
async fn a_declared_fingerprint_compares_only_its_value() {
    let server = Server::in_memory(|app| _ = app.service(by_amount));
    let send = |body| server.post("/by-amount").key("k").json(body).send();
    let first = send(r#"{"amount":5,"sent_at":1}"#).await.is("200");
    send(r#"{"amount":5,"sent_at":2}"#).await.replays(&first);
    send(r#"{"amount":6,"sent_at":1}"#).await.is("422 request-mismatch");
}

#[tokio::test]
async fn duplicates_wait_for_the_first_response_or_get_409() {
    let store = MemoryStore::new();
    let patient = Server::start(Idempotency::new(store.clone()).wait_ms(60_000), basic_routes);
    let hasty = Server::start(Idempotency::new(store).wait_ms(50), basic_routes);
    let (replies, ()) =
        tokio::join!(join_all((0..50).map(|_| patient.keyed("/gated", "k"))), async {
            patient.runs.reaches(1).await;
            let refusal = hasty.keyed("/gated", "k").await.is("409 in-progress");
            assert_eq!(refusal.header("retry-after"), Some("1"));
            hasty.post("/gated").key("k").json("1").send().await.is("422 request-mismatch");
            patient.runs.open_gate();
        });
    assert!(replies.iter().all(|reply| reply.status == 201 && reply.body == replies[0].body));
    assert_eq!(replies.iter().filter(|reply| reply.is_replay()).count(), 49);
    assert_eq!((patient.runs.count(), hasty.runs.count()), (1, 0));
}

#[tokio::test]
async fn different_keys_run_side_by_side() {
    let server = Server::in_memory(basic_routes);
    let keys: Vec<_> = (0..20).map(|_| new_key()).collect();
    let (replies, ()) =
        tokio::join!(join_all(keys.iter().map(|key| server.keyed("/gated", key))), async {
            server.runs.reaches(20).await;
            server.runs.open_gate();
        });
    assert!(replies.iter().all(|reply| reply.summary() == "201"));
}

#[tokio::test]
async fn a_replay_never_extends_the_ttl() {
    let store = TestStore::new();
    let server = Server::start(Idempotency::new(store.clone()).ttl_hours(2), basic_routes);
    for expected in ["201", "201 replay", "201"] {
        server.keyed("/orders", "k").await.is(expected);
        store.advance(std::time::Duration::from_secs(61 * 60));
    }
}

#[tokio::test]
async fn a_missing_or_nonsensical_set_up_never_runs_the_handler() {
    let unset = Server::bare(true, basic_routes);
    let zero = Server::start(Idempotency::memory().ttl_minutes(0), basic_routes);
    let endless = Server::start(Idempotency::memory().wait_ms(u64::MAX), basic_routes);
    let misnamed = Server::start(Idempotency::memory().header("not a name"), basic_routes);
    for server in [unset, zero, endless, misnamed] {
        server.keyed("/orders", "k").await.is("500 not-configured");
        assert_eq!(server.runs.count(), 0);
    }
}

#[tokio::test]
async fn the_hook_renders_every_refusal() {
    let store = TestStore::new();
    let idempotency = Idempotency::new(store.clone()).on_refusal(|refusal, request| {
        HttpResponse::ImATeapot().body(format!("{} at {}", refusal.code(), request.path()))
    });
    let server = Server::start(idempotency, basic_routes);
    assert_eq!(server.post("/orders").send().await.is("418").text(), "key-missing at /orders");
    store.fail_next_call();
    assert_eq!(server.keyed("/orders", "k").await.is("418").header("retry-after"), Some("5"));
}
