//! Finds out which server has which keys: by asking the Sentinels, a Cluster, or each host.

use std::{
    collections::HashMap,
    hash::{BuildHasher, RandomState},
    ops::RangeInclusive,
    time::Duration,
};

use deadpool_redis::redis::{self, Pipeline, RedisResult, Value};
use futures::{StreamExt, stream::FuturesUnordered};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout_at};

use super::{
    address::Host,
    connection::{Connection, Toward},
    dial::Dialler,
};
use crate::store::{
    StoreError,
    redis::errors::{unexpected_reply, unsent},
    within,
};

/// How long the other servers have, once one has answered.
const GRACE: Duration = Duration::from_millis(100);
/// How long the only node in the address has, before the rest of its Cluster is asked.
const PATIENCE: Duration = Duration::from_secs(1);

/// What a Cluster that prefers host names calls a node that has none.
pub(super) const UNNAMED: &str = "?";

const ALL_SLOTS: RangeInclusive<u16> = 0..=16383;

pub(crate) struct Layout {
    /// Each primary's slots, in order, and never empty. Outside a Cluster, one primary has them all.
    pub shards: Vec<(RangeInclusive<u16>, Host)>,
    /// The Sentinels' count of failovers.
    pub epoch: u64,
    pub is_cluster: bool,
    /// Every known node of the Cluster, replicas too.
    nodes: Vec<Host>,
}

impl Layout {
    pub fn one(host: Host) -> Self {
        Self { shards: vec![(ALL_SLOTS, host)], epoch: 0, is_cluster: false, nodes: Vec::new() }
    }

    /// The primary of a slot, which is worked out only if there is a choice.
    pub fn owner(&self, slot: impl FnOnce() -> u16) -> &Host {
        let last = self.shards.len() - 1;
        let slot = if last == 0 { 0 } else { slot() };
        &self.shards[self.shards.partition_point(|(slots, _)| *slots.end() < slot).min(last)].1
    }

    /// Each primary once, with one of its slots.
    pub fn primaries(&self) -> Vec<(&Host, u16)> {
        let mut all =
            Vec::from_iter(self.shards.iter().map(|(slots, host)| (host, *slots.start())));
        all.sort_by_cached_key(|(host, _)| host.to_string());
        all.dedup_by_key(|(host, _)| *host);
        all
    }

    /// Reads the reply to `CLUSTER SLOTS`.
    pub fn of_cluster(reply: &Value, asked: &Host) -> Result<Self, StoreError> {
        let (mut shards, mut nodes) = (Vec::new(), Vec::new());
        for row in reply.as_sequence().ok_or_else(unexpected_reply)? {
            let Some([Value::Int(first), Value::Int(last), primary, replicas @ ..]) =
                row.as_sequence()
            else {
                return Err(unexpected_reply());
            };
            let primary = node_in_slots(primary, asked).ok_or_else(|| {
                StoreError::misconfigured(
                    "a Cluster node has no address: give it a `cluster-announce-hostname`",
                )
            })?;
            nodes.extend(replicas.iter().filter_map(|it| node_in_slots(it, asked)));
            nodes.push(primary.clone());
            let slot = |it: &i64| u16::try_from(*it).map_err(|_| unexpected_reply());
            shards.push((slot(first)?..=slot(last)?, primary));
        }
        shards.sort_by_key(|(slots, _)| *slots.start());
        match shards.is_empty() {
            true => Err(StoreError::unavailable("the Cluster has no slots")),
            false => Ok(Self { shards, epoch: 0, is_cluster: true, nodes }),
        }
    }
}

fn node_in_slots(node: &Value, asked: &Host) -> Option<Host> {
    let [name, Value::Int(port), rest @ ..] = node.as_sequence()? else { return None };
    let mut name: String = redis::from_redis_value_ref(name).unwrap_or_default();
    if name == UNNAMED {
        let details = redis::from_redis_value_ref::<HashMap<String, String>>(rest.get(1)?);
        name = details.ok()?.remove("ip")?;
    }
    Some(host_beside(asked, &name, (*port).try_into().ok()?))
}

