use super::*;
use crate::store::samples::{
    after_a_step, attempt, finished, held, lapsed, live, taken_back, task, unknown, untried_task,
    with,
};

#[test]
fn what_a_person_may_settle() {
    let (yes, no, busy) = (Ok(true), Ok(false), Err(RefusalCode::InProgress));
    let business = |stored| Some(with(stored, |it| it.revision.token = 2));
    #[rustfmt::skip]
    let table = [
        // The key       Its business key        By key, as listed, and as listed before a later write
        (held(),         None,                   [yes,  yes, no]),
        (unknown(),      None,                   [yes,  yes, no]),
        (lapsed(),       None,                   [yes,  yes, no]),
        (untried_task(), None,                   [yes,  yes, no]),
        (live(),         None,                   [busy, no,  no]),
        (task(live()),   None,                   [busy, no,  no]),
        (finished(),     None,                   [no,   no,  no]),
        (taken_back(),   None,                   [no,   no,  no]),
        (unknown(),      business(held()),       [yes,  no,  no]),
        (unknown(),      business(live()),       [busy, no,  no]),
        (unknown(),      business(finished()),   [no,   no,  no]),
        (unknown(),      business(taken_back()), [yes,  yes, no]),
    ];
    for (row, (own, business, answers)) in table.into_iter().enumerate() {
        let listed = [None, Some(own.record.revision), Some(Revision { token: 9, sequence: 0 })];
        assert_eq!(listed.map(|it| may_settle(&own, business.as_ref(), it)), answers, "row {row}");
    }
}

#[test]
fn what_settling_leaves() {
    let result = finished().record.response().unwrap().clone();
    let (resolve, done) = (Settlement::Resolve(result.clone()), State::Finished(result));
    let (release, open) = (Settlement::Release, State::Released);
    let ttl = Duration::from_mins(7);
    let retention = held().record.retention;
    #[rustfmt::skip]
    let table = [
        // The record                The answer  The state  Steps  Kept for
        (held(),                     &resolve,   &done,     0,     ttl),
        (after_a_step(held()),       &resolve,   &done,     0,     ttl),
        (task(held()),               &resolve,   &done,     0,     ttl),
        (held(),                     &release,   &open,     0,     VACANT_FOR),
        (after_a_step(held()),       &release,   &open,     1,     ttl),
        (task(after_a_step(held())), &release,   &open,     1,     retention),
    ];
    for (row, (found, settlement, state, steps, kept_for)) in table.into_iter().enumerate() {
        let found = with(found, |it| it.settled_for = Some(ttl));
        let (new, keep) = settled(&found.record, 2, settlement);
        assert!(new.state == *state && !new.hold, "row {row}");
        assert_eq!((new.revision.token, new.steps.len(), keep), (2, steps, kept_for), "row {row}");
    }
}

#[test]
fn settling_keeps_the_later_fields_that_outlast_an_attempt() {
    let later = vec![(0x3F, "lasts".into()), (0x7F, "of the attempt".into())];
    let found = with(held(), |it| it.later = later.clone());
    assert_eq!(settled(&found.record, 2, &Settlement::Release).0.later, later[..1]);
}

#[test]
fn a_release_gives_a_task_all_of_its_attempts() {
    let (new, _) = settled(&task(attempt(10, held())).record, 2, &Settlement::Release);
    assert_eq!((new.attempt, new.task.unwrap().earlier_attempts), (10, 10));
}

#[test]
fn what_an_erasure_does() {
    let erased = with(finished(), |it| it.state = State::Finished(Response::unavailable(201)));
    #[rustfmt::skip]
    let table = [
        (finished(),              "replace"),
        (erased,                  "nothing"),
        (live(),                  "leave"),
        (held(),                  "leave"),
        (untried_task(),          "leave"),
        (unknown(),               "nothing"),
        (taken_back(),            "nothing"),
        (after_a_step(unknown()), "hold"),
        (after_a_step(lapsed()),  "hold"),
    ];
    for (row, (found, expected)) in table.into_iter().enumerate() {
        let done = match on_erasure(&found, 2) {
            Erasing::Nothing => "nothing",
            Erasing::Leave => "leave",
            Erasing::Replace(new) if new.response().is_some_and(|it| it.body().is_err()) => {
                "replace"
            }
            Erasing::Hold(new)
                if new.hold && new.steps.iter().all(|it| it.json == Step::ERASED) =>
            {
                "hold"
            }
            Erasing::Replace(_) | Erasing::Hold(_) => "keep what should be erased",
        };
        assert_eq!(done, expected, "row {row}");
    }
}
