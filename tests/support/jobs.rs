//! Jobs as the shortest way to put keys through a store.

use std::ops::Range;

use futures::future::join_all;
use idempotent_core::{Engine, Job, Outcome, RedisStore, Refusal};

pub fn engine_at(address: &str) -> Engine {
    Engine::new(RedisStore::from_url(address).unwrap())
}

/// `ran`, `replayed`, `failed` or the refusal's code.
pub fn summary<T, E>(outcome: &Outcome<T, E, impl AsRef<Refusal>>) -> &'static str {
    match outcome {
        Outcome::Ran(_) => "ran",
        Outcome::Replayed(_) => "replayed",
        Outcome::Refused(refusal) => refusal.as_ref().code().as_str(),
        _ => "failed",
    }
}

/// The GUID that stands for a number, since the ASP.NET layout takes no other key.
pub fn guid(number: u32) -> String {
    uuid::Uuid::from_u128(u128::from(number) + 1).to_string()
}

/// Runs a job whose result is its key's number.
pub async fn run(engine: &Engine, key: u32) -> Outcome<u32, ()> {
    let outcome = engine.run(Job::new("job", guid(key)), async |_| Ok(key)).await;
    assert!(!matches!(outcome, Outcome::Replayed(other) if other != key), "another key's result");
    outcome
}

/// Runs the keys 30 at a time, and asserts what becomes of each.
pub async fn all_are(expected: &str, engine: &Engine, keys: Range<u32>) {
    for some in Vec::from_iter(keys).chunks(30) {
        for outcome in join_all(some.iter().map(|&key| run(engine, key))).await {
            assert_eq!(summary(&outcome), expected, "{outcome:?}");
        }
    }
}

/// Runs new keys together on one server, then retries each alone on another.
pub async fn each_runs_once(first: &Engine, second: &Engine, keys: Range<u32>) {
    all_are("ran", first, keys.clone()).await;
    for key in keys {
        all_are("replayed", second, key..key + 1).await;
    }
}

/// The cause that the log gets when `key` is refused as `not-configured`.
pub async fn fix_for(engine: &Engine, key: u32) -> String {
    let outcome = run(engine, key).await;
    assert_eq!(summary(&outcome), "not-configured", "{outcome:?}");
    format!("{outcome:?}")
}
