//! A signal comes just as its task begins to wait for it.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use idempotent_core::store::{Action, Call, Reply, Store, StoreError, async_trait};
use idempotent_tests::app::Probe;

use super::*;

#[tokio::test]
async fn run_due_tasks_delivers_one_that_came_before_the_wait_was_saved() {
    let ((_, idempotency), gate) = (test_service(), Arc::<Probe>::default());
    let inside = gate.clone();
    // The wait finds no signal at once, and is saved only when the step beside it has ended.
    let work = async move |attempt: Attempt, (): ()| {
        let slow = attempt.step("slow", async { anyhow::Ok(inside.add_and_wait().await) });
        anyhow::Ok(join(slow, attempt.signal::<u32>("paid", DAY)).await.1?)
    };
    let task = idempotency.task("order", work).start();
    task.submit(1, &()).await.unwrap();
    gate.reaches(1).await;
    pause(50).await;
    task.send(1, "paid", &5).await.unwrap();
    pause(50).await;
    gate.open_gate();
    idempotency.run_due_tasks().await.unwrap();
    assert_eq!(task.wait(1, Duration::ZERO).await.unwrap(), Some(Some(5)));
}

/// While it is slow, a save lands at once and is answered late.
#[derive(Clone)]
struct LateReplies {
    store: TestStore,
    is_slow: Arc<AtomicBool>,
}

#[async_trait]
impl Store for LateReplies {
    async fn call(&self, call: Call<'_>) -> Result<Reply, StoreError> {
        let is_late = self.is_slow.load(SeqCst) && matches!(call.action(), Action::Replace(..));
        let reply = self.store.call(call).await;
        if is_late {
            pause(200).await;
        }
        reply
    }

    async fn ping(&self) -> Result<(), StoreError> {
        self.store.ping().await
    }
}

#[tokio::test]
async fn one_that_comes_before_the_attempt_has_left_is_not_put_off() {
    let store = LateReplies { store: TestStore::new(), is_slow: Arc::new(true.into()) };
    let idempotency = Idempotency::new(store.clone()).allow_data_loss();
    let work = async |attempt: Attempt, (): ()| attempt.signal::<u32>("paid", DAY).await;
    let task = idempotency.task("order", work).start();
    task.submit(1, &()).await.unwrap();
    until("its wait is saved", async || waits_for(&idempotency, 1).await.is_some()).await;
    store.is_slow.store(false, SeqCst);
    task.send(1, "paid", &5).await.unwrap();
    idempotency.run_due_tasks().await.unwrap();
    assert_eq!(task.wait(1, Duration::ZERO).await.unwrap(), Some(Some(5)));
}
