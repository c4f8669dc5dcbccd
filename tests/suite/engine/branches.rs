//! A retry takes the branch that the first attempt took.

use std::{future::pending, time::Duration};

use actix_web::{
    HttpRequest, HttpResponse, Result, error::InternalError, http::StatusCode, post, web,
};
use idempotent_actix::{
    Attempt, Disposition, Idempotency, IdempotencyFilter, Lookup, OnUnknown, idempotent,
    testing::TestStore,
};
use idempotent_tests::{app::Server, client::Reply};
use parking_lot::Mutex;

/// The effects of all attempts, in order.
type Effects = web::Data<Mutex<Vec<&'static str>>>;

struct Shop {
    request: HttpRequest,
    attempt: Attempt,
}

impl Shop {
    /// It fails with the status in the header `attempt-<name>`, or hangs after its effect.
    async fn effect(&self, name: &'static str) -> Result<()> {
        let header = self.request.headers().get(format!("attempt-{name}")).map(|it| it.as_bytes());
        if let Some(Ok(status)) = header.map(StatusCode::from_bytes) {
            tokio::task::yield_now().await;
            return Err(InternalError::new(name, status).into());
        }
        self.request.app_data::<Effects>().unwrap().lock().push(name);
        if header.is_some() { pending().await } else { Ok(()) }
    }

    async fn step(&self, name: &'static str) -> Result<()> {
        self.attempt.step(name, self.effect(name)).await
    }
}

#[post("/{plan}")]
#[idempotent(business_key = request.headers().contains_key("attempt-invoice").then_some(1))]
async fn work(
    plan: web::Path<String>,
    request: HttpRequest,
    attempt: Attempt,
) -> Result<HttpResponse> {
    let shop = Shop { request, attempt };
    match plan.as_str() {
        "fall-back" if shop.step("first").await.is_err() => shop.step("second").await?,
        "fall-back" => {}
        "together" => drop(tokio::try_join!(shop.step("charge"), shop.step("seat"))?),
        "impatient" => match tokio::time::timeout(Duration::ZERO, shop.step("first")).await {
            Ok(Ok(())) => {}
            _ => shop.step("second").await?,
        },
        "twice" if shop.step("first").await.is_err() => {
            shop.attempt.step("first", shop.effect("again")).await?;
            shop.step("second").await?;
        }
        plan => {
            shop.step("charge").await?;
            if let Err(error) = shop.step("ship").await {
                match plan {
                    "plain-refund" => shop.effect("refund").await?,
                    "resume" => shop.attempt.overrule(Disposition::Free),
                    "picky" if error.as_response_error().status_code() != 409 => return Err(error),
                    _ => shop.step("refund").await?,
                }
                return if plan == "pass-on" { Err(error) } else { Ok(declined()) };
            }
        }
    }
    Ok(HttpResponse::Ok().finish())
}

fn declined() -> HttpResponse {
    HttpResponse::PaymentRequired().finish()
}

struct Rig {
    store: TestStore,
    idempotency: Idempotency,
    effects: Effects,
    server: Server,
}

impl Rig {
    fn start(on_unknown: OnUnknown) -> Self {
        let (store, effects) = (TestStore::new(), Effects::default());
        let (idempotency, data) = (Idempotency::new(store.clone()), effects.clone());
        let idempotency = idempotency.on_unknown(on_unknown);
        let server = Server::start(idempotency.clone(), move |app| {
            _ = app.app_data(data.clone()).service(work)
        });
        Self { store, idempotency, effects, server }
    }

    async fn send(&self, path: &str, headers: &[(&str, &str)]) -> Reply {
        let call = self.server.post(path).key("k");
        headers
            .iter()
            .fold(call, |call, (name, value)| call.header(&format!("attempt-{name}"), value))
            .send()
            .await
    }

    async fn release(&self) {
        assert!(self.idempotency.release(&Lookup::new("POST /{plan}", "k")).await.unwrap());
    }

    #[track_caller]
    fn had(&self, effects: &[&str]) {
        assert_eq!(*self.effects.lock(), effects);
    }
}

#[tokio::test]
async fn a_refunded_charge_is_never_shipped() {
    for on_unknown in [OnUnknown::Rerun, OnUnknown::Hold] {
        for path in ["/refund", "/plain-refund"] {
            let rig = Rig::start(on_unknown);
            rig.send(path, &[("ship", "502")]).await.is("402");
            rig.send(path, &[]).await.is("402 replay");
            rig.had(&["charge", "refund"]);
        }
    }
}

#[tokio::test]
async fn nor_after_a_crash_or_a_refund_that_failed() {
    let rig = Rig::start(OnUnknown::Rerun);
    rig.send("/refund", &[("ship", "502"), ("refund", "503")]).await.is("503");
    rig.store.abandon_next_attempt();
    rig.send("/refund", &[]).await.is("402");
    rig.send("/refund", &[]).await.is("402");
    rig.had(&["charge", "refund"]);
}

