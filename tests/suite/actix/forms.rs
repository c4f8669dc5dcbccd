//! Pages with forms, flash messages and redirects.

use actix_web::{
    App, HttpResponse, Responder, Result,
    cookie::Key,
    dev::Service,
    http::StatusCode,
    post,
    test::{TestRequest, call_service, init_service},
    web::{self, Redirect},
};
use actix_web_flash_messages::{FlashMessage, FlashMessagesFramework, storage::CookieMessageStore};
use futures::future::select;
use idempotent_actix::{
    Attempt, Disposition, Idempotency, IdempotencyFilter, KeepRunning, Transaction, idempotent,
};
use idempotent_tests::{
    app::{Runs, Server},
    browser::Browser,
    client::Reply,
    logs::Logs,
    postgres::Postgres,
    until,
};

use crate::start_example;

const FROM_A_BROWSER: &str = "text/html,application/xhtml+xml,application/xml;q=0.9,*/*;q=0.8";

fn flash() -> FlashMessagesFramework {
    FlashMessagesFramework::builder(CookieMessageStore::builder(Key::from(&[7; 64])).build())
        .build()
}

fn has_message(reply: &Reply) -> bool {
    reply.header("set-cookie").is_some_and(|cookie| cookie.contains("Accepted"))
}

async fn accept(body: String) -> HttpResponse {
    match &*body {
        "bad" => HttpResponse::BadRequest().finish(),
        _ => HttpResponse::SeeOther().insert_header(("Location", "/")).finish(),
    }
}

