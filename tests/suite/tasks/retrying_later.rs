//! Tasks that a provider turns away, and retries over days.

use std::time::{Duration, SystemTime};

use anyhow::{anyhow, bail, ensure};
use futures::future::join;
use idempotent_actix::{Attempt, KeyState, OnUnknown, WaitsFor};

use super::{
    LONG,
    waits::{DAY, status, test_service},
};

const HOUR: Duration = Duration::from_secs(3600);

fn counter() -> impl Fn() -> u32 + Send + Sync {
    let count = std::sync::atomic::AtomicU32::new(1);
    move || count.fetch_add(1, std::sync::atomic::Ordering::SeqCst)
}

#[tokio::test]
async fn being_turned_away_costs_no_attempt_and_holds_no_task_under_hold() {
    let ((store, idempotency), calls) = (test_service(), counter());
    let work = async move |attempt: Attempt, (): ()| {
        let call = async {
            if calls() <= 12 {
                attempt.retry_after(HOUR);
                bail!("429");
            }
            Ok((attempt.number(), attempt.follows_unknown()))
        };
        attempt.step("pay-out", call).await
    };
    let task = idempotency.task("payout", work).attempts(1).on_unknown(OnUnknown::Hold).start();
    task.submit(1, &()).await.unwrap();
    idempotency.run_due_tasks().await.unwrap();
    let turned_away = status(&idempotency, "payout", 1).await;
    let waiting = turned_away.waiting.unwrap();
    assert_eq!((waiting.what, turned_away.last_error.unwrap().as_str()), (WaitsFor::Retry, "429"));
    let left = waiting.until.duration_since(SystemTime::now()).unwrap();
    assert!((HOUR - LONG..HOUR + HOUR / 4).contains(&left), "{left:?}");
    idempotency.finish_tasks(&store).await.unwrap();
    assert_eq!(task.wait(1, LONG).await.unwrap(), Some((1, false)));
}

#[tokio::test]
async fn it_has_an_end_and_excuses_no_other_failure() {
    let (store, idempotency) = test_service();
    let work = async |attempt: Attempt, case: u32| {
        let turned_away = async {
            attempt.retry_after(HOUR);
            Err::<(), _>(anyhow!("429"))
        };
        let lost = async { Err::<(), _>(anyhow!("the reply was lost")) };
        match case {
            0 => attempt.step("a", turned_away).await,
            1 => {
                let both = join(
                    attempt.independent_step("a", lost),
                    attempt.independent_step("b", turned_away),
                );
                both.await.1
            }
            _ => {
                let _ = attempt.independent_step("a", turned_away).await;
                attempt.step("b", lost).await
            }
        }
    };
    let task = idempotency.task("payout", work).on_unknown(OnUnknown::Hold).start();
    task.submit_all((0..3).map(|case| (case, case))).await.unwrap();
    idempotency.run_due_tasks().await.unwrap();
    for (case, state) in (0..).zip([KeyState::Waiting, KeyState::Unknown, KeyState::Unknown]) {
        assert_eq!(status(&idempotency, "payout", case).await.state, state, "{case}");
    }
    idempotency.finish_tasks(&store).await.unwrap();
    let error = status(&idempotency, "payout", 0).await.last_error.unwrap();
    assert!(error.contains("told to retry later"), "{error}");
}

#[tokio::test]
async fn retry_for_tries_a_step_for_days_and_then_holds_it() {
    let (store, idempotency) = test_service();
    let work = async |attempt: Attempt, failures: u32| {
        ensure!(attempt.number() > failures, "the customer's server is down");
        Ok(attempt.number())
    };
    let task = idempotency.task("webhook", work).retry_for(3 * DAY).ttl(30 * DAY).start();
    task.submit_all([(1, 50), (2, 1000)]).await.unwrap();
    idempotency.finish_tasks(&store).await.unwrap();
    assert_eq!(task.wait(1, LONG).await.unwrap(), Some(51));
    let last = status(&idempotency, "webhook", 2).await;
    assert!(last.state == KeyState::Unknown && (60..110).contains(&last.attempt), "{last:?}");
}

#[tokio::test]
async fn the_day_counts_from_the_step_that_is_in_doubt() {
    let (store, idempotency) = test_service();
    let calls = [(); 3].map(|()| counter());
    // Each step takes about 18 hours of failures.
    let work = async move |attempt: Attempt, (): ()| {
        for (name, calls) in ["a", "b", "c"].into_iter().zip(&calls) {
            let call = async {
                ensure!(calls() > 24, "down");
                Ok(())
            };
            attempt.step(name, call).await?;
        }
        attempt.sleep("night", 2 * DAY).await?;
        anyhow::Ok(())
    };
    let task = idempotency.task("order", work).attempts(30).start();
    task.submit(1, &()).await.unwrap();
    idempotency.finish_tasks(&store).await.unwrap();
    assert_eq!(status(&idempotency, "order", 1).await.state, KeyState::Succeeded);
}
