//! Without a `caller`, one user never gets another's response, and an honest retry still replays.

use actix_web::{
    App, post,
    test::{TestRequest, call_service, init_service},
    web,
};
use idempotent_actix::{Attempt, Idempotency, IdempotencyFilter, idempotent, testing::TestStore};
use idempotent_tests::{
    app::{Runs, Server},
    client::{Client, Reply},
    logs::Logs,
    new_key,
};

use crate::basic_routes;

fn routes(app: &mut web::ServiceConfig) {
    let plain = async |runs: Runs| actix_web::HttpResponse::Created().json(runs.add());
    basic_routes(app.route("/filtered", web::post().to(plain).wrap(IdempotencyFilter::new())));
}

/// `lines` are headers, between line breaks.
async fn send(client: &Client, path: &str, key: &str, lines: &str) -> Reply {
    let headers = lines.lines().map(|line| line.split_once(": ").unwrap());
    headers
        .fold(client.post(path).key(key), |it, (name, value)| it.header(name, value))
        .send()
        .await
}

/// Sends each request with `#` as 1, then as 2, through the attribute and the filter.
async fn second_gets(expected: &str, idempotency: Idempotency, requests: &[&str]) {
    let server = Server::start(idempotency, routes);
    for (lines, path) in requests.iter().flat_map(|it| [(it, "/orders"), (it, "/filtered")]) {
        let key = new_key();
        let send = async |who| send(&server, path, &key, &lines.replace('#', who)).await;
        let first = send("1").await.is("201");
        assert_eq!(send("2").await.summary(), expected, "{lines} at {path}");
        send("1").await.replays(&first);
    }
}

#[tokio::test]
async fn users_who_differ_in_any_way_are_told_apart() {
    let ways = [
        "Cookie: session=#",
        "Cookie: _ga=7; theme=dark\nCookie: _gateway_login=#",
        "Cookie: AWSELBAuthSessionCookie-0=#",
        "Cookie: session=#\nAuthorization: Basic c3RhZ2luZzpwdw==",
        "Cookie: session=#\nAuthorization: Bearer null",
        "X-User-Id: #",
        "x_user_id: #",
        "UserID: #",
        "X-Validated-User: #",
        "X-Runtime-Tenant: #",
        "X-Tenant-Id: #\nAuthorization: Bearer shared",
        "X-Auth-Token: #",
        "Stripe-Account: #",
        "X-Customer-No: #",
        "X-Org-Id: #",
        "OpenAI-Organization: #",
        "X-Session: #",
        "Api-Key: #",
        "Ocp-Apim-Subscription-Key: #",
        "X-MS-CLIENT-PRINCIPAL-ID: #",
        "X-MS-CLIENT-PRINCIPAL: #",
        "X-Amzn-Oidc-Identity: #",
        "X-Amzn-Oidc-Data: #",
        "X-Goog-Authenticated-User-Id: #",
        "X-Goog-IAP-JWT-Assertion: #",
        "Cf-Access-Authenticated-User-Email: #",
        "Cf-Access-Jwt-Assertion: #",
        "CF-Access-Client-Id: #",
        "X-Forwarded-Email: #",
        "X-Auth-Request-User: #",
        "X-Consumer-ID: #",
        "X-Forwarded-Client-Cert: Hash=aa;Subject=\"O=a;b,CN=#\";URI=spiffe://shop/a",
        "X-Forwarded-Client-Cert: By=spiffe://shop/api;Hash=aa;Subject=\"\";URI=spiffe://shop/#",
        "X-Forwarded-Client-Cert: Hash=#;Subject=\"\",Hash=aa;URI=spiffe://shop/gateway",
        "X-Amzn-Mtls-Clientcert-Subject: CN=#",
        "X-SSL-Client-S-DN: CN=#",
        "X-ARR-ClientCert: #",
        "Host: shop#.example",
        "Host: upstream\nX-Forwarded-Host: shop#.example",
        "Forwarded: for=10.0.0.1;host=shop#.example",
    ];
    second_gets("422 caller-mismatch", Idempotency::memory(), &ways).await;
}

#[tokio::test]
async fn what_changes_between_honest_retries_does_not_count() {
    let ways = [
        "traceparent: #\nX-Request-Id: #\nX-Amzn-Trace-Id: #\nX-Forwarded-For: 10.0.0.#",
        "User-Agent: #\nX-Ms-UserAgent: #\nSec-Fetch-User: #\nSec-CH-UA: #",
        "X-CSRF-Token: #\nX-XSRF-TOKEN: #\nRequestVerificationToken: #\nX-Captcha-Token: #",
        "X-Auth-Signature: #\nX-Auth-Nonce: #\nX-Auth-Timestamp: #\nX-User-Time-Zone: #",
        "Host: 10.0.0.#:808#",
        "Host: [::#]:8080",
        "Host: shop.example:808#",
        "Host: pod-#.internal\nX-Forwarded-Host: shop.example",
        "Cookie: session=a; _ga=#; _ga_X1=#; AWSALB=#; __cf_bm=#; ARRAffinity=#; XSRF-TOKEN=#",
        "Cookie: anything=#\nAuthorization: Bearer a",
        "X-MS-CLIENT-PRINCIPAL-ID: a\nX-MS-CLIENT-PRINCIPAL: #\nX-MS-TOKEN-AAD-ID-TOKEN: #\n\
         Cookie: AppServiceAuthSession=#",
        "X-Amzn-Oidc-Identity: a\nX-Amzn-Oidc-Data: #\nX-Amzn-Oidc-Accesstoken: #",
        "X-Goog-Authenticated-User-Id: a\nX-Goog-IAP-JWT-Assertion: #",
        "Cf-Access-Authenticated-User-Email: a\nCf-Access-Jwt-Assertion: #",
        "X-Forwarded-User: a\nX-Forwarded-Access-Token: #\nCookie: _oauth2_proxy=#",
        "X-Forwarded-Client-Cert: Hash=#;Subject=\"CN=a\";URI=spiffe://shop/a",
        "X-Amzn-Mtls-Clientcert-Subject: CN=a\nX-Amzn-Mtls-Clientcert-Serial-Number: #",
    ];
    second_gets("201 replay", Idempotency::memory(), &ways).await;
}

