//! One thread's view of which node has a key, kept fresh by the calls that use it.

use std::{
    ops::RangeInclusive,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use futures::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout_at};

use super::{
    address::Host,
    layout::{self, Layout, Sentinels, cluster_is_off},
    node::Node,
    source::{HANDSHAKE_LIMIT, Source, Via},
};
use crate::store::{StoreError, within};

/// A layout that is younger than this is not asked for again.
const FRESH_FOR: Duration = Duration::from_millis(250);
/// After a planned failover the old primary still takes writes, so a call waits for the Sentinels
/// if their last word is older than this.
const TRUST_SENTINELS_FOR: Duration = Duration::from_millis(500);
/// How long it waits for them, before it goes to the primary that it knows.
const PATIENCE: Duration = Duration::from_millis(300);

/// What all threads know.
pub(super) struct Topology {
    pub source: Arc<Source>,
    pub is_cluster: AtomicBool,
    /// With the time at which it was asked for.
    latest: Mutex<Option<(Layout, Instant)>>,
}

impl Topology {
    pub fn new(source: Source, is_cluster: bool) -> Self {
        Self { source: Arc::new(source), is_cluster: is_cluster.into(), latest: Mutex::default() }
    }

    /// Notes that a node has only some of the keys, if the store can follow it to the others.
    pub fn meet_cluster(&self) -> Result<(), StoreError> {
        match self.source.via {
            Via::Address(_) if cfg!(feature = "cluster") => {
                self.is_cluster.store(true, Relaxed);
                Ok(())
            }
            Via::Address(_) => Err(cluster_is_off()),
            #[cfg(feature = "cluster")]
            Via::ClusterPool(_) => Ok(()),
            _ => Err(StoreError::misconfigured(
                "this Redis is a Cluster: use `RedisStore::from_url` or `from_cluster_pool`, \
                 with the cargo feature `cluster`",
            )),
        }
    }

    fn has_sentinels(&self) -> bool {
        match &self.source.via {
            Via::Address(dialler) => dialler.address.sentinel.is_some(),
            #[cfg(feature = "sentinel")]
            Via::SentinelPool(_) => true,
            _ => false,
        }
    }

    async fn read(&self, sentinels: &Sentinels) -> Result<(Layout, Instant), StoreError> {
        let (latest, asked) = (self.latest.lock().clone(), Instant::now());
        if let Some(fresh) = latest.clone().filter(|(_, at)| at.elapsed() < FRESH_FOR) {
            return Ok(fresh);
        }
        let known = latest.as_ref().map(|(layout, _)| layout);
        let unnamed = |name: &str| Layout::one(Host::Tcp(name.into(), 0));
        let layout = match &self.source.via {
            Via::Address(dialler) if dialler.address.sentinel.is_some() => {
                sentinels.primary(dialler).await?
            }
            Via::Address(dialler) if self.is_cluster.load(Relaxed) => {
                layout::of_cluster(dialler, known).await?
            }
            Via::Address(dialler) if let [only] = &dialler.address.hosts[..] => {
                return Ok((Layout::one(only.clone()), asked));
            }
            Via::Address(dialler) => {
                let (layout, is_cluster) = layout::of_hosts(dialler, known).await?;
                self.is_cluster.fetch_or(is_cluster, Relaxed);
                layout
            }
            // The pool does not say where it connects to, so the server's own id stands for it.
            #[cfg(feature = "sentinel")]
            Via::SentinelPool(_) => {
                use deadpool_redis::redis::{InfoDict, cmd, from_redis_value};
                let dialled = self.source.open(&Host::Tcp(String::new(), 0)).await?;
                let info = dialled.wire.ask(cmd("INFO").arg("server")).await.ok();
                let info = info.and_then(|info| from_redis_value::<InfoDict>(info).ok());
                unnamed(&info.and_then(|info| info.get::<String>("run_id")).unwrap_or_default())
            }
            _ => unnamed(""),
        };
        let mut latest = self.latest.lock();
        // A Sentinel that lags must not lead back to the old primary. One that was reset may.
        let is_stale = |(old, at): &&(Layout, Instant)| {
            old.epoch > layout.epoch && at.elapsed().as_secs() < 30
        };
        match latest.as_ref().filter(is_stale) {
            Some((newer, _)) => Ok((newer.clone(), asked)),
            None => Ok(latest.insert((layout, asked)).clone()),
        }
    }
}

type Reading = Shared<BoxFuture<'static, Result<(), StoreError>>>;

pub(super) struct Router {
    pub topology: Arc<Topology>,
    sentinels: Sentinels,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    shards: Vec<(RangeInclusive<u16>, Arc<Node>)>,
    /// Nodes that a redirection has named, and that the layout does not have yet.
    others: Vec<Arc<Node>>,
    read_at: Option<Instant>,
    reading: Option<(Reading, Instant)>,
}

