//! The questions that staff have: how bad it is, what became of an order, and who did what.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use actix_web::{HttpResponse, Result, post};
use futures::TryStreamExt;
use idempotent_actix::{Attempt, EventKind, KeyState, Lookup, RefusalCode, Task, idempotent};
use idempotent_tests::{postgres::Postgres, redis::Redis, until};

use super::{
    truth::{open, send, text},
    *,
};
use crate::tasks::waits::{DAY, test_service};

const LONG: Duration = Duration::from_secs(60);

/// Its input says what it does after its charge.
async fn order(attempt: Attempt, then: String) -> anyhow::Result<()> {
    let step = |name| attempt.step(name, async { anyhow::Ok(()) });
    step("charge").await?;
    match &*then {
        "waits" if attempt.signal::<()>("paid", 14 * DAY).await?.is_none() => step("refund").await,
        _ => step("ship").await,
    }
}

/// Each fails until its next try, which is an hour away.
async fn turned_away(attempt: Attempt, provider: &AtomicBool) -> anyhow::Result<()> {
    if !provider.load(SeqCst) {
        attempt.retry_after(Duration::from_secs(3600));
        anyhow::bail!("the provider answered 503 Service Unavailable, and asks for patience");
    }
    Ok(())
}

async fn in_an_outage(idempotency: Idempotency) {
    let provider = Arc::new(AtomicBool::new(false));
    let declare = |name| {
        let provider = provider.clone();
        idempotency
            .task(name, async move |attempt, (): ()| turned_away(attempt, &provider).await)
            .start()
    };
    let (payouts, mails, orders) =
        (declare("payout"), declare("mail"), idempotency.task("order", order).start());
    payouts.note("Invoice 2026-117").submit_all((0..30).map(|key| (guid(key), ()))).await.unwrap();
    mails.submit_all([("first", ()), ("second", ())]).await.unwrap();
    orders.submit("pending", &"waits".into()).await.unwrap();
    let (.., dashboard) = start_on(idempotency.clone());
    until("all have failed", async || text(&dashboard, &[]).await.contains("32 tasks are failing"))
        .await;

    let browser = Browser::start(1280, 900).await;
    let go = async |query: &str| {
        browser.open(&format!("http://{}{PATH}{query}", dashboard.address)).await
    };
    go("").await;
    assert!(!browser.text("main").await.contains("All is well"));
    browser.follow("#failing", "the signal paid").await;
    let counts = browser.text("#counts tbody").await;
    let counts = Vec::from_iter(counts.split_whitespace()).join(" ");
    assert_eq!(counts, "mail Retrying 2 payout Retrying 30 order Sleeping the signal paid 1");
    let is_whole = "[...document.querySelectorAll('#tasks td')].every(cell => [...cell.childNodes].every(text => \
        text.nodeType != 3 || [...text.data.matchAll(/\\w+/g)].every(word => { const range = new Range(); \
        range.setStart(text, word.index); range.setEnd(text, word.index + word[0].length); \
        return range.getClientRects().length == 1 })) && cell.getBoundingClientRect().right <= 1280)";
    assert_eq!(browser.value(is_whole).await, true, "a word is broken");

    provider.store(true, SeqCst);
    go("?view=tasks&operation=payout").await;
    browser.follow("#retry", "30 tasks were brought forward").await;
    for key in 0..30 {
        assert_eq!(payouts.wait(guid(key), LONG).await.unwrap(), Some(()));
    }
    go("?view=record&operation=mail&key=first").await;
    browser.follow("#retry", "Retried by <Support>").await;
    assert_eq!(mails.wait("first", LONG).await.unwrap(), Some(()));

    go("?view=record&operation=mail&key=second").await;
    browser.follow("#stop", "nothing is undone").await;
    browser.fill("[name=why]", "the customer asked").await;
    browser.follow("button.danger", "Stopped by <Support>").await;
    assert_eq!(browser.text("h1").await, "Task Stopped");
    assert_eq!(mails.wait("second", LONG).await.unwrap_err().code(), RefusalCode::Stopped);
    go("").await;
    browser.shows("All is well").await;
}

