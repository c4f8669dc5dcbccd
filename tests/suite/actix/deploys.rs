//! What each change to a route does to its live keys: the table in docs/deploys.md, row by row.

use std::time::Duration;

use actix_web::{HttpRequest, HttpResponse, Result, guard, post, web};
use idempotent_actix::{
    Attempt, Idempotency, IdempotencyFilter, Lookup, OnUnknown, idempotent, testing::TestStore,
};
use idempotent_tests::{
    app::{Runs, Server},
    client::Reply,
};
use reqwest::Method;

type Change = fn(IdempotencyFilter) -> IdempotencyFilter;

/// Answers with its derived key, and fails if the request has a `attempt-fail` header.
async fn charge(attempt: Attempt, request: HttpRequest) -> HttpResponse {
    let fails = request.headers().contains_key("attempt-fail");
    let mut response = if fails { HttpResponse::BadGateway() } else { HttpResponse::Created() };
    response.body(attempt.derived_key("charge"))
}

fn version(store: &Idempotency, pattern: &'static str, change: Change) -> Server {
    Server::start(store.clone(), move |app| {
        app.route(pattern, web::route().to(charge).wrap(change(IdempotencyFilter::new())));
    })
}

async fn fail(server: &Server, path: &str, key: &str) -> Reply {
    server.post(path).key(key).header("attempt-fail", "").send().await.is("502")
}

#[tokio::test]
async fn a_changed_option() {
    let same: Change = |it| it;
    let rows: [(Change, Change, &str); 14] = [
        (same, |it| it.operation("pay"), "201"),
        (same, |it| it.operation("POST /pay"), "422 request-mismatch"),
        (|it| it.operation("pay"), |it| it.operation("charge"), "201"),
        (|it| it.operation("pay"), same, "201"),
        (|it| it.operation("POST /old"), |it| it.formerly("POST /old"), "422 request-mismatch"),
        (same, |it| it.caller(|_| 7), "201"),
        (|it| it.caller(|_| 7), |it| it.caller(|_| "7"), "201"),
        (|it| it.caller(|_| 7_u8), |it| it.caller(|_| 7_i64), "201 replay"),
        (same, |it| it.fingerprint(|_| 1), "422 request-mismatch"),
        (|it| it.fingerprint(|_| 1), |it| it.fingerprint(|_| (1, 2)), "422 request-mismatch"),
        (same, |it| it.business_key(|_| 1), "201 replay"),
        (same, |it| it.header("X-Request-Id"), "400 key-missing"),
        (same, |it| it.key(|_| "another"), "201"),
        (same, |it| it.ttl_seconds(1).lease_seconds(1).wait_ms(0), "201 replay"),
    ];
    for (row, (old, new, retry)) in rows.into_iter().enumerate() {
        let clock = TestStore::new();
        let store = Idempotency::new(clock.clone());
        version(&store, "/pay", old).keyed("/pay", "k").await.is("201");
        clock.advance(Duration::from_secs(60));
        assert_eq!(version(&store, "/pay", new).keyed("/pay", "k").await.summary(), retry, "{row}");
    }
}

#[tokio::test]
async fn a_changed_path_method_or_prefix_runs_again() {
    let store = Idempotency::memory();
    let old = version(&store, "/pay", |it| it);
    old.keyed("/pay", "k").await.is("201");
    old.request(Method::PUT, "/pay").key("k").send().await.is("201");
    version(&store, "/v2/pay", |it| it).keyed("/v2/pay", "k").await.is("201");
    version(&store.prefix("shop"), "/pay", |it| it).keyed("/pay", "k").await.is("201");
}

#[tokio::test]
async fn any_change_of_business_key_changes_the_derived_key_of_an_unfinished_key() {
    let [none, one, other]: [Change; 3] =
        [|it| it, |it| it.business_key(|_| 1), |it| it.business_key(|_| 2)];
    for (old, new) in [(none, one), (one, other), (one, none)] {
        let store = Idempotency::memory();
        let first = fail(&version(&store, "/pay", old), "/pay", "k").await;
        let retry = version(&store, "/pay", new).keyed("/pay", "k").await.is("201");
        assert_ne!(retry.body, first.body);
    }
}

#[tokio::test]
async fn another_label_is_another_derived_key() {
    let store = Idempotency::memory();
    let first = fail(&version(&store, "/pay", |it| it), "/pay", "k").await;
    let new = Server::start(store, |app| {
        let relabelled = web::post().to(async |attempt: Attempt| attempt.derived_key("payment"));
        app.route("/pay", relabelled.wrap(IdempotencyFilter::new()));
    });
    assert_ne!(new.keyed("/pay", "k").await.is("200").body, first.body);
}

