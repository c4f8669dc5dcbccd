//! `held()` reads the index, and still has every held key.

use futures::{TryStreamExt, future::join_all};
use idempotent_core::{Disposition, Engine, Job, OnUnknown, Outcome, PostgresStore};
use idempotent_tests::{
    jobs::{all_are, engine_at, summary},
    postgres::Postgres,
    proxy::Proxy,
    redis::Redis,
    until,
};

async fn end(engine: &Engine, key: u32, result: Result<(), ()>) -> &'static str {
    summary(
        &engine.run(Job::new("charge", key).on_unknown(OnUnknown::Hold), async |_| result).await,
    )
}

/// Leaves out the lists that only time the sweeps. An entry has two members.
async fn entries_in(redis: &Redis) -> usize {
    let members: Vec<String> = redis.query(&["ZRANGE", "idem:index", "0", "-1"]).await;
    let is_of_work =
        |member: &&String| !matches!(u64::from_str_radix(&member[1..17], 16), Ok(3 | 10));
    members.iter().filter(is_of_work).count() / 2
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
    let entries = async || entries_in(&redis).await;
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
    let (redis, postgres) = tokio::join!(Redis::with("appendonly yes"), Postgres::start());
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

/// Runs work that holds until its writes and their entries share a script.
async fn until_filing(engine: &Engine, redis: &Redis) {
    let mut key = 1000;
    until("work that holds takes two scripts", async || {
        redis.run("CONFIG RESETSTAT").await;
        key += 1;
        assert_eq!(end(engine, key, Ok(())).await, "ran");
        // Each script on a record begins with `MGET`, and a plain claim has none.
        (redis.calls("evalsha").await, redis.calls("mget").await, redis.calls("zrem").await)
            == (2, 2, 1)
    })
    .await;
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn on_one_redis_the_claim_brings_its_entry_and_the_save_takes_it_away() {
    let redis = Redis::start().await;
    let engine = engine_at(&redis.url());
    assert_eq!(engine.count_held().await.unwrap(), 0);
    until_filing(&engine, &redis).await;
    let entries = async || entries_in(&redis).await;
    until("earlier work has left the index", async || entries().await == 0).await;

    let job = Job::new("charge", 1).on_unknown(OnUnknown::Hold);
    let outcome = engine.run(job, async |_| anyhow::Ok(entries().await)).await;
    assert!(matches!(outcome, Outcome::Ran(1)), "it has its entry when the work begins");
    assert_eq!(end(&engine, 2, Err(())).await, "failed");
    assert_eq!(end(&engine, 2, Ok(())).await, "outcome-unknown");
    until("only the held key has an entry", async || entries().await == 1).await;
    assert_eq!(engine.count_held().await.unwrap(), 1);

    // Many at once share a script, also with work that does not hold.
    let holding =
        (10..110).map(|key| end(&engine, key, if key % 2 == 0 { Ok(()) } else { Err(()) }));
    let (ends, ()) = tokio::join!(join_all(holding), all_are("ran", &engine, 0..20));
    assert_eq!(ends, ["ran", "failed"].repeat(50));
    until("only the held keys have entries", async || entries().await == 51).await;
    assert_eq!(engine.count_held().await.unwrap(), 51);
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn work_that_holds_runs_once_when_the_index_is_taken_away_from_a_busy_server() {
    for rights in ["-@sortedset", "resetkeys ~idem:?????????*"] {
        let redis = Redis::start().await;
        let engine = engine_at(&redis.url());
        until_filing(&engine, &redis).await;
        let job = Job::new("charge", 1).on_unknown(OnUnknown::Hold);
        let change = format!("ACL SETUSER default {rights}");
        let outcome = engine
            .run(job, async |_| {
                redis.run(&change).await;
                anyhow::Ok(())
            })
            .await;
        assert_eq!(summary(&outcome), "ran", "{rights}");
        assert_eq!(end(&engine, 1, Ok(())).await, "replayed", "{rights}");
        assert_eq!(end(&engine, 2, Ok(())).await, "ran", "{rights}");
        assert_eq!(end(&engine, 2, Ok(())).await, "replayed", "{rights}");
    }
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn a_claim_whose_reply_is_lost_is_taken_back_with_its_entry() {
    let redis = Redis::start().await;
    let proxy = Proxy::to(redis.port).await;
    let engine = engine_at(&proxy.url());
    assert_eq!(engine.count_held().await.unwrap(), 0);
    until_filing(&engine, &redis).await;
    let entries = async || entries_in(&redis).await;
    assert_eq!(proxy.lose_replies(end(&engine, 1, Ok(()))).await, "store-unavailable");
    until("no entry is left", async || entries().await == 0).await;
    assert_eq!(end(&engine, 1, Ok(())).await, "ran");
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn a_full_redis_refuses_new_work_that_holds_and_lets_running_work_end() {
    let redis = Redis::start().await;
    let engine = engine_at(&redis.url());
    until_filing(&engine, &redis).await;
    let job = Job::new("charge", 1).on_unknown(OnUnknown::Hold);
    let outcome = engine.run(job, async |_| {
        redis.run("CONFIG SET maxmemory 1").await;
        anyhow::Ok(())
    });
    assert_eq!(summary(&outcome.await), "ran");
    assert_eq!(end(&engine, 1, Ok(())).await, "replayed");
    assert_eq!(end(&engine, 2, Ok(())).await, "store-unavailable");
    redis.run("CONFIG SET maxmemory 0").await;
    assert_eq!(end(&engine, 2, Ok(())).await, "ran");
}
