//! Tasks that sleep, and that wait for a signal.

mod beside;
mod crossing;
mod deploys;
mod unseen;

use std::{
    pin::pin,
    sync::Arc,
    time::{Duration, SystemTime},
};

use actix_web::{HttpResponse, Result, post};
use futures::future::{join, select};
use idempotent_actix::{
    Attempt, Idempotency, Job, KeyState, KeyStatus, Lookup, OnUnknown, RefusalCode, Sent, Task,
    WaitsFor, idempotent, testing::TestStore,
};
use idempotent_tests::{app::Server, pause, postgres::Postgres, redis::Redis, until};
use parking_lot::Mutex;

use self::beside::soon;
use super::{LONG, held};

const MINUTE: Duration = Duration::from_secs(60);
pub const DAY: Duration = Duration::from_secs(24 * 60 * 60);
const KEY: &str = "AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh8=";

/// Waits half an hour for its payment, then as many days as its input says. Gives the payment.
async fn order(attempt: Attempt, days: u32) -> anyhow::Result<Option<String>> {
    attempt.step("authorise", async { anyhow::Ok(()) }).await?;
    let Some(paid) = attempt.signal::<String>("paid", 30 * MINUTE).await? else { return Ok(None) };
    attempt.sleep("cooling-off", days * DAY).await?;
    anyhow::ensure!(attempt.number() == 1, "a wait has cost an attempt");
    attempt.step("pay-out", async { anyhow::Ok(Some(paid)) }).await
}

type Orders = Task<u32, Option<String>>;

fn orders_on(idempotency: &Idempotency) -> Orders {
    idempotency.task("order", order).attempts(1).on_unknown(OnUnknown::Hold).start()
}

pub fn test_service() -> (TestStore, Idempotency) {
    let store = TestStore::new();
    (store.clone(), Idempotency::new(store))
}

pub async fn status(idempotency: &Idempotency, name: &str, key: u32) -> KeyStatus {
    idempotency.status(&Lookup::new(name, key)).await.unwrap().unwrap()
}

async fn waits_for(idempotency: &Idempotency, key: u32) -> Option<WaitsFor> {
    status(idempotency, "order", key).await.waiting.map(|it| it.what)
}

async fn send(orders: &Orders, key: u32, value: &str) -> Sent {
    orders.send(key, "paid", &value.to_owned()).await.unwrap()
}

async fn paid(orders: &Orders, key: u32) -> Option<String> {
    orders.wait(key, LONG).await.unwrap().expect("a result")
}

#[tokio::test]
async fn a_task_waits_for_its_signal_then_sleeps_and_costs_no_attempt_or_alert() {
    let (store, idempotency) = test_service();
    let orders = orders_on(&idempotency);
    orders.submit(1, &14).await.unwrap();
    idempotency.run_due_tasks().await.unwrap();
    let waiting = status(&idempotency, "order", 1).await;
    assert_eq!((waiting.state, waiting.attempt), (KeyState::Waiting, 1));
    let json = serde_json::to_value(&waiting).unwrap();
    assert_eq!(
        (&json["waiting"]["for"], &json["waiting"]["name"]),
        (&"signal".into(), &"paid".into())
    );
    let left = waiting.waiting.unwrap().until.duration_since(SystemTime::now()).unwrap();
    assert!((29 * MINUTE..=30 * MINUTE).contains(&left), "{left:?}");

    assert_eq!(
        [send(&orders, 1, "first").await, send(&orders, 1, "second").await],
        [Sent::Accepted; 2]
    );
    for time in [Duration::ZERO, 14 * DAY - MINUTE] {
        store.advance(time);
        idempotency.run_due_tasks().await.unwrap();
        assert_eq!(waits_for(&idempotency, 1).await, Some(WaitsFor::Sleep("cooling-off".into())));
        assert!(held(&idempotency).await.is_empty());
        orders.submit(1, &14).await.unwrap();
    }
    store.advance(MINUTE);
    idempotency.run_due_tasks().await.unwrap();
    assert_eq!(paid(&orders, 1).await.unwrap(), "first");
    assert_eq!(send(&orders, 1, "third").await, Sent::Accepted);
}

#[tokio::test]
async fn a_signal_may_come_before_the_submit_for_the_ttl_and_is_too_late_after_the_limit() {
    let (store, idempotency) = test_service();
    let orders = orders_on(&idempotency);
    send(&orders, 1, "expired").await;
    store.advance(DAY / 2);
    assert_eq!(send(&orders, 2, "early").await, Sent::Accepted);
    send(&orders.caller("eve"), 3, "another's").await;
    store.advance(DAY / 2 + MINUTE);
    idempotency.run_due_tasks().await.unwrap();
    orders.submit_all([(1, 0), (2, 0), (3, 0)]).await.unwrap();
    idempotency.finish_tasks(&store).await.unwrap();
    assert_eq!(paid(&orders, 2).await.unwrap(), "early");
    for key in [1, 3] {
        assert_eq!(
            (paid(&orders, key).await, send(&orders, key, "late").await),
            (None, Sent::TooLate)
        );
    }
}

