//! Records in Redis or Valkey: one string key each.

mod address;
mod batch;
mod link;
pub(super) mod scripts;

use std::{fmt, sync::Arc, time::Duration};

use deadpool_redis::redis::{self, Cmd, Value};

pub use self::address::AddressError;
use self::{
    batch::{Batches, Call},
    link::{Links, Source},
    scripts::Script,
};
use super::{Record, RecordId, Revision, Store, StoreError, Stored, async_trait};
use crate::record::State;

/// Keeps records in Redis 6.2 or later, or in Valkey.
///
/// It connects on first use, with one connection for each thread that uses it. Made from a
/// pool, it uses the pool's settings but none of its slots or hooks.
#[derive(Clone)]
pub struct RedisStore {
    links: Arc<Links>,
    batches: Arc<Batches>,
    replicas: u32,
}

impl RedisStore {
    fn new(source: Source) -> Self {
        Self { links: Arc::new(Links::new(source)), batches: Arc::default(), replicas: 0 }
    }

    /// A store on the server at `address`: a URL (`redis://user:password@host:6379/0`, or
    /// `rediss://` for TLS) or a StackExchange.Redis connection string
    /// (`host:6380,password=...,ssl=True`). With `serviceName=`, the hosts are Sentinels.
    ///
    /// # Errors
    /// If the address is malformed, has an unknown option, or needs a cargo feature that is off.
    pub fn from_url(address: &str) -> Result<Self, AddressError> {
        let address::Address { mut servers, service_name } = address::parse(address)?;
        if let Some(service_name) = service_name {
            return Self::behind_sentinels(servers, service_name);
        }
        match (servers.pop(), servers.is_empty()) {
            (Some(server), true) => {
                let client = redis::Client::open(server).map_err(unusable)?;
                Ok(Self::new(Source::Server(Box::new(client))))
            }
            _ => Err(AddressError::new(
                "it names several servers: add serviceName for Sentinel, \
                 use `RedisStore::from_cluster_url` for Cluster, or name only the primary",
            )),
        }
    }

    /// A store on the server that the service's own pool connects to.
    pub fn from_pool(pool: deadpool_redis::Pool) -> Self {
        Self::new(Source::Pool(pool))
    }

    /// A store on the primary that the pool's Sentinels name. It follows a failover.
    #[cfg(feature = "sentinel")]
    pub fn from_sentinel_pool(pool: deadpool_redis::sentinel::Pool) -> Self {
        Self::new(Source::Sentinel(pool))
    }

    /// As in StackExchange.Redis, the Sentinels and the primary share their credentials.
    #[cfg(feature = "sentinel")]
    fn behind_sentinels(
        mut sentinels: Vec<redis::ConnectionInfo>,
        service_name: String,
    ) -> Result<Self, AddressError> {
        use deadpool_redis::sentinel::{self, SentinelServerType::Master, TlsMode};
        let primary = sentinels.first().map(|first| sentinel::SentinelNodeConnectionInfo {
            tls_mode: matches!(first.addr(), redis::ConnectionAddr::TcpTls { .. })
                .then_some(TlsMode::Secure),
            redis_connection_info: Some(first.redis_settings().clone().into()),
        });
        for it in &mut sentinels {
            *it = it.clone().set_redis_settings(it.redis_settings().clone().set_db(0));
        }
        let manager = sentinel::Manager::new(sentinels, service_name, primary, Master);
        let pool = sentinel::Pool::builder(manager.map_err(unusable)?).build();
        Ok(Self::from_sentinel_pool(pool.map_err(unusable)?))
    }

    #[cfg(not(feature = "sentinel"))]
    fn behind_sentinels(_: Vec<redis::ConnectionInfo>, _: String) -> Result<Self, AddressError> {
        Err(AddressError::needs_feature("serviceName", "sentinel"))
    }

    /// A store on the Cluster that has the node or nodes in `address`, which is written as for
    /// [`from_url`](Self::from_url).
    ///
    /// # Errors
    /// If the address is malformed, has an unknown option, or needs a cargo feature that is off.
    #[cfg(feature = "cluster")]
    pub fn from_cluster_url(address: &str) -> Result<Self, AddressError> {
        let address = address::parse(address)?;
        if address.service_name.is_some() {
            return Err(AddressError::new("a Cluster has no `serviceName`: remove it"));
        }
        let manager = deadpool_redis::cluster::Manager::new(address.servers, false);
        let pool = deadpool_redis::cluster::Pool::builder(manager.map_err(unusable)?).build();
        Ok(Self::from_cluster_pool(pool.map_err(unusable)?))
    }

    /// A store on the Cluster that the service's own pool connects to.
    #[cfg(feature = "cluster")]
    pub fn from_cluster_pool(pool: deadpool_redis::cluster::Pool) -> Self {
        Self::new(Source::Cluster(pool))
    }

    /// Runs work only once `count` replicas have its claim. Default: 0.
    ///
    /// A failover then cannot forget that the work began. It costs a round trip and the
    /// replicas' lag, and new keys get `store-unavailable` while too few replicas answer.
    #[must_use]
    pub fn wait_for_replicas(mut self, count: u32) -> Self {
        self.replicas = count;
        self
    }