#[tokio::test]
async fn a_changed_on_unknown_holds_if_either_version_does() {
    let (rerun, hold): (Change, Change) = (|it| it, |it| it.on_unknown(OnUnknown::Hold));
    for (old, new) in [(rerun, hold), (hold, rerun)] {
        let store = Idempotency::memory();
        fail(&version(&store, "/pay", old), "/pay", "k").await;
        version(&store, "/pay", new).keyed("/pay", "k").await.is("409 outcome-unknown");
    }
}

macro_rules! serve {
    ($store:expr, $handler:expr) => {
        Server::start($store.clone(), |app| _ = app.route("/pay", web::post().to($handler)))
    };
}

#[tokio::test]
async fn a_changed_response_replays_the_old_and_a_stricter_request_blocks_the_replay() {
    #[idempotent]
    async fn old(cents: web::Json<i64>) -> String {
        format!("paid {cents}")
    }
    #[idempotent]
    async fn new(cents: web::Json<u8>) -> web::Json<u8> {
        cents
    }
    let store = Idempotency::memory();
    let (old, new) = (serve!(store, old), serve!(store, new));
    let filter = version(&store, "/pay", |it| it);
    for (cents, retry) in [("5", "200 replay"), ("500", "400")] {
        let pay = |server: &Server| server.post("/pay").key(cents).json(cents).send();
        let first = pay(&old).await.is("200");
        let again = pay(&new).await.is(retry);
        assert_eq!(again.body == first.body, again.is_replay());
        pay(&filter).await.replays(&first);
    }
}

#[tokio::test]
async fn a_renamed_step_runs_again_and_one_of_another_type_is_unreadable() {
    #[idempotent]
    async fn old(attempt: Attempt) -> Result<HttpResponse> {
        attempt.step("charge", async { Result::<_>::Ok(1) }).await?;
        Ok(HttpResponse::BadGateway().finish())
    }
    #[idempotent]
    async fn renamed(attempt: Attempt) -> Result<String> {
        Ok(attempt.step("bill", async { Result::<_>::Ok(2) }).await?.to_string())
    }
    #[idempotent]
    async fn retyped(attempt: Attempt) -> Result<String> {
        attempt.step("charge", async { Ok(String::new()) }).await
    }
    let store = Idempotency::memory();
    serve!(store, old).keyed("/pay", "k").await.is("502");
    serve!(store, retyped).keyed("/pay", "k").await.is("500 record-unreadable");
    assert_eq!(serve!(store, renamed).keyed("/pay", "k").await.text(), "2");
}

#[post("/v2/{kind}/accounts/{id}")]
#[idempotent(formerly = "put /accounts/{id:\\d+}/{kind}", on_unknown = "hold")]
async fn moved(attempt: Attempt, request: HttpRequest) -> HttpResponse {
    charge(attempt, request).await
}

#[actix_web::put("/accounts/{id:\\d+}/{kind}")]
#[idempotent(on_unknown = "hold")]
async fn unmoved(attempt: Attempt, request: HttpRequest) -> HttpResponse {
    charge(attempt, request).await
}

#[tokio::test]
async fn with_formerly_both_routes_share_their_records_and_derived_keys() {
    let store = Idempotency::memory();
    let attributes = Server::start(store.clone(), |app| _ = app.service((moved, unmoved)));
    let filter = version(&store, "/v3/{id}/{kind}", |it| {
        it.formerly("PUT /accounts/{id:\\d+}/{kind}").on_unknown(OnUnknown::Hold)
    });
    let routes = [
        (&attributes, Method::PUT, "/accounts/7/a%20b"),
        (&attributes, Method::POST, "/v2/a%20b/accounts/7"),
        (&filter, Method::POST, "/v3/7/a%20b"),
    ];
    let call = |at: usize, key: &str, query: &str| {
        let (server, method, path) = routes[at].clone();
        server
            .request(method, &format!("{path}?{query}"))
            .key(key)
            .header("attempt-route", at.to_string())
    };
    for (from, to) in [(0, 1), (1, 0), (0, 2), (2, 0), (1, 2)] {
        let key = format!("{from}-{to}");
        let failed = call(from, &key, "a=1").header("attempt-fail", "").send().await.is("502");
        call(to, &key, "a=1").send().await.is("409 outcome-unknown");
        let lookup = Lookup::new("PUT /accounts/{id:\\d+}/{kind}", &key);
        assert!(store.release(&lookup).await.unwrap());
        let first = call(to, &key, "a=1").send().await.is("201");
        assert_eq!(first.body, failed.body, "the derived key changed");
        call(from, &key, "a=1").send().await.replays(&first);
        call(from, &key, "a=2").send().await.is("422 request-mismatch");
    }
    attributes.keyed("/v2/a%20b/accounts/8?a=1", "0-1").await.is("422 request-mismatch");
}

