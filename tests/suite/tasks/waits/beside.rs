//! A step that fails, or is turned away, beside a wait.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use anyhow::anyhow;
use futures::{TryFutureExt, future::try_join};

use super::*;

pub async fn soon(result: anyhow::Result<()>) -> anyhow::Result<()> {
    pause(10).await;
    result
}

/// The ways to write a step and a wait side by side.
async fn side_by_side(
    attempt: &Attempt,
    way: u32,
    call: impl Future<Output = anyhow::Result<()>>,
) -> anyhow::Result<()> {
    let sleep = attempt.sleep("fortnight", 14 * DAY).err_into::<anyhow::Error>();
    match way {
        0 => join(attempt.step("call", call), sleep).await.0,
        1 => join(sleep, attempt.step("call", call)).await.1,
        2 => try_join(attempt.step("call", call), sleep).await.map(drop),
        3 => try_join(sleep, attempt.step("call", call)).await.map(drop),
        _ => attempt.independent_step("call", call).await.and(sleep.await),
    }
}

#[tokio::test]
async fn it_is_tried_again_at_its_own_time_and_before_the_wait_begins() {
    for (way, is_turned_away) in (0..5).flat_map(|way| [(way, false), (way, true)]) {
        let ((store, idempotency), calls) = (test_service(), Arc::new(AtomicU32::new(0)));
        let own = calls.clone();
        let work = async move |attempt: Attempt, (): ()| {
            let call = async {
                let is_first = own.fetch_add(1, SeqCst) == 0;
                if is_first && is_turned_away {
                    attempt.retry_after(10 * MINUTE);
                }
                soon(if is_first { Err(anyhow!("not now")) } else { Ok(()) }).await
            };
            side_by_side(&attempt, way, call).await
        };
        let task = idempotency.task("order", work).start();
        task.submit(1, &()).await.unwrap();
        let calls_after = async |time| {
            store.advance(time);
            idempotency.run_due_tasks().await.unwrap();
            calls.load(SeqCst)
        };
        idempotency.run_due_tasks().await.unwrap();
        let counts = [calls_after(9 * MINUTE).await, calls_after(4 * MINUTE).await];
        assert_eq!(counts, [if is_turned_away { 1 } else { 2 }, 2], "{way} {is_turned_away}");
        assert_eq!(waits_for(&idempotency, 1).await, Some(WaitsFor::Sleep("fortnight".into())));
        idempotency.finish_tasks(&store).await.unwrap();
        assert_eq!((task.wait(1, LONG).await.unwrap(), calls.load(SeqCst)), (Some(()), 2));
    }
}

#[tokio::test]
async fn a_dropped_wait_holds_a_task_only_if_that_goes_on_as_if_it_had_lost_a_race() {
    let (store, idempotency) = test_service();
    let work = async |attempt: Attempt, case: u32| {
        let sleep = attempt.sleep("night", DAY).err_into::<anyhow::Error>();
        let fails = || soon(Err(anyhow!("declined")));
        match case {
            0 => {
                let read = async {
                    anyhow::ensure!(attempt.number() > 1, "the database is down");
                    Ok(())
                };
                try_join(sleep, read).await.map(drop)
            }
            1 => match try_join(sleep, attempt.step("charge", fails())).await {
                Ok(_) => Ok(()),
                Err(_) => attempt.step("refund", soon(Ok(()))).await,
            },
            _ => {
                let _ = attempt.step("first provider", fails()).await;
                select(pin!(sleep), pin!(attempt.step("ship", soon(Ok(()))))).await;
                attempt.step("mail", soon(Ok(()))).await
            }
        }
    };
    let task = idempotency.task("order", work).ttl(30 * DAY).start();
    task.submit_all((0..3).map(|case| (case, case))).await.unwrap();
    idempotency.finish_tasks(&store).await.unwrap();
    for (case, state) in (0..).zip([KeyState::Succeeded, KeyState::Succeeded, KeyState::Unknown]) {
        assert_eq!(status(&idempotency, "order", case).await.state, state, "{case}");
    }
}
