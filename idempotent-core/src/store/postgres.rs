use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use sqlx::{PgConnection, PgPool, Postgres};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::{Record, RecordId, Revision, Store, StoreError, Stored, async_trait};
use crate::Refusal;

/// Each time this many rows have been added, one batch of expired ones is deleted.
const PURGE_EVERY: u32 = 256;
const PURGE_BATCH: u32 = 4 * PURGE_EVERY;

/// The advisory lock that keeps two servers from migrating at once: "idempote" in ASCII.
const MIGRATION_LOCK: i64 = 0x6964_656d_706f_7465;

macro_rules! select_live {
    () => {
        "SELECT record, extract(epoch FROM expires_at - statement_timestamp())::float8
         FROM idempotent_records WHERE name = $1 AND expires_at > statement_timestamp()"
    };
}

/// Reads before it writes, so that a replay takes no lock and leaves nothing in the log. Gives the
/// live row, a row of nulls if it wrote, or no row if another claim got in between.
const INSERT: &str = concat!(
    "WITH live AS (",
    select_live!(),
    "), written AS (
         INSERT INTO idempotent_records AS old (name, token, sequence, record, expires_at)
         SELECT $1, $2, $3, $4, statement_timestamp() + make_interval(secs => $5)
         WHERE NOT EXISTS (SELECT FROM live)
         ON CONFLICT (name) DO UPDATE
         SET token = $2, sequence = $3, record = $4, expires_at = excluded.expires_at
         WHERE old.expires_at <= statement_timestamp()
         RETURNING 1)
     SELECT * FROM live UNION ALL SELECT NULL, NULL FROM written"
);

macro_rules! replace {
    () => {
        "UPDATE idempotent_records
         SET token = $2, sequence = $3, record = $4,
             expires_at = statement_timestamp() + make_interval(secs => $5)
         WHERE name = $1 AND token = $6 AND sequence <= $7 AND expires_at > statement_timestamp()"
    };
}

/// The row stays locked until the COMMIT. If that never comes, PostgreSQL ends the session, or
/// each retry of the key would block one more connection.
const REPLACE_BEFORE_COMMIT: &str =
    concat!(replace!(), " RETURNING set_config('idle_in_transaction_session_timeout', $8, true)");

const DELETE: &str = "DELETE FROM idempotent_records
    WHERE name = $1 AND ($2::bigint IS NULL OR token = $2 AND sequence <= $3)
    AND expires_at > statement_timestamp()";

const PURGE: &str = "DELETE FROM idempotent_records WHERE name = ANY(ARRAY(
    SELECT name FROM idempotent_records WHERE expires_at <= statement_timestamp()
    ORDER BY expires_at LIMIT $1 FOR UPDATE SKIP LOCKED))";

/// Keeps records in PostgreSQL, where a handler's own writes can commit with its result.
///
/// It uses the tables `idempotent_records` and `idempotent_schema` on the pool's search path.
/// Transactions leave one of the pool's connections free for claims and renewals.
#[derive(Clone)]
pub struct PostgresStore {
    pool: PgPool,
    transactions: Arc<Semaphore>,
    added: Arc<AtomicU32>,
}

impl PostgresStore {
    /// The SQL of each schema version, in order, for a migration tool of your own. Later
    /// releases only append to it. The files are in this crate's `migrations` folder.
    pub const MIGRATIONS: &[&str] = &[include_str!("../../migrations/0001_idempotent_records.sql")];

    /// A store on the service's own pool. Call [`migrate`](Self::migrate) before its first use.
    pub fn new(pool: PgPool) -> Self {
        let transactions = pool.options().get_max_connections().saturating_sub(1).max(1);
        Self {
            pool,
            transactions: Arc::new(Semaphore::new(transactions as usize)),
            added: Arc::default(),
        }
    }

    /// Applies the [`MIGRATIONS`](Self::MIGRATIONS) that are missing. Every server may call it
    /// at start-up.
    ///
    /// # Errors
    /// If PostgreSQL cannot be reached or refuses the change.
    pub async fn migrate(&self) -> Result<(), sqlx::Error> {
        let mut transaction = self.pool.begin().await?;
        let lock = sqlx::query("SELECT pg_advisory_xact_lock($1)").bind(MIGRATION_LOCK);
        lock.execute(&mut *transaction).await?;
        let exists = sqlx::query_scalar("SELECT to_regclass('idempotent_schema') IS NOT NULL");
        let mut applied = 0_i32;
        if exists.fetch_one(&mut *transaction).await? {
            let latest = "SELECT coalesce(max(version), 0) FROM idempotent_schema";
            applied = sqlx::query_scalar(latest).fetch_one(&mut *transaction).await?;
        }
        for sql in Self::MIGRATIONS.iter().skip(applied.try_into().unwrap_or(0)) {
            sqlx::raw_sql(*sql).execute(&mut *transaction).await?;
        }
        transaction.commit().await
    }

    /// Deletes up to `limit` expired rows, and returns how many. Expired rows are ignored at once.
    ///
    /// The store does this by itself as it adds rows. Call it from a schedule if responses must
    /// also leave the disk while the service is idle.
    ///
    /// # Errors
    /// If PostgreSQL cannot be reached.
    pub async fn purge(&self, limit: u32) -> Result<u64, sqlx::Error> {
        let done = sqlx::query(PURGE).bind(i64::from(limit)).execute(&self.pool).await?;
        Ok(done.rows_affected())
    }

