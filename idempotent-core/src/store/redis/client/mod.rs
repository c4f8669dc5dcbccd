//! Gets a command to the server that has its key: what redis-rs does not do for us.
//!
//! In `send`, a call asks its thread's `router` for the `node` that has its key, takes room on one
//! of that node's `link`s, and joins the `batch` of the link's `session`.

pub(super) mod address;
mod batch;
pub(super) mod connection;
pub(super) mod dial;
mod facts;
mod keyspace;
pub(super) mod layout;
mod link;
mod node;
pub(super) mod passwords;
mod placeholder;
mod recent;
mod router;
mod send;
mod session;
pub(super) mod source;
#[cfg(feature = "tls")]
mod tls;
mod topology;
mod window;

use std::{sync::Arc, time::Duration};

use deadpool_redis::redis::Value;
use futures::{
    FutureExt,
    future::{BoxFuture, Shared, select_ok},
};
use parking_lot::Mutex;
use thread_local::ThreadLocal;
use tokio::runtime;

pub(crate) use self::keyspace::Keyspace;
use self::{
    address::Host, connection::Toward, facts::Facts, node::Node, router::Router, source::Source,
    topology::Topology,
};
use super::{command::Command, errors::unsent};
use crate::store::{Call, StoreError, within};

/// How long a handshake may take, whatever becomes of the call that started it.
const HANDSHAKE_LIMIT: Duration = Duration::from_secs(5);

type Handshake<T> = Shared<BoxFuture<'static, Result<T, StoreError>>>;

pub(crate) struct Client {
    pub(super) topology: Arc<Topology>,
    /// A connection stops with the runtime that opened it, so each thread has its own.
    routers: ThreadLocal<Mutex<Option<Arc<Router>>>>,
}

impl Client {
    pub(super) fn new(source: Source) -> Self {
        Self { topology: Arc::new(Topology::new(source)), routers: ThreadLocal::new() }
    }

    pub(super) fn router(&self) -> Arc<Router> {
        let mut own = self.routers.get_or_default().lock();
        own.take_if(|router| router.runtime != runtime::Handle::current().id());
        own.get_or_insert_with(|| Router::new(self.topology.clone())).clone()
    }

    pub fn send<'a>(
        &self,
        call: &'a Call<'a>,
        command: Command,
    ) -> impl Future<Output = Result<Value, StoreError>> + use<'a> {
        send::send(self.router(), call, Arc::new(command))
    }

    /// Succeeds if any primary answers.
    pub async fn ping(&self) -> Result<(), StoreError> {
        let router = self.router();
        let nodes = router.nodes().await?;
        let pings = Vec::from_iter(nodes.iter().map(|node| ping(&router, node).boxed()));
        select_ok(pings).await.map(drop).inspect_err(|_| router.doubt())
    }

    /// Whether one script can see all the names that begin with `stem`.
    pub async fn keyspace(&self, stem: &str) -> Result<Keyspace, StoreError> {
        let node = self.router().node(b"").await?;
        if self.topology.is_cluster() {
            return Ok(Keyspace::Cluster);
        }
        let session = node.general.session().await?;
        let verdict = session.batches.proofs.verdict(&session.connection, stem).await;
        verdict.map_err(unsent).inspect_err(|_| node.general.doubt(&session))
    }

    /// Whether the server has lately shown that one script sees all of a prefix. It never waits.
    pub fn is_one_keyspace(&self, prefix: &str) -> bool {
        let node = self.router().known_node(b"").filter(|_| !self.topology.is_cluster());
        let session = node.and_then(|node| node.general.open_session());
        session.is_some_and(|it| it.batches.proofs.is_one(&it.connection, prefix))
    }

    pub async fn facts_at(&self, host: &Host, slot: u16) -> Result<Facts, StoreError> {
        let session = self.router().node_at(host).general.session().await?;
        session.survey.facts(&session.connection, Toward::Slot(slot)).await.map_err(unsent)
    }
}

/// It tries twice, since a connection may have broken while it was idle.
async fn ping(router: &Arc<Router>, node: &Node) -> Result<(), StoreError> {
    let mut may_retry = true;
    loop {
        let session = node.general.session().await?;
        let watch = router.watch(&node.general, &session);
        let reply = session.connection.ping().await;
        watch.end(&reply);
        match reply.inspect_err(|_| node.general.close(&session)) {
            Err(_) if may_retry => may_retry = false,
            reply => return reply.map(drop).map_err(unsent),
        }
    }
}

/// Runs `work` as a task of its own, so that a call that gives up cancels it for no other.
fn handshake<T: Clone + Send + 'static>(
    work: impl Future<Output = Result<T, StoreError>> + Send + 'static,
    finish: impl FnOnce(&Result<T, StoreError>) + Send + 'static,
) -> Handshake<T> {
    let task = tokio::spawn(within(HANDSHAKE_LIMIT, work).inspect(finish));
    let ended = task.map(|ended| ended.map_err(StoreError::unavailable).flatten());
    ended.map(|ended| ended.map_err(StoreError::unapplied)).boxed().shared()
}
