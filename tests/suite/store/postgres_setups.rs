//! PostgreSQL as services really set it up: busy pools, strict isolation, tenants and failovers.

mod databases;

use std::{cell::Cell, time::Duration};

use actix_web::{Result, post, web};
use futures::future::join_all;
use idempotent_actix::{Idempotency, IdempotencyFilter, OnUnknown, Transaction, idempotent};
use idempotent_core::{Attempt, Engine, Job, Outcome, PostgresStore, testing::check_store};
use idempotent_tests::{
    app::{Runs, Server},
    jobs::{all_are, fix_for, run, summary},
    postgres::Postgres,
    process::free_port,
    proxy::Proxy,
    until,
};
use sqlx::{Executor, PgPool, postgres::PgPoolOptions};
use tokio::time::timeout;

const LEASE: Duration = Duration::from_millis(1500);

async fn start(settings: &str) -> (Postgres, PgPool) {
    let postgres = Postgres::with(settings).await;
    let admin = postgres.pool(2).await;
    admin.execute("CREATE TABLE credits (key text)").await.unwrap();
    PostgresStore::new(admin.clone()).migrate().await.unwrap();
    (postgres, admin)
}

async fn behind_a_proxy(postgres: &Postgres, pool_size: u32) -> (Proxy, Engine) {
    let proxy = Proxy::to(postgres.port).await;
    let pool = PgPoolOptions::new().max_connections(pool_size);
    let pool = pool.connect_lazy(&Postgres::url_at(proxy.port)).unwrap();
    (proxy, Engine::new(PostgresStore::new(pool)))
}

async fn credits(pool: &PgPool) -> i64 {
    sqlx::query_scalar("SELECT count(*) FROM public.credits").fetch_one(pool).await.unwrap()
}

/// Runs `first`, then adds a credit, in the attempt's transaction.
async fn credit(attempt: &Attempt, first: &'static str) -> anyhow::Result<()> {
    let mut transaction = attempt.transaction();
    transaction.connection().await?.execute(first).await?;
    transaction.connection().await?.execute("INSERT INTO credits VALUES ('')").await?;
    Ok(())
}

async fn retry(engine: &Engine, key: &str) -> &'static str {
    summary(
        &engine.run(Job::new("credit", key).wait(Duration::ZERO), async |_| anyhow::Ok(())).await,
    )
}

#[tokio::test]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn handlers_that_take_the_whole_pool_starve_no_renewal() {
    let (postgres, admin) = start("").await;
    admin.execute("CREATE SCHEMA shop").await.unwrap();
    let options = PgPoolOptions::new().max_connections(4).after_connect(|connection, _| {
        Box::pin(async { connection.execute("SET search_path = shop").await.map(drop) })
    });
    let pool = options.connect_lazy(&Postgres::url_at(postgres.port)).unwrap();
    let store = PostgresStore::new(pool.clone());
    store.migrate().await.unwrap();
    let (engine, started, may_end) = (Engine::new(store), Cell::new(0), Cell::new(false));
    let keys = Vec::from_iter((0..20).map(|key| key.to_string()));
    let job = async |key: &String| {
        let work = async |_| {
            started.set(started.get() + 1);
            until("all have started", async || started.get() == keys.len()).await;
            let own = pool.begin().await?;
            until("the retries are over", async || may_end.get()).await;
            own.commit().await
        };
        summary(&engine.run(Job::new("credit", key).lease(LEASE), work).await)
    };
    let retries = async {
        until("the pool is taken", async || pool.size() == 4 && pool.num_idle() == 0).await;
        tokio::time::sleep(2 * LEASE).await;
        let answers = join_all(keys.iter().map(|key| retry(&engine, key))).await;
        may_end.set(true);
        answers
    };
    let (first, retried) = tokio::join!(join_all(keys.iter().map(job)), retries);
    assert_eq!((first, retried), (vec!["ran"; 20], vec!["in-progress"; 20]));
    let in_shop = sqlx::query_scalar::<_, i64>("SELECT count(*) FROM shop.idempotent_records");
    assert_eq!(in_shop.fetch_one(&admin).await.unwrap(), 20, "the pool's hook ran");
}

