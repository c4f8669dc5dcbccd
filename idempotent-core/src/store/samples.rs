//! Records for the tables of cases, each named for what it is.

use std::time::Duration;

use super::Stored;
use crate::{
    record::{Assignment, Record, Response, Revision, State, Step, VACANT_FOR},
    request::checks::Checks,
};

const RETENTION: Duration = Duration::from_hours(24);

/// The first attempt's record, at the moment at which its lease ends.
fn sample(state: State) -> Stored {
    let checks = Checks { fingerprint: [1; 16], credentials: None };
    let record = Record::new(Revision { token: 1, sequence: 0 }, Some(checks), state);
    Stored::new(Record { retention: RETENTION, ..record }, RETENTION)
}

pub fn live() -> Stored {
    due_in(Duration::from_secs(30), lapsed())
}

pub fn lapsed() -> Stored {
    sample(State::Running)
}

pub fn unknown() -> Stored {
    sample(State::Unknown)
}

pub fn held() -> Stored {
    with(unknown(), |it| it.hold = true)
}

pub fn finished() -> Stored {
    sample(State::Finished(Response::new(201, [], Some("{}".into()))))
}

/// What is left of a claim that was taken back.
pub fn taken_back() -> Stored {
    Stored::new(*sample(State::Released).record, VACANT_FOR)
}

/// A key that a person has released.
pub fn released() -> Stored {
    with(taken_back(), |it| it.follows_unknown = true)
}

pub fn untried_task() -> Stored {
    task(attempt(0, sample(State::Released)))
}

pub fn task(stored: Stored) -> Stored {
    with(stored, |it| it.task = Some(Box::new(Assignment::new(1, 0, "1".into()))))
}

pub fn attempt(attempt: u32, stored: Stored) -> Stored {
    with(stored, |it| it.attempt = attempt)
}

pub fn after_a_step(stored: Stored) -> Stored {
    with(stored, |it| it.steps.push(Step { name: "charge".into(), json: "1".into() }))
}

pub fn other_request(stored: Stored) -> Stored {
    with(stored, |it| it.checks = Some(Checks { fingerprint: [2; 16], credentials: None }))
}

pub fn due_in(time: Duration, stored: Stored) -> Stored {
    Stored::new(*stored.record, RETENTION + time)
}

/// As it is found once `time` has passed.
pub fn aged(time: Duration, stored: Stored) -> Stored {
    let left = stored.expires_in() - time;
    Stored::new(*stored.record, left)
}

pub fn with(mut stored: Stored, change: impl FnOnce(&mut Record)) -> Stored {
    change(&mut stored.record);
    stored
}