#[tokio::test]
#[ignore = "needs Redis and Chromium: use tests/run"]
async fn in_chromium_failing_tasks_are_counted_retried_and_stopped_on_redis() {
    let redis = Redis::with("appendonly yes").await;
    in_an_outage(redis.idempotency()).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL and Chromium: use tests/run"]
async fn in_chromium_failing_tasks_are_counted_retried_and_stopped_on_postgres() {
    let postgres = Postgres::start().await;
    in_an_outage(Idempotency::new(postgres.store(4).await)).await;
}

#[tokio::test]
async fn the_api_stops_only_a_task_and_hurries_only_one_that_has_failed() {
    let (_, idempotency) = test_service();
    let orders = idempotency.task("order", order).start();
    orders.submit(1, &"waits".into()).await.unwrap();
    idempotency.run_due_tasks().await.unwrap();
    let lookup = Lookup::new("order", 1);
    assert!(!idempotency.retry_now(&lookup).await.unwrap());
    assert_eq!(
        [idempotency.stop(&lookup).await.unwrap(), idempotency.stop(&lookup).await.unwrap()],
        [true, false]
    );
    orders.submit(1, &"waits".into()).await.unwrap();
    let status = idempotency.status(&lookup).await.unwrap().unwrap();
    assert_eq!((status.state, status.steps), (KeyState::Stopped, vec!["charge".into()]));
    assert_eq!(idempotency.result::<()>(&lookup).await.unwrap_err().code(), RefusalCode::Stopped);
    assert_eq!(orders.send(1, "paid", &()).await.unwrap(), idempotent_actix::Sent::TooLate);
    let history: Vec<_> = idempotency.history().map_ok(|it| it.kind).try_collect().await.unwrap();
    assert_eq!(history, [EventKind::Stop]);

    fail(&serve(&idempotency), "/hold/7", "k").await;
    let key = Lookup::new("POST /hold/{user}", "k").caller(7);
    assert_eq!(idempotency.stop(&key).await.unwrap_err().code(), RefusalCode::NotConfigured);
}

#[tokio::test]
async fn a_customers_key_leads_to_the_steps_of_its_task_for_as_long_as_that_is_kept() {
    #[post("/orders")]
    #[idempotent(caller = 7)]
    async fn place(
        attempt: Attempt,
        task: web::Data<Task<String, ()>>,
        then: String,
    ) -> Result<HttpResponse> {
        task.caller(7).submit(attempt.derived_key("order"), &then).await?;
        Ok(HttpResponse::Accepted().finish())
    }
    let (store, idempotency) = test_service();
    let task = web::Data::new(idempotency.task("order", order).start());
    let (.., dashboard) = start_on(idempotency.clone());
    let shop = Server::start(idempotency.clone(), move |app| {
        _ = app.app_data(task.clone()).service(place)
    });
    shop.post("/orders").key("order-1").body("text/plain", "waits").send().await.is("202");
    idempotency.finish_tasks(&store).await.unwrap();
    let search =
        async || page(&dashboard, &[("view", "search"), ("key", "order-1"), ("caller", "7")]).await;
    let found = search().await.text();
    assert!(found.contains("data-name=\"Last step\">refund"), "{found}");
    let link = after(found.split_once("<tbody>").unwrap().1, "<a href=\"");
    let record = open(&dashboard, &link).await.text();
    assert!(
        record.contains("<li>charge</li><li>paid (did not come)</li><li>refund</li>"),
        "{record}"
    );

    assert_eq!(idempotency.erase(7).await.unwrap().erased, 1);
    let erased = open(&dashboard, &link).await.text();
    assert!(erased.contains("Its caller was erased") && !erased.contains("refund"), "{erased}");
    store.advance(DAY);
    assert!(search().await.text().contains("Check the caller, and the letter case"));
}

#[tokio::test]
async fn a_release_needs_a_reason_and_a_search_or_a_filter_finds_it() {
    let (idempotency, service, dashboard) = start();
    for key in ["released", "resolved"] {
        fail(&service, "/hold/7", key).await;
    }
    let lookup = Lookup::new("POST /hold/{user}", "resolved").caller(7);
    assert!(
        idempotency
            .acting_as("Bo", "=1+1")
            .resolve(&lookup, HttpResponse::Ok().finish())
            .await
            .unwrap()
    );
    let name = listed(&idempotency).await[0].name().to_owned();
    let form = filled_in(&text(&dashboard, &[("view", "release"), ("name", &name)]).await, "");
    assert!(
        send(&dashboard, &form.replace("I+asked", "+"))
            .await
            .is("400")
            .text()
            .contains("needs a reason")
    );
    send(&dashboard, &form).await.is("200");

    let found = text(&dashboard, &[("view", "search"), ("key", "RELEASED"), ("caller", "7")]).await;
    assert!(found.contains("I asked") && !found.contains("=1+1"), "{found}");
    for (filter, lines) in [
        (("only", "released"), 1),
        (("text", " bo"), 1),
        (("text", "/hold/"), 2),
        (("text", "x y"), 0),
    ] {
        let history = text(&dashboard, &[("view", "history"), filter]).await;
        assert_eq!(history.matches("data-name=\"Who\"").count(), lines, "{filter:?}");
        assert_eq!(
            text(&dashboard, &[("view", "history-export"), filter]).await.lines().count(),
            1 + lines
        );
    }
    assert!(text(&dashboard, &[("view", "history-export")]).await.contains("\"'=1+1\""));
}

#[tokio::test]
async fn the_last_attempts_time_is_shown_and_a_young_one_warns() {
    let (store, idempotency) = test_service();
    let (_, service, dashboard) = start_on(idempotency.clone());
    fail(&service, "/hold/7", "k").await;
    let name = listed(&idempotency).await[0].name().to_owned();
    let check = async |time: &str, is_young: bool| {
        for (view, warning) in
            [("list", "Recent"), ("record", "on its way"), ("release", "on its way")]
        {
            let page = text(&dashboard, &[("view", view), ("name", &name)]).await;
            let shown = page.rsplit_once("Last attempt").unwrap().1;
            assert!(
                shown[..120].contains(time) && page.contains(warning) == is_young,
                "{view}: {page}"
            );
        }
        assert_eq!(
            text(&dashboard, &[("view", "export")]).await.contains("tried just now"),
            is_young
        );
    };
    store.advance(Duration::from_secs(16 * 60));
    check("16 min ago", false).await;
    assert!(idempotency.release(&Lookup::record(&name)).await.unwrap());
    fail(&service, "/hold/7", "k").await;
    check(" s ago", true).await;
}

#[tokio::test]
async fn an_erasure_is_of_the_caller_that_was_previewed_and_reads_it_as_a_search_does() {
    let (_, service, dashboard) = start();
    for caller in ["ada", "ADA", "6006", "6007"] {
        service.keyed(&format!("/recover/{caller}"), "k").await.is("201");
    }
    let preview = async |typed| text(&dashboard, &[("view", "erase"), ("caller", typed)]).await;
    let page = preview("6006").await;
    assert!(
        page.contains("Erase the records of &#34;6006") && !page.contains("<input name=\"caller\""),
        "{page}"
    );
    send(&dashboard, "action=erase&caller=%226007%22").await.is("400");

    let page = preview("Ada").await;
    let form = filled_in(page.split("method=\"post\"").nth(1).unwrap(), "");
    let report = send(&dashboard, &form).await.text();
    let notice = report.split_once("class=\"notice held\"").unwrap().1.replace("&#34;", "");
    assert!(
        notice.contains("1 record of the text ada") && notice.contains(">the text ADA<"),
        "{report}"
    );
    let again = send(&dashboard, &form.replace("once=", "once=x")).await.text();
    assert!(again.contains("Nothing was erased") && !again.contains("notice succeeded"), "{again}");
    let nobody = preview("bo").await;
    assert!(nobody.contains("No record of bo") && !nobody.contains("class=\"danger\""), "{nobody}");
    for (caller, answer) in
        [("ada", "410 response-unavailable"), ("ADA", "201 replay"), ("6007", "201 replay")]
    {
        service.keyed(&format!("/recover/{caller}"), "k").await.is(answer);
    }
}
