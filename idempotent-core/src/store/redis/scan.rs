//! Walks all keys that start alike, on every primary, and reads only how each value begins.

use std::sync::Arc;

use deadpool_redis::redis::{self, Cmd, Pipeline, Value};
use futures::future::try_join_all;

use super::{
    client::{
        Client,
        connection::{Connection, Toward},
    },
    errors::{explain, unexpected_reply},
    primaries::primaries,
    witness::Witness,
};
use crate::store::{Listed, Listing, RecordId, StoreError};

const KEYS_A_PAGE: u32 = 1000;

/// Makes the command that reads a key's head. The flag is set for the first of each page.
type ReadHead = dyn Fn(&str, bool) -> Cmd + Send + Sync;

/// What to look for.
pub(crate) struct Search {
    /// What the names start with.
    pub stem: String,
    pub head: Box<ReadHead>,
    pub pick: fn(&Listing, &str, &[u8]) -> Option<RecordId>,
}

#[derive(Default)]
struct Cursor {
    /// Empty before the first page.
    witnesses: Vec<Witness>,
    /// How many of their primaries have been read.
    done: usize,
    position: u64,
}

pub(crate) fn list<'a>(client: &'a Client, listing: &'a Listing, search: Search) -> Listed<'a> {
    let search = Arc::new(search);
    listing.pages(Cursor::default(), move |mut cursor| {
        let search = search.clone();
        async move {
            if cursor.witnesses.is_empty() {
                let primaries = primaries(client, &search.stem).await?;
                cursor.witnesses = Witness::of_all(client, &primaries).await?;
            }
            let Some(Witness { connection, slot, .. }) = cursor.witnesses.get(cursor.done) else {
                try_join_all(cursor.witnesses.iter().map(Witness::confirm)).await?;
                return Ok((Vec::new(), None));
            };
            let ids;
            (ids, cursor.position) =
                page(connection, *slot, cursor.position, listing, &search).await?;
            cursor.done += usize::from(cursor.position == 0);
            Ok((ids, Some(cursor)))
        }
    })
}

async fn page(
    connection: &Connection,
    slot: u16,
    position: u64,
    listing: &Listing,
    search: &Search,
) -> Result<(Vec<RecordId>, u64), StoreError> {
    let escape = |c| if "*?[]\\".contains(c) { format!("\\{c}") } else { String::from(c) };
    let pattern = String::from_iter(search.stem.chars().map(escape)) + "*";
    let mut scan = redis::cmd("SCAN");
    scan.arg(position).arg("MATCH").arg(pattern).arg("COUNT").arg(KEYS_A_PAGE);
    let reply = connection.ask(&scan, Toward::Slot(slot)).await.map_err(explain)?;
    let (next, names): (u64, Vec<Vec<u8>>) =
        redis::from_redis_value(reply).map_err(|_| unexpected_reply())?;
    let names: Vec<_> = names.into_iter().filter_map(|name| String::from_utf8(name).ok()).collect();
    if names.is_empty() {
        return Ok((Vec::new(), next));
    }

    let mut reads = Pipeline::with_capacity(names.len());
    for (index, name) in names.iter().enumerate() {
        reads.add_command((search.head)(name, index == 0));
    }
    let heads = connection.send_all(reads, Toward::Slot(slot)).await.map_err(explain)?;
    let mut ids = Vec::new();
    for (name, head) in names.iter().zip(heads) {
        match head {
            Value::BulkString(head) => ids.extend((search.pick)(listing, name, &head)),
            Value::ServerError(error) if !matches!(error.code(), "WRONGTYPE") => {
                return Err(explain(error.into()));
            }
            _ => {}
        }
    }
    Ok((ids, next))
}
