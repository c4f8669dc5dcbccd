//! Forty payments are killed in mid-flight in the `payments` example. Their clients never return.

use actix_web::{HttpResponse, web};
use futures::future::join_all;
use idempotent_tests::{
    app::{Runs, Server},
    browser::Browser,
    client::Call,
    jobs::guid,
    postgres::Postgres,
    process::Service,
    proxy::Proxy,
    redis::Redis,
    until,
};
use serde_json::{Value, json};

use crate::{
    actix::dashboard::{FORM, after, encoded, filled_in},
    start_example,
};

const PAYMENTS: u32 = 40;
/// The others are on their way to the provider when the service is killed, and never arrive.
const CHARGED: u32 = 30;
const AT_ONCE: &str = "/reconcile?min_age_seconds=0";

struct Scene {
    provider: Service,
    servers: [Service; 2],
}

fn pay(server: &Service, number: u32) -> Call {
    let card = if number < CHARGED { "silent" } else { "good" };
    let call = server.client.post("/api/payments").key(&key(number));
    let call = call.header("Authorization", format!("Bearer user-{}.1", 1000 + number * 37));
    call.json(format!(r#"{{"cents":500,"card":"{card}"}}"#))
}

fn key(number: u32) -> String {
    format!("{:08x}{}", number.wrapping_add(1).wrapping_mul(2_654_435_761), &guid(number)[8..])
}

async fn charges(provider: &Service) -> u32 {
    provider.client.get("/provider/count").send().await.text().parse().unwrap()
}

async fn list_has(server: &Service, text: &str) {
    let list = async || server.client.get("/idempotency").send().await.text();
    until(text, async || list().await.contains(text)).await;
}

impl Scene {
    async fn after_a_kill(store: &str) -> Self {
        let provider = start_example("payments", &[]).await;
        let proxy = Proxy::to(provider.client.address.port()).await;
        let start = async |port| {
            let url = format!("http://127.0.0.1:{port}/provider");
            start_example("payments", &[("STORE_URL", store), ("PROVIDER_URL", &url)]).await
        };
        let mut killed = start(proxy.port).await;
        let send = |number| tokio::spawn(pay(&killed, number).try_send());
        let mut clients = Vec::from_iter((0..CHARGED).map(send));
        until("the provider charges", async || charges(&provider).await == CHARGED).await;
        proxy.set_stalled(true);
        clients.extend((CHARGED..PAYMENTS).map(send));
        list_has(&killed, "Running <b>40</b>").await;
        killed.process.kill();
        assert!(join_all(clients).await.into_iter().all(|client| client.unwrap().is_err()));

        let port = provider.client.address.port();
        let servers = [start(port).await, start(port).await];
        list_has(&servers[0], "Held <b>40</b>").await;
        Self { provider, servers }
    }

    async fn settle_by_two_reconcilers(self) {
        let reconcile = async |server: &Service| server.client.post(AT_ONCE).send().await.json();
        let counts = join_all(self.servers.iter().map(reconcile)).await;
        let total = |name| counts.iter().map(|it: &Value| it[name].as_u64().unwrap()).sum::<u64>();
        assert_eq!(
            [total("resolved"), total("released")],
            [CHARGED, PAYMENTS - CHARGED].map(u64::from)
        );
        self.each_card_is_charged_once().await;
    }

    /// A browser is slow, so it settles only the first, which was charged, and the last.
    async fn settle_at_the_dashboard(self) {
        let browser = Browser::start(1180, 660).await;
        self.settle_the_oldest_in(&browser, "resolve").await;
        for _ in 2..PAYMENTS {
            self.settle_the_oldest_without_a_browser().await;
        }
        self.settle_the_oldest_in(&browser, "release").await;
        self.each_card_is_charged_once().await;
    }

    /// The provider's receipt, if it made the charge.
    async fn receipt(&self, derived_key: &str) -> Option<String> {
        let found = self.provider.client.get(&format!("/provider/charges/{derived_key}"));
        Some(found.send().await).filter(|found| found.status == 200).map(|found| found.text())
    }

    async fn settle_the_oldest_in(&self, browser: &Browser, action: &str) {
        browser.open(&format!("http://{}/idempotency", self.servers[0].client.address)).await;
        if let ("resolve", Ok(file)) = (action, std::env::var("SCREENSHOT")) {
            std::fs::write(file, browser.screenshot().await).unwrap();
        }
        browser.click("td a").await;
        browser.shows("Ask the provider").await;
        let receipt = self.receipt(&browser.text("#derived-key").await).await;
        assert_eq!(receipt.is_some(), action == "resolve");
        browser.click(&format!("#{action}")).await;
        browser.shows("The next retry will").await;
        if let Some(receipt) = &receipt {
            browser.fill("[name=status]", "201").await;
            browser.fill("textarea", receipt).await;
        }
        browser.fill("[name=why]", "the provider's answer").await;
        browser.click("form button").await;
        browser.shows(if receipt.is_some() { "Resolved by" } else { "Released by" }).await;
    }

    async fn settle_the_oldest_without_a_browser(&self) {
        let client = &self.servers[0].client;
        let open =
            async |link: &str| client.get(&format!("/idempotency{link}")).send().await.text();
        let list = open("").await;
        let record = open(&after(list.split_once("<tbody>").unwrap().1, r#"<a href=""#)).await;
        let receipt = self.receipt(&after(&record, r#"id="derived-key">"#)).await;
        let action = if receipt.is_some() { "resolve" } else { "release" };
        let page = open(&after(&record, &format!(r#"id="{action}" href=""#))).await;
        let form = filled_in(&page, &receipt.unwrap_or_default());
        let sent = client.post("/idempotency").header("Sec-Fetch-Site", "same-origin");
        let done = sent.body(FORM, form).send().await;
        assert!(done.status < 400, "{done:?}");
    }

    async fn each_card_is_charged_once(self) {
        list_has(&self.servers[1], "All is well").await;
        assert_eq!(charges(&self.provider).await, CHARGED);
        let mut receipts = std::collections::HashSet::new();
        for number in 0..PAYMENTS {
            let expected = if number < CHARGED { "201 replay" } else { "201" };
            let receipt = pay(&self.servers[1], number).send().await.is(expected).json();
            assert!(receipts.insert(receipt["charge"].as_str().unwrap().to_owned()));
        }
        assert_eq!(charges(&self.provider).await, PAYMENTS);
    }
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn two_reconcilers_settle_them_on_redis() {
    let redis = Redis::start().await;
    Scene::after_a_kill(&redis.url()).await.settle_by_two_reconcilers().await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn two_reconcilers_settle_them_on_postgres() {
    let postgres = Postgres::start().await;
    Scene::after_a_kill(&postgres.url()).await.settle_by_two_reconcilers().await;
}

#[tokio::test]
#[ignore = "needs Redis and Chromium: use tests/run"]
async fn in_chromium_a_person_settles_them_on_redis() {
    let redis = Redis::start().await;
    Scene::after_a_kill(&redis.url()).await.settle_at_the_dashboard().await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL and Chromium: use tests/run"]
async fn in_chromium_a_person_settles_them_on_postgres() {
    let postgres = Postgres::start().await;
    Scene::after_a_kill(&postgres.url()).await.settle_at_the_dashboard().await;
}

#[tokio::test]
async fn the_reconciler_leaves_young_payments_alone_and_goes_on_after_a_failed_lookup() {
    let provider = Server::bare(true, |app| {
        let find = async |lookups: Runs| match lookups.add() {
            1 => HttpResponse::InternalServerError().finish(),
            _ => HttpResponse::NotFound().finish(),
        };
        let charge = web::resource("/charges/{reference}");
        app.service(charge.get(find).post(HttpResponse::GatewayTimeout));
    });
    let url = format!("http://{}", provider.address);
    let service = start_example("payments", &[("PROVIDER_URL", &url)]).await;
    for number in 0..3 {
        pay(&service, number).send().await.is("502");
    }
    for (path, released, left) in [("/reconcile", 0, 3), (AT_ONCE, 2, 1), (AT_ONCE, 1, 0)] {
        let counts = service.client.post(path).send().await.is("200").json();
        assert_eq!(counts, json!({ "resolved": 0, "released": released, "left": left }));
    }

    // However old its first attempt is, the second has only just been sent.
    for _ in 0..2 {
        pay(&service, 3).send().await.is("502");
    }
    let counts = service.client.post(AT_ONCE).send().await.json();
    assert_eq!(counts, json!({ "resolved": 0, "released": 0, "left": 1 }));
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn a_backlog_is_exported_sorted_and_settled_with_no_walk() {
    let redis = Redis::start().await;
    let service = start_example("payments", &[("STORE_URL", &redis.url())]).await;
    let (client, records) = (&service.client, idempotent_tests::scale("RECORDS", 5000).to_string());
    let pay = |number: u32, card: &str| {
        let call =
            client.post("/api/payments").key(&key(number)).header("Authorization", "Bearer ada.1");
        call.json(format!(r#"{{"cents":{number},"card":"{card}"}}"#)).send()
    };
    list_has(&service, "All is well").await;
    pay(999, "good").await.is("201");
    let copy = "local v = redis.call('GET', ARGV[1]) for i = 1, ARGV[2] do \
                redis.call('SET', 'idem:' .. redis.sha1hex(i):sub(1, 21) .. 'A', v, 'EX', 3600) end";
    redis.query::<()>(&["EVAL", copy, "0", &redis.keys().await[0], &records]).await;
    redis.run("ACL SETUSER default -scan").await;
    let card = |number| if number % 3 == 0 { "answer-lost" } else { "request-lost" };
    for number in 0..300 {
        pay(number, card(number)).await.is("502");
    }

    let open =
        async |link: &str| client.get(&format!("/idempotency{link}")).send().await.is("200").text();
    let post = |form: String| client.post("/idempotency").body(FORM, form).send();
    let (csv, mut uncharged) = (open("?view=export").await, String::new());
    assert_eq!(csv.lines().count(), 301);
    for line in csv.lines().skip(1) {
        let cells = Vec::from_iter(line.trim_matches('"').split("\",\""));
        assert!(cells[5].ends_with(" cents"), "{line}");
        let found = client.get(&format!("/provider/charges/{}", cells[11])).send().await;
        if found.status == 200 {
            let page = open(&format!("?view=resolve&name={}&outcome={}", cells[1], cells[0])).await;
            post(filled_in(&page, &found.text())).await.is("303");
        } else {
            uncharged += &format!("{line}\r\n");
        }
    }
    let review = post(encoded(&[("action", "review"), ("outcome", &uncharged)])).await;
    let review = open(review.header("location").unwrap()).await;
    let released = post(filled_in(&review, "")).await.is("303");
    assert!(open(released.header("location").unwrap()).await.contains("Released 200 of 200"));
    list_has(&service, "All is well").await;
    for number in 0..300 {
        match number % 3 {
            0 => pay(number, card(number)).await.is("201 replay"),
            _ => pay(number, "good").await.is("201"),
        };
    }
    assert_eq!(charges(&service).await, 301);
}
