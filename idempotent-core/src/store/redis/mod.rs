//! Records in Redis or Valkey: one string key each, and one sorted set for the index.

pub(super) mod client;
pub(super) mod command;
mod errors;
mod index;
pub(super) mod primaries;
pub(super) mod scan;
pub(super) mod scripts;
mod witness;

use std::{collections::BTreeSet, error::Error, fmt, sync::Arc, time::Duration};

use deadpool_redis::redis::{self, Value};
use futures::{FutureExt, TryFutureExt};
use parking_lot::RwLock;
use tokio::time::timeout_at;

use self::{
    client::{
        Client, address,
        dial::Dialler,
        passwords::Passwords,
        source::{Source, Via},
    },
    command::Command,
    errors::{is_full, unexpected_reply},
    scan::Search,
};
use super::{
    Action, Call, Expiry, Listed, Listing, Purpose, Record, Reply, Store, StoreError, Stored,
    address::AddressError, async_trait,
};
use crate::record::Glimpse;

/// Keeps records in Redis 6.2 or later, or in Valkey.
///
/// It connects on first use, with up to two connections to each server for each thread that uses
/// it, and a third where claims wait for replicas. Made from a pool, it opens them with the pool's
/// settings, and takes none from the pool. A pool or a tunnel hides the server's address, so there
/// each connection is replaced after 20 seconds, in case the host's name has moved. TCP keep-alive and
/// no-delay are always on.
#[derive(Clone)]
pub struct RedisStore {
    pub(super) client: Arc<Client>,
    /// The prefixes whose index it has served. A wrapper may keep the index in another store.
    indexes: Arc<RwLock<BTreeSet<String>>>,
}

impl RedisStore {
    fn new(via: Via, replicas: Option<u32>) -> Self {
        Self { client: Arc::new(Client::new(Source::new(via, replicas))), indexes: Arc::default() }
    }

    fn source(&self) -> &Source {
        &self.client.topology.source
    }

    /// A store on the server at `address`: a URL (`redis://user:password@host:6379/0`, or
    /// `rediss://` for TLS) or a StackExchange.Redis connection string
    /// (`host:6380,password=...,ssl=True`). With `serviceName=`, the hosts are Sentinels.
    /// A Cluster is detected. `user`, `password`, `defaultDatabase`, `ssl`, `sslHost`, `proxy` and
    /// `tunnel` act as in .NET, and `$SET=…` for a command that the store needs is an error.
    ///
    /// # Errors
    /// If the address is malformed, has an unknown option, or needs a cargo feature that is off.
    pub fn from_url(address: &str) -> Result<Self, AddressError> {
        let dialler = Dialler { address: address::parse(address)?, passwords: None };
        Ok(Self::new(Via::Address(Box::new(dialler)), None))
    }

    /// A store on the server that the service's own pool connects to.
    pub fn from_pool(pool: deadpool_redis::Pool) -> Self {
        Self::new(Via::Pool(pool), None)
    }

    /// A store on the primary that the pool's Sentinels name. It follows a failover.
    #[cfg(feature = "sentinel")]
    pub fn from_sentinel_pool(pool: deadpool_redis::sentinel::Pool) -> Self {
        Self::new(Via::SentinelPool(pool), None)
    }

    /// A store on the Cluster that the service's own pool connects to.
    #[cfg(feature = "cluster")]
    pub fn from_cluster_pool(pool: deadpool_redis::cluster::Pool) -> Self {
        Self::new(Via::ClusterPool(pool), None)
    }

    /// Runs all work only once `count` replicas have its claim. With 0, nothing waits.
    ///
    /// A failover then cannot forget that the work began. It costs a round trip and the
    /// replicas' lag, and new keys get `store-unavailable` while too few replicas answer.
    ///
    /// Default: only work under `hold`, tasks and signals wait, for one replica.
    ///
    /// | | By default | With `count` above 0 |
    /// |---|---|---|
    /// | What waits | The claim of work under `hold`, a signal, and a task's submit, claim and end | Every claim, renewal and step |
    /// | A replica lags by more than 500 ms | 503, until it catches up or the primary drops it | 503, if too few others answer |
    /// | No replica is connected, or it is making its first copy | Served | 503 |
    /// | The server lacks or forbids `WAIT` | Served | `not-configured` |
    /// | It does not answer `INFO` | Served | It waits |
    ///
    /// A managed server may list a placeholder replica, such as `ip=0.0.0.0,port=0`, whether or not it
    /// has one. By default the first claim then waits to find out. A replica that answers is waited for
    /// until it has been silent for a minute. If none does, the log warns, and the server counts as having
    /// none, also for tasks. Claims then try again every 30 seconds, which costs them 500 ms.
    ///
    /// In a planned Sentinel failover, the old primary takes writes for about ten more seconds, and they
    /// are lost. The store asks the Sentinels at least every 500 ms while it has work.
    #[must_use]
    pub fn wait_for_replicas(self, count: u32) -> Self {
        Self::new(self.source().via.clone(), Some(count))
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
        let via = match self.source().via.clone() {
            Via::Address(old) => {
                Via::Address(Box::new(Dialler { passwords: Some(passwords), ..*old }))
            }
            _ => Via::Nowhere("`password_from` needs a store from `RedisStore::from_url`"),
        };
        Self::new(via, self.source().replicas)
    }

    /// Whether one script can write a record and its entry in the index.
    fn can_file(&self, prefix: &str) -> bool {
        self.indexes.read().contains(prefix) && self.client.is_one_keyspace(prefix)
    }

