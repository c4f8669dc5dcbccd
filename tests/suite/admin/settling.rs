//! Finding unfinished work, settling it, and erasing a caller, on every store that can list.

use std::time::{Duration, SystemTime};

use actix_web::{HttpRequest, HttpResponse, Result, post, web};
use futures::{TryStreamExt, future::join_all};
use idempotent_actix::{
    AspNetRedisStore, Attempt, Idempotency, Job, KeyState, Lookup, Recovery, RedisStore,
    RefusalCode, Unfinished, idempotent, testing::TestStore,
};
use idempotent_tests::{
    app::{Runs, Server},
    client::Reply,
    jobs::guid,
    logs::Logs,
    postgres::Postgres,
    redis::Redis,
    shards::Twemproxy,
    topology::{Cluster, Sentinels},
};
use serde_json::json;

/// Saves a step, then ends as its `attempt-end` header says, with its derived key and the step's run.
async fn charge(attempt: Attempt, request: HttpRequest, runs: Runs) -> Result<HttpResponse> {
    let run = attempt.step("reserve", async { Result::<_>::Ok(runs.add()) }).await?;
    let mut response = match request.headers().get("attempt-end").map(|end| end.as_bytes()) {
        Some(b"never") => std::future::pending().await,
        Some(b"unknown") => HttpResponse::BadGateway(),
        _ => HttpResponse::Created(),
    };
    response.insert_header(("Location", "/secret-place"));
    Ok(response.json((attempt.derived_key("charge"), run, "secret-body")))
}

#[post("/hold/{user}")]
#[idempotent(caller = *user, on_unknown = "hold")]
async fn hold(user: web::Path<u32>, a: Attempt, b: HttpRequest, c: Runs) -> Result<HttpResponse> {
    charge(a, b, c).await
}

#[post("/recover/{user}")]
#[idempotent(caller = *user, recover = async { Recovery::Hold })]
async fn recover(
    user: web::Path<String>,
    a: Attempt,
    b: HttpRequest,
    c: Runs,
) -> Result<HttpResponse> {
    charge(a, b, c).await
}

#[post("/rerun/{user}")]
#[idempotent(caller = *user)]
async fn rerun(user: web::Path<u32>, a: Attempt, b: HttpRequest, c: Runs) -> Result<HttpResponse> {
    charge(a, b, c).await
}

#[post("/invoice/{user}")]
#[idempotent(caller = *user, business_key = ("secret-invoice", *user), on_unknown = "hold")]
async fn invoice(
    user: web::Path<u32>,
    a: Attempt,
    b: HttpRequest,
    c: Runs,
) -> Result<HttpResponse> {
    charge(a, b, c).await
}

pub fn serve(idempotency: &Idempotency) -> Server {
    Server::start(idempotency.clone(), |app| _ = app.service((hold, recover, rerun, invoice)))
}

pub async fn fail(server: &Server, path: &str, key: &str) -> Reply {
    server.post(path).key(key).header("attempt-end", "unknown").send().await.is("502")
}

pub async fn listed(idempotency: &Idempotency) -> Vec<Unfinished> {
    let mut entries: Vec<_> = idempotency.unfinished().try_collect().await.unwrap();
    entries.sort_by_key(|entry| entry.key().map(str::to_owned));
    entries
}

fn receipt() -> HttpResponse {
    HttpResponse::Created().body("receipt")
}

async fn unfinished_work_is_listed_and_settled(idempotency: &Idempotency) {
    let (server, start) = (serve(idempotency), SystemTime::now() - Duration::from_secs(1));
    assert!(listed(idempotency).await.is_empty());
    join_all((100..140).map(async |key| server.keyed("/hold/1", &guid(key)).await.is("201"))).await;
    fail(&server, "/rerun/7", &guid(0)).await;
    let failed = fail(&server, "/hold/7", &guid(1)).await.json();
    let recovering = fail(&server, "/recover/ada", &guid(2)).await.json();
    let _running = server.raw("/hold/8", &guid(3), "Attempt-End: never\r\n").await.unwrap();
    server.runs.reaches(44).await;

    let entries = listed(idempotency).await;
    let shown = Vec::from_iter(entries.iter().map(|entry| {
        let entry = json!(entry);
        json!(["operation", "caller", "key", "state", "held"].map(|name| &entry[name]))
    }));
    let expected = json!([
        ["POST /rerun/{user}", null, null, "unknown", false],
        ["POST /hold/{user}", 7, guid(1), "unknown", true],
        ["POST /recover/{user}", "ada", guid(2), "unknown", true],
        ["POST /hold/{user}", 8, guid(3), "running", false],
    ]);
    assert_eq!(json!(shown), expected);
    assert_eq!(idempotency.count_held().await.unwrap(), 2);
    let [rerunning, held, recovers, running] = &entries[..] else { unreachable!() };
    assert_eq!((held.attempt(), held.last_step()), (1, Some("reserve")));
    assert!((start..SystemTime::now()).contains(&held.started_at().unwrap()));
    assert_eq!(held.expires_at().duration_since(start).unwrap().as_secs() / 86_400, 3650);
    assert_eq!(json!(held.derived_key("charge")), failed[0]);
    assert_eq!(json!(recovers.derived_key("charge")), recovering[0]);
    assert_eq!(rerunning.derived_key("charge"), None);

    assert!(!idempotency.release(&running.lookup()).await.unwrap());
    let by_key = Lookup::new("POST /hold/{user}", guid(3)).caller(8);
    assert_eq!(idempotency.release(&by_key).await.unwrap_err().code(), RefusalCode::InProgress);
    let finished = Lookup::new("POST /hold/{user}", guid(100)).caller(1);
    assert!(!idempotency.release(&finished).await.unwrap());
    server.keyed("/hold/1", &guid(100)).await.is("201 replay");

    let lookup = recovers.lookup();
    let settled = join_all((0..5).map(|_| idempotency.resolve(&lookup, receipt()))).await;
    assert_eq!(settled.into_iter().filter(|it| *it.as_ref().unwrap()).count(), 1);
    assert_eq!(server.keyed("/recover/ada", &guid(2)).await.is("201 replay").text(), "receipt");

    assert!(idempotency.release(&held.lookup()).await.unwrap());
    assert_eq!(fail(&server, "/hold/7", &guid(1)).await.json(), failed, "the step ran again");
    // The key has moved on to another unknown outcome.
    assert!(!idempotency.release(&held.lookup()).await.unwrap());
    assert!(!idempotency.resolve(&held.lookup(), receipt()).await.unwrap());
    server.keyed("/hold/7", &guid(1)).await.is("409 outcome-unknown");
    assert_eq!(listed(idempotency).await.len(), 3);
}

