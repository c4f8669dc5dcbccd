use std::time::Duration;

use super::*;
use crate::{
    OnUnknown,
    policy::{DAY, FOR_WAIT},
    request::{Request, fingerprint::Fingerprint, key::Key, value::Caller},
    store::samples::{
        aged, attempt, due_in, finished, held, lapsed, live, taken_back, task, unknown,
        untried_task, with,
    },
};

const SECOND: Duration = Duration::from_secs(1);

fn noting(mut stored: Stored, change: impl FnOnce(&mut Assignment)) -> Stored {
    change(stored.record.task.as_mut().unwrap());
    stored
}

fn waiting(signal: &str, left: Duration) -> Stored {
    let left = due_in(FOR_WAIT + left, with(task(unknown()), |it| it.state = State::Released));
    noting(left, |it| it.pauses.wait = Some(Wait::Signal(signal.into())))
}

#[test]
fn what_a_server_does_about_a_signal() {
    use Signalled::*;
    let taken = Stored::new(woken(&waiting("paid", SECOND), Some("7".into())), SECOND);
    #[rustfmt::skip]
    let table = [
        (waiting("paid", SECOND),                                Wake("paid")),
        (waiting("shipped", SECOND),                             Nothing),
        (untried_task(),                                         Nothing),
        (task(held()),                                           Nothing),
        (task(live()),                                           LookAgain),
        (task(lapsed()),                                         LookAgain),
        (taken.clone(),                                          Nothing),
        (with(taken, |it| it.state = State::Running),            Nothing),
        (finished(),                                             Nothing),
    ];
    for (row, (found, expected)) in table.into_iter().enumerate() {
        assert_eq!(on_signal(&found.record, |name| name == "paid"), expected, "row {row}");
    }
}

#[test]
fn what_a_server_does_about_a_task_that_is_due() {
    use Cause::*;
    use Due::*;
    let reruns = Policy { attempts: 10, ..Policy::DEFAULT };
    let holds = Policy { on_unknown: OnUnknown::Hold, ..reruns };
    let died = |times: u32| noting(task(attempt(times, lapsed())), |it| it.deaths = times - 1);
    let too_old = noting(task(unknown()), |it| it.age_when_due = Some(DAY + SECOND));
    let at_step_since = |age| noting(too_old.clone(), |it| it.progress.at_step_since = age);
    let turned_away = |times| {
        noting(with(too_old.clone(), |it| it.state = State::Released), |it| {
            (it.pauses.deferrals, it.earlier_attempts) = (times, 1)
        })
    };
    let stopped = || Hold(Some(ServerStopped));
    #[rustfmt::skip]
    let table = [
        // The task                       Under rerun                 Under hold
        (untried_task(),                  Run,                        Run),
        (finished(),                      Leave,                      Leave),
        (task(live()),                    Leave,                      Leave),
        (task(held()),                    Leave,                      Leave),
        (due_in(SECOND, task(unknown())), Leave,                      Leave),
        (task(unknown()),                 Run,                        Hold(None)),
        (task(attempt(10, unknown())),    Hold(None),                 Hold(None)),
        (too_old.clone(),                 Hold(Some(TooOld)),         Hold(None)),
        (at_step_since(Some(DAY)),        Run,                        Hold(None)),
        (at_step_since(None),             Run,                        Hold(None)),
        (turned_away(4),                  Run,                        Run),
        (turned_away(5),                  Hold(Some(TurnedAway)),     Hold(Some(TurnedAway))),
        (waiting("paid", SECOND),         Leave,                      Leave),
        (waiting("paid", Duration::ZERO), Wake,                       Wake),
        (died(1),                         Run,                        stopped()),
        (died(2),                         RunApart(16),               stopped()),
        (died(3),                         RunApart(4),                stopped()),
        (died(4),                         RunApart(1),                stopped()),
        (died(5),                         Hold(Some(KillsItsServer)), stopped()),
        (task(attempt(9, lapsed())),      RunApart(1),                stopped()),
        (task(attempt(10, lapsed())),     stopped(),                  stopped()),
    ];
    for (row, (found, under_rerun, under_hold)) in table.into_iter().enumerate() {
        assert_eq!(
            [reruns, holds].map(|it| on_due(&found, &it)),
            [under_rerun, under_hold],
            "{row}"
        );
    }
}

#[test]
fn what_a_server_does_about_an_input() {
    use Cause::*;
    use Reading::*;
    let (short, long) = (MISFIT_FOR - SECOND, MISFIT_FOR);
    #[rustfmt::skip]
    let table = [
        // The record says     Since   This server reads all, a part and nothing
        (Fit::Whole,           long,  [Run, Doubt,              Doubt]),
        (Fit::Partial,         short, [Run, LeaveToOthers,      LeaveToOthers]),
        (Fit::Unreadable,      short, [Run, LeaveToOthers,      LeaveToOthers]),
        (Fit::Partial,         long,  [Run, Hold(PartialInput), Hold(UnreadableInput)]),
        (Fit::Unreadable,      long,  [Run, Hold(PartialInput), Hold(UnreadableInput)]),
        (Fit::PartialAccepted, long,  [Run, Run,                Doubt]),
    ];
    for (known, since, readings) in table {
        let found = aged(since, noting(untried_task(), |it| it.fit = known));
        let here = [Fit::Whole, Fit::Partial, Fit::Unreadable];
        assert_eq!(here.map(|it| on_input(&found, it)), readings, "{known:?} for {since:?}");
    }
}

#[test]
fn what_a_submit_finds() {
    use RefusalCode::*;
    let key = Key::new("k").unwrap();
    let request = Request::new("pay".into(), Caller::default(), key, Fingerprint(vec![0]));
    let target = request.identify("idem").key;
    let same_input = |found| with(found, |it| it.checks = Some(target.checks));
    #[rustfmt::skip]
    let table = [
        // The record                Under a chosen key     Under a derived key
        (same_input(untried_task()), [Ok(()),               Ok(())]),
        (same_input(finished()),     [Ok(()),               Ok(())]),
        (untried_task(),             [Err(RequestMismatch), Ok(())]),
        (finished(),                 [Err(RequestMismatch), Ok(())]),
        (same_input(live()),         [Err(RequestMismatch), Err(RequestMismatch)]),
        (taken_back(),               [Err(InProgress),      Err(InProgress)]),
    ];
    for (row, (found, answers)) in table.into_iter().enumerate() {
        let judge = |sameness| on_repeat(&target, sameness, &found.record);
        assert_eq!([Sameness::ByInput, Sameness::ByKey].map(judge), answers, "row {row}");
    }
}

#[test]
fn only_an_attempt_that_has_saved_its_end_is_waited_for() {
    let begun = |stored| noting(stored, |it| it.age_when_due = Some(SECOND)).record;
    let saved = begun(waiting("paid", DAY));
    assert!(is_between_attempts(&saved));
    assert!(!is_between_attempts(&released(&saved, 9)), "its attempt may be blocked for good");
    assert!(!is_between_attempts(&begun(task(lapsed()))));
    assert!(!is_between_attempts(&untried_task().record));
}
