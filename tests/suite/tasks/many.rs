//! One call that submits many tasks.

use futures::TryStreamExt;
use idempotent_core::{Attempt, Engine, Job, Outcome, RefusalCode, Task};
use idempotent_tests::{postgres::Postgres, redis::Redis};

use super::LONG;

const COUNT: u32 = 4500;

fn declare(engine: &Engine, places: usize) -> Task<u32, u32> {
    engine.task("mail", async |_, number: u32| anyhow::Ok(number)).concurrency(places).start()
}

async fn stored(engine: &Engine) -> usize {
    let all: Vec<_> = engine.unfinished().try_collect().await.unwrap();
    all.iter().filter(|it| it.is_task()).count()
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn a_batch_stores_each_key_once_and_a_bad_one_stores_none() {
    let redis = Redis::with("appendonly yes").await;
    let engine = Engine::connect(redis.url()).await.unwrap().store_timeout(LONG);
    let task = declare(&engine, 0);
    let refused =
        async |tasks: Vec<(String, u32)>| task.submit_all(tasks).await.unwrap_err().code();
    assert_eq!(refused(vec![("a".into(), 1), ("a".into(), 2)]).await, RefusalCode::RequestMismatch);
    assert_eq!(refused(vec![("a".into(), 1), ("x".repeat(999), 2)]).await, RefusalCode::KeyInvalid);
    assert_eq!(stored(&engine).await, 0);
    for _ in 0..2 {
        task.submit_all((0..600).map(|it| (it % 500, it % 500))).await.unwrap();
    }
    assert_eq!(stored(&engine).await, 500);
}

#[tokio::test]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn a_batch_in_a_transaction_exists_if_and_only_if_that_commits() {
    let postgres = Postgres::start().await;
    let engine = Engine::new(postgres.store(4).await).store_timeout(LONG);
    let task = &declare(&engine, 0);
    let submit = async |job: u32, count: u32, last_input: u32, fails: bool| {
        let work = async |attempt: Attempt| {
            let tasks = (1..count).map(|it| (it, it)).chain([(0, last_input)]);
            task.submit_all_in(&mut attempt.transaction(), tasks).await?;
            anyhow::ensure!(!fails, "it fails afterwards");
            Ok(())
        };
        matches!(
            engine.run(Job::new("campaign", job), work).await,
            Outcome::<(), anyhow::Error>::Ran(())
        )
    };
    assert!(submit(1, 10, 0, false).await);
    assert!(!submit(2, COUNT, 0, true).await && !submit(3, COUNT, 7, false).await);
    assert_eq!(stored(&engine).await, 10);
    assert_eq!(tokio::join!(submit(4, COUNT, 0, false), submit(5, COUNT, 0, false)), (true, true));
    let count = sqlx::query_scalar::<_, i64>("SELECT count(*) FROM idempotent_records");
    assert!(count.fetch_one(&postgres.pool(1).await).await.unwrap() >= COUNT.into());
    let taker = Engine::new(postgres.store(4).await);
    assert_eq!(declare(&taker, 64).wait(0, LONG).await.unwrap(), Some(0));
    taker.drain(LONG).await;
}
