//! Records in Redis or Valkey: one string key each.
//!
//! A call joins a `batch` at the `endpoint`, and goes by `express` or else on a `trip` of its own.
//! Either asks the `router` for a `node`, whose `link` gives it a `session`.

mod address;
mod batch;
pub(super) mod command;
mod dial;
mod endpoint;
mod errors;
mod express;
pub(super) mod keyspace;
mod layout;
mod link;
mod node;
mod passwords;
mod router;
pub(super) mod scan;
pub(super) mod scripts;
mod session;
mod source;
mod survey;
#[cfg(feature = "tls")]
mod tls;
mod trip;
mod wire;

use std::{
    error::Error,
    fmt,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use deadpool_redis::redis::{self, Value};
use futures::{FutureExt, TryFutureExt};

use self::{
    command::{Action, Command, Purpose, Writes},
    dial::Dialler,
    endpoint::Endpoint,
    errors::unexpected_reply,
    passwords::Passwords,
    router::Topology,
    scan::Search,
    source::{Source, Via},
};
use super::{
    Listed, Listing, Record, RecordId, Revision, Store, StoreError, Stored, address::AddressError,
    async_trait,
};
use crate::record::Glimpse;

/// Keeps records in Redis 6.2 or later, or in Valkey.
///
/// It connects on first use, with up to two connections to each server for each thread that uses
/// it, and a third where claims wait for replicas. Made from a pool, it opens them with the pool's
/// settings, and takes none from the pool.
#[derive(Clone)]
pub struct RedisStore {
    endpoint: Arc<Endpoint>,
}

impl RedisStore {
    fn new(via: Via, replicas: Option<u32>, is_cluster: bool) -> Self {
        Self { endpoint: Endpoint::new(Topology::new(Source::new(via, replicas), is_cluster)) }
    }

    fn changed(self, change: impl FnOnce(&mut Via, &mut Option<u32>)) -> Self {
        let Topology { source, is_cluster, .. } = &*self.endpoint.topology;
        let (mut via, mut replicas) = (source.via.clone(), source.replicas);
        change(&mut via, &mut replicas);
        Self::new(via, replicas, is_cluster.load(Relaxed))
    }

    /// A store on the server at `address`: a URL (`redis://user:password@host:6379/0`, or
    /// `rediss://` for TLS) or a StackExchange.Redis connection string
    /// (`host:6380,password=...,ssl=True`). With `serviceName=`, the hosts are Sentinels.
    /// A Cluster is detected.
    ///
    /// # Errors
    /// If the address is malformed, has an unknown option, or needs a cargo feature that is off.
    pub fn from_url(address: &str) -> Result<Self, AddressError> {
        let dialler = Dialler { address: address::parse(address)?, passwords: None };
        Ok(Self::new(Via::Address(Box::new(dialler)), None, false))
    }

    /// A store on the server that the service's own pool connects to.
    pub fn from_pool(pool: deadpool_redis::Pool) -> Self {
        Self::new(Via::Pool(pool), None, false)
    }

    /// A store on the primary that the pool's Sentinels name. It follows a failover.
    #[cfg(feature = "sentinel")]
    pub fn from_sentinel_pool(pool: deadpool_redis::sentinel::Pool) -> Self {
        Self::new(Via::SentinelPool(pool), None, false)
    }

    /// A store on the Cluster that has the node or nodes in `address`, which is written as for
    /// [`from_url`](Self::from_url).
    ///
    /// # Errors
    /// If the address is malformed, has an unknown option, or needs a cargo feature that is off.
    #[cfg(feature = "cluster")]
    pub fn from_cluster_url(address: &str) -> Result<Self, AddressError> {
        let address = address::parse(address)?;
        if address.sentinel.is_some() {
            return Err(address::invalid("a Cluster has no `serviceName`: remove it"));
        }
        Ok(Self::new(Via::Address(Box::new(Dialler { address, passwords: None })), None, true))
    }

    /// A store on the Cluster that the service's own pool connects to.
    #[cfg(feature = "cluster")]
    pub fn from_cluster_pool(pool: deadpool_redis::cluster::Pool) -> Self {
        Self::new(Via::ClusterPool(pool), None, true)
    }

    /// Runs all work only once `count` replicas have its claim. With 0, nothing waits.
    ///
    /// A failover then cannot forget that the work began. It costs a round trip and the
    /// replicas' lag, and new keys get `store-unavailable` while too few replicas answer.
    ///
    /// Default: only work that holds waits, for one replica, where the primary has one.
    #[must_use]
    pub fn wait_for_replicas(self, count: u32) -> Self {
        self.changed(|_, replicas| *replicas = Some(count))
    }

    /// Takes the password from `fetch`, for tokens that expire, as Entra ID's and IAM's do. The
    /// user is the address's, and the store must be made from an address.
    ///
    /// An open connection is given a new password within `every`, so keep that below the time that
    /// a token has left when `fetch` returns it. `fetch` is also called when Redis refuses one.
    #[must_use]
    pub fn password_from<F, E>(
        self,
        every: Duration,
        fetch: impl Fn() -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<String, E>> + Send + 'static,
        E: Into<Box<dyn Error + Send + Sync>> + 'static,
    {
        let passwords = Passwords::new(every, Box::new(move || fetch().map_err(E::into).boxed()));
        self.changed(|via, _| match via {
            Via::Address(dialler) => dialler.passwords = Some(passwords),
            _ => *via = Via::Nowhere("`password_from` needs a store from `RedisStore::from_url`"),
        })
    }

    pub(super) async fn send(&self, command: Command) -> Result<Value, StoreError> {
        self.endpoint.send(command).await
    }

    /// See [`survey::check_probe`].
    pub(super) async fn check_probe(&self, id: &RecordId) -> Result<(), StoreError> {
        match id.operation().is_empty() && !id.is_only_a_name() && !id.scope().allows_eviction {
            true => Box::pin(survey::check_probe(&self.endpoint, id)).await,
            false => Ok(()),
        }
    }

    #[cfg(feature = "aspnet")]
    pub(super) async fn keyspace(&self, stems: &[&str]) -> Result<keyspace::Keyspace, StoreError> {
        self.endpoint.keyspace(stems).await
    }

    pub(super) fn search<'a>(&'a self, listing: &'a Listing, search: Search) -> Listed<'a> {
        scan::list(&self.endpoint, listing, search)
    }
}

/// The call that reads a record, or writes or deletes it on a condition.
#[inline]
fn call(id: &RecordId, expected: Option<Revision>, new: Option<(&Record, Duration)>) -> Command {
    let (record, writes) = (new.map(|(record, _)| record), Writes::of(new));
    let new = new.map(|(record, keep)| (record.to_bytes(), millis(keep)));
    let is_covered = |old: &Vec<u8>| {
        expected.is_some_and(|it| Glimpse::revision_of(old).is_some_and(|old| it.covers(old)))
    };
    let old = expected.and_then(|_| id.written().lock().take()).filter(is_covered);
    let purpose = expected.map_or(Purpose::NewWork, |it| Purpose::of(it, record));
    Command::new(id, purpose, writes, Action::Record { expected, new, old })
}

#[inline]
pub(super) fn millis(time: Duration) -> u64 {
    u64::try_from(time.as_millis()).unwrap_or(u64::MAX).max(1)
}

/// Reads a script's `{value, pttl}`, or a value whose expiry it did not look up.
#[inline]
pub(super) fn value_and_expiry(reply: Value) -> Result<Option<(Vec<u8>, i64)>, StoreError> {
    match reply {
        Value::Nil | Value::Int(1) => Ok(None),
        Value::BulkString(value) => Ok(Some((value, -1))),
        Value::Array(items) => match <[Value; 2]>::try_from(items) {
            Ok([Value::BulkString(value), Value::Int(left)]) => Ok(Some((value, left))),
            _ => Err(unexpected_reply()),
        },
        _ => Err(unexpected_reply()),
    }
}

/// A claim without an expiry has no lease to read.
#[inline]
pub(super) fn with_expiry(
    record: Result<Record, StoreError>,
    left: i64,
) -> Result<Stored, StoreError> {
    let time = Duration::from_millis(left.try_into().unwrap_or(0));
    let record = record.map_err(|error| error.expiring_in(time))?;
    if left < 0 && record.response().is_none() {
        return Err(StoreError::unreadable("the record's expiry was removed: `forget` the key"));
    }
    Ok(Stored::new(record, time))
}

pub(super) fn changed(reply: Value) -> bool {
    matches!(reply, Value::Int(1))
}

#[inline]
fn stored(reply: Value) -> Result<Option<Stored>, StoreError> {
    value_and_expiry(reply)?
        .map(|(value, left)| with_expiry(Record::from_bytes(value), left))
        .transpose()
}

#[async_trait]
impl Store for RedisStore {
    async fn get(&self, id: &RecordId) -> Result<Option<Stored>, StoreError> {
        stored(self.endpoint.send(call(id, None, None)).await?)
    }

    async fn insert(
        &self,
        id: &RecordId,
        record: &Record,
        keep: Duration,
    ) -> Result<Option<Stored>, StoreError> {
        self.check_probe(id).await?;
        match self.endpoint.send(call(id, None, Some((record, keep)))).await {
            Err(error) if error.is_eviction => error.unless_found(self.get(id).await?, record),
            reply => stored(reply?),
        }
    }

    async fn replace(
        &self,
        id: &RecordId,
        expected: Revision,
        record: &Record,
        keep: Duration,
    ) -> Result<bool, StoreError> {
        self.endpoint.send(call(id, Some(expected), Some((record, keep)))).await.map(changed)
    }

    async fn delete(&self, id: &RecordId, expected: Option<Revision>) -> Result<bool, StoreError> {
        if expected.is_some() {
            return self.endpoint.send(call(id, expected, None)).await.map(changed);
        }
        let action = Action::Script {
            script: &scripts::DELETE,
            keys: vec![id.name()],
            arguments: Vec::new(),
        };
        self.send(Command::new(id, Purpose::NewWork, Writes::Other, action)).await.map(changed)
    }

    async fn ping(&self) -> Result<(), StoreError> {
        self.endpoint.ping().await
    }

    fn list<'a>(&'a self, listing: &'a Listing) -> Listed<'a> {
        let last = listing.head_bytes() - 1;
        let head =
            Box::new(move |name: &str, _| redis::cmd("GETRANGE").arg(name).arg(0).arg(last).take());
        self.search(
            listing,
            Search { stem: format!("{}:", listing.prefix()), head, pick: Listing::pick },
        )
    }
}

impl fmt::Debug for RedisStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let replicas = self.endpoint.topology.source.replicas;
        f.debug_struct("RedisStore").field("replicas", &replicas).finish_non_exhaustive()
    }
}