#[tokio::test]
async fn a_signal_outlasts_the_ttl_while_its_task_sleeps_and_may_be_null_or_large() {
    let (store, idempotency) = test_service();
    let work = async |attempt: Attempt, (): ()| {
        attempt.sleep_until("opening", SystemTime::now() + 200 * DAY).await?;
        let empty = attempt.signal::<()>("empty", MINUTE).await?;
        let large = attempt.signal::<String>("large", Duration::MAX).await?.unwrap_or_default();
        let own = attempt.step("own", async { anyhow::Ok("y".repeat(200_000)) }).await?;
        anyhow::Ok((empty.is_some(), large.len() + own.len()))
    };
    let task = idempotency.task("order", work).start();
    task.submit(1, &()).await.unwrap();
    task.send(1, "empty", &()).await.unwrap();
    let too_large = task.send(1, "large", &"x".repeat(300_000)).await;
    assert_eq!(too_large.unwrap_err().code(), RefusalCode::RequestTooLarge);
    task.send(1, "large", &"x".repeat(200_000)).await.unwrap();
    for _ in 0..400 {
        idempotency.run_due_tasks().await.unwrap();
        store.advance(DAY / 2);
    }
    idempotency.finish_tasks(&store).await.unwrap();
    assert_eq!(task.wait(1, LONG).await.unwrap(), Some((true, 400_000)));
}

#[tokio::test]
async fn steps_beside_a_wait_end_first_and_a_crash_neither_repeats_them_nor_restarts_it() {
    let ((store, idempotency), log) = (test_service(), Arc::new(Mutex::new(Vec::new())));
    let own = log.clone();
    let work = async move |attempt: Attempt, (): ()| {
        let note = async |name| {
            pause(30).await;
            own.lock().push(name);
            anyhow::Ok(())
        };
        let (slept, sent) =
            join(attempt.sleep("night", DAY), attempt.step("mail", note("mail"))).await;
        slept?;
        sent?;
        attempt.step("charge", note("charge")).await?;
        attempt.step("ship", note("ship")).await?;
        anyhow::Ok(attempt.number())
    };
    let task = idempotency.task("order", work).start();
    task.submit(1, &()).await.unwrap();
    idempotency.run_due_tasks().await.unwrap();
    assert_eq!(*log.lock(), ["mail"]);
    store.crash_after_step("charge");
    store.advance(DAY);
    idempotency.run_due_tasks().await.unwrap();
    assert_eq!(task.wait(1, LONG).await.unwrap(), Some(2));
    assert_eq!(*log.lock(), ["mail", "charge", "ship"]);
}

#[tokio::test]
async fn a_wait_that_cannot_be_kept_is_refused_with_its_fix() {
    let (store, idempotency) = test_service();
    let work = async |attempt: Attempt, slip: u32| {
        let sleep = |name| attempt.sleep(name, MINUTE);
        match slip {
            0 => attempt.step("outer", sleep("inner")).await?,
            1 => _ = select(pin!(sleep("one")), pin!(sleep("other"))).await,
            3 => _ = select(pin!(sleep("limit")), pin!(attempt.step("ship", soon(Ok(()))))).await,
            _ => {
                let own = attempt.clone();
                actix_web::rt::spawn(async move { own.sleep("apart", MINUTE).await }).await??
            }
        }
        anyhow::Ok(())
    };
    let task = idempotency.task("order", work).attempts(1).start();
    let fixes = ["between two steps", "one thing at a time", "by the task itself", "never win"];
    for (slip, fix) in (0..).zip(fixes) {
        task.submit(slip, &slip).await.unwrap();
        idempotency.finish_tasks(&store).await.unwrap();
        let error = status(&idempotency, "order", slip).await.last_error.unwrap();
        assert!(error.contains(fix), "{error}");
    }
}

#[actix_web::test]
async fn a_handler_and_a_job_cannot_wait() {
    #[post("/sleep")]
    #[idempotent]
    async fn sleeps(attempt: Attempt) -> Result<HttpResponse> {
        attempt.sleep("night", DAY).await?;
        Ok(HttpResponse::Ok().finish())
    }
    Server::in_memory(|app| _ = app.service(sleeps))
        .keyed("/sleep", "k")
        .await
        .is("500 not-configured");
    let logs = idempotent_tests::logs::Logs::capture();
    let work =
        async |attempt: Attempt| attempt.signal::<u32>("paid", DAY).await.map_err(|it| it.code());
    let outcome = Idempotency::memory().run(Job::new("order", 1), work).await;
    assert!(format!("{outcome:?}").contains("NotConfigured"), "{outcome:?}");
    assert!(logs.text().contains("move this work to a task"), "{}", logs.text());
}

