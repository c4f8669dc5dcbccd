//! A retry resumes after the steps that are saved.

use actix_web::{
    HttpRequest, HttpResponse, Result, error::InternalError, http::StatusCode, post, web,
};
use idempotent_actix::{Attempt, Idempotency, KeyState, Lookup, idempotent, testing::TestStore};
use idempotent_tests::app::{Runs, Server};

#[post("/book")]
#[idempotent]
async fn book(request: HttpRequest, attempt: Attempt, runs: Runs) -> Result<String> {
    let seat = attempt.step("reserve", async { Result::<_>::Ok(runs.add()) }).await?;
    let charge = async {
        match request.headers().get("attempt-fail") {
            Some(status) => {
                Err(InternalError::new("", StatusCode::from_bytes(status.as_bytes()).unwrap())
                    .into())
            }
            None => Result::<_>::Ok(runs.add()),
        }
    };
    let receipt = attempt.step("charge", charge).await?;
    Ok(format!("seat {seat}, receipt {receipt}, attempt {}", attempt.number()))
}

#[post("/many/{count}/{bytes}/{names}")]
#[idempotent]
async fn many(path: web::Path<(usize, usize, usize)>, attempt: Attempt) -> Result<String> {
    let (count, bytes, names) = *path;
    for index in 0..count {
        attempt
            .step(&(index % names).to_string(), async { Result::<_>::Ok("x".repeat(bytes)) })
            .await?;
    }
    Ok(String::new())
}

#[tokio::test]
async fn a_retry_skips_finished_steps_after_a_failure() {
    for (status, state) in [
        ("408", KeyState::Failed),
        ("425", KeyState::Failed),
        ("429", KeyState::Failed),
        ("502", KeyState::Unknown),
    ] {
        let idempotency = Idempotency::memory();
        let server = Server::start(idempotency.clone(), |app| _ = app.service(book));
        server.post("/book").key("k").header("attempt-fail", status).send().await.is(status);
        let found = idempotency.status(&Lookup::new("POST /book", "k")).await.unwrap().unwrap();
        assert_eq!((found.state, found.last_step.as_deref()), (state, Some("reserve")));
        // The saved step belongs to this request, so no other may inherit it.
        server.post("/book").key("k").json("1").send().await.is("422 request-mismatch");
        assert_eq!(server.keyed("/book", "k").await.text(), "seat 1, receipt 2, attempt 2");
    }
}

#[tokio::test]
async fn a_retry_skips_finished_steps_after_a_crash() {
    let store = TestStore::new();
    let server = Server::start(Idempotency::new(store.clone()), |app| _ = app.service(book));
    store.abandon_next_attempt();
    assert_eq!(server.keyed("/book", "k").await.text(), "seat 1, receipt 2, attempt 1");
    assert_eq!(server.keyed("/book", "k").await.text(), "seat 1, receipt 2, attempt 2");
}

#[tokio::test]
async fn a_step_that_cannot_be_saved_stops_the_handler_and_is_not_lost() {
    #[idempotent]
    async fn unlucky(attempt: Attempt, store: web::Data<TestStore>, runs: Runs) -> Result<String> {
        let work = async {
            store.fail_next_call();
            Result::<_>::Ok(runs.add())
        };
        Ok(attempt.step("only", work).await?.to_string())
    }
    let store = TestStore::new();
    let server = Server::start(Idempotency::new(store.clone()), move |app| {
        app.app_data(web::Data::new(store.clone())).route("/", web::post().to(unlucky));
    });
    server.keyed("/", "k").await.is("503 store-unavailable");
    assert_eq!(server.keyed("/", "k").await.is("200").text(), "1");
}

#[tokio::test]
async fn steps_have_limits_and_names_of_their_own() {
    let server = Server::in_memory(|app| _ = app.service(many));
    for (path, answer) in [
        ("/many/64/4000/99", "200"),
        ("/many/65/1/99", "500 not-configured"),
        ("/many/2/1/1", "500 not-configured"),
        ("/many/2/140000/99", "500 not-configured"),
        // That step ran and cannot be saved, so it must not run again.
        ("/many/2/140000/99", "409 outcome-unknown"),
    ] {
        server.keyed(path, path).await.is(answer);
    }
}

#[post("/wrapped")]
#[idempotent(remember = "all")]
async fn wrapped(attempt: Attempt, store: web::Data<TestStore>) -> HttpResponse {
    let work = async {
        store.fail_next_call();
        anyhow::Ok(())
    };
    match attempt.step("once", work).await {
        Ok(()) => HttpResponse::Ok().finish(),
        Err(_) => HttpResponse::BadGateway().finish(),
    }
}

#[tokio::test]
async fn a_refusal_inside_the_services_own_error_is_never_remembered() {
    let store = TestStore::new();
    let server = Server::start(Idempotency::new(store.clone()), move |app| {
        app.app_data(web::Data::new(store.clone())).service(wrapped);
    });
    for summary in ["502", "200", "200 replay"] {
        server.keyed("/wrapped", "k").await.is(summary);
    }
}
