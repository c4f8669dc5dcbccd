//! Logs, metrics, the OpenAPI document and CORS.

use std::time::Duration;

use actix_web::{
    App,
    test::{TestRequest, call_and_read_body, call_service, init_service},
    web,
};
use idempotent_actix::{Idempotency, idempotent, testing::TestStore};
use idempotent_tests::{app::Runs, logs::Logs, until};
use reqwest::Method;
use serde_json::json;

use crate::{basic_routes, start_example};

#[actix_web::test]
async fn logs_have_outcomes_causes_and_advice_but_nothing_that_a_client_sent() {
    let (logs, store) = (Logs::capture(), TestStore::new());
    let app = App::new().app_data(Idempotency::new(store.clone())).app_data(Runs::default());
    let app = init_service(app.configure(basic_routes)).await;
    let send = async |key, token, body: &'static str| {
        let request = TestRequest::post().uri("/orders?hunter2").set_payload(body);
        let request = request.insert_header(("Idempotency-Key", key));
        let request = request.insert_header(("Authorization", token)).to_request();
        String::from_utf8(call_and_read_body(&app, request).await.into()).unwrap()
    };
    let first = send("hunter2", "hunter2", "hunter2").await;
    send("hunter2", "hunter2", "hunter2").await;
    send("hunter2", "hunter2 new", "hunter2").await;
    send("hunter2", "hunter2", "hunter2 new").await;
    send("\"hunter2", "hunter2", "").await;
    store.fail_next_call();
    assert!(!send("hunter2", "hunter2", "hunter2").await.contains("TestStore"));

    let text = logs.text();
    assert!(!text.contains("hunter2") && !text.contains(&first[4..20]), "{text}");
    let outcomes = "ran replayed caller-mismatch request-mismatch key-invalid store-unavailable";
    for outcome in outcomes.split(' ') {
        assert!(text.contains(&format!("outcome=\"{outcome}\"")), "{outcome}: {text}");
    }
    for fact in ["operation=\"POST /orders\"", "record=idem:", "declare `credentials`", "TestStore"]
    {
        assert!(text.contains(fact), "{fact}: {text}");
    }
}

#[actix_web::test]
async fn a_handler_logs_inside_the_span_before_and_after_its_client_goes() {
    #[idempotent]
    async fn handler(runs: Runs) -> &'static str {
        tracing::info!("with a client");
        runs.add_and_wait().await;
        tracing::info!("without a client");
        "done"
    }
    let (logs, runs, idempotency) = (Logs::capture(), Runs::default(), Idempotency::memory());
    let app = App::new().app_data(idempotency.clone()).app_data(runs.clone());
    let app = init_service(app.route("/", web::post().to(handler))).await;
    let request = TestRequest::post().insert_header(("Idempotency-Key", "k")).to_request();
    tokio::select! {
        response = call_service(&app, request) => panic!("{response:?}"),
        () = runs.reaches(1) => runs.open_gate(),
    }
    assert!(idempotency.drain(Duration::from_secs(60)).await);
    let text = logs.text();
    for message in ["with a client", "without a client"] {
        let in_span = |line: &str| line.ends_with(message) && line.contains("record=idem:");
        assert!(text.lines().any(in_span), "{message}: {text}");
    }
}

#[actix_web::test]
async fn the_log_names_the_fix_for_a_missing_idempotency() {
    let logs = Logs::capture();
    let app = init_service(App::new().app_data(Runs::default()).configure(basic_routes)).await;
    let request = TestRequest::post().uri("/orders").insert_header(("Idempotency-Key", "k"));
    assert_eq!(call_service(&app, request.to_request()).await.status(), 500);
    assert!(logs.text().contains(".app_data(idempotency.clone())"), "{}", logs.text());
}

#[tokio::test]
async fn prometheus_sees_each_outcome_under_fixed_labels() {
    const INSERTS: &str = r#"idempotent_store_seconds_count{call="insert",result="ok"} "#;
    let service = start_example("observed", &[]).await;
    let scrape = async || service.client.get("/metrics").send().await.text();
    // The first reading of the gauges makes an insert of its own.
    until("the gauges are read", async || scrape().await.contains(&format!("{INSERTS}1\n"))).await;
    for key in ["hunter2", "hunter2", "hunter2", "other", "\""] {
        service.client.keyed("/api/tickets", key).await;
    }
    let metrics = scrape().await;
    for line in [
        r#"idempotent_requests_total{outcome="ran"} 2"#,
        r#"idempotent_requests_total{outcome="replayed"} 2"#,
        r#"idempotent_requests_total{outcome="key-invalid"} 1"#,
        &format!("{INSERTS}5"),
        "idempotent_record_bytes_count 2",
    ] {
        assert!(metrics.lines().any(|it| it == line), "{line} in {metrics}");
    }
    assert!(!metrics.contains("hunter2"));
}

