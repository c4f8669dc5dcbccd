//! What a task's record has beyond a job's, until the task ends.

use std::time::Duration;

use bytes::Bytes;

use super::{Fit, Progress};
use crate::wire::{Reader, put_bytes, put_number};

const MAX_ERROR_BYTES: usize = 1024;

/// Where a task stands. One that has ended is a finished record like any other.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum TaskState {
    /// It waits for its first attempt.
    Untried,
    /// It waits for a further attempt.
    Retrying,
    /// It sleeps, or waits for a signal.
    Waiting,
    Running,
    /// Its lease has lapsed, so its server has died or is cut off.
    Abandoned,
    /// It waits for a person.
    Held,
}

/// What a task has left its server to wait for. Its name is that of the step that it becomes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Wait {
    Sleep(String),
    Signal(String),
}

impl Wait {
    pub fn name(&self) -> &str {
        let (Self::Sleep(name) | Self::Signal(name)) = self;
        name
    }
}

/// What a task's waits, and its `retry_after`, have left in it.
#[derive(Clone, Default, PartialEq, Eq)]
pub(crate) struct Pauses {
    /// How many attempts have ended in either. A person is not shown those.
    pub attempts: u32,
    /// How many attempts have ended in `retry_after`, since the last saved step.
    pub deferrals: u32,
    /// From its first wait on, its entry is in a list that a release without waits does not take from.
    pub has_waited: bool,
    pub wait: Option<Wait>,
}

impl Pauses {
    fn write(&self, out: &mut Vec<u8>) {
        put_number(out, self.attempts.into());
        put_number(out, self.deferrals.into());
        out.push(match self.wait {
            None => self.has_waited.into(),
            Some(Wait::Sleep(_)) => 2,
            Some(Wait::Signal(_)) => 3,
        });
        put_bytes(out, self.wait.as_ref().map_or("", Wait::name).as_bytes());
    }

    fn read(field: &mut Reader<'_>) -> Option<Self> {
        let (attempts, deferrals) =
            (field.number()?.try_into().ok()?, field.number()?.try_into().ok()?);
        let (kind, name) = (field.byte()?, field.text()?.to_owned());
        let wait = match kind {
            0 | 1 => None,
            2 => Some(Wait::Sleep(name)),
            3 => Some(Wait::Signal(name)),
            _ => return None,
        };
        Some(Self { attempts, deferrals, has_waited: kind > 0, wait })
    }
}

#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Assignment {
    /// That of its entry in the index. A release gives it a new one.
    pub ticket: u64,
    /// How many attempts no longer count: those before its last saved step, hand-back or release.
    pub earlier_attempts: u32,
    /// The time from its first attempt to when it is next due, by the store's clock. `None` before
    /// that attempt, and again after a release.
    pub age_when_due: Option<Duration>,
    /// As JSON.
    pub input: Bytes,
    pub error: String,
    /// How many attempts in a row have ended with their server, and saved no step.
    pub deaths: u32,
    /// Of its input.
    pub fit: Fit,
    /// The error of the first attempt that ended with a failed step saved. Later ones get only
    /// `step-failed` from that step.
    pub step_error: String,
    pub pauses: Pauses,
    /// Its submitter's trace, as a JSON object. Empty if the task carries none.
    pub trace: Bytes,
    pub progress: Progress,
}

impl Assignment {
    pub fn new(ticket: u64, earlier_attempts: u32, input: Bytes) -> Self {
        Self {
            ticket,
            earlier_attempts,
            age_when_due: None,
            input,
            error: String::new(),
            deaths: 0,
            fit: Fit::Whole,
            step_error: String::new(),
            pauses: Pauses::default(),
            trace: Bytes::new(),
            progress: Progress::START,
        }
    }

    /// The number that a person is shown for an attempt.
    pub fn count(&self, attempt: u32) -> u32 {
        counted(attempt, self.pauses.attempts)
    }

    pub fn note_error(&mut self, error: &str) {
        error[..error.floor_char_boundary(MAX_ERROR_BYTES)].clone_into(&mut self.error);
    }

    pub(super) fn write(&self, out: &mut Vec<u8>) {
        out.extend_from_slice(&self.ticket.to_be_bytes());
        put_number(out, self.earlier_attempts.into());
        put_number(out, self.age_when_due.map_or(0, |age| age.as_millis().max(1) as u64));
        put_bytes(out, &self.input);
        put_bytes(out, self.error.as_bytes());
        put_number(out, self.deaths.into());
        out.push(self.fit as u8);
        put_bytes(out, self.step_error.as_bytes());
        self.pauses.write(out);
        put_bytes(out, &self.trace);
        self.progress.write(out);
    }

    /// `field` is a part of `record`. A later release may add to it.
    pub(super) fn read(mut field: Reader<'_>, record: &Bytes) -> Option<Self> {
        let ticket = u64::from_be_bytes(field.array()?);
        let earlier_attempts = field.number()?.try_into().ok()?;
        let age = field.number()?;
        let mut task = Self::new(ticket, earlier_attempts, record.slice_ref(field.bytes()?));
        task.age_when_due = (age > 0).then(|| Duration::from_millis(age));
        task.error = field.text()?.to_owned();
        // As 0.2.0 writes it.
        if field.0.is_empty() {
            task.progress.has_unnamed_step = age > 0;
            return Some(task);
        }
        task.deaths = field.number()?.try_into().ok()?;
        task.fit = Fit::numbered(field.byte()?);
        task.step_error = field.text()?.to_owned();
        task.pauses = Pauses::read(&mut field)?;
        task.trace = record.slice_ref(field.bytes()?);
        task.progress = Progress::read(&mut field)?;
        Some(task)
    }
}

pub(super) fn counted(attempt: u32, pauses: u32) -> u32 {
    attempt.saturating_sub(pauses).max(attempt.min(1))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(bytes: Vec<u8>) -> Assignment {
        let bytes = Bytes::from(bytes);
        Assignment::read(Reader(&bytes), &bytes).unwrap()
    }

    fn written_again(task: &Assignment) -> Assignment {
        let mut bytes = Vec::new();
        task.write(&mut bytes);
        read(bytes)
    }

    #[test]
    fn the_next_step_of_a_task_that_0_2_0_has_tried_is_in_doubt_since_its_first_attempt() {
        let of_age = |age| read([&[0; 9][..], &[age], b"\x011\x00"].concat());
        assert_eq!(of_age(0).progress.first_try_of("charge"), None);

        let mut tried = written_again(&of_age(100));
        assert!(!tried.progress.open("charge", Duration::from_secs(9)));
        let progress = written_again(&tried).progress;
        let first_tries = ["charge", "ship"].map(|step| progress.first_try_of(step));
        assert_eq!(first_tries, [Some(Duration::ZERO), None]);
    }
}
