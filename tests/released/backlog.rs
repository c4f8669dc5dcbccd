//! One task in each state, and a history: how a server leaves them, and how another ends them.

use idempotent_tests::{client::Client, until};
use serde_json::{Value, json};

/// Each task, with the state in which it is left once its lease has lapsed.
const LEFT: [(&str, &str); 15] = [
    ("order/finished", "succeeded"),
    ("order/erased", "succeeded"),
    ("order/forgotten", "absent"),
    ("order/waiting", "waiting"),
    ("order/retried", "waiting"),
    ("order/running", "waiting"),
    ("order/child-early", "succeeded"),
    ("order/child-late", "waiting"),
    ("payout/waiting", "waiting"),
    ("payout/parked", "unknown"),
    ("payout/released", "waiting"),
    ("payout/resolved", "succeeded"),
    ("payout/running", "unknown"),
    ("parent/early", "unknown"),
    ("parent/late", "unknown"),
];

const HELD: [&str; 4] = ["parent/early", "parent/late", "payout/parked", "payout/running"];

pub async fn get(server: &Client, path: &str) -> Value {
    server.get(path).send().await.is("200").json()
}

pub async fn act(server: &Client, task: &str, action: &str) {
    let reply = server.post(&format!("/tasks/{task}/{action}")).send().await;
    assert_eq!(reply.is("200").json(), true, "{action} {task}");
}

async fn look(server: &Client, task: &str) -> Value {
    get(server, &format!("/tasks/{task}")).await
}

async fn reaches(server: &Client, task: &str, field: &str, value: &str) {
    let what = format!("the {field} of {task} is {value}");
    until(&what, async || look(server, task).await[field] == value).await;
}

pub async fn result_of(server: &Client, task: &str) -> Value {
    reaches(server, task, "state", "succeeded").await;
    look(server, task).await["result"].take()
}

/// Leaves the tasks on the server called `first`, which is then to be killed.
pub async fn leave(first: &Client) {
    let submit = async |task, field, value| {
        act(first, task, "submit").await;
        reaches(first, task, field, value).await;
    };
    // The first list sweeps the store, and leaves the sweep's entry in the index.
    assert_eq!(get(first, "/held").await, json!([]));
    for task in ["order/finished", "order/erased", "order/forgotten"] {
        submit(task, "state", "succeeded").await;
    }
    for task in ["payout/parked", "payout/released", "payout/resolved", "parent/early"] {
        submit(task, "state", "unknown").await;
    }
    reaches(first, "order/child-early", "state", "succeeded").await;
    submit("order/retried", "error", "déclined").await;
    // These take the one place of their names, so whatever waits from here on stays as it is.
    for task in ["order/running", "payout/running"] {
        submit(task, "step", "reserve").await;
    }
    for task in ["order/waiting", "payout/waiting"] {
        submit(task, "state", "waiting").await;
    }
    submit("parent/late", "state", "unknown").await;
    act(first, "payout/released", "release").await;
    act(first, "payout/resolved", "resolve").await;
    act(first, "order/forgotten", "forget").await;
    act(first, "order/erased", "erase").await;
}

/// The tasks that were left and the history, as a server that takes no tasks sees them.
pub async fn survey(onlooker: &Client) -> Value {
    let mut seen = json!({ "history": get(onlooker, "/history").await });
    for (task, state) in LEFT {
        seen[task] = look(onlooker, task).await;
        assert_eq!(seen[task]["state"], state, "{task}");
    }
    assert_eq!(seen["order/erased"]["result"], "ResponseUnavailable");
    let kinds = ["erase", "forget", "resolve", "release"];
    assert_eq!(deeds(&seen["history"]), kinds.map(|kind| json!([kind, "first", "a ticket", true])));
    seen
}

/// What each event was, by whom and why, and whether it is confirmed.
fn deeds(history: &Value) -> Vec<Value> {
    history.as_array().unwrap().iter().map(|it| json!(it.as_array().unwrap()[..4])).collect()
}

/// Sees each task to its end on the server called `second`. `seen` is the writer's own survey.
pub async fn finish(second: &Client, seen: &Value) {
    let ends = async |task: &str, by: &str, step: &str| {
        let (input, key) = (task.split_once('/').unwrap().1, &seen[task]["key"]);
        let expected = json!({ "by": by, "step": step, "input": input, "key": key });
        assert_eq!(result_of(second, task).await, expected, "{task}");
    };
    for task in ["order/waiting", "order/child-late", "payout/waiting"] {
        ends(task, "second", "second").await;
    }
    for task in ["order/retried", "order/running", "payout/released"] {
        ends(task, "second", "first").await;
    }

    // Parking it is a write, with which a release would race.
    until("the task that holds is parked for its lapsed lease", async || {
        look(second, "payout/running").await["error"].is_string()
    })
    .await;
    until("only what is parked is held", async || get(second, "/held").await == json!(HELD)).await;
    for task in HELD {
        act(second, task, "release").await;
    }
    for task in ["payout/parked", "payout/running"] {
        ends(task, "second", "first").await;
    }
    for key in ["early", "late"] {
        let (parent, child) = (format!("parent/{key}"), format!("order/child-{key}"));
        assert_eq!(result_of(second, &parent).await, result_of(second, &child).await);
        assert_eq!(look(second, &child).await["attempt"], 1, "{child}");
    }

    for task in ["order/finished", "order/child-early"] {
        act(second, task, "submit").await;
        ends(task, "first", "first").await;
    }
    assert_eq!(result_of(second, "payout/resolved").await, json!({ "by": "hand" }));
    assert_eq!(get(second, "/held").await, json!([]));
    // A fixture's events keep their times, so their order among new ones rests on the clock.
    let (earlier, later): (Vec<_>, Vec<_>) =
        deeds(&get(second, "/history").await).into_iter().partition(|it| it[1] == "first");
    assert_eq!(earlier, deeds(&seen["history"]));
    assert_eq!(later, vec![json!(["release", "second", "a ticket", true]); HELD.len()]);
}
