//! A record as it comes out of a store.

use std::time::Duration;

use bytes::Bytes;

use super::{
    error::StoreError,
    index::{DueIn, due_in},
};
use crate::record::{Glimpse, Record, State};

/// A record as a store found it.
#[derive(Clone, Debug)]
pub struct Stored {
    /// Boxed, since a replay hands it up through many calls.
    pub(crate) record: Box<Record>,
    pub(crate) expires_in: Duration,
}

impl Stored {
    /// `expires_in` is the time that the record has left, by the store's own clock. Leases are
    /// measured with it, so that the clocks of the service's machines do not matter.
    pub fn new(record: Record, expires_in: Duration) -> Self {
        Self { record: Box::new(record), expires_in }
    }

    /// An error still tells whether the record may be running.
    pub(crate) fn decode(bytes: impl Into<Bytes>, left: Duration) -> Result<Self, StoreError> {
        let bytes = bytes.into();
        // A finished record's body takes the buffer over, so only another is kept for the error.
        let unfinished = (!Glimpse::says_finished(&bytes)).then(|| bytes.clone());
        let record = Record::decode(bytes).ok_or_else(|| {
            let fix = "the record is damaged or was written by a later release: \
                       upgrade this service, or check the work and `forget` the key";
            StoreError::unreadable(fix).about(&unfinished.unwrap_or_default()).expiring_in(left)
        })?;
        Ok(Self { record, expires_in: left })
    }

    /// As much as is known of the unfinished record that `error` could not read.
    pub(crate) fn outline_in(error: &StoreError) -> Option<Self> {
        error.outline.as_deref().map(|(record, left)| Self::new(record.clone(), *left))
    }

    /// The record.
    pub fn record(&self) -> &Record {
        &self.record
    }

    /// Whether an owner holds a lease on it.
    pub(crate) fn is_live(&self) -> bool {
        self.record.state == State::Running && self.expires_in > self.record.retention
    }

    /// When its lease ends, or a task that waits may next be tried.
    pub(crate) fn due_in(&self) -> DueIn {
        due_in(self.expires_in) - due_in(self.record.retention)
    }

    /// Whether it waits for a person, or for `recover`.
    pub(crate) fn is_held(&self) -> bool {
        self.record.hold && self.is_unknown()
    }

    /// Whether its last attempt died or ended without a known outcome.
    pub(crate) fn is_unknown(&self) -> bool {
        matches!(self.record.state, State::Running | State::Unknown) && !self.is_live()
    }
}

impl Record {
    /// Decodes what [`to_bytes`](Self::to_bytes) wrote.
    ///
    /// # Errors
    /// Any other bytes give an error that clients see as `record-unreadable`.
    pub fn from_bytes(bytes: impl Into<Bytes>) -> Result<Self, StoreError> {
        Ok(*Stored::decode(bytes, Duration::MAX)?.record)
    }
}
