//! Which of two stores has the later record for a key.
//!
//! A server that knows only one of them leaves a stale copy in the other. Where the records do not
//! tell which that is, the answer is the one under which less runs. So no record ever loses to none.

use std::mem::discriminant;

use super::VACANT_FOR;
use crate::{
    record::{Record, State},
    store::{Stored, index::due_in},
};

/// Whether it is all that is left of a claim that was taken back.
pub fn is_trace(record: &Record) -> bool {
    record.is_vacant() && !record.follows_unknown
}

/// A commit and the report of its failure have one revision.
pub fn is_same_write(a: &Record, b: &Record) -> bool {
    a.revision == b.revision && discriminant(&a.state) == discriminant(&b.state)
}

/// Whether the attempt after it may count from 1 again.
fn restarts(record: &Record) -> bool {
    record.state == State::Released
        && record.task.is_none()
        && record.finished_steps().next().is_none()
}

/// Steps come first, since a claim that lands late counts an attempt and has run none. A task's
/// release comes last.
fn progress(record: &Record) -> (usize, u32, u32) {
    (record.steps.len(), record.attempt, record.task.as_ref().map_or(0, |it| it.earlier_attempts))
}

/// A claim or a renewal that got only half-way may be later than the write that ended its attempt.
fn rank(record: &Record) -> impl Ord {
    (progress(record), record.hold, !record.is_running())
}

pub fn old_leads(old: &Stored, new: &Stored) -> bool {
    let [a, b] = [&*old.record, &*new.record];
    let request = |it: &Record| (it.checks, it.marks.credentials, it.marks.parameters);
    let written = |it: &Stored| match it.record.is_vacant() {
        true => due_in(it.expires_in) - due_in(VACANT_FOR),
        false => it.due_in(),
    };
    match (a.response().is_some(), b.response().is_some()) {
        // A result that got only half-way may yet be outdone by the attempt that took over.
        (true, false) => !new.is_live() || a.revision.token == b.revision.token,
        (false, true) => false,
        _ if a.revision.token == b.revision.token => {
            (a.revision.sequence, a.hold, old.expires_in)
                > (b.revision.sequence, b.hold, new.expires_in)
        }
        (true, true) => false,
        _ if old.is_live() || new.is_live() => !new.is_live(),
        _ if is_trace(a) || is_trace(b) => !is_trace(a),
        _ if restarts(a) || restarts(b) => written(old) > written(new),
        // The key was freed and used for another request, so its attempts were counted afresh.
        _ if request(a) != request(b) => {
            (a.steps.len(), a.hold, written(old)) > (b.steps.len(), b.hold, written(new))
        }
        _ => rank(a).cmp(&rank(b)).then(written(old).cmp(&written(new))).is_gt(),
    }
}

/// Whether the new store should be given the old one's record.
pub fn needs_copy(old: &Stored, new: Option<&Stored>) -> bool {
    let Some(new) = new else { return true };
    let [a, b] = [&*old.record, &*new.record];
    if !old_leads(old, new) || is_same_write(a, b) && a.hold == b.hold {
        false
    } else if a.revision.token == b.revision.token {
        // An open transaction keeps its lease beside its row, which must not change.
        !(a.is_running() && new.is_live())
    } else {
        // A live claim that follows nothing in the new store is about to be taken back.
        !new.is_live() && (!old.is_live() || progress(a) > progress(b) || restarts(b))
    }
}

/// Whether the old store has a task that has ended in the new. It would outlast the result, and run again.
pub fn has_ended_since(old: &Stored, new: &Stored) -> bool {
    old.record.task.is_some() && !old.is_live() && new.record.response().is_some()
}

/// Whether a record whose change was not taken is to be replaced by the `other` store's. It is not
/// where that would forget a result, an attempt or a step.
pub fn gives_way(own: &Stored, other: &Stored, is_undone: bool) -> bool {
    let (a, b) = (&*own.record, &*other.record);
    if a.revision.token == b.revision.token {
        // Any other later write of the same attempt is on its way to both stores.
        return b.response().is_some();
    }
    let is_only_a_claim =
        (own.is_live() || is_undone) && a.is_running() && a.revision.sequence == 0;
    b.response().is_some()
        || a.response().is_none() && (is_only_a_claim || progress(b) >= progress(a))
}
