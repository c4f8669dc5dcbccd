//! The dashboard's pages and its guards.

mod answers;
mod meanwhile;
mod spreadsheets;
mod truth;
mod typing;

use actix_web::{HttpRequest, web};
use idempotent_actix::{Dashboard, Idempotency, Job, OnUnknown, testing::TestStore};
use idempotent_tests::{
    app::Server,
    browser::{Browser, ENTER},
    client::{Call, Reply},
    jobs::guid,
    logs::Logs,
};

use crate::admin::settling::{fail, listed, serve};

const PATH: &str = "/admin/keys";

fn staff(request: &HttpRequest) -> Option<String> {
    (!request.headers().contains_key("stranger")).then(|| "<Support>".to_owned())
}

/// A store, a service on it, and another server with only the dashboard.
fn start() -> (Idempotency, Server, Server) {
    start_on(Idempotency::memory())
}

fn start_on(idempotency: Idempotency) -> (Idempotency, Server, Server) {
    let own = idempotency.clone();
    let dashboard = Server::bare(true, move |app| {
        app.service(web::scope("/admin").service(
            Dashboard::new("/keys", own.clone(), staff).reference("POST /recover/{user}", "charge"),
        ));
    });
    (idempotency.clone(), serve(&idempotency), dashboard)
}

pub fn encoded(fields: &[(&str, &str)]) -> String {
    let mut url = reqwest::Url::parse("http://test").unwrap();
    url.query_pairs_mut().extend_pairs(fields);
    url.query().unwrap().to_owned()
}

async fn page(dashboard: &Server, query: &[(&str, &str)]) -> Reply {
    let reply = dashboard.get(&format!("{PATH}?{}", encoded(query))).send().await;
    assert_eq!(reply.header("cache-control"), Some("no-store"));
    assert!(!reply.text().contains("secret"), "a stored response is shown: {}", reply.text());
    reply
}

fn rows(page: &Reply) -> usize {
    page.text().matches("data-name=\"Key\"").count()
}

/// The form of a confirmation page, ready to be sent.
async fn confirm(dashboard: &Server, action: &str, name: &str, body: &str) -> Call {
    let page = page(dashboard, &[("view", action), ("name", name)]).await.is("200");
    dashboard.post(PATH).body(FORM, filled_in(&page.text(), body))
}

pub const FORM: &str = "application/x-www-form-urlencoded";

/// What a confirmation page sends but for its token, with `body` as the response.
pub fn filled_in(page: &str, body: &str) -> String {
    let hidden = page
        .split("<input type=\"hidden\" name=\"")
        .skip(1)
        .map(|rest| (after(&format!(">{rest}"), ">"), after(rest, "value=\"")));
    let hidden = Vec::from_iter(hidden);
    let mut fields = Vec::from_iter(
        hidden.iter().map(|(name, value)| (&**name, &**value)).filter(|it| it.0 != "token"),
    );
    let typed = [
        ("status", "201"),
        ("content_type", "application/json"),
        ("body", body),
        ("why", "I asked"),
    ];
    fields.extend(typed.into_iter().filter(|typed| hidden.iter().all(|it| it.0 != typed.0)));
    encoded(&fields)
}

/// The attribute's value or the element's text that follows `start`.
pub fn after(page: &str, start: &str) -> String {
    let rest = page.split_once(start).expect(start).1;
    rest.split(['"', '<'])
        .next()
        .unwrap()
        .replace("&#34;", "\"")
        .replace("&#39;", "'")
        .replace("&#38;", "&")
}

#[tokio::test]
async fn the_list_has_the_oldest_first_with_counts_filters_and_pages() {
    let (_, service, dashboard) = start();
    service.keyed("/hold/7", "finished").await.is("201");
    for path in [PATH, "/admin/keys/"] {
        assert!(dashboard.get(path).send().await.is("200").text().contains("All is well"));
    }
    fail(&service, "/recover/ada", "oldest").await;
    for key in 0..30 {
        fail(&service, "/hold/7", &guid(key)).await;
    }
    let _running = service.raw("/hold/7", "still-running", "Attempt-End: never\r\n").await.unwrap();
    service.runs.reaches(33).await;
    let first = page(&dashboard, &[]).await;
    let text = first.text();
    for count in ["Held <b>31</b>", "Running <b>1</b>", "POST /hold/{user} <b>30</b>"] {
        assert!(text.contains(count), "{count}");
    }
    assert!(text.find("<code>oldest").unwrap() < text.find(&guid(10)).unwrap());
    assert_eq!(rows(&first), 25);
    for (query, count) in [
        (("page", "2"), 6),
        (("page", "999"), 6),
        (("running", "true"), 1),
        (("operation", "POST /recover/{user}"), 1),
    ] {
        assert_eq!(rows(&page(&dashboard, &[query]).await), count, "{query:?}");
    }
}

