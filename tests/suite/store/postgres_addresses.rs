//! A PostgreSQL address means what it means to libpq or Npgsql.

mod certificates;
mod environment;

use idempotent_core::{Engine, Job, Outcome, PostgresStore};
use idempotent_tests::{
    jobs::all_are, logs::Logs, new_key, postgres::Postgres, process::Service, proxy::Proxy,
};
use sqlx::{AssertSqlSafe, Executor};
use tempfile::NamedTempFile;

use crate::LEDGER_SERVICE;

async fn error_for(address: &str) -> String {
    let logs = Logs::capture();
    let error = Engine::connect(address).await.expect_err(address);
    let shown = format!("{error} {error:?}");
    assert!(!(shown.clone() + &logs.text()).contains("hunter2"), "{shown} {}", logs.text());
    shown
}

/// What `query` gives in a handler's transaction.
async fn seen(address: &str, query: &'static str) -> String {
    let engine = Engine::connect(address).await.unwrap_or_else(|it| panic!("{address}: {it}"));
    let outcome = engine.run(Job::new("look", new_key()), async |attempt| {
        let mut transaction = attempt.transaction();
        anyhow::Ok(sqlx::query_scalar(query).fetch_one(transaction.connection().await?).await?)
    });
    match outcome.await {
        Outcome::Ran(seen) => seen,
        other => panic!("{address}: {other:?}"),
    }
}

const HAS_TLS: &str = "SELECT ssl::text FROM pg_stat_ssl WHERE pid = pg_backend_pid()";