#[tokio::test]
async fn order_letter_case_and_protocol_do_not_count() {
    let server = Server::start(Idempotency::memory(), routes);
    let lines = "Cookie: a=1; b=2\nX-User: 7\nX-Tenant: 8\nHost: Shop.Example";
    let first = send(&server, "/orders", "k", lines).await.is("201");
    let others = "x-tenant: 8\nCookie: b=2\nCookie: a=1\nX-USER: 7";
    send(&server, "/orders", "k", &format!("{others}\nHost: shop.example.:80"))
        .await
        .replays(&first);

    let http2 = reqwest::Client::builder().no_proxy().http2_prior_knowledge();
    let http2 = http2.resolve("shop.example", server.address).build().unwrap();
    let call = http2.post(format!("http://shop.example:{}/orders", server.address.port()));
    let call = idempotent_tests::client::Call(call).key("k").header("Cookie", "b=2; a=1");
    call.header("X-User", "7").header("X-Tenant", "8").send().await.replays(&first);
}

#[tokio::test]
async fn an_anonymous_request_and_a_users_share_nothing() {
    let server = Server::start(Idempotency::memory(), routes);
    for (key, first, second) in [("a", "", "Cookie: s=1"), ("b", "Cookie: s=1", "")] {
        send(&server, "/orders", key, first).await.is("201");
        send(&server, "/orders", key, second).await.is("422 caller-mismatch");
    }
}

#[tokio::test]
async fn a_declared_caller_needs_no_credentials() {
    let shared = Idempotency::memory().caller(|_| ());
    second_gets("201 replay", shared, &["Cookie: session=#\nHost: shop#.example"]).await;
}

#[tokio::test]
async fn a_key_header_is_no_credential() {
    #[post("/pay")]
    #[idempotent(header = "X-Request-Token", business_key = 1)]
    async fn pay() -> String {
        new_key()
    }
    let server = Server::in_memory(|app| _ = app.service(pay));
    let send = |key| server.post("/pay").header("X-Request-Token", key).send();
    let first = send("\"a\"").await.is("200");
    send("b").await.replays(&first);
}

#[actix_web::test]
async fn the_log_names_the_headers_and_never_their_values() {
    let (logs, app) = (Logs::capture(), App::new().app_data(Runs::default()));
    let app = init_service(app.app_data(Idempotency::memory()).configure(routes)).await;
    for path in ["/orders", "/filtered"] {
        for (secret, status) in [("s=hunter1", 201), ("s=hunter2", 422)] {
            let request = TestRequest::post().uri(path).insert_header(("Idempotency-Key", "k"));
            let request = request.insert_header(("Cookie", secret));
            let request = request.insert_header(("X-User-Id", secret)).to_request();
            assert_eq!(call_service(&app, request).await.status(), status);
        }
    }
    let text = logs.text();
    assert!(text.matches("cookie, x-user-id").count() == 2 && !text.contains("hunter"), "{text}");
}

#[tokio::test]
async fn declared_headers_replace_the_rule() {
    let declared = || Idempotency::memory().credentials(["X-Shop-Login", "cookie"]);
    let counted = ["x-shop-login: #", "Cookie: s=#\nAuthorization: Bearer a"];
    second_gets("422 caller-mismatch", declared(), &counted).await;
    let others = ["X-Shop-Login: a\nAuthorization: Bearer #\nX-User-Id: #\nHost: shop#.example"];
    second_gets("201 replay", declared(), &others).await;

    for names in [&[][..], &["not a name"]] {
        let server = Server::start(Idempotency::memory().credentials(names), routes);
        server.keyed("/orders", "k").await.is("500 not-configured");
    }
}

#[tokio::test]
async fn a_refreshed_token_that_is_no_credential_keeps_the_derived_key() {
    #[post("/pay")]
    #[idempotent]
    async fn pay(attempt: Attempt) -> String {
        attempt.derived_key("charge")
    }
    let store = TestStore::new();
    let idempotency = Idempotency::new(store.clone()).credentials(["x-user"]);
    let server = Server::start(idempotency, |app| _ = app.service(pay));
    store.abandon_next_attempt();
    let first = send(&server, "/pay", "k", "X-User: 7\nAuthorization: Bearer 1").await.is("200");
    let second = send(&server, "/pay", "k", "X-User: 7\nAuthorization: Bearer 2").await.is("200");
    assert_eq!(first.text(), second.text());
}
