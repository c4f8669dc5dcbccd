//! A deploy puts a wait before a step that is in doubt.

use std::{sync::Arc, time::Duration};

use anyhow::bail;
use idempotent_actix::{Attempt, Idempotency, KeyState, Lookup, testing::TestStore};
use idempotent_tests::{app::Probe, pause, until};

use super::{DAY, LONG, MINUTE, is_held, release, result, state, test_service};

/// How the first charge ends, before the deploy.
#[derive(Clone, Copy, PartialEq)]
enum Charge {
    LosesItsReply,
    IsTurnedAway,
    DiesWithItsServer,
    BlocksAndDies,
    IsHeldAndReleased,
}

/// A version that has a step and a `wait` before its charge takes over. Gives its count of charges.
async fn deploy_after(charge: Charge, wait: Duration) -> (TestStore, Idempotency, Arc<Probe>) {
    let ((store, old), calls) = (test_service(), Arc::<Probe>::default());
    let own = calls.clone();
    let old_work = async move |attempt: Attempt, (): ()| {
        let call = async {
            own.add();
            match charge {
                Charge::LosesItsReply | Charge::IsHeldAndReleased => {}
                Charge::BlocksAndDies => std::thread::sleep(Duration::from_millis(1500)),
                Charge::IsTurnedAway => attempt.retry_after(MINUTE),
                Charge::DiesWithItsServer => pause(1500).await,
            }
            bail!("no charge is confirmed")
        };
        attempt.step::<(), _>("charge", call).await
    };
    if matches!(charge, Charge::DiesWithItsServer | Charge::BlocksAndDies) {
        store.abandon_next_attempt();
    }
    let attempts = if charge == Charge::IsHeldAndReleased { 1 } else { 10 };
    old.task("order", old_work).attempts(attempts).start().submit(1, &()).await.unwrap();
    until("the charge begins", async || calls.count() > 0).await;
    assert!(old.drain(LONG).await);
    if charge == Charge::IsHeldAndReleased {
        assert!(old.release(&Lookup::new("order", 1)).await.unwrap());
    }

    let (new, charges) = (Idempotency::new(store.clone()), Arc::<Probe>::default());
    let own = charges.clone();
    let new_work = async move |attempt: Attempt, (): ()| {
        attempt.step("announce", async { anyhow::Ok(()) }).await?;
        attempt.sleep("notice", wait).await?;
        attempt.step("charge", async { anyhow::Ok(own.add()) }).await
    };
    new.task("order", new_work).start();
    new.finish_tasks(&store).await.unwrap();
    (store, new, charges)
}

#[tokio::test]
async fn a_new_wait_does_not_give_a_step_that_is_in_doubt_another_day() {
    use Charge::*;
    for charge in [LosesItsReply, DiesWithItsServer, BlocksAndDies, IsHeldAndReleased] {
        let (store, server, charges) = deploy_after(charge, 2 * DAY).await;
        let cause = is_held(&server, &store).await;
        assert!(cause.contains("`charge`") && cause.contains("forgotten its keys"), "{cause}");
        assert_eq!(charges.count(), 0);
        release(&server, &store).await;
        assert_eq!(result(&server).await, Some(1));
    }
}

#[tokio::test]
async fn a_new_wait_holds_no_task_within_its_day_or_with_nothing_in_doubt() {
    for (charge, wait) in [(Charge::LosesItsReply, DAY / 2), (Charge::IsTurnedAway, 2 * DAY)] {
        let (_, server, _) = deploy_after(charge, wait).await;
        assert_eq!(result(&server).await, Some(1));
    }
}

#[tokio::test]
async fn a_step_in_doubt_that_is_never_called_again_holds_nothing() {
    let (store, server) = test_service();
    let work = async |attempt: Attempt, (): ()| {
        if attempt.number() == 1 {
            attempt.step::<(), _>("by-card", async { bail!("the reply was lost") }).await?;
        }
        attempt.sleep("notice", 2 * DAY).await?;
        attempt.step("by-invoice", async { anyhow::Ok(()) }).await
    };
    server.task("order", work).start().submit(1, &()).await.unwrap();
    server.finish_tasks(&store).await.unwrap();
    assert_eq!(state(&server).await, KeyState::Succeeded);
}
