//! Every primary behind an address, for the calls that concern them all.

use futures::{FutureExt, future::join_all};

use super::{
    client::{
        Client, Keyspace,
        address::Host,
        layout::{Layout, ask_for_slots},
    },
    errors::{explain, is_full},
};
use crate::store::{Call, Purpose, StoreError, within};

/// A primary: by its host, and for a Cluster pool by one of its slots.
pub(super) type Primary = (Host, u16);

pub(super) async fn primaries(client: &Client, stem: &str) -> Result<Vec<Primary>, StoreError> {
    let router = client.router();
    match client.keyspace(stem.trim_end_matches(':')).await {
        Ok(Keyspace::Shards) => {
            return Err(StoreError::unsupported(
                "a sharding proxy cannot list its keys: list each shard through a store of its own",
            ));
        }
        Ok(Keyspace::Cluster) => {
            client.topology.meet_cluster()?;
            router.read().0.await?;
        }
        // A full server takes no probes, and is when a list is needed most.
        Err(error) if !is_full(&error) => return Err(error),
        _ => {}
    }
    let nodes = router.nodes().await?;
    if let [only] = &nodes[..]
        && let session = only.general.session().await?
        && session.connection.routes_by_itself()
    {
        let slots = ask_for_slots(&session.connection).await.map_err(explain)?;
        let layout = Layout::of_cluster(&slots, &only.host)?;
        return Ok(layout.primaries().iter().map(|(_, slot)| (only.host.clone(), *slot)).collect());
    }
    Ok(nodes.iter().map(|node| (node.host.clone(), 0)).collect())
}

/// The engine's ping needs only one shard to take its probe. So a primary that may evict fails
/// every probe, and one that is down fails none.
pub(crate) async fn check_probe(client: &Client, call: &Call<'_>) -> Result<(), StoreError> {
    if call.purpose != Purpose::Probe || !call.needs_keeping() {
        return Ok(());
    }
    let found = async {
        match &client.router().nodes().await?[..] {
            [only] if client.facts_at(&only.host, 0).await?.is_cluster => {
                primaries(client, call.id.prefix()).await
            }
            nodes => Ok(nodes.iter().map(|node| (node.host.clone(), 0)).collect()),
        }
    };
    let limit = call.terms.limit / 4;
    let found = within(limit, found.boxed()).await.unwrap_or_default();
    let mut all = Vec::new();
    for (host, slot) in &found {
        all.push(within(limit, client.facts_at(host, *slot)));
    }
    join_all(all).await.iter().flatten().try_for_each(|facts| facts.admit(call))
}
