//! A result or an input that is too large.

use std::{
    collections::HashMap,
    sync::atomic::{AtomicUsize, Ordering::SeqCst},
};

use idempotent_actix::{Idempotency, Job, MemoryStore, RefusalCode};
use idempotent_core::Engine;
use idempotent_tests::{jobs::summary, logs::Logs};
use serde::{
    Deserialize, Deserializer, Serialize, Serializer,
    de::{DeserializeOwned, IgnoredAny},
};

use super::once_held;

fn too_large() -> String {
    "x".repeat((1 << 20) + 1)
}

/// JSON has no such keys.
fn not_json() -> HashMap<(u32, u32), u32> {
    HashMap::from([((1, 2), 3)])
}

async fn is_held_at_once<O: Serialize + DeserializeOwned + 'static>(result: fn() -> O) {
    let idempotency = Idempotency::memory();
    let task = idempotency.task("report", async move |_, _: ()| anyhow::Ok(result())).start();
    task.submit(1, &()).await.unwrap();
    let entry = once_held(&idempotency, "report", 1).await;
    assert!(entry.attempt() == 1 && entry.last_error().unwrap().contains("result"), "{entry:?}");
}

#[tokio::test]
async fn a_task_whose_result_is_too_large_is_held() {
    is_held_at_once(too_large).await;
}

#[tokio::test]
async fn a_task_whose_result_is_not_json_is_held() {
    is_held_at_once(not_json).await;
}

async fn is_logged<T: Serialize + DeserializeOwned>(result: T) {
    let (logs, engine) = (Logs::capture(), Engine::new(MemoryStore::new()));
    let outcome = engine.run(Job::new("report", 1), async |_| anyhow::Ok(result)).await;
    assert_eq!(summary(&outcome), "ran");
    let text = logs.text();
    assert!(text.lines().any(|it| it.contains("ERROR") && it.contains("result")), "{text}");
}

#[tokio::test]
async fn a_job_whose_result_is_too_large_logs_an_error() {
    is_logged(too_large()).await;
}

#[tokio::test]
async fn a_job_whose_result_is_not_json_logs_an_error() {
    is_logged(not_json()).await;
}

#[tokio::test]
async fn an_oversized_input_is_neither_written_whole_nor_read_back() {
    const ROWS: usize = 30_000;
    static WRITTEN: AtomicUsize = AtomicUsize::new(0);
    static READ_BACK: AtomicUsize = AtomicUsize::new(0);

    /// 3 MB as JSON.
    struct Rows;

    impl Serialize for Rows {
        fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
            let row = "x".repeat(100);
            serializer.collect_seq(
                std::iter::repeat_n(&row, ROWS).inspect(|_| _ = WRITTEN.fetch_add(1, SeqCst)),
            )
        }
    }

    impl<'de> Deserialize<'de> for Rows {
        fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
            READ_BACK.fetch_add(1, SeqCst);
            IgnoredAny::deserialize(deserializer).map(|_| Self)
        }
    }

    let task = Idempotency::memory().task("import", async |_, _: Rows| anyhow::Ok(())).start();
    assert_eq!(task.submit(1, &Rows).await.unwrap_err().code(), RefusalCode::RequestTooLarge);
    let (written, read_back) = (WRITTEN.load(SeqCst), READ_BACK.load(SeqCst));
    assert!(written < ROWS / 2 && read_back == 0, "{written} rows written, {read_back} reads");
}
