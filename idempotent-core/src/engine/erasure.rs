//! Removes what is stored of one caller's work.

use std::{collections::HashSet, pin::pin, time::SystemTime};

use futures::{StreamExt, TryStreamExt};
use serde::Serialize;
use uuid::Uuid;

use super::{
    Engine,
    claim::new_token,
    decide::admin::{Erasing, on_erasure},
    history::{Event, EventKind, Intent},
    listings::{READS_AT_ONCE, describe, is_unreadable},
    status::Unfinished,
    write::MAX_RACES,
};
use crate::{
    Refusal,
    request::value::Caller,
    store::{Listing, RecordId, StoreError, Wanted},
};

/// How far an erasure got.
#[derive(Clone, Debug, Default)]
#[must_use]
#[non_exhaustive]
pub struct Erasure {
    /// How many records have lost their response, or their steps' results.
    pub erased: u64,
    /// The caller's work that is running, held or waiting. It keeps its data and will store a result,
    /// so erase again once it has ended.
    pub left: Vec<Unfinished>,
    /// Why it is not whole, if it is not. Erasing again is safe.
    pub failure: Option<Refusal>,
}

pub(super) fn caller_of(value: &impl Serialize) -> Result<String, Refusal> {
    let name = Some(Caller::from_value(value)?.name().to_owned()).filter(|name| !name.is_empty());
    name.ok_or_else(|| Refusal::not_configured("an erasure needs a caller, and `()` is none"))
}

pub(super) async fn erase(engine: &Engine, caller: impl Serialize) -> Result<Erasure, Refusal> {
    let name = caller_of(&caller)?;
    let erased = Some((serde_json::to_value(caller).unwrap_or_default(), 0));
    let event = Event { erased, ..engine.actor.event(EventKind::Erase) };
    let intent = Intent::write(engine, Uuid::new_v4(), event, &[]).await?;
    let erasure = walk(engine, vec![name], true).await.pop().unwrap_or_default();
    let (staff, records, left) = (engine.actor.who.as_str(), erasure.erased, erasure.left.len());
    let is_whole = erasure.failure.is_none();
    tracing::info!(staff, action = "erase", records, left, is_whole, "erased a caller's results");
    intent.end(is_whole, records).await;
    Ok(erasure)
}

/// One walk for several callers. Unless it `erases`, it only counts.
pub(super) async fn walk(engine: &Engine, callers: Vec<String>, erases: bool) -> Vec<Erasure> {
    let mut erasures = vec![Erasure::default(); callers.len()];
    let listing = &engine.records.listing(Wanted::Callers(callers));
    let visit = |id: RecordId| async move {
        Ok::<_, StoreError>((id.hash(), visit(engine, listing, id, erases).await?))
    };
    let mut counted = HashSet::new();
    let mut visited =
        pin!(engine.records.list(listing).map_ok(visit).try_buffer_unordered(READS_AT_ONCE));
    while let Some(visited) = visited.next().await {
        match visited {
            Ok((_, None)) => {}
            Ok((hash, _)) if !counted.insert(hash) => {}
            Ok((_, Some((at, Visited::Erased)))) => erasures[at].erased += 1,
            Ok((_, Some((at, Visited::Left(entry))))) => erasures[at].left.push(*entry),
            // A record that cannot be read may be the caller's. It fails the erasure, after the rest.
            Err(error) => {
                erasures.iter_mut().for_each(|it| it.failure = Some(error.clone().into()));
                if !is_unreadable(&error) {
                    break;
                }
            }
        }
    }
    erasures
}

enum Visited {
    Erased,
    Left(Box<Unfinished>),
}

async fn visit(
    engine: &Engine,
    listing: &Listing,
    id: RecordId,
    erases: bool,
) -> Result<Option<(usize, Visited)>, StoreError> {
    for _ in 0..MAX_RACES {
        let Some(found) = engine.records.get(&id).await? else { return Ok(None) };
        let marked = found.record.marks.caller.zip(found.record.checks.map(|it| it.fingerprint));
        let Some(caller) = listing.caller_of(marked) else { return Ok(None) };
        match on_erasure(&found, new_token(SystemTime::now())) {
            Erasing::Nothing => return Ok(None),
            Erasing::Leave => {
                let entry = describe(&engine.records, &id, Ok(Some(found))).await?;
                return Ok(entry.map(|entry| (caller, Visited::Left(Box::new(entry)))));
            }
            Erasing::Replace(new) => {
                if !erases
                    || engine.admin().swap(&id, &found.record, &new, found.expires_in).await?
                {
                    return Ok(Some((caller, Visited::Erased)));
                }
            }
        }
    }
    Err(StoreError::unavailable("a record keeps changing hands"))
}
