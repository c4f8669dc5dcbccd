//! Accepted work ends in a result or before a person.

use std::{
    collections::HashSet,
    rc::Rc,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::SeqCst},
    },
    time::Duration,
};

use actix_web::{HttpResponse, Result, error::ErrorInternalServerError, post, web};
use anyhow::{bail, ensure};
use futures::TryStreamExt;
use idempotent_actix::{
    Attempt, Idempotency, Job, KeyState, Lookup, MemoryStore, OnUnknown, RefusalCode, Task,
    Transaction, Unfinished, idempotent, testing::TestStore,
};
use idempotent_tests::{
    app::Server,
    faulty::Faulty,
    jobs::summary,
    memcached::Memcached,
    pause,
    postgres::Postgres,
    proxy::Proxy,
    redis::Redis,
    shards::Twemproxy,
    topology::{Cluster, Sentinels},
    until,
};
use tokio::sync::Semaphore;

pub const LONG: Duration = Duration::from_secs(60);

pub async fn held(idempotency: &Idempotency) -> Vec<Unfinished> {
    idempotency.held().try_collect().await.unwrap()
}

async fn parked(idempotency: &Idempotency) -> Unfinished {
    until("a task is parked", async || idempotency.count_held().await.unwrap() == 1).await;
    held(idempotency).await.remove(0)
}

async fn state(idempotency: &Idempotency, name: &str, key: u32) -> Option<KeyState> {
    idempotency.status(&Lookup::new(name, key)).await.unwrap().map(|it| it.state)
}

/// Fails its first `failures` attempts, after a step. Gives the attempt of the step, and its own.
async fn flaky(attempt: Attempt, failures: u32) -> anyhow::Result<(u32, u32)> {
    let not_send = Rc::new(attempt.number());
    let first = attempt.step("first", async { anyhow::Ok(*not_send) }).await?;
    ensure!(attempt.number() > failures, "attempt {not_send} failed");
    ensure!(attempt.follows_unknown() == (failures > 0));
    Ok((first, attempt.number()))
}

/// One server only submits, and the other takes.
pub async fn keeps_tasks(submitter: Idempotency, taker: Idempotency) {
    // The burst queues on two rows, which takes a while on a busy machine.
    let submitter = submitter.store_timeout_ms(20_000);
    let submit = submitter.task("flaky", flaky).concurrency(0).start();
    let burst = [1, 2].repeat(60).into_iter().map(async |key| submit.submit(key, &(key - 1)).await);
    futures::future::try_join_all(burst).await.unwrap();
    assert_eq!(submit.submit(1, &9).await.unwrap_err().code(), RefusalCode::RequestMismatch);
    submit.caller(7).submit(1, &2).await.unwrap();
    assert_eq!(state(&taker, "flaky", 1).await, Some(KeyState::Waiting));
    assert_eq!(submit.wait(1, Duration::from_millis(30)).await.unwrap(), None);

    let take = taker.task("flaky", flaky).attempts(2).start();
    assert_eq!(submit.wait(1, LONG).await.unwrap(), Some((1, 1)));
    assert_eq!(submit.wait(2, LONG).await.unwrap(), Some((1, 2)));
    let entry = parked(&submitter).await;
    assert_eq!((entry.last_error(), entry.attempt()), (Some("attempt 2 failed"), 2));
    assert!(entry.is_task() && entry.caller().is_some_and(|it| it == 7));
    assert!(submitter.release(&entry.lookup()).await.unwrap());
    assert_eq!(submit.caller(7).wait(1, LONG).await.unwrap(), Some((1, 3)));

    for key in [3, 3, 1] {
        take.submit(key, &0).await.unwrap();
        assert_eq!(take.wait(key, LONG).await.unwrap(), Some((1, 1)));
    }
    assert_eq!(take.submit(3, &9).await.unwrap_err().code(), RefusalCode::RequestMismatch);
    assert!(taker.drain(LONG).await);
    assert_eq!(submitter.count_held().await.unwrap(), 0);
}

#[tokio::test]
async fn tasks_in_memory() {
    let store = MemoryStore::new();
    keeps_tasks(Idempotency::new(store.clone()), Idempotency::new(store)).await;
}

