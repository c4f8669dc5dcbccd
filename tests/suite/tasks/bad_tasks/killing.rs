//! An input that kills the process is held alone.

use idempotent_actix::{KeyState, Lookup};
use idempotent_tests::{pause, until};

use super::{lasting_redis, result_of, submitter, task_service, the_held};

const NEIGHBOURS: u32 = 4;

/// Restarts the service whenever order 0 kills it. Gives the attempt in which that is held.
async fn the_killer_is_held_alone(attempts: &str) -> u32 {
    let redis = lasting_redis().await;
    let (url, idempotency) = (redis.url(), redis.idempotency());
    let orders = submitter(&idempotency, "order");
    for number in 0..=NEIGHBOURS {
        orders.submit(number, &number).await.unwrap();
    }
    let start = async || task_service(&[("STORE_URL", &url), ("ATTEMPTS", attempts)]).await;
    let mut service = start().await;
    until("order 0 is held", async || {
        if service.process.has_exited() {
            // Once every lease has lapsed, the next server meets them all together.
            pause(2100).await;
            service = start().await;
        }
        let status = idempotency.status(&Lookup::new("order", 0)).await.unwrap();
        status.unwrap().state == KeyState::Unknown
    })
    .await;
    for number in 1..=NEIGHBOURS {
        assert_eq!(result_of::<u32>(&idempotency, "order", number).await, number);
    }
    let killer = the_held(&idempotency).await;
    assert!(killer.last_error().unwrap().contains("kills"), "{:?}", killer.last_error());
    killer.attempt()
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn a_task_that_kills_its_server_five_times_is_held_and_its_neighbours_finish() {
    assert_eq!(the_killer_is_held_alone("10").await, 5);
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn a_last_attempt_after_a_death_runs_apart_from_the_other_suspects() {
    assert_eq!(the_killer_is_held_alone("2").await, 2);
}
