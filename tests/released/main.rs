//! The latest release beside this code, on one store. Run it with `tests/released/run`.

mod backlog;
mod contents;
mod handover;
mod records;
mod routes;
mod server;
mod tasks;

use actix_web::{HttpResponse, post};
use futures::TryStreamExt;
use idempotent_actix::{Attempt, Idempotency, Lookup, idempotent};
use idempotent_tests::{
    app::Server, client::Client, jobs::guid, postgres::Postgres, process::Service, until,
};
use records::{Case, Place};
use serde_json::{Value, json};

fn released_program() -> String {
    std::env::var("RELEASED_SERVICE").expect("use tests/released/run")
}

async fn released(place: &Place) -> Service {
    let (store, url) = place.name_and_url();
    Service::start(released_program(), &[("STORE", store), ("URL", &url)]).await
}

/// Sends each case, and returns the bodies of the first responses.
async fn write(place: &Place, client: &Client, idempotency: &Idempotency) -> Vec<Value> {
    let mut firsts = Vec::new();
    for case in place.cases() {
        let call = case.call(client, "first").header("attempt-end", case.end);
        if case.end != "running" {
            firsts
                .push(Some(call.send().await.json()).filter(|_| case.end != "unavailable").into());
            continue;
        }
        tokio::spawn(call.try_send());
        let lookup = Lookup::new(format!("POST /{}/{{user}}", case.route), guid(case.number));
        let lookup = if case.route == "rerun" { lookup } else { lookup.caller(case.number) };
        until("its step is saved", async || {
            idempotency.status(&lookup).await.unwrap().is_some_and(|it| it.last_step.is_some())
        })
        .await;
        firsts.push(Value::Null);
    }
    firsts
}

/// With `FIXTURES` set to a folder, keeps there what the release wrote, and what it first answered.
async fn keep_fixture(place: &Place, suffix: &str, firsts: &Value) {
    let Ok(folder) = std::env::var("FIXTURES") else { return };
    let (rows, index) = (place.rows().await, place.index().await);
    let fixture = json!({ "firsts": firsts, "rows": rows, "index": index });
    let file = format!("{folder}/{}{suffix}.json", place.name_and_url().0);
    std::fs::write(file, format!("{fixture}\n")).unwrap();
}

#[tokio::test]
async fn each_reads_what_the_other_wrote() {
    for release_writes in [true, false] {
        for place in Place::each().await {
            let (old, idempotency) = (released(&place).await, place.idempotency().await);
            let new = Server::start(idempotency.clone(), routes::all);
            let (writer, reader) =
                if release_writes { (&old.client, &*new) } else { (&*new, &old.client) };
            let firsts = write(&place, writer, &idempotency).await;
            if release_writes {
                keep_fixture(&place, "", &json!(firsts)).await;
            }
            for (case, first) in place.cases().iter().zip(&firsts) {
                case.check(reader, first).await;
            }
        }
    }
}

#[tokio::test]
async fn the_release_follows_a_release_a_resolve_and_an_erasure() {
    for place in Place::each().await {
        let (old, idempotency) = (released(&place).await, place.idempotency().await);
        let new = Server::start(idempotency.clone(), routes::all);
        let cases = [1, 2].map(|number| Case { route: "hold", end: "unknown", number });
        for case in &cases {
            case.call(&new, "first").header("attempt-end", case.end).send().await.is("502");
        }
        let mut entries: Vec<_> = idempotency.unfinished().try_collect().await.unwrap();
        entries.sort_by_key(|entry| entry.key().map(str::to_owned));
        assert!(idempotency.release(&entries[0].lookup()).await.unwrap());
        assert!(
            idempotency.resolve(&entries[1].lookup(), HttpResponse::Ok().finish()).await.unwrap()
        );
        let retry = async |at: usize| cases[at].call(&old.client, "second").send().await;
        assert_eq!(retry(0).await.is("201").json()[1], "first");
        retry(1).await.is("200 replay");
        assert_eq!(idempotency.erase(2).await.unwrap().erased, 1);
        retry(1).await.is("410 response-unavailable");
    }
}

#[tokio::test]
async fn a_renamed_route_shares_its_records_with_the_releases_old_one() {
    #[post("/v2/{user}")]
    #[idempotent(formerly = "POST /rerun/{user}")]
    async fn renamed(attempt: Attempt) -> String {
        attempt.derived_key("charge")
    }
    for place in Place::each().await {
        let old = released(&place).await;
        let new = Server::start(place.idempotency().await, |app| _ = app.service(renamed));
        let first = old.client.keyed("/rerun/7", &guid(1)).await.is("201");
        new.keyed("/v2/7", &guid(1)).await.replays(&first);
        let failed =
            old.client.post("/rerun/7").key(&guid(2)).header("attempt-end", "unknown").send().await;
        let second = new.keyed("/v2/7", &guid(2)).await.is("200");
        assert_eq!(failed.json()[2], second.text());
        old.client.keyed("/rerun/7", &guid(2)).await.replays(&second);
    }
}

