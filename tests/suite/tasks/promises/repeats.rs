//! A key is submitted again: with another input, or after a person has resolved it.

use std::{fmt, time::Duration};

use actix_web::{HttpResponse, ResponseError, Result, post, web};
use anyhow::ensure;
use idempotent_actix::{
    Attempt, Idempotency, Job, KeyState, Lookup, Outcome, Refusal, RefusalCode, Task, idempotent,
    testing::TestStore,
};
use idempotent_tests::{app::Server, jobs::summary, new_key, pause};

use super::{LONG, double, durable_redis, once_held, state};

type Echo = web::Data<Task<String, String>>;

async fn echo(_: Attempt, text: String) -> anyhow::Result<String> {
    Ok(text)
}

/// Its input differs on each attempt, as a time or a trace id does.
#[post("/traced")]
#[idempotent]
async fn traced(attempt: Attempt, task: Echo) -> Result<HttpResponse> {
    let (key, trace) = (attempt.derived_key("checkout"), new_key());
    task.submit(&key, &trace).await?;
    Ok(HttpResponse::Accepted().json((key, trace)))
}

#[post("/twice")]
#[idempotent]
async fn twice(attempt: Attempt, task: Echo) -> Result<HttpResponse> {
    for item in ["lamp", "lamp", "desk"] {
        task.submit(attempt.derived_key("ship"), &item.to_owned()).await?;
    }
    Ok(HttpResponse::Accepted().finish())
}

#[post("/passes-on")]
#[idempotent]
async fn passes_on(task: Echo) -> Result<HttpResponse> {
    task.submit("taken", &new_key()).await?;
    Ok(HttpResponse::Accepted().finish())
}

#[derive(Debug)]
struct ShopError(Refusal);

impl fmt::Display for ShopError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl ResponseError for ShopError {
    fn error_response(&self) -> HttpResponse {
        self.0.error_response()
    }
}

#[post("/own-error")]
#[idempotent]
async fn own_error(task: Echo) -> Result<HttpResponse, ShopError> {
    task.submit("taken", &new_key()).await.map_err(ShopError)?;
    Ok(HttpResponse::Accepted().finish())
}

#[post("/nested-job")]
#[idempotent]
async fn nested_job(idempotency: web::Data<Idempotency>) -> Result<HttpResponse> {
    let job = Job::new("mail", "taken").fingerprint(new_key());
    match idempotency.run(job, async |_| anyhow::Ok(())).await {
        Outcome::Refused(refusal) => Err(refusal.into()),
        _ => Ok(HttpResponse::Accepted().finish()),
    }
}

#[post("/handles-it")]
#[idempotent]
async fn handles_it(task: Echo) -> HttpResponse {
    let refusal = task.submit("taken", &new_key()).await.err();
    HttpResponse::Ok().json(refusal.map(|it| it.code().as_str()))
}

#[post("/unprotected")]
async fn unprotected(task: Echo) -> Result<HttpResponse> {
    task.submit("taken", &new_key()).await?;
    Ok(HttpResponse::Accepted().finish())
}

/// It only submits, and has a task and a job under the key `taken`.
async fn shop(store: &TestStore) -> Server {
    let idempotency = Idempotency::new(store.clone());
    let task = Echo::new(idempotency.task("echo", echo).concurrency(0).start());
    task.submit("taken", &new_key()).await.unwrap();
    let mail = idempotency.run(Job::new("mail", "taken").fingerprint(0), async |_| anyhow::Ok(()));
    assert_eq!(summary(&mail.await), "ran");
    let data = web::Data::new(idempotency.clone());
    Server::start(idempotency, move |app| {
        app.app_data(task.clone()).app_data(data.clone());
        app.service((traced, twice, passes_on, own_error, nested_job, handles_it, unprotected));
    })
}

#[tokio::test]
async fn a_handler_that_died_after_submit_is_retried_and_its_first_input_wins() {
    let store = TestStore::new();
    let server = shop(&store).await;
    store.abandon_next_attempt();
    let first = server.keyed("/traced", "k").await.is("202").json();
    let retry = server.keyed("/traced", "k").await.is("202").json();
    assert!(first[0] == retry[0] && first[1] != retry[1]);
    let task = Idempotency::new(store).task("echo", echo).start();
    assert_eq!(task.wait(&first[0], LONG).await.unwrap().as_deref(), first[1].as_str());
}

