//! Who gets a receipt, for how long, and what a slip is told.

use std::{sync::Arc, time::Duration};

use actix_web::{Result, error::ErrorInternalServerError, post, web};
use anyhow::anyhow;
use idempotent_actix::{Database, Idempotency, idempotent};
use idempotent_core::{
    Attempt, Disposition, Engine, Job, Lookup, OnUnknown, Outcome, testing::TestStore,
};
use idempotent_tests::{
    app::Server,
    jobs::summary,
    new_key, pause,
    postgres::Postgres,
    receipts::{Commit, Flaky, forgetful, insert, orders, place, ran, receipts, shop, sql, step},
    until,
};
use sqlx::{PgPool, SqlitePool};

use super::in_memory;

const KEY: &str = "AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh8=";

#[post("/orders")]
#[idempotent(required = false)]
async fn order(
    attempt: idempotent_actix::Attempt,
    database: web::Data<Database<SqlitePool>>,
    _body: String,
) -> Result<String> {
    attempt.step("charge", async { Result::<_>::Ok(()) }).await?;
    let work = async |open: &mut _| {
        insert::<SqlitePool>(open, "http").await.map_err(ErrorInternalServerError)
    };
    attempt.step_in(&database, "insert", work).await
}

fn serving(database: &Database<SqlitePool>, idempotency: Idempotency) -> Server {
    let database = web::Data::new(database.clone());
    Server::start(idempotency, move |app| _ = app.app_data(database.clone()).service(order))
}

#[tokio::test]
async fn after_a_flush_only_the_same_request_gets_the_receipt() {
    let (database, key) = (shop(in_memory().await).await, new_key());
    let send = async |server: &Server, user: &str, body: &str| {
        server
            .post("/orders")
            .key(&key)
            .header("Cookie", format!("session={user}"))
            .json(body)
            .send()
            .await
    };
    // A server that stops may take the one connection with it, and so the whole database.
    let [before, flushed] = [(); 2].map(|()| serving(&database, Idempotency::memory()));
    let first = send(&before, "ada", "1").await.is("200");
    send(&flushed, "eve", "1").await.is("422 caller-mismatch");
    send(&flushed, "ada", "2").await.is("422 request-mismatch");
    assert_eq!(send(&flushed, "ada", "1").await.is("200").text(), first.text());
    assert_eq!(orders(&database, "http").await, [first.text()]);
}

#[tokio::test]
async fn a_request_without_a_key_commits_and_leaves_no_receipt() {
    let database = shop(in_memory().await).await;
    let server = serving(&database, Idempotency::memory());
    for _ in 0..2 {
        server.post("/orders").send().await.is("200");
    }
    assert_eq!((orders(&database, "http").await.len(), receipts(&database).await.len()), (2, 0));
}

#[tokio::test]
async fn each_caller_prefix_and_step_has_its_own() {
    let database = &shop(in_memory().await).await;
    for (prefix, caller) in [("a", 1), ("a", 2), ("b", 1)] {
        let work = async |attempt: Attempt| {
            let first = step(&attempt, database, "first").await?;
            attempt.step("call", async { anyhow::Ok(()) }).await?;
            assert_ne!(step(&attempt, database, "second").await?, first);
            Ok(first)
        };
        ran(forgetful().prefix(prefix).run(Job::new("order", 1).caller(caller), work).await);
    }
    assert_eq!(
        [orders(database, "first").await.len(), orders(database, "second").await.len()],
        [3, 3]
    );
}

#[tokio::test]
async fn it_follows_the_keyring() {
    let database = shop(in_memory().await).await;
    let encrypting = || forgetful().encrypt_with(KEY.parse().unwrap());
    let run = ran(place(&encrypting(), &database, "secret").await);
    let bytes =
        base64::Engine::decode(&base64::prelude::BASE64_STANDARD, &receipts(&database).await[0]);
    assert!(!String::from_utf8_lossy(&bytes.unwrap()).contains(&run));
    let without_key = place(&forgetful(), &database, "secret").await;
    assert!(format!("{without_key:?}").contains("record-unreadable"), "{without_key:?}");
    assert_eq!(ran(place(&encrypting(), &database, "secret").await), run);
    assert_eq!(orders(&database, "secret").await, [run]);
}

