//! What settling a key and erasing a caller do to a record.

use std::time::Duration;

use super::{VACANT_FOR, task};
use crate::{
    RefusalCode,
    record::{Record, Response, Revision, State},
    store::Stored,
};

/// Whether a person may settle a key. `own` is its record, and `business` its business key's.
/// With `listed`, only the outcome that had that revision may be settled.
pub fn may_settle(
    own: &Stored,
    business: Option<&Stored>,
    listed: Option<Revision>,
) -> Result<bool, RefusalCode> {
    // A key's record is listed only while no business record stands for its work.
    let standing = business.filter(|it| it.record.state != State::Released);
    let is_open = own.is_unknown() || own.record.task.is_some() && !own.is_live();
    match listed {
        // A lookup by key showed the business record.
        Some(listed) if standing.is_some_and(|it| it.record.revision == listed) => {
            Ok(is_open && standing.is_some_and(Stored::is_unknown))
        }
        Some(listed) => Ok(listed == own.record.revision && standing.is_none() && is_open),
        None if own.is_live() || business.is_some_and(Stored::is_live) => {
            Err(RefusalCode::InProgress)
        }
        None => Ok(is_open && standing.is_none_or(Stored::is_unknown)),
    }
}

/// What a person's answer makes of an unknown outcome: `result`, or a free key with its steps.
/// The new token fences out an owner that was only slow.
pub fn settled(old: &Record, token: u64, result: Option<Response>) -> (Record, Duration) {
    let state = result.map_or(State::Released, State::Finished);
    let mut record = old.successor(Revision { token, sequence: 0 }, state);
    let keep = old.settled_for.unwrap_or(old.retention).max(Duration::from_secs(1));
    if record.response().is_none() && old.task.is_some() {
        return (task::released(old, token), old.retention);
    } else if record.response().is_none() {
        (record.steps, record.retention, record.follows_unknown) = (old.steps.clone(), keep, true);
    }
    let keep = if record.is_vacant() { VACANT_FOR } else { keep };
    (record, keep)
}

/// What an erasure does to one of its caller's records.
pub enum Erasing {
    Nothing,
    /// Its work has yet to end.
    Leave,
    Replace(Box<Record>),
}

/// Without the results of its steps, work can neither go on nor start again. So its key is finished.
pub fn on_erasure(found: &Stored, token: u64) -> Erasing {
    let old = &*found.record;
    let (revision, status) = match old.response() {
        Some(response) if *response == Response::unavailable(response.status()) => {
            return Erasing::Nothing;
        }
        Some(response) => (
            Revision { sequence: old.revision.sequence.saturating_add(1), ..old.revision },
            response.status(),
        ),
        None if found.is_live() || found.is_held() || old.task.is_some() => return Erasing::Leave,
        None if old.finished_steps().next().is_none() && old.note.is_none() => {
            return Erasing::Nothing;
        }
        None if old.finished_steps().next().is_none() => {
            let revision = Revision { token, sequence: 0 };
            return Erasing::Replace(Box::new(Record { revision, note: None, ..old.clone() }));
        }
        None => (Revision { token, sequence: 0 }, RefusalCode::ResponseUnavailable.status()),
    };
    Erasing::Replace(Box::new(
        old.successor(revision, State::Finished(Response::unavailable(status))),
    ))
}
