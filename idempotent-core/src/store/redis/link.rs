//! One multiplexed connection for each worker thread.
//!
//! A pool checkout costs a PING round trip, and a connection dies with the runtime that opened
//! it. So the pool lends only its manager, and each thread keeps a connection of its own.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use deadpool::managed::Manager as _;
use deadpool_redis::redis::{
    self, Cmd, RedisError, RedisResult, Value, aio::MultiplexedConnection,
};
use parking_lot::Mutex;
use thread_local::ThreadLocal;
use tokio::{runtime, sync::OnceCell};

use crate::store::StoreError;

/// The engine's store timeout decides, so redis-rs's own (500 ms) is moved out of the way.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(3600);

/// Where connections come from.
pub(super) enum Source {
    Server(Box<redis::Client>),
    Pool(deadpool_redis::Pool),
    #[cfg(feature = "sentinel")]
    Sentinel(deadpool_redis::sentinel::Pool),
    #[cfg(feature = "cluster")]
    Cluster(deadpool_redis::cluster::Pool),
}

#[derive(Clone)]
enum Connection {
    Single(MultiplexedConnection),
    #[cfg(feature = "cluster")]
    Cluster(deadpool_redis::cluster::ClusterConnection),
}

impl Source {
    #[cfg(feature = "tls")]
    fn may_use_tls(&self) -> bool {
        use redis::ConnectionAddr::Tcp;
        !matches!(self, Self::Server(it) if matches!(it.get_connection_info().addr(), Tcp(..)))
    }
    async fn connect(&self) -> RedisResult<Connection> {
        #[cfg(feature = "tls")]
        if self.may_use_tls() && rustls::crypto::CryptoProvider::get_default().is_none() {
            // rustls panics if it has to choose between two providers. Losing a race is fine.
            let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
        }
        let mut connection = match self {
            Self::Server(client) => {
                let config = redis::AsyncConnectionConfig::new()
                    .set_connection_timeout(None)
                    .set_response_timeout(None)
                    .set_pipeline_buffer_size(1024);
                let connection = client.get_multiplexed_async_connection_with_config(&config);
                return connection.await.map(Connection::Single);
            }
            Self::Pool(pool) => pool.manager().create().await?,
            #[cfg(feature = "sentinel")]
            Self::Sentinel(pool) => pool.manager().create().await?,
            #[cfg(feature = "cluster")]
            Self::Cluster(pool) => return pool.manager().create().await.map(Connection::Cluster),
        };
        connection.set_response_timeout(RESPONSE_TIMEOUT);
        Ok(Connection::Single(connection))
    }
}

impl Connection {
    async fn send(&mut self, command: &Cmd) -> RedisResult<Value> {
        match self {
            Self::Single(connection) => {
                // An error inside an array belongs to one call of a batch.
                match connection.send_packed_command(command).await? {
                    Value::ServerError(error) => Err(error.into()),
                    value => Ok(value),
                }
            }
            #[cfg(feature = "cluster")]
            Self::Cluster(connection) => command.query_async(connection).await,
        }
    }

    /// Sends a command without keys to the primary that has `key`.
    #[cfg_attr(not(feature = "cluster"), expect(unused_variables))]
    async fn send_beside(&mut self, key: &[u8], command: Cmd) -> RedisResult<Value> {
        #[cfg(feature = "cluster")]
        if let Self::Cluster(connection) = self {
            use redis::cluster_routing::{Route, RoutingInfo, SingleNodeRoutingInfo, SlotAddr};
            let node = SingleNodeRoutingInfo::SpecificNode(Route::with_key(key, SlotAddr::Master));
            return connection.route_command(command, RoutingInfo::SingleNode(node)).await;
        }
        self.send(&command).await
    }
}

struct Link {
    runtime: runtime::Id,
    connection: OnceCell<Connection>,
    retired: AtomicBool,
}

/// A call in flight. If it is dropped unanswered, the connection is not used again: it may lead
/// to a server that has stalled or vanished.
struct InFlight<'a>(Option<&'a Link>);

impl Drop for InFlight<'_> {
    fn drop(&mut self) {
        if let Some(link) = self.0 {
            link.retired.store(true, Relaxed);
        }
    }
}

/// How many replicas must have a write, and the key that it went to.
pub(super) type Replicas<'a> = Option<(u32, &'a [u8])>;

/// How long Redis waits for replicas. It holds up the connection's other calls meanwhile.
const REPLICA_WAIT_MS: u32 = 500;

/// A command that failed.
pub(super) struct Failure {
    pub error: RedisError,
    pub may_have_landed: bool,
}

