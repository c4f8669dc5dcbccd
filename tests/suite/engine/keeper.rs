//! A live process never loses a lease or a result.

mod overload;

use std::{
    future::{pending, ready},
    sync::{
        Arc, OnceLock,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    thread,
    time::Duration,
};

use actix_web::{App, HttpResponse, http::header::Date, post, test, web};
use futures::{TryStreamExt, future::join_all};
use idempotent_actix::{Attempt, Idempotency, IdempotencyFilter, Recovery, idempotent};
use idempotent_core::adapter::on_this_runtime;
use idempotent_core::{
    Engine, Job, Lookup, MemoryStore, OnUnknown, Outcome,
    store::{Store, StoreError},
};
use idempotent_tests::{
    app::{Runs, Server},
    faulty::Faulty,
    jobs::{guid, run, summary},
    pause,
    redis::Redis,
    until,
};
use tokio::sync::Barrier;

const LEASE: Duration = Duration::from_secs(2);
const LONG: Duration = Duration::from_secs(60);

/// Runs `work` on a thread and a runtime of its own, as a worker would.
async fn on_a_worker<T: Send + 'static>(work: impl AsyncFnOnce() -> T + Send + 'static) -> T {
    let worker = move || actix_web::rt::System::new().block_on(work());
    tokio::task::spawn_blocking(worker).await.unwrap()
}

async fn a_blocked_worker_keeps_its_leases(store: impl Store + Clone) {
    let (engine, other) = (Engine::new(store.clone()), Engine::new(store));
    let job = |key| Job::new("job", key).lease(LEASE).wait(LONG);
    let runs = Runs::default();
    let count = runs.clone();
    let first = on_a_worker(async move || {
        let work = async |key| {
            count.add();
            count.reaches(3).await;
            match key {
                // Its save is still on the worker when that is blocked.
                "finished" => {}
                "waiting" => pause(100).await,
                _ => thread::sleep(LEASE * 2),
            }
            Ok::<_, ()>(())
        };
        let one = async |key| summary(&engine.run(job(key), |_| work(key)).await);
        join_all(["waiting", "finished", "blocking"].map(one)).await
    });
    let retry = async |key| {
        runs.reaches(3).await;
        summary(&other.run(job(key), async |_| Ok::<_, ()>(())).await)
    };
    let retries = join_all(["waiting", "finished", "blocking"].map(retry));
    assert_eq!(tokio::join!(first, retries), (vec!["ran"; 3], vec!["replayed"; 3]));
}

