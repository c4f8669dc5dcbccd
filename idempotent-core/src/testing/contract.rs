//! The behaviour that the engine relies on in every store.

use std::time::Duration;

use futures::future::join_all;
use tokio::time::sleep;
use uuid::Uuid;

use super::index;
use crate::{
    Engine, Job, KeyState, Lookup, OnUnknown, Outcome, RefusalCode,
    record::{Response, State, Step},
    request::{fingerprint::Fingerprint, key::Key, value::Caller},
    store::{Record, RecordId, Revision, Store},
};

const LONG: Duration = Duration::from_secs(60);
/// A store may count in whole seconds, and keep a record this much longer than it was told.
const SLACK: Duration = Duration::from_secs(3);
const SHORT: Duration = Duration::from_millis(200);

/// Checks that a store keeps the [`Store`] contract. It takes a few seconds, and uses random keys.
/// If the store has an index, that is checked too.
///
/// # Panics
/// At the first rule that the store breaks, or if a call fails.
pub async fn check_store(store: impl Store + Clone) {
    store.ping().await.expect("ping");
    inserts_only_where_absent(&store).await;
    one_of_many_claims_wins(&store).await;
    replaces_only_a_covered_revision(&store).await;
    deletes_only_a_covered_revision(&store).await;
    keeps_every_kind_of_record_whole(&store).await;
    records_expire(&store).await;
    index::check(&store).await;
    let engine = Engine::new(store).prefix("contract").store_timeout(Duration::from_secs(20));
    duplicates_share_one_run(&engine).await;
    steps_survive_a_failure(&engine).await;
    a_held_key_waits_to_be_resolved(&engine).await;
}

fn new_id() -> RecordId {
    let key = Key::new(&Uuid::new_v4().to_string()).expect("a GUID is a key");
    RecordId::new("contract", "POST /{id}".into(), Caller::default(), key)
}

fn at(token: u64, sequence: u32) -> Revision {
    Revision { token, sequence }
}

fn record(id: &RecordId, revision: Revision, state: State) -> Record {
    let fingerprint = Fingerprint(vec![1]);
    let checks = id.source().map(|it| it.secret.checks(&fingerprint, Some(&fingerprint)));
    Record::new(revision, checks, state)
}

fn claim(id: &RecordId, revision: Revision) -> Record {
    record(id, revision, State::Running)
}

async fn seeded(store: &impl Store, revision: Revision, keep: Duration) -> RecordId {
    let id = new_id();
    let found = store.insert(&id, &claim(&id, revision), keep).await.expect("insert");
    assert!(found.is_none(), "a new key has no record");
    id
}

async fn revision(store: &impl Store, id: &RecordId) -> Option<Revision> {
    store.get(id).await.expect("get").map(|stored| stored.record.revision)
}

async fn inserts_only_where_absent(store: &impl Store) {
    assert_eq!(revision(store, &new_id()).await, None, "an unused key is absent");
    let id = seeded(store, at(1, 0), LONG).await;
    let found = store.insert(&id, &claim(&id, at(2, 0)), LONG * 10).await.expect("insert");
    let again = store.get(&id).await.expect("get");
    for stored in [found, again] {
        let stored = stored.expect("the first record is found");
        assert_eq!(*stored.record, claim(&id, at(1, 0)), "an insert never overwrites");
        assert!((LONG / 2..=LONG + SLACK).contains(&stored.expires_in()), "nor changes the expiry");
    }
}

async fn one_of_many_claims_wins(store: &impl Store) {
    let id = &new_id();
    let insert =
        async |token| store.insert(id, &claim(id, at(token, 0)), LONG).await.expect("insert");
    let found = join_all((1..=20).map(insert)).await;
    assert_eq!(found.iter().filter(|it| it.is_none()).count(), 1, "one insert wins");

    let seen = revision(store, id).await.expect("the winner's record");
    let take_over = async |token| {
        store.replace(id, seen, &claim(id, at(token, 0)), LONG).await.expect("replace")
    };
    let swapped = join_all((21..=40).map(take_over)).await;
    assert_eq!(swapped.iter().filter(|&&it| it).count(), 1, "one takeover wins");
}

async fn replaces_only_a_covered_revision(store: &impl Store) {
    let owner = u64::MAX;
    let id = &seeded(store, at(owner, 0), LONG).await;
    let replace = async |expected, new| {
        store.replace(id, expected, &claim(id, new), LONG * 2).await.expect("replace")
    };
    assert!(!replace(at(7, 9), at(7, 10)).await, "another token is refused");
    assert!(replace(at(owner, 0), at(owner, 1)).await, "the owner writes");
    assert!(replace(at(owner, 255), at(owner, 256)).await, "also after writes that were lost");
    assert!(!replace(at(owner, 254), at(owner, 255)).await, "a late write is refused");
    assert!(!replace(at(owner, 1), at(7, 0)).await, "a renewal foils a takeover");
    assert!(replace(at(owner, 256), at(7, 0)).await, "a takeover swaps what it saw");
    assert!(!replace(at(owner, 256), at(owner, 257)).await, "the old owner is fenced out");
    let stored = store.get(id).await.expect("get").expect("the record");
    assert_eq!(stored.record.revision, at(7, 0));
    assert!(stored.expires_in() > LONG, "a replace sets the expiry");

    let absent = new_id();
    let done = store.replace(&absent, at(1, 0), &claim(&absent, at(1, 1)), LONG).await;
    assert!(!done.expect("replace"), "a replace never creates");
    assert_eq!(revision(store, &absent).await, None);
}

