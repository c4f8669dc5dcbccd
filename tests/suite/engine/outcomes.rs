//! Errors, panics and crashes: what is kept, what runs again, and who decides.

use std::time::Duration;

use actix_web::{HttpRequest, HttpResponse, Result, error::InternalError, http::StatusCode, post};
use idempotent_actix::{
    Attempt, Disposition, Idempotency, KeyState, Lookup, OnStoreError, OnUnknown, Recovery,
    RefusalCode, Remember, idempotent, testing::TestStore,
};
use idempotent_tests::{
    app::{Runs, Server},
    client::Reply,
    new_key,
};
use serde_json::json;

use crate::basic_routes;

const HOUR: Duration = Duration::from_secs(3600);

/// Does what the `attempt-act` header says, which is no part of the fingerprint.
fn act(request: &HttpRequest, attempt: &Attempt, runs: &Runs) -> Result<HttpResponse> {
    runs.add();
    let mut words = request.headers().get("attempt-act").unwrap().to_str().unwrap().split(' ');
    let status = StatusCode::from_bytes(words.next().unwrap().as_bytes()).unwrap();
    match words.next() {
        Some("panic") => panic!("in a handler"),
        Some("err") => return Err(InternalError::new(new_key(), status).into()),
        Some("store") => attempt.overrule(Disposition::Store),
        Some("free") => attempt.overrule(Disposition::Free),
        Some("hold") => attempt.overrule(Disposition::Hold),
        _ => {}
    }
    let derived = [attempt.derived_key("a"), attempt.derived_key("b")];
    let facts = json!([attempt.key(), attempt.number(), attempt.follows_unknown(), derived]);
    Ok(HttpResponse::build(status).json(facts))
}

#[post("/act")]
#[idempotent]
async fn acts(request: HttpRequest, attempt: Attempt, runs: Runs) -> Result<HttpResponse> {
    act(&request, &attempt, &runs)
}

async fn ask(request: HttpRequest, attempt: Attempt, _app_data: Runs) -> Recovery {
    match request.headers().get("attempt-found").map(|it| it.to_str().unwrap()) {
        Some("done") => Recovery::Replay(HttpResponse::Accepted().json(attempt.key())),
        Some("nothing") => Recovery::Rerun,
        Some("panic") => panic!("in recover"),
        _ => Recovery::Hold,
    }
}

#[post("/act")]
#[idempotent(recover = ask)]
async fn recovers(request: HttpRequest, attempt: Attempt, runs: Runs) -> Result<HttpResponse> {
    act(&request, &attempt, &runs)
}

fn serve(idempotency: Idempotency) -> Server {
    Server::start(idempotency, |app| _ = app.service(acts))
}

async fn send(server: &Server, key: &str, act: &str) -> Reply {
    server.post("/act").key(key).header("attempt-act", act).send().await
}

#[tokio::test]
async fn options_and_overrides_decide_what_a_retry_gets() {
    let default = serve(Idempotency::memory());
    let hold = serve(Idempotency::memory().on_unknown(OnUnknown::Hold));
    let all = serve(Idempotency::memory().remember(Remember::All));
    const HELD: &str = "409 outcome-unknown";
    for (first, retries) in [
        ("302", ["302 replay", "302 replay", "302 replay"]),
        ("307", ["200", "200", "307 replay"]),
        ("402", ["200", "200", "402 replay"]),
        ("402 err", ["200", "200", "402 replay"]),
        ("503", ["200", HELD, "503 replay"]),
        ("500 err", ["200", HELD, "500 replay"]),
        ("500 panic", ["200", HELD, "200"]),
        ("402 store", ["402 replay", "402 replay", "402 replay"]),
        ("503 free", ["200", "200", "200"]),
        ("201 free", ["200", "200", "200"]),
        ("202 hold", [HELD, HELD, HELD]),
    ] {
        for (server, retry) in [&default, &hold, &all].into_iter().zip(retries) {
            let runs = server.runs.count();
            send(server, first, first).await.is(&first[..3]);
            assert_eq!(send(server, first, "200").await.summary(), retry, "after {first}");
            assert_eq!(server.runs.count() - runs, if retry == "200" { 2 } else { 1 });
        }
    }
}

