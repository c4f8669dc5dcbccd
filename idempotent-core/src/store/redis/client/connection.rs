//! A connection of either kind that redis-rs has.

use std::sync::Arc;

use deadpool_redis::redis::{self, Cmd, Pipeline, RedisResult, Value, aio::MultiplexedConnection};
#[cfg(feature = "cluster")]
use deadpool_redis::{
    cluster::ClusterConnection,
    redis::cluster_routing::{Route, SingleNodeRoutingInfo, SlotAddr},
};
use futures::{FutureExt, future::select_ok};
use tokio_util::task::AbortOnDropHandle;

use crate::store::names::Tie;

#[derive(Clone)]
pub(crate) enum Connection {
    Node {
        node: MultiplexedConnection,
        tie: Option<Arc<Tie>>,
        _signing_in: Option<Arc<AbortOnDropHandle<()>>>,
    },
    /// From the service's own pool, which keeps its nodes' settings to itself.
    #[cfg(feature = "cluster")]
    Cluster(ClusterConnection),
}

/// Which of a Cluster pool's nodes a pipeline goes to.
#[derive(Clone, Copy)]
pub(crate) enum Toward<'a> {
    Any,
    Key(&'a [u8]),
    Slot(u16),
}

impl From<MultiplexedConnection> for Connection {
    fn from(node: MultiplexedConnection) -> Self {
        Self::Node { node, tie: None, _signing_in: None }
    }
}

impl Connection {
    pub fn routes_by_itself(&self) -> bool {
        !matches!(self, Self::Node { .. })
    }

    /// Whether the name that it was opened by now leads elsewhere.
    pub fn has_moved(&self) -> bool {
        matches!(self, Self::Node { tie: Some(tie), .. } if tie.has_moved())
    }

    /// Sends the commands to one server, in order and on one connection. A server's error is a
    /// value here, so that it belongs to one command alone.
    #[cfg_attr(not(feature = "cluster"), expect(unused_variables))]
    pub async fn send_all(&self, all: Pipeline, toward: Toward<'_>) -> RedisResult<Vec<Value>> {
        match self {
            Self::Node { node, .. } => node.clone().send_packed_commands(&all, 0, all.len()).await,
            #[cfg(feature = "cluster")]
            Self::Cluster(cluster) => send_to_cluster(cluster.clone(), all, toward).await,
        }
    }

    /// Sends one command, with the server's error as an `Err`.
    pub async fn ask(&self, command: &Cmd, toward: Toward<'_>) -> RedisResult<Value> {
        self.send(command.clone(), toward).await?.extract_error()
    }

    /// Succeeds on any reply, and gives it. A Cluster needs only one node to answer.
    pub async fn ping(&self) -> RedisResult<Value> {
        let tries = if self.routes_by_itself() { 12 } else { 1 };
        let ping = |_| self.send(redis::cmd("PING"), Toward::Any).boxed();
        select_ok((0..tries).map(ping)).await.map(|(reply, _)| reply)
    }

    async fn send(&self, command: Cmd, toward: Toward<'_>) -> RedisResult<Value> {
        let mut only = Pipeline::new();
        only.add_command(command);
        Ok(self.send_all(only, toward).await?.pop().unwrap_or_default())
    }
}

#[cfg(feature = "cluster")]
async fn send_to_cluster(
    mut cluster: ClusterConnection,
    all: Pipeline,
    toward: Toward<'_>,
) -> RedisResult<Vec<Value>> {
    let (count, at) = (all.len(), SingleNodeRoutingInfo::SpecificNode);
    // redis-rs follows the redirections of a command that it routes.
    if let (Toward::Key(_), 1, Some(only)) = (toward, count, all.cmd_iter().next()) {
        return Ok(vec![match only.query_async(&mut cluster).await {
            Err(error) if error.code().is_some() => Value::ServerError(error.try_into()?),
            reply => reply?,
        }]);
    }
    let route = match toward {
        Toward::Key(key) => at(Route::with_key(key, SlotAddr::Master)),
        Toward::Slot(slot) => at(Route::new(slot, SlotAddr::Master)),
        Toward::Any => SingleNodeRoutingInfo::RandomPrimary,
    };
    cluster.route_pipeline(all, 0, count, route).await
}