#[tokio::test]
async fn the_same_key_and_input_again_make_no_second_task() {
    let (idempotency, runs) = (Idempotency::memory(), Arc::new(AtomicU32::new(0)));
    let work = async move |_, _: ()| anyhow::Ok(runs.fetch_add(1, SeqCst) + 1);
    let task = idempotency.task("counted", work).start();
    for (key, run) in [(1, 1), (1, 1), (2, 2)] {
        task.submit(key, &()).await.unwrap();
        assert_eq!(task.wait(key, LONG).await.unwrap(), Some(run));
    }
}

async fn keeps_tasks_at(address: &str) {
    let connect = async || Idempotency::connect(address).await.unwrap().prefix("o'{a}%");
    keeps_tasks(connect().await, connect().await).await;
}

#[tokio::test]
#[ignore = "needs Redis and PostgreSQL: use tests/run"]
async fn tasks_on_every_shared_store() {
    let (redis, sentinels, cluster, postgres) = tokio::join!(
        Redis::with("appendonly yes"),
        Sentinels::start(),
        Cluster::start(),
        Postgres::start()
    );
    let addresses = [redis.url(), sentinels.address(), cluster.address(), postgres.url()];
    futures::future::join_all(addresses.iter().map(|it| keeps_tasks_at(it))).await;
    let (index, rows) = (["ZCARD", "o'{a}%:index"], "SELECT count(*) FROM idempotent_index");
    let pool = postgres.pool(1).await;
    until(
        "only the name, its takers, the three times of sweeps and one event have entries",
        async || {
            let rows: i64 = sqlx::query_scalar(rows).fetch_one(&pool).await.unwrap();
            (redis.query::<u32>(&index).await, rows) == (14, 7)
        },
    )
    .await;
}

#[tokio::test]
#[ignore = "needs twemproxy: use tests/run"]
async fn tasks_behind_twemproxy() {
    let proxy = Twemproxy::start().await;
    let connect =
        || Idempotency::redis(format!("127.0.0.1:{}", proxy.port)).unwrap().allow_data_loss();
    keeps_tasks(connect(), connect()).await;
}

#[tokio::test]
#[ignore = "needs Redis 6.2: use tests/run"]
async fn tasks_on_redis_6() {
    let redis = Redis::build("REDIS_6_SERVER").await;
    redis.run("CONFIG SET appendonly yes").await;
    keeps_tasks_at(&redis.url()).await;
}

#[tokio::test]
#[ignore = "needs Memcached: use tests/run"]
async fn memcached_and_a_store_without_an_index_refuse_a_task() {
    let memcached = Memcached::start().await;
    let connected = Idempotency::connect(memcached.url()).await.unwrap();
    for idempotency in [connected, Idempotency::new(Faulty::default())] {
        let refusal = idempotency.task("flaky", flaky).start().submit(1, &0).await.unwrap_err();
        assert!(format!("{refusal:?}").contains("cannot keep tasks"), "{refusal:?}");
        assert_eq!(state(&idempotency, "flaky", 1).await, None);
    }
}

#[tokio::test]
async fn under_hold_a_panic_parks_it_and_a_person_gives_the_result() {
    let idempotency = Idempotency::memory();
    let work = async |_, _: ()| -> anyhow::Result<u32> { panic!("no {}", 7) };
    let task = idempotency.task("odd", work).on_unknown(OnUnknown::Hold).start();
    task.submit(1, &()).await.unwrap();
    let entry = parked(&idempotency).await;
    assert_eq!((entry.last_error(), entry.attempt()), (Some("it panicked: no 7"), 1));
    let job = idempotency.run(Job::new("odd", 1), async |_| anyhow::Ok(1)).await;
    assert_eq!(summary(&job), "request-mismatch", "a job must not take a task's record");
    assert!(idempotency.resolve(&entry.lookup(), HttpResponse::Ok().json(5)).await.unwrap());
    assert_eq!(task.wait(1, LONG).await.unwrap(), Some(5));
}

