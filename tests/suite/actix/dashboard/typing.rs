//! What a browser makes of what staff paste, correct and filter.

use idempotent_tests::{postgres::Postgres, redis::Redis};

use super::{truth::text, *};

struct Shift {
    browser: Browser,
    service: Server,
    dashboard: Server,
}

impl Shift {
    async fn go(&self, query: &str) {
        self.browser.open(&format!("http://{}{PATH}{query}", self.dashboard.address)).await;
    }

    async fn settle_in_bulk(&self) {
        let Self { browser, service, dashboard } = self;
        for key in ["charged", "uncharged", "damaged", "ticked"] {
            fail(service, "/hold/7", key).await;
        }
        let csv = text(dashboard, &[("view", "export")]).await;
        let mark = |key| {
            let line = csv.lines().find(|line| line.contains(&format!("\"{key}\""))).unwrap();
            &line[1..58]
        };

        self.go("").await;
        browser.follow("#paste-results", "Keep each body on one line").await;
        browser
            .paste("textarea", &format!("{}\t201\t{{\"total\": \"9 €\"}}\n", mark("charged")))
            .await;
        browser.follow("form button", "Will get 201").await;
        browser.follow("button.danger", "Resolved 1 of 1").await;
        let replay = service.keyed("/hold/7", "charged").await.is("201 replay");
        assert_eq!(replay.text(), r#"{"total": "9 €"}"#);

        browser.follow("#back", "Unfinished keys").await;
        browser.follow("#paste", "or only their first column").await;
        let (whole, cut) = (mark("uncharged"), &mark("damaged")[..40]);
        let lines = format!("{cut}\n{whole}\t27\" monitor\tend-{}\n", &whole[..16]);
        browser.paste("textarea", &lines).await;
        browser.follow("form button", "Release 1 of 2 keys?").await;
        browser.fill("[name=why]", "not in the provider's list").await;
        browser.follow("button.danger", "Released 1 of 2").await;
        assert!(browser.text("tbody tr").await.contains("is damaged"));
        service.keyed("/hold/7", "uncharged").await.is("201");
        service.keyed("/hold/7", "damaged").await.is("409 outcome-unknown");

        browser.follow("#back", "Unfinished keys").await;
        browser.follow("#all", "Select none").await;
        browser.follow("#review", "Release 2 keys?").await;
        browser.fill("[name=why]", "asked by phone").await;
        browser.follow("button.danger", "Released 2 of 2").await;
        browser.follow("#back", "All is well").await;
    }

    async fn find_who_released(&self) {
        let browser = &self.browser;
        self.go("?view=search").await;
        browser.fill("[name=key]", "TICKED").await;
        browser.fill("[name=caller]", "7").await;
        browser.follow("form button", "This key's history").await;
        let line = browser.text("h2 + .card tbody").await;
        assert!(line.contains("<Support>") && line.contains("asked by phone"), "{line}");

        self.go("?view=history").await;
        let lines = async || browser.value("document.querySelectorAll('tbody tr').length").await;
        assert_eq!(lines().await, 4);
        browser.fill("[name=text]", "nobody").await;
        browser.follow("form button", "None for this filter").await;
        browser.fill("[name=text]", "PROVIDER'S").await;
        browser.follow("form button", "not in the provider's list").await;
        assert_eq!(lines().await, 1);
    }

    async fn erase_after_a_slip(&self) {
        let Self { browser, service, .. } = self;
        for caller in ["6006", "6007"] {
            service.keyed(&format!("/hold/{caller}"), "k").await.is("201");
        }
        self.go("?view=erase").await;
        browser.fill("[name=caller]", "6006").await;
        browser.follow("form button", "Erase the records of 6006").await;
        let field = "document.querySelector('[name=caller]:not([type=hidden])') != null";
        assert_eq!(browser.value(field).await, false, "a preview has a caller to correct");
        browser.follow("#another", "Show what it has").await;
        browser.fill("[name=caller]", "6007").await;
        browser.follow("form button", "Erase the records of 6007").await;
        browser.follow("button.danger", "Erased the results of 1 record of the number 6007.").await;
        service.keyed("/hold/6006", "k").await.is("201 replay");
        service.keyed("/hold/6007", "k").await.is("410 response-unavailable");
    }
}

async fn a_shift_on(idempotency: Idempotency) {
    let (_, service, dashboard) = start_on(idempotency);
    let shift = Shift { browser: Browser::start(1280, 900).await, service, dashboard };
    shift.settle_in_bulk().await;
    shift.find_who_released().await;
    shift.erase_after_a_slip().await;
}

#[tokio::test]
#[ignore = "needs Redis and Chromium: use tests/run"]
async fn in_chromium_staff_paste_search_and_erase_on_redis() {
    let redis = Redis::start().await;
    a_shift_on(redis.idempotency()).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL and Chromium: use tests/run"]
async fn in_chromium_staff_paste_search_and_erase_on_postgres() {
    let postgres = Postgres::start().await;
    a_shift_on(Idempotency::new(postgres.store(4).await)).await;
}
