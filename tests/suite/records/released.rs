//! What each release wrote still opens. The fixtures were written by that release's own code.

#[allow(dead_code, reason = "the tests beside the release use the rest")]
#[path = "../../released/backlog.rs"]
mod backlog;
#[allow(dead_code, reason = "the tests beside the release use the rest")]
#[path = "../../released/contents.rs"]
mod contents;
#[path = "../../released/records.rs"]
mod records;
#[path = "../../released/routes.rs"]
mod routes;
#[path = "../../released/tasks.rs"]
mod tasks;

use std::time::Duration;

use actix_web::HttpResponse;
use idempotent_actix::{Idempotency, KeyState, Lookup, PostgresStore, RefusalCode};
use idempotent_tests::{app::Server, jobs::guid};
use records::Place;
use serde_json::Value;
use tasks::Tasks;

use crate::admin::settling::listed;

const RELEASES: [&str; 3] = ["e47ca34", "20aea97", "abb731c"];

/// Those that had tasks, the index and the history.
const WITH_TASKS: [&str; 1] = ["abb731c"];

/// The first release had no encryption.
async fn places_of(release: &str) -> impl Iterator<Item = Place> {
    let encrypts = release != "e47ca34";
    Place::each().await.into_iter().filter(move |it| encrypts || !matches!(it, Place::Encrypted(_)))
}

/// Fills the store, and gives what the release first answered.
async fn fill(release: &str, place: &Place, suffix: &str) -> Value {
    let read = |file: &str| std::fs::read_to_string(format!("fixtures/{release}/{file}")).unwrap();
    let file = format!("{}{suffix}.json", place.name_and_url().0);
    let mut fixture: Value = read(&file).parse().unwrap();
    let has_index = WITH_TASKS.contains(&release);
    if let Place::Postgres(postgres) = place {
        // The tables are the release's too, so this tree migrates them with their rows.
        let schema =
            if has_index { read("schema.sql") } else { PostgresStore::MIGRATIONS[0].to_owned() };
        sqlx::raw_sql(sqlx::AssertSqlSafe(schema)).execute(&postgres.pool(1).await).await.unwrap();
    }
    place.load(&fixture["rows"]).await;
    if has_index {
        place.load_index(&fixture["index"]).await;
    }
    fixture["firsts"].take()
}

async fn load(release: &str, place: &Place) -> (Idempotency, Server, Value) {
    let firsts = fill(release, place, "").await;
    let idempotency = place.idempotency().await;
    (idempotency.clone(), Server::start(idempotency, routes::all), firsts)
}

#[tokio::test]
#[ignore = "needs Redis and PostgreSQL: use tests/run"]
async fn tasks_in_each_state_end_and_their_history_is_read_on_each_store() {
    for release in WITH_TASKS {
        for place in Place::each_with_tasks().await {
            let seen = fill(release, &place, "-tasks").await;
            let start = async |name, takes| {
                let idempotency = place.idempotency().await;
                let tasks = Tasks::start(&idempotency, name, takes);
                (Server::start(idempotency.clone(), move |app| tasks.routes(app)), idempotency)
            };
            let (onlooker, _) = start("onlooker", "").await;
            assert_eq!(backlog::survey(&onlooker).await, seen);
            let (second, idempotency) = start("second", tasks::NAMES).await;
            backlog::finish(&second, &seen).await;
            assert!(idempotency.drain(Duration::from_secs(60)).await);
        }
    }
}

#[tokio::test]
#[ignore = "needs Redis and PostgreSQL: use tests/run"]
async fn records_in_each_state_open_on_each_store() {
    for release in RELEASES {
        for place in places_of(release).await {
            let (_, server, firsts) = load(release, &place).await;
            for (at, case) in place.cases().iter().enumerate() {
                case.check(&server, &firsts[at]).await;
            }
        }
    }
}

#[tokio::test]
#[ignore = "needs Redis and PostgreSQL: use tests/run"]
async fn records_without_an_origin_are_listed_by_name_and_can_be_settled() {
    let receipt = || HttpResponse::Ok().body("receipt");
    for place in places_of("e47ca34").await {
        let (idempotency, server, _) = load("e47ca34", &place).await;
        let (mut resolved, mut linked) = (0, 0);
        for entry in listed(&idempotency).await {
            assert_eq!((entry.operation(), entry.key(), entry.started_at()), (None, None, None));
            match idempotency.resolve(&entry.lookup(), receipt()).await {
                Ok(changed) => {
                    assert_eq!(changed, entry.state() == KeyState::Unknown);
                    resolved += u32::from(changed);
                }
                Err(refusal) => linked += u32::from(refusal.code() == RefusalCode::KeyMissing),
            }
        }
        let unknown = Vec::from_iter(place.cases().into_iter().filter(|it| it.end == "unknown"));
        assert_eq!((resolved, linked), (unknown.len() as u32, unknown.len() as u32 - 2));
        for case in unknown {
            assert_eq!(
                case.call(&server, "second").send().await.is("200 replay").text(),
                "receipt"
            );
        }
    }
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn one_that_links_to_a_business_record_is_settled_by_its_key_and_caller() {
    let place = Place::Redis(idempotent_tests::redis::Redis::start().await);
    let (idempotency, server, _) = load("e47ca34", &place).await;
    let case = place.cases().into_iter().rfind(|case| case.end == "unknown").unwrap();
    let lookup = Lookup::new("POST /invoice/{user}", guid(case.number)).caller(case.number);
    assert!(idempotency.release(&lookup).await.unwrap());
    assert_eq!(case.call(&server, "second").send().await.is("201").json()[1], "first");
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn a_finished_record_has_grown_by_at_most_24_bytes() {
    let redis = idempotent_tests::redis::Redis::start().await;
    let (server, place) = (Server::start(redis.idempotency(), routes::all), Place::Redis(redis));
    let Place::Redis(redis) = &place else { unreachable!() };
    for case in place.cases().iter().filter(|case| case.end == "finished") {
        case.call(&server, "first").send().await.is("201");
    }
    let fixture: Value = include_str!("../../fixtures/e47ca34/redis.json").parse().unwrap();
    let names = redis.keys().await;
    assert_eq!(names.len(), 4);
    for name in names {
        let old = fixture["rows"].as_array().unwrap().iter().find(|row| row["name"] == *name);
        let old = old.unwrap()["record"].as_str().unwrap().len() / 2;
        assert!(redis.query::<usize>(&["STRLEN", &name]).await <= old + 24);
    }
}
