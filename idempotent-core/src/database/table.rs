//! The table of receipts, through any pool.

use std::time::{Duration, SystemTime};

use super::{
    dialect::Statement,
    pool::{SqlError, SqlPool},
};
use crate::{Refusal, RefusalCode};

/// The classes of SQLSTATE that no retry mends: bad data, a broken constraint, a refused login, a
/// missing database or schema, and a missing table or right.
const PERMANENT_CLASSES: [&str; 6] = ["22", "23", "28", "3D", "3F", "42"];
/// PostgreSQL's, for a statement after one that failed.
const ABORTED: &str = "25P02";

/// A time in Unix milliseconds, by this server's clock.
pub(crate) type Millis = u64;

pub(crate) fn now() -> Millis {
    millis(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default())
}

pub(super) fn millis(time: Duration) -> Millis {
    time.as_millis().try_into().unwrap_or(Millis::MAX)
}

/// Where one receipt goes.
pub(crate) struct Row<'a> {
    pub id: &'a str,
    pub ttl: Duration,
    /// When the work's first attempt began. A receipt that had expired by then is of an earlier use
    /// of the key, and counts as none.
    pub since: Millis,
}

pub(crate) struct Table<P> {
    pub pool: P,
}

impl<P: SqlPool> Table<P> {
    pub(super) async fn run(
        &self,
        open: &mut P::Transaction,
        statement: Statement,
        parameters: &[&str],
    ) -> Result<Vec<String>, SqlError> {
        P::run(open, &self.pool.dialect().sql(statement), parameters).await
    }

    /// Runs a statement in a transaction of its own.
    pub(super) async fn alone(
        &self,
        statement: Statement,
        parameters: &[&str],
    ) -> Result<Vec<String>, SqlError> {
        let mut open = self.pool.begin().await?;
        let rows = self.run(&mut open, statement, parameters).await?;
        P::commit(open).await?;
        Ok(rows)
    }

    pub async fn create(&self) -> Result<(), SqlError> {
        // A user who may not make tables can still use one that is there.
        if self.exists().await? {
            return Ok(());
        }
        let (dialect, mut open) = (self.pool.dialect(), self.pool.begin().await?);
        let statements = dialect.schema().split(';').filter(|sql| !sql.trim().is_empty());
        for sql in Vec::from_iter(dialect.lock_for_schema().into_iter().chain(statements)) {
            P::run(&mut open, sql, &[]).await?;
        }
        P::commit(open).await
    }

    /// Fails if the transaction cannot use the table.
    pub async fn check(&self, open: &mut P::Transaction) -> Result<(), SqlError> {
        self.run(open, Statement::Check, &[]).await.map(drop)
    }

    /// Fails if the database does not answer.
    async fn exists(&self) -> Result<bool, SqlError> {
        let mut open = self.pool.begin().await?;
        let exists = self.check(&mut open).await.is_ok();
        P::roll_back(open).await;
        if !exists {
            // The connection may have been what failed.
            P::commit(self.pool.begin().await?).await?;
        }
        Ok(exists)
    }

    pub async fn read(&self, row: &Row<'_>) -> Result<Option<String>, SqlError> {
        Ok(self.alone(Statement::Read, &[row.id, &row.since.to_string()]).await?.pop())
    }

    /// Adds a receipt to an open transaction. Returns false if another one has committed.
    pub async fn write(
        &self,
        open: &mut P::Transaction,
        row: &Row<'_>,
        receipt: &str,
    ) -> Result<bool, SqlError> {
        let ttl = millis(row.ttl);
        let [ttl, expiry, since] = [ttl, now() + ttl, row.since].map(|it| it.to_string());
        let mut rows =
            self.run(open, Statement::Write, &[row.id, receipt, &ttl, &expiry, &since]).await?;
        if !self.pool.dialect().write_tells() {
            rows = self.run(open, Statement::Confirm, &[row.id, receipt]).await?;
        }
        Ok(!rows.is_empty())
    }

    /// As [`read`](Self::read), once no transaction that has written this receipt is still open. A
    /// read alone would miss a commit that is on its way, so this first tries to write the same row.
    pub async fn settle(&self, row: &Row<'_>) -> Result<Option<String>, SqlError> {
        let mut open = self.pool.begin().await?;
        let is_free = self.write(&mut open, row, "").await;
        P::roll_back(open).await;
        if matches!(is_free, Ok(true)) {
            return Ok(None);
        }
        match self.read(row).await? {
            Some(receipt) => Ok(Some(receipt)),
            None => Err(is_free.err().unwrap_or_else(|| "a receipt was purged just now".into())),
        }
    }

    /// For a failure of one of our statements, or of a commit.
    pub async fn explain(&self, error: SqlError) -> Refusal {
        let state = P::sql_state(&error).unwrap_or_default();
        let fix = if matches!(self.exists().await, Ok(false)) {
            "cannot use the table `idempotent_receipts`: call `migrate` on the `Database`, and give \
             its user the rights to read and write it"
        } else if state == ABORTED {
            "the work of `step_in` went on after a statement failed: return that error"
        } else if state.starts_with("42") {
            "cannot write the receipt: if the work of `step_in` changes its role or `search_path`, \
             change it back before the work returns"
        } else if PERMANENT_CLASSES.iter().any(|class| state.starts_with(class)) {
            "the database refused the commit of `step_in`"
        } else {
            return unavailable(error);
        };
        Refusal::not_configured(format!("{fix} ({error})"))
    }
}

pub(crate) fn unavailable(error: SqlError) -> Refusal {
    let cause = anyhow::Error::from_boxed(error).context("the service's database failed");
    Refusal::caused(RefusalCode::StoreUnavailable, cause)
}
