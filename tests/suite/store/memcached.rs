//! Memcached, and its ways with size and time.

use std::{
    cell::Cell,
    future::poll_fn,
    pin::pin,
    sync::mpsc,
    task::Poll,
    time::{Duration, Instant},
};

use futures::future::join_all;
use idempotent_actix::{Idempotency, MemcachedStore, testing::check_store};
use idempotent_core::{Attempt, Disposition, Engine, Job, KeyState, Lookup, Refusal, RefusalCode};
use idempotent_tests::{
    jobs::{all_are, each_runs_once, fix_for, guid, run, summary},
    logs::Logs,
    memcached::Memcached,
    new_key, pause,
    proxy::Proxy,
    until,
};
use tokio::{
    runtime::Builder,
    sync::{Barrier, oneshot},
};

use crate::engine::business_keys;

fn store(server: &Memcached) -> MemcachedStore {
    MemcachedStore::from_url(&server.url()).unwrap()
}

async fn behind_a_proxy(server: &Memcached) -> (Proxy, Engine) {
    let proxy = Proxy::to(server.port).await;
    let store = MemcachedStore::from_url(&format!("memcached://127.0.0.1:{}", proxy.port));
    (proxy, Engine::new(store.unwrap()))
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
async fn losing_to_a_claim_that_is_freed_at_once_is_no_outage() {
    let server = Memcached::start().await;
    let engine = Engine::new(store(&server));
    let frees = async |attempt: Attempt| {
        attempt.overrule(Disposition::Free);
        anyhow::Ok(())
    };
    let rival = async |_| {
        for _ in 0..300 {
            let outcome = engine.run(Job::new("decline", "k").wait(Duration::ZERO), frees).await;
            assert!(["ran", "in-progress"].contains(&summary(&outcome)), "{outcome:?}");
        }
    };
    join_all((0..16).map(rival)).await;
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
    let engine = &Engine::new(store(&server)).store_timeout(Duration::from_secs(30));
    let outlive = async |tenth: u64| {
        pause(tenth * 100).await;
        let (proxy, owner) = behind_a_proxy(&server).await;
        let (start, lookup) = (Instant::now(), Lookup::new("job", tenth));
        let has_lapsed =
            async || engine.status(&lookup).await.unwrap().unwrap().state == KeyState::Unknown;
        let lasted = Cell::new(Duration::ZERO);
        let work = async |_| {
            proxy.set_down(true);
            until("the lease lapses", has_lapsed).await;
            lasted.set(start.elapsed());
            proxy.set_down(false);
            anyhow::Ok(())
        };
        let outcome = owner.run(Job::new("job", tenth).lease(LEASE), work).await;
        assert!(lasted.get() >= LEASE, "{lasted:?} {outcome:?}");
    };
    join_all((0..10).map(outlive)).await;
}

/// Of two ticks that are each half a second late, one moves the clock by two.
#[tokio::test]
#[ignore = "needs Memcached: use tests/run"]
async fn a_record_outlasts_a_tick_that_skips_a_second() {
    const TTL: Duration = Duration::from_secs(1);
    let server = Memcached::start().await;
    let engine = Engine::new(store(&server));
    let job = async |key: u32| {
        summary(&engine.run(Job::new("job", key).ttl(TTL), async |_| anyhow::Ok(())).await)
    };
    server.ticks().await;
    for key in 0..3 {
        pause(750).await;
        let start = Instant::now();
        assert_eq!(job(key).await, "ran");
        server.process.signal("STOP");
        pause(730).await;
        server.process.signal("CONT");
        pause(20).await;
        let (retry, age) = (job(key).await, start.elapsed());
        assert!(retry == "replayed" || age >= TTL, "{retry} after {age:?}");
    }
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
    let (proxy, engine) = behind_a_proxy(&server).await;
    proxy.cut_after(b"stats settings");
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

#[tokio::test]
#[ignore = "needs Memcached: use tests/run"]
async fn claims_that_time_out_leave_running_work_its_connections() {
    let server = Memcached::start().await;
    let (proxy, engine) = behind_a_proxy(&server).await;
    let stuck = engine.clone().prefix("stuck").store_timeout(Duration::from_millis(200));
    proxy.hold_back_all(b"mg stuck");
    let work = async |_| {
        all_are("store-unavailable", &stuck, 100..220).await;
        Ok::<_, ()>(0)
    };
    assert_eq!(summary(&engine.run(Job::new("job", guid(0)), work).await), "ran");
    let other = Engine::new(store(&server));
    let status = other.status(&Lookup::new("job", guid(0))).await.unwrap().unwrap();
    assert_eq!(status.state, KeyState::Succeeded);
}

#[tokio::test]
#[ignore = "needs Memcached: use tests/run"]
async fn a_worker_that_blocks_with_calls_waiting_starves_no_other() {
    const JOBS: usize = 200;
    let server = Memcached::start().await;
    let engine = Engine::new(store(&server));
    let blocked = engine.clone().store_timeout(Duration::from_secs(30));
    let ((blocks, is_blocked), (_unblock, unblocked)) = (oneshot::channel(), mpsc::channel::<()>());
    let worker = async move || {
        let (all_run, ended) = (Barrier::new(JOBS), Cell::new(0));
        let work = async |_| {
            all_run.wait().await;
            ended.set(ended.get() + 1);
            anyhow::Ok(())
        };
        let mut jobs = pin!(join_all((0..JOBS).map(|key| blocked.run(Job::new("own", key), work))));
        poll_fn(|context| {
            let _ = jobs.as_mut().poll(context);
            if ended.get() == JOBS { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
        blocks.send(()).unwrap();
        let _ = unblocked.recv();
    };
    let runtime = Builder::new_current_thread().enable_all().build().unwrap();
    std::thread::spawn(move || runtime.block_on(worker()));
    is_blocked.await.unwrap();
    each_runs_once(&engine, &Engine::new(store(&server)), 0..30).await;
}

#[tokio::test]
#[ignore = "needs Memcached: use tests/run"]
async fn a_response_that_a_full_server_has_no_room_for_is_unavailable_and_never_runs_again() {
    let server = Memcached::with(&["-M", "-m", "8"]).await;
    let engine = Engine::new(store(&server));
    for bytes in [900_000, 100_000, 3000] {
        // About this size, as it is stored.
        for filler in (8..=12).map(|tenths| bytes * tenths / 10) {
            server.fill_with(filler).await;
        }
        let large = String::from_iter((0..bytes).map(|_| fastrand::alphanumeric()));
        let job = Job::new("export", bytes).wait(Duration::ZERO);
        for expected in ["ran", "response-unavailable"] {
            let outcome = engine.run(job.clone(), async |_| anyhow::Ok(large.clone())).await;
            assert_eq!(summary(&outcome), expected, "{bytes} bytes");
        }
    }
}

#[tokio::test]
#[ignore = "needs Memcached: use tests/run"]
async fn work_keeps_its_lease_on_a_server_with_no_room_at_all_and_is_saved_once_there_is() {
    let server = Memcached::with(&["-M", "-m", "2"]).await;
    let (engine, other) = (Engine::new(store(&server)), Engine::new(store(&server)));
    let lookup = Lookup::new("job", guid(0));
    let state = async || other.status(&lookup).await.unwrap().unwrap().state;
    let work = async |_| {
        for bytes in (0..400).step_by(20) {
            server.fill_with(bytes).await;
        }
        pause(5000).await;
        Ok::<_, ()>(0)
    };
    let job = Job::new("job", guid(0)).lease(Duration::from_secs(2));
    assert_eq!(summary(&engine.run(job, work).await), "ran");
    assert_eq!(state().await, KeyState::Running);
    all_are("store-unavailable", &other, 1..2).await;
    for bytes in (0..400).step_by(20) {
        server.ask(&format!("delete {bytes}-0-1\r\ndelete {bytes}-0-2")).await;
    }
    until("it is saved", async || state().await == KeyState::Succeeded).await;
}
