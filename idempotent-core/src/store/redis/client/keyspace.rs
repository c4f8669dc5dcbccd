//! Whether one script can see all the keys at an address.
//!
//! A sharding proxy sends a script to its first key's shard, with no error, and `INFO` proves
//! nothing. So probe keys are written one by one, and a script must then see them all.

use std::time::Duration;

use deadpool_redis::redis::{Pipeline, RedisResult, Value};
use futures::FutureExt;
use uuid::Uuid;

use super::{
    connection::{Connection, Toward},
    recent::{Ages, Recent},
};
use crate::store::redis::errors::says;

const PROBES: usize = 32;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Keyspace {
    One,
    /// One address that refuses a script over several slots.
    Slots,
    /// A node that has only some of the slots.
    Cluster,
    /// A proxy that spreads keys in silence.
    Shards,
}

impl Ages for Keyspace {
    fn ages(&self) -> (Duration, Duration) {
        (Duration::from_secs(5), Duration::from_secs(10))
    }
}

impl Recent<Keyspace> {
    /// What the server has shown about names with this beginning.
    pub async fn verdict(&self, connection: &Connection, stem: &str) -> RedisResult<Keyspace> {
        let proved = self.get(stem, || probe(connection.clone(), names(stem))).await;
        // A server that takes no writes just now keeps its last verdict.
        proved.or_else(|error| self.last(stem).map(|it| it.0).ok_or(error))
    }

    /// Whether a prefix has lately shown to be one keyspace. It never waits.
    pub fn is_one(&self, connection: &Connection, prefix: &str) -> bool {
        let proved = self.get(prefix, || probe(connection.clone(), names(prefix)));
        matches!(proved.now_or_never(), Some(Ok(Keyspace::One)))
    }
}

fn names(stem: &str) -> Vec<String> {
    (0..PROBES).map(|_| format!("{stem}:probe-{}", Uuid::new_v4().simple())).collect()
}

/// Redis Enterprise puts `ERR` before it.
fn is_cross_slot(reply: &Value) -> bool {
    matches!(reply, Value::ServerError(error) if says(&error.clone().into(), "CROSSSLOT"))
}

async fn probe(connection: Connection, names: Vec<String>) -> RedisResult<Keyspace> {
    let send = |commands| connection.send_all(commands, Toward::Any);
    let (mut writes, mut check) = (Pipeline::new(), Pipeline::new());
    check.cmd("EVAL").arg("return redis.call('MGET', unpack(KEYS))").arg(PROBES).arg(&names);
    let mut deletes = Pipeline::new();
    for name in &names {
        writes.cmd("SET").arg(name).arg("probe").arg("PX").arg(10_000);
        deletes.cmd("DEL").arg(name);
    }
    // One at a time, because a proxy may have several connections to each shard.
    let mut replies = send(writes).await?;
    let seen = send(check).await?;
    send(deletes).await?;
    let sees_all = matches!(&seen[..], [Value::Array(all)] if !all.contains(&Value::Nil));
    replies.extend(seen);
    let error = |code: &str| {
        replies.iter().any(|it| matches!(it, Value::ServerError(error) if error.code() == code))
    };
    match () {
        () if error("MOVED") || error("ASK") => Ok(Keyspace::Cluster),
        () if replies.iter().any(is_cross_slot) => Ok(Keyspace::Slots),
        () => {
            Value::Array(replies).extract_error()?;
            Ok(if sees_all { Keyspace::One } else { Keyspace::Shards })
        }
    }
}

#[cfg(test)]
mod tests {
    use deadpool_redis::redis::parse_redis_value;

    #[test]
    fn a_script_over_several_slots_is_refused_in_two_spellings() {
        for (reply, is) in
            [("CROSSSLOT Keys", true), ("ERR CROSSSLOT Keys", true), ("ERR no", false)]
        {
            let reply = parse_redis_value(format!("-{reply}\r\n").as_bytes()).unwrap();
            assert_eq!(super::is_cross_slot(&reply), is, "{reply:?}");
        }
    }
}
