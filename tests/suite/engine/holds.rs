//! A held key waits for a person, however long that takes.

use std::time::{Duration, SystemTime};

use actix_web::{HttpResponse, post};
use idempotent_actix::{
    Attempt, Disposition, Idempotency, Job, Lookup, OnUnknown, idempotent, testing::TestStore,
};
use idempotent_core::{Engine, Outcome};
use idempotent_tests::{app::Server, jobs::summary, memcached::Memcached};

const HOUR: Duration = Duration::from_secs(3600);
const YEAR: Duration = Duration::from_secs(365 * 24 * 3600);

#[post("/pay")]
#[idempotent(on_unknown = "hold")]
async fn pay() -> HttpResponse {
    HttpResponse::BadGateway().finish()
}

#[post("/invoice")]
#[idempotent(on_unknown = "hold", business_key = 1)]
async fn invoice() -> HttpResponse {
    HttpResponse::BadGateway().finish()
}

#[post("/overruled")]
#[idempotent]
async fn overruled(attempt: Attempt) -> HttpResponse {
    attempt.overrule(Disposition::Hold);
    HttpResponse::BadGateway().finish()
}

fn serve(idempotency: &Idempotency) -> Server {
    Server::start(idempotency.clone(), |app| _ = app.service((pay, invoice, overruled)))
}

#[tokio::test]
async fn a_held_key_stays_until_it_is_settled() {
    for (path, crashes) in
        [("/pay", false), ("/pay", true), ("/invoice", true), ("/overruled", false)]
    {
        let store = TestStore::new();
        let idempotency = Idempotency::new(store.clone());
        let server = serve(&idempotency);
        if crashes {
            store.abandon_next_attempt();
        }
        server.keyed(path, "k").await.is("502");
        store.advance(5 * YEAR);
        server.keyed(path, "k").await.is("409 outcome-unknown");
        assert_eq!(idempotency.count_held().await.unwrap(), 1);
    }
}

#[tokio::test]
async fn once_resolved_it_replays_for_the_longer_of_its_ttl_and_a_day() {
    for (ttl_hours, hours) in [(1, 24), (72, 72)] {
        let store = TestStore::new();
        let idempotency = Idempotency::new(store.clone()).ttl_hours(ttl_hours);
        let (server, lookup) = (serve(&idempotency), Lookup::new("POST /pay", "k"));
        server.keyed("/pay", "k").await.is("502");
        store.advance(YEAR);
        assert!(idempotency.resolve(&lookup, HttpResponse::Ok().finish()).await.unwrap());
        store.advance((hours - 1) * HOUR);
        server.keyed("/pay", "k").await.is("200 replay");
        store.advance(HOUR);
        assert_eq!(idempotency.status(&lookup).await.unwrap(), None);
    }
}

#[tokio::test]
async fn an_option_sets_a_limit() {
    let store = TestStore::new();
    let idempotency = Idempotency::new(store.clone()).max_hold_days(3);
    let job = Job::new("pay", "k").on_unknown(OnUnknown::Hold).max_hold(72 * HOUR);
    let run = async || summary(&idempotency.run(job.clone(), async |_| Err::<(), _>(())).await);
    let server = serve(&idempotency);
    for (hours, route, job) in
        [(0, "502", "failed"), (71, "409 outcome-unknown", "outcome-unknown"), (1, "502", "failed")]
    {
        store.advance(hours * HOUR);
        assert_eq!((&*server.keyed("/pay", "k").await.summary(), run().await), (route, job));
    }
}

#[tokio::test]
#[ignore = "needs Memcached: use tests/run"]
async fn on_memcached_a_hold_that_would_end_after_2038_keeps_its_lease() {
    let (memcached, lookup) = (Memcached::start().await, Lookup::new("pay", "k"));
    let engine = Engine::connect(memcached.url()).await.unwrap();
    // Its lease and its hold add up to twenty years.
    let job = Job::new("pay", "k").on_unknown(OnUnknown::Hold).lease(10 * YEAR);
    let left = async |_| {
        let status = engine.status(&lookup).await?.unwrap();
        anyhow::Ok(status.expires_at.duration_since(SystemTime::now())?.as_secs() / 86_400)
    };
    let outcome = engine.run(job, left).await;
    assert!(matches!(outcome, Outcome::Ran(7299..=7300)), "{outcome:?}");
}
