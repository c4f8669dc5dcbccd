//! Records in the entries of an ASP.NET Core idempotency filter.

mod entry;
mod json;

use std::{
    sync::LazyLock,
    time::{Duration, SystemTime},
};

use deadpool_redis::redis::Value;
use uuid::Uuid;

use super::{
    Action, Call, Listed, Listing, Record, Reply, Revision, Store, StoreError, Stored, Wanted,
    async_trait,
    redis::{
        changed,
        command::Command,
        millis,
        primaries::check_probe,
        reading,
        scan::{self, Search},
        scripts::{DELETE, Script},
        value_and_expiry, with_expiry,
    },
};
use crate::{AddressError, RedisStore, Refusal, RefusalCode};

/// .NET counts ticks of 100 ns from the year 1.
const UNIX_EPOCH_TICKS: u128 = 621_355_968_000_000_000;

/// Gives `data` and its remaining time. If there is none, it takes `data`, an expiry and `absexp`,
/// writes that and gives 1. A repeated write writes again, because `WAIT` covers only its own
/// connection's writes.
static FIND: LazyLock<Script> = LazyLock::new(|| {
    Script::new(
        "local v = redis.call('HGET', KEYS[1], 'data')
         if v and v ~= ARGV[1] then return {v, redis.call('PTTL', KEYS[1])} end
         if not ARGV[1] then return false end
         redis.call('HSET', KEYS[1], 'absexp', ARGV[3], 'sldexp', -1, 'data', ARGV[1])
         redis.call('PEXPIRE', KEYS[1], ARGV[2])
         return 1",
    )
});

/// Takes the `data` that was read, then the new one with an expiry and `absexp`, or nothing to
/// delete. C# writes without a lock, so only `data` itself shows that the entry is still ours.
static SWAP: LazyLock<Script> = LazyLock::new(|| {
    Script::new(
        "local v = redis.call('HGET', KEYS[1], 'data')
         if v ~= ARGV[1] and v ~= ARGV[2] then return 0 end
         if not ARGV[2] then return redis.call('DEL', KEYS[1]) end
         redis.call('HSET', KEYS[1], 'absexp', ARGV[4], 'sldexp', -1, 'data', ARGV[2])
         redis.call('PEXPIRE', KEYS[1], ARGV[3])
         return 1",
    )
});

/// Gives the first 96 characters of our part of `data`: the scope and the head of the record.
static HEAD: LazyLock<Script> = LazyLock::new(|| {
    Script::new(
        r#"local v = redis.pcall('HGET', KEYS[1], 'data')
         if type(v) ~= 'string' then return false end
         local at = string.match(v, '^idempotent:()') or string.match(v, '"Idempotent":"()[^"]*"}$')
         return at and string.sub(v, at, at + 95) or false"#,
    )
});

/// Reads and writes the entries of the common ASP.NET Core idempotency filter, so that a retry
/// may start on one service and land on the other.
///
/// Keys must be GUIDs, one key has one entry on all routes, and `business_key` is refused. An
/// entry that C# wrote has no fingerprint or caller, so it replays to anyone with its key.
#[derive(Clone, Debug)]
#[must_use]
pub struct AspNetRedisStore {
    redis: RedisStore,
    instance_name: String,
    key_prefix: String,
    camel_case: bool,
}

struct Entry {
    data: Vec<u8>,
    /// The scope that a rewrite must have.
    scope: entry::Scope,
    stored: Stored,
}

impl AspNetRedisStore {
    /// A store that reaches Redis as `redis` does.
    pub fn new(redis: RedisStore) -> Self {
        Self {
            redis,
            instance_name: String::new(),
            key_prefix: "Idempotence_".to_owned(),
            camel_case: false,
        }
    }

    /// A store on the server at `address`, which may be the C# service's connection string.
    ///
    /// # Errors
    /// As [`RedisStore::from_url`].
    pub fn from_url(address: &str) -> Result<Self, AddressError> {
        RedisStore::from_url(address).map(Self::new)
    }

    /// The C# service's `RedisCacheOptions.InstanceName`. Default: empty.
    pub fn instance_name(mut self, name: impl Into<String>) -> Self {
        self.instance_name = name.into();
        self
    }

    /// What the C# filter puts before the GUID. Default: `Idempotence_`.
    pub fn key_prefix(mut self, prefix: impl Into<String>) -> Self {
        self.key_prefix = prefix.into();
        self
    }

    /// Replays C#'s entries with camelCase members, like its first responses. Default: off.
    ///
    /// This is lossy: it also renames dictionary keys, and names that `[JsonPropertyName]` set.
    pub fn restore_camel_case(mut self, restore: bool) -> Self {
        self.camel_case = restore;
        self
    }

    fn stem(&self) -> String {
        format!("{}{}", self.instance_name, self.key_prefix)
    }