#[tokio::test]
async fn formerly_is_refused_with_other_parameters_and_on_a_scope() {
    let store = Idempotency::memory();
    let changes: [Change; 4] = [
        |it| it.formerly("POST /old/{account}"),
        |it| it.formerly("POST /old"),
        |it| it.formerly("/old/{id}"),
        |it| it.formerly("POST /old/{id}").operation("pay"),
    ];
    for change in changes {
        version(&store, "/pay/{id}", change).keyed("/pay/7", "k").await.is("500 not-configured");
    }
    let scope = Server::start(store, |app| {
        let filter = IdempotencyFilter::new().formerly("POST /old");
        app.service(web::scope("/v2").route("/pay", web::post().to(charge)).wrap(filter));
    });
    scope.keyed("/v2/pay", "k").await.is("500 not-configured");
}

#[tokio::test]
async fn on_a_resource_formerly_serves_only_the_former_method_whichever_comes_first() {
    let server = Server::start(Idempotency::memory(), |app| {
        let filter = IdempotencyFilter::new().formerly("post /old");
        app.service(web::resource("/pay").post(charge).delete(charge).wrap(filter));
    });
    let delete = || server.request(Method::DELETE, "/pay").key("k").send();
    delete().await.is("500 not-configured");
    server.keyed("/pay", "k").await.is("201");
    delete().await.is("500 not-configured");
}

fn is_refund(request: &guard::GuardContext) -> bool {
    request.head().headers().get("attempt-action").is_some_and(|action| action == "refund")
}

#[post("/pay", guard = "is_refund")]
#[idempotent]
async fn refund(runs: Runs) -> String {
    format!("refund {}", runs.add())
}

#[post("/pay")]
#[idempotent]
async fn capture(runs: Runs) -> String {
    format!("capture {}", runs.add())
}

#[post("/pay")]
#[idempotent]
async fn capture_renamed() -> &'static str {
    "ran again"
}

async fn act(server: &Server, action: &str) -> Reply {
    server.post("/pay").key("k").header("attempt-action", action).send().await
}

#[tokio::test]
async fn a_handler_that_a_guard_tells_apart_gets_no_replay_of_the_others() {
    #[idempotent]
    async fn bare_refund() -> &'static str {
        "refund"
    }
    #[idempotent]
    async fn bare_capture() -> &'static str {
        "capture"
    }
    let with_macros = |app: &mut web::ServiceConfig| _ = app.service((refund, capture));
    let without = |app: &mut web::ServiceConfig| {
        let for_refunds = web::post().guard(guard::fn_guard(is_refund)).to(bare_refund);
        app.service(web::resource("/pay").route(for_refunds).post(bare_capture));
    };
    let both: [fn(&mut web::ServiceConfig); 2] = [with_macros, without];
    for routes in both {
        let store = Idempotency::memory();
        let (one, other) = (Server::start(store.clone(), routes), Server::start(store, routes));
        let first = act(&one, "capture").await.is("200");
        for server in [&other, &one] {
            act(server, "refund").await.is("422 request-mismatch");
            act(server, "capture, with another header").await.replays(&first);
        }
    }
}

#[tokio::test]
async fn a_renamed_handler_replays_whatever_the_headers() {
    let store = Idempotency::memory();
    let first = act(&Server::start(store.clone(), |app| _ = app.service(capture)), "a").await;
    let new = Server::start(store, |app| _ = app.service((refund, capture_renamed)));
    act(&new, "b").await.replays(&first);
}

#[tokio::test]
async fn a_replaced_handler_that_is_still_in_the_program_may_count_as_a_second_one() {
    #[idempotent]
    async fn old() -> &'static str {
        "paid"
    }
    #[idempotent]
    async fn new() -> &'static str {
        "paid again"
    }
    let store = Idempotency::memory();
    let first = act(&serve!(store, old), "a").await.is("200");
    act(&serve!(store, new), "a").await.replays(&first);
    act(&serve!(store, new), "b").await.is("422 request-mismatch");
}

#[tokio::test]
async fn under_an_operation_the_attribute_and_a_filter_compare_requests_differently() {
    #[idempotent(operation = "pay")]
    async fn old() -> &'static str {
        "paid"
    }
    let store = Idempotency::memory();
    serve!(store, old).keyed("/pay", "k").await.is("200");
    let filter = version(&store, "/pay", |it| it.operation("pay"));
    filter.keyed("/pay", "k").await.is("422 request-mismatch");
}
