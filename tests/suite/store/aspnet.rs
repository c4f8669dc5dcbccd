//! Sharing entries with the C# filter, without .NET. The fixture holds entries captured from a
//! controller on .NET 10, with the bodies of its first response and of its replay.

use std::{collections::HashMap, time::SystemTime};

use actix_web::{HttpResponse, http::StatusCode, post, web};
use idempotent_actix::{AspNetRedisStore, Idempotency, idempotent};
use idempotent_core::{Engine, Job, Outcome};
use idempotent_tests::{
    app::{Runs, Server},
    logs::Logs,
    new_key,
    redis::Redis,
};
use serde_json::Value;

use crate::{basic_routes, engine::business_keys};

/// Answers with the status in its path and the request's own body and type.
#[post("/echo/{status}")]
#[idempotent(remember = "all")]
async fn echo(
    status: web::Path<u16>,
    request: actix_web::HttpRequest,
    body: web::Bytes,
    runs: Runs,
) -> HttpResponse {
    runs.add();
    HttpResponse::build(StatusCode::from_u16(*status).unwrap())
        .content_type(request.headers().get("content-type").unwrap())
        .insert_header(("Location", "/orders/42"))
        .body(body)
}

fn serve(store: impl idempotent_actix::store::Store) -> Server {
    Server::start(Idempotency::new(store), |app| basic_routes(app.service(echo)))
}

/// Writes an entry as C# does: unconditionally.
async fn csharp_stores(redis: &Redis, name: &str, data: &str) {
    redis.query::<()>(&["HSET", name, "absexp", "-1", "sldexp", "-1", "data", data]).await;
    redis.query::<()>(&["EXPIRE", name, "3600"]).await;
}

