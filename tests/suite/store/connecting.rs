//! Any store from one setting, and passwords that expire.

use std::{sync::Arc, time::Duration};

use idempotent_actix::{Idempotency, RedisStore};
use idempotent_core::Engine;
use idempotent_tests::{
    app::Server,
    jobs::{all_are, run, summary},
    memcached::Memcached,
    new_key,
    postgres::Postgres,
    process::free_port,
    proxy::Proxy,
    redis::Redis,
    until,
};
use parking_lot::Mutex;

use crate::basic_routes;

async fn serve(address: &str) -> Server {
    let idempotency = Idempotency::connect(address).await;
    let idempotency = idempotency.unwrap_or_else(|error| panic!("{address}: {error}"));
    // A debug build can take seconds to hash a PostgreSQL password.
    Server::start(idempotency.store_timeout_ms(15_000), basic_routes)
}

/// The first address takes a key, and each of the others replays it.
async fn name_one_store(addresses: &[String]) {
    let key = new_key();
    let first = serve(&addresses[0]).await.keyed("/orders", &key).await.is("201");
    for address in &addresses[1..] {
        serve(address).await.keyed("/orders", &key).await.replays(&first);
    }
}

async fn error_for(address: &str) -> String {
    let error = Idempotency::connect(address).await.expect_err(address);
    let shown = format!("{error} {error:?}");
    assert!(!shown.contains("hunter2"), "{shown}");
    shown
}

