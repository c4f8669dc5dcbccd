//! The index in one sorted set, `<prefix>:index`, so that every call on it has one key.
//!
//! All scores are 0, and members sort as text. An entry has two: `e`, the entry and its time, and
//! `d`, its list, its time and the rest of it. The set expires long after any record would.

use std::sync::LazyLock;

use deadpool_redis::redis::{self, Value};

use super::{
    errors::unexpected_reply,
    scripts::{CALLS, Script},
};
use crate::store::{
    StoreError,
    index::{Entry, Indexed, Op, PAGE},
};

/// The filings of one script pass it a table in `ARGV.shared`, and so read the time and set the
/// expiry only once.
pub(super) static INDEX: LazyLock<Script> = LazyLock::new(|| {
    Script::new(
        "local key, op, shared, found = KEYS[1], ARGV[1], ARGV.shared or {}, {}
         if not shared.now then
           local time = redis.call('TIME')
           shared.now = time[1] * 1000 + math.floor(time[2] / 1000)
         end
         local now = shared.now
         local function at(ms) return string.format('%014.0f', math.max(0, now + ms)) end
         local function range(from, before, most)
           return redis.call('ZRANGEBYLEX', key, '[' .. from, '(' .. before, 'LIMIT', 0, most)
         end
         local function move(entry, old, new)
           local e, d, rest = 'e' .. entry, 'd' .. entry:sub(1, 16), entry:sub(17)
           if new then redis.call('ZADD', key, 0, e .. new, 0, d .. new .. rest) end
           if old and old ~= new then redis.call('ZREM', key, e .. old, d .. old .. rest) end
         end
         if op == 'set' then
           local old = range('e' .. ARGV[2], 'e' .. ARGV[2] .. '~', 1)[1]
           move(ARGV[2], old and old:sub(66), ARGV[3] and at(ARGV[3]))
           if ARGV[3] and not shared.expires then
             shared.expires = redis.call('PEXPIRE', key, '700000000000')
           end
           return 1
         elseif op == 'count' then
           return redis.call('ZLEXCOUNT', key, '[d' .. ARGV[2], '(d' .. ARGV[2] .. at(1))
         elseif op == 'read' then
           for i, it in ipairs(range('e' .. ARGV[2], 'e' .. ARGV[2]:sub(1, 16) .. '~', ARGV[3])) do
             found[i] = {it:sub(2, 65), it:sub(66) - now}
           end
           return found
         end
         for i = 2, #ARGV, 3 do
           for _, it in ipairs(range('d' .. ARGV[i], 'd' .. ARGV[i] .. at(1), ARGV[i + 1])) do
             local entry = ARGV[i] .. it:sub(32)
             move(entry, it:sub(18, 31), at(ARGV[i + 2]))
             found[#found + 1] = {entry, 0}
           end
         end
         return found",
    )
});

pub(super) static PAST_LIMIT: LazyLock<Script> = LazyLock::new(|| INDEX.past_memory_limit());

/// [`CALLS`], with the index as one more key and two more arguments for each record: an entry or
/// nothing, and its time or nothing to remove it. That is done if the record's write was taken.
///
/// If it fails for any reason, the reply is `NOPERM`, as it is when Redis denies the index's key.
/// On either, the store repeats the write alone.
pub(super) static CALLS_WITH_FILING: LazyLock<Script> = LazyLock::new(|| {
    let filing = "
        local count, shared = #KEYS - 1, {}
        local replies, key = calls({unpack(KEYS, 1, count)}, ARGV), {KEYS[count + 1]}
        if count == 1 then replies = {replies} end
        for i = 1, count do
          local entry, time = ARGV[3 * count + 2 * i - 1], ARGV[3 * count + 2 * i]
          if replies[i] == 1 and entry ~= ''
            and not pcall(index, key, {'set', entry, time ~= '' and time or nil, shared = shared})
          then replies[i] = redis.error_reply('NOPERM the index cannot be written') end
        end
        if count == 1 then return replies[1] end
        return replies";
    Script::new(&[&CALLS.as_function("calls"), &INDEX.as_function("index"), filing].join("\n"))
});

pub(super) fn key(prefix: &str) -> String {
    format!("{prefix}:index")
}

pub(super) fn arguments(op: &Op) -> Vec<Vec<u8>> {
    let (name, arguments) = match op {
        Op::Put(entry, due_in) => ("set", vec![entry.to_hex(), due_in.to_string()]),
        Op::Remove(entry) => ("set", vec![entry.to_hex()]),
        Op::Read(from) => ("read", vec![from.to_hex(), PAGE.to_string()]),
        Op::Count(list) => ("count", vec![format!("{list:016x}")]),
        Op::Take(shares) => {
            let each = shares.iter().flat_map(|share| {
                [
                    format!("{:016x}", share.list),
                    share.most.to_string(),
                    share.put_off_by.to_string(),
                ]
            });
            ("take", each.collect())
        }
    };
    [name.into()].into_iter().chain(arguments).map(String::into_bytes).collect()
}

pub(super) fn reply(reply: Value) -> Result<Indexed, StoreError> {
    if let Value::Int(count) = reply {
        return Ok(Indexed { count: count.unsigned_abs(), ..Indexed::default() });
    }
    let entry = |row| {
        let (hex, due_in): (String, i64) = redis::from_redis_value_ref(row).ok()?;
        Some((Entry::from_hex(&hex)?, due_in))
    };
    let entries = reply.as_sequence().and_then(|rows| rows.iter().map(entry).collect());
    Ok(Indexed { entries: entries.ok_or_else(unexpected_reply)?, count: 0 })
}