#[tokio::test]
async fn a_freed_key_takes_a_corrected_request_and_an_unknown_one_does_not() {
    let server = serve(Idempotency::memory());
    for (first, corrected) in [("422", "200"), ("500", "422 request-mismatch")] {
        send(&server, first, first).await.is(first);
        server
            .post("/act")
            .key(first)
            .header("attempt-act", "200")
            .json("1")
            .send()
            .await
            .is(corrected);
    }
}

#[tokio::test]
async fn a_handler_knows_its_history_and_keeps_its_derived_keys() {
    let store = TestStore::new();
    let server = serve(Idempotency::new(store.clone()));
    store.abandon_next_attempt();
    let (first, second) =
        (send(&server, "k", "200").await.json(), send(&server, "k", "200").await.json());
    assert_eq!(first, json!(["k", 1, false, first[3]]));
    assert_eq!(second, json!(["k", 2, true, first[3]]));
    assert_ne!(first[3][0], first[3][1]);
    assert_ne!(send(&server, "other", "200").await.json()[3][0], first[3][0]);
}

#[tokio::test]
async fn the_stricter_of_two_versions_wins() {
    let store = TestStore::new();
    let lenient = serve(Idempotency::new(store.clone()));
    let strict = serve(Idempotency::new(store.clone()).on_unknown(OnUnknown::Hold));
    for (key, first, second) in [("a", &strict, &lenient), ("b", &lenient, &strict)] {
        store.abandon_next_attempt();
        send(first, key, "200").await.is("200");
        send(second, key, "200").await.is("409 outcome-unknown");
        store.advance(HOUR * 2);
        send(&lenient, key, "200").await.is("409 outcome-unknown");
    }
}

#[tokio::test]
async fn recover_replays_reruns_or_holds() {
    let store = TestStore::new();
    let server = Server::start(Idempotency::new(store.clone()), |app| _ = app.service(recovers));
    let retry = |key, found| {
        server
            .post("/act")
            .key(key)
            .header("attempt-act", "200")
            .header("attempt-found", found)
            .send()
    };
    for key in ["a", "b"] {
        send(&server, key, "502").await.is("502");
        retry(key, "unsure").await.is("409 outcome-unknown");
        retry(key, "panic").await.is("409 outcome-unknown");
        // A version without `recover` does not run it blindly either.
        send(&serve(Idempotency::new(store.clone())), key, "200").await.is("409 outcome-unknown");
    }
    let found = retry("a", "done").await.is("202 replay");
    assert_eq!(found.json(), "a");
    retry("a", "nothing").await.replays(&found);
    assert_eq!(retry("b", "nothing").await.is("200").json()[1], 2);
    // A first request never asks.
    retry("c", "done").await.is("200");
    assert_eq!(server.runs.count(), 4);
}

#[tokio::test]
async fn support_staff_look_up_resolve_and_forget() {
    let idempotency = Idempotency::memory().on_unknown(OnUnknown::Hold).caller(|_| 7);
    let server = serve(idempotency.clone());
    let lookup = Lookup::new("POST /act", "k").caller(7);
    let state = async || {
        idempotency.status(&lookup).await.unwrap().map(|it| (it.state, it.response_status))
    };
    let resolve =
        async || idempotency.resolve(&lookup, HttpResponse::Created().body("found")).await.unwrap();
    assert_eq!((state().await, resolve().await), (None, false));

    send(&server, "k", "500").await.is("500");
    assert_eq!(state().await, Some((KeyState::Unknown, None)));
    assert_eq!(idempotency.status(&lookup.clone().caller(8)).await.unwrap(), None);
    assert!(resolve().await);
    assert_eq!((state().await, resolve().await), (Some((KeyState::Succeeded, Some(201))), false));
    assert_eq!(send(&server, "k", "200").await.is("201 replay").text(), "found");
    server.post("/act").key("k").json("1").send().await.is("422 request-mismatch");

    assert!(idempotency.forget(&lookup).await.unwrap());
    assert!(!idempotency.forget(&lookup).await.unwrap());
    send(&server, "k", "402 store").await.is("402");
    assert_eq!(state().await, Some((KeyState::Failed, Some(402))));
}

