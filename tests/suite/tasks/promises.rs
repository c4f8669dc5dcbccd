//! A task runs once and gives the right result, through outages, deploys, repeats and slips.

mod children;
mod data_loss;
mod inputs;
mod outages;
mod queues;
mod repeats;
mod sizes;
mod slips;
mod sweeps;
mod waiting;

use std::time::Duration;

use idempotent_actix::{Attempt, Idempotency, KeyState, Lookup, Unfinished};
use idempotent_tests::{redis::Redis, until};

use super::{LONG, state};

const MINUTE: Duration = Duration::from_secs(60);

async fn durable_redis() -> Redis {
    Redis::with("appendonly yes").await
}

async fn double(_: Attempt, number: u32) -> anyhow::Result<u32> {
    Ok(2 * number)
}

/// Waits until a task has a result or is held, and says which.
async fn end_of(idempotency: &Idempotency, name: &str, key: u32) -> KeyState {
    let mut end = None;
    until("the task ends or is held", async || {
        let lookup = Lookup::new(name, key);
        let is_held = idempotency
            .find_unfinished(&lookup)
            .await
            .unwrap()
            .is_some_and(|it| it.is_held() && it.last_error().is_some());
        end = match state(idempotency, name, key).await {
            Some(KeyState::Unknown) if is_held => Some(KeyState::Unknown),
            other => other.filter(|it| *it == KeyState::Succeeded),
        };
        end.is_some()
    })
    .await;
    end.unwrap()
}

async fn once_held(idempotency: &Idempotency, name: &str, key: u32) -> Unfinished {
    assert_eq!(end_of(idempotency, name, key).await, KeyState::Unknown, "{name} is not held");
    idempotency.find_unfinished(&Lookup::new(name, key)).await.unwrap().unwrap()
}
