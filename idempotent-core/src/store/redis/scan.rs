//! Walks all keys that start alike, on every primary, and reads only how each value begins.

use std::sync::Arc;

use deadpool_redis::redis::{self, Cmd, Pipeline, Value};

use super::{
    address::Host,
    endpoint::Endpoint,
    errors::{explain, unexpected_reply},
    keyspace::Keyspace,
    layout::Layout,
    wire::{Toward, Wire},
};
use crate::{
    Refusal,
    store::{Listed, Listing, RecordId, StoreError},
};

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

/// A primary: by its host, and for a Cluster pool by one of its slots.
type Place = (Host, u16);

#[derive(Default)]
struct Cursor {
    /// Those that are not done yet, the current one last. Empty before the first page.
    places: Vec<Place>,
    position: u64,
}

pub(super) fn list<'a>(endpoint: &'a Endpoint, listing: &'a Listing, search: Search) -> Listed<'a> {
    let search = Arc::new(search);
    listing.pages(Cursor::default(), move |mut cursor| {
        let search = search.clone();
        async move {
            if cursor.places.is_empty() {
                cursor.places = primaries(endpoint, &search.stem).await?;
            }
            let (host, slot) = cursor.places.last().ok_or_else(unexpected_reply)?;
            let node = endpoint.router().node_at(host);
            let session = node.general.link.session().await?;
            let page = page(session.wire(), *slot, cursor.position, listing, &search).await;
            let ids;
            (ids, cursor.position) = page.inspect_err(|_| node.general.link.doubt(&session))?;
            cursor.places.pop_if(|_| cursor.position == 0);
            Ok((ids, (!cursor.places.is_empty()).then_some(cursor)))
        }
    })
}

pub(super) async fn primaries(endpoint: &Endpoint, stem: &str) -> Result<Vec<Place>, StoreError> {
    let router = endpoint.router();
    match endpoint.keyspace(&[stem.trim_end_matches(':')]).await {
        Ok(Keyspace::Shards) => {
            return Err(StoreError::refusing(Refusal::not_configured(
                "a sharding proxy cannot list its keys: list each shard through a store of its own",
            )));
        }
        Ok(Keyspace::Cluster) => {
            endpoint.topology.meet_cluster()?;
            router.read_afresh().await?;
        }
        // A full server takes no probes, and is when a list is needed most.
        Err(error) if !error.to_string().contains("OOM") => return Err(error),
        _ => {}
    }
    let nodes = router.nodes().await?;
    if let [only] = &nodes[..]
        && let session = only.general.link.session().await?
        && session.wire().routes_by_itself()
    {
        let slots =
            session.wire().ask(redis::cmd("CLUSTER").arg("SLOTS")).await.map_err(explain)?;
        let mut shards = Layout::of_cluster(&slots, &only.host)?.shards;
        shards.sort_by_key(|(_, host)| host.to_string());
        shards.dedup_by(|a, b| a.1 == b.1);
        return Ok(shards.iter().map(|(slots, _)| (only.host.clone(), *slots.start())).collect());
    }
    Ok(nodes.iter().map(|node| (node.host.clone(), 0)).collect())
}

async fn page(
    wire: &Wire,
    slot: u16,
    position: u64,
    listing: &Listing,
    search: &Search,
) -> Result<(Vec<RecordId>, u64), StoreError> {
    let literal = search
        .stem
        .chars()
        .flat_map(|c| ['\\', c].into_iter().skip(usize::from(!"*?[]\\".contains(c))));
    let pattern: String = literal.chain(['*']).collect();
    let mut scan = Pipeline::new();
    scan.cmd("SCAN").arg(position).arg("MATCH").arg(pattern).arg("COUNT").arg(KEYS_A_PAGE);
    let reply = wire.send_all(scan, Toward::Slot(slot)).await.map_err(explain)?.pop();
    let reply = reply.unwrap_or_default().extract_error().map_err(explain)?;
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
    let heads = wire.send_all(reads, Toward::Slot(slot)).await.map_err(explain)?;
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
