//! What a server says of itself in `INFO`: whether it may evict, and whether it has a replica.
//!
//! Each connection keeps its own answer, so the server behind a new one is asked before its first
//! claim. Only claims ask, so an idle service does not.

use std::{
    collections::HashMap,
    pin::pin,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use deadpool_redis::redis::{self, Cmd, ErrorKind, Pipeline, RedisResult, Value};
use futures::{
    FutureExt,
    future::{BoxFuture, Shared, join_all, select, select_ok},
};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};

use super::{
    address::Host,
    endpoint::Endpoint,
    errors::{is_passing, unsent},
    layout::Layout,
    router::{Router, slot_of},
    scan,
    source::{HANDSHAKE_LIMIT, Source},
    wire::{Toward, Wire},
};
use crate::store::{RecordId, StoreError, within};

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

/// The default is what is assumed of a server that does not tell.
#[derive(Clone, Default)]
pub(super) struct Facts {
    was_told: bool,
    is_cluster: bool,
    evicts_by: Option<Arc<str>>,
    /// Whether a replica is past its first copy, and so can acknowledge a write.
    pub has_replica: bool,
}

impl Facts {
    fn read(info: &str) -> Self {
        let field = |name| info.lines().find_map(|line| line.strip_prefix(name));
        let has_limit = field("maxmemory:") != Some("0");
        let sent = field("master_repl_offset:").and_then(|it| it.parse::<u64>().ok());
        let is_in_step = |line: &str| {
            line.starts_with("slave")
                && line.contains(",state=online,")
                && (!line.contains(",offset=0,") || sent.is_some_and(|it| it < FIRST_BYTES))
        };
        // A replica's refusal of the claim is what leads to the new primary.
        let is_primary = field("role:") != Some("slave");
        let policy = field("maxmemory_policy:").filter(|_| is_primary);
        Self {
            was_told: true,
            is_cluster: field("cluster_enabled:") == Some("1"),
            evicts_by: policy.filter(|it| has_limit && *it != "noeviction").map(Arc::from),
            has_replica: is_primary && info.lines().any(is_in_step),
        }
    }

    /// Refuses new work if the server may evict, and the service has not accepted that.
    pub fn admit(&self, id: &RecordId) -> Result<(), StoreError> {
        match self.evicts_by.as_ref().filter(|_| !id.scope().allows_eviction) {
            Some(policy) => Err(StoreError::evicting(
                &format!("Redis with `maxmemory-policy {policy}`"),
                "set the policy to `noeviction`",
            )),
            None => Ok(()),
        }
    }
}

pub(super) struct Survey {
    source: Arc<Source>,
    host: Host,
    facts: Question<Facts>,
    /// A Cluster pool's connection leads to several primaries, each with an answer of its own.
    layout: Question<Arc<Layout>>,
    shards: Mutex<HashMap<String, Question<Facts>>>,
}

impl Survey {
    pub fn new(source: &Arc<Source>, host: &Host) -> Self {
        let (source, host, shards) = (source.clone(), host.clone(), Mutex::default());
        Self { source, host, facts: Question::new(), layout: Question::new(), shards }
    }

    /// About the server that `wire` leads to. It is ready at once if the answer is recent.
    pub async fn facts(&self, wire: &Wire, toward: Toward<'_>) -> RedisResult<Facts> {
        if wire.routes_by_itself() {
            return Box::pin(self.facts_of_shard(wire, toward)).await;
        }
        let ask = || ask_with_care(self.source.clone(), self.host.clone(), wire.clone()).boxed();
        self.facts.answer(ask, |facts| facts.was_told).await
    }

    async fn facts_of_shard(&self, wire: &Wire, toward: Toward<'_>) -> RedisResult<Facts> {
        let slot = match toward {
            Toward::Any => 0,
            Toward::Key(key) => slot_of(key),
            Toward::Slot(slot) => slot,
        };
        let ask = || layout(wire.clone(), self.host.clone()).boxed();
        let layout = self.layout.answer(ask, |_| true).await?;
        let shard = layout.shards.iter().find(|(slots, _)| slots.contains(&slot));
        let host = shard.map_or(&self.host, |(_, host)| host).to_string();
        let question = self.shards.lock().entry(host).or_insert_with(Question::new).clone();
        question.answer(|| info(wire.clone(), slot).boxed(), |facts| facts.was_told).await
    }

    /// Makes the next claim wait for a new answer.
    pub fn forget(&self) {
        self.facts.0.lock().known = None;
        self.shards.lock().clear();
    }
}

/// A recent answer, and the next one while it is on its way.
#[derive(Clone)]
struct Question<T>(Arc<Mutex<Answers<T>>>);

struct Answers<T> {
    known: Option<(T, Instant)>,
    next: Option<Shared<BoxFuture<'static, RedisResult<T>>>>,
}

