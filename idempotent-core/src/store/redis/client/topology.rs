//! What all threads know of which server has which keys. Each asks on its own connections, so
//! that none waits for another.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::RwLock;
use tokio::time::Instant;

use super::{
    address::Host,
    layout::{self, Layout, Sentinels},
    source::{Source, Via},
};
use crate::store::StoreError;

/// A layout that is younger than this is not asked for again.
pub(super) const FRESH_FOR: Duration = Duration::from_millis(250);

/// A Sentinel that lags must not lead back to the old primary. After this, one that was reset may.
const KEEP_EPOCH_FOR: Duration = Duration::from_secs(30);

pub(crate) struct Topology {
    pub source: Arc<Source>,
    is_cluster: AtomicBool,
    /// With the time at which it was asked for.
    latest: RwLock<Option<(Arc<Layout>, Instant)>>,
}

impl Topology {
    pub fn new(source: Source) -> Self {
        let is_cluster = source.is_cluster_pool().into();
        Self { source: Arc::new(source), is_cluster, latest: RwLock::default() }
    }

    pub fn latest(&self) -> Option<(Arc<Layout>, Instant)> {
        self.latest.read().clone()
    }

    pub fn is_cluster(&self) -> bool {
        self.is_cluster.load(Relaxed)
    }

    /// Notes that a node has only some of the keys, if the store can follow it to the others.
    pub fn meet_cluster(&self) -> Result<(), StoreError> {
        let fix = match self.source.via {
            Via::Address(_) if cfg!(feature = "cluster") => {
                self.is_cluster.store(true, Relaxed);
                return Ok(());
            }
            _ if self.source.is_cluster_pool() => return Ok(()),
            Via::Address(_) => "this Redis is a Cluster, which needs the cargo feature `cluster`",
            _ => {
                "this Redis is a Cluster: use `RedisStore::from_url` or `from_cluster_pool`, \
                 with the cargo feature `cluster`"
            }
        };
        Err(StoreError::misconfigured(fix))
    }

    /// Brings the layout up to date.
    pub(super) async fn read(&self, sentinels: &Sentinels) -> Result<(), StoreError> {
        let (known, asked) = (self.latest(), Instant::now());
        if let Some((known, at)) = &known
            && at.elapsed() < FRESH_FOR
            && known.is_cluster == self.is_cluster()
        {
            return Ok(());
        }
        let layout = self.ask(sentinels, known.as_ref().map(|(layout, _)| &**layout)).await?;
        if layout.is_cluster {
            self.meet_cluster()?;
        }
        match &mut *self.latest.write() {
            // Another thread has asked since, as when this one was blocked.
            Some((_, at)) if *at > asked => {}
            Some((old, at)) if old.epoch > layout.epoch && at.elapsed() < KEEP_EPOCH_FOR => {
                return Err(StoreError::unavailable("the Sentinels that answered are behind"));
            }
            latest => *latest = Some((Arc::new(layout), asked)),
        }
        Ok(())
    }

    async fn ask(
        &self,
        sentinels: &Sentinels,
        known: Option<&Layout>,
    ) -> Result<Layout, StoreError> {
        match &self.source.via {
            Via::Address(dialler) => match &dialler.address.hosts[..] {
                _ if self.source.has_sentinels() => sentinels.primary(dialler).await,
                _ if self.is_cluster() => layout::of_cluster(dialler, known).await,
                [only] => Ok(Layout::one(only.clone())),
                _ => layout::of_hosts(dialler, known).await,
            },
            // The pool does not say where it connects to, so the server's own id stands for it.
            #[cfg(feature = "sentinel")]
            Via::SentinelPool(_) => {
                use deadpool_redis::redis::{InfoDict, cmd, from_redis_value};
                let primary = self.source.open(&Host::Tcp(String::new(), 0)).await?;
                let info =
                    primary.ask(cmd("INFO").arg("server"), super::connection::Toward::Any).await;
                let info = info.ok().and_then(|info| from_redis_value::<InfoDict>(info).ok());
                let id = info.and_then(|info| info.get("run_id")).unwrap_or_default();
                Ok(Layout::one(Host::Tcp(id, 0)))
            }
            _ => Ok(Layout::one(Host::Tcp(String::new(), 0))),
        }
    }
}