#[tokio::test]
async fn on_success_gives_the_first_response_and_each_replay_a_message() {
    #[post("/attribute")]
    #[idempotent(on_success = |_, _| FlashMessage::info("Accepted").send())]
    async fn with_attribute(body: String) -> HttpResponse {
        accept(body).await
    }
    let server = Server::in_memory(|app| {
        let filter =
            IdempotencyFilter::new().on_success(|_, _| FlashMessage::info("Accepted").send());
        let pages = web::scope("")
            .service(with_attribute)
            .route("/filter", web::post().to(accept).wrap(filter));
        app.service(pages.wrap(flash()));
    });
    for path in ["/attribute", "/filter"] {
        for (body, summary) in
            [("bad", "400"), ("a", "303"), ("a", "303 replay"), ("b", "422 request-mismatch")]
        {
            let reply =
                server.post(path).key("k").body("text/plain", body).send().await.is(summary);
            assert_eq!(has_message(&reply), reply.status == 303, "{path} {reply:?}");
        }
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn a_commit_that_fails_gets_no_message() {
    #[post("/publish")]
    #[idempotent(on_success = |_, _| FlashMessage::info("Accepted").send())]
    async fn publish(mut transaction: Transaction) -> Result<impl Responder> {
        let _ = sqlx::query("SELECT 1 / 0").execute(transaction.connection().await?).await;
        Ok(Redirect::to("/").see_other())
    }
    let postgres = Postgres::start().await;
    let idempotency = Idempotency::new(postgres.store(2).await);
    let server = Server::start(idempotency, |app| {
        _ = app.service(web::scope("").service(publish).wrap(flash()))
    });
    assert!(!has_message(&server.keyed("/publish", "k").await.is("500 not-configured")));
}

#[post("/late")]
#[idempotent(on_unknown = "hold")]
async fn uses_a_task_local(runs: Runs) -> HttpResponse {
    runs.add_and_wait().await;
    FlashMessage::info("Accepted").send();
    accept(String::new()).await
}

#[tokio::test]
async fn after_a_reset_a_handler_keeps_its_middlewares_task_local() {
    let server = Server::in_memory(|app| {
        app.service(web::scope("").service(uses_a_task_local).wrap(flash()).wrap(KeepRunning));
    });
    let raw = server.raw("/late", "k", "Content-Length: 0\r\n").await.unwrap();
    server.runs.reaches(1).await;
    raw.reset();
    server.runs.sees_requests_end(1).await;
    server.runs.open_gate();
    server.keyed("/late", "k").await.is("303 replay");
}

#[actix_web::test]
async fn without_that_line_the_log_names_it() {
    let (logs, runs) = (Logs::capture(), Runs::default());
    let app = App::new().app_data(Idempotency::memory()).app_data(runs.clone());
    let app = init_service(app.service(uses_a_task_local).wrap(flash())).await;
    let request =
        || TestRequest::post().uri("/late").insert_header(("Idempotency-Key", "k")).to_request();
    drop(select(Box::pin(app.call(request())), Box::pin(runs.reaches(1))).await);
    runs.open_gate();
    until("it has panicked", async || logs.text().contains("add `.wrap(KeepRunning)`")).await;
    assert_eq!(call_service(&app, request()).await.status(), 409);
}

#[tokio::test]
async fn a_browser_gets_a_refusal_as_a_page_and_other_clients_as_json() {
    let server = Server::in_memory(crate::basic_routes);
    let send = async |accept| server.post("/orders").header("Accept", accept).send().await;
    let page = send(FROM_A_BROWSER).await.is("400");
    assert_eq!(page.header("content-type"), Some("text/html; charset=utf-8"));
    assert!(page.text().contains("<h1>This form is incomplete</h1>"), "{page:?}");
    for accept in ["*/*", "application/json", "text/html, image/gif, image/jpeg, *; q=.2"] {
        send(accept).await.is("400 key-missing");
    }
}

#[tokio::test]
#[ignore = "needs Chromium: use tests/run"]
async fn the_tickets_example_makes_one_order_in_chromium() {
    let folder = tempfile::TempDir::new().unwrap();
    let file = folder.path().join("tickets.sqlite").display().to_string();
    let mut service = start_example("tickets", &[("DATABASE_FILE", &file)]).await;
    let browser = Browser::start(1280, 800).await;
    let has_one_order = async || {
        browser.shows("Thank you for your order.").await;
        assert!(browser.text("main").await.contains("Your orders: 1"));
    };
    let go = async |script: &str| {
        browser.value(&format!("(document.querySelector('main').remove(), {script})")).await;
    };
    let shows_the_form = || until("the form shows", async || browser.text("button").await == "Buy");
    let back = async || {
        browser.value("history.back()").await;
        shows_the_form().await;
    };
    browser.open(&format!("http://{}/", service.client.address)).await;
    browser.click("a").await;
    shows_the_form().await;
    let form = browser.value("location.pathname").await;
    let click = "document.querySelector('button').click()";
    browser
        .value(&format!(
            "({click}, setTimeout(() => {click}, 100), setTimeout(() => {click}, 200))"
        ))
        .await;
    has_one_order().await;

    go("location.reload()").await;
    browser.shows("Your orders: 1").await;
    back().await;
    go("location.reload()").await;
    shows_the_form().await;
    assert_eq!(browser.value("location.pathname").await, form);
    browser.click("button").await;
    has_one_order().await;

    back().await;
    browser.fill("input", "3").await;
    browser.click("button").await;
    browser.shows("already sent, with other details").await;

    // Its keys were in memory, so only the database knows this one now.
    service.process.kill();
    let service = start_example("tickets", &[("DATABASE_FILE", &file)]).await;
    browser.open(&format!("http://{}{}", service.client.address, form.as_str().unwrap())).await;
    browser.click("button").await;
    has_one_order().await;
}

#[tokio::test]
async fn a_form_that_is_sent_back_and_a_redirect_that_is_judged_a_failure_get_no_message() {
    #[post("/publish")]
    #[idempotent(on_success = |_, _| FlashMessage::info("Accepted").send())]
    async fn publish(attempt: Attempt, body: String) -> Result<HttpResponse> {
        let mut response = accept(String::new()).await;
        if body == "empty" {
            attempt.overrule(Disposition::Free);
        } else {
            attempt.step("reserve", async { Result::<_>::Ok(()) }).await?;
            response.extensions_mut().insert(StatusCode::PAYMENT_REQUIRED);
        }
        Ok(response)
    }
    let judged = Idempotency::memory()
        .judge_by(|response| response.extensions().get().copied().unwrap_or(response.status()));
    let server =
        Server::start(judged, |app| _ = app.service(web::scope("").service(publish).wrap(flash())));
    for (body, summary) in [("empty", "303"), ("unpaid", "303"), ("unpaid", "303 replay")] {
        let reply = server.post("/publish").key("k").body("text/plain", body).send().await;
        assert!(!has_message(&reply.is(summary)), "{body}");
    }
}
