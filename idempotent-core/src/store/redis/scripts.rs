//! The Lua that makes each call atomic. Bytes 2 to 13 of a record are its revision, and
//! byte 14 is 3 once it is finished.

use std::sync::LazyLock;

use deadpool_redis::redis::{self, Cmd};

pub(crate) struct Script {
    source: String,
    hash: String,
}

impl Script {
    pub fn new(source: &str) -> Self {
        Self { source: source.into(), hash: redis::Script::new(source).get_hash().to_owned() }
    }

    /// The same script on one key, for a server that is full. Redis lets a script that has begun
    /// to write go on past `maxmemory`, so this one begins with a write that changes nothing.
    pub fn past_memory_limit(&self) -> Self {
        Self::new(&format!(
            "local left = redis.call('PTTL', KEYS[1])
             if left == -2 then redis.pcall('DEL', KEYS[1]) end
             if left > 0 then redis.pcall('PEXPIRE', KEYS[1], left) end
             {}",
            self.source
        ))
    }

    /// Its text, as a Lua function that is given its keys and arguments.
    pub fn as_function(&self, name: &str) -> String {
        format!("local function {name}(KEYS, ARGV) {} end", self.source)
    }

    /// The start of a command that runs it, with room for `bytes` more.
    pub fn command(&self, in_full: bool, bytes: usize) -> Cmd {
        let (name, script) = if in_full { ("EVAL", &self.source) } else { ("EVALSHA", &self.hash) };
        let mut command = Cmd::with_capacity(8 + bytes.min(8192) / 32, 64 + bytes);
        command.arg(name).arg(script);
        command
    }
}

/// Deletes its keys, whatever they hold.
pub(crate) static DELETE: LazyLock<Script> =
    LazyLock::new(|| Script::new("return math.min(1, redis.call('DEL', unpack(KEYS)))"));

pub(super) static CALL_PAST_LIMIT: LazyLock<Script> = LazyLock::new(|| CALLS.past_memory_limit());

/// Takes three arguments for each key: the expected revision, a record and an expiry. Gives an
/// array of replies, or for one key its reply alone.
///
/// | Revision | Record | Call | Reply |
/// |---|---|---|---|
/// | empty | empty | get | nothing, or the record with its remaining time |
/// | empty | given | insert | 1, a finished record, or another with its remaining time |
/// | given | given | replace | 1 or 0 |
/// | given | empty | delete | 1 or 0 |
///
/// A repeated write writes again, because `WAIT` covers only its own connection's writes.
///
/// One `MGET` reads every key. A key is read again if an earlier call has changed it, or if
/// `MGET` found nothing, which it also says of a value of another type.
pub(super) static CALLS: LazyLock<Script> = LazyLock::new(|| {
    Script::new(
        "local redis, sub, replies, changed = redis, string.sub, {}, {}
         local function call(key, old, expected, new, keep)
           if not old or changed[key] then
             if expected == '' and new ~= '' then
               local written = redis.pcall('SET', key, new, 'PX', keep, 'NX')
               if written and written.ok then return 1 end
             end
             old = redis.pcall('GET', key)
             if type(old) == 'table' then return old end
           end
           if expected == '' then
             if old and old ~= new then
               return new ~= '' and string.byte(old, 14) == 3 and old
                 or {old, redis.call('PTTL', key)}
             end
             if new == '' then return old end
           else
             if not old then return 0 end
             local found = sub(old, 2, 13)
             if #found < 12 or found ~= expected and old ~= new and (
               sub(found, 1, 8) ~= sub(expected, 1, 8)
               or struct.unpack('>I4', found, 9) > struct.unpack('>I4', expected, 9))
             then return 0 end
           end
           changed[key] = true
           if new == '' then return redis.pcall('DEL', key) end
           local written = redis.pcall('SET', key, new, 'PX', keep)
           return written.err and written or 1
         end
         local keys, args, olds = KEYS, ARGV, redis.call('MGET', unpack(KEYS))
         for i = 1, #keys do
           replies[i] = call(keys[i], olds[i], args[3 * i - 2], args[3 * i - 1], args[3 * i])
         end
         if #keys == 1 then return replies[1] end
         return replies",
    )
});
