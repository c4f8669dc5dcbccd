//! The index: one row for each entry, named by the prefix and the entry in hex.

use sqlx::{FromRow, Row};

use super::{
    queue::{Rows, Statement},
    sql::{Verb, Write},
};
use crate::store::index::{DueIn, Entry, Indexed, List, Op, PAGE};

/// An upsert needs no join, which a plan made for a small table does by reading all of it.
const TAKE: &str = "WITH taken AS (
        SELECT DISTINCT ON (name) name, list, later
        FROM unnest($1::text[], $2::int8[], $3::float8[]) AS share(list, most, later), LATERAL (
            SELECT name FROM idempotent_index WHERE list = share.list AND due <= statement_timestamp()
            ORDER BY due LIMIT share.most FOR UPDATE SKIP LOCKED) it)
    INSERT INTO idempotent_index (name, list, due)
    SELECT name, list, statement_timestamp() + make_interval(secs => later) FROM taken
    ON CONFLICT (name) DO UPDATE SET due = excluded.due RETURNING right(name, 64), 0::float8";

const READ: &str = "SELECT right(name, 64), date_part('epoch', due - statement_timestamp())
    FROM idempotent_index WHERE name >= $1 AND name < $2 || '~' AND length(name) = length($1::text)
    ORDER BY name LIMIT $3";

const COUNT: &str =
    "SELECT count(*) FROM idempotent_index WHERE list = $1 AND due <= statement_timestamp()";

pub(super) fn name(prefix: &str, entry: Entry) -> String {
    format!("{prefix}:{}", entry.to_hex())
}

pub(super) fn statement(prefix: &str, op: &Op) -> Statement {
    let list_name = |list: List| format!("{prefix}:{list:016x}");
    let seconds = |time: DueIn| time as f64 / 1000.0;
    let write = |verb, entry, time| Write::of_entry(verb, name(prefix, entry), seconds(time));
    Statement::Alone(match *op {
        Op::Put(entry, due_in) => return Statement::Shared(write(Verb::Put, entry, due_in)),
        Op::Remove(entry) => return Statement::Shared(write(Verb::Remove, entry, 0)),
        Op::Take(ref shares) => {
            let lists = Vec::from_iter(shares.iter().map(|it| list_name(it.list)));
            let most = Vec::from_iter(shares.iter().map(|it| it.most as i64));
            let later = Vec::from_iter(shares.iter().map(|it| seconds(it.put_off_by)));
            Box::new(move || sqlx::query(TAKE).bind(&lists).bind(&most).bind(&later))
        }
        Op::Read(from) => {
            let (list, from) = (list_name(from.list), name(prefix, from));
            Box::new(move || sqlx::query(READ).bind(&from).bind(&list).bind(PAGE as i64))
        }
        Op::Count(list) => {
            let list = list_name(list);
            Box::new(move || sqlx::query(COUNT).bind(&list))
        }
    })
}

pub(super) fn reply(op: &Op, rows: &Rows) -> Result<Indexed, sqlx::Error> {
    let mut found = Indexed::default();
    for row in rows {
        match op {
            Op::Put(..) | Op::Remove(_) => {}
            Op::Count(_) => found.count = row.try_get::<i64, _>(0)?.unsigned_abs(),
            Op::Take(_) | Op::Read(_) => {
                let (hex, seconds): (&str, f64) = FromRow::from_row(&**row)?;
                found.entries.extend(Entry::from_hex(hex).map(|it| (it, (seconds * 1e3) as DueIn)));
            }
        }
    }
    Ok(found)
}
