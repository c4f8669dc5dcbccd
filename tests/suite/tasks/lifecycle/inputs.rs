//! What counts as the same input, and how one is stored.

use std::{
    collections::HashSet,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::SeqCst},
    },
};

use anyhow::bail;
use idempotent_actix::{Idempotency, RefusalCode};
use idempotent_tests::redis::Redis;

use crate::tasks::LONG;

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