#[tokio::test]
async fn it_outlasts_its_ttl_while_its_key_is_held_and_counts_after_the_release() {
    let faults = Arc::<parking_lot::Mutex<_>>::default();
    let database = &shop(Flaky { pool: in_memory().await, faults: faults.clone() }).await;
    let (engine, ttl) = (forgetful(), Duration::from_millis(50));
    let run = async |name| {
        let job = Job::new("order", name).ttl(ttl).on_unknown(OnUnknown::Hold);
        engine.run(job, async |attempt| step(&attempt, database, name).await).await
    };
    ran(run("done").await);
    faults.lock().next = Some(Commit::IsTheLast);
    assert_eq!(summary(&run("held").await), "failed");
    faults.lock().is_down = false;
    until("the other receipt is purged", async || receipts(database).await.len() < 2).await;
    pause(2 * ttl.as_millis() as u64).await;
    assert!(engine.release(&Lookup::new("order", "held")).await.unwrap());
    let busy = async |attempt: Attempt| {
        attempt.overrule(Disposition::Free);
        Err::<String, _>("busy")
    };
    let job = Job::new("order", "held").on_unknown(OnUnknown::Hold);
    assert_eq!(summary(&engine.run(job, busy).await), "failed");
    assert_eq!(vec![ran(run("held").await)], orders(database, "held").await);
}

#[tokio::test]
async fn one_from_an_earlier_use_of_the_key_never_comes_back() {
    let database = &shop(in_memory().await).await;
    let engine = forgetful();
    let job = |millis| Job::new("order", "daily").ttl(Duration::from_millis(millis));
    let first = ran(engine.run(job(1), async |it| step(&it, database, "daily").await).await);
    ran(engine
        .run(Job::new("order", "gone").ttl(Duration::from_millis(1)), async |it| {
            step(&it, database, "gone").await
        })
        .await);
    pause(20).await;
    // The key is in use again, and has had an attempt, when the purge meets the old receipt.
    assert_eq!(summary(&engine.run(job(60_000), async |_| Err::<String, _>(())).await), "failed");
    until("both are purged", async || receipts(database).await.is_empty()).await;
    assert_ne!(
        ran(engine.run(job(60_000), async |it| step(&it, database, "daily").await).await),
        first
    );
}

#[tokio::test]
async fn a_forgotten_key_runs_again_but_does_not_commit_again() {
    let (database, engine) = (shop(in_memory().await).await, forgetful());
    let first = ran(place(&engine, &database, "forgotten").await);
    assert!(engine.forget(&Lookup::new("order", "forgotten")).await.unwrap());
    assert_eq!(ran(place(&engine, &database, "forgotten").await), first);
}

#[tokio::test]
async fn work_cannot_make_up_for_a_step_that_may_have_committed() {
    let faults = Arc::<parking_lot::Mutex<_>>::default();
    let database = &shop(Flaky { pool: in_memory().await, faults: faults.clone() }).await;
    let engine = forgetful();
    let work = async |attempt: Attempt| match step(&attempt, database, "book").await {
        Ok(run) => Ok(run),
        Err(_) => attempt.step("refund", async { anyhow::Ok("refunded".to_owned()) }).await,
    };
    faults.lock().next = Some(Commit::IsTheLast);
    assert_eq!(summary(&engine.run(Job::new("order", 1), work).await), "failed");
    faults.lock().is_down = false;
    assert_eq!(
        vec![ran(engine.run(Job::new("order", 1), work).await)],
        orders(database, "book").await
    );
}

#[tokio::test]
async fn a_task_writes_calls_and_writes_once_through_a_failed_attempt() {
    let database = shop(in_memory().await).await;
    let own = database.clone();
    let work = async move |attempt: Attempt, (): ()| {
        step(&attempt, &own, "reserve").await?;
        anyhow::ensure!(attempt.number() > 1, "the call fails");
        step(&attempt, &own, "book").await
    };
    let task = Engine::new(TestStore::new()).task("order", work).start();
    task.submit(1, &()).await.unwrap();
    let booked = task.wait(1, Duration::from_secs(60)).await.unwrap();
    assert_eq!(Vec::from_iter(booked), orders(&database, "book").await);
    assert_eq!(orders(&database, "reserve").await.len(), 1);
}

