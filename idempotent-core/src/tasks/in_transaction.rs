//! What tasks have only on PostgreSQL.

use std::borrow::Borrow;

use futures::{StreamExt, TryStreamExt, stream};
use serde::{Serialize, de::DeserializeOwned};
use tracing::Instrument;

use super::{builder::TaskBuilder, family::Parents, links, submit::Submission, task::Task};
use crate::{Refusal, engine::transaction::Transaction, records::transactions, store::Stored};

/// How many repeats have their entries mended at once.
const REPEATS_AT_ONCE: usize = 16;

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
        self.submit_all_in(transaction, [(key, input)]).await
    }

    /// As [`submit_all`](Self::submit_all), inside a transaction: all of them exist if that commits,
    /// and otherwise none. It takes two round trips for each 2,000.
    ///
    /// # Errors
    /// As `submit_all` and `submit_in`. Return the error, so that the transaction rolls back.
    pub async fn submit_all_in<K: Serialize>(
        &self,
        transaction: &mut impl AsMut<Transaction>,
        tasks: impl IntoIterator<Item = (K, impl Borrow<I>)>,
    ) -> Result<(), R> {
        let transaction = transaction.as_mut();
        let added = match self.submissions(tasks, &Parents::current()) {
            Ok(tasks) => self.add_to(transaction, &tasks).await,
            Err(refusal) => Err(refusal),
        };
        added.map_err(|refusal| transaction.attempt.lease.interrupt(refusal).into())
    }

    async fn add_to(
        &self,
        transaction: &mut Transaction,
        tasks: &[Submission],
    ) -> Result<(), Refusal> {
        let (records, Some(first)) = (&self.kind.core.records, tasks.first()) else {
            return Ok(());
        };
        self.kind.announce().await?;
        let open = transaction.for_task(records, &self.kind.signals.bell).await?;
        let new = Vec::from_iter(tasks.iter().map(|it| (&it.identity.key.id, &*it.untried.record)));
        let submitted = transactions::submit(records, open, &new);
        let repeats = submitted.instrument(self.span_for(&first.identity.key.id)).await?;
        tasks.iter().for_each(|task| links::add(&self.kind, task));
        let mend = |(place, found): (usize, Stored)| async move {
            tasks[place].check_repeat_of(&found.record)?;
            // A task that this transaction added has its entry, which it also has locked. One that
            // others can see may have lost its entry, so write that again.
            let id = &tasks[place].identity.key.id;
            let Some(committed) = records.get(id).await? else { return Ok(()) };
            Ok(records.index().file(id, &committed).await?)
        };
        stream::iter(repeats).map(Ok).try_for_each_concurrent(REPEATS_AT_ONCE, mend).await
    }
}