    fn note_index(&self, prefix: &str) {
        if !self.indexes.read().contains(prefix) {
            self.indexes.write().insert(prefix.into());
        }
    }

    /// Sends a call in its usual form, and in another where Redis refuses that one. Also tells whether
    /// the call's filing was made.
    async fn send(&self, call: &Call<'_>) -> (Result<Value, StoreError>, bool) {
        let filing = call.filing.filter(|_| self.can_file(call.id.prefix()));
        let command = match filing {
            Some(&filing) => Command::of(call).filing(filing),
            None => Command::of(call),
        };
        match self.client.send(call, command).await {
            Ok(reply) => {
                let is_filed = filing.is_some() && reply == Value::Int(1);
                (Ok(reply), is_filed)
            }
            Err(error) => (Box::pin(self.send_again(call, error, filing.is_some())).await, false),
        }
    }

    async fn send_again(
        &self,
        call: &Call<'_>,
        mut error: StoreError,
        had_filing: bool,
    ) -> Result<Value, StoreError> {
        // The index may be all that was refused. The record's write is safe to repeat.
        if had_filing && error.is_out_of_reach() {
            match self.client.send(call, Command::of(call)).await {
                Ok(reply) => return Ok(reply),
                Err(again) => error = again.perhaps_applied(),
            }
        }
        if is_full(&error) && call.may_pass_memory_limit() {
            return self.client.send(call, Command::past_memory_limit(call)).await;
        }
        Err(error)
    }

    /// For a claim whose first `reply` does not settle it.
    async fn look_again(
        &self,
        call: &Call<'_>,
        claim: &Record,
        reply: Result<Value, StoreError>,
    ) -> Result<Option<Stored>, StoreError> {
        if let Err(error) = reply {
            return Stored::despite(error, self.read(call).await?, claim);
        }
        let again = self.client.send(call, Command::of(call).without_shortcut());
        stored(second_round(call, again).await?)
    }

    /// Reads the record that `call` is about.
    pub(super) async fn read(&self, call: &Call<'_>) -> Result<Option<Stored>, StoreError> {
        let call = &reading(call);
        stored(self.client.send(call, Command::of(call)).await?)
    }
}

/// A read on behalf of `call`, within its time.
pub(super) fn reading<'a>(call: &Call<'a>) -> Call<'a> {
    Call { action: Action::Get, purpose: Purpose::Other, ..*call }
}

/// The rest of a claim that has met a record, so that its key is in use even if time runs out.
/// That record may be its own, from a try whose reply was lost.
async fn second_round<T>(
    call: &Call<'_>,
    round: impl Future<Output = Result<T, StoreError>>,
) -> Result<T, StoreError> {
    let late = |_| StoreError::late(call.terms.limit);
    let ended = timeout_at(call.deadline, round).await.map_err(late).flatten();
    ended.map_err(|error| error.in_use().perhaps_applied())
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

/// A claim without an expiry has no lease to read.
pub(super) fn with_expiry(
    left: i64,
    decode: impl FnOnce(Duration) -> Result<Stored, StoreError>,
) -> Result<Stored, StoreError> {
    let mut stored = decode(Duration::from_millis(left.try_into().unwrap_or(0)))?;
    if left < 0 {
        if stored.record.response().is_none() {
            return Err(StoreError::unreadable(
                "the record's expiry was removed: `forget` the key",
            ));
        }
        stored.expiry = Expiry::NotRead;
    }
    Ok(stored)
}

pub(super) fn changed(reply: Value) -> bool {
    matches!(reply, Value::Int(1))
}

fn stored(reply: Value) -> Result<Option<Stored>, StoreError> {
    value_and_expiry(reply)?
        .map(|(value, left)| with_expiry(left, |time| Stored::decode(value, time)))
        .transpose()
}

#[async_trait]
impl Store for RedisStore {
    async fn call(&self, call: Call<'_>) -> Result<Reply, StoreError> {
        if call.purpose == Purpose::Probe {
            Box::pin(primaries::check_probe(&self.client, &call)).await?;
        }
        let (reply, is_filed) = self.send(&call).await;
        let is_unsettled = match &reply {
            // Only a script can tell how much is left of its lease.
            Ok(Value::BulkString(found)) => !Glimpse::says_finished(found),
            reply => reply.as_ref().is_err_and(|error| error.may_lose()),
        };
        let reply = match call.action {
            Action::Insert(claim, _) if is_unsettled => {
                Reply::found(Box::pin(self.look_again(&call, claim, reply)).await?)
            }
            Action::Insert(..) | Action::Get => Reply::found(stored(reply?)?),
            Action::Index(_) => {
                let indexed = index::reply(reply?)?;
                self.note_index(call.id.prefix());
                Reply::indexed(indexed)
            }
            Action::Replace(..) | Action::Delete(_) => Reply::changed(changed(reply?)),
        };
        Ok(Reply { is_filed, ..reply })
    }

    async fn ping(&self) -> Result<(), StoreError> {
        self.client.ping().await
    }

    fn list<'a>(&'a self, listing: &'a Listing) -> Listed<'a> {
        let last = listing.head_bytes() - 1;
        let head =
            Box::new(move |name: &str, _| redis::cmd("GETRANGE").arg(name).arg(0).arg(last).take());
        let stem = format!("{}:", listing.prefix());
        scan::list(&self.client, listing, Search { stem, head, pick: Listing::pick })
    }
}

impl fmt::Debug for RedisStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let replicas = self.source().replicas;
        f.debug_struct("RedisStore").field("replicas", &replicas).finish_non_exhaustive()
    }
}