#[tokio::test]
async fn a_search_takes_what_support_has_as_people_type_it() {
    let (idempotency, service, dashboard) = start();
    let key = "1817d553-4e2f-4d26-ac45-c9bc3fd54646";
    service.keyed("/hold/7", key).await.is("201");
    service.keyed("/recover/7", "order-a").await.is("201");
    fail(&service, "/recover/Ada", "Held-1").await;
    let name = listed(&idempotency).await[0].name().to_owned();
    for (key, caller, found) in [
        (key, "7", 1),
        (&format!(" {} ", key.to_uppercase()), " \"7\" ", 1),
        (&format!("{{{key}}}"), "7", 1),
        ("ORDER-A", "7", 1),
        ("held-1", "", 1),
        ("\"HELD-1\"", "ada", 1),
        (&format!(" record={name} "), "", 1),
        (key, "8", 0),
        ("held-1", "bo", 0),
        ("\0 <é>", "[", 0),
    ] {
        let query = [("view", "search"), ("key", key), ("caller", caller)];
        assert_eq!(rows(&page(&dashboard, &query).await.is("200")), found, "{query:?}");
    }
}

#[tokio::test]
async fn a_record_shows_its_steps_and_derived_key_and_a_users_text_stays_text() {
    let (idempotency, service, dashboard) = start();
    let failed = fail(&service, "/recover/%3Cimg%20src=x%3E", "'><script>").await.json();
    let entry = listed(&idempotency).await.remove(0);
    let place = |view| [("view", view), ("name", entry.name())];
    let record = page(&dashboard, &place("record")).await.is("200").text();
    assert!(record.contains("<li>reserve</li>") && record.contains(failed[0].as_str().unwrap()));
    let labelled = [("view", "record"), ("name", entry.name()), ("label", "<b>")];
    assert!(page(&dashboard, &labelled).await.text().contains(&entry.derived_key("<b>").unwrap()));
    let typed = |view| [("view", view), ("key", "'><script>"), ("caller", "<img src=x>")];
    for query in [
        &[][..],
        &place("record"),
        &place("resolve"),
        &place("release"),
        &typed("search"),
        &typed("erase"),
    ] {
        let text = page(&dashboard, query).await.is("200").text();
        assert!(text.contains("img src=x"), "{query:?}");
        assert!(["<script", "<img", "<Support"].iter().all(|tag| !text.contains(tag)), "{query:?}");
    }
    page(&dashboard, &[("view", "record"), ("name", "idem:GvYpKVwezFpEZbuOwz5cRA")])
        .await
        .is("404");
    page(&dashboard, &[("view", "record"), ("name", "nonsense")]).await.is("400");
    page(&dashboard, &[("view", "nonsense")]).await.is("400");
}

#[tokio::test]
async fn only_staff_act_and_only_by_a_post_from_this_site() {
    let (idempotency, service, dashboard) = start();
    fail(&service, "/hold/7", "held-key").await;
    let name = listed(&idempotency).await[0].name().to_owned();
    let refused = dashboard.get(PATH).header("stranger", "").send().await.is("403");
    assert!(!refused.text().contains("held-key"));
    for (header, value) in [
        ("stranger", ""),
        ("Sec-Fetch-Site", "cross-site"),
        ("Sec-Fetch-Site", "same-site"),
        ("Origin", "https://other.example"),
        ("Origin", "null"),
        ("Referer", "https://other.example/admin/keys"),
    ] {
        confirm(&dashboard, "release", &name, "")
            .await
            .header(header, value)
            .send()
            .await
            .is("403");
    }
    page(&dashboard, &[("view", "release"), ("action", "release"), ("name", &name)])
        .await
        .is("200");
    service.keyed("/hold/7", "held-key").await.is("409 outcome-unknown");
    let own = format!("http://{}", dashboard.address);
    confirm(&dashboard, "release", &name, "").await.header("Origin", own).send().await.is("303");
    service.keyed("/hold/7", "held-key").await.is("201");
}