async fn data(redis: &Redis, key: &str) -> String {
    redis.query(&["HGET", &format!("Idempotence_{key}"), "data"]).await
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn captured_entries_replay_as_csharp_replays_them() {
    let redis = Redis::start().await;
    let store = AspNetRedisStore::from_url(&format!("127.0.0.1:{},abortConnect=False", redis.port));
    let store = store.unwrap().instance_name("Shop:").key_prefix("Idempotent_");
    let (plain, camel) = (serve(store.clone()), serve(store.restore_camel_case(true)));
    for line in include_str!("../../fixtures/aspnet_entries.jsonl").lines() {
        let (case, key): (Value, _) = (serde_json::from_str(line).unwrap(), new_key());
        let text = |name: &str| case[name].as_str().unwrap();
        csharp_stores(&redis, &format!("Shop:Idempotent_{key}"), text("data")).await;
        for (server, expected) in [(&plain, text("replay")), (&camel, text("first"))] {
            let reply = server.keyed("/orders", &format!("{{{}}}", key.to_uppercase())).await;
            let reply = reply.is(&format!("{} replay", case["status"]));
            assert_eq!(reply.header("content-type"), case["content_type"].as_str());
            // C# escapes text differently in its entries. Everything else keeps its bytes.
            match serde_json::from_str::<String>(expected) {
                Ok(expected) => assert_eq!(reply.json(), expected),
                Err(_) => assert_eq!(reply.text(), expected),
            }
        }
    }
    assert_eq!(plain.runs.count() + camel.runs.count(), 0);
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn our_entry_has_csharps_layout_and_keeps_our_checks() {
    const BODY: &str = r#"{ "total": 1.10, "big": 123456789012345678901234567890, "ad": "ş😀" }"#;
    let (redis, key) = (Redis::start().await, new_key());
    let server = serve(AspNetRedisStore::new(redis.store()));
    let call = |path| server.post(path).key(&key).json(BODY);
    let first = call("/echo/201").send().await.is("201");
    call("/echo/201").send().await.replays(&first);
    call("/echo/200").send().await.is("422 request-mismatch");
    call("/orders").send().await.is("422 request-mismatch");
    call("/echo/201").header("Authorization", "other").send().await.is("422 caller-mismatch");

    let name = format!("Idempotence_{key}");
    let fields: HashMap<String, String> = redis.query(&["HGETALL", &name]).await;
    assert!(fields["data"].starts_with(&format!(r#"{{"StatusCode":201,"Value":{BODY},"#)));
    assert_eq!((fields.len(), fields["sldexp"].as_str()), (3, "-1"));
    let expires = (fields["absexp"].parse::<u64>().unwrap() - 621_355_968_000_000_000) / 10_000_000;
    let left = expires - SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs();
    assert!(
        left.abs_diff(3600) < 60 && redis.query::<u64>(&["TTL", &name]).await.abs_diff(left) < 60
    );
}

/// C# answers 500 to `data` that is not JSON, and does not run its action.
fn stops_csharp(data: &str) -> bool {
    !data.is_empty() && serde_json::from_str::<Value>(data).is_err()
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn what_csharp_cannot_replay_is_never_its_success() {
    let redis = Redis::start().await;
    let server = serve(AspNetRedisStore::new(redis.store()));
    let nested = |depth| "[".repeat(depth) + &"]".repeat(depth);
    for (status, content_type, body, is_for_csharp) in [
        (200, "application/json", nested(32).into_bytes(), true),
        (200, "text/plain", "é \"".into(), true),
        (204, "text/plain", "".into(), true),
        (200, "application/json", nested(33).into(), false),
        (200, "application/json", "{broken".into(), false),
        (200, "application/pdf", vec![0xFF, 0], false),
        (303, "application/json", "1".into(), false),
        (422, "application/json", "1".into(), false),
    ] {
        let key = new_key();
        let call = || server.post(&format!("/echo/{status}")).key(&key).body(content_type, &body);
        let first = call().send().await;
        call().send().await.replays(&first);
        assert_eq!(stops_csharp(&data(&redis, &key).await), !is_for_csharp, "{first:?}");
    }
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn a_claim_stops_csharp_and_if_csharp_overwrites_it_that_result_stays() {
    const THEIRS: &str = r#"{"StatusCode":200,"Value":"C#"}"#;
    let (redis, key, logs) = (Redis::start().await, new_key(), Logs::capture());
    let engine = Engine::new(AspNetRedisStore::new(redis.store()));
    let work = async |_| {
        assert!(stops_csharp(&data(&redis, &key).await));
        csharp_stores(&redis, &format!("Idempotence_{key}"), THEIRS).await;
        anyhow::Ok("Rust".to_owned())
    };
    assert!(matches!(engine.run(Job::new("order", &key), work).await, Outcome::Ran(_)));
    assert!(logs.text().contains("double run"), "{}", logs.text());
    assert_eq!(data(&redis, &key).await, THEIRS);
    let retry = engine.run(Job::new("order", &key), work).await;
    assert!(matches!(retry, Outcome::Replayed(text) if text == "C#"));
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn what_the_layout_cannot_hold_or_read_is_refused() {
    let redis = Redis::start().await;
    let store = AspNetRedisStore::new(redis.store());
    let server = serve(store.clone());
    server.keyed("/orders", "not a GUID").await.is("400 key-invalid");
    for foreign in ["in-progress", r#"{"statusCode":201}"#, r#"{"StatusCode":0}"#, "idempotent:?"] {
        let key = new_key();
        csharp_stores(&redis, &format!("Idempotence_{key}"), foreign).await;
        server.keyed("/orders", &key).await.is("500 record-unreadable");
        assert_eq!(data(&redis, &key).await, foreign);
    }
    let (invoices, key) = (business_keys::serve(Idempotency::new(store)), new_key());
    invoices
        .post("/pay")
        .key(&key)
        .json(r#"{"invoice":"1"}"#)
        .send()
        .await
        .is("500 not-configured");
    assert!(!redis.query::<bool>(&["EXISTS", &format!("Idempotence_{key}")]).await);
    assert_eq!(server.runs.count() + invoices.runs.count(), 0);
}