#[tokio::test]
async fn memory_in_any_spelling() {
    for address in ["memory:", "memory", "MEMORY://", " \"memory:\"\n"] {
        let server = serve(address).await;
        let first = server.keyed("/orders", "k").await.is("201");
        server.keyed("/orders", "k").await.replays(&first);
    }
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn redis_as_people_paste_it() {
    let redis = Redis::with("requirepass a;host=b").await;
    let at = format!("127.0.0.1:{}", redis.port);
    name_one_store(&[
        format!("redis://:a%3Bhost%3Db@{at}"),
        format!("  'REDIS://default:a%3Bhost%3Db@{at}/0'\n"),
        format!("{at},password=a;host=b,abortConnect=False"),
        format!("SSL=false, Password=a;host=b, {at}"),
    ])
    .await;
}

#[tokio::test]
#[ignore = "needs Memcached: use tests/run"]
async fn memcached_as_people_paste_it() {
    let memcached = Memcached::start().await;
    let other = format!("\"MEMCACHE://127.0.0.1:{}/\"", memcached.port);
    name_one_store(&[memcached.url(), other]).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn postgres_is_migrated_and_taken_as_people_paste_it() {
    let postgres = Postgres::start().await;
    let (port, admin) = (postgres.port, postgres.pool(1).await);
    let set_up = "CREATE ROLE shop LOGIN SUPERUSER PASSWORD 'a;''b c';
        COPY (VALUES ('host all all 127.0.0.1/32 scram-sha-256')) TO PROGRAM 'cat > pg_hba.conf';
        SELECT pg_reload_conf()";
    sqlx::raw_sql(set_up).execute(&admin).await.unwrap();
    until("it asks for passwords", async || Idempotency::connect(postgres.url()).await.is_err())
        .await;
    name_one_store(&[
        format!("postgres://shop:a%3B'b%20c@127.0.0.1:{port}/postgres"),
        format!("postgresql://shop:a%3B'b%20c@127.0.0.1:{port}/postgres?sslmode=disable"),
        format!(
            "Host=127.0.0.1;Port={port};Username=shop;Password=\"a;'b c\";Database=postgres;\
             Maximum Pool Size=5"
        ),
        format!(
            "user id = shop; pwd='a;''b c'; SERVER=127.0.0.1:{port}; database=postgres; \
             Pooling=true; SSL Mode=Prefer; Include Error Detail=True;"
        ),
    ])
    .await;
    let wrong = format!("Host=127.0.0.1;Port={port};Username=shop;Password=hunter2");
    assert!(error_for(&wrong).await.contains("password authentication failed"));
}

#[tokio::test]
async fn an_address_that_cannot_be_used_names_the_cause_and_never_the_password() {
    let closed = format!("postgres://shop:hunter2@127.0.0.1:{}/shop", free_port());
    for (address, cause) in [
        ("", "it is empty"),
        ("mysql://shop:hunter2@127.0.0.1/shop", "no store is `mysql`"),
        ("redis://:hunter2@127.0.0.1:port", "Redis address"),
        ("127.0.0.1,password=hunter2,colour=red", "Redis address"),
        ("postgres://shop:hunter2@127.0.0.1:port/shop", "postgres://user:password@host"),
        ("Host=127.0.0.1;Port=many;Password=hunter2", "`Port` must be a port number"),
        ("Host=127.0.0.1;Colour=red;Password=hunter2", "`Colour` is not supported"),
        ("Host=127.0.0.1;Password=a;hunter2=b", "quote the password"),
        ("Host=127.0.0.1;Password=a;hunter2", "quote a value"),
        ("memcached://shop:hunter2@127.0.0.1", "a login is not supported"),
        ("memcached://127.0.0.1,127.0.0.2", "name one server"),
        (&closed, "refused"),
    ] {
        let shown = error_for(address).await;
        assert!(shown.contains(cause), "{address}: {shown}");
    }
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn connections_stay_signed_in_while_the_password_rotates_under_load() {
    let redis = Redis::with("user shop on >token-0 ~* +@all").await;
    let (proxy, token) = (Proxy::to(redis.port).await, Arc::new(Mutex::new(0)));
    let store = RedisStore::from_url(&format!("127.0.0.1:{},user=shop", proxy.port)).unwrap();
    let current = token.clone();
    let engine = Engine::new(store.password_from(Duration::from_millis(200), move || {
        std::future::ready(anyhow::Ok(format!("token-{}", current.lock())))
    }));
    let load = async {
        for first in (0..).step_by(10) {
            all_are("ran", &engine, first..first + 10).await;
        }
    };
    let rotate = async {
        for new in 1..=6 {
            redis.run(&format!("ACL SETUSER shop >token-{new}")).await;
            proxy.take_sent();
            let opened = proxy.connections();
            *token.lock() = new;
            until("an open connection signs in again", async || {
                String::from_utf8_lossy(&proxy.take_sent().concat())
                    .contains(&format!("token-{new}"))
            })
            .await;
            assert!(new % 2 == 1 || proxy.connections() == opened, "it connected again instead");
            redis.run(&format!("ACL SETUSER shop <token-{}", new - 1)).await;
            if new % 2 == 0 {
                // As a server does when a token has run out.
                redis.run("CLIENT KILL USER shop").await;
                until("it connects again", async || proxy.connections() > opened).await;
            }
        }
    };
    tokio::select! {
        () = load => {}
        () = rotate => {}
    }
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn a_refused_password_is_fetched_again_at_once() {
    let redis = Redis::with("user shop on >old ~* +@all").await;
    let token = Arc::new(Mutex::new(Err("the identity service is down")));
    let store = RedisStore::from_url(&format!("127.0.0.1:{},user=shop", redis.port)).unwrap();
    let current = token.clone();
    let engine = Engine::new(store.password_from(Duration::from_secs(3600), move || {
        std::future::ready(current.lock().map(str::to_owned))
    }));
    assert_eq!(summary(&run(&engine, 0).await), "store-unavailable");
    *token.lock() = Ok("old");
    all_are("ran", &engine, 0..1).await;
    *token.lock() = Ok("new");
    redis.run("ACL SETUSER shop resetpass >new").await;
    redis.run("CLIENT KILL USER shop").await;
    all_are("ran", &engine, 1..2).await;
}