#[tokio::test]
async fn whoever_is_second_is_told_so_and_changes_nothing() {
    let (idempotency, service, dashboard) = start();
    fail(&service, "/hold/7", "k").await;
    let name = listed(&idempotency).await[0].name().to_owned();
    let stale = confirm(&dashboard, "release", &name, "").await;
    confirm(&dashboard, "release", &name, "").await.send().await.is("303");
    fail(&service, "/hold/7", "k").await;
    assert!(stale.send().await.is("409").text().contains("is now held"));

    let late = confirm(&dashboard, "resolve", &name, "2").await;
    let malformed = confirm(&dashboard, "resolve", &name, "{").await.send().await.is("400");
    assert!(malformed.text().contains("not valid JSON"));
    confirm(&dashboard, "resolve", &name, "1").await.send().await.is("303");
    late.send().await.is("409");
    assert_eq!(service.keyed("/hold/7", "k").await.is("201 replay").text(), "1");
}

#[tokio::test]
async fn a_store_that_is_down_or_cannot_list_gets_a_page_that_says_so() {
    let closed = format!("127.0.0.1:{}", idempotent_tests::process::free_port());
    let (.., dashboard) = start_on(Idempotency::redis(closed).unwrap());
    for query in
        [&[][..], &[("view", "search"), ("key", "k")], &[("view", "erase"), ("caller", "7")]]
    {
        assert!(page(&dashboard, query).await.is("503").text().contains("store is not answering"));
    }
    let (_, service, dashboard) =
        start_on(Idempotency::new(idempotent_tests::faulty::Faulty::default()));
    fail(&service, "/hold/7", "k").await;
    for query in [&[][..], &[("view", "tasks")], &[("view", "erase"), ("caller", "7")]] {
        let text = page(&dashboard, query).await.is("501").text();
        let main = text.split_once("<main").unwrap().1;
        assert!(
            main.contains("Search for a key") && !main.contains('`') && !main.contains("<button"),
            "{main}"
        );
    }
    assert_eq!(
        rows(&page(&dashboard, &[("view", "search"), ("key", "k"), ("caller", "7")]).await),
        1
    );
}

#[actix_web::test]
async fn an_action_is_logged_with_the_name_of_who_took_it() {
    use actix_web::{App, test};
    let (idempotency, logs) = (Idempotency::new(TestStore::new()), Logs::capture());
    let job = Job::new("mail", 1).caller(7).on_unknown(OnUnknown::Hold);
    let _ = idempotency.run(job, async |_| anyhow::Ok(1)).await;
    let app = test::init_service(App::new().service(Dashboard::new("/", idempotency, staff))).await;
    let erase =
        test::TestRequest::post().set_form([("action", "erase"), ("caller", "7"), ("once", "a")]);
    assert_eq!(test::call_service(&app, erase.to_request()).await.status(), 303);
    assert!(
        logs.text().contains("staff=\"<Support>\" action=\"erase\" records=1"),
        "{}",
        logs.text()
    );
}

#[tokio::test]
#[ignore = "needs Chromium: use tests/run"]
async fn in_chromium_a_key_is_settled_and_erased_by_keyboard_on_a_phone() {
    let (_, service, dashboard) = start();
    fail(&service, "/hold/7", &guid(1)).await;
    let browser = Browser::start(360, 740).await;
    let follow = async |selector, text| {
        browser.tab_to(selector).await;
        // The next page may have the same heading.
        browser.value("document.querySelector('h1').remove()").await;
        browser.press(ENTER).await;
        browser.shows(text).await;
        assert_eq!(browser.value("document.documentElement.scrollWidth").await, 360, "{text}");
        let least =
            "Math.min(...[...document.querySelectorAll('a, button')].map(it => it.offsetHeight))";
        assert!(browser.value(least).await.as_u64() >= Some(44), "a link is too small: {text}");
        assert_eq!(browser.value("performance.getEntriesByType('resource').length").await, 0);
    };
    browser.open(&format!("http://{}{PATH}", dashboard.address)).await;
    follow(".tabs a", "Unfinished keys").await;
    follow("td a", "Was the work done?").await;
    follow("#resolve", "The next retry will get this response").await;
    browser.tab_to("textarea").await;
    browser.press("[1]").await;
    follow("form button", "Resolved by <Support>").await;
    assert_eq!(service.keyed("/hold/7", &guid(1)).await.is("200 replay").text(), "[1]");
    follow("a[href='?']", "All is well").await;
    follow("a[href='?view=history']", "POST /hold/{user}").await;
    follow("a[href='?view=tasks']", "No task is waiting").await;
    follow("a[href='?view=erase']", "Erase a caller").await;
    browser.tab_to("input[name=caller]").await;
    browser.press("7").await;
    follow("form button", "A retry of finished work will get 410").await;
    follow("button.danger", "Erased the results of 1 record of the number 7.").await;
    service.keyed("/hold/7", &guid(1)).await.is("410 response-unavailable");
}
