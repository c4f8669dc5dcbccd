//! The Lua that makes each call atomic. Bytes 2 to 13 of a record are its revision.

use std::sync::LazyLock;

use deadpool_redis::redis;

pub(crate) struct Script {
    pub source: &'static str,
    pub hash: String,
}

impl Script {
    pub fn new(source: &'static str) -> Self {
        Self { source, hash: redis::Script::new(source).get_hash().to_owned() }
    }
}

/// Gives nothing, or the record and its remaining time.
pub(super) static GET: LazyLock<Script> = LazyLock::new(|| {
    Script::new(
        "local v = redis.call('GET', KEYS[1])
         return v and {v, redis.call('PTTL', KEYS[1])}",
    )
});

/// Takes a record and an expiry. Gives 1 if it wrote, and otherwise what [`GET`] gives.
///
/// A repeat writes again, because `WAIT` covers only its own connection's writes.
pub(super) static INSERT: LazyLock<Script> = LazyLock::new(|| {
    Script::new(
        "local v = redis.call('GET', KEYS[1])
         if v and v ~= ARGV[1] then return {v, redis.call('PTTL', KEYS[1])} end
         redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])
         return 1",
    )
});

/// Takes the expected revision, then a record and an expiry, or nothing to delete. Gives 1 or 0.
pub(super) static SWAP: LazyLock<Script> = LazyLock::new(|| {
    Script::new(
        "local v, e = redis.call('GET', KEYS[1]), ARGV[1]
         if not v then return 0 end
         local r = string.sub(v, 2, 13)
         if r ~= e and v ~= ARGV[2] and (#r < 12 or string.sub(r, 1, 8) ~= string.sub(e, 1, 8)
           or struct.unpack('>I4', r, 9) > struct.unpack('>I4', e, 9)) then return 0 end
         if not ARGV[2] then return redis.call('DEL', KEYS[1]) end
         redis.call('SET', KEYS[1], ARGV[2], 'PX', ARGV[3])
         return 1",
    )
});