async fn one_caller_is_erased(idempotency: &Idempotency) {
    let server = serve(idempotency);
    let paths = ["/hold/20", "/rerun/20", "/hold/21", "/recover/20"];
    let call = async |at: usize| server.keyed(paths[at], &guid(200 + at as u32)).await;
    let firsts = join_all((0..4).map(call)).await;
    fail(&server, "/hold/20", &guid(210)).await;
    assert_eq!(idempotency.erase(20).await.unwrap().erased, 2);
    assert_eq!(idempotency.erase(20).await.unwrap().erased, 0);
    for at in [0, 1] {
        let erased = call(at).await.is("410 response-unavailable");
        assert!(erased.json()["original_status"] == 201 && !erased.text().contains("secret"));
        call(at + 2).await.replays(&firsts[at + 2]);
    }
    server.keyed("/hold/20", &guid(210)).await.is("409 outcome-unknown");
}

async fn business_records_are_settled_and_erased(idempotency: &Idempotency) {
    let server = serve(idempotency);
    for user in [30, 31] {
        let path = format!("/invoice/{user}");
        let failed = fail(&server, &path, "first").await.json();
        let mut entries = listed(idempotency).await;
        entries.retain(|entry| entry.caller() == Some(&json!(user)));
        let [entry] = &entries[..] else { panic!("one piece of work is {entries:?}") };
        assert_eq!(
            (entry.key(), json!(entry.derived_key("charge"))),
            (Some("first"), failed[0].clone())
        );
        if user == 30 {
            assert!(idempotency.resolve(&entry.lookup(), receipt()).await.unwrap());
        } else {
            assert!(idempotency.release(&entry.lookup()).await.unwrap());
            assert_eq!(server.keyed(&path, "first").await.is("201").json(), failed);
        }
        assert!(listed(idempotency).await.iter().all(|it| it.caller() != entry.caller()));
        for key in ["first", "second"] {
            server.keyed(&path, key).await.is("201 replay");
        }
        assert_eq!(idempotency.erase(user).await.unwrap().erased, 3);
        for key in ["first", "second", "third"] {
            server.keyed(&path, key).await.is("410 response-unavailable");
        }
    }
}

/// Another service on the same store, whose prefix begins with ours, is left alone.
pub async fn can_be_operated(idempotency: Idempotency, has_business_keys: bool) {
    let neighbour = serve(&idempotency.clone().prefix("idem:*"));
    fail(&neighbour, "/hold/7", &guid(900)).await;
    let kept = neighbour.keyed("/hold/20", &guid(901)).await;
    unfinished_work_is_listed_and_settled(&idempotency).await;
    one_caller_is_erased(&idempotency).await;
    if has_business_keys {
        business_records_are_settled_and_erased(&idempotency).await;
    }
    neighbour.keyed("/hold/20", &guid(901)).await.replays(&kept);
    assert_eq!(listed(&idempotency.prefix("idem:*")).await.len(), 1);
}

