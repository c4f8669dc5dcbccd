//! A record as it comes out of a store.

use std::time::Duration;

use bytes::Bytes;

use super::{
    error::StoreError,
    index::{DueIn, due_in},
};
use crate::{
    policy::{FOR_PARENT, FOR_WAIT, MAX_TIME},
    record::{Glimpse, Record, Revision, State, TaskState, codec},
};

/// A record as a store found it.
#[derive(Clone, Debug)]
pub struct Stored {
    /// Boxed, since a replay hands it up through many calls.
    pub(crate) record: Box<Record>,
    pub(crate) expiry: Expiry,
    pub(crate) owner: Owner,
}

/// When a record expires, by the store's own clock.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Expiry {
    In(Duration),
    /// A replay needs none, so a store may give a finished record without it.
    NotRead,
}

/// What is known of a running record's owner, beyond what the record says.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Owner {
    /// It lives for as long as its lease.
    AsLeased,
    /// Its lease has lapsed, but it may not have been able to renew. It has this long to do so.
    Awaited(Duration),
    /// It lives, and has said that its work makes no progress.
    Overdue,
}

impl Stored {
    /// `expires_in` is the time that the record has left, by the store's own clock. Leases are
    /// measured with it, so that the clocks of the service's machines do not matter.
    pub fn new(record: Record, expires_in: Duration) -> Self {
        Self { record: Box::new(record), expiry: Expiry::In(expires_in), owner: Owner::AsLeased }
    }

    /// For an insert that finds a finished record, where reading its expiry would cost more.
    pub fn without_expiry(record: Record) -> Self {
        Self { record: Box::new(record), expiry: Expiry::NotRead, owner: Owner::AsLeased }
    }

    /// An error still tells whether the record may be running.
    pub(crate) fn decode(bytes: impl Into<Bytes>, left: Duration) -> Result<Self, StoreError> {
        let bytes = bytes.into();
        // A finished record's body takes the buffer over, so only another is kept for the error.
        let unfinished = (!Glimpse::says_finished(&bytes)).then(|| bytes.clone());
        let record = codec::decode(bytes).ok_or_else(|| {
            let fix = "the record is damaged or was written by a later release: \
                       upgrade this service, or check the work and `forget` the key";
            StoreError::unreadable(fix).about(&unfinished.unwrap_or_default()).expiring_in(left)
        })?;
        Ok(Self { record, expiry: Expiry::In(left), owner: Owner::AsLeased })
    }

    /// As much as is known of the unfinished record that `error` could not read.
    pub(crate) fn outline_in(error: &StoreError) -> Option<Self> {
        error.outline().map(|it| Self::new(it.record.clone(), it.expires_in))
    }

    /// A `claim` that was refused still finds another attempt's record, so that a finished key replays.
    pub(super) fn despite(
        refusal: StoreError,
        found: Option<Self>,
        claim: &Record,
    ) -> Result<Option<Self>, StoreError> {
        found.filter(|it| it.record.revision != claim.revision).map(Some).ok_or(refusal)
    }

    /// The record.
    pub fn record(&self) -> &Record {
        &self.record
    }

    /// The most time that it may have left, so that no copy of it expires early.
    pub(crate) fn expires_in(&self) -> Duration {
        match self.expiry {
            Expiry::In(left) => left,
            Expiry::NotRead => MAX_TIME,
        }
    }

    /// Whether an owner holds a lease on it, or is given time to renew one.
    pub(crate) fn is_live(&self) -> bool {
        self.record.is_running()
            && (self.owner != Owner::AsLeased || self.expires_in() > self.record.retention)
    }

    /// When its lease ends, a task that waits may next be tried, or a child's result has had its TTL.
    pub(crate) fn due_in(&self) -> DueIn {
        match self.owner {
            Owner::Awaited(time) => due_in(time),
            _ if self.record.is_kept_for_parent() => due_in(self.expires_in()) - due_in(FOR_PARENT),
            _ if self.record.wait().is_some() => {
                due_in(self.expires_in()) - due_in(self.record.retention + FOR_WAIT)
            }
            _ => due_in(self.expires_in()) - due_in(self.record.retention),
        }
    }

    /// Whether it waits for a person, or for `recover`.
    pub(crate) fn is_held(&self) -> bool {
        self.record.hold && self.is_unknown() || self.owner == Owner::Overdue
    }

    /// Whether its last attempt died or ended without a known outcome.
    pub(crate) fn is_unknown(&self) -> bool {
        matches!(self.record.state, State::Running | State::Unknown) && !self.is_live()
    }

    /// `None` for a record that is no task, or one that has ended.
    pub(crate) fn task_state(&self) -> Option<TaskState> {
        match self.record.task_state()? {
            TaskState::Running if !self.is_live() => Some(TaskState::Abandoned),
            state => Some(state),
        }
    }

    /// Names the state that a person is shown. Overdue work is in one state for as long as it has
    /// the same steps, however often its lease is renewed.
    pub(crate) fn shown_revision(&self) -> Revision {
        let (revision, steps) = (self.record.revision, self.record.finished_steps().count());
        match self.owner {
            Owner::Overdue => Revision { sequence: !(steps as u32), ..revision },
            _ => revision,
        }
    }
}

impl Record {
    /// Encodes the record in a form that every later release reads.
    pub fn to_bytes(&self) -> Vec<u8> {
        codec::encode(self)
    }

    /// Decodes what [`to_bytes`](Self::to_bytes) wrote.
    ///
    /// # Errors
    /// Any other bytes give an error that clients see as `record-unreadable`.
    pub fn from_bytes(bytes: impl Into<Bytes>) -> Result<Self, StoreError> {
        Ok(*Stored::decode(bytes, Duration::MAX)?.record)
    }
}
