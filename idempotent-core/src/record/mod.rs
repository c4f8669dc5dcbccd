//! What is stored for a key.

mod codec;
mod response;
#[cfg(test)]
mod tests;
pub(crate) mod wire;

use std::{fmt, time::Duration};

use bytes::Bytes;

pub use self::response::Response;
use crate::value::Digest;

/// Identifies one write: the token of the attempt that made it, and its place among that
/// attempt's writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Revision {
    pub(crate) token: u64,
    pub(crate) sequence: u32,
}

impl Revision {
    /// The attempt's random token.
    pub fn token(self) -> u64 {
        self.token
    }

    /// How many writes the attempt made before this one.
    pub fn sequence(self) -> u32 {
        self.sequence
    }

    /// Whether a write that expects this revision may replace `stored`: the tokens are equal, and
    /// `stored` is no later. An earlier one will do, because a write in between may have been lost.
    pub fn covers(self, stored: Self) -> bool {
        self.token == stored.token && stored.sequence <= self.sequence
    }
}

/// What a request must match to be given a record's response.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Checks {
    pub fingerprint: [u8; 16],
    pub credentials: Option<[u8; 12]>,
}

#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Step {
    pub name: String,
    pub json: Bytes,
}

#[derive(Clone, PartialEq, Eq)]
pub(crate) enum State {
    /// An attempt has claimed the key. Once its lease lapses, this counts as `Unknown`.
    Running,
    /// The attempt gave the key up. Without steps, this is the same as no record.
    Released,
    /// The attempt ended, and nobody knows whether its work was done.
    Unknown,
    Finished(Response),
}

/// The state of one key. A store keeps it whole, and needs to read only its revision.
#[derive(Clone, PartialEq, Eq)]
pub struct Record {
    pub(crate) revision: Revision,
    pub(crate) state: State,
    /// `None` only for an entry that C# wrote.
    pub(crate) checks: Option<Checks>,
    pub(crate) attempt: u32,
    /// Whether an unknown outcome must not simply run again.
    pub(crate) hold: bool,
    /// Whether an attempt before this one had an unknown outcome.
    pub(crate) follows_unknown: bool,
    /// How long an unfinished record outlives its lease. The lease is the rest of its expiry.
    pub(crate) retention: Duration,
    /// The masked digest of the business key whose record is the authority for this one.
    pub(crate) business_key: Option<Box<Digest>>,
    pub(crate) steps: Vec<Step>,
}

impl Record {
    /// A first attempt's record, with nothing optional in it.
    pub(crate) fn new(revision: Revision, checks: Option<Checks>, state: State) -> Self {
        Self {
            revision,
            state,
            checks,
            attempt: 1,
            hold: false,
            follows_unknown: false,
            retention: Duration::ZERO,
            business_key: None,
            steps: Vec::new(),
        }
    }

    /// The write that produced this record.
    pub fn revision(&self) -> Revision {
        self.revision
    }

    pub(crate) fn response(&self) -> Option<&Response> {
        match &self.state {
            State::Finished(response) => Some(response),
            _ => None,
        }
    }

    /// Whether this record binds nobody, and only keeps a late claim from landing.
    pub(crate) fn is_vacant(&self) -> bool {
        self.state == State::Released && self.steps.is_empty()
    }

    /// About how many bytes it takes before compression.
    pub(crate) fn size(&self) -> usize {
        let steps = self.steps.iter().map(|step| step.name.len() + step.json.len() + 8);
        64 + self.response().map_or(0, Response::size) + steps.sum::<usize>()
    }
}

impl fmt::Debug for Record {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let state = match self.state {
            State::Running => "running",
            State::Released => "released",
            State::Unknown => "unknown",
            State::Finished(_) => "finished",
        };
        f.debug_struct("Record")
            .field("revision", &self.revision)
            .field("state", &state)
            .finish_non_exhaustive()
    }
}
