//! Without a `caller`, one user never gets another's response, and an honest retry still replays.

mod beside_release;
mod guessable;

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
async fn second_with(key: fn() -> String, expected: &str, server: &Server, requests: &[&str]) {
    let mut wrong = Vec::new();
    for (lines, path) in requests.iter().flat_map(|it| [(it, "/orders"), (it, "/filtered")]) {
        let key = key();
        let send = async |who| send(server, path, &key, &lines.replace('#', who)).await;
        let first = send("1").await.is("201");
        if send("2").await.summary() != expected {
            wrong.push((path, lines));
        }
        send("1").await.replays(&first);
    }
    assert!(wrong.is_empty(), "not {expected}: {wrong:?}");
}

/// A key that no other test has, and that holds no GUID.
fn guessable_key() -> String {
    format!("order-{}", &new_key()[24..])
}

/// With a random key, and with a guessable one.
async fn second_gets(expected: &str, idempotency: Idempotency, requests: &[&str]) {
    let server = Server::start(idempotency, routes);
    second_with(new_key, expected, &server, requests).await;
    second_with(guessable_key, expected, &server, requests).await;
}

async fn are_told_apart(requests: &[&str]) {
    second_gets("422 caller-mismatch", Idempotency::memory(), requests).await;
}

async fn are_one_caller(requests: &[&str]) {
    second_gets("201 replay", Idempotency::memory(), requests).await;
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
    are_told_apart(&ways).await;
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
        "X-MS-CLIENT-PRINCIPAL-ID: a\nX-MS-CLIENT-PRINCIPAL: #\nX-MS-TOKEN-AAD-ID-TOKEN: #\n\
         Cookie: AppServiceAuthSession=#",
        "X-Amzn-Oidc-Identity: a\nX-Amzn-Oidc-Data: #\nX-Amzn-Oidc-Accesstoken: #",
        "X-Goog-Authenticated-User-Id: a\nX-Goog-IAP-JWT-Assertion: #",
        "Cf-Access-Authenticated-User-Email: a\nCf-Access-Jwt-Assertion: #",
        "X-Forwarded-User: a\nX-Forwarded-Access-Token: #\nCookie: _oauth2_proxy=#",
        "X-Forwarded-Client-Cert: Hash=#;Subject=\"CN=a\";URI=spiffe://shop/a",
    ];
    are_one_caller(&ways).await;
}

#[tokio::test]
async fn teams_companies_apps_shops_and_signers_are_told_apart() {
    are_told_apart(&[
        "X-Team-Id: #",
        "TeamId: #",
        "X-Company-Id: #",
        "X-Uid: #",
        "X-App-Key: #",
        "x_app_id: #",
        "X-Project: #",
        "X-Shop-Domain: shop#.example",
        "X-Shopify-Shop-Domain: shop#.example",
        "X-Signature-Account-Id: #",
        "X-Signature-Key-Id: #",
        "Signature-Input: sig1=(\"@method\" \"@path\");created=1;keyid=\"#\"\nSignature: sig1=:YQ==:",
        "Signature: keyId=\"#\",algorithm=\"hs2019\",signature=\"YQ==\"",
        "Authorization: Signature keyId=\"#\",signature=\"YQ==\"",
        "Authorization: AWS4-HMAC-SHA256 Credential=AKID#/20260101/eu/api/aws4_request, Signature=a",
        "Authorization: OAuth oauth_consumer_key=\"a\", oauth_token=\"#\", oauth_signature=\"a\"",
        "Authorization: OAuth oauth_consumer_key=\"a\", oauth_signature_method=\"PLAINTEXT\", \
         oauth_signature=\"#\"",
        "Authorization: OAuth #",
        "Authorization: Custom signature=#",
        "Authorization: Basic #:a",
        "Authorization: SharedKey account#:a",
    ])
    .await;
}

#[tokio::test]
async fn a_session_cookie_counts_beside_a_gateways_token_and_a_balancers_does_not() {
    let beside = |name| format!("Authorization: Bearer gateway\nCookie: AWSALB=a; {name}=#");
    let sessions = ["session", "connect.sid", "PHPSESSID", "JSESSIONID", ".AspNetCore.Cookies"];
    are_told_apart(&sessions.map(beside).each_ref().map(String::as_str)).await;
    let balancers = ["AWSALBCORS", "ARRAffinitySameSite", "incap_ses_1", "ai_session", "route"];
    are_one_caller(&balancers.map(beside).each_ref().map(String::as_str)).await;
}