#[tokio::test]
async fn a_lapsed_lease_is_taken_over_and_each_crash_counts() {
    let store = TestStore::new();
    let idempotency = Idempotency::new(store.clone());
    let task = idempotency.task("flaky", flaky).attempts(2).start();
    for (key, crashes) in [(1, 1), (2, 2)] {
        (0..crashes).for_each(|_| store.abandon_next_attempt());
        task.submit(key, &(crashes.min(1))).await.unwrap();
        until("it ends", async || {
            store.advance(Duration::from_secs(1));
            matches!(
                state(&idempotency, "flaky", key).await,
                Some(KeyState::Succeeded | KeyState::Unknown)
            )
        })
        .await;
    }
    assert_eq!(task.wait(1, LONG).await.unwrap(), Some((1, 2)));
    let entry = parked(&idempotency).await;
    assert!(entry.attempt() == 2 && entry.last_error().unwrap().contains("server stopped"));
}

#[tokio::test]
async fn the_delay_grows_and_a_task_that_wakes_a_day_later_is_parked() {
    let store = TestStore::new();
    let idempotency = Idempotency::new(store.clone());
    idempotency.task("flaky", flaky).start().submit(1, &99).await.unwrap();
    let mut seconds = 1.0;
    for attempt in 1..=6 {
        let mut next_try = None;
        until("the attempt fails", async || {
            let entry = idempotency.find_unfinished(&Lookup::new("flaky", 1)).await.unwrap();
            next_try = entry.filter(|it| it.attempt() == attempt).and_then(|it| it.next_try_at());
            next_try.is_some()
        })
        .await;
        let delay =
            next_try.unwrap().duration_since(std::time::SystemTime::now()).unwrap_or_default();
        assert!(
            (0.75 * seconds - 2.0..=1.25 * seconds).contains(&delay.as_secs_f64()),
            "{delay:?}"
        );
        idempotency.run_due_tasks().await.unwrap();
        store.advance(if attempt < 6 { delay } else { Duration::from_secs(24 * 3600) });
        seconds *= 2.5;
    }
    let entry = parked(&idempotency).await;
    assert!(
        entry.attempt() == 6
            && entry.last_error().unwrap().contains("longer ago than its `retry_for`"),
        "{entry:?}"
    );
}

#[tokio::test]
async fn work_that_no_server_takes_or_can_read_comes_before_a_person_and_is_kept() {
    let store = TestStore::new();
    let server = || Idempotency::new(store.clone());
    let (old, new) = (server(), server());
    new.task("other", flaky).start();
    let task = old.task("flaky", flaky).concurrency(0).start();
    task.submit(1, &0).await.unwrap();
    assert_eq!(new.count_held().await.unwrap(), 0);
    store.advance(Duration::from_secs(3 * 24 * 3600));
    assert!(parked(&new).await.last_error().unwrap().contains("no server takes"));
    assert_eq!(new.unfinished().try_collect::<Vec<_>>().await.unwrap().len(), 1);

    new.task("flaky", async |_, text: String| anyhow::Ok(text)).start();
    until("it is parked", async || {
        store.advance(Duration::from_secs(10));
        state(&new, "flaky", 1).await == Some(KeyState::Unknown)
    })
    .await;
    let entry = parked(&old).await;
    assert_eq!(
        (entry.last_error(), entry.attempt()),
        (Some("its input no longer fits its type"), 0)
    );
    assert!(new.drain(LONG).await);
    server().task("flaky", flaky).start();
    assert!(old.release(&entry.lookup()).await.unwrap());
    assert_eq!(task.wait(1, LONG).await.unwrap(), Some((1, 1)));
}

