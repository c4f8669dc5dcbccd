//! Records that are encrypted before they reach the store.

use std::sync::Arc;

use idempotent_actix::{
    AspNetRedisStore, Idempotency, Keyring, Lookup, RefusalCode, Transaction, idempotent,
};
use idempotent_tests::{app::Server, faulty::Faulty, new_key, postgres::Postgres, redis::Redis};

use crate::admin::settling::{can_be_operated, fail, listed, serve};

const OLD: &str = "b2xkIG9sZCBvbGQgb2xkIG9sZCBvbGQgb2xkIG9sZCA=";
const NEW: &str = "bmV3IG5ldyBuZXcgbmV3IG5ldyBuZXcgbmV3IG5ldyA=";

fn with(keys: &str, idempotency: &Idempotency) -> Idempotency {
    idempotency.clone().encrypt_with(keys.parse().unwrap())
}

#[tokio::test]
async fn each_stage_of_a_rollout_and_a_rotation_reads_what_its_neighbours_write() {
    let store = Idempotency::memory();
    let rings = [format!("off,{OLD}"), OLD.into(), format!("{OLD},{NEW}"), format!("{NEW},{OLD}")];
    let mut stages = vec![serve(&store)];
    stages.extend(rings.iter().map(|keys| serve(&with(keys, &store))));
    for (from, writer) in stages.iter().enumerate() {
        let (finished, held) = (new_key(), new_key());
        let first = writer.keyed("/hold/7", &finished).await.is("201");
        fail(writer, "/hold/7", &held).await;
        for reader in &stages[from.saturating_sub(1)..] {
            reader.keyed("/hold/7", &finished).await.replays(&first);
            reader.keyed("/hold/7", &held).await.is("409 outcome-unknown");
        }
    }
}

#[tokio::test]
async fn a_missing_key_is_unreadable_and_never_a_rerun() {
    let store = Idempotency::memory();
    let writer = serve(&with(OLD, &store));
    writer.keyed("/rerun/7", "finished").await.is("201");
    fail(&writer, "/rerun/7", "unknown").await;
    let _running = writer.raw("/hold/7", "running", "Attempt-End: never\r\n").await.unwrap();
    writer.runs.reaches(3).await;
    for lacking in [store.clone(), with(NEW, &store)] {
        let reader = serve(&lacking);
        for (path, key) in
            [("/rerun/7", "finished"), ("/rerun/7", "unknown"), ("/hold/7", "running")]
        {
            reader.keyed(path, key).await.is("500 record-unreadable");
        }
        let running = Lookup::new("POST /hold/{user}", "running").caller(7);
        assert_eq!(lacking.forget(&running).await.unwrap_err().code(), RefusalCode::InProgress);
        assert_eq!(reader.runs.count(), 0);
    }
}

#[tokio::test]
async fn a_server_that_lacks_the_key_still_counts_held_keys_and_cannot_say_that_it_erased() {
    let lacking = Idempotency::memory();
    let writer = with(OLD, &lacking);
    serve(&writer).keyed("/hold/7", "finished").await.is("201");
    fail(&serve(&writer), "/hold/7", "held").await;
    assert_eq!(lacking.count_held().await.unwrap(), 1);
    let (whole, by_name) = (&listed(&writer).await[0], &listed(&lacking).await[0]);
    assert_eq!((by_name.name(), by_name.key()), (whole.name(), None));

    serve(&lacking).keyed("/hold/7", "clear").await.is("201");
    let failure = lacking.erase(7).await.unwrap_err();
    assert!(failure.code() == RefusalCode::RecordUnreadable && failure.erased().is_some());
    serve(&lacking).keyed("/hold/7", "clear").await.is("410 response-unavailable");
}

