//! Work that any server can finish.

mod bad_tasks;
pub(crate) mod checkouts;
mod hooks;
pub(crate) mod lifecycle;
mod many;
mod payouts;
mod promises;
mod retrying_later;
pub(crate) mod waits;

use std::time::Duration;

use futures::TryStreamExt;
use idempotent_actix::{Idempotency, KeyState, Lookup, Unfinished};
use idempotent_tests::until;

pub const LONG: Duration = Duration::from_secs(60);

pub async fn held(idempotency: &Idempotency) -> Vec<Unfinished> {
    idempotency.held().try_collect().await.unwrap()
}

/// Waits until one entry is held.
async fn the_held(idempotency: &Idempotency) -> Unfinished {
    let mut entries = Vec::new();
    until("one entry is held", async || {
        entries = held(idempotency).await;
        entries.len() == 1
    })
    .await;
    entries.remove(0)
}

async fn state(idempotency: &Idempotency, name: &str, key: u32) -> Option<KeyState> {
    idempotency.status(&Lookup::new(name, key)).await.unwrap().map(|it| it.state)
}
