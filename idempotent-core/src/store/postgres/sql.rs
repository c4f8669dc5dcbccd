//! The store's statements.
//!
//! Under REPEATABLE READ, a transaction cannot change a row that another has changed since it
//! began. So while a handler's transaction is open, its lease is renewed in a second row, named
//! `<name>:lease`, which counts for as long as it has the revision of the record's row.

use std::time::Duration;

use sqlx::{
    Postgres, Row,
    postgres::{PgArguments, PgRow},
};

use super::errors::explain;
use crate::store::{Action, Call, Reply, Revision, StoreError, Stored};

/// The expiry of the row `old`, with its lease row.
macro_rules! expiry {
    () => {
        "CASE WHEN substring(old.record FROM 14 FOR 1) = '\\x03'
              THEN old.expires_at
              ELSE greatest(old.expires_at, (
                  SELECT lease.expires_at FROM idempotent_records lease
                  WHERE lease.name = old.name || ':lease'
                  AND lease.token = old.token AND lease.sequence = old.sequence)) END"
    };
}

macro_rules! select_live {
    ($name:literal) => {
        concat!(
            "SELECT record, seconds FROM (SELECT record, date_part('epoch', ",
            expiry!(),
            " - statement_timestamp()) AS seconds FROM idempotent_records old WHERE name = ",
            $name,
            " OFFSET 0) found WHERE seconds > 0"
        )
    };
}

/// The start of a statement that several writes share. It gives each name a row for [`reply`],
/// or none if that write must be tried again.
///
/// The inner `SELECT`s hide the arrays' lengths from the planner, which then keeps its plan. The
/// time limit is for a row that cannot be skipped, such as one that is not committed yet.
macro_rules! with_wanted {
    () => {
        "WITH wanted AS (
             SELECT w.* FROM set_config('lock_timeout', '25ms', true), unnest(
                 (SELECT $1::text[]), (SELECT $2::int8[]), (SELECT $3::int8[]),
                 (SELECT $4::bytea[]), (SELECT $5::float8[]), (SELECT $6::int8[]), (SELECT $7::int8[])
             ) AS w(name, token, sequence, record, keep, old_token, old_sequence))"
    };
}

/// Writes the rows that `$from` gives, over any that are there.
macro_rules! upsert {
    ($from:literal) => {
        concat!(
            "INSERT INTO idempotent_records AS old (name, token, sequence, record, expires_at)
             SELECT name, token, sequence, record, statement_timestamp() + make_interval(secs => keep)
             FROM ", $from, " ON CONFLICT (name) DO UPDATE
             SET token = excluded.token, sequence = excluded.sequence, record = excluded.record,
                 expires_at = excluded.expires_at"
        )
    };
}