async fn deletes_only_a_covered_revision(store: &impl Store) {
    let id = seeded(store, at(1, 5), LONG).await;
    for (expected, deletes) in [(at(2, 5), false), (at(1, 4), false), (at(1, 6), true)] {
        assert_eq!(store.delete(&id, Some(expected)).await.expect("delete"), deletes);
        assert_eq!(revision(store, &id).await.is_none(), deletes);
    }
    let id = seeded(store, at(1, 5), LONG).await;
    assert!(store.delete(&id, None).await.expect("delete"), "no condition deletes anything");
    assert!(!store.delete(&id, None).await.expect("delete"), "but only once");
}

async fn keeps_every_kind_of_record_whole(store: &impl Store) {
    let json = [("content-type", b"application/json".as_slice())];
    let odd = [("link", b"<a>, <b>".as_slice()), ("link", b"<c>"), ("x-raw", b"\xFF")];
    let large =
        (0..1_000_000).map(|index: u32| index.wrapping_mul(index).to_le_bytes()[1]).collect();
    for state in [
        State::Running,
        State::Released,
        State::Unknown,
        State::Finished(Response::new(201, json, Some(r#"{ "n": 1.10 }"#.into()))),
        State::Finished(Response::new(204, [], Some("".into()))),
        State::Finished(Response::new(500, odd, Some(large))),
        State::Finished(Response::new(200, odd, None)),
    ] {
        let id = seeded(store, at(1, 0), LONG).await;
        let mut record = record(&id, at(1, 1), state);
        record.attempt = 3;
        if record.response().is_none() {
            (record.hold, record.retention) = (true, LONG);
            record.steps.push(Step { name: "ödeme".into(), json: "[1]".into() });
        }
        assert!(store.replace(&id, at(1, 0), &record, LONG).await.expect("replace"));
        let found = store.insert(&id, &claim(&id, at(2, 0)), LONG).await.expect("insert");
        assert_eq!(found.map(|stored| *stored.record), Some(record));
    }
}

async fn records_expire(store: &impl Store) {
    let id = seeded(store, at(1, 0), SHORT).await;
    for _ in 0..=SLACK.div_duration_f32(SHORT) as u32 + 2 {
        if revision(store, &id).await.is_some() {
            sleep(SHORT).await;
        }
    }
    assert_eq!(revision(store, &id).await, None, "an expired record is absent");
    let replaced = store.replace(&id, at(1, 0), &claim(&id, at(1, 1)), LONG).await;
    assert!(!replaced.expect("replace"), "and cannot be replaced");
    let found = store.insert(&id, &claim(&id, at(2, 0)), LONG).await.expect("insert");
    assert!(found.is_none(), "and its key can be claimed");
}

async fn duplicates_share_one_run(engine: &Engine) {
    let job = Job::new("contract", Uuid::new_v4().to_string()).wait(LONG);
    let run = |index| {
        engine.run(job.clone(), move |_| async move {
            sleep(SHORT).await;
            anyhow::Ok::<u32>(index)
        })
    };
    let outcomes = join_all((0..20).map(run)).await;
    let ran = outcomes.iter().position(|it| matches!(it, Outcome::Ran(_))).expect("one ran");
    let replayed = |it: &&Outcome<_, _>| matches!(it, Outcome::Replayed(n) if *n as usize == ran);
    assert_eq!(outcomes.iter().filter(replayed).count(), 19, "{outcomes:?}");
}

async fn steps_survive_a_failure(engine: &Engine) {
    let key = Uuid::new_v4().to_string();
    let run = || {
        engine.run(Job::new("contract", &key), |attempt| async move {
            let first = attempt.step("first", async { anyhow::Ok(attempt.number()) }).await?;
            anyhow::ensure!(attempt.follows_unknown(), "the first attempt fails");
            Ok((first, attempt.number()))
        })
    };
    assert!(matches!(run().await, Outcome::Failed(_)));
    let status = engine.status(&Lookup::new("contract", &key)).await.expect("status");
    assert_eq!(status.and_then(|status| status.last_step).as_deref(), Some("first"));
    assert!(matches!(run().await, Outcome::Ran((1, 2))), "the retry skips the saved step");
}

async fn a_held_key_waits_to_be_resolved(engine: &Engine) {
    let key = Uuid::new_v4().to_string();
    let job = Job::new("contract", &key).on_unknown(OnUnknown::Hold);
    let run = || engine.run(job.clone(), |_| async { Err::<u32, _>(()) });
    let lookup = Lookup::new("contract", &key);
    assert!(matches!(run().await, Outcome::Failed(())));
    assert!(
        matches!(run().await, Outcome::Refused(it) if it.code() == RefusalCode::OutcomeUnknown)
    );
    let status = engine.status(&lookup).await.expect("status");
    assert_eq!(status.map(|status| status.state), Some(KeyState::Unknown));
    assert!(engine.resolve(&lookup, 7).await.expect("resolve"));
    assert!(matches!(run().await, Outcome::Replayed(7)));
    assert!(engine.forget(&lookup).await.expect("forget"));
    assert!(matches!(run().await, Outcome::Failed(())), "a forgotten key runs again");
    assert!(engine.forget(&lookup).await.expect("forget"));
}
