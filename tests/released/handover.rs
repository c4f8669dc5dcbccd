//! Tasks pass between the release and this tree. Each server is a process, so that it can be killed.

use std::process::Command;

use idempotent_actix::{Attempt, Lookup};
use idempotent_tests::{pause, process::Service, until};
use serde_json::{Value, json};

use crate::{
    backlog::{self, act, get, result_of},
    keep_fixture,
    records::Place,
    tasks::{LEASE, NAMES},
};

#[derive(Clone, Copy, PartialEq)]
enum Version {
    Release,
    Tree,
}

const BOTH_WAYS: [(Version, Version); 2] =
    [(Version::Release, Version::Tree), (Version::Tree, Version::Release)];

#[actix_web::test]
#[ignore = "the other tests start it, as this tree's server"]
async fn serve() {
    crate::server::serve().await.unwrap();
}

impl Version {
    /// Starts the server called `name`, which runs the tasks named in `takes`.
    async fn start(self, place: &Place, name: &str, takes: &str) -> Service {
        let mut command = match self {
            Self::Release => Command::new(crate::released_program()),
            Self::Tree => {
                let mut command = Command::new(std::env::current_exe().unwrap());
                command.args(["--exact", "handover::serve", "--ignored", "--nocapture"]);
                command
            }
        };
        let (store, url) = place.name_and_url();
        let settings = [("STORE", store), ("URL", &url), ("SERVER", name), ("TAKES", takes)];
        Service::of(command.envs(settings)).await
    }

    /// Leaves a backlog whose leases have lapsed, and gives this version's survey of it.
    async fn die_with_backlog(self, place: &Place) -> Value {
        let mut first = self.start(place, "first", NAMES).await;
        backlog::leave(&first.client).await;
        first.process.kill();
        place.pass(2 * LEASE).await;
        self.survey(place).await
    }

    async fn survey(self, place: &Place) -> Value {
        backlog::survey(&self.start(place, "onlooker", "").await.client).await
    }
}

#[tokio::test]
async fn each_finishes_the_tasks_that_the_other_left_and_reads_its_history() {
    for (writer, reader) in BOTH_WAYS {
        for place in Place::each_with_tasks().await {
            let seen = writer.die_with_backlog(&place).await;
            if writer == Version::Release {
                keep_fixture(&place, "-tasks", &seen).await;
            }
            assert_eq!(reader.survey(&place).await, seen);
            let beside = writer.start(&place, "onlooker", "").await;
            let second = reader.start(&place, "second", NAMES).await;
            backlog::finish(&second.client, &seen).await;
            for path in ["/history", "/held", "/tasks/order/retried", "/tasks/parent/late"] {
                assert_eq!(get(&beside.client, path).await, get(&second.client, path).await);
            }
        }
    }
}

#[tokio::test]
async fn a_parent_waits_for_a_child_that_the_other_runs() {
    for place in Place::each_with_tasks().await {
        for (key, (of_parent, of_child)) in BOTH_WAYS.into_iter().enumerate() {
            let parents = of_parent.start(&place, "parents", "parent").await;
            let children = of_child.start(&place, "children", "order").await;
            let parent = format!("parent/{key}");
            act(&children.client, &parent, "submit").await;
            let result = result_of(&children.client, &parent).await;
            assert_eq!(result["by"], "children");
            assert_eq!(result, result_of(&parents.client, &format!("order/child-{key}")).await);
            // A killed server's last poll must not put off the next round's tasks.
            drop((parents, children));
            place.pass(2 * LEASE).await;
        }
    }
}

/// A field that no version knows, of those that a reader keeps for the record's life.
const UNKNOWN_FIELD: &[u8] = b"\x3f\x05later";