#[tokio::test]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn an_address_that_asks_for_tls_never_connects_in_clear_text() {
    let postgres = Postgres::start().await;
    let (url, port) = (postgres.url(), postgres.port);
    for address in [
        format!("{url}?ssl=true"),
        format!("{url}?requiressl=1"),
        format!("{url}?channel_binding=require"),
        format!("{url}?sslrootcert=system"),
        format!("{url}?sslmode=no-verify"),
        format!("{url}?sslmode=disable&channel_binding=require"),
        format!("{url}?sslmode=verify-ca&sslrootcert={}", postgres.certificate().display()),
        format!("host=127.0.0.1 port={port} user=test sslmode=require"),
        format!("Host=127.0.0.1:{port};Username=test;Channel Binding=Require"),
    ] {
        let shown = error_for(&address).await;
        assert!(shown.contains("TLS"), "{address}: {shown}");
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn a_pinned_certificate_is_the_only_one_that_is_trusted() {
    let postgres = Postgres::with("ssl = on").await;
    let (port, right, other) =
        (postgres.port, postgres.certificate(), NamedTempFile::new().unwrap());
    let stranger = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
    std::fs::write(&other, stranger.cert.pem()).unwrap();
    let (right, wrong) = (right.to_str().unwrap(), other.path().to_str().unwrap());
    let url = |host, rest: &str| format!("postgres://test@{host}:{port}/postgres?{rest}");
    let npgsql = format!("Host=127.0.0.1:{port};Username=test;Database=postgres");
    for address in [
        url("127.0.0.1", "ssl=true"),
        url("127.0.0.1", "sslmode=no-verify"),
        url("127.0.0.1", &format!("sslmode=require&sslrootcert={right}")),
        url("localhost", &format!("sslmode=verify-full&sslrootcert={right}")),
        format!("{npgsql};SSL Mode=VerifyCA;Root Certificate={right}"),
    ] {
        assert_eq!(seen(&address, HAS_TLS).await, "true", "{address}");
    }
    for address in [
        url("localhost", &format!("sslmode=require&sslrootcert={wrong}")),
        url("127.0.0.1", &format!("sslmode=verify-full&sslrootcert={right}")),
        url("localhost", "sslmode=require&channel_binding=require"),
        format!("{npgsql};SSL Mode=VerifyCA;Root Certificate={wrong}"),
    ] {
        let shown = error_for(&address).await;
        assert!(shown.contains("certificate"), "{address}: {shown}");
    }

    // Now the system trusts the server's certificate.
    let ledger = NamedTempFile::new().unwrap();
    let command = |address: String| {
        let mut command = std::process::Command::new(LEDGER_SERVICE);
        command.env("STORE_URL", address).env("SSL_CERT_FILE", right).env("LEDGER", ledger.path());
        command
    };
    let neon = url("localhost", "sslmode=require&channel_binding=require");
    Service::of(&mut command(neon)).await.client.keyed("/hold/0", "k").await.is("201");
    let pinned = url("localhost", &format!("sslmode=verify-ca&sslrootcert={wrong}"));
    idempotent_tests::process::Process::start(&mut command(pinned)).says("certificate").await;
}

#[tokio::test]
async fn a_setting_that_cannot_have_its_effect_is_named_and_no_secret_is() {
    let url = "postgres://shop:hunter2@127.0.0.1:1/shop";
    for (address, cause) in [
        (format!("{url}?sslkey=key.pem&sslpassword=hunter2"), "`sslpassword`"),
        (format!("{url}?colour=hunter2"), "`colour`"),
        (format!("{url}?sslcrl=revoked.pem"), "`sslcrl`"),
        (format!("{url}?gssencmode=require"), "`gssencmode`"),
        (format!("{url}?sslmode=hunter2"), "`sslmode`"),
        (format!("{url}?sslmode=verify-ca"), "`sslrootcert`"),
        (format!("{url}?password=a&hunter2=b"), "after the password"),
        ("postgres://shop:hunter2@one:5432,two:5432/shop".into(), "one host: the primary"),
        ("postgres://shop:a/hunter2@127.0.0.1/shop".into(), "percent-encoded"),
        ("password=hunter2 host=one,two".into(), "one host: the primary"),
        ("host=127.0.0.1 password=a hunter2".into(), "quote"),
        ("host=127.0.0.1 password=a hunter2=b".into(), "after the password"),
        ("host=127.0.0.1 port=1 password=hunter2 sslpassword=hunter2".into(), "refused"),
        ("Host=127.0.0.1;Password=hunter2;Check Certificate Revocation=true".into(), "Revocation"),
    ] {
        let shown = error_for(&address).await;
        assert!(shown.contains(cause), "{address}: {shown}");
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn settings_reach_the_handlers_transaction_in_every_form() {
    let postgres = Postgres::start().await;
    postgres.pool(1).await.execute(r#"CREATE SCHEMA "my-customers""#).await.unwrap();
    let (url, port) = (postgres.url(), postgres.port);
    let npgsql = format!("Host=127.0.0.1:{port};Username=test;Database=postgres");
    let query = "SELECT concat_ws(' ', timestamptz '2026-12-31 23:30Z'::date, current_schema,
                 current_setting('tcp_keepalives_idle'), current_setting('application_name'))";
    for address in [
        format!(
            "{npgsql};Timezone=Europe/Berlin;Options=-c search_path=my-customers;Keepalive=33;\
             Application Name=a shop;Channel Binding=Prefer"
        ),
        format!(
            "application name=a shop;Search Path=my-customers, public;Tcp Keepalive Time=33;\
             Options=--TimeZone=Europe/Berlin;{npgsql}"
        ),
        format!(
            "dbname=postgres options='-c timezone=Europe/Berlin -c search_path=my-customers' \
             user = test keepalives_idle=33 application_name=a\\ shop port={port} host=127.0.0.1"
        ),
        format!(
            "{url}?options=-ctimezone%3DEurope/Berlin%20-csearch_path%3Dmy-customers\
             &keepalives_idle=33&application_name=a%20shop&connect_timeout=10"
        ),
    ] {
        assert_eq!(seen(&address, query).await, "2027-01-01 my-customers 33 a shop", "{address}");
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn the_migration_leaves_the_public_roles_no_rights() {
    let postgres = Postgres::start().await;
    let admin = postgres.pool(1).await;
    let rights = "SELECT count(*) FROM pg_tables, unnest('{anon,authenticated}'::text[]) who
        WHERE schemaname = 'public'
        AND has_table_privilege(who, tablename::text, 'SELECT,INSERT,UPDATE,DELETE,TRUNCATE')";
    for grant in [
        "CREATE ROLE anon; CREATE ROLE authenticated;
         ALTER DEFAULT PRIVILEGES GRANT ALL ON TABLES TO anon, authenticated",
        "GRANT ALL ON ALL TABLES IN SCHEMA public TO PUBLIC, anon",
    ] {
        admin.execute(grant).await.unwrap();
        PostgresStore::new(admin.clone()).migrate().await.unwrap();
        assert_eq!(sqlx::query_scalar::<_, i64>(rights).fetch_one(&admin).await.unwrap(), 0);
    }
}

async fn commit(engine: &Engine, key: &str) -> Outcome<String, anyhow::Error> {
    let work = async |attempt: idempotent_core::Attempt| {
        attempt.transaction().connection().await?.execute("SET LOCAL search_path = ''").await?;
        Ok("a receipt".to_owned())
    };
    engine.run(Job::new("commit", key), work).await
}

#[tokio::test]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn a_prefix_a_role_and_a_schema_stay_text_in_a_commit() {
    let postgres = Postgres::with("standard_conforming_strings = off").await;
    let odd = r"o'; \ $$ -- é";
    let set_up = format!(
        r#"CREATE ROLE "{odd}"; CREATE SCHEMA "{odd}" AUTHORIZATION "{odd}";
           ALTER ROLE test SET role = "{odd}"; ALTER ROLE test SET search_path = "{odd}""#
    );
    postgres.pool(1).await.execute(AssertSqlSafe(set_up)).await.unwrap();
    let engine = Engine::connect(postgres.url()).await.unwrap().prefix(odd);
    let logs = Logs::capture();
    assert!(matches!(commit(&engine, "key").await, Outcome::Ran(_)));
    assert!(matches!(commit(&engine, "key").await, Outcome::Replayed(it) if it == "a receipt"));
    assert!(logs.text().contains("COMMIT") && !logs.text().contains(&hex::encode("a receipt")));
}

#[tokio::test]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn a_commit_finds_its_table_however_the_search_path_is_spelled() {
    let postgres = Postgres::start().await;
    let admin = postgres.pool(1).await;
    for (schema, path) in [
        (r#""a, ""B""""#, r#"missing,"a, ""B""",public"#),
        (r#""my-shopÉ""#, " Missing ,\tMY-ShopÉ"),
        (r#""o""dd""#, r#"o"dd, public"#),
        ("test", r#""$user", public"#),
    ] {
        admin.execute(AssertSqlSafe(format!("CREATE SCHEMA {schema}"))).await.unwrap();
        let pool = sqlx::postgres::PgPoolOptions::new().after_connect(move |connection, _| {
            let set = sqlx::query("SELECT set_config('search_path', $1, false)").bind(path);
            Box::pin(async { set.execute(connection).await.map(drop) })
        });
        let store = PostgresStore::new(pool.connect(&postgres.url()).await.unwrap());
        store.migrate().await.unwrap();
        let engine = Engine::new(store);
        assert!(matches!(commit(&engine, "key").await, Outcome::Ran(_)), "{path}");
        assert!(matches!(commit(&engine, "key").await, Outcome::Replayed(_)), "{path}");
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn idle_connections_that_were_dropped_with_no_reset_cost_no_request() {
    let postgres = Postgres::start().await;
    let proxy = Proxy::to(postgres.port).await;
    let own = sqlx::PgPool::connect_lazy(&Postgres::url_at(proxy.port)).unwrap();
    let connected = Engine::connect(Postgres::url_at(proxy.port)).await.unwrap();
    for engine in [connected, Engine::new(PostgresStore::new(own)).prefix("own")] {
        for round in [0, 100] {
            all_are("ran", &engine, round..round + 1).await;
            all_are("ran", &engine, round + 1..round + 60).await;
            let keys = [(); 8].map(|()| new_key());
            for outcome in
                futures::future::join_all(keys.iter().map(|it| commit(&engine, it))).await
            {
                assert!(matches!(outcome, Outcome::Ran(_)), "{outcome:?}");
            }
            idempotent_tests::pause(1500).await;
            proxy.forget_connections();
        }
    }
}