impl State {
    fn node(&mut self, source: &Arc<Source>, host: &Host) -> Arc<Node> {
        let mut all = self.shards.iter().map(|(_, node)| node).chain(&self.others);
        all.find(|node| node.host == *host).cloned().unwrap_or_else(|| {
            self.others.push_mut(Arc::new(Node::new(source, host.clone()))).clone()
        })
    }

    fn owner(&self, key: &[u8]) -> Option<Arc<Node>> {
        let at = match self.shards.len() {
            0 | 1 => 0,
            count => {
                let slot = slot_of(key);
                self.shards.partition_point(|(slots, _)| *slots.end() < slot).min(count - 1)
            }
        };
        self.shards.get(at).map(|(_, node)| node.clone())
    }
}

pub(super) fn slot_of(key: &[u8]) -> u16 {
    let rest = memchr::memchr(b'{', key).map(|open| &key[open + 1..]);
    let tag = rest.and_then(|rest| Some(&rest[..memchr::memchr(b'}', rest)?]));
    crc16::State::<crc16::XMODEM>::calculate(tag.filter(|tag| !tag.is_empty()).unwrap_or(key))
        % 16384
}

impl Router {
    pub fn new(topology: Arc<Topology>) -> Arc<Self> {
        Arc::new(Self { topology, sentinels: Sentinels::default(), state: Mutex::default() })
    }

    /// The key's node, unless the layout has to be waited for.
    pub fn node_now(self: &Arc<Self>, key: &[u8]) -> Option<Arc<Node>> {
        let mut state = self.state.lock();
        if self.topology.has_sentinels() {
            let age = state.read_at?.elapsed();
            if age > FRESH_FOR {
                let (_, since) = self.start_reading(&mut state);
                if age > TRUST_SENTINELS_FOR && since.elapsed() < PATIENCE {
                    return None;
                }
            }
        }
        state.owner(key)
    }

    pub async fn node(self: &Arc<Self>, key: &[u8]) -> Result<Arc<Node>, StoreError> {
        if let Some(node) = self.node_now(key) {
            return Ok(node);
        }
        self.read_again().await?;
        self.state.lock().owner(key).ok_or_else(super::errors::unexpected_reply)
    }

    pub fn node_at(&self, host: &Host) -> Arc<Node> {
        self.state.lock().node(&self.topology.source, host)
    }

    /// Each primary, once.
    pub async fn nodes(self: &Arc<Self>) -> Result<Vec<Arc<Node>>, StoreError> {
        self.node(b"").await?;
        let mut nodes = Vec::from_iter(self.state.lock().shards.iter().map(|(_, it)| it.clone()));
        nodes.sort_by_key(Arc::as_ptr);
        nodes.dedup_by_key(|node| Arc::as_ptr(node));
        Ok(nodes)
    }

    /// Something went wrong that a failover or a moved slot would explain.
    pub fn doubt(self: &Arc<Self>) {
        drop(self.start_reading(&mut self.state.lock()));
    }

    /// Waits for a new layout. With an old one to go by, it neither fails nor waits for long.
    pub async fn read_again(self: &Arc<Self>) -> Result<(), StoreError> {
        let ((reading, since), has_layout) = {
            let mut state = self.state.lock();
            (self.start_reading(&mut state), !state.shards.is_empty())
        };
        if !has_layout {
            return reading.await;
        }
        let _ = timeout_at(since + PATIENCE, reading).await;
        Ok(())
    }

    /// Waits for a new layout, and fails without one.
    pub async fn read_afresh(self: &Arc<Self>) -> Result<(), StoreError> {
        let (reading, _) = self.start_reading(&mut self.state.lock());
        reading.await
    }

    fn start_reading(self: &Arc<Self>, state: &mut State) -> (Reading, Instant) {
        let start = || {
            let router = self.clone();
            let task = tokio::spawn(async move {
                let read = within(HANDSHAKE_LIMIT, router.topology.read(&router.sentinels)).await;
                router.apply(read)
            });
            let ended = task.map(|ended| ended.map_err(StoreError::unavailable).flatten());
            (ended.map(|it| it.map_err(StoreError::unapplied)).boxed().shared(), Instant::now())
        };
        state.reading.get_or_insert_with(start).clone()
    }

    fn apply(&self, read: Result<(Layout, Instant), StoreError>) -> Result<(), StoreError> {
        let mut state = self.state.lock();
        (state.reading, state.read_at) = (None, Some(Instant::now()));
        let (layout, at) = read?;
        let shard = |(slots, host)| (slots, state.node(&self.topology.source, &host));
        let shards = layout.shards.into_iter().map(shard).collect();
        *state = State { shards, read_at: Some(at), ..State::default() };
        Ok(())
    }
}
