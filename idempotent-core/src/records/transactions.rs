//! Writes to records from within a PostgreSQL transaction, or beside one that is open.
//!
//! During a move such a transaction is in only one of the two stores, and this keeps the other in step.

use super::{Extras, Records, entries::entry_for, moving, write::Write};
use crate::{
    Refusal,
    record::Record,
    store::{
        Action, Purpose, RecordId, StoreError, Stored, Transactions,
        postgres::transaction::{NewTask, Open},
    },
};

/// Those of the store, or else of the one that the service is moving from.
pub(crate) fn of(records: &Records) -> Result<&Transactions, Refusal> {
    let fix = "a `Transaction` needs a `PostgresStore` as the store";
    let old = || records.moving()?.sides[0].store.transactions();
    records.store.transactions().or_else(old).ok_or_else(|| Refusal::not_configured(fix))
}

/// Whether a commit reaches every copy of its record. If not, the lease must be fresh before the
/// commit, and the result must be saved again after it.
pub(crate) fn reach_every_copy(records: &Records) -> bool {
    records.old.is_none()
}

/// Renews a lease without changing the record that the open transaction will finish.
pub(crate) async fn renew(records: &Records, write: &Write) -> Result<bool, StoreError> {
    let Write { id, expected, new: Some((record, keep)), .. } = write else { return Ok(false) };
    if let Some(moving) = records.moving() {
        let other = moving.sides[usize::from(records.store.transactions().is_none())];
        let call = |action| records.call_on(other, id, action, Purpose::Renewal, Extras::default());
        let is_anothers = |it: Stored| it.record.revision.token != expected.token;
        if !call(Action::Replace(*expected, record, *keep)).await?.changed
            && call(Action::Get).await?.found.is_some_and(is_anothers)
        {
            return Ok(false);
        }
    }
    let transactions = of(records).map_err(StoreError::refusing)?;
    records.timed("replace", transactions.renew(id, *expected, *keep, records.terms.limit)).await
}

/// Commits together with `write`, if there is one. Returns false if another attempt has the record.
pub(crate) async fn commit(
    records: &Records,
    open: Box<Open>,
    write: Option<&Write>,
    purpose: Purpose,
) -> Result<bool, StoreError> {
    let Some(Write { id, expected, new: Some((record, keep)), .. }) = write else {
        return records.timed("commit", open.commit(None)).await;
    };
    moving::note_if_ending(records, id, Action::Replace(*expected, record, *keep), purpose).await?;
    let sealed = records.seal(id, record)?;
    let save = (id, *expected, sealed.as_deref().unwrap_or(record), *keep);
    records.timed("commit", open.commit(Some(save))).await
}

/// Fails if a task that `work`'s transaction adds would not be found in `records`.
pub(crate) fn check_takes_tasks(records: &Records, work: &Records) -> Result<(), Refusal> {
    let fix = if !std::ptr::eq(of(records)?, of(work)?) {
        "`submit_in` needs a transaction on the task's own store"
    } else if records.store.transactions().is_none() {
        "`submit_in` would leave its task in the old store: use `submit`"
    } else {
        return Ok(());
    };
    Err(Refusal::not_configured(fix))
}

/// Adds tasks with their entries. Gives the records that were there instead, each with its task's place.
pub(crate) async fn submit(
    records: &Records,
    open: &mut Open,
    tasks: &[(&RecordId, &Record)],
) -> Result<Vec<(usize, Stored)>, StoreError> {
    let (mut new, mut repeats) = (Vec::new(), Vec::new());
    for (place, &(id, task)) in tasks.iter().enumerate() {
        if records.moving().is_some()
            && let Some(found) = records.get(id).await?
        {
            repeats.push((place, found));
            continue;
        }
        let entry = entry_for(id, task).ok_or_else(|| StoreError::unavailable("it is no task"))?;
        let sealed = records.seal(id, task)?;
        new.push(NewTask::new(place, id, sealed.as_deref().unwrap_or(task), entry));
    }
    for (place, mut found) in open.submit(new).await? {
        records.open(tasks[place].0, &mut found)?;
        repeats.push((place, found));
    }
    Ok(repeats)
}
