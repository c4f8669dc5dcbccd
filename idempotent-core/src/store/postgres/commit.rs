//! Saves a record and commits in one message, which spares round trips and holds no row's lock
//! across the network.
//!
//! Such a message takes no parameters. So it holds only numbers, escaped text, and bytes in hex.

use std::{fmt::Write, sync::Arc, time::Duration};

use sqlx::{AssertSqlSafe, Executor, PgConnection, postgres::PgTransactionManager as Manager};
use sqlx_core::transaction::TransactionManager as _;

use crate::store::{Record, RecordId, Revision};

/// A record, with its attempt's revision that it replaces and the time for which to keep it.
pub(crate) type Save<'a> = (&'a RecordId, Revision, &'a Record, Duration);

/// PostgreSQL reads a larger record faster as a parameter.
const MOST_IN_TEXT: usize = 32 << 10;

/// It is no number, so the statement that reads it as one fails, and the `COMMIT` is not run.
const FENCED_OUT: &str = "idempotent: fenced out";

/// The role and the search path under which the store finds its tables.
pub(super) struct Home {
    pub role: String,
    pub path: String,
    go_there: String,
}

impl Home {
    /// Gives the role, the search path, and its names as PostgreSQL reads them.
    pub const QUERY: &str = r#"SELECT current_setting('role'), path, ARRAY(
        SELECT coalesce(replace(name[1], '""', '"'), lower(name[2] COLLATE "C"))
        FROM regexp_matches(path, '"((?:[^"]|"")*)"|([^[:space:],]+)', 'g') name
    ) FROM current_setting('search_path') path"#;

    /// `SET` needs no plan, unlike `set_config`, but takes the path name by name.
    pub fn new((role, path, mut names): (String, String, Vec<String>)) -> Arc<Self> {
        names.resize(names.len().max(1), String::new());
        let names = Vec::from_iter(names.iter().map(|name| text(name))).join(", ");
        let go_there = format!("SET LOCAL ROLE {}; SET LOCAL search_path = {names}", text(&role));
        Arc::new(Self { role, path, go_there })
    }
}

/// A string constant in which all but plain letters are escaped, whatever the session's settings.
fn text(text: &str) -> String {
    let mut constant = String::from("E'");
    for byte in text.bytes() {
        match byte.is_ascii_alphanumeric() {
            true => constant.push(char::from(byte)),
            false => _ = write!(constant, "\\x{byte:02x}"),
        }
    }
    constant + "'"
}

/// sqlx logs the text of a slow statement as a warning.
fn may_be_logged() -> bool {
    tracing::enabled!(target: "sqlx::query", tracing::Level::WARN)
        || log::log_enabled!(target: "sqlx::query", log::Level::Warn)
}

/// Gives false, and leaves the transaction failed, if the record's row is no longer the owner's.
pub(super) async fn send(
    connection: &mut PgConnection,
    Home { go_there, .. }: &Home,
    save: Option<Save<'_>>,
) -> Result<bool, sqlx::Error> {
    let save = match save {
        Some(save) => format!("{go_there}; {};", saving(connection, save).await?),
        None => String::new(),
    };
    // The first statement runs the handler's deferred checks under the handler's settings. It also
    // fails in an aborted transaction, whose COMMIT would be answered as if all were well.
    let message = format!("SET CONSTRAINTS ALL IMMEDIATE; {save} COMMIT AND CHAIN");
    match connection.execute(AssertSqlSafe(message)).await {
        // sqlx counts a transaction as open until it ends one itself, so it is left an empty one.
        Ok(_) => Manager::start_rollback(connection),
        Err(sqlx::Error::Database(error)) if error.message().contains(FENCED_OUT) => {
            return Ok(false);
        }
        Err(error) => return Err(error),
    }
    Ok(true)
}

/// Unlike an UPDATE, this takes no predicate lock that would fail other transactions. It fails where
/// it made a new row, or marked another's: both get the sequence 0, which no save has.
///
/// It is planned anew each time, so its numbers are quoted, which spares each a cast.
async fn saving(
    connection: &mut PgConnection,
    (id, expected, record, keep): Save<'_>,
) -> Result<String, sqlx::Error> {
    let bytes = record.to_bytes();
    let bytes = if bytes.len() <= MOST_IN_TEXT && (record.sealed.is_some() || !may_be_logged()) {
        format!(r"E'\\x{}'", hex::encode(bytes))
    } else {
        let set =
            sqlx::query("SELECT set_config('idempotent.record', encode($1, 'hex'), true) IS NULL");
        set.bind(bytes).execute(connection).await?;
        "decode(current_setting('idempotent.record'), 'hex')".to_owned()
    };
    let (name, seconds) = (text(&id.name()), keep.as_secs_f64());
    let (token, before, after) =
        (expected.token.cast_signed(), expected.sequence, record.revision.sequence);
    Ok(format!(
        "INSERT INTO idempotent_records AS old (name, token, sequence, record, expires_at) \
         VALUES ({name}, '0', '0', '', 'epoch') ON CONFLICT (name) DO UPDATE \
         SET record = {bytes}, expires_at = statement_timestamp() + '{seconds:.3} s', sequence = CASE \
         WHEN old.token = '{token}' AND old.sequence <= '{before}' THEN int8 '{after}' ELSE '0' END \
         RETURNING (CASE sequence WHEN '0' THEN '{FENCED_OUT}' END)::int"
    ))
}