#[tokio::test]
async fn in_memory() {
    can_be_operated(Idempotency::memory(), true).await;
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn on_redis_and_under_sentinels() {
    let (redis, sentinels) = tokio::join!(Redis::start(), Sentinels::start());
    redis.run("LPUSH idem:GvYpKVwezFpEZbuOwz5cRA of-another-type").await;
    can_be_operated(redis.idempotency(), true).await;
    can_be_operated(Idempotency::redis(sentinels.address()).unwrap(), true).await;
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn on_a_cluster() {
    let cluster = Cluster::start().await;
    let urls = Vec::from_iter(cluster.nodes.iter().map(Redis::url));
    let pool = deadpool_redis::cluster::Config::from_urls(urls).create_pool(None).unwrap();
    let aspnet = AspNetRedisStore::from_url(&cluster.address()).unwrap();
    for (idempotency, has_business_keys) in [
        (Idempotency::redis(cluster.nodes[0].url()).unwrap(), true),
        (Idempotency::new(RedisStore::from_cluster_pool(pool)), true),
        (Idempotency::new(aspnet), false),
    ] {
        can_be_operated(idempotency, has_business_keys).await;
        join_all(cluster.nodes.iter().map(|node| node.run("FLUSHALL"))).await;
    }
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn on_the_aspnet_layout() {
    let redis = Redis::start().await;
    redis.run(&format!("HSET Shop:Idempotence_{} data {{\"StatusCode\":200}}", guid(999))).await;
    let store = AspNetRedisStore::new(redis.store()).instance_name("Shop:");
    can_be_operated(Idempotency::new(store), false).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn on_postgres() {
    let postgres = Postgres::start().await;
    can_be_operated(Idempotency::new(postgres.store(4).await), true).await;
}

#[tokio::test]
#[ignore = "needs Redis and twemproxy: use tests/run"]
async fn twemproxy_counts_held_keys_and_says_that_it_cannot_list() {
    let proxy = Twemproxy::start().await;
    let idempotency = Idempotency::redis(format!("127.0.0.1:{}", proxy.port)).unwrap();
    fail(&serve(&idempotency), "/hold/7", "k").await;
    assert_eq!(idempotency.count_held().await.unwrap(), 1);
    let walked = idempotency.unfinished().try_collect::<Vec<_>>().await;
    assert_eq!(walked.unwrap_err().code(), RefusalCode::NotConfigured);
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn records_keep_only_what_they_need_and_a_listing_fetches_no_body() {
    let redis = Redis::start().await;
    let (idempotency, stored) = (redis.idempotency(), async || redis.all_values().await);
    let server = serve(&idempotency);
    fail(&server, "/invoice/123456789", "secret-key").await;
    assert!(stored().await.contains("secret-key") && !stored().await.contains("secret-invoice"));
    assert!(idempotency.release(&listed(&idempotency).await[0].lookup()).await.unwrap());
    server.keyed("/invoice/123456789", "secret-key").await.is("201");
    assert!(["secret-key", "123456789", "secret-invoice"].iter().all({
        let stored = stored().await;
        move |secret| !stored.contains(secret)
    }));

    redis.run("CONFIG RESETSTAT").await;
    assert!(listed(&idempotency).await.is_empty());
    assert_eq!(redis.calls("get").await, 0);
    assert!(stored().await.contains("secret-body") && stored().await.contains("secret-place"));
    assert_eq!(idempotency.erase(123_456_789).await.unwrap().erased, 2);
    assert!(!stored().await.contains("secret"));
}

#[actix_web::test]
async fn each_settlement_is_logged_by_name_and_a_status_has_its_expiry() {
    let (store, logs) = (TestStore::new(), Logs::capture());
    let idempotency = Idempotency::new(store.clone());
    for key in ["hunter2-a", "hunter2-b"] {
        let job =
            Job::new("mail", key).caller("hunter2").on_unknown(idempotent_actix::OnUnknown::Hold);
        let _ = idempotency.run(job, async |_| Err::<(), _>(())).await;
    }
    let entries = listed(&idempotency).await;
    assert!(idempotency.resolve(&entries[0].lookup(), HttpResponse::Ok().json(())).await.unwrap());
    assert!(idempotency.release(&entries[1].lookup()).await.unwrap());
    for (entry, action) in entries.iter().zip(["resolve", "release"]) {
        let line = format!("settled a key record=\"{}\" action=\"{action}\"", entry.name());
        assert!(logs.text().contains(&line), "{}", logs.text());
    }
    assert!(!format!("{} {entries:?}", logs.text()).contains("hunter2"));

    store.advance(Duration::from_secs(23 * 3600));
    let status = idempotency.status(&Lookup::record(entries[0].name())).await.unwrap().unwrap();
    let left = status.expires_at.elapsed().unwrap_err().duration().as_secs();
    assert!(status.state == KeyState::Succeeded && (3500..=3600).contains(&left), "{left}");
}

#[tokio::test]
async fn a_listed_key_does_not_settle_a_later_attempt_on_its_business_key() {
    let idempotency = Idempotency::memory();
    let server = serve(&idempotency);
    fail(&server, "/invoice/7", "first").await;
    // As if its server had died between its two claims.
    let business = Lookup::business_key("POST /invoice/{user}", ("secret-invoice", 7)).caller(7);
    assert!(idempotency.forget(&business).await.unwrap());
    let lookup = listed(&idempotency).await[0].lookup();

    fail(&server, "/invoice/7", "second").await;
    assert!(!idempotency.release(&lookup).await.unwrap());
    assert!(!idempotency.resolve(&lookup, receipt()).await.unwrap());
    server.keyed("/invoice/7", "second").await.is("409 outcome-unknown");
}