impl From<Failure> for StoreError {
    fn from(Failure { error, may_have_landed }: Failure) -> Self {
        // Redis 6 wraps the errors of a script's commands in one of its own.
        if error.to_string().contains("WRONGTYPE") {
            return Self::unreadable(
                "the Redis key holds a value of another type: `forget` the key",
            );
        }
        // As text, since the error repeats its own source.
        let error = Self::unavailable(format!("Redis: {error}"));
        if may_have_landed { error } else { error.unapplied() }
    }
}

pub(super) struct Links {
    source: Source,
    by_thread: ThreadLocal<Mutex<Option<Arc<Link>>>>,
    eviction_checked: AtomicBool,
}

impl Links {
    pub fn new(source: Source) -> Self {
        Self { source, by_thread: ThreadLocal::new(), eviction_checked: AtomicBool::new(false) }
    }

    pub fn is_cluster(&self) -> bool {
        #[cfg(feature = "cluster")]
        if let Source::Cluster(_) = self.source {
            return true;
        }
        false
    }

    fn current(&self) -> Arc<Link> {
        let runtime = runtime::Handle::current().id();
        let mut slot = self.by_thread.get_or_default().lock();
        slot.take_if(|link| link.runtime != runtime || link.retired.load(Relaxed));
        let fresh = || Link { runtime, connection: OnceCell::new(), retired: false.into() };
        slot.get_or_insert_with(|| Arc::new(fresh())).clone()
    }

    /// Sends a command that is safe to repeat. After a broken connection or a demoted primary,
    /// it tries once more on a new connection.
    pub async fn send(&self, command: &Cmd, replicas: Replicas<'_>) -> Result<Value, Failure> {
        let (mut may_have_landed, mut may_retry) = (false, true);
        loop {
            let link = self.current();
            let connection = self.connection(&link).await;
            let mut connection = connection.map_err(|error| Failure { error, may_have_landed })?;
            let mut in_flight = InFlight(Some(&link));
            let reply = match connection.send(command).await {
                Ok(value) => {
                    let confirmed = confirm(&mut connection, &value, replicas).await;
                    may_have_landed = true;
                    confirmed.map(|()| value)
                }
                Err(error) if needs_new_connection(&error) => {
                    may_have_landed |= error.code().is_none();
                    if std::mem::take(&mut may_retry) {
                        continue;
                    }
                    return Err(Failure { error, may_have_landed });
                }
                Err(error) => Err(error),
            };
            in_flight.0 = None;
            return reply.map_err(|error| Failure { error, may_have_landed });
        }
    }

    async fn connection(&self, link: &Link) -> RedisResult<Connection> {
        if let Some(connection) = link.connection.get() {
            return Ok(connection.clone());
        }
        let connect = || async {
            let connection = self.source.connect().await?;
            if !self.eviction_checked.swap(true, Relaxed) {
                tokio::spawn(warn_of_eviction(connection.clone()));
            }
            Ok(connection)
        };
        Box::pin(link.connection.get_or_try_init(connect)).await.cloned()
    }
}

fn needs_new_connection(error: &RedisError) -> bool {
    matches!(error.code(), None | Some("READONLY" | "MASTERDOWN" | "NOAUTH"))
        || error.detail().is_some_and(|from_script| from_script.contains("READONLY"))
}

/// Waits for replicas, if the reply says that the command wrote (`1`).
async fn confirm(
    connection: &mut Connection,
    reply: &Value,
    replicas: Replicas<'_>,
) -> RedisResult<()> {
    let (Some((wanted, key)), Value::Int(1)) = (replicas, reply) else {
        return Ok(());
    };
    let wait = redis::cmd("WAIT").arg(wanted).arg(REPLICA_WAIT_MS).take();
    match Box::pin(connection.send_beside(key, wait)).await? {
        Value::Int(count) if count >= wanted.into() => Ok(()),
        _ => Err((redis::ErrorKind::Client, "too few replicas acknowledged the claim").into()),
    }
}

/// Asks with `INFO`, which managed servers allow where they forbid `CONFIG`.
async fn warn_of_eviction(mut connection: Connection) {
    let reports = match connection.send(redis::cmd("INFO").arg("memory")).await {
        Ok(Value::Map(by_node)) => by_node.into_iter().map(|(_, report)| report).collect(),
        Ok(report) => vec![report],
        Err(_) => return,
    };
    for report in reports {
        let report: String = redis::from_redis_value(report).unwrap_or_default();
        let setting = |name| report.lines().find_map(|line| line.strip_prefix(name));
        if let Some(policy) = setting("maxmemory_policy:")
            && policy != "noeviction"
            && setting("maxmemory:") != Some("0")
        {
            return tracing::warn!(
                policy,
                "Redis may evict records, and their keys would run again: \
                 set maxmemory-policy to noeviction"
            );
        }
    }
}