#[test]
fn lost_leases_and_unprotected_runs_are_counted() {
    use idempotent_core::{Engine, Job, Outcome};
    let recorder = metrics_exporter_prometheus::PrometheusBuilder::new().build_recorder();
    let _recording = metrics::set_default_local_recorder(&recorder);
    actix_web::rt::System::new().block_on(async {
        let store = TestStore::new();
        let engine = Engine::new(store.clone());
        let outlived = engine.run(Job::new("job", "k"), async |_| {
            store.advance(Duration::from_secs(60));
            let second = engine.run(Job::new("job", "k"), async |_| anyhow::Ok(2)).await;
            anyhow::Ok(matches!(second, Outcome::Ran(2)))
        });
        assert!(matches!(outlived.await, Outcome::Ran(true)));

        let idempotency = Idempotency::new(store.clone()).required(false);
        let idempotency = idempotency.on_store_error(idempotent_actix::OnStoreError::Run);
        let app = App::new().app_data(idempotency).app_data(Runs::default());
        let app = init_service(app.configure(basic_routes)).await;
        store.fail_next_call();
        for header in ["Idempotency-Key", "Other"] {
            let request = TestRequest::post().uri("/orders").insert_header((header, "k"));
            assert_eq!(call_service(&app, request.to_request()).await.status(), 201);
        }
    });
    let metrics = recorder.handle().render();
    for line in [
        r#"idempotent_lost_leases_total{at="save"} 1"#,
        r#"idempotent_unprotected_runs_total{reason="store-error"} 1"#,
        r#"idempotent_unprotected_runs_total{reason="no-key"} 1"#,
    ] {
        assert!(metrics.contains(line), "{line} in {metrics}");
    }
}

#[tokio::test]
async fn a_request_made_from_the_openapi_document_works_and_its_refusals_match() {
    let service = start_example("observed", &[]).await;
    let document = service.client.get("/openapi.json").send().await.json();
    let operation = &document["paths"]["/api/tickets"]["post"];
    let header = &operation["parameters"][0];
    assert_eq!((&header["in"], &header["required"]), (&json!("header"), &json!(true)));
    let call = service.client.post("/api/tickets");
    call.header(header["name"].as_str().unwrap(), "k").send().await.is("200");

    let responses = operation["responses"].as_object().unwrap();
    assert_eq!(
        Vec::from_iter(responses.keys()),
        ["200", "400", "409", "410", "413", "422", "424", "500", "503", "504"]
    );
    assert!(responses["503"]["headers"]["Retry-After"].is_object());
    let problem = service.client.post("/api/tickets").send().await.json();
    let schema = &responses["400"]["content"]["application/problem+json"]["schema"];
    assert!(schema["properties"]["code"]["enum"].as_array().unwrap().contains(&problem["code"]));
    let members =
        |object: &serde_json::Value| Vec::from_iter(object.as_object().unwrap().keys().cloned());
    assert_eq!(members(&problem), members(&schema["properties"]));
}

#[tokio::test]
async fn a_browser_may_send_the_key_and_read_the_replay_headers() {
    const ORIGIN: &str = "http://localhost:3000";
    let service = start_example("observed", &[]).await;
    let preflight =
        service.client.request(Method::OPTIONS, "/api/tickets").header("Origin", ORIGIN);
    let preflight = preflight.header("Access-Control-Request-Method", "POST");
    let keys = "idempotency-key,idempotence-key,idempotencykey";
    preflight.header("Access-Control-Request-Headers", keys).send().await.is("200");
    for (key, summary) in [("k", "200"), ("k", "200 replay"), ("\"", "400 key-invalid")] {
        let call = service.client.post("/api/tickets").header("Origin", ORIGIN).key(key);
        let reply = call.send().await.is(summary);
        let exposed = reply.header("access-control-expose-headers").unwrap();
        for name in ["idempotent-replayed", "idempotent-outcome", "retry-after"] {
            assert!(exposed.contains(name), "{exposed}");
        }
        assert_eq!(reply.header("access-control-allow-origin"), Some(ORIGIN));
    }
}