#[tokio::test]
async fn a_result_that_cannot_be_kept_rolls_back() {
    let database = &shop(in_memory().await).await;
    let work =
        async |open: &mut _| insert::<SqlitePool>(open, "large").await.map(|it| it.repeat(10_000));
    let outcome = forgetful()
        .run(Job::new("order", 1), async |it| it.step_in(database, "a", work).await)
        .await;
    assert!(format!("{outcome:?}").contains("256 KiB"), "{outcome:?}");
    assert!(orders(database, "large").await.is_empty());
}

#[tokio::test]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn a_fault_that_no_retry_mends_is_not_configured_and_names_its_fix() {
    let postgres = Postgres::start().await;
    let database = &Database::new(postgres.pool(2).await);
    let says = async |statement: &'static str, fix: &str| {
        let work = async |open: &mut sqlx::PgTransaction<'static>| {
            let _ = sqlx::query(statement).execute(&mut **open).await;
            anyhow::Ok(())
        };
        let work = async |attempt: Attempt| attempt.step_in(database, "a", work).await;
        let Outcome::Failed(error) = forgetful().run(Job::new("order", 1), work).await else {
            panic!("{statement} was committed")
        };
        let said = format!("{:#}", anyhow!(error));
        assert!(said.starts_with("not-configured") && said.contains(fix), "{said}");
    };
    says("SELECT 1", "call `migrate`").await;
    sqlx::raw_sql(idempotent_core::Dialect::Postgres.schema())
        .execute(database.pool())
        .await
        .unwrap();
    sql::<PgPool>(
        database.pool(),
        "CREATE TABLE once (n int UNIQUE DEFERRABLE INITIALLY DEFERRED)",
    )
    .await;
    says("SELECT 1 / 0", "return that error").await;
    says("SET LOCAL search_path = tenant", "`search_path`").await;
    says("INSERT INTO once VALUES (1), (1)", "refused the commit").await;
    assert!(receipts(database).await.is_empty());
}

#[tokio::test]
async fn a_key_that_was_freed_half_way_gets_none_from_its_earlier_use() {
    let (database, engine) = (&shop(in_memory().await).await, forgetful());
    let run = async |millis, is_busy| {
        let work = async |attempt: Attempt| {
            attempt.step("reserve", async { anyhow::Ok(()) }).await?;
            if is_busy {
                attempt.overrule(Disposition::Free);
                anyhow::bail!("busy");
            }
            step(&attempt, database, "daily").await
        };
        engine.run(Job::new("order", 1).ttl(Duration::from_millis(millis)), work).await
    };
    ran(run(1, false).await);
    pause(20).await;
    assert_eq!(summary(&run(60_000, true).await), "failed");
    ran(run(60_000, false).await);
    assert_eq!(orders(database, "daily").await.len(), 2);
}

#[tokio::test]
async fn no_step_follows_one_that_was_dropped_in_flight() {
    let database = &shop(in_memory().await).await;
    let work = async |attempt: Attempt| {
        let hangs = async |_: &mut _| std::future::pending::<anyhow::Result<()>>().await;
        let book = attempt.step_in(database, "book", hangs);
        assert!(tokio::time::timeout(Duration::from_millis(50), book).await.is_err());
        attempt.step("refund", async { anyhow::Ok(()) }).await
    };
    let outcome = forgetful().run(Job::new("order", 1), work).await;
    assert!(format!("{outcome:?}").contains("may have committed"), "{outcome:?}");
}

#[tokio::test]
async fn a_database_that_is_made_for_one_request_purges_too() {
    let (lasting, engine) = (shop(in_memory().await).await, forgetful());
    let work = async |it| step(&it, &Database::new(lasting.pool().clone()), "once").await;
    ran(engine.run(Job::new("order", 1).ttl(Duration::from_millis(1)), work).await);
    until("it is purged", async || receipts(&lasting).await.is_empty()).await;
}
