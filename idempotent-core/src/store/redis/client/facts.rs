//! What a server says of itself in `INFO`: whether it may evict or forget, and whether it has a replica.
//!
//! Each connection keeps its own answer, so the server behind a new one is asked before its first
//! claim.

use std::{
    pin::pin,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use deadpool_redis::redis::{self, RedisResult};
use futures::{
    FutureExt,
    future::{select, select_ok},
};
use tokio::time::{Instant, sleep};

use super::{
    address::Host,
    connection::{Connection, Toward},
    layout::{Layout, ask_for_slots, slot_of},
    placeholder::Placeholder,
    recent::{Ages, Recent},
    source::Source,
};
use crate::store::{
    Call, Purpose, StoreError,
    redis::errors::{failed, is_passing},
    within,
};

/// An older answer is renewed in the background.
const ASK_AFTER: Duration = Duration::from_secs(2);
/// With an older answer, a claim waits for the next.
const TRUST_FOR: Duration = Duration::from_secs(5);
/// For a server that does not tell. No claim waits for it again.
const ASK_THE_SILENT_AFTER: Duration = Duration::from_secs(30);
/// How long a question may go unanswered before something else is tried.
const PATIENCE: Duration = Duration::from_millis(250);
/// A server that takes no second connection within this is asked on the first.
const SPARE_LIMIT: Duration = Duration::from_secs(1);

/// A replica that is loading its copy is `online` at offset 0. So is one that is in step with a
/// primary that has only just begun to replicate, and has sent less than this.
const FIRST_BYTES: u64 = 4096;

/// The subject on a connection that is no Cluster pool's.
const ONE_SERVER: &str = "server";

/// The default is what is assumed of a server that does not tell.
#[derive(Clone, Default)]
pub(crate) struct Facts {
    pub was_told: bool,
    pub is_cluster: bool,
    evicts_by: Option<Arc<str>>,
    /// Whether it is a primary with no append-only file.
    is_only_in_memory: bool,
    replica: Replica,
}

/// The best of a primary's replicas.
#[derive(Clone, Default)]
enum Replica {
    #[default]
    Untold,
    None,
    /// It is making its first copy, and so cannot acknowledge a write.
    Syncing,
    Placeholder(Arc<Placeholder>),
    InStep,
}

impl Facts {
    fn read(info: &str, source: &Source, host: &Host) -> Self {
        let field = |name| info.lines().find_map(|line| line.strip_prefix(name));
        let has_limit = field("maxmemory:") != Some("0");
        let sent = field("master_repl_offset:").and_then(|it| it.parse::<u64>().ok());
        let is_online = |line: &str| line.contains(",state=online,");
        let has_copy =
            |line: &str| !line.contains(",offset=0,") || sent.is_some_and(|it| it < FIRST_BYTES);
        let has_address = |line: &str| !line.contains("ip=0.0.0.0,") && !line.contains(",port=0,");
        // A replica's refusal of the claim is what leads to the new primary.
        let is_primary = field("role:") != Some("slave");
        let policy = field("maxmemory_policy:").filter(|_| is_primary);
        let listed = || info.lines().filter(|it| it.starts_with("slave") && it.contains(",state="));
        let is_made_up = listed().any(|it| is_online(it) && !has_address(it));
        let replica = match field("connected_slaves:") {
            _ if !is_primary => Replica::Untold,
            _ if listed().any(|it| is_online(it) && has_address(it) && has_copy(it)) => {
                Replica::InStep
            }
            Some("0") => Replica::None,
            None if !is_made_up => Replica::Untold,
            _ if is_made_up || listed().next().is_none() => {
                let run_id = field("run_id:").unwrap_or_default();
                Replica::Placeholder(source.placeholders.of(host, run_id))
            }
            _ => Replica::Syncing,
        };
        Self {
            was_told: true,
            is_cluster: field("cluster_enabled:") == Some("1"),
            evicts_by: policy.filter(|it| has_limit && *it != "noeviction").map(Arc::from),
            is_only_in_memory: is_primary && field("aof_enabled:") == Some("0"),
            replica,
        }
    }

    /// Whether a replica may acknowledge a write.
    pub fn has_replica(&self) -> bool {
        match &self.replica {
            Replica::InStep => true,
            Replica::Placeholder(it) => !it.is_absent(Instant::now()),
            Replica::Untold | Replica::None | Replica::Syncing => false,
        }
    }

    pub(super) fn placeholder(&self) -> Option<&Placeholder> {
        if let Replica::Placeholder(it) = &self.replica { Some(it) } else { None }
    }

    /// Whether it has neither an append-only file nor a replica.
    fn is_volatile(&self) -> bool {
        self.is_only_in_memory
            && matches!(self.replica, Replica::None | Replica::Placeholder(_))
            && !self.has_replica()
    }

    /// Refuses new work if the server may lose it, and the service has not accepted that.
    pub fn admit(&self, call: &Call<'_>) -> Result<(), StoreError> {
        match self.evicts_by.as_ref().filter(|_| call.needs_keeping()) {
            Some(policy) => Err(StoreError::evicting(
                &format!("Redis with `maxmemory-policy {policy}`"),
                "set the policy to `noeviction`",
            )),
            None if call.needs_durability() && self.is_volatile() => Err(StoreError::volatile()),
            None => Ok(()),
        }
    }
}

impl Ages for Facts {
    fn ages(&self) -> (Duration, Duration) {
        if self.was_told { (ASK_AFTER, TRUST_FOR) } else { (ASK_THE_SILENT_AFTER, Duration::MAX) }
    }
}

impl Ages for Arc<Layout> {
    fn ages(&self) -> (Duration, Duration) {
        (ASK_AFTER, TRUST_FOR)
    }
}

/// Whether a failover must not forget it: a claim for work that holds, or what a task rests on.
pub(super) fn must_last(call: &Call<'_>) -> bool {
    match call.purpose {
        Purpose::Claim => call.action.record().is_some_and(|(claim, _)| claim.hold),
        purpose => purpose.is_submit() || matches!(purpose, Purpose::Accept | Purpose::Finish),
    }
}

pub(super) struct Survey {
    source: Arc<Source>,
    host: Host,
    /// A Cluster pool's connection leads to several primaries, each with an answer of its own.
    facts: Recent<Facts>,
    layout: Recent<Arc<Layout>>,
}

impl Survey {
    pub fn new(source: &Arc<Source>, host: &Host) -> Self {
        let (source, host) = (source.clone(), host.clone());
        Self { source, host, facts: Recent::new(), layout: Recent::new() }
    }

    /// What `call` needs to know, unless that takes a question.
    pub fn facts_for(&self, call: &Call<'_>) -> Option<Facts> {
        let is_needed = call.needs_keeping() || must_last(call);
        if is_needed { self.facts.fresh(ONE_SERVER) } else { Some(Facts::default()) }
    }

    /// About the server that `connection` leads to.
    pub async fn facts(&self, connection: &Connection, toward: Toward<'_>) -> RedisResult<Facts> {
        if !connection.routes_by_itself() {
            let ask = || ask_with_care(self.source.clone(), self.host.clone(), connection.clone());
            return self.facts.get(ONE_SERVER, ask).await;
        }
        let slot = match toward {
            Toward::Any => 0,
            Toward::Key(key) => slot_of(key),
            Toward::Slot(slot) => slot,
        };
        let ask = || layout(connection.clone(), self.host.clone());
        let layout = self.layout.get("slots", ask).await?;
        let owner = layout.owner(|| slot);
        let ask = || info(self.source.clone(), owner.clone(), connection.clone(), slot);
        self.facts.get(&owner.to_string(), ask).await
    }

    pub fn forget(&self) {
        self.facts.forget();
    }
}

/// Managed servers allow `INFO` where they forbid `CONFIG`.
async fn info(
    source: Arc<Source>,
    host: Host,
    connection: Connection,
    slot: u16,
) -> RedisResult<Facts> {
    match connection.ask(&redis::cmd("INFO"), Toward::Slot(slot)).await {
        Ok(reply) => {
            let info = redis::from_redis_value::<String>(reply).unwrap_or_default();
            Ok(Facts::read(&info, &source, &host))
        }
        Err(error) if is_passing(&error) => Err(error),
        Err(_) => Ok(Facts::default()),
    }
}

/// A proxy may close a connection over `INFO`, or never answer on it again. So the question gets a
/// connection of its own, unless the last one was answered.
async fn ask_with_care(
    source: Arc<Source>,
    host: Host,
    connection: Connection,
) -> RedisResult<Facts> {
    let spare = match source.tells.load(Relaxed) {
        true => None,
        false => within(SPARE_LIMIT, source.open(&host)).await.ok(),
    };
    let asked = async {
        match info(source.clone(), host, spare.unwrap_or_else(|| connection.clone()), 0).await {
            Err(error) if error.code().is_none() => {
                connection.ping().await.map(|_| Facts::default())
            }
            answer => answer,
        }
    };
    // Silence is an answer only from a server that answers something else meanwhile.
    let ignored = async {
        sleep(PATIENCE).await;
        source.tells.store(false, Relaxed);
        connection.ping().await?;
        sleep(PATIENCE).await;
        Ok(Facts::default())
    };
    let (facts, _) = select(pin!(asked), pin!(ignored)).await.factor_first();
    source.is_in_cluster.fetch_or(facts.as_ref().is_ok_and(|it| it.is_cluster), Relaxed);
    source.tells.store(facts.as_ref().is_ok_and(|it| it.was_told), Relaxed);
    facts
}

/// A Cluster pool asks a random node, which may hang, so further tries follow.
async fn layout(connection: Connection, host: Host) -> RedisResult<Arc<Layout>> {
    let connection = &connection;
    let ask = |nth| async move {
        sleep(PATIENCE / 4 * nth).await;
        ask_for_slots(connection).await
    };
    let (slots, _) = select_ok((0..12).map(ask).map(FutureExt::boxed)).await?;
    let unknown = |_| failed("the Cluster did not tell its slots");
    Layout::of_cluster(&slots, &host).map(Arc::new).map_err(unknown)
}
