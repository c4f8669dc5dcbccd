//! All the SQL that receipts need. A further database is a further variant here.

use std::fmt::Write;

/// How many receipts a purge looks at together.
pub(super) const BATCH: usize = 100;

/// The SQL that a database speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Dialect {
    /// PostgreSQL.
    Postgres,
    /// MySQL or MariaDB, with InnoDB.
    MySql,
    /// SQLite 3.35 or later.
    Sqlite,
}

/// In each, `?` stands for a text and `#` for a number. Times are in Unix milliseconds.
#[derive(Clone, Copy)]
pub(super) enum Statement {
    /// Gives no rows, and fails if the table cannot be used.
    Check,
    /// Takes an id and a time. Gives the receipt, unless it had expired by then.
    Read,
    /// Takes an id, a receipt, its TTL, its expiry and a time. Writes it, unless one is there that had
    /// not expired by then. It waits for a transaction that is writing the same id.
    Write,
    /// Takes an id and a receipt. Gives a row if that is the one that is there.
    Confirm,
    /// Takes a pattern of ids and a time. Gives a batch of the ids that have expired.
    Expired,
    /// Takes the time now, the most to add to it twice, an id and a time. Keeps the receipt for up to
    /// its TTL more, unless it had expired by that last time.
    Extend,
    /// Takes a time and a batch of ids. Deletes those that have expired.
    Delete,
}

impl Dialect {
    /// The SQL that makes the table of receipts, for a migration tool of your own.
    /// [`Database::migrate`](crate::Database::migrate) runs the same.
    pub const fn schema(self) -> &'static str {
        match self {
            Self::Postgres | Self::Sqlite => include_str!("../../migrations/receipts/standard.sql"),
            Self::MySql => include_str!("../../migrations/receipts/mysql.sql"),
        }
    }

    /// Keeps servers that start together from making the table at once, where that would fail.
    pub(super) fn lock_for_schema(self) -> Option<&'static str> {
        (self == Self::Postgres)
            .then_some("SELECT pg_advisory_xact_lock(7598798843270456436)::text AS value")
    }

    /// Whether [`Statement::Write`] gives a row if it wrote. If not, [`Statement::Confirm`] tells.
    pub(super) fn write_tells(self) -> bool {
        self != Self::MySql
    }

    pub(super) fn sql(self, statement: Statement) -> String {
        let text = match (statement, self) {
            (Statement::Check, _) => "SELECT id AS value FROM idempotent_receipts WHERE 1 = 0",
            // Without the lock, READ UNCOMMITTED would give a receipt that may yet roll back.
            (Statement::Read, Self::MySql) => {
                "SELECT receipt AS value FROM idempotent_receipts WHERE id = ? AND expires_at >= #
                 LOCK IN SHARE MODE"
            }
            (Statement::Read, _) => {
                "SELECT receipt AS value FROM idempotent_receipts WHERE id = ? AND expires_at >= #"
            }
            // An upsert reads nothing, so under SERIALIZABLE it locks no neighbouring key.
            (Statement::Write, Self::Postgres | Self::Sqlite) => {
                "INSERT INTO idempotent_receipts (id, receipt, ttl_ms, expires_at) VALUES (?, ?, #, #)
                 ON CONFLICT (id) DO UPDATE SET receipt = excluded.receipt, ttl_ms = excluded.ttl_ms,
                     expires_at = excluded.expires_at
                 WHERE idempotent_receipts.expires_at < # RETURNING id AS value"
            }
            // Each assignment sees those before it.
            (Statement::Write, Self::MySql) => {
                "INSERT INTO idempotent_receipts (id, receipt, ttl_ms, expires_at) VALUES (?, ?, #, #)
                 ON DUPLICATE KEY UPDATE receipt = IF(expires_at < #, VALUES(receipt), receipt),
                     ttl_ms = IF(receipt = VALUES(receipt), VALUES(ttl_ms), ttl_ms),
                     expires_at = IF(receipt = VALUES(receipt), VALUES(expires_at), expires_at)"
            }
            (Statement::Confirm, _) => {
                "SELECT id AS value FROM idempotent_receipts WHERE id = ? AND receipt = ?"
            }
            (Statement::Expired, _) => &format!(
                "SELECT id AS value FROM idempotent_receipts WHERE id LIKE ? AND expires_at < #
                 ORDER BY expires_at LIMIT {BATCH}"
            ),
            (Statement::Extend, _) => {
                "UPDATE idempotent_receipts SET expires_at = # + CASE WHEN ttl_ms < # THEN ttl_ms ELSE # END
                 WHERE id = ? AND expires_at >= #"
            }
            (Statement::Delete, _) => &format!(
                "DELETE FROM idempotent_receipts WHERE expires_at < # AND id IN ({})",
                ["?"; BATCH].join(", ")
            ),
        };
        self.with_placeholders(text)
    }

    fn with_placeholders(self, text: &str) -> String {
        let (mut sql, mut count) = (String::with_capacity(2 * text.len()), 0);
        for letter in text.chars() {
            count += usize::from(matches!(letter, '?' | '#'));
            // Writing to a `String` cannot fail.
            let _ = match (letter, self) {
                ('?', Self::Postgres) => write!(sql, "${count}::text"),
                ('#', Self::Postgres) => write!(sql, "${count}::text::bigint"),
                ('#', Self::MySql) => sql.write_str("CAST(? AS SIGNED)"),
                ('#', Self::Sqlite) => sql.write_str("CAST(? AS INTEGER)"),
                _ => sql.write_char(letter),
            };
        }
        sql
    }
}
