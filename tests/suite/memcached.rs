//! Memcached, and its ways with size and time.

use std::time::{Duration, Instant};

use idempotent_actix::{Idempotency, MemcachedStore, testing::check_store};
use idempotent_core::{Engine, Job, KeyState, Lookup, Outcome, Refusal, RefusalCode};
use idempotent_tests::{
    jobs::{all_are, each_runs_once, fix_for, guid, run, summary},
    logs::Logs,
    memcached::Memcached,
    new_key,
    proxy::Proxy,
    until,
};

use crate::business_keys;

fn store(server: &Memcached) -> MemcachedStore {
    MemcachedStore::from_url(&server.url()).unwrap()
}

#[tokio::test]
#[ignore = "needs Memcached: use tests/run"]
async fn it_passes_the_contract() {
    let server = Memcached::start().await;
    check_store(store(&server)).await;
    each_runs_once(&Engine::new(store(&server)), &Engine::new(store(&server)), 0..100).await;
    let invoices = business_keys::serve(Idempotency::new(store(&server)));
    business_keys::one_invoice_is_paid_once(&invoices).await;
}

#[tokio::test]
#[ignore = "needs Memcached: use tests/run"]
async fn a_response_over_the_item_limit_is_unavailable_and_never_runs_again() {
    let server = Memcached::with(&["-M", "-I", "512k"]).await;
    let engine = Engine::new(store(&server));
    let large = String::from_iter((0..25_000).map(|_| new_key()));
    for job in [Job::new("export", "a"), Job::new("export", "b").business_key(1)] {
        for expected in ["ran", "response-unavailable"] {
            let outcome = engine.run(job.clone(), async |_| anyhow::Ok(large.clone())).await;
            assert_eq!(summary(&outcome), expected);
        }
    }
}

#[tokio::test]
#[ignore = "needs Memcached: use tests/run"]
async fn a_ttl_on_either_side_of_30_days_is_right() {
    let server = Memcached::start().await;
    let engine = Engine::new(store(&server));
    for seconds in [30 * 86_400 - 1, 30 * 86_400, 31 * 86_400, 3650 * 86_400] {
        let job = Job::new("job", seconds).ttl(Duration::from_secs(seconds));
        for expected in ["ran", "replayed"] {
            assert_eq!(summary(&engine.run(job.clone(), async |_| anyhow::Ok(1)).await), expected);
        }
        let status = engine.status(&Lookup::new("job", seconds)).await.unwrap().unwrap();
        let left = status.expires_at.elapsed().unwrap_err().duration().as_secs();
        assert!(left.abs_diff(seconds) < 60, "{left} of {seconds}");
    }
}

/// The claims start at every point of the server's whole-second clock.
#[tokio::test]
#[ignore = "needs Memcached: use tests/run"]
async fn a_lease_never_ends_early() {
    const LEASE: Duration = Duration::from_secs(1);
    let server = Memcached::start().await;
    let engine = &Engine::new(store(&server));
    let outlive = async |tenth: u64| {
        idempotent_tests::pause(tenth * 100).await;
        let job = Job::new("job", tenth).lease(LEASE).max_run(Duration::ZERO);
        let (start, lookup) = (Instant::now(), Lookup::new("job", tenth));
        let has_lapsed =
            async || engine.status(&lookup).await.unwrap().unwrap().state == KeyState::Unknown;
        let work = async |_| {
            until("the lease lapses", has_lapsed).await;
            anyhow::Ok(start.elapsed())
        };
        let outcome = engine.run(job, work).await;
        assert!(matches!(outcome, Outcome::Ran(lasted) if lasted >= LEASE), "{outcome:?}");
    };
    futures::future::join_all((0..10).map(outlive)).await;
}

#[tokio::test]
#[ignore = "needs Memcached: use tests/run"]
async fn no_work_runs_on_a_server_that_evicts_until_it_is_mended_or_accepted() {
    let (mut server, logs) = (Memcached::with(&[]).await, Logs::capture());
    let engine = Engine::new(store(&server));
    all_are("not-configured", &engine, 0..30).await;
    assert!(logs.text().contains("with -M") && logs.text().contains("allow_eviction()"));
    assert_eq!(engine.ping().await.unwrap_err().code(), RefusalCode::NotConfigured);

    let accepts = engine.clone().allow_eviction();
    accepts.ping().await.unwrap();
    all_are("ran", &accepts, 0..1).await;
    all_are("replayed", &engine, 0..1).await;
    let _ = accepts.run(Job::new("job", guid(1)), async |_| Err::<u32, _>(())).await;
    all_are("not-configured", &engine, 1..2).await;
    assert!(engine.resolve(&Lookup::new("job", guid(1)), 1).await.unwrap());

    server.restart_with(&["-M"]).await;
    until("it is ready", async || engine.ping().await.is_ok()).await;
    let work = async |_| {
        server.restart_with(&[]).await;
        let is_refused = |it: Refusal| it.code() == RefusalCode::NotConfigured;
        until("it is refused", async || engine.ping().await.is_err_and(is_refused)).await;
        Ok::<_, ()>(2)
    };
    assert_eq!(summary(&engine.run(Job::new("job", guid(2)), work).await), "ran");
    until("it is saved", async || summary(&run(&engine, 2).await) == "replayed").await;
}

#[tokio::test]
#[ignore = "needs Memcached: use tests/run"]
async fn a_server_that_does_not_tell_its_settings_is_served() {
    let server = Memcached::with(&[]).await;
    let proxy = Proxy::to(server.port).await;
    proxy.cut_after(b"stats settings");
    let store = MemcachedStore::from_url(&format!("memcached://127.0.0.1:{}", proxy.port));
    let engine = Engine::new(store.unwrap());
    all_are("ran", &engine, 0..1).await;
    all_are("ran", &engine, 1..30).await;
}

#[tokio::test]
#[ignore = "needs Memcached: use tests/run"]
async fn a_server_without_cas_is_refused() {
    let server = Memcached::with(&["-M", "-C"]).await;
    assert!(fix_for(&Engine::new(store(&server)), 0).await.contains("without -C"));
}

#[tokio::test]
#[ignore = "needs Memcached: use tests/run"]
async fn nothing_runs_while_it_is_down_and_it_is_used_again_afterwards() {
    let mut server = Memcached::start().await;
    let engine = Engine::new(store(&server));
    all_are("ran", &engine, 0..30).await;
    server.process.kill();
    all_are("store-unavailable", &engine, 30..32).await;
    assert!(engine.ping().await.is_err());
    server.restart().await;
    let mut keys = 100..;
    until("it serves", async || summary(&run(&engine, keys.next().unwrap()).await) == "ran").await;
    assert_eq!(engine.count_held().await.unwrap_err().code(), RefusalCode::NotConfigured);
}