    /// [`Store::insert`], which fails if Redis takes longer than `limit`.
    pub(crate) async fn insert_within(
        &self,
        limit: Duration,
        id: &RecordId,
        record: &Record,
        keep: Duration,
    ) -> Result<Option<Stored>, StoreError> {
        stored(self.call(Call { id, expected: None, new: Some((record, keep)) }, limit).await?)
    }

    /// [`Store::replace`], which fails if Redis takes longer than `limit`.
    pub(crate) async fn replace_within(
        &self,
        limit: Duration,
        id: &RecordId,
        expected: Revision,
        record: &Record,
        keep: Duration,
    ) -> Result<bool, StoreError> {
        let call = Call { id, expected: Some(expected), new: Some((record, keep)) };
        self.call(call, limit).await.map(changed)
    }

    fn awaits_replicas(&self, record: Option<&Record>) -> bool {
        self.replicas > 0 && record.is_some_and(|record| record.state == State::Running)
    }

    /// Runs a script. If it writes `record` and that is a claim, also waits for the replicas.
    pub(super) async fn eval(
        &self,
        script: &Script,
        keys: &[&[u8]],
        record: Option<&Record>,
        arguments: impl Fn(&mut Cmd) + Send,
    ) -> Result<Value, StoreError> {
        let replicas = keys.first().filter(|_| self.awaits_replicas(record));
        let replicas = replicas.map(|key| (self.replicas, *key));
        let command = move |name: &str, script: &str| {
            let mut command = Cmd::with_capacity(3 + 4 * keys.len(), 384 * keys.len());
            command.arg(name).arg(script).arg(keys.len());
            for key in keys {
                command.arg(*key);
            }
            arguments(&mut command);
            command
        };
        let by_hash = command("EVALSHA", &script.hash);
        match self.links.send(&by_hash, replicas).await {
            Err(first) if first.error.code() == Some("NOSCRIPT") => {
                let in_full = command("EVAL", script.source);
                Box::pin(self.links.send(&in_full, replicas)).await.map_err(|mut second| {
                    second.may_have_landed |= first.may_have_landed;
                    second.into()
                })
            }
            reply => Ok(reply?),
        }
    }
}

/// The client's own message is left out, in case it quotes the address.
fn unusable<E>(_: E) -> AddressError {
    AddressError::new("the Redis client cannot use these settings together")
}

pub(super) fn millis(time: Duration) -> u64 {
    u64::try_from(time.as_millis()).unwrap_or(u64::MAX).max(1)
}

/// Reads a script's `{value, pttl}`, or a value whose expiry it did not look up.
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

fn unexpected_reply() -> StoreError {
    StoreError::unavailable("Redis gave an unexpected reply")
}

/// A claim without an expiry has no lease to read.
pub(super) fn with_expiry(record: Record, left: i64) -> Result<Stored, StoreError> {
    match u64::try_from(left) {
        Err(_) if record.response().is_none() => {
            Err(StoreError::unreadable("the record's expiry was removed: `forget` the key"))
        }
        left => Ok(Stored::new(record, Duration::from_millis(left.unwrap_or(0)))),
    }
}

pub(super) fn changed(reply: Value) -> bool {
    matches!(reply, Value::Int(1))
}

fn stored(reply: Value) -> Result<Option<Stored>, StoreError> {
    value_and_expiry(reply)?
        .map(|(value, left)| with_expiry(Record::from_bytes(value)?, left))
        .transpose()
}

/// Behind the trait, the time limit is the caller's.
const NO_LIMIT: Duration = Duration::MAX;

#[async_trait]
impl Store for RedisStore {
    async fn get(&self, id: &RecordId) -> Result<Option<Stored>, StoreError> {
        stored(self.call(Call { id, expected: None, new: None }, NO_LIMIT).await?)
    }

    async fn insert(
        &self,
        id: &RecordId,
        record: &Record,
        keep: Duration,
    ) -> Result<Option<Stored>, StoreError> {
        self.insert_within(NO_LIMIT, id, record, keep).await
    }

    async fn replace(
        &self,
        id: &RecordId,
        expected: Revision,
        record: &Record,
        keep: Duration,
    ) -> Result<bool, StoreError> {
        self.replace_within(NO_LIMIT, id, expected, record, keep).await
    }

    async fn delete(&self, id: &RecordId, expected: Option<Revision>) -> Result<bool, StoreError> {
        let reply = match expected {
            Some(_) => self.call(Call { id, expected, new: None }, NO_LIMIT).await?,
            None => self.links.send(redis::cmd("DEL").arg(id.name()), None).await?,
        };
        Ok(changed(reply))
    }

    async fn ping(&self) -> Result<(), StoreError> {
        self.links.send(&redis::cmd("PING"), None).await?;
        Ok(())
    }
}

impl fmt::Debug for RedisStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisStore").field("replicas", &self.replicas).finish_non_exhaustive()
    }
}