#[tokio::test]
async fn credentials_can_be_declared_beside_the_release() {
    for place in Place::each().await {
        let old = released(&place).await;
        let user = |request: &actix_web::HttpRequest| request.match_info().query("user").to_owned();
        let new = Server::start(place.idempotency().await.credentials_from(user), routes::all);
        let call = |client: &Client, key, token| {
            client.post("/rerun/7").key(&guid(key)).header("Authorization", token)
        };
        for (key, one, other) in [(1, &old.client, &*new), (2, &*new, &old.client)] {
            let failed =
                call(one, key, "a").header("attempt-end", "unknown").send().await.is("502");
            let second = call(other, key, "a").send().await.is("201");
            assert_eq!(failed.json()[2], second.json()[2], "the derived key");
            call(one, key, "a").send().await.replays(&second);
            call(&old.client, key, "b").send().await.is("422 caller-mismatch");
        }
        // The release has kept the mark that it does not know.
        call(&new, 2, "refreshed").send().await.is("201 replay");
        let failed = call(&new, 3, "a").header("attempt-end", "unknown").send().await;
        call(&new, 3, "b").header("attempt-end", "unknown").send().await.is("502");
        assert_eq!(call(&old.client, 3, "b").send().await.is("201").json()[2], failed.json()[2]);
    }
}

#[tokio::test]
async fn the_release_takes_the_same_branch_and_keeps_the_checks_that_it_does_not_know() {
    for place in Place::each().await {
        let (old, new) =
            (released(&place).await, Server::start(place.idempotency().await, routes::all));
        let call =
            |client: &Client, path, user| client.post(path).key(&guid(1)).header("Cookie", user);
        let failing = call(&new, "/checkout/1", "user=a")
            .header("attempt-fails", "ship")
            .header("attempt-fails", "refund");
        failing.send().await.is("502");
        let first = call(&old.client, "/checkout/1", "user=a").send().await.is("200");
        assert_eq!(first.text(), "refund");
        call(&new, "/checkout/1", "user=a").send().await.replays(&first);
        call(&new, "/checkout/1", "user=b").send().await.is("422 caller-mismatch");
        call(&new, "/checkout/2", "user=a").send().await.is("422 request-mismatch");
    }
}

#[tokio::test]
async fn a_long_transaction_commits_once_whichever_version_gets_the_retry() {
    let postgres = Postgres::start().await;
    let (pool, place) = (postgres.pool(1).await, Place::Postgres(postgres));
    sqlx::query("CREATE TABLE credits ()").execute(&pool).await.unwrap();
    let (old, new) =
        (released(&place).await, Server::start(place.idempotency().await, routes::all));
    let count = async |sql| sqlx::query_scalar::<_, i64>(sql).fetch_one(&pool).await.unwrap();
    for (key, owner, other) in [(1, &*new, &old.client), (2, &old.client, &*new)] {
        let retry = async {
            let sleepers = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep'";
            until("the owner works", async || count(sleepers).await == 1).await;
            other.keyed("/credit", &guid(key)).await
        };
        let first = owner.post("/credit").key(&guid(key)).header("attempt-ms", "3000").send();
        let (first, second) = tokio::join!(first, retry);
        assert_eq!([first, second].iter().filter(|reply| reply.summary() == "200").count(), 1);
        assert_eq!(count("SELECT count(*) FROM credits").await, i64::from(key));
    }
}

#[tokio::test]
async fn a_route_of_the_release_leaves_a_task_alone_and_its_held_keys_are_counted() {
    for place in Place::each_with_tasks().await {
        let (old, idempotency) = (released(&place).await, place.idempotency().await);
        let declare =
            |on: &Idempotency| on.task("POST /hold/{user}", async |_, n: u32| anyhow::Ok(n));
        let task = declare(&idempotency).concurrency(0).start().caller(1);
        task.submit(guid(1), &7).await.unwrap();
        let [same_name, held] = [1, 2].map(|number| Case { route: "hold", end: "unknown", number });
        same_name.call(&old.client, "first").send().await.is("422 request-mismatch");
        held.call(&old.client, "first").header("attempt-end", held.end).send().await.is("502");
        assert_eq!(idempotency.count_held().await.unwrap(), 1);
        declare(&place.idempotency().await).start();
        assert_eq!(task.wait(guid(1), std::time::Duration::from_secs(60)).await.unwrap(), Some(7));
    }
}
