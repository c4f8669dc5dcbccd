//! Two users can meet on a key that is not random, so there every header counts.

use actix_web::post;
use idempotent_actix::{Idempotency, idempotent};
use idempotent_tests::{app::Server, new_key};

use super::{are_one_caller, guessable_key, routes, second_with, send};

/// Nothing says whether these belong to a user or to one try.
const IN_DOUBT: [&str; 8] = [
    "X-Mandant: #",
    "X-Candidate: #",
    "Filiale: #\nAuthorization: Bearer shared",
    "Cookie: anything=#\nAuthorization: Bearer a",
    "X-Forwarded-Prefix: /shop#",
    "X-Serverless-Authorization: Bearer #",
    "X-Amzn-Mtls-Clientcert-Subject: CN=a\nX-Amzn-Mtls-Clientcert-Serial-Number: #",
    "X-Forwarded-Client-Cert: Hash=#;Subject=\"CN=a\"",
];

/// A new GUID with this version digit.
fn guid(version: &str) -> String {
    let mut guid = new_key();
    guid.replace_range(14..15, version);
    guid
}

#[tokio::test]
async fn a_header_that_nobody_thought_of_counts() {
    let server = Server::start(Idempotency::memory(), routes);
    for key in [guessable_key, || guid("5"), || guid("3"), || guid("1")] {
        second_with(key, "422 caller-mismatch", &server, &IN_DOUBT).await;
    }
}

#[tokio::test]
async fn with_a_random_guid_in_the_key_it_does_not() {
    let server = Server::start(Idempotency::memory(), routes);
    let in_text = || format!("retry-{}-a", new_key().to_uppercase());
    for key in [new_key, || guid("7"), || new_key().replace('-', ""), in_text] {
        second_with(key, "201 replay", &server, &IN_DOUBT).await;
    }
}

#[tokio::test]
async fn what_belongs_to_one_try_or_to_its_way_never_counts() {
    are_one_caller(&[
        "tracestate: #\nbaggage: #\nb3: #\nX-B3-SpanId: #\nsentry-trace: #\nX-Datadog-Parent-Id: #",
        "Request-Id: #\nX-Correlation-ID: #\nx-ms-client-request-id: #\nX-Cloud-Trace-Context: #",
        "Date: #\nX-Request-Start: #\nwebhook-timestamp: #\nStripe-Signature: t=#,v1=#\nDPoP: #",
        "X-Retry-Count: #\nX-Stainless-Retry-Count: #\nX-Envoy-Attempt-Count: #\nX-Slack-Retry-Num: #",
        "Via: #\nCF-Ray: #\nX-Amz-Cf-Id: #\nX-Azure-Ref: #\nX-ARR-LOG-ID: #\nX-Forwarded-Port: #",
        "X-Real-IP: #\nCF-Connecting-IP: #\nForwarded: for=10.0.0.#\nCloudFront-Viewer-City: #",
        "Accept: #\nAccept-Language: #\nReferer: #\nPriority: #\nCache-Control: #",
    ])
    .await;
}

#[tokio::test]
async fn a_business_key_is_guessable_whatever_the_key() {
    #[post("/pay")]
    #[idempotent(business_key = 1)]
    async fn pay() -> String {
        new_key()
    }
    let server = Server::in_memory(|app| _ = app.service(pay));
    let first = send(&server, "/pay", &new_key(), "X-Mandant: 1").await.is("200");
    send(&server, "/pay", &new_key(), "X-Mandant: 2").await.is("422 caller-mismatch");
    send(&server, "/pay", "another", "X-Mandant: 1").await.replays(&first);
}

#[tokio::test]
async fn a_header_that_a_routes_own_key_comes_from_does_not_count() {
    #[post("/pay")]
    #[idempotent(key = request.headers().get("delivery").map(|it| it.to_str().unwrap()), business_key = 1)]
    async fn pay(request: actix_web::HttpRequest) -> String {
        format!("{} {}", request.path(), new_key())
    }
    let server = Server::in_memory(|app| _ = app.service(pay));
    let first = server.post("/pay").header("Delivery", "a").send().await.is("200");
    server.post("/pay").header("Delivery", "b").send().await.replays(&first);
}