#[tokio::test]
async fn forget_spares_an_unreadable_record_that_another_server_has_just_taken_over() {
    let store = Faulty::default();
    let writer = Arc::new(serve(&with(OLD, &Idempotency::new(store.inner.clone()))));
    fail(&writer, "/rerun/7", "k").await;
    let retrying = writer.clone();
    store.before_each_call(move |call, _| {
        let writer = retrying.clone();
        async move {
            if call == "delete" {
                writer.keyed("/rerun/7", "k").await.is("201");
            }
            Ok(())
        }
    });
    let lookup = Lookup::new("POST /rerun/{user}", "k").caller(7);
    assert!(Idempotency::new(store).forget(&lookup).await.is_err());
    writer.keyed("/rerun/7", "k").await.is("201 replay");
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn the_store_sees_no_secret_and_a_changed_or_moved_record_is_unreadable() {
    let redis = Redis::start().await;
    let idempotency = with(OLD, &redis.idempotency());
    let server = serve(&idempotency);
    server.keyed("/rerun/7", "k").await.is("201");
    let name = redis.keys().await.remove(0);
    fail(&server, "/recover/secret-caller", "secret-key").await;
    fail(&server, "/rerun/7", "with-a-step").await;
    let stored = redis.all_values().await;
    assert!(!stored.contains("secret") && !stored.contains("reserve"), "{stored}");
    assert_eq!(listed(&idempotency).await[1].key(), Some("secret-key"));

    let sealed: Vec<u8> = redis.query(&["GET", &name]).await;
    for at in 0..sealed.len() {
        let mut changed = sealed.clone();
        changed[at] ^= 1;
        redis.set(&name, &changed).await;
        server.keyed("/rerun/7", "k").await.is("500 record-unreadable");
    }
    for other in redis.keys().await {
        redis.set(&other, &sealed).await;
    }
    server.keyed("/rerun/7", "k").await.is("201 replay");
    server.keyed("/rerun/7", "with-a-step").await.is("500 record-unreadable");
    assert_eq!(server.runs.count(), 3);
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn encrypted_records_can_be_operated_and_the_aspnet_layout_refuses_them() {
    let redis = Redis::start().await;
    let aspnet = serve(&with(OLD, &Idempotency::new(AspNetRedisStore::new(redis.store()))));
    aspnet.keyed("/rerun/7", &new_key()).await.is("500 not-configured");
    assert_eq!((aspnet.runs.count(), redis.keys().await.len()), (0, 0));
    can_be_operated(with(OLD, &redis.idempotency()), true).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn so_can_those_on_postgres_where_a_transaction_is_sealed_too() {
    #[idempotent]
    async fn commit(mut transaction: Transaction) -> actix_web::Result<&'static str> {
        transaction.connection().await?;
        Ok("secret-body")
    }
    let postgres = Postgres::start().await;
    let idempotency = with(OLD, &Idempotency::new(postgres.store(4).await));
    let server = Server::start(idempotency.clone(), |app| {
        app.route("/", actix_web::web::post().to(commit));
    });
    let first = server.keyed("/", "k").await.is("200");
    server.keyed("/", "k").await.replays(&first);
    can_be_operated(idempotency, true).await;
    let clear = "SELECT count(*) FROM idempotent_records WHERE position('secret' IN record) > 0";
    let clear: i64 = sqlx::query_scalar(clear).fetch_one(&postgres.pool(1).await).await.unwrap();
    assert_eq!(clear, 0);
}

#[test]
fn a_bad_key_says_how_to_make_one_and_no_key_is_shown() {
    for (keys, place) in [("", 1), ("hunter2", 1), (&OLD[..40], 1), (&format!("{OLD},hunter2"), 2)]
    {
        let error = keys.parse::<Keyring>().unwrap_err();
        let shown = format!("{error} {error:?}");
        assert!(shown.contains(&format!("key {place} ")) && shown.contains("openssl rand"));
        assert!(!shown.contains("hunter2") && !shown.contains(&OLD[..8]), "{shown}");
    }
    let keyring: Keyring = format!(" {OLD} ,\n{},", &NEW[..43]).parse().unwrap();
    assert_eq!(format!("{keyring:?}"), "Keyring { keys: 2, encrypts: true }");
    assert_eq!(
        format!("{:?}", Idempotency::memory().encrypt_with(keyring)),
        format!("{:?}", Idempotency::memory())
    );
}