#[tokio::test]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn a_long_transaction_commits_at_every_isolation_level() {
    let check = async |default: &str, first: &'static str| {
        let (postgres, admin) =
            start(&format!("default_transaction_isolation = '{default}'")).await;
        let (engine, other) =
            (Engine::new(postgres.store(8).await), Engine::new(postgres.store(2).await));
        let job = async |key: &str| {
            let work = async |attempt| {
                credit(&attempt, first).await?;
                tokio::time::sleep(2 * LEASE).await;
                assert_eq!(retry(&other, key).await, "in-progress");
                anyhow::Ok(())
            };
            // The record would expire before the commit, if it were not renewed.
            let job = Job::new("credit", key).lease(LEASE).ttl(Duration::from_secs(1));
            let outcome = engine.run(job, work).await;
            assert_eq!(
                (summary(&outcome), retry(&other, key).await),
                ("ran", "replayed"),
                "{outcome:?}"
            );
        };
        join_all(["a", "b", "c", "d", "e", "f"].map(job)).await;
        assert_eq!(credits(&admin).await, 6);
        // Stopping it blocks this thread, so that waits until all the checks are done.
        postgres
    };
    tokio::join!(
        check("repeatable read", ""),
        check("serializable", ""),
        check("read committed", "SET TRANSACTION ISOLATION LEVEL SERIALIZABLE"),
    );
}

#[tokio::test]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn claims_and_migrations_race_at_every_isolation_level() {
    for level in ["repeatable read", "serializable"] {
        let postgres = Postgres::with(&format!("default_transaction_isolation = '{level}'")).await;
        let store = PostgresStore::new(postgres.pool(8).await);
        join_all((0..8).map(|_| store.migrate())).await.into_iter().for_each(Result::unwrap);
        check_store(store.clone()).await;
        all_are("ran", &Engine::new(store), 0..120).await;
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn a_tenants_search_path_and_role_commit_and_hold_for_deferred_checks() {
    let (postgres, admin) = start("").await;
    let tenant =
        "CREATE ROLE tenant; CREATE SCHEMA acme AUTHORIZATION tenant; SET LOCAL ROLE tenant;
        CREATE TABLE acme.credits (key text); CREATE TABLE acme.checks (seen text);
        CREATE FUNCTION acme.check() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN INSERT INTO checks VALUES (current_user); RETURN NULL; END';
        CREATE CONSTRAINT TRIGGER late AFTER INSERT ON acme.credits INITIALLY DEFERRED
            FOR EACH ROW EXECUTE FUNCTION acme.check()";
    admin.execute(tenant).await.unwrap();
    let engine = Engine::new(postgres.store(1).await);
    for first in
        ["SET LOCAL search_path = acme", "SET LOCAL ROLE tenant; SET LOCAL search_path = acme"]
    {
        let outcome =
            engine.run(Job::new("credit", first), async |it| credit(&it, first).await).await;
        assert_eq!(
            (summary(&outcome), retry(&engine, first).await),
            ("ran", "replayed"),
            "{outcome:?}"
        );
    }
    let seen = sqlx::query_scalar::<_, String>("SELECT seen FROM acme.checks ORDER BY seen");
    assert_eq!(seen.fetch_all(&admin).await.unwrap(), ["tenant", "test"]);
}

async fn gated_credit(mut transaction: Transaction, runs: Runs) -> Result<&'static str> {
    transaction.connection().await?.execute("INSERT INTO credits VALUES ('')").await.unwrap();
    runs.add_and_wait().await;
    Ok("credited")
}

