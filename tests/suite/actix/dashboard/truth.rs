//! Each page says only what has happened, and each action applies only to what was shown.

use std::{
    process::Command,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use actix_web::{HttpResponse, post, web};
use futures::TryStreamExt;
use idempotent_actix::{
    Attempt, EventKind, IdempotencyFilter, Lookup, MemoryStore, Task, idempotent,
};
use idempotent_tests::{
    process::{Process, free_port},
    proxy::Proxy,
    redis::Redis,
    shards::Twemproxy,
    until,
};

use super::*;

pub(super) async fn text(dashboard: &Server, query: &[(&str, &str)]) -> String {
    page(dashboard, query).await.text()
}

pub(super) async fn open(dashboard: &Server, link: &str) -> Reply {
    dashboard.get(&format!("{PATH}{link}")).send().await
}

/// Sends a form, and follows it to its page.
pub(super) async fn send(dashboard: &Server, form: &str) -> Reply {
    let reply = dashboard.post(PATH).body(FORM, form).send().await;
    match reply.header("location") {
        Some(link) => open(dashboard, link).await,
        None => reply,
    }
}

async fn only_name(idempotency: &Idempotency) -> String {
    listed(idempotency).await.remove(0).name().to_owned()
}

#[tokio::test]
async fn a_link_on_a_records_page_is_for_the_outcome_that_it_showed() {
    let (idempotency, service, dashboard) = start();
    for (path, retries) in [("/recover/ada", "asks the route's"), ("/invoice/7", "gets 409")] {
        fail(&service, path, "k").await;
        let name = only_name(&idempotency).await;
        let record = text(&dashboard, &[("view", "record"), ("name", &name)]).await;
        assert!(record.contains(retries), "{record}");
        assert_eq!(record.contains("derived-key"), path == "/recover/ada", "only a declared label");
        assert!(idempotency.acting_as("Bo", "").release(&Lookup::record(&name)).await.unwrap());
        fail(&service, path, "k").await;
        let stale =
            open(&dashboard, &after(&record, "id=\"release\" href=\"")).await.is("409").text();
        assert!(stale.contains("is now held") && stale.contains("Released by Bo"), "{stale}");
        assert!(idempotency.forget(&Lookup::record(&name)).await.unwrap());
    }
}

#[tokio::test]
async fn a_second_click_gets_the_first_ones_page_and_no_address_makes_a_banner() {
    let store = TestStore::new();
    let (idempotency, service, dashboard) = start_on(Idempotency::new(store.clone()));
    for (action, banner) in [("release", "Released by"), ("resolve", "Resolved by")] {
        fail(&service, "/hold/7", action).await;
        let name = only_name(&idempotency).await;
        let form = filled_in(&text(&dashboard, &[("view", action), ("name", &name)]).await, "1");
        let (first, second) = tokio::join!(send(&dashboard, &form), send(&dashboard, &form));
        for reply in [first, second, send(&dashboard, &form).await] {
            assert!(reply.is("200").text().contains(&format!("status\">{banner}")));
        }
        if action == "release" {
            let done = dashboard.post(PATH).body(FORM, &form).send().await.is("303");
            fail(&service, "/hold/7", action).await;
            assert!(
                !open(&dashboard, done.header("location").unwrap())
                    .await
                    .text()
                    .contains("role=\"status")
            );
            idempotency.forget(&Lookup::record(&name)).await.unwrap();
        }
    }
    let history: Vec<_> = idempotency.history().try_collect().await.unwrap();
    let shown =
        Vec::from_iter(history.iter().map(|it| (it.kind, &*it.who, &*it.why, it.is_confirmed)));
    let by_staff = |kind| (kind, "<Support>", "I asked", true);
    assert_eq!(
        shown,
        [
            by_staff(EventKind::Resolve),
            (EventKind::Forget, "", "", true),
            by_staff(EventKind::Release)
        ]
    );
    assert_eq!(text(&dashboard, &[("view", "history")]).await.matches("I asked").count(), 2);
    for forged in [("erased", "9"), ("done", "erase"), ("done", &guid(1))] {
        assert!(!text(&dashboard, &[("view", "erase"), forged]).await.contains("role=\"status"));
    }
    store.advance(Duration::from_secs(31 * 24 * 3600));
    assert!(text(&dashboard, &[("view", "history")]).await.contains("Nothing yet"));
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn an_action_whose_reply_was_lost_is_in_the_history_and_a_reload_confirms_it() {
    let redis = Redis::start().await;
    let proxy = Proxy::to(redis.port).await;
    let (_, service, dashboard) = start_on(Idempotency::redis(proxy.url()).unwrap());
    fail(&service, "/hold/7", "k").await;
    let direct = redis.idempotency();
    let page = text(&dashboard, &[("view", "resolve"), ("name", &only_name(&direct).await)]).await;
    let form = filled_in(&page, "\"typed\"");
    proxy.hold_back("typed");
    let failed = send(&dashboard, &form).await.is("503").text();
    assert!(failed.contains("may or may not") && failed.contains("typed"), "{failed}");
    proxy.deliver_held_back();
    until("it lands", async || listed(&direct).await.is_empty()).await;
    assert!(text(&dashboard, &[("view", "history")]).await.contains("Perhaps resolved"));
    assert!(send(&dashboard, &form).await.is("200").text().contains("status\">Resolved by"));
}

#[tokio::test]
async fn the_list_has_only_what_needs_a_person_and_is_not_well_while_work_may_have_died() {
    let (idempotency, service, dashboard) = start();
    fail(&service, "/rerun/7", "reruns").await;
    assert!(text(&dashboard, &[]).await.contains("All is well"));
    let _running = service.raw("/hold/7", "k", "Attempt-End: never\r\n").await.unwrap();
    service.runs.reaches(2).await;
    let list = text(&dashboard, &[]).await;
    assert!(
        list.contains("1 still has its lease")
            && list.contains("Read at")
            && !list.contains("All is well")
    );

    for key in ["a", "b", "c"] {
        fail(&service, if key == "b" { "/hold/8" } else { "/hold/7" }, key).await;
        idempotent_tests::pause(2).await;
    }
    let list = text(&dashboard, &[("caller", " 7")]).await;
    let first =
        open(&dashboard, &after(list.split_once("<tbody>").unwrap().1, "<a href=\"")).await.text();
    assert_eq!(after(&first, "id=\"back\" href=\""), "?view=list&caller=+7");
    let next = open(&dashboard, &after(&first, "id=\"next\" href=\"")).await;
    assert!(
        open(&dashboard, next.header("location").unwrap()).await.text().contains("<code>c</code>")
    );

    let marks = Vec::from_iter(list.split("name=\"outcome\" value=\"").skip(1).map(|it| &it[..57]));
    let review =
        send(&dashboard, &encoded(&[("outcome", marks[0]), ("outcome", marks[1])])).await.text();
    assert!(review.contains("Release 2 keys?"));
    assert!(idempotency.release(&Lookup::new("POST /hold/{user}", "c").caller(7)).await.unwrap());
    fail(&service, "/hold/7", "c").await;
    for _ in 0..2 {
        let result = send(&dashboard, &filled_in(&review, "")).await.text();
        assert!(result.contains("Released 1 of 2") && result.contains("is now held"), "{result}");
    }
    service.keyed("/hold/7", "c").await.is("409 outcome-unknown");
}

#[post("/noted")]
#[idempotent(on_unknown = "hold", caller = ("acme", 42), note = (&*invoice, 500))]
async fn noted(invoice: String) -> HttpResponse {
    if invoice.is_empty() { HttpResponse::Created() } else { HttpResponse::BadGateway() }.finish()
}

fn with_notes(app: &mut web::ServiceConfig) {
    let filter = IdempotencyFilter::new()
        .on_unknown(OnUnknown::Hold)
        .note(|it| it.query_string().to_owned());
    let answer = async |it: HttpRequest| {
        if it.query_string().is_empty() { HttpResponse::Ok() } else { HttpResponse::BadGateway() }
            .finish()
    };
    app.service(noted).route("/filtered", web::post().to(answer).wrap(filter));
}

#[tokio::test]
async fn a_note_is_bounded_and_stays_text_in_a_page_and_a_cell() {
    let (idempotency, _, dashboard) = start();
    let service = Server::start(idempotency.clone(), with_notes);
    service.post("/noted").key("a").body("text/plain", "<b>INV-7").send().await.is("502");
    service.post("/noted").key("b").body("text/plain", "é".repeat(9000)).send().await.is("502");
    service.keyed("/filtered?=SUM(A1),x", "007").await.is("502");
    let notes =
        Vec::from_iter(listed(&idempotency).await.iter().map(|it| it.note().unwrap().to_string()));
    assert_eq!(notes[..2], [r#""=SUM(A1),x""#, r#"["<b>INV-7",500]"#]);
    assert!(notes[2].len() < 530 && notes[2].ends_with("é…\""), "{}", notes[2]);
    let list = text(&dashboard, &[]).await;
    assert!(list.contains("INV-7") && !list.contains("<b>INV"));
    let csv = text(&dashboard, &[("view", "export"), ("label", "pay")]).await;
    let reference = listed(&idempotency).await[0].derived_key("pay").unwrap();
    for cell in [r#""'007","'=SUM(A1),x""#, r#""[""<b>INV-7"",500]""#, "reference:pay", &reference]
    {
        assert!(csv.contains(cell), "{cell} {csv}");
    }
}

#[tokio::test]
async fn an_erasure_shows_each_reading_first_and_then_what_is_left() {
    let (idempotency, service, dashboard) = start();
    service.keyed("/recover/1001", "done").await.is("201");
    for key in ["held", "released"] {
        fail(&service, "/recover/1001", key).await;
    }
    let released = Lookup::new("POST /recover/{user}", "released").caller("1001");
    assert!(idempotency.release(&released).await.unwrap());
    Server::start(idempotency.clone(), with_notes).keyed("/noted", "k").await.is("201");
    let counts = async |typed| {
        let page = text(&dashboard, &[("view", "erase"), ("caller", typed)]).await;
        (Vec::from_iter(page.split("class=\"count\"").skip(1).map(|it| after(it, ">"))), page)
    };
    assert_eq!(counts("acme, 42").await.0, ["1 to erase"]);
    let (shown, page) = counts("1001").await;
    assert_eq!(shown, ["2 to erase, and 2 that have not ended"]);

    let form = filled_in(page.split_once("method=\"post\"").unwrap().1, "");
    let (first, second) = tokio::join!(send(&dashboard, &form), send(&dashboard, &form));
    for report in [first, second] {
        assert!(
            report.text().contains("Erased the results of 2 records of the text")
                && report.text().contains("<code>held")
        );
    }
    service.keyed("/recover/1001", "done").await.is("410 response-unavailable");
    assert_eq!(idempotency.count_held().await.unwrap(), 2, "what was half done is not called done");
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn an_erasure_that_fails_says_how_far_it_got() {
    let redis = Redis::start().await;
    let with_tasks = redis.idempotency();
    with_tasks.task("idle", async |_, (): ()| anyhow::Ok(())).concurrency(0).start();
    let (.., dashboard) = start_on(with_tasks);
    serve(&redis.idempotency()).keyed("/hold/7", "clear").await.is("201");
    serve(&redis.idempotency().encrypt_with("A".repeat(43).parse().unwrap()))
        .keyed("/hold/7", "sealed")
        .await
        .is("201");
    let report = send(&dashboard, "action=erase&caller=7&once=a").await.text();
    assert!(report.contains("of 1 record of") && report.contains("Others may be left"), "{report}");
    assert!(text(&dashboard, &[("view", "history")]).await.contains("Erased in part"));
}

#[tokio::test]
async fn a_search_outlasts_a_restart_and_takes_no_other_key_for_the_typed_one() {
    let store = MemoryStore::new();
    let (idempotency, service, _) = start_on(Idempotency::new(store.clone()));
    let filtered = Server::start(idempotency, with_notes);
    filtered.keyed("/filtered", "order-1").await.is("200");
    fail(&service, "/hold/7", "order-12-3").await;
    let (.., restarted) = start_on(Idempotency::new(store));
    let search =
        async |key| page(&restarted, &[("view", "search"), ("key", key), ("caller", "7")]).await;
    until("it is found", async || search("order-1").await.text().contains("may be any customer"))
        .await;
    assert_eq!([rows(&search("order-12-3").await), rows(&search("order123").await)], [1, 0]);
    assert!(search("declined").await.text().contains("declined with a 4xx leaves none"));
}

#[tokio::test]
#[ignore = "needs twemproxy: use tests/run"]
async fn a_search_behind_twemproxy_finds_a_held_key_without_its_caller() {
    let proxy = Twemproxy::start().await;
    let (_, service, dashboard) =
        start_on(Idempotency::redis(format!("127.0.0.1:{}", proxy.port)).unwrap());
    fail(&service, "/hold/7", "k").await;
    assert_eq!(rows(&page(&dashboard, &[("view", "search"), ("key", "k")]).await), 1);
}

#[tokio::test]
async fn tasks_are_shown_in_each_state_and_take_only_a_result_of_their_type() {
    let (idempotency, _, dashboard) = start();
    let work = async |_: Attempt, waits: bool| match waits {
        true => std::future::pending().await,
        false => Err::<u32, _>("the <bank> is down"),
    };
    let task = idempotency.task("pay", work).attempts(1).concurrency(1).start();
    task.note("INV-1").submit("fails", &false).await.unwrap();
    until("it is held", async || idempotency.count_held().await.unwrap() == 1).await;
    for key in 0..60 {
        task.submit(key, &true).await.unwrap();
    }
    until("one runs", async || text(&dashboard, &[("view", "tasks")]).await.contains("59 due"))
        .await;
    let first = text(&dashboard, &[("view", "tasks")]).await;
    let all =
        first.clone() + &open(&dashboard, &after(&first, "rel=\"next\" href=\"")).await.text();
    let rows = all.split("id=\"tasks\"").skip(1).map(|it| it.split_once("</table>").unwrap().0);
    let all = String::from_iter(rows);
    let count = |text| all.matches(text).count();
    assert_eq!(
        [">Held<", ">Running<", ">Waiting<", "INV-1", "&#60;bank&#62; is down"].map(count),
        [1, 1, 59, 1, 1]
    );

    let page =
        text(&dashboard, &[("view", "resolve"), ("operation", "pay"), ("key", "fails")]).await;
    let refused = send(&dashboard, &filled_in(&page, "[777]")).await.is("400").text();
    assert!(refused.contains("must be a `u32`") && refused.contains("[777]"), "{refused}");
    send(&dashboard, &filled_in(&page, "7")).await.is("200");
    assert_eq!(task.wait("fails", Duration::ZERO).await.unwrap(), Some(7));
}

#[tokio::test]
#[ignore = "needs Chromium and nginx: use tests/run"]
async fn in_chromium_behind_nginx_a_form_outlasts_the_end_of_a_sign_in() {
    let (idempotency, is_signed_in) = (Idempotency::memory(), Arc::new(AtomicBool::new(true)));
    let (service, session) = (serve(&idempotency), is_signed_in.clone());
    let dashboard = Server::bare(true, move |app| {
        let session = session.clone();
        let staff = move |_: &HttpRequest| session.load(SeqCst).then(|| "Ada".to_owned());
        app.service(Dashboard::new(PATH, idempotency.clone(), staff));
    });
    let (folder, port) = (tempfile::tempdir().unwrap(), free_port());
    // A browser sends `Sec-Fetch-Site` to loopback, as it would over HTTPS.
    let settings = format!(
        "daemon off; master_process off; pid pid; events {{}} http {{ access_log off; \
         client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .; \
         server {{ listen 127.0.0.1:{port}; location / {{ proxy_pass http://{}; proxy_set_header Sec-Fetch-Site ''; }} }} }}",
        dashboard.address
    );
    std::fs::write(folder.path().join("nginx.conf"), settings).unwrap();
    let _nginx = Process::start(
        Command::new("nginx").args(["-e", "stderr", "-c", "nginx.conf", "-p"]).arg(folder.path()),
    );
    until("nginx listens", async || std::net::TcpStream::connect(("127.0.0.1", port)).is_ok())
        .await;
    for key in ["first", "second", "third"] {
        fail(&service, "/hold/7", key).await;
        idempotent_tests::pause(2).await;
    }

    let browser = Browser::start(1000, 900).await;
    browser.open(&format!("http://127.0.0.1:{port}{PATH}")).await;
    browser.follow("td a", "Was the work done?").await;
    browser.follow("#resolve", "The next retry will get").await;
    browser.fill("textarea", "[1]").await;
    is_signed_in.store(false, SeqCst);
    browser.follow("form button", "For staff only").await;
    is_signed_in.store(true, SeqCst);
    browser.follow("form button", "Resolved by Ada").await;
    assert_eq!(service.keyed("/hold/7", "first").await.is("200 replay").text(), "[1]");
    browser.follow("#next", "second").await;
    browser.follow("#back", "Unfinished keys").await;
    browser.click("tr:last-child input").await;
    browser.follow("#review", "Release 1 key?").await;
    browser.fill("[name=why]", "not charged").await;
    browser.follow("button.danger", "Released 1 of 1").await;
    browser.follow("#back", "Unfinished keys").await;
    // The second Back comes to where the review was.
    for again in ["history.back()", "location.reload()", "history.back()"] {
        browser.value(&format!("(document.querySelector('main').remove(), {again})")).await;
        browser.shows("Released 1 of 1").await;
    }
    service.keyed("/hold/7", "third").await.is("201");

    let forged = dashboard.post(PATH).header("Sec-Fetch-Site", "same-origin");
    forged.body(FORM, "action=erase&caller=7&is_resent=true").send().await.is("403");
}

#[tokio::test]
async fn a_202_is_not_called_a_success_and_leads_to_its_task() {
    #[post("/orders")]
    #[idempotent(caller = 7)]
    async fn order(attempt: Attempt, task: web::Data<Task<(), u32>>) -> HttpResponse {
        task.caller(7).submit(attempt.derived_key("checkout"), &()).await.unwrap();
        HttpResponse::Accepted().finish()
    }
    let (idempotency, _, dashboard) = start();
    let fails = async |_: Attempt, (): ()| Err::<u32, _>("no");
    let task = web::Data::new(idempotency.task("checkout", fails).attempts(1).start());
    let shared = idempotency.clone();
    let shop = Server::bare(true, move |app| {
        app.app_data(shared.clone()).app_data(task.clone()).service(order);
    });
    shop.keyed("/orders", "k").await.is("202");
    until("it is held", async || idempotency.count_held().await.unwrap() == 1).await;

    let place = [("operation", "POST /orders"), ("key", "k"), ("caller", "7")];
    let record =
        text(&dashboard, &[&place[..], &[("view", "record"), ("label", "checkout")]].concat())
            .await;
    assert!(record.contains(">Accepted<") && !record.contains(">Succeeded<"), "{record}");
    let found = open(&dashboard, &after(&record, "class=\"task\" href=\"")).await.text();
    assert!(found.contains(">Held<"), "{found}");

    let held: Vec<_> = idempotency.held().try_collect().await.unwrap();
    let failure = HttpResponse::InternalServerError().json(1);
    assert!(idempotency.resolve(&held[0].lookup(), failure).await.is_err());
}