#[tokio::test]
async fn a_running_key_can_be_neither_resolved_nor_forgotten() {
    let idempotency = Idempotency::memory();
    let server = Server::start(idempotency.clone(), basic_routes);
    tokio::join!(async { server.keyed("/gated", "k").await.is("201") }, async {
        server.runs.reaches(1).await;
        let lookup = Lookup::new("POST /gated", "k");
        assert_eq!(idempotency.status(&lookup).await.unwrap().unwrap().state, KeyState::Running);
        assert_eq!(idempotency.forget(&lookup).await.unwrap_err().code(), RefusalCode::InProgress);
        let resolved = idempotency.resolve(&lookup, HttpResponse::Ok().finish()).await;
        assert_eq!(resolved.unwrap_err().code(), RefusalCode::InProgress);
        server.runs.open_gate();
    });
}

#[tokio::test]
async fn a_store_error_rejects_or_runs_unprotected() {
    for (setting, answer, runs) in
        [(OnStoreError::Reject, "503 store-unavailable", 1), (OnStoreError::Run, "200", 2)]
    {
        let store = TestStore::new();
        let server = serve(Idempotency::new(store.clone()).on_store_error(setting));
        store.fail_next_call();
        send(&server, "k", "200").await.is(answer);
        send(&server, "k", "200").await.is("200");
        assert_eq!(server.runs.count(), runs);
    }
}

#[tokio::test]
async fn a_drain_refuses_new_keys_replays_old_ones_and_waits_for_handlers() {
    let idempotency = Idempotency::memory().on_store_error(OnStoreError::Run);
    let server = Server::start(idempotency.clone(), basic_routes);
    let first = server.keyed("/orders", "old").await;
    tokio::join!(async { server.keyed("/gated", "k").await.is("201") }, async {
        server.runs.reaches(2).await;
        assert!(!idempotency.drain(Duration::from_millis(50)).await);
        assert!(idempotency.ping().await.is_err());
        server.keyed("/orders", "new").await.is("503 store-unavailable");
        server.keyed("/orders", "old").await.replays(&first);
        server.runs.open_gate();
        assert!(idempotency.drain(HOUR).await);
    });
    server.keyed("/gated", "k").await.is("201 replay");
}

#[tokio::test]
async fn a_call_to_recover_borrows_the_arguments_and_is_made_only_for_an_unknown_outcome() {
    use actix_web::web::Json;
    async fn ask(runs: &Runs, cents: &u64) -> Recovery {
        runs.add();
        match cents {
            0 => Recovery::Rerun,
            _ => Recovery::Replay(HttpResponse::Ok().body(format!("found {cents}"))),
        }
    }
    #[post("/pay")]
    #[idempotent(recover = ask(&runs, &cents))]
    async fn pay(attempt: Attempt, runs: Runs, cents: Json<u64>) -> HttpResponse {
        let mut response =
            if attempt.number() == 1 { HttpResponse::BadGateway() } else { HttpResponse::Ok() };
        response.body(format!("paid {}", cents.into_inner()))
    }
    let server = Server::in_memory(|app| _ = app.service(pay));
    for (asked, (cents, retry)) in [("500", "found 500"), ("0", "paid 0")].into_iter().enumerate() {
        let send = || server.post("/pay").key(cents).json(cents).send();
        send().await.is("502");
        assert_eq!(server.runs.count(), asked);
        assert_eq!([send().await.text(), send().await.text()], [retry; 2]);
    }
}
