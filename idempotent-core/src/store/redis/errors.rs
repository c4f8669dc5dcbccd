//! What each of Redis's errors means for a call.

use deadpool_redis::redis::{ErrorKind, RedisError};

use crate::store::StoreError;

/// Redis turns a command away with these before it changes anything.
const REFUSALS: [&str; 9] = [
    "OOM",
    "READONLY",
    "LOADING",
    "BUSY",
    "MASTERDOWN",
    "CLUSTERDOWN",
    "TRYAGAIN",
    "MISCONF",
    "NOREPLICAS",
];

/// A demoted primary says this, with a plain `ERR`.
const WAIT_ON_A_REPLICA: &str = "WAIT cannot be used with";

/// Redis says this in answer to whatever comes first, and closes the connection.
const CLIENT_LIMIT: &str = "max number of clients";

/// Redis 6 wraps the errors of a script's commands in one of its own.
pub(super) fn says(error: &RedisError, word: &str) -> bool {
    error.code().is_some_and(|code| code == word || error.to_string().contains(word))
}

/// Whether another connection, perhaps to another server, may do better.
pub(super) fn needs_new_connection(error: &RedisError) -> bool {
    let words = ["READONLY", "MASTERDOWN", "NOAUTH", WAIT_ON_A_REPLICA, CLIENT_LIMIT];
    // An error of the kind `Client` is our own, and says nothing against the connection.
    let is_broken = error.code().is_none() && error.kind() != ErrorKind::Client;
    is_broken || words.iter().any(|it| says(error, it))
}

/// Whether the same command may get another answer soon.
pub(super) fn is_passing(error: &RedisError) -> bool {
    error.code().is_none() || needs_new_connection(error) || is_refusal(error)
}

/// Whether the server lacks `WAIT` or forbids it. A proxy closes the connection instead.
pub(super) fn refuses_wait(error: &RedisError) -> bool {
    error.code().is_none() || !is_passing(error)
}

/// Whether this answer to a `PING` means that no other command would be served.
pub(super) fn turns_away(error: &RedisError) -> bool {
    ["NOAUTH", "DENIED", CLIENT_LIMIT].iter().any(|word| says(error, word))
}

fn is_refusal(error: &RedisError) -> bool {
    REFUSALS.iter().chain(&[CLIENT_LIMIT]).any(|word| says(error, word))
}

/// redis-rs reports any error during `AUTH` as a failed login.
pub(super) fn is_bad_login(error: &RedisError) -> bool {
    error.kind() == ErrorKind::AuthenticationFailed && !is_refusal(error)
        || ["NOAUTH", "WRONGPASS"].iter().any(|word| says(error, word))
}

/// It names the fix, if the fault is one that no retry mends.
pub(super) fn explain(error: RedisError) -> StoreError {
    // As text, since the error repeats its own source.
    let text = format!("Redis: {error}");
    let has = |words: &[&str]| words.iter().any(|word| text.contains(word));
    let fix = match () {
        () if says(&error, "WRONGTYPE") => {
            return StoreError::unreadable(
                "the Redis key holds a value of another type: `forget` the key",
            );
        }
        () if is_bad_login(&error) || says(&error, "DENIED") => "check the user and the password",
        () if says(&error, "NOPERM") || has(&["ACL failure", "can't run this", "can't access"]) => {
            "give the ACL user the rights that docs/stores.md lists"
        }
        () if has(&["invalid peer certificate"]) => {
            "trust the certificate's issuer, or name its host in `sslHost`; \
             for one that is self-signed, end the URL with `#insecure`"
        }
        () if has(&["unknown command", "Unknown Redis command"]) => {
            "use a server that has scripts, and do not rename its commands"
        }
        () if has(&["DB index is out of range", "SELECT is not allowed"]) => "use database 0",
        () if is_refusal(&error) => {
            return StoreError::unavailable(text).unapplied();
        }
        () => return StoreError::unavailable(text),
    };
    StoreError::misconfigured(format!("{text}: {fix}"))
}

pub(super) fn is_full(error: &StoreError) -> bool {
    error.to_string().contains("OOM")
}

/// For a failure before any command was sent.
pub(super) fn unsent(error: RedisError) -> StoreError {
    explain(error).unapplied()
}

pub(super) fn failed(what: &'static str) -> RedisError {
    (ErrorKind::Client, what).into()
}

pub(super) fn unexpected_reply() -> StoreError {
    StoreError::unavailable("Redis gave an unexpected reply")
}
