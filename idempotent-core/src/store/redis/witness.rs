//! Shows that a walk through the keys was whole.
//!
//! A `SCAN` cursor means nothing to another server process, and a key may move to a node that was
//! already read. So each primary is walked on one connection that is never replaced, and must say
//! the same of itself before the first page and after the last.

use deadpool_redis::redis::{self, Cmd};
use futures::future::try_join_all;

use super::{
    client::{
        Client,
        connection::{Connection, Toward},
    },
    errors::{explain, is_passing, says, unexpected_reply},
    primaries::Primary,
};
use crate::store::StoreError;

pub(super) struct Witness {
    pub connection: Connection,
    pub slot: u16,
    /// The process and its role, if it tells them.
    process: Option<String>,
    /// In a Cluster: the node's epoch, and its slots.
    share: Option<(String, Vec<String>)>,
}

impl Witness {
    pub async fn of_all(client: &Client, primaries: &[Primary]) -> Result<Vec<Self>, StoreError> {
        let all = try_join_all(primaries.iter().map(|it| Self::of(client, it))).await?;
        let shares = Vec::from_iter(all.iter().filter_map(|it| it.share.as_ref()));
        let count = |range: &String| {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            Some(u64::from(last.parse::<u16>().ok()?.checked_sub(first.parse().ok()?)?) + 1)
        };
        // A slot that is on its way is written in brackets, and so is no number.
        let slots: Option<u64> = shares.iter().flat_map(|(_, ranges)| ranges).map(count).sum();
        if shares.is_empty() || slots == Some(16384) { Ok(all) } else { Err(moving()) }
    }

    async fn of(client: &Client, primary: &Primary) -> Result<Self, StoreError> {
        let (host, slot) = primary;
        let facts = client.facts_at(host, *slot).await?;
        let connection = open_for_scan(client, primary).await?;
        let mut witness = Self { connection, slot: *slot, process: None, share: None };
        if facts.was_told {
            witness.process = Some(witness.process().await?);
        }
        if facts.is_cluster || client.topology.is_cluster() {
            witness.share = Some(witness.share().await?);
        }
        Ok(witness)
    }

    pub async fn confirm(&self) -> Result<(), StoreError> {
        if self.process.is_some() && self.process != Some(self.process().await?) {
            return Err(StoreError::unavailable("Redis restarted or failed over: list again"));
        }
        if self.share.is_some() && self.share != Some(self.share().await?) {
            return Err(moving());
        }
        Ok(())
    }

    async fn process(&self) -> Result<String, StoreError> {
        let info = self.ask(&redis::cmd("INFO")).await?;
        Ok(info.lines().filter(|it| it.starts_with("run_id:") || it.starts_with("role:")).collect())
    }

    async fn share(&self) -> Result<(String, Vec<String>), StoreError> {
        let nodes = self.ask(redis::cmd("CLUSTER").arg("NODES")).await?;
        let mut lines = nodes.lines().map(|line| Vec::from_iter(line.split(' ').map(String::from)));
        let own = lines.find(|fields| fields.get(2).is_some_and(|flags| flags.contains("myself")));
        match own.as_deref() {
            Some([_, _, _, _, _, _, epoch, _, slots @ ..]) => Ok((epoch.clone(), slots.to_vec())),
            _ => Err(unexpected_reply()),
        }
    }

    async fn ask(&self, command: &Cmd) -> Result<String, StoreError> {
        let reply = self.connection.ask(command, Toward::Slot(self.slot)).await.map_err(explain)?;
        redis::from_redis_value(reply).map_err(|_| unexpected_reply())
    }
}

fn moving() -> StoreError {
    StoreError::unavailable("the Cluster's slots are moving, or one has no node: list again later")
}

/// A proxy refuses `SCAN`, or closes each connection on which it is sent.
async fn open_for_scan(client: &Client, (host, slot): &Primary) -> Result<Connection, StoreError> {
    let scan = redis::cmd("SCAN").arg(0).arg("COUNT").arg(1).take();
    for _ in 0..2 {
        let connection = client.topology.source.open(host).await?;
        connection.ping().await.map_err(explain)?;
        match connection.ask(&scan, Toward::Slot(*slot)).await {
            Ok(_) => return Ok(connection),
            Err(error) if error.code().is_none() && !connection.routes_by_itself() => {}
            Err(error) if is_passing(&error) || says(&error, "NOPERM") => {
                return Err(explain(error));
            }
            Err(_) => break,
        }
    }
    Err(StoreError::unsupported(
        "this Redis refuses `SCAN`, as a proxy does, and so cannot list its keys: \
         list each server behind it through a store of its own",
    ))
}
