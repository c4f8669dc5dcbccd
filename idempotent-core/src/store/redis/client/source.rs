//! Where connections come from: an address, or one of the service's own pools.

use std::{sync::atomic::AtomicBool, time::Duration};

use deadpool::managed::Manager as _;
use deadpool_redis::redis::{RedisResult, aio::MultiplexedConnection};

use super::{address::Host, connection::Connection, dial::Dialler, placeholder::Placeholders};
use crate::store::{StoreError, redis::errors::unsent};

/// The engine's time limit decides, so a pool's own (500 ms) is moved out of the way.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(3600);

/// A checkout costs a PING, and a connection dies with the runtime that opened it. So a pool
/// lends only its manager.
#[derive(Clone)]
pub(crate) enum Via {
    Address(Box<Dialler>),
    Pool(deadpool_redis::Pool),
    #[cfg(feature = "sentinel")]
    SentinelPool(deadpool_redis::sentinel::Pool),
    #[cfg(feature = "cluster")]
    ClusterPool(deadpool_redis::cluster::Pool),
    /// Settings that cannot work together, with the fix.
    Nowhere(&'static str),
}

pub(crate) struct Source {
    pub via: Via,
    /// How many replicas must have a running record, if the service has said.
    pub replicas: Option<u32>,
    /// Whether the last `INFO` was answered.
    pub tells: AtomicBool,
    /// Whether an `INFO` has said that its server is in a Cluster.
    pub is_in_cluster: AtomicBool,
    pub placeholders: Placeholders,
}

impl Source {
    pub fn new(via: Via, replicas: Option<u32>) -> Self {
        let (tells, is_in_cluster, placeholders) = Default::default();
        Self { via, replicas, tells, is_in_cluster, placeholders }
    }

    /// Whether another looks the server's name up, so that only a new connection shows a move.
    pub fn hides_name(&self) -> bool {
        match &self.via {
            Via::Address(dialler) => dialler.address.tunnel.is_some(),
            other => matches!(other, Via::Pool(_)),
        }
    }

    pub fn has_sentinels(&self) -> bool {
        match &self.via {
            Via::Address(dialler) => dialler.address.sentinel.is_some(),
            #[cfg(feature = "sentinel")]
            Via::SentinelPool(_) => true,
            _ => false,
        }
    }

    pub fn is_cluster_pool(&self) -> bool {
        match self.via {
            #[cfg(feature = "cluster")]
            Via::ClusterPool(_) => true,
            _ => false,
        }
    }

    /// A pool knows its own server, and ignores `host`.
    pub async fn open(&self, host: &Host) -> Result<Connection, StoreError> {
        let node = |made: RedisResult<MultiplexedConnection>| {
            let mut connection = made.map_err(unsent)?;
            connection.set_response_timeout(RESPONSE_TIMEOUT);
            Ok(connection.into())
        };
        #[cfg(feature = "tls")]
        if !matches!(self.via, Via::Address(_)) {
            crate::store::tls::provider();
        }
        match &self.via {
            Via::Address(dialler) => dialler.server(host).await,
            Via::Pool(pool) => node(pool.manager().create().await),
            // This manager holds a lock while it connects, and keeps its connections to the
            // Sentinels. On a worker that blocks, it would stop every other thread.
            #[cfg(feature = "sentinel")]
            Via::SentinelPool(pool) => {
                let (pool, keeper) = (pool.clone(), crate::runtime::keeper()?);
                let task = keeper.spawn(async move { pool.manager().create().await });
                let task = tokio_util::task::AbortOnDropHandle::new(task);
                node(task.await.map_err(StoreError::unavailable)?)
            }
            #[cfg(feature = "cluster")]
            Via::ClusterPool(pool) => {
                pool.manager().create().await.map(Connection::Cluster).map_err(unsent)
            }
            Via::Nowhere(fix) => Err(StoreError::misconfigured(*fix)),
        }
    }
}