#[tokio::test]
async fn the_failure_is_saved_before_the_next_step_runs() {
    let rig = Rig::start(OnUnknown::Rerun);
    let call = rig
        .server
        .post("/refund")
        .key("k")
        .header("attempt-ship", "502")
        .header("attempt-refund", "hangs");
    tokio::spawn(call.try_send());
    idempotent_tests::until("it refunds", async || rig.effects.lock().len() == 2).await;
    rig.store.advance(Duration::from_secs(60));
    rig.send("/refund", &[]).await.is("402");
    rig.had(&["charge", "refund", "refund"]);
}

#[tokio::test]
async fn a_fall_back_stays_with_the_second_provider() {
    for status in ["504", "429"] {
        let rig = Rig::start(OnUnknown::Rerun);
        rig.send("/fall-back", &[("first", "502"), ("second", status)]).await.is(status);
        rig.send("/fall-back", &[]).await.is("200");
        rig.had(&["second"]);
    }
}

#[tokio::test]
async fn a_card_that_both_providers_decline_frees_the_invoice() {
    let rig = Rig::start(OnUnknown::Hold);
    rig.send("/fall-back", &[("invoice", ""), ("first", "402"), ("second", "402")]).await.is("402");
    let another_card =
        rig.server.post("/fall-back").key("new").header("attempt-invoice", "").json("2");
    another_card.send().await.is("200");
    rig.had(&["first"]);
}

#[tokio::test]
async fn a_step_that_succeeds_when_it_is_tried_again_has_not_failed() {
    let rig = Rig::start(OnUnknown::Rerun);
    rig.send("/twice", &[("first", "502"), ("second", "503")]).await.is("503");
    let lookup = Lookup::new("POST /{plan}", "k");
    let status = rig.idempotency.status(&lookup).await.unwrap().unwrap();
    assert_eq!(status.last_step.as_deref(), Some("first"));
}

#[tokio::test]
async fn a_saved_failure_that_is_passed_on_is_final_only_on_the_same_branch() {
    let rig = Rig::start(OnUnknown::Rerun);
    rig.send("/pass-on", &[("ship", "502")]).await.is("502");
    rig.send("/pass-on", &[]).await.is("424 step-failed");
    rig.send("/pass-on", &[]).await.is("424 replay");
    rig.had(&["charge", "refund"]);

    // The handler refunds only for its own error, so a person must see to it.
    let rig = Rig::start(OnUnknown::Hold);
    rig.send("/picky", &[("ship", "409"), ("refund", "503")]).await.is("503");
    rig.release().await;
    rig.send("/picky", &[]).await.is("424 step-failed");
    rig.send("/picky", &[]).await.is("409 outcome-unknown");
}

#[tokio::test]
async fn a_4xx_that_is_overruled_resumes() {
    let rig = Rig::start(OnUnknown::Hold);
    rig.send("/resume", &[("ship", "502")]).await.is("402");
    rig.send("/resume", &[]).await.is("200");
    rig.had(&["charge", "ship"]);
}

#[tokio::test]
async fn a_step_that_is_dropped_in_flight_is_an_unknown_outcome() {
    let rig = Rig::start(OnUnknown::Hold);
    rig.send("/together", &[("charge", "hangs"), ("seat", "409")]).await.is("409");
    rig.send("/together", &[]).await.is("409 outcome-unknown");
    rig.had(&["charge"]);
}

#[tokio::test]
async fn work_may_succeed_without_a_step_that_it_gave_up_on() {
    let rig = Rig::start(OnUnknown::Rerun);
    rig.send("/impatient", &[("first", "hangs"), ("second", "503")]).await.is("503");
    rig.send("/impatient", &[]).await.is("200");
    rig.send("/impatient", &[]).await.is("200 replay");
    rig.had(&["first", "second"]);
}

#[tokio::test]
async fn a_retry_that_is_turned_away_before_its_steps_stores_nothing() {
    async fn handler(request: HttpRequest, attempt: Attempt) -> Result<HttpResponse> {
        let shop = Shop { request, attempt };
        shop.effect("sign-in").await?;
        shop.step("charge").await?;
        shop.step("ship").await.map(|()| HttpResponse::Ok().finish())
    }
    let effects = Effects::default();
    let server = Server::in_memory(move |app| {
        let route = web::post().to(handler).wrap(IdempotencyFilter::new());
        app.app_data(effects.clone()).route("/", route);
    });
    for (name, status) in [("ship", "502"), ("sign-in", "401"), ("none", "200")] {
        server
            .post("/")
            .key("k")
            .header(&format!("attempt-{name}"), status)
            .send()
            .await
            .is(status);
    }
}