/// A node with an empty name is on the host that was asked.
pub(super) fn host_beside(asked: &Host, name: &str, port: u16) -> Host {
    match (asked, name) {
        (Host::Tcp(own, _), "") => Host::Tcp(own.clone(), port),
        _ => Host::Tcp(name.trim_matches(['[', ']']).to_owned(), port),
    }
}

pub(super) fn slot_of(key: &[u8]) -> u16 {
    let rest = memchr::memchr(b'{', key).map(|open| &key[open + 1..]);
    let tag = rest.and_then(|rest| Some(&rest[..memchr::memchr(b'}', rest)?]));
    let hashed = tag.filter(|tag| !tag.is_empty()).unwrap_or(key);
    crc16::State::<crc16::XMODEM>::calculate(hashed) % 16384
}

pub(crate) async fn ask_for_slots(connection: &Connection) -> RedisResult<Value> {
    connection.ask(redis::cmd("CLUSTER").arg("SLOTS"), Toward::Any).await
}

pub(super) async fn role_of(connection: &Connection) -> RedisResult<String> {
    let reply = connection.ask(&redis::cmd("ROLE"), Toward::Any).await?;
    let role = reply.as_sequence().and_then(<[Value]>::first);
    Ok(role.and_then(|it| redis::from_redis_value_ref(it).ok()).unwrap_or_default())
}

async fn told_by(dialler: &Dialler, host: &Host) -> Result<Layout, StoreError> {
    let slots = ask_for_slots(&dialler.server(host).await?).await;
    Layout::of_cluster(&slots.map_err(unsent)?, host)
}

/// The first answer, and those that come soon after it. Fails only if all do, and then rather
/// with an error that names a fix.
async fn answers<T>(
    asked: impl IntoIterator<Item = impl Future<Output = Result<T, StoreError>>>,
    grace: Duration,
) -> Result<Vec<T>, StoreError> {
    let mut asked = FuturesUnordered::from_iter(asked);
    let mut failure = StoreError::unavailable("none of the Redis servers is a primary");
    while let Some(answer) = asked.next().await {
        match answer {
            Ok(first) => {
                let (mut all, deadline) = (vec![first], Instant::now() + grace);
                while let Ok(Some(next)) = timeout_at(deadline, asked.next()).await {
                    all.extend(next.ok());
                }
                return Ok(all);
            }
            Err(error) if failure.code() != crate::RefusalCode::NotConfigured => failure = error,
            Err(_) => {}
        }
    }
    Err(failure)
}

/// Asks one known node after another until any answers, so that one that hangs costs little.
pub(super) async fn of_cluster(
    dialler: &Dialler,
    known: Option<&Layout>,
) -> Result<Layout, StoreError> {
    let known = known.into_iter().flat_map(|it| &it.nodes);
    let (mut hosts, random) =
        (Vec::from_iter(known.chain(&dialler.address.hosts)), RandomState::new());
    hosts.sort_by_cached_key(|host| random.hash_one(host.to_string()));
    hosts.dedup();
    let ask = |(nth, host)| async move {
        sleep(GRACE / 2 * nth).await;
        told_by(dialler, host).await
    };
    let asked = Vec::from_iter((0..).zip(hosts).map(ask));
    answers(asked, Duration::ZERO).await?.pop().ok_or_else(unexpected_reply)
}

/// For a Cluster's node that has had every key so far. Its name in the address may be the only one
/// that works from here, so the others are noted, and asked only once it fails.
pub(super) async fn of_named_node(
    dialler: &Dialler,
    named: &Host,
    known: Option<&Layout>,
) -> Result<Layout, StoreError> {
    let knows_others = known.is_some_and(|it| it.nodes.len() > 1);
    let told = told_by(dialler, named);
    match if knows_others { within(PATIENCE, told).await } else { told.await } {
        Ok(Layout { nodes, .. }) => Ok(Layout { nodes, ..Layout::one(named.clone()) }),
        Err(_) if knows_others => of_cluster(dialler, known).await,
        Err(_) => Ok(Layout::one(named.clone())),
    }
}

