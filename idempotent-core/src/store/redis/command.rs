//! One call to Redis, and the forms in which it can be sent.

use std::time::Duration;

use deadpool_redis::redis::Cmd;

use super::scripts::{self, Script};
use crate::store::{Record, RecordId, Revision};

/// What a call is for, which decides what it may have to wait behind.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Purpose {
    /// A claim or a read, for a request that can still be refused.
    NewWork,
    Save,
    Renewal,
}

impl Purpose {
    /// Of a write that expects a revision.
    pub fn of(expected: Revision, record: Option<&Record>) -> Self {
        match record {
            Some(record) if record.revision.token != expected.token => Self::NewWork,
            Some(record) if record.is_running() => Self::Renewal,
            _ => Self::Save,
        }
    }
}

/// What a call has written if its reply is 1.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Writes {
    /// A first claim or a takeover.
    Claim {
        holds: bool,
    },
    /// Any other running record.
    Running,
    Other,
}

impl Writes {
    pub fn of(new: Option<(&Record, Duration)>) -> Self {
        match new {
            Some((record, keep)) if record.starts_work(keep) => Self::Claim { holds: record.hold },
            Some((record, _)) if record.is_running() => Self::Running,
            _ => Self::Other,
        }
    }
}

pub(crate) struct Command {
    pub id: RecordId,
    pub purpose: Purpose,
    pub writes: Writes,
    pub action: Action,
    /// Set once the form that it had in a batch could not decide it.
    pub(super) goes_alone: bool,
}

pub(crate) enum Action {
    /// A read or a conditional write, as [`scripts::CALLS`] takes it.
    Record {
        expected: Option<Revision>,
        /// With its expiry in milliseconds.
        new: Option<(Vec<u8>, u64)>,
        /// The bytes that are probably there, if `expected` covers them.
        old: Option<Vec<u8>>,
    },
    Script {
        script: &'static Script,
        /// At least one.
        keys: Vec<String>,
        arguments: Vec<Vec<u8>>,
    },
}

/// The plain commands that spare Redis a script, on the servers that have them.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Shortcut {
    /// `SET NX GET`, from Redis 7.
    Claim,
    /// `SET IFEQ`, from Redis 8.4 and Valkey 8.1.
    Swap,
}

impl Command {
    #[inline]
    pub fn new(id: &RecordId, purpose: Purpose, writes: Writes, action: Action) -> Self {
        Self { id: id.clone(), purpose, writes, action, goes_alone: false }
    }

    /// Whether what the server says of itself bears on this call.
    pub(super) fn needs_facts(&self) -> bool {
        matches!(self.writes, Writes::Claim { holds } if holds || !self.id.scope().allows_eviction)
    }

    /// The key that decides where it goes.
    #[inline]
    pub(super) fn key(&self) -> &[u8] {
        match &self.action {
            Action::Script { keys, .. } if let Some(first) = keys.first() => first.as_bytes(),
            _ => self.id.name_bytes(),
        }
    }

    #[inline]
    pub(super) fn size(&self) -> usize {
        match &self.action {
            Action::Record { new, .. } => new.as_ref().map_or(0, |(bytes, _)| bytes.len()),
            Action::Script { arguments, .. } => arguments.iter().map(Vec::len).sum(),
        }
    }

    pub(super) fn shortcut(&self) -> Option<Shortcut> {
        match &self.action {
            Action::Record { expected: None, new: Some(_), .. } => Some(Shortcut::Claim),
            Action::Record { new: Some(_), old: Some(_), .. } => Some(Shortcut::Swap),
            _ => None,
        }
    }

    /// The command of its [`shortcut`](Self::shortcut).
    pub(super) fn plain(&self) -> Cmd {
        let mut command = Cmd::with_capacity(7, 192 + self.size());
        if let Action::Record { new: Some((new, keep)), old, .. } = &self.action {
            command.arg("SET").arg(self.key()).arg(&**new).arg("PX").arg(keep);
            match old {
                Some(old) => command.arg("IFEQ").arg(&**old),
                None => command.arg("NX").arg("GET"),
            };
        }
        command
    }

    /// A script that makes this call alone. Only a server that has run it knows it by its hash.
    pub(super) fn script(&self, in_full: bool) -> Cmd {
        let Action::Script { script, keys, arguments } = &self.action else {
            return Self::shared_script(&[self], in_full);
        };
        let mut command = script.command(in_full, 192 + self.size());
        command.arg(keys.len()).arg(keys).arg(arguments).take()
    }

    /// One script for several calls on records.
    pub(super) fn shared_script(calls: &[&Self], in_full: bool) -> Cmd {
        let size = calls.iter().map(|call| 96 + call.size()).sum();
        let mut command = scripts::CALLS.command(in_full, size);
        command.arg(calls.len());
        for call in calls {
            command.arg(call.key());
        }
        for call in calls {
            if let Action::Record { expected, new, .. } = &call.action {
                let expected = expected.map(Revision::to_bytes);
                let (bytes, keep) =
                    new.as_ref().map_or((&[][..], 0), |(it, keep)| (&it[..], *keep));
                command.arg(expected.as_ref().map_or(&[][..], |it| it)).arg(bytes).arg(keep);
            }
        }
        command
    }
}