/// Submits its attempt's number under keys that are or contain a derived key. Its first attempt fails.
async fn submit_numbers(
    child: &Task<u32, u32>,
    derived: String,
    number: u32,
) -> anyhow::Result<Vec<Option<u32>>> {
    let mut results = Vec::new();
    for key in [
        serde_json::json!(derived),
        format!("order-{derived}-1").into(),
        serde_json::json!([7, derived]),
    ] {
        child.submit(&key, &number).await?;
        results.push(child.wait(&key, LONG).await?);
    }
    ensure!(number > 1, "the first attempt fails");
    Ok(results)
}

#[tokio::test]
async fn the_first_input_wins_in_a_job() {
    let engine = idempotent_core::Engine::new(TestStore::new());
    let child = engine.task("child", async |_, number: u32| anyhow::Ok(number)).start();
    let run = || {
        engine.run(Job::new("parent", 1), async |attempt| {
            child.submit(attempt.derived_key("child"), &attempt.number()).await?;
            ensure!(attempt.number() > 1, "the first attempt fails");
            Ok(child.wait(attempt.derived_key("child"), LONG).await?)
        })
    };
    assert_eq!(summary(&run().await), "failed");
    let retry = run().await;
    assert!(matches!(retry, idempotent_core::Outcome::Ran(Some(1))), "{retry:?}");
}

#[tokio::test]
async fn the_first_input_wins_in_a_task_under_any_key_that_contains_a_derived_one() {
    let idempotency = Idempotency::memory();
    let child = idempotency.task("child", double).start();
    let work = async move |attempt: Attempt, _: ()| {
        submit_numbers(&child, attempt.derived_key("child"), attempt.number()).await
    };
    let parent = idempotency.task("parent", work).attempts(1).start();
    parent.submit(1, &()).await.unwrap();
    let entry = once_held(&idempotency, "parent", 1).await;
    assert_eq!(entry.last_error(), Some("the first attempt fails"));
    assert!(idempotency.release(&entry.lookup()).await.unwrap());
    assert_eq!(super::end_of(&idempotency, "parent", 1).await, KeyState::Succeeded);
    assert_eq!(parent.wait(1, LONG).await.unwrap(), Some(vec![Some(2); 3]));
}

#[tokio::test]
async fn two_inputs_under_one_derived_key_in_one_attempt_are_the_services_fault() {
    let server = shop(&TestStore::new()).await;
    for _ in 0..2 {
        server.keyed("/twice", "k").await.is("500 not-configured");
    }
}

#[tokio::test]
async fn a_protected_route_never_blames_its_client_for_a_key_that_the_service_chose() {
    let (server, mut answers) = (shop(&TestStore::new()).await, Vec::new());
    for path in ["/passes-on", "/own-error", "/nested-job"] {
        answers.push(server.keyed(path, "k").await.summary());
    }
    assert_eq!(answers, ["500 not-configured"; 3]);
}

#[tokio::test]
async fn the_code_and_an_unprotected_route_still_see_a_mismatch() {
    let server = shop(&TestStore::new()).await;
    assert_eq!(server.keyed("/handles-it", "k").await.is("200").json(), "request-mismatch");
    server.keyed("/unprotected", "k").await.is("422 request-mismatch");
    server.post("/traced").key("k").json("1").send().await.is("202");
    server.post("/traced?other").key("k").json("2").send().await.is("422 request-mismatch");
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn a_task_that_was_resolved_before_its_first_attempt_stays_resolved() {
    let redis = durable_redis().await;
    let idempotency = redis.idempotency();
    let submitter = idempotency.task("double", double).concurrency(0).start();
    submitter.submit(1, &1).await.unwrap();
    let lookup = Lookup::new("double", 1);
    assert!(idempotency.resolve(&lookup, HttpResponse::Ok().json(77)).await.unwrap());
    let taker = redis.idempotency().task("double", double).start();
    for task in [&submitter, &submitter, &taker, &taker] {
        task.submit(1, &1).await.unwrap();
        assert_eq!(state(&idempotency, "double", 1).await, Some(KeyState::Succeeded));
        pause(50).await;
        assert_eq!(task.wait(1, Duration::ZERO).await.unwrap(), Some(77));
    }
    assert_eq!(taker.submit(1, &2).await.unwrap_err().code(), RefusalCode::RequestMismatch);
}
