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
    dashboard::{FORM, after, filled_in},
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
        list_has(&servers[0], "Needs a person <b>40</b>").await;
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
        let browser = Browser::start(1180, 620).await;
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
        browser.click("form button").await;
        browser.shows(if receipt.is_some() { "Resolved." } else { "Released." }).await;
    }

    async fn settle_the_oldest_without_a_browser(&self) {
        let client = &self.servers[0].client;
        let open =
            async |link: &str| client.get(&format!("/idempotency{link}")).send().await.text();
        let record = open(&after(&open("").await, r#""Key"><a href=""#)).await;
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
