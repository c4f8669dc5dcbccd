//! The engine without HTTP.

use std::{cell::Cell, sync::Arc, time::Duration};

use futures::future::join_all;
use idempotent_core::adapter::on_this_runtime;
use idempotent_core::{
    Advice, Disposition, Engine, Job, KeyState, Lookup, MemoryStore, OnUnknown, Outcome,
    RefusalCode, store::Store, testing::TestStore,
};
use idempotent_tests::{app::Probe, pause, redis::Redis, until};

#[derive(Debug, PartialEq, serde::Serialize, serde::Deserialize)]
struct Reserved {
    run: usize,
}

async fn tasks_share_one_run(store: impl Store) {
    let (engine, probe) = (Engine::new(store), Arc::new(Probe::default()));
    let started = Arc::new(tokio::sync::Semaphore::new(0));
    let consume = |_| {
        let (engine, probe, started) = (engine.clone(), probe.clone(), started.clone());
        tokio::spawn(async move {
            started.add_permits(1);
            let work = async |attempt: idempotent_core::Attempt| {
                let run = attempt.step("count", async { anyhow::Ok(probe.add()) }).await?;
                drop(started.acquire_many(100).await);
                anyhow::Ok(Reserved { run })
            };
            engine.run(Job::new("reserve", 17).wait(Duration::from_secs(60)), work).await
        })
    };
    for outcome in join_all((0..100).map(consume)).await {
        let outcome = outcome.unwrap();
        assert_eq!(outcome.advice(), Advice::Acknowledge);
        assert!(matches!(
            outcome,
            Outcome::Ran(Reserved { run: 1 }) | Outcome::Replayed(Reserved { run: 1 })
        ));
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn it_runs_once_on_a_multi_threaded_runtime() {
    tasks_share_one_run(MemoryStore::new()).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
#[ignore = "needs Redis: use tests/run"]
async fn it_runs_once_on_a_multi_threaded_runtime_and_redis() {
    let redis = Redis::start().await;
    tasks_share_one_run(redis.store()).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn every_call_about_a_key_can_be_spawned() {
    let (engine, service) =
        (Engine::new(MemoryStore::new()), idempotent_actix::Idempotency::memory());
    let lookup = Lookup::new("mail", 1);
    let calls = tokio::spawn(async move {
        assert!(engine.ping().await.is_ok() && service.ping().await.is_ok());
        assert_eq!((engine.status(&lookup).await?, service.status(&lookup).await?), (None, None));
        assert!(!engine.resolve(&lookup, 1).await?);
        assert!(!engine.release(&lookup).await? && !service.release(&lookup).await?);
        assert!(!engine.forget(&lookup).await? && !service.forget(&lookup).await?);
        assert_eq!(engine.count_held().await? + service.count_held().await?, 0);
        assert_eq!(engine.erase(7).await?.erased + service.erase(7).await?.erased, 0);
        anyhow::Ok(engine.drain(Duration::ZERO).await && service.drain(Duration::ZERO).await)
    });
    assert!(calls.await.unwrap().unwrap());
}

#[tokio::test]
async fn a_consumer_is_told_what_to_do_with_its_message() {
    let store = TestStore::new();
    let engine = Engine::new(store.clone());
    let advice = async |job, result: Result<u8, ()>| {
        engine.run(job, |_| async move { result }).await.advice()
    };
    let job = |id| Job::new("reserve", id).fingerprint("mug");
    store.fail_next_call();
    assert_eq!(advice(job("a"), Ok(1)).await, Advice::RetryLater);
    assert_eq!(advice(job("a"), Err(())).await, Advice::RetryLater);
    assert_eq!(advice(job("a"), Ok(1)).await, Advice::Acknowledge);
    assert_eq!(advice(job("a"), Err(())).await, Advice::Acknowledge);
    assert_eq!(advice(job("a").fingerprint("cup"), Ok(1)).await, Advice::SetAside);
    assert_eq!(advice(job(""), Ok(1)).await, Advice::SetAside);
    let not_configured = job("c").ttl(Duration::ZERO);
    assert_eq!(advice(not_configured, Ok(1)).await, Advice::RetryLater);

    let held = || job("b").on_unknown(OnUnknown::Hold);
    let turned_down = engine.run(held(), async |attempt| {
        attempt.overrule(Disposition::Free);
        Err::<u8, _>(())
    });
    assert_eq!(turned_down.await.advice(), Advice::RetryLater);
    assert_eq!(advice(held(), Err(())).await, Advice::RetryLater);
    assert_eq!(advice(held(), Ok(1)).await, Advice::SetAside);
}

#[tokio::test]
async fn a_result_that_cannot_be_replayed_is_never_run_again() {
    let engine = Engine::new(MemoryStore::new());
    for (id, length, code) in
        [("a", 2 << 20, RefusalCode::ResponseUnavailable), ("b", 1, RefusalCode::RecordUnreadable)]
    {
        let first =
            engine.run(Job::new("export", id), async |_| anyhow::Ok("x".repeat(length))).await;
        assert!(matches!(first, Outcome::Ran(text) if text.len() == length));
        let again = engine.run(Job::new("export", id), async |_| anyhow::Ok(1_u8)).await;
        assert!(matches!(again, Outcome::Refused(refusal) if refusal.code() == code));
    }
}

#[tokio::test]
async fn a_cancelled_job_is_unknown_at_once() {
    let engine = Engine::new(MemoryStore::new());
    let job = Job::new("mail", "m").lease(Duration::from_secs(3600));
    let run = engine.run(job, |_| std::future::pending::<anyhow::Result<()>>());
    assert!(tokio::time::timeout(Duration::from_millis(20), run).await.is_err());
    until("it is unknown", async || {
        engine.status(&Lookup::new("mail", "m")).await.unwrap().unwrap().state == KeyState::Unknown
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn the_memory_store_refuses_when_full_never_evicts_and_empties() {
    let store = MemoryStore::with_max_bytes(1 << 20);
    let engine = Engine::new(store.clone());
    let run = async |id: u32| {
        engine.run(Job::new("op", id).ttl(Duration::from_secs(1)), async |_| anyhow::Ok(id)).await
    };
    let mut accepted = 0;
    while let Outcome::Ran(_) = run(accepted).await {
        accepted += 1;
    }
    assert!((3000..4000).contains(&accepted), "{accepted}");
    assert!(
        matches!(run(accepted).await, Outcome::Refused(it) if it.code() == RefusalCode::StoreUnavailable)
    );
    assert!(matches!(run(0).await, Outcome::Replayed(0)));

    // Twenty thousand keys pass through a store that holds a sixth of them.
    for id in 0..20_000 {
        if id % 1000 == 0 {
            pause(1001).await;
        }
        assert!(matches!(run(accepted + id).await, Outcome::Ran(_)));
    }
    pause(1001).await;
    for _ in 0..100 {
        engine.status(&idempotent_core::Lookup::new("job", "none")).await.unwrap();
    }
    assert_eq!(format!("{store:?}"), "MemoryStore { records: 0, bytes: 0 }");
}

/// Runs a job, then fails the store's next `calls` calls, starting with its save.
async fn run_unsaved(engine: &Engine, store: &TestStore, id: u32, calls: u32) {
    let work = async |_| {
        (0..calls).for_each(|_| store.fail_next_call());
        anyhow::Ok(())
    };
    assert!(matches!(engine.run(Job::new("mail", id), work).await, Outcome::Ran(())));
}

#[tokio::test(start_paused = true)]
async fn a_failed_save_is_retried_for_as_long_as_its_record_would_be_kept() {
    let store = TestStore::new();
    let engine = on_this_runtime(Engine::new(store.clone()));
    run_unsaved(&engine, &store, 1, 100_000).await;
    assert!(!engine.drain(Duration::from_secs(3599)).await);
    assert!(engine.drain(Duration::from_secs(3)).await);
}

#[tokio::test]
async fn an_erasure_names_half_done_work_and_its_redelivery_is_set_aside() {
    let (engine, charges) = (Engine::new(MemoryStore::new()), Cell::new(0));
    let deliver = async || {
        let work = async |attempt: idempotent_core::Attempt| {
            let charge = async { anyhow::Ok(charges.replace(charges.get() + 1)) };
            attempt.step("charge", charge).await?;
            attempt.step("ship", async { Err::<(), _>(anyhow::anyhow!("503")) }).await
        };
        engine.run(Job::new("order", 1).caller(7), work).await.advice()
    };
    assert_eq!(deliver().await, Advice::RetryLater);
    let erasure = engine.erase(7).await.unwrap();
    let [left] = &erasure.left[..] else { panic!("{erasure:?}") };
    assert_eq!(
        (erasure.erased, left.operation(), left.steps()),
        (1, Some("order"), &["charge".into()][..])
    );
    assert_eq!((deliver().await, engine.count_held().await.unwrap()), (Advice::SetAside, 1));
    assert!(engine.release(&left.lookup()).await.unwrap());
    deliver().await;
    assert_eq!(charges.get(), 1);
}
