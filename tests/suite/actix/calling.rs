//! Calling another protected service.

use std::time::Duration;

use actix_web::{HttpResponse, ResponseError, Result, http::StatusCode, post, web};
use idempotent_actix::{
    Attempt, Database, Disposition, Idempotency, Job, Lookup, Outcome, Task,
    client::{Answer, Call, Called},
    idempotent,
};
use idempotent_tests::{
    app::{Runs, Server},
    new_key,
    process::{Service, free_port},
    proxy::Proxy,
    receipts::orders,
    redis::Redis,
};
use sqlx::SqlitePool;

/// Each run answers with the next status in its path, and then with the last.
#[post("/answers/{statuses}")]
#[idempotent]
async fn answers(runs: Runs, statuses: web::Path<String>) -> HttpResponse {
    let status = statuses.split(',').take(runs.add()).last().unwrap();
    let mut response = HttpResponse::build(StatusCode::from_bytes(status.as_bytes()).unwrap());
    response.insert_header(("Location", "/nowhere")).body("answer")
}

#[post("/held")]
#[idempotent(on_unknown = "hold")]
async fn held() -> HttpResponse {
    HttpResponse::BadGateway().finish()
}

#[post("/held-with-400")]
#[idempotent]
async fn held_with_400(attempt: Attempt) -> HttpResponse {
    attempt.overrule(Disposition::Hold);
    HttpResponse::BadRequest().finish()
}

#[post("/undone")]
#[idempotent]
async fn undone(attempt: Attempt, runs: Runs) -> Result<HttpResponse> {
    attempt.step("reserve", async { Result::<_>::Ok(()) }).await?;
    Ok(if runs.add() == 1 { HttpResponse::BadGateway() } else { HttpResponse::PaymentRequired() }
        .finish())
}

fn callee() -> Server {
    Server::in_memory(|app| _ = app.service((answers, held, held_with_400, undone)))
}

fn summary(called: &Called) -> String {
    match called {
        Called::Done(answer) => format!("done {}", answer.status()),
        Called::Declined(answer) => format!("declined {}", answer.status()),
        Called::Unknown(unknown) => {
            format!("unknown {}", unknown.answer().map_or(0, Answer::status))
        }
    }
}

fn awc_post(url: &str) -> awc::ClientRequest {
    awc::Client::builder().disable_redirects().finish().post(url)
}

#[actix_web::test]
async fn a_call_ends_in_done_declined_or_unknown_through_each_client() {
    for (path, expected) in [
        ("/answers/201", "done 201"),
        ("/answers/303", "done 303"),
        ("/answers/503,429,201", "done 201"),
        ("/answers/402", "declined 402"),
        ("/answers/429,402", "declined 402"),
        ("/undone", "declined 402"),
        // The first run may have paid the seller, and the second says only that it will not.
        ("/answers/502,409", "unknown 409"),
        ("/held", "unknown 409"),
        ("/held-with-400", "unknown 409"),
        ("/answers/404", "declined 404"),
        ("/no-such-route", "unknown 404"),
    ] {
        let [one, two, three] = [(); 3].map(|()| callee());
        let by_hand = async |key: &str| {
            let reply = three.post(path).key(key).try_send().await?;
            reqwest::Result::Ok(Answer::new(reply.status, &reply.headers, reply.body))
        };
        let (one, two, three) = tokio::join!(
            Call::first(new_key()).send(one.post(path).0),
            Call::first(new_key()).send_awc(awc_post(&format!("http://{}{path}", two.address)), ""),
            Call::first(new_key()).send_with(by_hand),
        );
        assert_eq!([&one, &two, &three].map(summary), [expected; 3], "{path}");
    }
}

/// Charges, and then passes on a refusal of its task.
#[post("/cut-short/{how}")]
#[idempotent]
async fn cut_short(
    attempt: Attempt,
    how: web::Path<String>,
    idempotency: web::Data<Idempotency>,
    ship: web::Data<Task<String, ()>>,
) -> Result<HttpResponse> {
    attempt.step("charge", async { Result::<_>::Ok(()) }).await?;
    match how.as_str() {
        "too-large" => ship.submit(1, &"x".repeat(300_000)).await?,
        "key-invalid" => ship.submit("", &String::new()).await?,
        "stopped" => {
            ship.submit(2, &String::new()).await?;
            idempotency.stop(&Lookup::new("ship", 2)).await?;
            ship.wait(2, Duration::ZERO).await?;
        }
        _ => panic!("after the charge"),
    }
    Ok(HttpResponse::Created().finish())
}

#[tokio::test]
async fn work_that_was_cut_short_is_never_a_no() {
    let idempotency = web::Data::new(Idempotency::memory());
    let ship = idempotency.task("ship", async |_, _: String| anyhow::Ok(())).concurrency(0);
    let ship = web::Data::new(ship.start());
    let server = Server::bare(true, move |app| {
        app.app_data(idempotency.clone()).app_data(ship.clone()).service(cut_short);
    });
    let mut seen = Vec::new();
    for how in ["too-large", "key-invalid", "stopped", "panics"] {
        let post = || server.post(&format!("/cut-short/{how}"));
        let called = Call::first(new_key()).within(Duration::from_secs(1)).send(post().0).await;
        let as_form = post().header("Accept", "text/html,application/xhtml+xml");
        let page = as_form.key(&new_key()).send().await;
        assert!(!page.text().contains("Nothing was sent"), "{page:?}");
        let outcome = page.header("idempotent-outcome").unwrap_or("no header");
        seen.push(format!("{} {} {outcome}", matches!(called, Called::Unknown(_)), page.status));
    }
    assert_eq!(seen, [413, 400, 410, 500].map(|status| format!("true {status} unknown")));
}