/// The record with that field, and with more bytes at the end of its task's field.
fn extended(record: &[u8]) -> Vec<u8> {
    let (head, mut rest) = record.split_at(31);
    let mut out = head.to_vec();
    while let [tag, after @ ..] = rest {
        let digits = after.iter().position(|byte| *byte < 0x80).unwrap() + 1;
        let length =
            after[..digits].iter().rfold(0, |sum, byte| sum << 7 | usize::from(byte & 0x7f));
        let mut field = after[digits..][..length].to_vec();
        rest = &after[digits + length..];
        if *tag == 0x80 {
            field.extend(b"\xff\x00later");
        }
        if rest.is_empty() {
            out.extend(UNKNOWN_FIELD);
        }
        out.push(*tag);
        let mut length = field.len();
        while length >= 0x80 {
            out.push(length as u8 | 0x80);
            length >>= 7;
        }
        out.push(length as u8);
        out.extend(field);
    }
    out
}

/// These go beyond what this tree writes, so only the release reads them, and only in clear text.
#[tokio::test]
async fn the_release_passes_over_fields_bytes_and_lists_that_it_does_not_know() {
    const UNKNOWN_LIST: &str = "0000000000007fff";
    let record_of = |row: &Value| hex::decode(row["record"].as_str().unwrap()).unwrap();
    for place in Place::each_with_tasks().await.filter(|it| !matches!(it, Place::Encrypted(_))) {
        let seen = Version::Tree.die_with_backlog(&place).await;
        let mut rows = place.rows().await;
        for row in rows.as_array_mut().unwrap() {
            row["record"] = hex::encode(extended(&record_of(row))).into();
        }
        place.load(&rows).await;
        let names = async || {
            let index = place.index().await;
            let entries = index.as_array().unwrap().iter();
            Vec::from_iter(entries.map(|it| it["name"].as_str().unwrap().to_owned()))
        };
        let mut strangers = names().await;
        for name in &mut strangers {
            name.replace_range(name.len() - 64..name.len() - 48, UNKNOWN_LIST);
        }
        strangers.sort();
        strangers.dedup();
        let entries = strangers.iter().map(|name| json!({ "name": name, "due": -1000 }));
        place.load_index(&entries.collect()).await;

        assert_eq!(Version::Release.survey(&place).await, seen);
        let second = Version::Release.start(&place, "second", NAMES).await;
        backlog::finish(&second.client, &seen).await;

        let left = names().await;
        assert!(strangers.iter().all(|name| left.contains(name)), "it removed an unknown entry");
        let has_field = |row: &&Value| {
            record_of(row).windows(UNKNOWN_FIELD.len()).any(|bytes| bytes == UNKNOWN_FIELD)
        };
        let kept = place.rows().await.as_array().unwrap().iter().filter(has_field).count();
        assert_eq!(kept, rows.as_array().unwrap().len(), "it dropped an unknown field");
    }
}

#[tokio::test]
async fn the_release_leaves_a_waiting_task_alone_and_reads_it() {
    let wait = async |attempt: Attempt, _: String| {
        attempt.sleep("moment", LEASE).await?;
        anyhow::Ok(json!(attempt.signal::<u32>("paid", 100 * LEASE).await?))
    };
    for place in Place::each_with_tasks().await {
        let lookup = Lookup::new("order", "waits").caller("waits");
        let start = async || {
            let idempotency = place.idempotency().await;
            (idempotency.task("order", wait).start().caller("waits"), idempotency)
        };
        let (task, first) = start().await;
        task.submit("waits", &"waits".to_owned()).await.unwrap();
        let sleeps = async || first.status(&lookup).await.unwrap().unwrap().waiting.is_some();
        until("it sleeps", sleeps).await;
        assert!(first.drain(LEASE).await);
        place.pass(2 * LEASE).await;

        // Its list of held keys walks the store, and its repeat of the submit writes an entry.
        let old = Version::Release.start(&place, "second", NAMES).await;
        assert_eq!(get(&old.client, "/held").await, json!([]));
        for order in ["order/waits", "order/later"] {
            act(&old.client, order, "submit").await;
        }
        result_of(&old.client, "order/later").await;
        pause(1500).await;
        assert_eq!(get(&old.client, "/tasks/order/waits").await["state"], "waiting");

        let (task, _second) = start().await;
        task.send("waits", "paid", &7).await.unwrap();
        assert_eq!(result_of(&old.client, "order/waits").await, 7);
    }
}
