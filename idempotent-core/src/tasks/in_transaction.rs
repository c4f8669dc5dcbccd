//! What tasks have only on PostgreSQL.

use serde::{Serialize, de::DeserializeOwned};
use tracing::Instrument;

use super::{
    family::Parents,
    task::{Task, TaskBuilder},
};
use crate::{Refusal, engine::transaction::Transaction, records::transactions};

impl<I, O, R> TaskBuilder<I, O, R> {
    /// Says that the work uses its transaction. If it also holds, its steps then run only once it has
    /// a connection.
    pub fn with_transaction(mut self) -> Self {
        self.policy.reserves_connection = true;
        self
    }
}

impl<I, O, R> Task<I, O, R>
where
    I: Serialize + DeserializeOwned,
    O: Serialize + DeserializeOwned,
    R: From<Refusal>,
{
    /// As [`submit`](Self::submit), inside a transaction: the task exists if and only if that commits.
    ///
    /// # Errors
    /// As `submit`. `not-configured` if the transaction is on another store.
    pub async fn submit_in(
        &self,
        transaction: &mut impl AsMut<Transaction>,
        key: impl Serialize,
        input: &I,
    ) -> Result<(), R> {
        let transaction = transaction.as_mut();
        let added = self.add_to(transaction, key, input).await;
        added.map_err(|refusal| transaction.attempt.lease.interrupt(refusal).into())
    }

    async fn add_to(
        &self,
        transaction: &mut Transaction,
        key: impl Serialize,
        input: &I,
    ) -> Result<(), Refusal> {
        let task = self.submission(key, input, &Parents::current())?;
        let (records, id) = (&self.kind.core.records, &task.identity.key.id);
        self.kind.announce().await?;
        let open = transaction.for_task(records, &self.kind.signals.bell).await?;
        let submitted = transactions::submit(records, open, id, &task.untried.record);
        let Some(found) = submitted.instrument(self.span_for(id)).await? else { return Ok(()) };
        task.check_repeat_of(&found.record)?;
        // A task that this transaction added has its entry, which it also has locked. One that others
        // can see may have lost its entry, so write that again.
        let Some(committed) = records.get(id).await? else { return Ok(()) };
        Ok(records.index().file(id, &committed).await?)
    }
}