#[post("/attribute")]
#[idempotent]
async fn with_attribute(transaction: Transaction, runs: Runs) -> Result<&'static str> {
    gated_credit(transaction, runs).await
}

#[tokio::test]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn a_handler_that_holds_starts_only_with_a_connection() {
    let (postgres, admin) = start("").await;
    for path in ["/attribute", "/filter"] {
        let options =
            PgPoolOptions::new().max_connections(5).acquire_timeout(Duration::from_secs(2));
        let store =
            PostgresStore::new(options.connect_lazy(&Postgres::url_at(postgres.port)).unwrap());
        let server = Server::start(Idempotency::new(store).on_unknown(OnUnknown::Hold), |app| {
            let filtered = web::post().to(gated_credit).wrap(IdempotencyFilter::new());
            app.service(with_attribute).route("/filter", filtered);
        });
        let refused = Cell::new(0);
        let send = async |key: u32| {
            let mut reply = server.keyed(path, &key.to_string()).await;
            if reply.status != 200 {
                reply.is("503 store-unavailable");
                refused.set(refused.get() + 1);
                until("the first are done", async || refused.get() + server.runs.count() >= 40)
                    .await;
                server.runs.open_gate();
                reply = server.keyed(path, &key.to_string()).await;
            }
            reply.is("200");
        };
        join_all((0..40).map(send)).await;
        assert!(refused.get() >= 35);
    }
    assert_eq!(credits(&admin).await, 80);
}

#[tokio::test]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn connections_to_a_server_that_became_read_only_are_replaced() {
    let ((old, old_admin), (new, new_admin)) = tokio::join!(start(""), start(""));
    let (proxy, engine) = behind_a_proxy(&old, 10).await;
    let job = async |key: u32| {
        summary(&engine.run(Job::new("credit", key), async |it| credit(&it, "").await).await)
    };
    assert_eq!(join_all((0..30).map(job)).await, ["ran"; 30]);

    old_admin.execute("ALTER SYSTEM SET default_transaction_read_only = on").await.unwrap();
    old_admin.execute("SELECT pg_reload_conf()").await.unwrap();
    until("it is not ready", async || engine.ping().await.is_err()).await;
    proxy.redirect(new.port);
    until("it is ready", async || engine.ping().await.is_ok()).await;
    assert_eq!(join_all((100..130).map(job)).await, ["ran"; 30]);
    assert_eq!(credits(&new_admin).await, 30);
}