    fn purge_if_due(&self) {
        if self.added.fetch_add(1, Relaxed).is_multiple_of(PURGE_EVERY) {
            let store = self.clone();
            tokio::spawn(async move {
                if let Err(error) = store.purge(PURGE_BATCH).await {
                    tracing::warn!(error = error.to_string(), "could not purge expired records");
                }
            });
        }
    }

    pub(crate) async fn begin(&self) -> Result<Open, StoreError> {
        let permit = self.transactions.clone().acquire_owned();
        let permit = tokio::time::timeout(self.pool.options().get_acquire_timeout(), permit).await;
        let permit = permit.map_err(|_| failed(sqlx::Error::PoolTimedOut))?;
        let permit = permit.map_err(StoreError::unavailable)?;
        Ok(Open { transaction: self.pool.begin().await.map_err(failed)?, _permit: permit })
    }
}

/// A handler's transaction. Dropping it rolls it back.
pub(crate) struct Open {
    transaction: sqlx::Transaction<'static, Postgres>,
    _permit: OwnedSemaphorePermit,
}

impl Open {
    pub fn connection(&mut self) -> &mut PgConnection {
        &mut self.transaction
    }

    /// Commits, with the record if there is one. Rolls back and gives false if it is not ours.
    pub async fn commit(
        mut self,
        save: Option<(&RecordId, Revision, &Record, Duration)>,
        limit: Duration,
    ) -> Result<bool, StoreError> {
        match save {
            Some((id, expected, record, keep)) => {
                let limit = limit.as_millis().clamp(1, i32::MAX as u128).to_string();
                let query = fenced(REPLACE_BEFORE_COMMIT, id, expected, record, keep).bind(limit);
                if query.execute(self.connection()).await.map_err(failed)?.rows_affected() != 1 {
                    return Ok(false);
                }
            }
            // PostgreSQL answers the COMMIT of an aborted transaction as if all were well.
            None => {
                sqlx::query("SELECT").execute(self.connection()).await.map_err(failed)?;
            }
        }
        self.transaction.commit().await.map_err(failed)?;
        Ok(true)
    }
}

fn failed(error: sqlx::Error) -> StoreError {
    const UNDEFINED_TABLE: &str = "42P01";
    match &error {
        sqlx::Error::Database(answer) if answer.code().as_deref() == Some(UNDEFINED_TABLE) => {
            let fix = "the table `idempotent_records` is missing: call `PostgresStore::migrate`";
            StoreError::refusing(Refusal::not_configured(fix))
        }
        sqlx::Error::PoolTimedOut | sqlx::Error::PoolClosed => {
            StoreError::unavailable(error).unapplied()
        }
        _ => StoreError::unavailable(error),
    }
}

fn stored((bytes, seconds): (Vec<u8>, f64)) -> Result<Stored, StoreError> {
    let left = Duration::try_from_secs_f64(seconds).map_err(StoreError::unreadable)?;
    Ok(Stored::new(Record::from_bytes(bytes)?, left))
}

type Query = sqlx::query::Query<'static, Postgres, sqlx::postgres::PgArguments>;

/// Binds the five parameters that every write starts with.
fn write(sql: &'static str, id: &RecordId, record: &Record, keep: Duration) -> Query {
    sqlx::query(sql)
        .bind(id.name())
        .bind(record.revision.token.cast_signed())
        .bind(i64::from(record.revision.sequence))
        .bind(record.to_bytes())
        .bind(keep.as_secs_f64())
}

fn fenced(
    sql: &'static str,
    id: &RecordId,
    expected: Revision,
    record: &Record,
    keep: Duration,
) -> Query {
    write(sql, id, record, keep)
        .bind(expected.token.cast_signed())
        .bind(i64::from(expected.sequence))
}

#[async_trait]
impl Store for PostgresStore {
    async fn get(&self, id: &RecordId) -> Result<Option<Stored>, StoreError> {
        let row = sqlx::query_as(select_live!()).bind(id.name()).fetch_optional(&self.pool).await;
        row.map_err(failed)?.map(stored).transpose()
    }

    async fn insert(
        &self,
        id: &RecordId,
        record: &Record,
        keep: Duration,
    ) -> Result<Option<Stored>, StoreError> {
        loop {
            // All rows are fetched, so that the implicit commit has answered before work runs.
            let rows =
                write(INSERT, id, record, keep).fetch_all(&self.pool).await.map_err(failed)?;
            let Some(row) = rows.first() else { continue };
            let (bytes, left): (Option<_>, Option<_>) =
                sqlx::FromRow::from_row(row).map_err(failed)?;
            if bytes.is_none() {
                self.purge_if_due();
            }
            return bytes.zip(left).map(stored).transpose();
        }
    }

    async fn replace(
        &self,
        id: &RecordId,
        expected: Revision,
        record: &Record,
        keep: Duration,
    ) -> Result<bool, StoreError> {
        let query = fenced(replace!(), id, expected, record, keep);
        Ok(query.execute(&self.pool).await.map_err(failed)?.rows_affected() == 1)
    }

    async fn delete(&self, id: &RecordId, expected: Option<Revision>) -> Result<bool, StoreError> {
        let query = sqlx::query(DELETE)
            .bind(id.name())
            .bind(expected.map(|it| it.token.cast_signed()))
            .bind(expected.map(|it| i64::from(it.sequence)));
        Ok(query.execute(&self.pool).await.map_err(failed)?.rows_affected() == 1)
    }

    async fn ping(&self) -> Result<(), StoreError> {
        let query = sqlx::query("SELECT FROM idempotent_records LIMIT 0");
        query.execute(&self.pool).await.map(drop).map_err(failed)
    }
}

impl fmt::Debug for PostgresStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PostgresStore").finish_non_exhaustive()
    }
}