#[tokio::test]
async fn certificates_with_one_subject_are_told_apart() {
    are_told_apart(&[
        "X-Amzn-Mtls-Clientcert-Subject: CN=a\nX-Amzn-Mtls-Clientcert-Issuer: CN=#",
        "X-SSL-Client-S-DN: CN=a\nX-SSL-Client-I-DN: CN=#",
        "X-Client-Cert-Subject-DN: CN=a\nX-Client-Cert-DNSName-SANs: #.example",
        "X-Client-Cert-Subject-DN: CN=a\nX-Client-Cert-URI-SANs: spiffe://shop/#",
        "X-Client-Cert-Subject-DN: CN=a\nX-Client-Cert-SPIFFE-Id: spiffe://shop/#",
        "X-Forwarded-Client-Cert: Hash=aa;Subject=\"CN=a\";DNS=#.example",
        "X-Forwarded-Client-Cert: Hash=aa;Subject=\"CN=a\";Issuer=\"CN=#\"",
    ])
    .await;
}

#[tokio::test]
async fn no_proxys_header_hides_the_host_in_another() {
    are_told_apart(&[
        "Forwarded: for=10.0.0.1\nX-Original-Host: shop#.example",
        "Forwarded: for=10.0.0.1;host=upstream\nX-Original-Host: shop#.example",
        "X-Forwarded-Host: upstream\nX-Original-Host: shop#.example",
        "Forwarded: for=10.0.0.1, for=10.0.0.2;Host=\"shop#.example:443\"",
    ])
    .await;
}

#[tokio::test]
async fn what_a_platform_issues_or_a_client_signs_afresh_does_not_count() {
    are_one_caller(&[
        "X-Appengine-User-Ip: 10.0.0.#",
        "Cookie: session=a; _dd_s_v2=#; acaAffinity=#; aws-waf-token=#",
        "X-Aws-Waf-Token: #",
        "X-Request-Uuid: #\nX-Store-Request-Id: #",
        "Authorization: AWS4-HMAC-SHA256 Credential=AKID/2026010#/eu/api/aws4_request, \
         SignedHeaders=host;x-amz-date;x-#, Signature=#\nX-Amz-Date: #\namz-sdk-request: attempt=#",
        "Authorization: OAuth oauth_consumer_key=\"a\", oauth_token=\"b\", oauth_nonce=\"#\", \
         oauth_timestamp=\"#\", oauth_signature=\"#\"",
        "Authorization: Signature keyId=\"a\",created=#,signature=\"#\"",
        "Authorization: SharedKey account:#",
        "Signature-Input: sig1=(\"@method\");created=#;keyid=\"a\";nonce=\"#\"\nSignature: sig1=:#:",
    ])
    .await;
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
    assert_eq!(text.matches(". Nearly every header was compared").count(), 2, "{text}");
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

#[tokio::test]
async fn a_task_under_a_derived_key_knows_an_honest_retry_from_another_user() {
    let idempotency = Idempotency::memory();
    let mail = idempotency.task("mail", async |_: Attempt, (): ()| anyhow::Ok(())).start();
    let server = Server::start(idempotency, move |app| {
        let mail = mail.clone();
        // The 429 frees the key, so that only the task's record is left to tell users apart.
        let submit = move |attempt: Attempt| {
            let mail = mail.clone();
            async move {
                let is_taken = mail.submit(&attempt.derived_key("mail"), &()).await.is_ok();
                actix_web::HttpResponse::TooManyRequests().json(is_taken)
            }
        };
        app.route("/", web::post().to(submit).wrap(IdempotencyFilter::new()));
    });
    let tries = [("a", 1, "true"), ("a", 2, "true"), ("b", 1, "false")];
    for (team, fresh, is_taken) in tries {
        let lines = format!("X-Team-Id: {team}\nCookie: _dd_s_v2={fresh}");
        assert_eq!(send(&server, "/", "k", &lines).await.is("429").text(), is_taken, "{lines}");
    }
}