#[tokio::test]
async fn concurrency_bounds_a_server_and_a_drain_waits_and_takes_no_more() {
    let (store, gate, begun) =
        (MemoryStore::new(), Arc::new(Semaphore::new(0)), Arc::new(AtomicU32::new(0)));
    let declare = |idempotency: &Idempotency| {
        let (gate, begun) = (gate.clone(), begun.clone());
        let work = async move |_, _: ()| {
            begun.fetch_add(1, SeqCst);
            gate.acquire().await.map(|turn| turn.forget())
        };
        idempotency.task("gated", work).concurrency(3).start()
    };
    let first = Idempotency::new(store.clone());
    let task = declare(&first);
    for key in 0..300 {
        task.submit(key, &()).await.unwrap();
    }
    until("three run", async || begun.load(SeqCst) == 3).await;
    let mut drain = Box::pin(first.drain(LONG));
    assert!(tokio::time::timeout(Duration::from_millis(1200), &mut drain).await.is_err());
    task.submit(300, &()).await.unwrap();
    gate.add_permits(301);
    assert!(drain.await);
    assert_eq!(begun.load(SeqCst), 3);
    declare(&Idempotency::new(store));
    for key in 0..=300 {
        assert_eq!(task.wait(key, LONG).await.unwrap(), Some(()));
    }
    assert_eq!(begun.load(SeqCst), 301);
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn an_input_is_bounded_encrypted_and_gone_when_the_task_ends() {
    let redis = Redis::with("appendonly yes").await;
    let stored = async || {
        let mut all = String::new();
        for name in redis.keys().await {
            all += &String::from_utf8_lossy(
                &redis.try_query::<Vec<u8>>(&["GET", &name]).await.unwrap_or_default(),
            );
        }
        all
    };
    let work = async |_, card: String| {
        if card.is_empty() { bail!("no card") } else { Ok("receipt".to_owned()) }
    };
    for is_shown in [false, true] {
        let server = || match is_shown {
            true => redis.idempotency(),
            false => {
                redis.idempotency().prefix("sealed").encrypt_with("A".repeat(43).parse().unwrap())
            }
        };
        let idempotency = server();
        let task = idempotency.task("pay", work).concurrency(0).start().caller(7);
        let refusal = task.submit(0, &"x".repeat(256 << 10)).await.unwrap_err();
        assert_eq!(refusal.code(), RefusalCode::RequestTooLarge);
        task.submit(1, &"card-4242".to_owned()).await.unwrap();
        assert_eq!(stored().await.contains("card-4242"), is_shown);
        server().task("pay", work).start();
        assert_eq!(task.wait(1, LONG).await.unwrap().unwrap(), "receipt");
        assert!(!stored().await.contains("card-4242"));
        assert_eq!(idempotency.erase(7).await.unwrap().erased, 1);
        assert_eq!(task.wait(1, LONG).await.unwrap_err().code(), RefusalCode::ResponseUnavailable);
    }
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn a_task_that_no_server_can_open_is_counted() {
    let redis = Redis::with("appendonly yes").await;
    let sealed = redis.idempotency().encrypt_with("A".repeat(43).parse().unwrap());
    sealed.task("flaky", flaky).concurrency(0).start().submit(1, &0).await.unwrap();
    redis.idempotency().task("flaky", flaky).start();
    parked(&redis.idempotency()).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn a_burst_on_a_row_that_was_locked_does_not_queue_one_by_one() {
    let postgres = Postgres::start().await;
    let (proxy, pool) = tokio::join!(Proxy::to(postgres.port), postgres.pool(1));
    let start = async |url: String| {
        let connected = Idempotency::connect(url).await.unwrap().store_timeout_ms(20_000);
        connected.task("flaky", flaky).concurrency(0).start()
    };
    start(postgres.url()).await.submit(0, &0).await.unwrap();
    let submit = start(Postgres::url_at(proxy.port)).await;
    let mut other = pool.begin().await.unwrap();
    sqlx::query("SELECT FROM idempotent_index FOR UPDATE").execute(&mut *other).await.unwrap();
    proxy.delay_replies(100);
    // Each begins by announcing the task's name, in one row.
    let burst = futures::future::try_join_all((0..1500).map(|key| submit.submit(key, &0)));
    let unlock = async {
        pause(3000).await;
        other.rollback().await.unwrap();
    };
    assert_eq!(tokio::join!(burst, unlock).0.unwrap().len(), 1500);
}

#[tokio::test]
async fn a_set_in_any_order_is_one_input() {
    let idempotency = Idempotency::memory();
    let task = idempotency.task("sum", async |_, all: HashSet<u32>| anyhow::Ok(all.len())).start();
    for _ in 0..20 {
        task.submit(1, &HashSet::from_iter(0..9)).await.unwrap();
    }
    assert_eq!(task.wait(1, LONG).await.unwrap(), Some(9));
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn an_idle_server_asks_once_for_all_its_names() {
    let redis = Redis::with("appendonly yes").await;
    let idempotency = redis.idempotency();
    for name in 0..20 {
        idempotency.task(format!("name-{name}"), flaky).start();
    }
    until("all are told", async || redis.query::<u32>(&["ZCARD", "idem:index"]).await == 40).await;
    let (before, start) = (redis.calls("evalsha").await, std::time::Instant::now());
    pause(3000).await;
    assert!(redis.calls("evalsha").await - before <= start.elapsed().as_secs() + 2);
}

#[post("/orders/{status}")]
#[idempotent]
async fn place_order(
    attempt: Attempt,
    mut transaction: Transaction,
    status: web::Path<u16>,
    ship: web::Data<Task<u32, ()>>,
) -> Result<HttpResponse> {
    let sql = "INSERT INTO orders VALUES (1); SET LOCAL search_path = ''";
    sqlx::raw_sql(sql)
        .execute(transaction.connection().await?)
        .await
        .map_err(ErrorInternalServerError)?;
    for _ in 0..2 {
        ship.submit_in(&mut transaction, attempt.key(), &7).await?;
    }
    let other = ship.submit_in(&mut transaction, attempt.key(), &8).await;
    assert_eq!(other.unwrap_err().code(), RefusalCode::RequestMismatch);
    let path = sqlx::query_scalar("SHOW search_path").fetch_one(transaction.connection().await?);
    assert_eq!(path.await.ok(), Some("\"\"".to_owned()));
    Ok(HttpResponse::new((*status).try_into().unwrap()))
}

#[tokio::test]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn a_task_in_a_transaction_exists_only_if_that_commits_and_has_its_own() {
    let postgres = Postgres::start().await;
    let pool = postgres.pool(1).await;
    sqlx::raw_sql("CREATE TABLE orders (n int); CREATE TABLE parcels (n int)")
        .execute(&pool)
        .await
        .unwrap();
    let idempotency =
        Idempotency::new(postgres.store(4).await).encrypt_with("A".repeat(43).parse().unwrap());
    let work = async |attempt: Attempt, _: u32| {
        let mut transaction = attempt.transaction();
        sqlx::query("INSERT INTO parcels VALUES (1)")
            .execute(transaction.connection().await?)
            .await?;
        ensure!(attempt.number() > 1, "the first attempt rolls back");
        Ok(())
    };
    let ship = web::Data::new(idempotency.task("ship", work).start());
    let shared = ship.clone();
    let server = Server::start(idempotency.clone(), move |app| {
        _ = app.app_data(shared.clone()).service(place_order)
    });
    server.keyed("/orders/502", "1").await.is("502");
    server.keyed("/orders/409", "2").await.is("409");
    server.keyed("/orders/201", "3").await.is("201");
    assert_eq!(ship.wait("3", LONG).await.unwrap(), Some(()));
    for key in ["1", "2"] {
        assert_eq!(idempotency.status(&Lookup::new("ship", key)).await.unwrap(), None);
    }
    let counts =
        sqlx::query_as("SELECT (SELECT count(*) FROM orders), (SELECT count(*) FROM parcels)");
    assert_eq!(counts.fetch_one(&pool).await.ok(), Some((1_i64, 1_i64)));
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn the_checkout_example_finishes_its_order_after_a_kill() {
    let redis = Redis::with("appendonly yes").await;
    let url = redis.url();
    let start = async || crate::start_example("checkout", &[("STORE_URL", &url)]).await;
    let mut first = start().await;
    let order = |item| format!(r#"{{"item": "{item}", "cents": 500}}"#);
    for item in ["lamp", "unicorn"] {
        let call = first.client.post("/api/orders").key(item).header("Cookie", "user=ada");
        call.json(order(item)).send().await.is("202");
    }
    first.process.kill();
    let second = start().await;
    let pending = second.client.post("/api/orders").key("desk").header("Cookie", "user=ada");
    pending.json(r#"{"item": "desk", "cents": 900, "card": "pending"}"#).send().await.is("202");
    second.process.says("/webhooks/paid").await;
    let command = second.process.lines_with("/webhooks/paid").remove(0);
    let webhook = second.client.post("/webhooks/paid").json(command.split('\'').nth(1).unwrap());
    assert_eq!(webhook.send().await.text(), "The order goes on.\n");
    for line in ["Shipped lamp", "Refunded", "Shipped desk"] {
        second.process.says(line).await;
    }
    assert_eq!(second.process.lines_with("Charged 500"), [""; 0]);
}
