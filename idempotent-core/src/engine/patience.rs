//! A task has no client to answer. So it waits for a store that is away, and loses no attempt to it.

use std::time::Duration;

use tokio::time::sleep;

use crate::{Refusal, RefusalCode};

const PAUSE: Duration = Duration::from_millis(250);

/// Makes the call, and for a task repeats it for as long as it is `store-unavailable`.
pub(crate) async fn call<T, E, F>(is_for_a_task: bool, call: impl Fn() -> F) -> Result<T, Refusal>
where
    E: Into<Refusal>,
    F: Future<Output = Result<T, E>>,
{
    loop {
        match call().await.map_err(Into::into) {
            Err(refusal) if is_for_a_task && refusal.code() == RefusalCode::StoreUnavailable => {}
            ended => return ended,
        }
        sleep(PAUSE).await;
    }
}
