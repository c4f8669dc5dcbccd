//! One thread's nodes, and which of them has a key. The calls that use it keep it fresh.

use std::{sync::Arc, time::Duration};

use deadpool_redis::redis::RedisResult;
use parking_lot::Mutex;
use tokio::time::{Instant, timeout_at};

use super::{
    Handshake,
    address::Host,
    handshake,
    layout::{Layout, Sentinels, slot_of},
    link::Link,
    node::Node,
    session::Session,
    topology::Topology,
};
use crate::store::{
    StoreError,
    redis::errors::{needs_new_connection, unexpected_reply},
};

/// After a planned failover the old primary still takes writes, so a call waits for the Sentinels
/// if their last word is older than this.
const TRUST_SENTINELS_FOR: Duration = Duration::from_millis(500);
/// How long it waits for them, before it goes to the primary that it knows.
const PATIENCE: Duration = Duration::from_millis(300);

pub(crate) struct Router {
    pub topology: Arc<Topology>,
    pub runtime: tokio::runtime::Id,
    sentinels: Sentinels,
    nodes: Mutex<Vec<Arc<Node>>>,
    /// The reading of the layout that is under way, with its start.
    reading: Mutex<Option<(Handshake<()>, Instant)>>,
    /// When a reading last failed.
    failed_at: Mutex<Option<Instant>>,
}

impl Router {
    pub fn new(topology: Arc<Topology>) -> Arc<Self> {
        let (sentinels, nodes, reading, failed_at) = Default::default();
        let runtime = tokio::runtime::Handle::current().id();
        Arc::new(Self { topology, runtime, sentinels, nodes, reading, failed_at })
    }

    pub async fn node(self: &Arc<Self>, key: &[u8]) -> Result<Arc<Node>, StoreError> {
        match self.known_node(key) {
            Some(node) => Ok(node),
            None => Ok(self.node_in(&*self.new_layout().await?, key)),
        }
    }

    /// `None` if the layout must be read first.
    pub fn known_node(self: &Arc<Self>, key: &[u8]) -> Option<Arc<Node>> {
        Some(self.node_in(&*self.trusted_layout()?, key))
    }

    fn node_in(&self, layout: &Layout, key: &[u8]) -> Arc<Node> {
        let host = layout.owner(|| slot_of(key));
        self.find(host).unwrap_or_else(|| {
            self.keep_only(layout);
            self.node_at(host)
        })
    }

    /// Each primary, once.
    pub async fn nodes(self: &Arc<Self>) -> Result<Vec<Arc<Node>>, StoreError> {
        let layout = match self.trusted_layout() {
            Some(layout) => layout,
            None => self.new_layout().await?,
        };
        Ok(layout.primaries().iter().map(|(host, _)| self.node_at(host)).collect())
    }

    pub fn node_at(&self, host: &Host) -> Arc<Node> {
        self.find(host).unwrap_or_else(|| {
            let node = Arc::new(Node::new(&self.topology.source, host.clone()));
            self.nodes.lock().push(node.clone());
            node
        })
    }

    fn find(&self, host: &Host) -> Option<Arc<Node>> {
        self.nodes.lock().iter().find(|node| node.host == *host).cloned()
    }

    fn keep_only(&self, layout: &Layout) {
        self.nodes.lock().retain(|node| layout.shards.iter().any(|(_, host)| *host == node.host));
    }

    fn trusted_layout(self: &Arc<Self>) -> Option<Arc<Layout>> {
        let (layout, asked_at) = self.topology.latest()?;
        let Some(lifetime) = self.topology.lifetime(asked_at) else { return Some(layout) };
        let age = self.failed_at.lock().map_or(asked_at, |it| it.max(asked_at)).elapsed();
        if age > lifetime {
            self.doubt();
        }
        (age < TRUST_SENTINELS_FOR || !self.topology.source.has_sentinels()).then_some(layout)
    }

    async fn new_layout(self: &Arc<Self>) -> Result<Arc<Layout>, StoreError> {
        self.read_again().await?;
        self.topology.latest().map(|(layout, _)| layout).ok_or_else(unexpected_reply)
    }

    /// For the time in which a session's reply is awaited.
    pub(super) fn watch<'a>(
        self: &'a Arc<Self>,
        link: &'a Arc<Link>,
        session: &'a Arc<Session>,
    ) -> Watch<'a> {
        Watch(self, link, session)
    }

    /// Something went wrong that a failover or a moved slot would explain.
    pub fn doubt(self: &Arc<Self>) {
        drop(self.read());
    }

    /// Waits for a new layout. With an old one to go by, it neither fails nor waits for long.
    pub async fn read_again(self: &Arc<Self>) -> Result<(), StoreError> {
        let (reading, since) = self.read();
        if self.topology.latest().is_none() {
            return reading.await;
        }
        let _ = timeout_at(since + PATIENCE, reading).await;
        Ok(())
    }

    /// Reads the layout, unless that is under way. It comes with its start.
    pub fn read(self: &Arc<Self>) -> (Handshake<()>, Instant) {
        let start = || {
            let (reader, router) = (self.clone(), self.clone());
            let read = async move { reader.topology.read(&reader.sentinels).await };
            let finish = move |read: &Result<(), StoreError>| {
                *router.reading.lock() = None;
                match router.topology.latest().filter(|_| read.is_ok()) {
                    Some((layout, _)) => router.keep_only(&layout),
                    None => *router.failed_at.lock() = Some(Instant::now()),
                }
            };
            (handshake(read, finish), Instant::now())
        };
        self.reading.lock().get_or_insert_with(start).clone()
    }
}

/// A caller that gives up, and so drops this, leaves the session and the layout in doubt.
pub(super) struct Watch<'a>(&'a Arc<Router>, &'a Arc<Link>, &'a Arc<Session>);

impl Watch<'_> {
    pub fn end<T>(self, reply: &RedisResult<T>) {
        if reply.as_ref().is_err_and(needs_new_connection) {
            self.1.close(self.2);
        }
        std::mem::forget(self);
    }
}

impl Drop for Watch<'_> {
    fn drop(&mut self) {
        let Self(router, link, session) = *self;
        if tokio::runtime::Handle::try_current().is_ok() {
            link.doubt(session);
            router.doubt();
        }
    }
}
