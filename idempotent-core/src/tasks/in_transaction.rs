//! What tasks have only on PostgreSQL.

use serde::{Serialize, de::DeserializeOwned};
use tracing::Instrument;

use super::{
    family::Parents,
    task::{Task, TaskBuilder},
};
use crate::{Refusal, RefusalCode, engine::transaction::Transaction, records::index::entry_for};

impl<I, O> TaskBuilder<I, O> {
    /// Says that the work uses its transaction. If it also holds, its steps then run only once it has
    /// a connection.
    pub fn with_transaction(mut self) -> Self {
        self.policy.reserves_connection = true;
        self
    }
}

impl<I, O> Task<I, O>
where
    I: Serialize + DeserializeOwned,
    O: Serialize + DeserializeOwned,
{
    /// As [`submit`](Self::submit), inside a transaction: the task exists if and only if that commits.
    ///
    /// # Errors
    /// As `submit`. `not-configured` if the transaction is on another store.
    pub async fn submit_in(
        &self,
        transaction: &mut Transaction,
        key: impl Serialize,
        input: &I,
    ) -> Result<(), Refusal> {
        let task = self.submission(key, input, &Parents::current())?;
        let (core, id, record) = (&self.kind.core, &task.identity.key.id, &task.untried.record);
        let entry = entry_for(id, record).ok_or(Refusal::new(RefusalCode::KeyMissing))?;
        let records = &core.records;
        self.kind.announce().await?;
        let open = transaction.for_task(records, &self.kind.signals.bell).await?;
        if records.moving().is_some()
            && let Some(found) = records.get(id).await?
        {
            return task.check_repeat_of(&found.record);
        }
        let sealed = records.seal(id, record)?;
        let submitted = open.submit(id, sealed.as_deref().unwrap_or(record), entry);
        match submitted.instrument(self.span_for(id)).await? {
            Some(mut found) => {
                records.open(id, &mut found)?;
                task.check_repeat_of(&found.record)?;
                // A task that this transaction added has its entry, which it also has locked. One
                // that others can see may have lost its entry, so write that again.
                let Some(committed) = records.get(id).await? else { return Ok(()) };
                Ok(records.file(id, &committed).await?)
            }
            None => Ok(()),
        }
    }
}
