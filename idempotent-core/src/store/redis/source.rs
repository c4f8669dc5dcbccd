//! Where connections come from: an address, or one of the service's own pools.

use std::{sync::atomic::AtomicBool, time::Duration};

use deadpool::managed::Manager as _;
use deadpool_redis::redis::{RedisResult, aio::MultiplexedConnection};

use super::{
    address::Host,
    dial::{Dialled, Dialler},
    errors::unsent,
    wire::Wire,
};
use crate::store::StoreError;

/// How long a handshake may take, whatever becomes of the call that started it.
pub(super) const HANDSHAKE_LIMIT: Duration = Duration::from_secs(5);

/// The engine's time limit decides, so a pool's own (500 ms) is moved out of the way.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(3600);

/// A checkout costs a PING, and a connection dies with the runtime that opened it. So a pool
/// lends only its manager.
#[derive(Clone)]
pub(super) enum Via {
    Address(Box<Dialler>),
    Pool(deadpool_redis::Pool),
    #[cfg(feature = "sentinel")]
    SentinelPool(deadpool_redis::sentinel::Pool),
    #[cfg(feature = "cluster")]
    ClusterPool(deadpool_redis::cluster::Pool),
    /// Settings that cannot work together, with the fix.
    Nowhere(&'static str),
}

pub(super) struct Source {
    pub via: Via,
    /// How many replicas must have a running record, if the service has said.
    pub replicas: Option<u32>,
    /// Whether the last `INFO` was answered.
    pub tells: AtomicBool,
}

impl Source {
    pub fn new(via: Via, replicas: Option<u32>) -> Self {
        Self { via, replicas, tells: AtomicBool::new(false) }
    }

    /// A pool knows its own server, and ignores `host`.
    pub async fn open(&self, host: &Host) -> Result<Dialled, StoreError> {
        let node = |made: RedisResult<MultiplexedConnection>| {
            let mut connection = made.map_err(unsent)?;
            connection.set_response_timeout(RESPONSE_TIMEOUT);
            Ok(Wire::Node(connection).into())
        };
        #[cfg(feature = "tls")]
        if !matches!(self.via, Via::Address(_)) {
            super::tls::provider();
        }
        match &self.via {
            Via::Address(dialler) => dialler.server(host).await,
            Via::Pool(pool) => node(pool.manager().create().await),
            #[cfg(feature = "sentinel")]
            Via::SentinelPool(pool) => node(pool.manager().create().await),
            #[cfg(feature = "cluster")]
            Via::ClusterPool(pool) => {
                Ok(Wire::Cluster(pool.manager().create().await.map_err(unsent)?).into())
            }
            Via::Nowhere(fix) => Err(StoreError::misconfigured(*fix)),
        }
    }
}
