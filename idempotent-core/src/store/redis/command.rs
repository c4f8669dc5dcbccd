//! What a call asks of Redis, and the forms in which that can be sent.

use std::sync::Arc;

use deadpool_redis::redis::Cmd;

use super::{
    index, millis,
    scripts::{self, Script},
};
use crate::store::{Action, Call, Record, RecordId, Revision, index::Filing};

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
    filing: Option<Filing>,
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
            Action::Index(op) => {
                let (keys, arguments) = (vec![index::key(call.id.prefix())], index::arguments(op));
                return Self::Script { script: &index::INDEX, keys, arguments };
            }
            Action::Delete(None) => {
                let keys = vec![call.id.name()];
                return Self::Script { script: &scripts::DELETE, keys, arguments: Vec::new() };
            }
        };
        let new = call.action.record().map(|(new, keep)| (new.to_bytes(), millis(keep)));
        let (new, keep_ms) = new.unwrap_or_default();
        let id = call.id.clone();
        Self::Record(OnRecord { id, expected, new, keep_ms, old, shortcut, filing: None })
    }

    /// As [`of`](Self::of), in a form that a full server takes.
    pub(super) fn past_memory_limit(call: &Call<'_>) -> Self {
        match (Self::of(call), call.action) {
            (Self::Script { keys, arguments, .. }, Action::Index(_)) => {
                Self::Script { script: &index::PAST_LIMIT, keys, arguments }
            }
            (Self::Record(OnRecord { id, expected, new, keep_ms, .. }), _) => {
                let expected = expected.map(|it| it.to_bytes().to_vec()).unwrap_or_default();
                let arguments = vec![expected, new, keep_ms.to_string().into_bytes()];
                Self::Script { script: &scripts::CALL_PAST_LIMIT, keys: vec![id.name()], arguments }
            }
            (delete, _) => delete,
        }
    }

    /// A write to a record, with a change to its entry. The index must be on the same server.
    pub(super) fn filing(self, filing: Filing) -> Self {
        let Self::Record(record) = self else { return self };
        Self::Record(OnRecord { shortcut: None, filing: Some(filing), ..record })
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

/// One script for several records, which have one prefix.
pub(super) fn shared_script(records: &[&OnRecord], in_full: bool) -> Cmd {
    let size = records.iter().map(|record| 96 + record.new.len()).sum();
    let filer = records.iter().find(|record| record.filing.is_some());
    let index_key = filer.map(|record| index::key(record.id.prefix()));
    let script = if filer.is_some() { &index::CALLS_WITH_FILING } else { &scripts::CALLS };
    let mut command = script.command(in_full, size);
    command.arg(records.len() + usize::from(filer.is_some()));
    for record in records {
        command.arg(record.id.name_bytes());
    }
    command.arg(index_key);
    for OnRecord { expected, new, keep_ms, .. } in records {
        let expected = expected.map(Revision::to_bytes);
        command.arg(expected.as_ref().map_or(&[][..], |it| it)).arg(&**new).arg(keep_ms);
    }
    if filer.is_some() {
        for record in records {
            match record.filing {
                Some(Filing::Put(entry, due_in)) => command.arg(entry.to_hex()).arg(due_in),
                Some(Filing::Remove(entry)) => command.arg(entry.to_hex()).arg(""),
                None => command.arg("").arg(""),
            };
        }
    }
    command
}