#[tokio::test]
async fn a_blocked_worker_keeps_its_leases_in_memory() {
    a_blocked_worker_keeps_its_leases(MemoryStore::new()).await;
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn a_blocked_worker_keeps_its_leases_on_redis() {
    let redis = Redis::start().await;
    a_blocked_worker_keeps_its_leases(redis.store()).await;
}

/// Each key's runs. A handler blocks its worker if it has a time to.
struct Ledger([AtomicUsize; 12]);

async fn charge(key: usize, ledger: &Ledger, blocks: Duration) -> HttpResponse {
    ledger.0[key].fetch_add(1, SeqCst);
    thread::sleep(blocks);
    HttpResponse::Ok().finish()
}

#[post("/plain/{key}")]
#[idempotent]
async fn plain(
    key: web::Path<usize>,
    ledger: web::Data<Ledger>,
    blocks: web::ThinData<Duration>,
) -> HttpResponse {
    charge(*key, &ledger, *blocks).await
}

#[post("/recover/{key}")]
#[idempotent(recover = async { if ledger.0[*key].load(SeqCst) == 0 { Recovery::Rerun } else { Recovery::Hold } })]
async fn recovers(
    key: web::Path<usize>,
    ledger: web::Data<Ledger>,
    blocks: web::ThinData<Duration>,
) -> HttpResponse {
    charge(*key, &ledger, *blocks).await
}

async fn work_never_starts_on_a_lapsed_lease(route: &'static str, on_unknown: OnUnknown) {
    let (redis, ledger) = (Redis::start().await, web::Data::new(Ledger(Default::default())));
    let serve = |blocks: Duration| {
        let idempotency = redis.idempotency().lease_seconds(2).on_unknown(on_unknown).wait_ms(0);
        let app = App::new().app_data(idempotency.clone()).app_data(ledger.clone());
        (idempotency, app.app_data(web::ThinData(blocks)).service((plain, recovers)))
    };
    let request = move |key: usize| {
        let request = test::TestRequest::post().uri(&format!("/{route}/{key}"));
        request.insert_header(("Idempotency-Key", key)).to_request()
    };
    let (idempotency, data) = (serve(LEASE).0, ledger.clone());
    let first = on_a_worker(async move || {
        let app = App::new().app_data(idempotency).app_data(data);
        let app = app.app_data(web::ThinData(LEASE / 5)).service((plain, recovers));
        let app = test::init_service(app).await;
        join_all((0..12).map(|key| test::call_service(&app, request(key)))).await.len()
    });
    let retries = async {
        let (idempotency, app) = serve(Duration::ZERO);
        let app = test::init_service(app).await;
        let has_run = async || ledger.0.iter().any(|runs| runs.load(SeqCst) > 0);
        until("the first handler runs", has_run).await;
        for key in (0..12).rev() {
            until("the key has its answer", async || {
                let unfinished: Vec<_> = idempotency.unfinished().try_collect().await.unwrap();
                for held in unfinished.iter().filter(|it| it.is_held() && route == "plain") {
                    let key: usize = held.key().unwrap().parse().unwrap();
                    if ledger.0[key].load(SeqCst) == 0 {
                        idempotency.release(&held.lookup()).await.unwrap();
                    }
                }
                test::call_service(&app, request(key)).await.status() == 200
            })
            .await;
        }
    };
    tokio::join!(first, retries);
    assert_eq!(ledger.0.each_ref().map(|runs| runs.load(SeqCst)), [1; 12]);
}

#[actix_web::test]
#[ignore = "needs Redis: use tests/run"]
async fn handlers_that_queue_on_one_worker_run_once() {
    work_never_starts_on_a_lapsed_lease("plain", OnUnknown::Rerun).await;
}

#[actix_web::test]
#[ignore = "needs Redis: use tests/run"]
async fn so_too_beside_a_reconciler() {
    work_never_starts_on_a_lapsed_lease("plain", OnUnknown::Hold).await;
}

#[actix_web::test]
#[ignore = "needs Redis: use tests/run"]
async fn so_too_with_recover() {
    work_never_starts_on_a_lapsed_lease("recover", OnUnknown::Hold).await;
}

/// Runs the jobs at once, with the store going down just before their saves.
async fn run_unsaved(engine: &Engine, store: &Faulty, jobs: usize, result: &str) {
    let all_run = Barrier::new(jobs);
    let work = async |_| {
        if all_run.wait().await.is_leader() {
            let is_write = |call| ["insert", "replace"].contains(&call);
            let down = || Err(StoreError::unavailable("down").unapplied());
            store.before_each_call(move |call, _| {
                ready(if is_write(call) { down() } else { Ok(()) })
            });
        }
        Ok::<_, ()>(result.to_owned())
    };
    let outcomes = join_all((0..jobs).map(|key| engine.run(Job::new("big", key), work))).await;
    assert!(outcomes.iter().all(|outcome| summary(outcome) == "ran"));
}

#[tokio::test]
async fn new_work_is_refused_while_saves_are_behind_and_all_of_them_land() {
    let store = Faulty::default();
    let engine = Engine::new(store.clone());
    assert_eq!(summary(&run(&engine, 1).await), "ran");
    run_unsaved(&engine, &store, 3000, "").await;
    // The store now takes everything but these saves.
    store.before_each_call(|call, id| {
        let is_stuck = call == "replace" && id.operation() == "big";
        ready(if is_stuck { Err(StoreError::unavailable("down")) } else { Ok(()) })
    });
    assert_eq!(summary(&run(&engine, 2).await), "store-unavailable");
    assert_eq!(summary(&run(&engine, 1).await), "replayed");
    assert!(engine.ping().await.is_err());
    store.mend();
    until("new work runs", async || summary(&run(&engine, 2).await) == "ran").await;
    assert!(engine.drain(LONG).await);
    for key in 0..3000 {
        assert_eq!(engine.result(&Lookup::new("big", key)).await.unwrap(), Some(String::new()));
    }
}

#[tokio::test]
async fn work_past_its_limit_is_cancelled_before_its_outcome_is_unknown() {
    struct Running(Arc<AtomicUsize>);
    impl Drop for Running {
        fn drop(&mut self) {
            self.0.fetch_sub(1, SeqCst);
        }
    }
    async fn hang(running: web::Data<AtomicUsize>) -> HttpResponse {
        running.fetch_add(1, SeqCst);
        let _running = Running(running.into_inner());
        pending().await
    }
    #[idempotent]
    async fn hangs(running: web::Data<AtomicUsize>) -> HttpResponse {
        hang(running).await
    }
    let idempotency = Idempotency::memory().max_run_seconds(1).on_unknown(OnUnknown::Hold);
    let running = web::Data::new(AtomicUsize::new(0));
    let data = running.clone();
    let server = Server::start(idempotency.clone(), move |app| {
        app.app_data(data.clone()).route("/attribute", web::post().to(hangs));
        app.route("/filter", web::post().to(hang).wrap(IdempotencyFilter::new()));
    });
    for path in ["/attribute", "/filter"] {
        let reply = tokio::time::timeout(LONG / 6, server.keyed(path, "k")).await;
        reply.unwrap().is("504 timed-out");
        assert_eq!(running.load(SeqCst), 0);
        server.keyed(path, "k").await.is("409 outcome-unknown");
    }
    let job = Job::new("job", 1).max_run(Duration::from_millis(10));
    let outcome: Outcome<(), (), _> = idempotency.run(job, |_| pending()).await;
    assert_eq!(
        (summary(&outcome), outcome.advice()),
        ("timed-out", idempotent_core::Advice::RetryLater)
    );
}

#[tokio::test(start_paused = true)]
async fn a_lease_is_renewed_until_its_save_has_landed_and_no_longer() {
    for (most_bytes, answer) in
        [(0, "response-unavailable"), (500, "response-unavailable"), (5000, "replayed")]
    {
        let store = Faulty::default();
        let engine = on_this_runtime(Engine::new(store.clone()));
        let run =
            async || engine.run(Job::new("mail", 1), async |_| Ok::<_, ()>("x".repeat(900))).await;
        store.take_results_up_to(most_bytes);
        assert_eq!(summary(&run().await), "ran");
        pause(100_000).await;
        assert_eq!(summary(&run().await), if most_bytes == 0 { "in-progress" } else { answer });
        store.take_results_up_to(usize::MAX);
        assert!(engine.drain(LEASE).await);
        assert_eq!(summary(&run().await), answer);
        store.take_calls();
        pause(100_000).await;
        assert!(store.take_calls().is_empty(), "an idle service makes no calls");
    }
}

#[tokio::test(start_paused = true)]
async fn a_result_is_saved_over_the_trace_of_a_claim_that_was_taken_back() {
    let (store, id) = (Faulty::default(), Arc::new(OnceLock::new()));
    let [engine, other] = [(); 2].map(|()| on_this_runtime(Engine::new(store.clone())));
    other.ping().await.unwrap();
    let work = async |_| {
        let seen = id.clone();
        store.before_each_call(move |_, id| {
            let is_first = seen.set(id).is_ok();
            ready(if is_first { Err(StoreError::unavailable("no reply")) } else { Ok(()) })
        });
        assert_eq!(summary(&run(&other, 1).await), "store-unavailable");
        // A failover loses the record before that claim is taken back.
        assert!(store.inner.delete(id.get().unwrap(), None).await.unwrap());
        assert!(other.drain(LONG).await);
        Ok::<_, ()>(1)
    };
    assert_eq!(summary(&engine.run(Job::new("job", guid(1)), work).await), "ran");
    assert_eq!(summary(&run(&engine, 1).await), "replayed");
}

#[tokio::test(start_paused = true)]
async fn a_silent_shard_under_the_key_does_not_cost_the_business_key_its_lease() {
    let store = Faulty::default();
    let engine = on_this_runtime(Engine::new(store.clone()));
    let job = |key| Job::new("job", key).business_key(7).lease(LEASE / 2).wait(LONG);
    store.before_each_call(async |call, id| {
        pause(if call == "replace" && id.key() == Some("first") { 60_000 } else { 0 }).await;
        Ok(())
    });
    let work = async |_| {
        pause(10_000).await;
        Ok::<_, ()>(())
    };
    let (first, second) =
        tokio::join!(biased; engine.run(job("first"), work), engine.run(job("second"), work));
    assert_eq!((summary(&first), summary(&second)), ("ran", "replayed"));
}

#[actix_web::test]
async fn a_request_that_never_reaches_its_handler_leaves_an_earlier_doubt() {
    let server = Server::in_memory(|app| {
        let handler = async |attempt: Attempt, _: web::Header<Date>| {
            HttpResponse::BadGateway().body(attempt.follows_unknown().to_string())
        };
        app.route("/", web::post().to(handler).wrap(IdempotencyFilter::new()));
    });
    let good = "Tue, 29 Dec 2026 08:00:00 GMT";
    for (date, body) in [(good, Some("false")), ("today", None), (good, Some("true"))] {
        let reply = server.post("/").key("k").header("Date", date).send().await;
        assert_eq!((reply.status == 502).then(|| reply.text()).as_deref(), body);
    }
}
