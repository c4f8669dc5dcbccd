//! Waiting for a task's result.

use std::time::Duration;

use tokio::time::{Instant, sleep_until};

use super::{kind::Kind, place};
use crate::{
    RefusalCode,
    engine::{
        transaction,
        waiting::{Until, Waited},
    },
    record::Record,
    store::{RecordId, StoreError, Stored},
};

const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(250);

/// Gives the finished record. `None` if there is none by the deadline.
pub(crate) async fn for_result(
    kind: &Kind,
    id: &RecordId,
    deadline: Instant,
) -> Result<Option<Box<Record>>, StoreError> {
    let read = async || kind.core.records.get(id).await.map(result_of);
    if !kind.running.lock().contains_key(&id.hash()) {
        match read().await {
            Ok(None) if Instant::now() < deadline => {}
            Err(error) if may_pass(&error) && Instant::now() < deadline => {}
            first => return first,
        }
    }
    transaction::free_connection_to_wait()?;
    match place::lend_if_a_task(poll(kind, id, deadline)).await? {
        Some(result) => Ok(Some(result)),
        // Whoever polled for all may have been blocked.
        None => read().await,
    }
}

async fn poll(
    kind: &Kind,
    id: &RecordId,
    deadline: Instant,
) -> Result<Option<Box<Record>>, StoreError> {
    kind.await_attempt_here(id.hash(), deadline).await;
    let mut seat = None;
    let seat = kind.core.rooms.join(id, &mut seat);
    loop {
        match seat.wait(&kind.core.records, deadline, Until::Finished).await {
            Ok(Waited::Met(found)) => return Ok(result_of(found)),
            Ok(Waited::TooLong) => return Ok(None),
            Err(error) if may_pass(&error) => {
                sleep_until(deadline.min(Instant::now() + PAUSE_AFTER_FAILURE)).await;
            }
            Err(error) => return Err(error),
        }
    }
}

fn may_pass(error: &StoreError) -> bool {
    error.code() == RefusalCode::StoreUnavailable
}

fn result_of(found: Option<Stored>) -> Option<Box<Record>> {
    Some(found?.record).filter(|record| record.response().is_some())
}