#[tokio::test]
async fn a_refusal_in_a_services_own_words_is_neither_a_no_nor_a_yes() {
    for status in [StatusCode::BAD_REQUEST, StatusCode::OK] {
        let idempotency = Idempotency::memory().on_refusal(move |_, _| HttpResponse::new(status));
        let server = Server::start(idempotency, |app| _ = app.service(held));
        server.keyed("/held", "k").await.is("502");
        let called = Call::first("k").within(Duration::from_secs(1)).send(server.post("/held").0);
        assert!(matches!(called.await, Called::Unknown(_)), "{status}");
        let without_key = server.post("/held").send().await;
        assert_eq!(without_key.header("idempotent-outcome"), Some("declined"));
    }
}

#[tokio::test]
async fn a_refusal_that_a_handlers_own_error_renders_holds_the_key() {
    #[post("/wrapped")]
    #[idempotent(on_unknown = "hold")]
    async fn wrapped(ship: web::Data<Task<String, ()>>) -> HttpResponse {
        ship.submit("", &String::new()).await.unwrap_err().error_response()
    }
    let idempotency = Idempotency::memory();
    let ship =
        web::Data::new(idempotency.task("ship", async |_, _: String| anyhow::Ok(())).start());
    let server =
        Server::start(idempotency, move |app| _ = app.app_data(ship.clone()).service(wrapped));
    let first = server.keyed("/wrapped", "k").await.is("400 key-invalid");
    assert_eq!(first.header("idempotent-outcome"), Some("unknown"));
    server.keyed("/wrapped", "k").await.is("409 outcome-unknown");
}

#[tokio::test]
async fn a_success_that_frees_its_key_is_a_no() {
    #[post("/freed")]
    #[idempotent]
    async fn freed(attempt: Attempt) -> &'static str {
        attempt.overrule(Disposition::Free);
        "declined"
    }
    let server = Server::in_memory(|app| _ = app.service(freed));
    assert_eq!(summary(&Call::first("k").send(server.post("/freed").0).await), "declined 200");
}

#[tokio::test]
async fn a_followed_redirect_and_a_service_that_stays_away_are_unknown() {
    let (server, follows) = (callee(), reqwest::Client::builder().no_proxy().build().unwrap());
    let call = || Call::first(new_key()).within(Duration::from_secs(1));
    let followed =
        call().send(follows.post(format!("http://{}/answers/303", server.address))).await;
    assert!(matches!(followed, Called::Unknown(it) if it.to_string().contains("redirect")));
    let away = call().send(follows.post(format!("http://127.0.0.1:{}/?secret", free_port()))).await;
    assert!(matches!(away, Called::Unknown(it) if !it.to_string().contains("secret")));
}

#[actix_web::test]
async fn a_4xx_is_a_no_only_in_the_attempt_that_first_sent_the_key() {
    let (server, idempotency) = (callee(), Idempotency::memory());
    let mut seen = Vec::new();
    for attempt in 1..=3 {
        let request = server.post("/answers/401").0;
        let work = async move |own: Attempt| {
            if attempt == 1 {
                return Err("it failed before the call".to_owned());
            }
            Err::<(), _>(summary(&Call::of(&own, "pay").send(request).await))
        };
        let Outcome::Failed(how) = idempotency.run(Job::new("sale", 1), work).await else {
            panic!()
        };
        seen.push(how);
    }
    assert_eq!(seen[1..], ["declined 401", "unknown 401"]);
}

#[actix_web::test]
#[ignore = "needs Redis: use tests/run"]
async fn a_callee_that_is_killed_after_its_work_is_done_once() {
    let (redis, folder) = (Redis::start().await, tempfile::TempDir::new().unwrap());
    let url = format!("sqlite://{}/shop.sqlite?mode=rwc", folder.path().display());
    let environment = [("REDIS_URL", &*redis.url()), ("DATABASE_URL", &url)];
    let start = || Service::start(env!("CARGO_BIN_EXE_order_service"), &environment);
    let survivor = start().await;
    let database = Database::new(SqlitePool::connect(&url).await.unwrap());
    for key in ["by-reqwest", "by-awc"] {
        let mut doomed = start().await;
        let balancer = Proxy::to(doomed.client.address.port()).await;
        let (url, stop) = (
            format!("http://127.0.0.1:{}/orders", balancer.port),
            ("attempt-stop", "after-commit"),
        );
        let call = async {
            if key == "by-awc" {
                return Call::first(key).send_awc(awc_post(&url).insert_header(stop), "").await;
            }
            let client = reqwest::Client::builder().no_proxy().build().unwrap();
            Call::first(key).send(client.post(&url).header(stop.0, stop.1)).await
        };
        let kill = async {
            doomed.process.says("stopped at").await;
            balancer.redirect(survivor.client.address.port());
            doomed.process.kill();
        };
        let (Called::Done(answer), ()) = tokio::join!(call, kill) else {
            panic!("{key} is not done")
        };
        assert_eq!(orders(&database, key).await, [String::from_utf8_lossy(answer.body())]);
    }
}

#[actix_web::test]
async fn a_redirect_that_awc_follows_is_never_a_no_and_a_call_can_be_repeated_in_one_attempt() {
    let server = callee();
    let request = awc::Client::new().post(format!("http://{}/answers/303", server.address));
    assert_eq!(summary(&Call::first(new_key()).send_awc(request, "").await), "unknown 404");

    let requests = [(); 2].map(|()| server.post("/answers/201").0);
    let twice = async move |attempt: Attempt| {
        for request in requests {
            assert_eq!(summary(&Call::of(&attempt, "pay").send(request).await), "done 201");
        }
        Ok::<_, String>(())
    };
    assert!(matches!(
        Idempotency::memory().run(Job::new("sale", 1), twice).await,
        Outcome::Ran(())
    ));
}
