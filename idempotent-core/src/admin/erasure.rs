//! Removes what is stored of one caller's work.

use std::{collections::HashSet, pin::pin, time::SystemTime};

use futures::{StreamExt, TryStreamExt};
use serde::Serialize;
use uuid::Uuid;

use super::{
    Admin,
    decide::{Erasing, on_erasure},
    describe::{READS_AT_ONCE, describe},
    history::{Event, EventKind, Intent},
    status::Unfinished,
};
use crate::{
    Refusal,
    record::{Remark, new_token},
    records::MAX_RACES,
    request::value::Caller,
    store::{Action, Listing, Purpose, RecordId, StoreError, Stored, Wanted},
};

/// What an erasure has done, and what it could not yet.
#[derive(Clone, Debug, Default)]
#[must_use = "it may have left work that has not ended"]
#[non_exhaustive]
pub struct Erasure {
    /// How many records have lost their response, or their steps' results.
    pub erased: u64,
    /// The caller's work that has not ended. What is running, held or waiting keeps its data and will
    /// store a result, so erase again once it has. What was given up half-way has lost its steps'
    /// results, and is held from now on.
    pub left: Vec<Unfinished>,
}

/// What a walk found for each of its callers.
pub struct Walked {
    /// In the order of the callers.
    pub erasures: Vec<Erasure>,
    /// Why they may be short, if they may.
    pub failure: Option<Refusal>,
}

pub(crate) fn caller_of(value: &impl Serialize) -> Result<String, Refusal> {
    let name = Some(Caller::from_value(value)?.name().to_owned()).filter(|name| !name.is_empty());
    name.ok_or_else(|| Refusal::not_configured("an erasure needs a caller, and `()` is none"))
}

pub(crate) async fn erase(admin: &Admin, caller: impl Serialize) -> Result<Erasure, Refusal> {
    let name = caller_of(&caller)?;
    let erased = Some((serde_json::to_value(caller).unwrap_or_default(), 0));
    let event = Event { erased, ..admin.actor.event(EventKind::Erase) };
    let intent = Intent::write(admin, Uuid::new_v4(), event, &[]).await?;
    let Walked { mut erasures, failure } = walk(admin, vec![name], true).await;
    let erasure = erasures.pop().unwrap_or_default();
    let (staff, records, left) = (admin.actor.who.as_str(), erasure.erased, erasure.left.len());
    let is_whole = failure.is_none();
    tracing::info!(staff, action = "erase", records, left, is_whole, "erased a caller's results");
    intent.end(is_whole, records).await;
    match failure {
        Some(failure) => Err(failure.after_erasing(records)),
        None => Ok(erasure),
    }
}

/// One walk for several callers. Unless it `erases`, it only counts.
pub(crate) async fn walk(admin: &Admin, callers: Vec<String>, erases: bool) -> Walked {
    let mut erasures = vec![Erasure::default(); callers.len()];
    let listing = &admin.records.listing(Wanted::Callers(callers));
    let visit = |id: RecordId| async move {
        Ok::<_, StoreError>((id.hash(), visit(admin, listing, id, erases).await?))
    };
    let (mut counted, mut failure) = (HashSet::new(), None);
    let mut visited =
        pin!(admin.records.list(listing).map_ok(visit).try_buffer_unordered(READS_AT_ONCE));
    while let Some(visited) = visited.next().await {
        match visited {
            Ok((_, None)) => {}
            Ok((hash, _)) if !counted.insert(hash) => {}
            Ok((_, Some(Visited { caller, is_erased, left }))) => {
                erasures[caller].erased += u64::from(is_erased);
                erasures[caller].left.extend(left);
            }
            // A record that cannot be read may be the caller's. It fails the erasure, after the rest.
            Err(error) => {
                failure = Some(error.clone().into());
                if !error.is_unreadable() {
                    break;
                }
            }
        }
    }
    Walked { erasures, failure }
}

struct Visited {
    /// Its place among the callers.
    caller: usize,
    is_erased: bool,
    left: Option<Unfinished>,
}

async fn visit(
    admin: &Admin,
    listing: &Listing,
    id: RecordId,
    erases: bool,
) -> Result<Option<Visited>, StoreError> {
    for _ in 0..MAX_RACES {
        let Some(found) = admin.records.get(&id).await? else { return Ok(None) };
        let marked = found.record.marks.caller.zip(found.record.checks.map(|it| it.fingerprint));
        let Some(caller) = listing.caller_of(marked) else { return Ok(None) };
        if found.record.remark == Some(Remark::Signal) {
            let is_erased = erase_signal(admin, &id, &found, erases).await?;
            return Ok(is_erased.then_some(Visited { caller, is_erased, left: None }));
        }
        let (new, is_held) = match on_erasure(&found, new_token(SystemTime::now())) {
            Erasing::Nothing => return Ok(None),
            Erasing::Leave => {
                let left = describe(&admin.records, &id, Ok(Some(found))).await?;
                return Ok(Some(Visited { caller, is_erased: false, left }));
            }
            Erasing::Replace(new) => (new, false),
            Erasing::Hold(new) => (new, true),
        };
        let keep = found.expires_in();
        if erases && !admin.records.swap(&id, &found.record, &new, keep).await? {
            continue;
        }
        let mut left = None;
        if is_held {
            let held = Stored::new(*new, keep);
            if erases {
                admin.records.index().file(&id, &held).await?;
            }
            left = describe(&admin.records, &id, Ok(Some(held))).await?;
        }
        return Ok(Some(Visited { caller, is_erased: true, left }));
    }
    Err(StoreError::unavailable("a record keeps changing hands"))
}

/// One whose task has not ended stays, as that task's input does.
async fn erase_signal(
    Admin { records, .. }: &Admin,
    id: &RecordId,
    signal: &Stored,
    erases: bool,
) -> Result<bool, StoreError> {
    if let Some(task) = signal.record.parent {
        let task = records.get(&RecordId::from_hash(&records.prefix, task)).await?;
        if task.is_some_and(|it| it.record.task.is_some()) {
            return Ok(false);
        }
    }
    let delete = Action::Delete(Some(signal.record.revision));
    Ok(!erases || records.call(id, delete, Purpose::Other, None).await?.changed)
}
