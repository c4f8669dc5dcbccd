//! What settling a key and erasing a caller do to a record.

#[cfg(test)]
mod tests;

use std::time::Duration;

use super::history::EventKind;
use crate::{
    RefusalCode,
    policy::FOR_PARENT,
    record::{Origin, Record, Remark, Response, Revision, State, Step, VACANT_FOR},
    store::Stored,
    tasks::decide::released,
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

/// What a person says about an unknown outcome.
#[derive(Clone)]
pub enum Settlement {
    /// The work was done, and this is its result.
    Resolve(Response),
    /// The work may go on, after its saved steps.
    Release,
    /// The same, and the steps that failed before the work went on to others run again.
    ReleaseWithFailedSteps,
    /// The task ends, with no result.
    Stop,
}

impl Settlement {
    pub(crate) fn result(&self) -> Option<&Response> {
        match self {
            Self::Resolve(result) => Some(result),
            Self::Release | Self::ReleaseWithFailedSteps | Self::Stop => None,
        }
    }

    pub(crate) fn kind(&self) -> EventKind {
        match self {
            Self::Resolve(_) => EventKind::Resolve,
            Self::Release | Self::ReleaseWithFailedSteps => EventKind::Release,
            Self::Stop => EventKind::Stop,
        }
    }
}

/// What a person's answer makes of an unknown outcome, with the time for which to keep that. The
/// new token fences out an owner that was only slow.
pub fn settled(old: &Record, token: u64, settlement: &Settlement) -> (Record, Duration) {
    let revision = Revision { token, sequence: 0 };
    let keep = old.settled_for.unwrap_or(old.retention).max(Duration::from_secs(1));
    let ended = |result| Record {
        past_steps: if old.task.is_some() { old.steps_as_shown() } else { Vec::new() },
        ..old.successor(revision, State::Finished(result))
    };
    let mut record = match settlement {
        Settlement::Resolve(result) => ended(result.clone()),
        Settlement::Stop => {
            let status = RefusalCode::Stopped.status();
            Record { remark: Some(Remark::Stopped), ..ended(Response::unavailable(status)) }
        }
        _ if old.task.is_some() => released(old, token),
        _ => Record {
            steps: old.steps.clone(),
            retention: keep,
            follows_unknown: true,
            origin: old.origin.as_ref().map(Origin::of_freed_key),
            ..old.successor(revision, State::Released)
        },
    };
    if matches!(settlement, Settlement::ReleaseWithFailedSteps) {
        record.steps.retain(|step| !step.has_failed());
        if let Some(task) = &mut record.task {
            task.step_error.clear();
        }
    }
    let keep = if record.task.is_some() {
        old.retention
    } else if record.is_kept_for_parent() {
        keep + FOR_PARENT
    } else if record.is_vacant() {
        VACANT_FOR
    } else {
        keep
    };
    (record, keep)
}

/// What an erasure does to one of its caller's records.
pub enum Erasing {
    Nothing,
    /// Its work has yet to end.
    Leave,
    Replace(Box<Record>),
    /// Its work was given up half-way. Without its steps' results it can neither go on nor start
    /// again, and it is not done. So it waits for a person, until it expires.
    Hold(Box<Record>),
}

pub fn on_erasure(found: &Stored, token: u64) -> Erasing {
    let old = &*found.record;
    if let Some(response) = old.response() {
        let erased = Response::unavailable(response.status());
        if *response == erased && old.past_steps.is_empty() {
            return Erasing::Nothing;
        }
        let revision =
            Revision { sequence: old.revision.sequence.saturating_add(1), ..old.revision };
        let remark = old.remark.or(Some(Remark::Erased));
        let new = Record { remark, ..old.successor(revision, State::Finished(erased)) };
        return Erasing::Replace(Box::new(new));
    }
    if found.is_live() || found.is_held() || old.task.is_some() {
        return Erasing::Leave;
    }
    let mut new = Record { revision: Revision { token, sequence: 0 }, note: None, ..old.clone() };
    if old.finished_steps().next().is_none() {
        return if old.note.is_some() { Erasing::Replace(Box::new(new)) } else { Erasing::Nothing };
    }
    for step in new.steps.iter_mut().filter(|step| !step.has_failed()) {
        step.json = Step::ERASED.into();
    }
    (new.state, new.hold) = (State::Unknown, true);
    Erasing::Hold(Box::new(new))
}