/// Several hosts may be a Cluster's nodes, a primary with its replicas, or proxies.
pub(super) async fn of_hosts(
    dialler: &Dialler,
    known: Option<&Layout>,
) -> Result<Layout, StoreError> {
    let are_proxies = dialler.address.are_proxies;
    let ask = |host| async move {
        let connection = dialler.server(host).await?;
        if are_proxies {
            return Ok(Layout::one(host.clone()));
        }
        if let Ok(slots) = ask_for_slots(&connection).await {
            return Layout::of_cluster(&slots, host);
        }
        match &*role_of(&connection).await.map_err(unsent)? {
            "master" => Ok(Layout::one(host.clone())),
            "sentinel" => {
                Err(StoreError::misconfigured("the Redis hosts are Sentinels: add `serviceName`"))
            }
            _ => Err(StoreError::unavailable("none of the Redis servers is a primary")),
        }
    };
    let mut found = answers(Vec::from_iter(dialler.address.hosts.iter().map(ask)), GRACE).await?;
    let still_in_use = found.iter().position(|it| known.is_some_and(|old| old.shards == it.shards));
    match found.iter().position(|it| it.is_cluster).or(still_in_use) {
        Some(at) => Ok(found.swap_remove(at)),
        None if found.len() == 1 || are_proxies => Ok(found.swap_remove(0)),
        None => Err(StoreError::misconfigured(
            "the Redis address names several primaries: name only one, \
             or add `proxy=Twemproxy` or `proxy=Envoyproxy` if they are proxies",
        )),
    }
}

/// One thread's connections to the Sentinels.
#[derive(Default)]
pub(super) struct Sentinels(Mutex<HashMap<String, Connection>>);

impl Sentinels {
    /// The primary, by the Sentinel that has seen the most failovers.
    pub async fn primary(&self, dialler: &Dialler) -> Result<Layout, StoreError> {
        let ask = |host| self.ask(dialler, host);
        let all = answers(Vec::from_iter(dialler.address.hosts.iter().map(ask)), GRACE).await?;
        all.into_iter().max_by_key(|layout| layout.epoch).ok_or_else(unexpected_reply)
    }

    async fn ask(&self, dialler: &Dialler, host: &Host) -> Result<Layout, StoreError> {
        let (service, login) = dialler.address.sentinel.as_ref().ok_or_else(unexpected_reply)?;
        // It goes back only once it has answered.
        let kept = self.0.lock().remove(&host.to_string());
        let connection = match kept {
            Some(connection) => connection,
            None => dialler.sentinel(host, login).await?,
        };
        // During a failover only the second command names the new primary.
        let mut both = Pipeline::new();
        both.cmd("SENTINEL").arg("MASTER").arg(service);
        both.cmd("SENTINEL").arg("GET-MASTER-ADDR-BY-NAME").arg(service);
        let replies = connection.send_all(both, Toward::Any).await.map_err(unsent)?;
        self.0.lock().insert(host.to_string(), connection);

        let [details, place] = <[Value; 2]>::try_from(replies).map_err(|_| unexpected_reply())?;
        let place = redis::from_redis_value::<Option<(String, u16)>>(
            place.extract_error().map_err(unsent)?,
        );
        let (name, port) = place.map_err(|_| unexpected_reply())?.ok_or_else(|| {
            StoreError::misconfigured("the Sentinels do not know this `serviceName`: check it")
        })?;
        let details: HashMap<String, String> = redis::from_redis_value(details).unwrap_or_default();
        let epoch = details.get("config-epoch").and_then(|it| it.parse().ok()).unwrap_or(0);
        Ok(Layout { epoch, ..Layout::one(Host::Tcp(name, port)) })
    }
}