#[tokio::test]
async fn an_erasure_takes_a_signal_that_has_no_task_and_keeps_a_waiting_task_whole() {
    let (store, idempotency) = test_service();
    let orders = orders_on(&idempotency).caller("ada");
    send(&orders, 1, "no task yet").await;
    orders.submit(2, &3).await.unwrap();
    send(&orders, 2, "kept").await;
    idempotency.run_due_tasks().await.unwrap();
    let erasure = idempotency.erase("ada").await.unwrap();
    assert_eq!((erasure.erased, erasure.left.len()), (1, 1));
    orders.submit(1, &0).await.unwrap();
    idempotency.run_due_tasks().await.unwrap();
    store.advance(30 * MINUTE);
    idempotency.run_due_tasks().await.unwrap();
    assert_eq!(paid(&orders, 1).await, None);
    idempotency.finish_tasks(&store).await.unwrap();
    assert_eq!(paid(&orders, 2).await.unwrap(), "kept");
}

#[tokio::test]
#[ignore = "needs Redis and PostgreSQL: use tests/run"]
async fn a_move_and_encryption_keep_waits_and_signals_whole() {
    let (redis, postgres) = (Redis::with("appendonly yes").await, Postgres::start().await);
    let connect =
        async |url| Idempotency::connect(url).await.unwrap().encrypt_with(KEY.parse().unwrap());
    let old = connect(redis.url()).await;
    let orders = orders_on(&old);
    orders.submit_all([(1, 0), (2, 14)]).await.unwrap();
    send(&orders, 2, "hunter2").await;
    send(&orders, 3, "hunter3").await;
    let sleeps = Some(WaitsFor::Sleep("cooling-off".into()));
    until("it sleeps", async || waits_for(&old, 2).await == sleeps).await;
    for key in redis.keys().await.iter().filter(|key| !key.ends_with(":index")) {
        let bytes: Option<Vec<u8>> = redis.query(&["GET", key]).await;
        assert!(!String::from_utf8_lossy(&bytes.unwrap_or_default()).contains("hunter"));
    }
    assert!(old.drain(LONG).await);

    let moving = connect(postgres.url()).await.moving_from(connect(redis.url()).await);
    moving.finish_move().await.unwrap();
    let new = connect(postgres.url()).await;
    let orders = orders_on(&new);
    assert_eq!(send(&orders, 1, "after").await, Sent::Accepted);
    orders.submit(3, &0).await.unwrap();
    assert_eq!(
        [paid(&orders, 1).await.unwrap(), paid(&orders, 3).await.unwrap()],
        ["after", "hunter3"]
    );
    let waiting = status(&new, "order", 2).await.waiting.unwrap();
    assert_eq!(Some(waiting.what), sleeps);
    assert!(
        waiting.until > SystemTime::now() + 13 * DAY
            && waiting.until < SystemTime::now() + 15 * DAY
    );
}

#[tokio::test]
async fn a_step_that_fails_beside_a_wait_fails_the_attempt_and_does_not_run_twice() {
    let ((store, idempotency), charges) = (test_service(), Arc::new(Mutex::new(0)));
    let own = charges.clone();
    let work = async move |attempt: Attempt, (): ()| {
        let charge = async {
            *own.lock() += 1;
            Err::<(), _>(anyhow::anyhow!("the reply was lost"))
        };
        join(attempt.sleep("night", DAY), attempt.step("charge", charge)).await.1
    };
    idempotency
        .task("order", work)
        .on_unknown(OnUnknown::Hold)
        .start()
        .submit(1, &())
        .await
        .unwrap();
    idempotency.finish_tasks(&store).await.unwrap();
    assert_eq!((held(&idempotency).await.len(), *charges.lock()), (1, 1));
}

#[tokio::test]
async fn an_outage_as_a_wait_begins_does_not_lengthen_it() {
    let (store, idempotency) = test_service();
    let (own, date) = (store.clone(), SystemTime::now() + DAY);
    let work = async move |attempt: Attempt, (): ()| {
        (0..6).for_each(|_| own.fail_next_call());
        anyhow::Ok(attempt.sleep_until("date", date).await?)
    };
    idempotency.task("order", work).start().submit(1, &()).await.unwrap();
    idempotency.run_due_tasks().await.unwrap();
    assert!(idempotency.drain(LONG).await);
    let until = status(&idempotency, "order", 1).await.waiting.unwrap().until;
    assert!(until < date + Duration::from_millis(500), "{:?}", until.duration_since(date));
}

#[tokio::test]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn a_wait_inside_the_transaction_holds_the_task_and_commits_nothing() {
    let postgres = Postgres::start().await;
    let idempotency = Idempotency::new(postgres.store(4).await).store_timeout_ms(20_000);
    let work = async |attempt: Attempt, (): ()| {
        let mut transaction = attempt.transaction();
        sqlx::query("CREATE TABLE orders ()").execute(transaction.connection().await?).await?;
        anyhow::Ok(attempt.sleep("night", DAY).await?)
    };
    idempotency.task("order", work).start().submit(1, &()).await.unwrap();
    until("it is held", async || status(&idempotency, "order", 1).await.last_error.is_some()).await;
    let held = status(&idempotency, "order", 1).await;
    assert_eq!(held.state, KeyState::Unknown);
    assert!(held.last_error.unwrap().contains("wait first, then begin it"));
    let is_missing = sqlx::query_scalar::<_, bool>("SELECT to_regclass('orders') IS NULL");
    assert!(is_missing.fetch_one(&postgres.pool(1).await).await.unwrap());
}
