//! Store calls that fail or hang at the worst moment, and futures that are dropped half-way.

use std::{
    future::pending,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use futures::future::join_all;
use idempotent_actix::{Idempotency, OnStoreError, OnUnknown};
use idempotent_core::adapter::on_this_runtime;
use idempotent_core::{
    Engine, Job, Lookup, Outcome, RefusalCode,
    store::{Record, Store, StoreError},
};
use idempotent_tests::{
    app::Server,
    faulty::Faulty,
    jobs::{all_are, run, summary},
    redis::Redis,
    until,
};
use tokio::time::timeout;

use crate::basic_routes;

const MOMENT: Duration = Duration::from_millis(50);

#[tokio::test]
async fn a_key_that_was_seen_in_use_never_runs_unprotected() {
    for on_unknown in [OnUnknown::Rerun, OnUnknown::Hold] {
        let store = Faulty::default();
        store.inner.abandon_next_attempt();
        let crashes = Server::start(Idempotency::new(store.clone()), basic_routes);
        crashes.keyed("/orders", "k").await.is("201");

        // The retry loses its race for the record, and then the store goes down.
        let (inner, inserts) = (store.inner.clone(), Arc::new(AtomicUsize::new(0)));
        store.before_each_call(move |call, id| {
            let (inner, inserts) = (inner.clone(), inserts.clone());
            async move {
                match call {
                    "replace" => inner.delete(&id, None).await.map(drop),
                    "insert" if inserts.fetch_add(1, SeqCst) > 0 => {
                        Err(StoreError::unavailable("down"))
                    }
                    _ => Ok(()),
                }
            }
        });
        let lenient = Idempotency::new(store).on_store_error(OnStoreError::Run);
        let server = Server::start(lenient.on_unknown(on_unknown), basic_routes);
        server.keyed("/orders", "k").await.is("503 store-unavailable");
    }
}

#[tokio::test]
async fn a_draining_server_runs_nothing_unprotected() {
    let store = Faulty::default();
    let idempotency = Idempotency::new(store.clone()).on_store_error(OnStoreError::Run);
    let server = Server::start(idempotency.clone(), basic_routes);
    assert!(idempotency.drain(MOMENT).await);
    store.inner.fail_next_call();
    server.keyed("/orders", "k").await.is("503 store-unavailable");
}

#[tokio::test(start_paused = true)]
async fn a_step_that_times_out_can_be_tried_again() {
    let store = Faulty::default();
    let engine = on_this_runtime(Engine::new(store.clone()));
    let outcome = engine.run(Job::new("book", 1), async |attempt| {
        assert!(timeout(MOMENT, attempt.step("a", pending::<anyhow::Result<u8>>())).await.is_err());
        let a = attempt.step("a", async { anyhow::Ok(1) }).await?;

        // This one has run, and is cut off while it saves.
        store.before_each_call(|_, _| pending());
        assert!(timeout(MOMENT, attempt.step("b", async { anyhow::Ok(2) })).await.is_err());
        store.mend();
        let b = attempt.step("b", async { anyhow::Ok(0) }).await?;
        let status = engine.status(&Lookup::new("book", 1)).await?.unwrap();
        anyhow::Ok((a, b, status.last_step.unwrap()))
    });
    let outcome = outcome.await;
    assert!(matches!(&outcome, Outcome::Ran((1, 2, saved)) if saved == "b"), "{outcome:?}");
}

#[tokio::test(start_paused = true)]
async fn claims_that_time_out_are_taken_back_a_few_at_a_time_and_once_a_record() {
    let store = Faulty::default();
    let engine = on_this_runtime(Engine::new(store.clone()));
    all_are("ran", &engine, 0..1).await;
    store.before_each_call(|_, _| pending());
    let keys = (0..700).map(|_| 0).chain(1..=300);
    let outcomes = join_all(keys.map(|key| run(&engine, key))).await;
    assert!(outcomes.iter().all(|outcome| summary(outcome) == "store-unavailable"));

    store.take_calls();
    tokio::time::sleep(Duration::from_secs(10)).await;
    let while_down = store.take_calls().len();
    assert!(while_down <= 100, "{while_down} calls to a store that is down");
    store.mend();
    assert!(engine.drain(Duration::from_secs(5)).await);
    let calls = store.take_calls().len();
    assert!((301..=310).contains(&calls), "{calls} calls for 301 records");
}

#[tokio::test]
async fn pollys_three_retries_fit_its_total_timeout() {
    let store = Faulty::default();
    let server = Server::start(Idempotency::new(store.clone()), basic_routes);
    store.inner.fail_next_call();
    let refusal = server.keyed("/orders", "k").await.is("503 store-unavailable");
    let wait: u64 = refusal.header("retry-after").unwrap().parse().unwrap();
    // Each of the four tries may also take the store's two seconds.
    assert!(3 * wait > 10 && 3 * wait + 4 * 2 < 30, "{wait}");
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn forget_leaves_an_unreadable_record_alone_while_it_may_be_running() {
    let redis = Redis::start().await;
    let (engine, lookup) = (Engine::new(redis.store()), Lookup::new("pay", "k"));
    // A later release's version, and a field of its that must be understood.
    for (garble, is_business) in
        [("SETRANGE KEY 0 2", true), ("SETRANGE KEY 0 2", false), ("", false)]
    {
        let job = Job::new("pay", "k").business_key("invoice").lease(Duration::from_secs(600));
        let work = async |_| {
            for name in redis.keys().await {
                // Only the key's record has the link to the other, which makes it the longer.
                if (redis.query::<usize>(&["STRLEN", &name]).await < 64) == is_business {
                    let critical = "return redis.call('APPEND', KEYS[1], '\\128\\0')";
                    match garble {
                        "" => redis.query::<()>(&["EVAL", critical, "1", &name]).await,
                        _ => redis.run(&garble.replace("KEY", &name)).await,
                    }
                }
            }
            let refusal = engine.forget(&lookup).await.unwrap_err();
            assert_eq!((refusal.code(), redis.keys().await.len()), (RefusalCode::InProgress, 2));

            for name in redis.keys().await {
                redis.run(&format!("PEXPIRE {name} 60000")).await;
            }
            assert!(engine.forget(&lookup).await.unwrap(), "its lease has lapsed");
            Ok::<_, ()>(())
        };
        assert_eq!(summary(&engine.run(job, work).await), "ran");
        redis.run("FLUSHALL").await;
    }
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn a_denied_command_is_not_configured_and_its_save_is_still_retried() {
    let redis = Redis::start().await;
    let engine = Engine::new(redis.store());
    let deny = async |_| {
        redis.run("ACL SETUSER default -set").await;
        Ok::<_, ()>(7)
    };
    assert_eq!(summary(&engine.run(Job::new("job", "k"), deny).await), "ran");
    assert!(idempotent_tests::jobs::fix_for(&engine, 1).await.contains("ACL"));
    redis.run("ACL SETUSER default +set").await;
    let retry = async || engine.run(Job::new("job", "k"), async |_| Ok::<_, ()>(0)).await;
    until("the save lands", async || matches!(retry().await, Outcome::Replayed(7))).await;
}

#[tokio::test(start_paused = true)]
async fn a_save_lands_though_a_takeover_is_undone_between_its_two_calls() {
    let store = Faulty::default();
    let engine = on_this_runtime(Engine::new(store.clone()));
    let work = async |_| {
        let (inner, own) = (store.inner.clone(), Arc::new(parking_lot::Mutex::new(None)));
        store.take_calls();
        // A rival's claim is there for the save, and the owner's own is back for its second call.
        store.before_each_call(move |_, id| {
            let (inner, own) = (inner.clone(), own.clone());
            async move {
                let (found, keep) = (inner.get(&id).await?.unwrap().record().clone(), MOMENT * 100);
                let mut rivals = found.to_bytes();
                rivals[1] ^= 1;
                let next = own.lock().clone().map_or_else(|| Record::from_bytes(rivals), Ok)?;
                own.lock().get_or_insert(found.clone());
                inner.replace(&id, found.revision(), &next, keep).await.map(drop)
            }
        });
        Ok::<_, ()>(7)
    };
    assert_eq!(summary(&engine.run(Job::new("job", "k"), work).await), "ran");
    assert_eq!(store.take_calls(), ["replace", "insert", "replace"]);
    store.mend();
    assert_eq!(engine.result(&Lookup::new("job", "k")).await.unwrap(), Some(7));
}