impl<T: Clone + Send + Sync + 'static> Question<T> {
    fn new() -> Self {
        Self(Arc::new(Mutex::new(Answers { known: None, next: None })))
    }

    async fn answer(
        &self,
        ask: impl FnOnce() -> BoxFuture<'static, RedisResult<T>>,
        was_told: fn(&T) -> bool,
    ) -> RedisResult<T> {
        let next = {
            let Answers { known, next } = &mut *self.0.lock();
            let mut usable = None;
            if let Some((known, at)) = known {
                let (age, was_told) = (at.elapsed(), was_told(known));
                if age < if was_told { ASK_AFTER } else { ASK_THE_SILENT_AFTER } {
                    return Ok(known.clone());
                }
                usable = (age < TRUST_FOR || !was_told).then_some(known);
            }
            let next = next.get_or_insert_with(|| self.start(ask()));
            match usable {
                Some(known) => return Ok(known.clone()),
                None => next.clone(),
            }
        };
        next.await
    }

    /// It is a task of its own, so that no claim that gives up cancels it.
    fn start(
        &self,
        ask: BoxFuture<'static, RedisResult<T>>,
    ) -> Shared<BoxFuture<'static, RedisResult<T>>> {
        let question = self.clone();
        let answer = async move {
            let late = |_| (ErrorKind::Client, "the server did not answer in time").into();
            let answer = timeout(HANDSHAKE_LIMIT, ask).await.map_err(late).flatten();
            let mut answers = question.0.lock();
            answers.next = None;
            if let Ok(answer) = &answer {
                answers.known = Some((answer.clone(), Instant::now()));
            }
            answer
        };
        let answer = answer.boxed().shared();
        tokio::spawn(answer.clone());
        answer
    }
}

async fn send(wire: &Wire, command: Cmd, toward: Toward<'_>) -> RedisResult<Value> {
    let mut only = Pipeline::new();
    only.add_command(command);
    wire.send_all(only, toward).await?.pop().unwrap_or_default().extract_error()
}

/// Managed servers allow `INFO` where they forbid `CONFIG`.
async fn info(wire: Wire, slot: u16) -> RedisResult<Facts> {
    match send(&wire, redis::cmd("INFO"), Toward::Slot(slot)).await {
        Ok(reply) => Ok(Facts::read(&redis::from_redis_value::<String>(reply).unwrap_or_default())),
        Err(error) if is_passing(&error) => Err(error),
        Err(_) => Ok(Facts::default()),
    }
}

/// A proxy may close a connection over `INFO`, or never answer on it again. So the question gets a
/// connection of its own, unless the last one was answered.
async fn ask_with_care(source: Arc<Source>, host: Host, wire: Wire) -> RedisResult<Facts> {
    let spare = match source.tells.load(Relaxed) {
        true => None,
        false => within(SPARE_LIMIT, source.open(&host)).await.ok(),
    };
    let asked = async {
        match info(spare.as_ref().map_or(&wire, |it| &it.wire).clone(), 0).await {
            Err(error) if error.code().is_none() => wire.ping().await.map(|_| Facts::default()),
            answer => answer,
        }
    };
    // Silence is an answer only from a server that answers something else meanwhile.
    let ignored = async {
        sleep(PATIENCE).await;
        source.tells.store(false, Relaxed);
        wire.ping().await?;
        sleep(PATIENCE).await;
        Ok(Facts::default())
    };
    let (facts, _) = select(pin!(asked), pin!(ignored)).await.factor_first();
    source.tells.store(facts.as_ref().is_ok_and(|it| it.was_told), Relaxed);
    facts
}

/// A Cluster pool asks a random node, which may hang, so further tries follow.
async fn layout(wire: Wire, host: Host) -> RedisResult<Arc<Layout>> {
    let wire = &wire;
    let ask = |nth| {
        Box::pin(async move {
            sleep(PATIENCE / 4 * nth).await;
            send(wire, redis::cmd("CLUSTER").arg("SLOTS").take(), Toward::Any).await
        })
    };
    let (slots, _) = select_ok((0..12).map(ask)).await?;
    let unknown = |_| (ErrorKind::Client, "the Cluster did not tell its slots").into();
    Layout::of_cluster(&slots, &host).map(Arc::new).map_err(unknown)
}

/// The engine's ping needs only one shard to take its probe, which is a claim for no operation.
/// A primary that may evict fails every probe, and one that is down fails none.
pub(super) async fn check_probe(endpoint: &Endpoint, id: &RecordId) -> Result<(), StoreError> {
    let (router, limit) = (&endpoint.router(), id.scope().timeout / 4);
    let primaries = async {
        match &router.nodes().await?[..] {
            [only] if facts_at(router, &only.host, 0).await?.is_cluster => {
                scan::primaries(endpoint, id.prefix()).await
            }
            nodes => Ok(nodes.iter().map(|node| (node.host.clone(), 0)).collect()),
        }
    };
    let primaries = within(limit, primaries).await.unwrap_or_default();
    let mut all = Vec::new();
    for (host, slot) in &primaries {
        all.push(within(limit, facts_at(router, host, *slot)));
    }
    join_all(all).await.iter().flatten().try_for_each(|facts| facts.admit(id))
}

async fn facts_at(router: &Router, host: &Host, slot: u16) -> Result<Facts, StoreError> {
    let session = router.node_at(host).general.link.session().await?;
    session.survey.facts(session.wire(), Toward::Slot(slot)).await.map_err(unsent)
}