/// Makes `$change` to the `locked` rows: those that have the expected revision, and that no other
/// transaction holds.
macro_rules! fenced {
    (covered) => {
        concat!(
            "SELECT FROM idempotent_records old WHERE name = wanted.name
             AND (old_token IS NULL OR token = old_token AND sequence <= old_sequence)
             AND (expires_at > statement_timestamp() OR ",
            expiry!(),
            " > statement_timestamp())"
        )
    };
    ($change:expr) => {
        concat!(
            with_wanted!(),
            ", locked AS MATERIALIZED (
                 SELECT wanted.* FROM wanted, LATERAL (",
            fenced!(covered),
            " FOR UPDATE SKIP LOCKED) it
             ), changed AS (",
            $change,
            " RETURNING name)
             SELECT name, true, NULL::bytea, NULL::float8 FROM changed
             UNION ALL SELECT name, false, NULL, NULL FROM wanted
             WHERE name NOT IN (SELECT name FROM locked)
             AND NOT EXISTS (",
            fenced!(covered),
            " OFFSET 0)"
        )
    };
}

pub(super) const GET: &str = concat!("SELECT $1, false, * FROM (", select_live!("$1"), ") live");

/// Reads before it writes, so that a replay takes no lock and leaves nothing in the log. The order
/// keeps two groups from a deadlock.
const INSERT: &str = concat!(
    with_wanted!(),
    ", seen AS (
         SELECT wanted.*, live.record AS found, live.seconds FROM wanted LEFT JOIN LATERAL (",
    select_live!("wanted.name"),
    ") live ON true
     ), written AS (",
    upsert!("seen WHERE found IS NULL ORDER BY name COLLATE \"C\""),
    " WHERE old.expires_at <= statement_timestamp() RETURNING name)
     SELECT name, false, found, seconds FROM seen WHERE found IS NOT NULL
     UNION ALL SELECT name, true, NULL, NULL FROM written"
);

/// An UPDATE would need a join, which a plan made for a small table does by reading all of it.
const REPLACE: &str = fenced!(upsert!("locked"));

const DELETE: &str =
    fenced!("DELETE FROM idempotent_records WHERE name = ANY(ARRAY(SELECT name FROM locked))");

/// An entry's name is its list's, and 48 characters more.
const PUT: &str = concat!(
    with_wanted!(),
    "INSERT INTO idempotent_index (name, list, due)
     SELECT name, left(name, -48), statement_timestamp() + make_interval(secs => keep)
     FROM wanted ORDER BY name COLLATE \"C\" ON CONFLICT (name) DO UPDATE SET due = excluded.due
     RETURNING name"
);

/// An entry that comes back after a crash does no harm, so this waits for no disk.
const REMOVE: &str = concat!(
    with_wanted!(),
    ", gone AS (DELETE FROM idempotent_index WHERE name = ANY(ARRAY(SELECT name FROM wanted)))
     SELECT name FROM wanted, set_config('synchronous_commit', 'off', true)"
);

/// Gives the handler's role and search path, and changes to the store's.
pub(super) const GO_HOME: &str = "SELECT current_setting('role'), current_setting('search_path'),
    set_config('role', $1, true), set_config('search_path', $2, true)";

/// Adds tasks with their entries, and gives the handler its settings back. Gives a row for [`reply`]
/// for each that it did not add, or else one with no name. If a row has no record, another
/// transaction has just added that task.
///
/// `IS TRUE` keeps `IN` a hashed set. As a join, it might be planned for a few rows.
pub(super) const SUBMIT: &str = concat!(
    "WITH seen AS (
         SELECT wanted.*, 0 AS sequence, live.record AS found, live.seconds FROM unnest(
             (SELECT $1::text[]), (SELECT $2::int8[]), (SELECT $3::bytea[]), (SELECT $4::float8[]),
             (SELECT $5::text[])
         ) AS wanted(name, token, record, keep, entry) LEFT JOIN LATERAL (",
    select_live!("wanted.name"),
    ") live ON true
     ), written AS (",
    upsert!("seen WHERE found IS NULL ORDER BY name COLLATE \"C\""),
    " WHERE old.expires_at <= statement_timestamp() RETURNING name
     ), entered AS (
         INSERT INTO idempotent_index (name, list, due)
         SELECT entry, left(entry, -48), statement_timestamp() FROM seen
         WHERE (name IN (SELECT name FROM written)) IS TRUE RETURNING name
     ) SELECT seen.name, done.count < 0, seen.found, seen.seconds,
         set_config('search_path', $7, true), set_config('role', $6, true)
     FROM (SELECT count(*) FROM entered) done
     LEFT JOIN seen ON seen.name NOT IN (SELECT name FROM written)"
);

pub(super) const RENEW: &str =
    "INSERT INTO idempotent_records (name, token, sequence, record, expires_at)
    SELECT name || ':lease', token, sequence, '', statement_timestamp() + make_interval(secs => $4)
    FROM idempotent_records WHERE name = $1 AND token = $2 AND sequence <= $3
    ON CONFLICT (name) DO UPDATE
    SET token = excluded.token, sequence = excluded.sequence, expires_at = excluded.expires_at
    RETURNING true";

pub(super) const PURGE: &str = concat!(
    "WITH purged AS (DELETE FROM idempotent_records WHERE name = ANY(ARRAY(
     SELECT name FROM idempotent_records old WHERE expires_at <= statement_timestamp() AND ",
    expiry!(),
    " <= statement_timestamp() ORDER BY expires_at LIMIT $1 FOR UPDATE SKIP LOCKED))
     RETURNING true) SELECT count(*) FROM purged"
);

/// The start of each record in a slice of names, perhaps without finished ones. A longer name is a
/// lease row's, or has another prefix.
pub(super) const LIST: &str = "SELECT name, substring(record FOR $4) FROM idempotent_records
    WHERE name >= $1 AND name < $2 AND octet_length(name) = octet_length($3::text) + 23
    AND ($5 OR substring(record FROM 14 FOR 1) <> '\\x03')";

/// Changes nothing, and still fails on a read-only server. Gives a row if row-level security is on
/// and no policy is for this user, since a statement then finds no rows and raises no error.
pub(super) const PING: &str = "WITH nothing AS (DELETE FROM idempotent_records WHERE false)
    SELECT true WHERE row_security_active('idempotent_records') AND NOT EXISTS (
        SELECT FROM pg_policy, unnest(polroles) who
        WHERE polrelid = 'idempotent_records'::regclass AND polpermissive
        AND CASE who WHEN 0 THEN true ELSE pg_has_role(who, 'USAGE') END)";

pub(super) type Query = sqlx::query::Query<'static, Postgres, PgArguments>;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Verb {
    Insert,
    Replace,
    Delete,
    Put,
    Remove,
}

/// One call's part in a shared statement.
pub(super) struct Write {
    pub verb: Verb,
    pub name: String,
    pub record: Vec<u8>,
    revision: Option<Revision>,
    keep: f64,
    expected: Option<Revision>,
}

impl Write {
    /// For an entry of the index that is due in `keep` seconds.
    pub fn of_entry(verb: Verb, name: String, keep: f64) -> Self {
        Self { verb, name, record: Vec::new(), revision: None, keep, expected: None }
    }

    /// Whether it is `sent`, or a repeat that would be answered in the same way.
    pub fn is_as_good_as(&self, sent: &Self) -> bool {
        let repeats = (self.revision, self.expected) == (sent.revision, sent.expected);
        std::ptr::eq(self, sent) || repeats && !matches!(self.verb, Verb::Insert | Verb::Delete)
    }

    pub fn of(call: &Call<'_>) -> Option<Self> {
        let (verb, expected) = match call.action {
            Action::Get | Action::Index(_) => return None,
            Action::Insert(..) => (Verb::Insert, None),
            Action::Replace(expected, ..) => (Verb::Replace, Some(expected)),
            Action::Delete(expected) => (Verb::Delete, expected),
        };
        let new = call.action.record();
        let (record, keep) =
            new.map(|it| (it.0.to_bytes(), it.1.as_secs_f64())).unwrap_or_default();
        let revision = new.map(|(record, _)| record.revision);
        Some(Self { verb, name: call.id.name(), record, revision, keep, expected })
    }
}

/// One statement for the first write to each name.
pub(super) fn shared<'a>(verb: Verb, writes: impl Iterator<Item = &'a Write>) -> Query {
    let mut writes = Vec::from_iter(writes);
    writes.sort_by_key(|write| &write.name);
    writes.dedup_by_key(|write| &write.name);
    let all = || writes.iter();
    let token = |it: Option<Revision>| it.map(|it| it.token.cast_signed());
    let sequence = |it: Option<Revision>| it.map(|it| i64::from(it.sequence));
    sqlx::query([INSERT, REPLACE, DELETE, PUT, REMOVE][verb as usize])
        .bind(Vec::from_iter(all().map(|it| it.name.as_str())))
        .bind(Vec::from_iter(all().map(|it| token(it.revision))))
        .bind(Vec::from_iter(all().map(|it| sequence(it.revision))))
        .bind(Vec::from_iter(all().map(|it| it.record.as_slice())))
        .bind(Vec::from_iter(all().map(|it| it.keep)))
        .bind(Vec::from_iter(all().map(|it| token(it.expected))))
        .bind(Vec::from_iter(all().map(|it| sequence(it.expected))))
}

pub(super) fn has_record(row: &PgRow) -> bool {
    matches!(row.try_get::<Option<&[u8]>, _>(2), Ok(Some(_)))
}

/// Reads a name's row: whether it changed, and else the live record with its seconds left.
pub(super) fn reply(row: &PgRow) -> Result<Reply, StoreError> {
    if !has_record(row) {
        return row.try_get::<bool, _>(1).map(Reply::changed).map_err(explain);
    }
    let left = Duration::try_from_secs_f64(row.try_get(3).map_err(explain)?);
    let bytes: Vec<u8> = row.try_get(2).map_err(explain)?;
    Ok(Reply::found(Some(Stored::decode(bytes, left.map_err(StoreError::unreadable)?)?)))
}
