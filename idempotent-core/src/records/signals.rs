//! Where a signal lies until its task takes it.
//!
//! Each name of each task has one *mailbox*, a record that is written once: by the first sender, or
//! by the server that finds the wait's limit over. So a signal and its limit never both win.

use std::time::{Duration, SystemTime};

use bytes::Bytes;

use super::{
    Records,
    entries::{About, Lists, entry_for, list_of},
    own,
};
use crate::{
    policy::{DAY, FOR_PARENT},
    record::{Record, Remark, Revision, State, new_token, results},
    request::Target,
    store::{
        Action, Purpose, RecordId, StoreError, Stored,
        index::{Entry, due_in},
    },
};

/// What a mailbox has.
pub(crate) enum Mail {
    /// The JSON of a `Signal`.
    Value(Bytes),
    /// The limit came first.
    Closed,
}

impl Mail {
    fn of(found: &Stored) -> Self {
        let response =
            found.record.response().filter(|_| found.record.remark == Some(Remark::Signal));
        response.and_then(|it| it.body().ok().cloned()).map_or(Self::Closed, Self::Value)
    }
}

pub(crate) struct Mailbox<'a> {
    records: &'a Records,
    id: RecordId,
    /// Makes a server look whether the task waits for this signal.
    bell: Entry,
}

/// The ticket of the entry that tells of a signal with this name.
pub(crate) fn ticket_of(name: &str) -> u64 {
    list_of(name)
}

impl<'a> Mailbox<'a> {
    /// `task` must have been made from its key.
    pub fn of(records: &'a Records, task: &RecordId, name: &str) -> Result<Self, StoreError> {
        let source = task.source().ok_or_else(|| StoreError::unavailable("it is no task"))?;
        let key = own::key(records, &[b"signal", &source.secret.0, name.as_bytes()]);
        let list = Lists::of(list_of(task.operation())).signals;
        let bell = About::Signal { list, name: ticket_of(name), record: task.hash() }.entry();
        Ok(Self { records, id: own::id(records, key)?, bell })
    }

    pub async fn read(&self) -> Result<Option<Mail>, StoreError> {
        Ok(self.records.get(&self.id).await?.as_ref().map(Mail::of))
    }

    /// Leaves a value for `task`, unless the mailbox has something. Gives what it then has.
    ///
    /// The value is kept as a child's result is: for `ttl`, and then while the task may need it.
    pub async fn send(
        &self,
        task: &Target,
        json: Vec<u8>,
        ttl: Duration,
    ) -> Result<Mail, StoreError> {
        let revision = Revision { token: new_token(SystemTime::now()), sequence: 0 };
        let signal = Record {
            marks: task.marks,
            parent: Some(task.id.hash()),
            remark: Some(Remark::Signal),
            ..Record::new(revision, Some(task.checks), State::Finished(results::response(json)))
        };
        let stored = self.fill(signal, ttl + FOR_PARENT, Purpose::Submit).await?;
        // A repeat writes the entry too, since the first send may have failed half-way.
        if let Some(entry) = entry_for(&self.id, &stored.record) {
            self.records.index().put(entry, due_in(ttl), Purpose::Other).await?;
        }
        Ok(Mail::of(&stored))
    }

    /// Keeps any further signal out. Gives the one that came in time, if one did.
    pub async fn close(&self) -> Result<Mail, StoreError> {
        let closed = own::record_of(&(), new_token(SystemTime::now()))?;
        Ok(Mail::of(&self.fill(closed, DAY, Purpose::SubmitChild).await?))
    }

    /// Gives what is there afterwards.
    async fn fill(
        &self,
        record: Record,
        keep: Duration,
        purpose: Purpose,
    ) -> Result<Stored, StoreError> {
        let reply =
            self.records.call(&self.id, Action::Insert(&record, keep), purpose, None).await?;
        Ok(reply.found.unwrap_or_else(|| Stored::new(record, keep)))
    }

    /// For when the task's own record says how its wait ended, or that it never will.
    pub async fn empty(&self) -> Result<(), StoreError> {
        let found = match self.records.get(&self.id).await {
            Err(error) if error.is_unreadable() => Stored::outline_in(&error),
            found => found?,
        };
        let Some(found) = found else { return Ok(()) };
        let delete = Action::Delete(Some(found.record.revision));
        self.records.call(&self.id, delete, Purpose::Other, None).await?;
        match entry_for(&self.id, &found.record) {
            Some(entry) => self.records.index().refile(entry, &self.id, None).await,
            None => Ok(()),
        }
    }

    pub async fn ring(&self) -> Result<(), StoreError> {
        self.records.index().put(self.bell, 0, Purpose::Accept).await
    }
}

/// Whether a task has yet to settle on an answer under this name, and so may take a signal.
pub(crate) fn may_take(task: &Record, name: &str) -> bool {
    task.task.is_some() && task.steps.iter().all(|step| step.name != name)
}
