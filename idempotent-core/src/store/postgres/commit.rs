//! Ends a handler's transaction: checks it, saves the record in it, and commits.

use std::time::Duration;

use sqlx::{Executor, FromRow, PgConnection, postgres::PgTransactionManager as Manager};
use sqlx_core::transaction::TransactionManager as _;

use super::{pools::millis, sql};
use crate::store::{Record, RecordId, Revision};

/// A record, with its attempt's revision that it replaces and the time for which to keep it.
pub(crate) type Save<'a> = (&'a RecordId, Revision, &'a Record, Duration);

/// Runs the handler's deferred checks while its settings still hold, and gives those settings. The
/// savepoint fails if the handler aborted or ended the transaction, where a `COMMIT` would be
/// answered as if all were well.
const CHECK: &str = "SAVEPOINT still_open; RELEASE still_open; SET CONSTRAINTS ALL IMMEDIATE;
    SELECT current_setting('role'), current_setting('search_path')";

/// Gives true if the row was the owner's. Unlike an UPDATE, it takes no predicate lock that would
/// fail other transactions. Where the row is gone it makes one with the sequence 0, which no save
/// has. The time limit frees the row if its owner vanishes before the `COMMIT`.
const SAVE: &str =
    "INSERT INTO idempotent_records AS old (name, token, sequence, record, expires_at)
    SELECT $1, 0, 0, '', 'epoch' FROM set_config('idle_in_transaction_session_timeout', $7, true)
    ON CONFLICT (name) DO UPDATE
    SET sequence = $4, record = $5, expires_at = statement_timestamp() + make_interval(secs => $6)
    WHERE old.token = $2 AND old.sequence <= $3
    RETURNING sequence <> 0";

/// The role and the search path under which the store finds its tables.
#[derive(PartialEq)]
pub(super) struct Home {
    role: String,
    path: String,
}

impl Home {
    pub const QUERY: &str = "SELECT current_setting('role'), current_setting('search_path')";

    pub fn new((role, path): (String, String)) -> Self {
        Self { role, path }
    }

    /// Goes there until the transaction ends. Gives the role and the search path that it left.
    pub async fn go(&self, connection: &mut PgConnection) -> Result<(String, String), sqlx::Error> {
        sqlx::query_as(sql::GO_HOME).bind(&self.role).bind(&self.path).fetch_one(connection).await
    }
}

/// Gives false if the record's row is no longer the owner's. The caller must then roll back.
pub(super) async fn send(
    connection: &mut PgConnection,
    home: &Home,
    save: Option<Save<'_>>,
    limit: Duration,
) -> Result<bool, sqlx::Error> {
    let rows = connection.fetch_all(CHECK).await?;
    let settings = FromRow::from_row(rows.first().ok_or(sqlx::Error::RowNotFound)?)?;
    if let Some((id, expected, record, keep)) = save {
        if Home::new(settings) != *home {
            home.go(connection).await?;
        }
        let save = sqlx::query_scalar::<_, bool>(SAVE)
            .bind(id.name())
            .bind(expected.token.cast_signed())
            .bind(i64::from(expected.sequence))
            .bind(i64::from(record.revision.sequence))
            .bind(record.to_bytes())
            .bind(keep.as_secs_f64())
            .bind(millis(limit).to_string());
        if save.fetch_optional(&mut *connection).await? != Some(true) {
            return Ok(false);
        }
    }
    // If the handler leaked a nested transaction, the first commit only releases its savepoint.
    while Manager::get_transaction_depth(connection) > 0 {
        Manager::commit(connection).await?;
    }
    Ok(true)
}
