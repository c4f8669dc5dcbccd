//! What all threads know of which server has which keys. Each asks on its own connections, so
//! that none waits for another.

use std::{
    sync::{
        Arc, OnceLock,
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
const FRESH_FOR: Duration = Duration::from_millis(250);

/// A Sentinel that lags must not lead back to the old primary. After this, one that was reset may.
const KEEP_EPOCH_FOR: Duration = Duration::from_secs(30);

/// A Cluster in use is asked this often for its nodes, since no error tells of a new replica.
const LIST_NODES_EVERY: Duration = Duration::from_secs(10);

pub(crate) struct Topology {
    pub source: Arc<Source>,
    is_cluster: AtomicBool,
    is_unexplored: AtomicBool,
    first_asked: OnceLock<Instant>,
    /// With the time at which it was asked for.
    latest: RwLock<Option<(Arc<Layout>, Instant)>>,
}

impl Topology {
    pub fn new(source: Source) -> Self {
        let is_cluster = source.is_cluster_pool().into();
        let names_one_server = match &source.via {
            Via::Address(dialler) => dialler.address.hosts.len() == 1 && !source.has_sentinels(),
            _ => false,
        };
        let is_unexplored = (cfg!(feature = "cluster") && names_one_server).into();
        let (first_asked, latest) = Default::default();
        Self { source: Arc::new(source), is_cluster, is_unexplored, first_asked, latest }
    }

    pub fn latest(&self) -> Option<(Arc<Layout>, Instant)> {
        self.latest.read().clone()
    }

    pub fn is_cluster(&self) -> bool {
        self.is_cluster.load(Relaxed)
    }

    /// Whether the one server in the address may have other nodes that it was never asked for.
    pub(super) fn is_unexplored(&self) -> bool {
        self.is_unexplored.load(Relaxed)
    }

    pub(super) fn note_explored(&self) {
        self.is_unexplored.store(false, Relaxed);
    }

    fn follows_nodes(&self) -> bool {
        cfg!(feature = "cluster")
            && matches!(self.source.via, Via::Address(_))
            && (self.is_cluster() || self.source.is_in_cluster.load(Relaxed))
    }

    /// For how long a layout serves before it is read again in the background. `None` if only a
    /// fault says when. A Cluster is asked more often at first, when it may still be forming.
    pub(super) fn lifetime(&self, asked_at: Instant) -> Option<Duration> {
        if self.source.has_sentinels() {
            return Some(FRESH_FOR);
        }
        let first = self.first_asked.get().filter(|_| self.follows_nodes())?;
        Some((asked_at - *first).clamp(FRESH_FOR, LIST_NODES_EVERY))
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
        self.first_asked.get_or_init(|| asked);
        let explores = self.is_unexplored() && self.follows_nodes();
        if let Some((known, at)) = &known
            && !explores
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
        if explores {
            self.note_explored();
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
                [only] if self.follows_nodes() => layout::of_named_node(dialler, only, known).await,
                [only] => Ok(Layout::one(only.clone())),
                _ => layout::of_hosts(dialler, known).await,
            },
            // The pool does not say where it connects to, so the server's own id stands for it.
            #[cfg(feature = "sentinel")]
            Via::SentinelPool(_) => {
                use deadpool_redis::redis::{InfoDict, cmd, from_redis_value};

                use crate::store::redis::errors::{is_passing, unsent};
                let primary = self.source.open(&Host::Tcp(String::new(), 0)).await?;
                let info =
                    primary.ask(cmd("INFO").arg("server"), super::connection::Toward::Any).await;
                let info = match info {
                    Err(error) if is_passing(&error) => return Err(unsent(error)),
                    info => info.ok().and_then(|info| from_redis_value::<InfoDict>(info).ok()),
                };
                let id = info.and_then(|info| info.get("run_id")).ok_or_else(|| {
                    StoreError::misconfigured(
                        "a Sentinel pool needs `INFO` to notice a failover: give its user `+info`, \
                         or use `RedisStore::from_url`",
                    )
                })?;
                Ok(Layout::one(Host::Tcp(id, 0)))
            }
            _ => Ok(Layout::one(Host::Tcp(String::new(), 0))),
        }
    }
}
