//! Which of two stores has the later record for a key.
//!
//! A server that knows only one of them leaves a stale copy in the other. Where the records do not
//! tell which that is, the answer is the one under which less runs. So no record ever loses to none.

use std::mem::discriminant;

use crate::{
    record::{Record, State, VACANT_FOR},
    store::{
        Stored,
        index::{DueIn, due_in},
    },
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

/// When it was last written, or its lease ended, by its store's clock. Later is greater.
fn written(stored: &Stored) -> DueIn {
    match stored.record.is_vacant() {
        true => due_in(stored.expires_in()) - due_in(VACANT_FOR),
        false => stored.due_in(),
    }
}

fn is_same_request(a: &Record, b: &Record) -> bool {
    a.checks == b.checks
        && a.marks.parameters == b.marks.parameters
        && a.marks.credentials.differ_from(b.marks.credentials) != Some(true)
}

/// Whether the old store's copy is the one that counts. The first rule that applies decides, and a
/// tie goes to the new store. The test below has the cases of each rule.
pub fn old_leads(old: &Stored, new: &Stored) -> bool {
    let [a, b] = [&*old.record, &*new.record];
    let is_same_attempt = a.revision.token == b.revision.token;

    // 1. A result leads. But one that got only half-way may yet be outdone by the attempt that took over.
    match (a.response().is_some(), b.response().is_some()) {
        (true, false) => return is_same_attempt || !new.is_live(),
        (false, true) => return false,
        (true, true) if !is_same_attempt => return false,
        _ => {}
    }
    // 2. One attempt numbers its writes.
    if is_same_attempt {
        let place = |it: &Stored| (it.record.revision.sequence, it.record.hold, it.expires_in());
        return place(old) > place(new);
    }
    // 3. A live lease leads, since its work may be running.
    if old.is_live() || new.is_live() {
        return !new.is_live();
    }
    // 4. A claim that was taken back says nothing.
    if is_trace(a) || is_trace(b) {
        return !is_trace(a);
    }
    // 5. After a release the attempts count from 1 again, so only the time can tell.
    if restarts(a) || restarts(b) {
        return written(old) > written(new);
    }
    // 6. They also do if the key was freed and used for another request.
    if !is_same_request(a, b) {
        let weight = |it: &Stored| (it.record.steps.len(), it.record.hold, written(it));
        return weight(old) > weight(new);
    }
    // 7. Of two attempts at one request, the one that got further leads.
    rank(a).cmp(&rank(b)).then(written(old).cmp(&written(new))).is_gt()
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

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::old_leads;
    use crate::store::{
        Stored,
        samples::{
            after_a_step, aged, attempt, finished, held, lapsed, live, other_request, released,
            taken_back, unknown, with,
        },
    };

    fn earlier(stored: Stored) -> Stored {
        aged(Duration::from_secs(10), stored)
    }

    fn by_another(stored: Stored) -> Stored {
        with(stored, |it| it.revision.token = 2)
    }

    fn next_write(stored: Stored) -> Stored {
        with(stored, |it| it.revision.sequence += 1)
    }

    #[test]
    fn the_same_copy_leads_whichever_store_has_it() {
        #[rustfmt::skip]
        let table = [
            // Rule  Leads                                Loses
            (1,      finished(),                          live()),
            (1,      finished(),                          by_another(after_a_step(held()))),
            (2,      next_write(unknown()),               live()),
            (2,      live(),                              earlier(live())),
            (2,      held(),                              unknown()),
            (3,      live(),                              by_another(after_a_step(held()))),
            (4,      earlier(unknown()),                  by_another(taken_back())),
            (4,      earlier(released()),                 by_another(taken_back())),
            (5,      released(),                          by_another(earlier(attempt(3, held())))),
            (5,      held(),                              by_another(earlier(attempt(3, released())))),
            (6,      earlier(after_a_step(unknown())),    by_another(other_request(held()))),
            (6,      earlier(held()),                     by_another(other_request(attempt(3, unknown())))),
            (6,      unknown(),                           by_another(other_request(earlier(attempt(3, unknown()))))),
            (7,      earlier(after_a_step(unknown())),    by_another(attempt(2, held()))),
            (7,      earlier(attempt(2, unknown())),      by_another(held())),
            (7,      earlier(held()),                     by_another(unknown())),
            (7,      earlier(unknown()),                  by_another(lapsed())),
            (7,      unknown(),                           by_another(earlier(unknown()))),
        ];
        for (row, (rule, leads, loses)) in table.iter().enumerate() {
            assert!(old_leads(leads, loses) && !old_leads(loses, leads), "rule {rule}, row {row}");
        }
    }

    #[test]
    fn the_new_store_leads_in_a_tie() {
        #[rustfmt::skip]
        let table = [
            // Rule  The old store  The new store
            (1,      finished(),    by_another(live())),
            (1,      finished(),    by_another(finished())),
            (2,      live(),        live()),
            (3,      live(),        by_another(live())),
            (4,      taken_back(),  by_another(taken_back())),
            (7,      unknown(),     by_another(unknown())),
        ];
        for (row, (rule, old, new)) in table.iter().enumerate() {
            assert!(!old_leads(old, new), "rule {rule}, row {row}");
        }
    }
}
