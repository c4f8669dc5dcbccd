//! What a call asks of Redis, and the forms in which that can be sent.

use std::sync::Arc;

use deadpool_redis::redis::Cmd;

use super::{
    millis,
    scripts::{self, Script},
};
use crate::store::{Action, Call, Record, RecordId, Revision};

pub(crate) enum Command {
    Record(OnRecord),
    /// It has at least one key.
    Script {
        script: &'static Script,
        keys: Vec<String>,
        arguments: Vec<Vec<u8>>,
    },
}

/// A read or a conditional write, as [`scripts::CALLS`] takes it.
pub(crate) struct OnRecord {
    pub id: RecordId,
    expected: Option<Revision>,
    /// Empty for a read or a delete.
    new: Vec<u8>,
    keep_ms: u64,
    /// What is probably there, if `expected` covers it.
    old: Option<Arc<Record>>,
    shortcut: Option<Shortcut>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Form {
    Plain(Shortcut),
    /// In one script with its batch's other commands of this form.
    Shared,
    /// In a script of its own, named by its hash.
    Alone,
    /// With the script's text, for a server that has not run it.
    InFull,
    /// The same, to a node that the key's slot is still on its way to.
    Asking,
}

/// The plain commands that spare Redis a script, on the servers that have them.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Shortcut {
    /// `SET NX GET`, from Redis 7. It finds a record without its remaining time.
    Claim,
    /// `SET IFEQ`, from Redis 8.4 and Valkey 8.1.
    Swap,
}

impl Command {
    /// The command that makes `call` on a native record.
    pub(super) fn of(call: &Call<'_>) -> Self {
        let (expected, old, shortcut) = match call.action {
            Action::Get => (None, None, None),
            Action::Insert(..) => (None, None, Some(Shortcut::Claim)),
            Action::Replace(expected, ..) => {
                let old = call.written.filter(|old| expected.covers(old.revision));
                (Some(expected), old.cloned(), old.map(|_| Shortcut::Swap))
            }
            Action::Delete(Some(expected)) => (Some(expected), None, None),
            Action::Index(op) => return super::index::command(call.id.prefix(), op),
            Action::Delete(None) => {
                let keys = vec![call.id.name()];
                return Self::Script { script: &scripts::DELETE, keys, arguments: Vec::new() };
            }
        };
        let new = call.action.record().map(|(new, keep)| (new.to_bytes(), millis(keep)));
        let (new, keep_ms) = new.unwrap_or_default();
        Self::Record(OnRecord { id: call.id.clone(), expected, new, keep_ms, old, shortcut })
    }

    pub(super) fn without_shortcut(self) -> Self {
        let Self::Record(record) = self else { return self };
        Self::Record(OnRecord { shortcut: None, ..record })
    }

    /// The key that decides where it goes.
    pub(super) fn key(&self) -> &[u8] {
        match self {
            Self::Record(record) => record.id.name_bytes(),
            Self::Script { keys, .. } => keys.first().map_or(&[], String::as_bytes),
        }
    }

    pub(super) fn size(&self) -> usize {
        match self {
            Self::Record(record) => record.new.len(),
            Self::Script { arguments, .. } => arguments.iter().map(Vec::len).sum(),
        }
    }

    pub(super) fn cheapest_form(&self) -> Form {
        match self {
            Self::Record(record) => record.shortcut.map_or(Form::Shared, Form::Plain),
            Self::Script { .. } => Form::Alone,
        }
    }

    pub(super) fn in_form(&self, form: Form) -> Cmd {
        let in_full = matches!(form, Form::InFull | Form::Asking);
        match (self, form) {
            (Self::Record(record), Form::Plain(_)) => record.plain(),
            (Self::Record(record), _) => shared_script(&[record], in_full),
            (Self::Script { script, keys, arguments }, _) => {
                let mut command = script.command(in_full, 192 + self.size());
                command.arg(keys.len()).arg(keys).arg(arguments).take()
            }
        }
    }
}

impl OnRecord {
    fn plain(&self) -> Cmd {
        let mut command = Cmd::with_capacity(7, 192 + self.new.len());
        command.arg("SET").arg(self.id.name_bytes()).arg(&*self.new).arg("PX").arg(self.keep_ms);
        match &self.old {
            Some(old) => command.arg("IFEQ").arg(&*old.to_bytes()),
            None => command.arg("NX").arg("GET"),
        };
        command
    }
}

/// One script for several records.
pub(super) fn shared_script(records: &[&OnRecord], in_full: bool) -> Cmd {
    let size = records.iter().map(|record| 96 + record.new.len()).sum();
    let mut command = scripts::CALLS.command(in_full, size);
    command.arg(records.len());
    for record in records {
        command.arg(record.id.name_bytes());
    }
    for OnRecord { expected, new, keep_ms, .. } in records {
        let expected = expected.map(Revision::to_bytes);
        command.arg(expected.as_ref().map_or(&[][..], |it| it)).arg(&**new).arg(keep_ms);
    }
    command
}
