//! A handler's transaction, which commits together with its record.

use std::{
    fmt,
    sync::{Arc, OnceLock},
    time::Duration,
};

use sqlx::{
    FromRow, PgConnection, Postgres, Row, SqlSafeStr, pool::PoolConnection,
    postgres::PgTransactionManager as Manager,
};
use sqlx_core::transaction::TransactionManager as _;

use super::{
    errors::{explain, explain_commit, has_code, unsent},
    pools::{Lane, millis},
    queue::Queues,
    sql,
};
use crate::store::{Record, RecordId, Revision, StoreError, within};

/// Fails on a read-only server, and takes no snapshot, so the handler can still choose its
/// isolation level.
const BEGIN: &str = "BEGIN; SAVEPOINT writable; SET TRANSACTION READ WRITE; RELEASE writable";
const NOT_WRITABLE: &str = "25001";

/// A store's ability to commit a handler's writes together with its record. Only
/// [`PostgresStore`](crate::PostgresStore) has it, and a store that wraps one can pass it on.
pub struct Transactions {
    queues: Arc<Queues>,
    /// The role and the search path under which the store finds its table.
    home: OnceLock<Arc<(String, String)>>,
}

/// One of the service's connections, in a transaction. Dropping it rolls that back.
pub(crate) struct Open {
    busy: Busy,
    home: Arc<(String, String)>,
    limit: Duration,
}

/// A connection with a statement under way. Dropping it closes it, because the pool would keep
/// its slot until the statement ends.
struct Busy(Option<PoolConnection<Postgres>>);

impl Busy {
    fn connection(&mut self) -> Result<&mut PgConnection, StoreError> {
        self.0.as_deref_mut().ok_or_else(|| StoreError::unavailable("the connection is closed"))
    }

    fn give_back(mut self) {
        self.0 = None;
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        drop(self.0.take().map(PoolConnection::detach));
    }
}

impl Transactions {
    pub(super) fn new(queues: Arc<Queues>) -> Self {
        Self { queues, home: OnceLock::new() }
    }

    /// Takes a connection from the service's pool, and begins. After a failover, the pool may be
    /// full of connections to a read-only server, which are closed on the way.
    pub(crate) async fn reserve(&self, limit: Duration) -> Result<Open, StoreError> {
        let home = within(limit, self.read_home(limit)).await?;
        let pool = &self.queues.pools.service;
        let mut stale = pool.size();
        loop {
            let mut busy = Busy(Some(pool.acquire().await.map_err(unsent)?));
            let begin = Manager::begin(busy.connection()?, Some(BEGIN.into_sql_str()));
            match within(limit, async { Ok(begin.await) }).await? {
                Ok(()) => return Ok(Open { busy, home, limit }),
                Err(error) if has_code(&error, NOT_WRITABLE) && stale > 0 => stale -= 1,
                Err(error) => return Err(unsent(error)),
            }
        }
    }

    /// Early callers each read it, since one that waited for another could wait for a blocked worker.
    async fn read_home(&self, limit: Duration) -> Result<Arc<(String, String)>, StoreError> {
        if let Some(home) = self.home.get() {
            return Ok(home.clone());
        }
        let query =
            || sqlx::query("SELECT current_setting('role'), current_setting('search_path')");
        let rows = self.queues.query(Lane::Owners, limit, query).await?;
        let row = rows.first().ok_or(sqlx::Error::RowNotFound);
        let home = row.and_then(|row| FromRow::from_row(&**row)).map_err(explain)?;
        Ok(self.home.get_or_init(|| Arc::new(home)).clone())
    }

    /// Renews a lease and leaves its record alone. Returns false if the record is another's.
    pub(crate) async fn renew(
        &self,
        id: &RecordId,
        expected: Revision,
        keep: Duration,
        limit: Duration,
    ) -> Result<bool, StoreError> {
        let name = id.name();
        let query = move || {
            let query = sqlx::query(sql::RENEW).bind(&name).bind(expected.token.cast_signed());
            query.bind(i64::from(expected.sequence)).bind(keep.as_secs_f64())
        };
        Ok(!self.queues.query(Lane::Owners, limit, query).await?.is_empty())
    }
}

impl Open {
    pub fn connection(&mut self) -> Result<&mut PgConnection, StoreError> {
        self.busy.connection()
    }

    /// Commits, with the record if there is one. Rolls back and gives false if it is not ours.
    pub async fn commit(
        mut self,
        save: Option<(&RecordId, Revision, &Record, Duration)>,
    ) -> Result<bool, StoreError> {
        // From here on, dropping this future closes the connection.
        let mut busy = Busy(self.busy.0.take());
        let committed = self.save_and_commit(busy.connection()?, save).await;
        match committed {
            Ok(true) => busy.give_back(),
            _ => self.busy = busy,
        }
        committed.map_err(explain_commit)
    }

    async fn save_and_commit(
        &self,
        connection: &mut PgConnection,
        save: Option<(&RecordId, Revision, &Record, Duration)>,
    ) -> Result<bool, sqlx::Error> {
        let Some((id, expected, record, keep)) = save else {
            // PostgreSQL answers the COMMIT of an aborted transaction as if all were well.
            sqlx::query("SELECT").execute(&mut *connection).await?;
            return Manager::commit(connection).await.map(|()| true);
        };
        let go_home = sqlx::query_as(sql::GO_HOME).bind(&self.home.0).bind(&self.home.1);
        let go_home = go_home.bind(millis(self.limit).to_string());
        let (role, path): (String, String) = go_home.fetch_one(&mut *connection).await?;
        let save = sqlx::query(sql::SAVE).bind(id.name()).bind(record.revision.token.cast_signed());
        let save = save.bind(i64::from(record.revision.sequence)).bind(record.to_bytes());
        let save = save.bind(keep.as_secs_f64()).bind(expected.token.cast_signed());
        let save = save.bind(i64::from(expected.sequence)).bind(role).bind(path);
        let row = save.fetch_optional(&mut *connection).await?;
        if row.map(|row| row.try_get(0)).transpose()? != Some(true) {
            return Ok(false);
        }
        Manager::commit(connection).await.map(|()| true)
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        let (mut busy, limit) = (Busy(self.busy.0.take()), self.limit);
        if busy.0.is_some()
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            runtime.spawn(within(limit, async move {
                Manager::rollback(busy.connection()?).await.map_err(explain)?;
                busy.give_back();
                Ok(())
            }));
        }
    }
}

impl fmt::Debug for Transactions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transactions").finish_non_exhaustive()
    }
}
