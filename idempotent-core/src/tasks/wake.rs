//! Ends a wait, at its time or for its signal, by saving it as a step. The task is then due as any other.

use std::time::Duration;

use super::decide::{self, Signalled};
use crate::{
    record::{Record, Wait, holders_id},
    records::{
        Records,
        entries::entry_for,
        signals::{Mail, Mailbox, ticket_of},
    },
    store::{
        Action, Purpose, RecordId, StoreError, Stored,
        index::{Entry, Op, due_in},
    },
};

/// For a signal whose task is running, and may be about to wait.
pub(crate) const LOOK_AGAIN_AFTER: Duration = Duration::from_millis(500);

/// For a wait whose time has come. A signal that came first still wins.
pub(super) async fn at_its_time(
    records: &Records,
    id: &RecordId,
    task: &Stored,
) -> Result<(), StoreError> {
    let Some(Wait::Signal(name)) = task.record.wait() else {
        return replace(records, id, task, &decide::woken(task, None)).await.map(drop);
    };
    let mailbox = Mailbox::of(records, id, name)?;
    deliver(records, id, task, &mailbox, mailbox.close().await).await
}

/// Sees to the entry that tells of a signal. Gives the task's own entry if it may now run.
pub(super) async fn for_signal(
    records: &Records,
    bell: Entry,
) -> Result<Option<Entry>, StoreError> {
    let index = records.index();
    let name = RecordId::from_hash(&records.prefix, bell.hash);
    let found = records.get(&name).await?;
    if let Some(task) = &found {
        match decide::on_signal(&task.record, |name| ticket_of(name) == bell.ticket) {
            Signalled::Wake(signal) => {
                let id = holders_id(&name, &task.record).unwrap_or(name.clone());
                let mailbox = Mailbox::of(records, &id, signal)?;
                if let Some(mail) = mailbox.read().await.transpose() {
                    deliver(records, &id, task, &mailbox, mail).await?;
                    // The task's entry is still due at its limit. So this one stays, and
                    // comes due again after a lease, in case this server dies.
                    return Ok(entry_for(&id, &task.record));
                }
            }
            Signalled::LookAgain => {
                return index
                    .put(bell, due_in(LOOK_AGAIN_AFTER), Purpose::Other)
                    .await
                    .map(|()| None);
            }
            Signalled::Nothing => {
                return index.refile_task(bell, &name, Some(task)).await.map(|()| None);
            }
        }
    }
    index.ask(Op::Remove(bell), Purpose::Other).await.map(|_| None)
}

/// Moves what a mailbox has into its task's record.
async fn deliver(
    records: &Records,
    id: &RecordId,
    task: &Stored,
    mailbox: &Mailbox<'_>,
    mail: Result<Mail, StoreError>,
) -> Result<(), StoreError> {
    let woken = match mail {
        Ok(Mail::Value(json)) => decide::woken(task, Some(json)),
        Ok(Mail::Closed) => decide::woken(task, None),
        // Its attempts then fail with this error, until a server has the key or a person is told.
        Err(error) if error.is_unreadable() => {
            return replace(records, id, task, &decide::roused(task)).await.map(drop);
        }
        Err(error) => return Err(error),
    };
    if replace(records, id, task, &woken).await? {
        let _ = mailbox.empty().await;
    }
    Ok(())
}

/// Leaves the task due at once. Returns false if another write came first.
async fn replace(
    records: &Records,
    id: &RecordId,
    old: &Stored,
    new: &Record,
) -> Result<bool, StoreError> {
    let replace = Action::Replace(old.record.revision, new, new.retention);
    Ok(records.call(id, replace, Purpose::Finish, None).await?.changed)
}
