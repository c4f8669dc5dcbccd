//! Brings over all that only the old store has.

use std::{pin::pin, time::Duration};

use futures::{StreamExt, TryStreamExt};
use tokio::time::{Instant, sleep};

use super::Moving;
use crate::{
    Refusal, RefusalCode,
    engine::{
        index::{HISTORIES, HISTORY, KINDS},
        listings::is_unreadable,
        records::Records,
        sweep::Walk,
        write::MAX_RACES,
    },
    store::{Purpose, RecordId, StoreError, Wanted, index::Entry},
};

const AT_ONCE: usize = 64;
/// Before each further try of a call. One slow answer must not end a walk of a million records.
const PAUSES_MS: [u64; 4] = [100, 300, 900, 2700];
const LOG_EVERY: Duration = Duration::from_secs(5);

pub(in crate::engine) async fn finish(records: &Records) -> Result<u64, Refusal> {
    let moving = records
        .moving()
        .ok_or_else(|| Refusal::not_configured("`finish_move` needs `moving_from`"))?;
    moving.check_two().await?;
    let (mut seen, mut copied, mut logged_at, mut unreadable) =
        (0_u64, 0_u64, Instant::now(), None);
    let walk = &Walk::default();
    let finish_one = async |id| patiently(|| moving.finish_one(&id, walk)).await;
    tracing::info!("the move begins");
    // A record that changes between the two walks is written to both stores.
    for listing in [Wanted::Unfinished, Wanted::Finished].map(|wanted| records.listing(wanted)) {
        let ids = moving.sides[0].store.list(&listing).map_err(cannot_list);
        let mut brought = pin!(ids.map_ok(finish_one).try_buffer_unordered(AT_ONCE));
        while let Some(brought) = brought.next().await {
            match brought {
                Ok(is_copied) => (seen, copied) = (seen + 1, copied + u64::from(is_copied)),
                Err(error) if is_unreadable(&error) => unreadable = Some(error),
                // That the store cannot list the rest may be expected, and must not hide a missed record.
                Err(error) => return Err(unreadable.unwrap_or(error).into()),
            }
            if logged_at.elapsed() > LOG_EVERY {
                tracing::info!(seen, copied, "the move goes on");
                logged_at = Instant::now();
            }
        }
    }
    for list in [KINDS, HISTORY, HISTORIES] {
        let put = |(entry, due_in)| patiently(move || records.put(entry, due_in, Purpose::Other));
        match records.entries(Entry::first_of(list)).try_for_each_concurrent(AT_ONCE, put).await {
            Err(error) if error.code() == RefusalCode::NotConfigured => {}
            put => put?,
        }
    }
    unreadable.map_or(Ok(()), Err)?;
    tracing::info!(seen, copied, "the move is finished: the old store may go");
    Ok(copied)
}

async fn patiently<T, F>(call: impl Fn() -> F) -> Result<T, StoreError>
where
    F: Future<Output = Result<T, StoreError>>,
{
    for pause in PAUSES_MS.map(Duration::from_millis) {
        match call().await {
            Err(error) if error.code() == RefusalCode::StoreUnavailable => {}
            answer => return answer,
        }
        sleep(pause).await;
    }
    call().await
}

fn cannot_list(error: StoreError) -> StoreError {
    if error.code() != RefusalCode::NotConfigured {
        return error;
    }
    StoreError::refusing(Refusal::not_configured(format!(
        "the old store cannot list all its records, so wait until they expire, as docs/moving-stores.md says ({error})"
    )))
}

impl Moving<'_> {
    /// Whether it was copied. Either way it then has its entry in the new store's index.
    async fn finish_one(self, id: &RecordId, walk: &Walk) -> Result<bool, StoreError> {
        for _ in 0..=MAX_RACES {
            let pair = self.read(id, Purpose::Other).await.inspect_err(|error| {
                is_unreadable(error)
                    .then(|| tracing::error!(record = ?id, "cannot move an unreadable record"));
            })?;
            // Only a ping writes a claim with no retention.
            let Some(current) = pair
                .current()
                .filter(|it| !(it.record.is_running() && it.record.retention.is_zero()))
            else {
                return Ok(false);
            };
            let copied = self.bring_over(&pair).await?;
            if copied != Some(false) {
                match walk.enter(self.records, &pair.id, current).await {
                    Err(error)
                        if error.code() == RefusalCode::NotConfigured
                            && current.record.task.is_none() => {}
                    entered => entered?,
                }
                return Ok(copied.is_some());
            }
        }
        Err(StoreError::unavailable("a record keeps changing hands"))
    }
}
