//! `held()` reads the index, and still has every held key.

use futures::TryStreamExt;
use idempotent_core::{Disposition, Engine, Job, OnUnknown, PostgresStore};
use idempotent_tests::{
    jobs::{engine_at, summary},
    postgres::Postgres,
    redis::Redis,
    until,
};

async fn end(engine: &Engine, key: u32, result: Result<(), ()>) -> &'static str {
    summary(
        &engine.run(Job::new("charge", key).on_unknown(OnUnknown::Hold), async |_| result).await,
    )
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn only_the_first_count_walks_and_only_held_keys_keep_an_entry() {
    let redis = Redis::start().await;
    let engine = engine_at(&redis.url());
    assert_eq!(engine.count_held().await.unwrap(), 0);
    let scans = redis.calls("scan").await;
    redis.run("ACL SETUSER default -scan").await;
    for key in 0..600 {
        end(&engine, key, if key % 2 == 0 { Ok(()) } else { Err(()) }).await;
    }
    let overruled = engine.run(Job::new("other", 1), async |attempt| {
        attempt.overrule(Disposition::Hold);
        Err::<(), _>(())
    });
    assert_eq!(summary(&overruled.await), "failed");
    let entries = async || redis.query::<u32>(&["ZCARD", "idem:index"]).await / 2 - 1;
    until("finished work has left the index", async || entries().await == 301).await;
    assert!(redis.query::<i64>(&["TTL", "idem:index"]).await > 3650 * 86_400);
    let held: Vec<_> = engine.held().try_collect().await.unwrap();
    assert_eq!((held.len(), redis.calls("scan").await), (301, scans));
    for entry in held {
        assert!(engine.release(&entry.lookup()).await.unwrap());
    }
    assert_eq!(entries().await, 2 * 301, "only the history's are left");
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn a_held_key_without_an_entry_gets_one() {
    let redis = Redis::start().await;
    let engine = engine_at(&redis.url());
    let hold_as_the_release_does = async |key| {
        redis.try_query::<()>(&["RENAME", "idem:index", "aside"]).await.ok();
        assert_eq!(end(&engine, key, Err(())).await, "failed");
        until("it has no entry", async || {
            idempotent_tests::pause(50).await;
            redis.query::<u32>(&["DEL", "idem:index"]).await == 0
        })
        .await;
        redis.try_query::<()>(&["RENAME", "aside", "idem:index"]).await.ok();
    };
    hold_as_the_release_does(1).await;
    assert_eq!(engine.count_held().await.unwrap(), 1, "by the first walk");
    hold_as_the_release_does(2).await;
    assert_eq!(end(&engine, 2, Ok(())).await, "outcome-unknown");
    assert_eq!(engine.count_held().await.unwrap(), 2, "by its retry");
    hold_as_the_release_does(3).await;
    until("a sweep enters it", async || engine.count_held().await.unwrap() == 3).await;
}

#[tokio::test]
#[ignore = "needs Redis and PostgreSQL: use tests/run"]
async fn a_user_with_the_previous_releases_rights_still_holds_and_counts() {
    let (redis, postgres) = tokio::join!(Redis::start(), Postgres::start());
    redis.run("ACL SETUSER default -@sortedset -time").await;
    let set_up = format!(
        "{}; CREATE ROLE shop LOGIN; GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO shop",
        PostgresStore::MIGRATIONS[0]
    );
    sqlx::raw_sql(sqlx::AssertSqlSafe(set_up)).execute(&postgres.pool(1).await).await.unwrap();
    for address in [redis.url(), postgres.url().replace("test@", "shop@")] {
        let engine = Engine::connect(&address).await.unwrap();
        assert_eq!(
            [end(&engine, 1, Err(())).await, end(&engine, 2, Ok(())).await],
            ["failed", "ran"]
        );
        assert_eq!(engine.count_held().await.unwrap(), 1);
        let refusal =
            engine.task("t", async |_, (): ()| anyhow::Ok(())).start().submit(1, &()).await;
        assert!(
            ["ACL", "migrate"].iter().any(|fix| format!("{refusal:?}").contains(fix)),
            "{refusal:?}"
        );
    }
}
