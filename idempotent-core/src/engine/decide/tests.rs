//! The tables of docs/architecture.md, row by row.

use super::*;
use crate::{
    OnUnknown,
    request::{Request, fingerprint::Fingerprint, key::Key, value::Caller},
};

const RERUNS: Policy = Policy::DEFAULT;
const HOLDS: Policy = Policy { on_unknown: OnUnknown::Hold, ..RERUNS };
const RECOVERS: Policy = Policy { recovers: true, ..RERUNS };

fn identity(body: u8, credentials: u8) -> Identity {
    let (caller, key) = (Caller::from_value(&7).unwrap(), Key::new("k").unwrap());
    let request = Request::new("pay".into(), caller, key, Fingerprint(vec![body]));
    let request = Request { credentials: Some(Fingerprint(vec![credentials])), ..request };
    request.identify("idem")
}

fn claimed(by: &Identity, policy: &Policy, previous: Option<&Stored>) -> Record {
    claim(by, &by.key, policy, Bid { token: 1, unix_millis: 5, holds: policy.holds() }, previous)
}

/// What an attempt under `policy` left, with its lease over.
fn left(by: &Identity, policy: &Policy, state: State) -> Stored {
    let record = Record { state, ..claimed(by, policy, None) };
    Stored::new(record.clone(), record.retention)
}

#[test]
fn what_a_claim_finds() {
    use RefusalCode::*;
    use Verdict::*;
    let own = identity(0, 0);
    let finished = || State::Finished(Response::unavailable(201));
    let live = Stored::new(*left(&own, &HOLDS, State::Running).record, Duration::MAX);
    let step = Step { name: "a".into(), json: "1".into() };
    let mut with_steps = left(&identity(1, 0), &RERUNS, State::Released);
    with_steps.record.steps.push(step);
    let held = Refuse(OutcomeUnknown);
    #[rustfmt::skip]
    let table = [
        // The record                                     Under rerun, hold and recover
        (left(&identity(1, 1), &HOLDS, State::Released),  [TakeOver; 3]),
        (with_steps,                                      [Refuse(RequestMismatch); 3]),
        (left(&identity(1, 0), &RERUNS, finished()),      [Refuse(RequestMismatch); 3]),
        (left(&identity(0, 1), &RERUNS, finished()),      [Refuse(CallerMismatch); 3]),
        (left(&own, &RERUNS, finished()),                 [Replay; 3]),
        (live,                                            [Wait; 3]),
        (left(&own, &RERUNS, State::Running),             [TakeOver, MarkHeld, TakeOver]),
        (left(&own, &RERUNS, State::Unknown),             [TakeOver, MarkHeld, TakeOver]),
        (left(&own, &HOLDS, State::Running),              [held, held, TakeOver]),
        (left(&own, &HOLDS, State::Unknown),              [held, held, TakeOver]),
    ];
    for (row, (found, verdicts)) in table.iter().enumerate() {
        let judge = |policy: Policy| on_found(&own.key, &policy, policy.holds(), found, |_| true);
        assert_eq!([RERUNS, HOLDS, RECOVERS].map(judge), *verdicts, "row {row}");
    }
}

#[test]
fn what_the_claims_allow() {
    use Start::*;
    #[rustfmt::skip]
    let table = [
        // The key       The business key        Without and with recover
        (Doubt::None,     None,                  [Run, Run]),
        (Doubt::MayRerun, None,                  [Run, Recover]),
        (Doubt::None,     Some(Doubt::None),     [Run, Run]),
        (Doubt::None,     Some(Doubt::MayRerun), [Run, Recover]),
        (Doubt::Held,     Some(Doubt::None),     [Refuse, Recover]),
    ];
    for (key, business, starts) in table {
        assert_eq!([RERUNS, RECOVERS].map(|it| on_claimed(&it, key, business)), starts);
    }
}

#[test]
fn what_an_ending_does() {
    use Ending::*;
    use Fate::*;
    let remembers = Policy { remembers_errors: true, ..RERUNS };
    #[rustfmt::skip]
    let table = [
        //            Default  Remembers A step   In doubt  Overruled to store, free and hold
        (Succeeded,   [Store,   Store,    Store,   Store,    Store,   Free,    Hold]),
        (Declined,    [Free,    Store,    Store,   Unknown,  Store,   Free,    Hold]),
        (Deferred,    [Free,    Store,    Free,    Unknown,  Store,   Free,    Hold]),
        (Failed,      [Unknown, Store,    Unknown, Unknown,  Store,   Free,    Hold]),
        (Errored,     [Unknown, Unknown,  Unknown, Unknown,  Hold,    Free,    Hold]),
        (Interrupted, [Unknown, Unknown,  Unknown, Unknown,  Store,   Free,    Hold]),
        (NeverRan,    [Free,    Free,     Free,    Unknown,  Store,   Free,    Hold]),
        (Upgraded,    [Free,    Free,     Free,    Free,     Free,    Free,    Free]),
        (Vanished,    [Unknown, Unknown,  Unknown, Unknown,  Unknown, Unknown, Hold]),
    ];
    for (ending, fates) in table {
        let plain = [RERUNS, remembers].map(|it| on_ending(ending, None, Trail::Empty, &it));
        let steps = [Trail::Saved, Trail::InDoubt].map(|it| on_ending(ending, None, it, &RERUNS));
        let overruled = [Disposition::Store, Disposition::Free, Disposition::Hold];
        let overruled = overruled.map(|it| on_ending(ending, Some(it), Trail::Empty, &RERUNS));
        assert_eq!([&plain[..], &steps, &overruled].concat(), fates, "{ending:?}");
    }
}

#[test]
fn a_rewritten_record_keeps_later_fields_for_as_long_as_they_apply() {
    let own = identity(0, 0);
    let mut found = left(&own, &RERUNS, State::Unknown);
    found.record.later = vec![(0x3F, "lasts".into()), (0x7F, "of the attempt".into())];
    assert_eq!(held(&own, &own.key, &HOLDS, *found.record.clone()).later, found.record.later);

    let takeover = claimed(&own, &RERUNS, Some(&found));
    let state = State::Finished(Response::unavailable(201));
    let finished = next(&own, &own.key, &RERUNS, (&takeover, &Draft::default()), state);
    for record in [takeover, finished] {
        assert_eq!(record.later, found.record.later[..1]);
    }
}

#[test]
fn only_a_record_that_may_wait_for_a_person_says_whose_it_is() {
    let own = identity(0, 0);
    let says = |policy: &Policy, hold, state| {
        let draft = Draft { hold, ..Draft::default() };
        let record = next(&own, &own.key, policy, (&claimed(&own, policy, None), &draft), state);
        record.origin.is_some_and(|origin| origin.holder.is_some())
    };
    assert!(says(&HOLDS, true, State::Running) && says(&RERUNS, true, State::Unknown));
    assert!(!says(&RERUNS, false, State::Running) && !says(&HOLDS, true, State::Released));
    assert!(!says(&HOLDS, true, State::Finished(Response::unavailable(201))));
}