    /// A record that is known only by its name has the GUID in the place of its hash.
    fn entry_name(&self, &Call { id, terms, .. }: &Call<'_>) -> Result<String, Refusal> {
        match (id.guid(), id.key()) {
            _ if terms.encrypts => Err(Refusal::not_configured(
                "C# must be able to read its entries: remove `encrypt_with`, or use a `RedisStore`",
            )),
            (Some(guid), _) => Ok(self.stem() + guid),
            _ if id.is_only_a_name() => {
                Ok(format!("{}{}", self.stem(), Uuid::from_bytes(id.hash())))
            }
            (None, Some(_)) => {
                Err(Refusal::explained(RefusalCode::KeyInvalid, "The key must be a GUID."))
            }
            (None, None) => Err(Refusal::not_configured(
                "C#'s entries have no place for a `business_key`: \
                 remove it, or give this route an `Idempotency` on a `RedisStore`",
            )),
        }
    }

    async fn eval(
        &self,
        script: &'static Script,
        call: &Call<'_>,
        arguments: Vec<Vec<u8>>,
    ) -> Result<Value, StoreError> {
        let keys = vec![self.entry_name(call).map_err(StoreError::refusing)?];
        self.redis.client.send(call, Command::Script { script, keys, arguments }).await
    }

    /// Finds the record. If there is none, an insert writes its own.
    async fn find(&self, call: &Call<'_>) -> Result<Option<Entry>, StoreError> {
        let id = call.id;
        let arguments = match call.action {
            Action::Insert(record, keep) => entry_arguments(entry::scope(id), record, keep).into(),
            _ => Vec::new(),
        };
        let reply = self.eval(&FIND, call, arguments).await?;
        let Some((data, left)) = value_and_expiry(reply)? else {
            return Ok(None);
        };
        let stored = entry::decode(id, &data, self.camel_case);
        let scope =
            stored.as_ref().ok().and_then(|(_, scope)| *scope).filter(|_| id.is_only_a_name());
        let stored = with_expiry(left, |time| {
            Ok(Stored::new(stored.map_err(|error| error.expiring_in(time))?.0, time))
        })?;
        Ok(Some(Entry { data, scope: scope.unwrap_or_else(|| entry::scope(id)), stored }))
    }

    async fn read(&self, call: &Call<'_>) -> Result<Option<Stored>, StoreError> {
        let found = self.find(&reading(call)).await?;
        let is_ours = |it: &Entry| !entry::has_other_prefix(call.id, it.scope, &it.stored.record);
        Ok(found.filter(is_ours).map(|it| it.stored))
    }

    async fn claim(&self, call: &Call<'_>, claim: &Record) -> Result<Option<Stored>, StoreError> {
        check_probe(&self.redis.client, call).await?;
        match self.find(call).await {
            Err(error) if error.may_lose() => Stored::despite(error, self.read(call).await?, claim),
            found => Ok(found?.map(|it| it.stored)),
        }
    }

    async fn swap(&self, call: &Call<'_>, expected: Revision) -> Result<bool, StoreError> {
        // The entry may change between the two calls, by a late write of the same attempt.
        let new = call.action.record();
        loop {
            let is_expected = |it: &Entry| expected.covers(it.stored.record.revision);
            let Some(Entry { data, scope, .. }) = self.find(call).await?.filter(is_expected) else {
                return Ok(false);
            };
            let mut arguments = vec![data];
            arguments
                .extend(new.into_iter().flat_map(|(it, keep)| entry_arguments(scope, it, keep)));
            if changed(self.eval(&SWAP, call, arguments).await?) {
                return Ok(true);
            }
        }
    }
}

fn entry_arguments(scope: entry::Scope, record: &Record, keep: Duration) -> [Vec<u8>; 3] {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let ticks = UNIX_EPOCH_TICKS + now.saturating_add(keep).as_millis() * 10_000;
    [entry::encode(scope, record), millis(keep).to_string(), ticks.to_string()].map(Vec::from)
}

#[async_trait]
impl Store for AspNetRedisStore {
    async fn call(&self, call: Call<'_>) -> Result<Reply, StoreError> {
        Ok(match call.action {
            Action::Get => Reply::found(self.read(&call).await?),
            Action::Insert(claim, _) => Reply::found(self.claim(&call, claim).await?),
            Action::Replace(expected, ..) | Action::Delete(Some(expected)) => {
                Reply::changed(self.swap(&call, expected).await?)
            }
            // An entry's name cannot be told from a record's.
            Action::Index(_) => Reply::no_index(),
            Action::Delete(None) => {
                Reply::changed(changed(self.eval(&DELETE, &call, Vec::new()).await?))
            }
        })
    }

    async fn ping(&self) -> Result<(), StoreError> {
        self.redis.ping().await
    }

    fn list<'a>(&'a self, listing: &'a Listing) -> Listed<'a> {
        if listing.wanted == Wanted::Finished {
            return super::listing::cannot(
                "a finished entry in C#'s layout does not say which route it is for",
            );
        }
        let head =
            Box::new(|name: &str, is_first| HEAD.command(is_first, 96).arg(1).arg(name).take());
        let pick = |listing: &Listing, name: &str, head: &[u8]| {
            let guid = Uuid::try_parse(name.get(name.len().checked_sub(36)?..)?).ok()?;
            let head = entry::head(head)?;
            let head = head.get(..listing.head_bytes()).unwrap_or(&head);
            listing.wants(head).then(|| listing.id_of(guid.into_bytes()))
        };
        scan::list(&self.redis.client, listing, Search { stem: self.stem(), head, pick })
    }
}