#[tokio::test]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn connections_that_broke_while_idle_cost_no_request() {
    let (postgres, admin) = start("").await;
    let proxy = Proxy::to(postgres.port).await;
    let url = Postgres::url_at(proxy.port) + "?application_name=store";
    let engine = Engine::connect(url).await.unwrap();
    all_are("ran", &engine, 0..60).await;
    proxy.cut();
    all_are("ran", &engine, 60..120).await;
    let end = "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE application_name = 'store'";
    admin.execute(end).await.unwrap();
    all_are("ran", &engine, 120..180).await;
    // The server takes a claim, or a save, and its answer is lost.
    for (key, statement) in [(200, &b"idem:"[..]), (201, b"\x07\x03201")] {
        proxy.cut_after(statement);
        all_are("ran", &engine, key..key + 1).await;
        all_are("replayed", &engine, key..key + 1).await;
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn a_claim_that_landed_is_taken_back_when_it_cannot_be_sent_again() {
    let (postgres, admin) = start("").await;
    let (proxy, engine) = behind_a_proxy(&postgres, 1).await;
    let job = async |key: &str| {
        let job = Job::new("credit", key).lease(Duration::from_secs(3600)).wait(Duration::ZERO);
        summary(&engine.run(job, async |_| anyhow::Ok(())).await)
    };
    assert_eq!(job("opens the connections").await, "ran");

    proxy.redirect(free_port());
    proxy.cut_after(b"idem:");
    assert_eq!(job("k").await, "store-unavailable");
    let rows = || sqlx::query_scalar::<_, i64>("SELECT count(*) FROM idempotent_records");
    until("the key has a row", async || rows().fetch_one(&admin).await.unwrap() == 2).await;
    proxy.redirect(postgres.port);
    until("the key is free", async || job("k").await == "ran").await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn a_query_that_times_out_frees_its_slot_and_leaves_no_pile_of_sessions() {
    let (postgres, admin) = start("").await;
    let (proxy, engine) = behind_a_proxy(&postgres, 1).await;
    let job = async |key: u32, hangs_at_its_commit: bool| {
        let work = async |attempt| {
            credit(&attempt, "").await?;
            if hangs_at_its_commit {
                proxy.hold_back("COMMIT");
            }
            anyhow::Ok(())
        };
        summary(&engine.run(Job::new("credit", key), work).await)
    };
    assert_eq!([job(0, true).await, job(1, false).await], ["store-unavailable", "ran"]);
    proxy.hold_back("idem:");
    assert_eq!([job(2, false).await, job(3, false).await], ["store-unavailable", "ran"]);
    assert_eq!(credits(&admin).await, 2);

    let mut lock = admin.begin().await.unwrap();
    lock.execute("LOCK idempotent_records").await.unwrap();
    let hasty = engine.store_timeout(Duration::from_millis(300));
    for key in 0..12 {
        all_are("store-unavailable", &hasty, key..key + 1).await;
    }
    let waiting = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'relation'";
    let waiting: i64 = sqlx::query_scalar(waiting).fetch_one(&admin).await.unwrap();
    assert!(waiting <= 4, "{waiting} sessions wait for the lock");
}

#[tokio::test]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn a_denied_permission_is_not_configured_and_its_save_is_still_retried() {
    let (postgres, admin) = start("").await;
    let grant = "GRANT ALL ON idempotent_records TO shop";
    admin.execute("CREATE ROLE shop LOGIN").await.unwrap();
    admin.execute(grant).await.unwrap();
    let url = Postgres::url_at(postgres.port).replace("test@", "shop@");
    let engine = Engine::new(PostgresStore::new(PgPool::connect_lazy(&url).unwrap()));
    let revoke =
        async |_| admin.execute("REVOKE ALL ON idempotent_records FROM shop").await.map(drop);
    assert_eq!(summary(&engine.run(Job::new("credit", "k"), revoke).await), "ran");
    assert!(fix_for(&engine, 1).await.contains("permission denied"));
    admin.execute(grant).await.unwrap();
    until("the save lands", async || retry(&engine, "k").await == "replayed").await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn a_wait_for_the_connection_that_times_out_can_be_tried_again() {
    let (postgres, admin) = start("").await;
    let pool = postgres.pool(1).await;
    let engine = Engine::new(PostgresStore::new(pool.clone()));
    let outcome = engine.run(Job::new("credit", "k"), async |attempt| {
        let only = pool.acquire().await?;
        assert!(timeout(Duration::from_millis(50), credit(&attempt, "")).await.is_err());
        drop(only);
        credit(&attempt, "").await
    });
    let outcome = outcome.await;
    assert!(matches!(outcome, Outcome::Ran(())) && credits(&admin).await == 1, "{outcome:?}");
}

#[tokio::test]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn tls_is_verified() {
    let postgres = Postgres::with("ssl = on").await;
    let url = format!("postgres://test@localhost:{}/postgres?sslmode=verify-full", postgres.port);
    let store = |url: &str| PostgresStore::new(PgPool::connect_lazy(url).unwrap());
    let trusting = store(&format!("{url}&sslrootcert={}", postgres.certificate().display()));
    trusting.migrate().await.unwrap();
    assert_eq!(summary(&run(&Engine::new(trusting), 0).await), "ran");
    assert!(fix_for(&Engine::new(store(&url)), 0).await.contains("certificate"));
}
