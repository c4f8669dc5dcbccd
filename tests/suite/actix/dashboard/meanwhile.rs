//! Things happen between a page and its button, and some servers cannot read what others wrote.

use std::time::Duration;

use idempotent_actix::{Attempt, KeyState, Lookup};
use idempotent_tests::{proxy::Proxy, redis::Redis};

use super::{
    truth::{send, text},
    *,
};
use crate::tasks::waits::test_service;

async fn marks(dashboard: &Server, running: &str) -> String {
    let csv = text(dashboard, &[("view", "export"), ("running", running)]).await;
    String::from_iter(csv.lines().skip(1).map(|line| format!("{}\n", &line[1..58])))
}

async fn review(dashboard: &Server, marks: &str) -> String {
    send(dashboard, &encoded(&[("outcome", marks)])).await.is("200").text()
}

async fn fails(attempt: Attempt, (): ()) -> anyhow::Result<()> {
    attempt.retry_after(Duration::from_hours(1));
    anyhow::bail!("not now")
}

#[tokio::test]
async fn a_line_that_the_review_left_out_is_not_released() {
    let (store, idempotency) = test_service();
    let (_, service, dashboard) = start_on(idempotency);
    fail(&service, "/hold/7", "held").await;
    // Its server never renews it.
    let dying = serve(&Idempotency::new(store.clone()).lease_seconds(3000));
    let _running = dying.raw("/hold/7", "running", "Attempt-End: never\r\n").await.unwrap();
    dying.runs.reaches(1).await;
    let both = marks(&dashboard, "false").await + &marks(&dashboard, "true").await;
    let review = review(&dashboard, &both).await;
    assert!(review.contains("Release 1 of 2"), "{review}");

    store.advance(Duration::from_secs(3001));
    let result = send(&dashboard, &filled_in(&review, "")).await.text();
    assert!(
        result.contains("Released 1 of 2") && result.contains("review left it out"),
        "{result}"
    );
    service.keyed("/hold/7", "running").await.is("409 outcome-unknown");
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn a_bulk_release_in_an_outage_gives_its_form_back() {
    let redis = Redis::start().await;
    let proxy = Proxy::to(redis.port).await;
    let (_, service, dashboard) = start_on(Idempotency::redis(proxy.url()).unwrap());
    fail(&service, "/hold/7", "held").await;
    let form = filled_in(&review(&dashboard, &marks(&dashboard, "false").await).await, "");
    proxy.set_down(true);
    let failure = send(&dashboard, &form).await.is("503").text();
    assert!(
        failure.contains("Send again") && failure.contains("approved\" value=\"1"),
        "{failure}"
    );
    proxy.set_down(false);
    for _ in 0..2 {
        assert!(send(&dashboard, &form).await.text().contains("Released 1 of 1"));
    }
}

#[tokio::test]
async fn a_task_is_stopped_though_it_was_tried_again_while_the_reason_was_typed() {
    let (store, idempotency) = test_service();
    idempotency.task("mail", fails).start().submit("k", &()).await.unwrap();
    idempotency.run_due_tasks().await.unwrap();
    let (.., dashboard) = start_on(idempotency.clone());
    let page = text(&dashboard, &[("view", "stop"), ("operation", "mail"), ("key", "k")]).await;
    store.advance(Duration::from_hours(3));
    idempotency.run_due_tasks().await.unwrap();
    send(&dashboard, &filled_in(&page, "")).await.is("200");
    let status = idempotency.status(&Lookup::new("mail", "k")).await.unwrap();
    assert_eq!(status.unwrap().state, KeyState::Stopped);
}

#[tokio::test]
async fn a_server_without_the_encryption_key_says_what_it_cannot_read_and_hides_nothing() {
    let store = TestStore::new();
    let with_key = Idempotency::new(store.clone()).encrypt_with("A".repeat(43).parse().unwrap());
    with_key.task("mail", fails).start().submit_all([(1, ()), (2, ())]).await.unwrap();
    with_key.run_due_tasks().await.unwrap();
    let (_, service, own) = start_on(with_key);
    let (_, other_service, other) = start_on(Idempotency::new(store));

    let front = text(&other, &[]).await;
    assert!(front.contains("2 failing tasks cannot be read") && !front.contains("All is well"));
    assert!(text(&other, &[("view", "tasks")]).await.contains("2 tasks cannot be read"));
    assert!(text(&own, &[]).await.contains("2 tasks are failing"));

    fail(&service, "/hold/7", "encrypted").await;
    fail(&other_service, "/hold/7", "clear").await;
    let review = review(&other, &marks(&own, "false").await).await;
    assert!(
        review.contains("Release 1 of 2") && review.contains("encrypted with a key"),
        "{review}"
    );
}
