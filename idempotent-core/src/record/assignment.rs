//! What a task's record has beyond a job's, until the task ends.

use std::time::Duration;

use bytes::Bytes;

use crate::wire::{Reader, put_bytes, put_number};

const MAX_ERROR_BYTES: usize = 1024;

#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Assignment {
    /// That of its entry in the index. A release gives it a new one.
    pub ticket: u64,
    /// How many attempts came before a person last released it.
    pub earlier_attempts: u32,
    /// The time from its first attempt to when it is next due, by the store's clock.
    pub age: Duration,
    /// As JSON.
    pub input: Bytes,
    pub error: String,
}

impl Assignment {
    pub fn new(ticket: u64, earlier_attempts: u32, input: Bytes) -> Self {
        Self { ticket, earlier_attempts, age: Duration::ZERO, input, error: String::new() }
    }

    pub fn note_error(&mut self, error: &str) {
        error[..error.floor_char_boundary(MAX_ERROR_BYTES)].clone_into(&mut self.error);
    }

    pub(super) fn write(&self, out: &mut Vec<u8>) {
        out.extend_from_slice(&self.ticket.to_be_bytes());
        put_number(out, self.earlier_attempts.into());
        put_number(out, self.age.as_millis() as u64);
        put_bytes(out, &self.input);
        put_bytes(out, self.error.as_bytes());
    }

    /// `field` is a part of `record`.
    pub(super) fn read(mut field: Reader<'_>, record: &Bytes) -> Option<Self> {
        Some(Self {
            ticket: u64::from_be_bytes(field.array()?),
            earlier_attempts: field.number()?.try_into().ok()?,
            age: Duration::from_millis(field.number()?),
            input: record.slice_ref(field.bytes()?),
            error: field.text()?.to_owned(),
        })
    }
}
