//! Each example does what its printed commands say.

mod recipes;

use std::{cell::RefCell, collections::HashMap, process::Command};

use futures::future::join_all;
use hmac::{Hmac, KeyInit, Mac};
use idempotent_tests::{
    pause,
    postgres::Postgres,
    process::{Process, example},
    redis::Redis,
    scale, until,
};
use reqwest::Method;
use serde_json::json;

use crate::start_example;

#[tokio::test]
async fn orders_answers_its_http_file() {
    let service = start_example("orders", &[]).await;
    let mut summaries = Vec::new();
    for _ in 0..2 {
        let file = include_str!("../../../examples/orders.http");
        for request in file.split("POST {{url}}").skip(1) {
            let request = request.replace("{{$guid}}", &idempotent_tests::new_key());
            let mut lines = request.lines();
            let mut call = service.client.post(lines.next().unwrap());
            for (name, value) in lines.by_ref().map_while(|line| line.split_once(": ")) {
                call = call.header(name, value);
            }
            call.0 = call.0.body(lines.next().unwrap().to_owned());
            summaries.push(call.send().await.summary());
        }
    }
    assert_eq!(summaries[..4], ["201"; 4]);
    assert_eq!(
        summaries[6..],
        ["201", "201 replay", "201", "201 replay", "422 request-mismatch", "400 key-missing"]
    );
}

#[tokio::test]
async fn payments_recovers_a_lost_answer_and_drains() {
    let mut service = start_example("payments", &[]).await;
    let client = service.client.clone();
    let pay = |token: &str, key: &str, card: &str| {
        let call = client.post("/api/payments").header("Authorization", format!("Bearer {token}"));
        call.key(key).json(format!(r#"{{"cents":500,"card":"{card}"}}"#)).send()
    };
    pay("nobody", "a", "good").await.is("401");
    pay("user-1.a", "a", "declined").await.is("402");
    pay("user-1.a", "a", "answer-lost").await.is("502");
    let found = pay("user-1.b", "a", "answer-lost").await.is("201 replay");
    pay("user-1.c", "a", "answer-lost").await.replays(&found);
    assert_eq!(client.get("/provider/count").send().await.text(), "1");
    pay("user-2.a", "a", "good").await.is("201");

    client.get("/ready").send().await.is("200");
    let stop = async {
        until("it charges", async || client.get("/provider/count").send().await.text() == "3")
            .await;
        service.process.signal("TERM");
        until("it is not ready", async || client.get("/ready").send().await.status == 503).await;
    };
    tokio::join!(pay("user-1.a", "b", "slow"), stop).0.is("201");
    drop(client);
    until("it exits", async || service.process.has_exited()).await;
}

#[tokio::test]
async fn profile_takes_its_key_from_the_body() {
    let service = start_example("profile", &[]).await;
    let update = |id: &str| {
        let body = format!(r#"{{"request_id":{id},"display_name":"New name"}}"#);
        service.client.request(Method::PATCH, "/api/profiles/7").json(body).send()
    };
    let first = update(r#""r-1""#).await.is("200");
    update(r#""r-1""#).await.replays(&first);
    assert_eq!(update(r#""r-2""#).await.json()["version"], 2);
    update("null").await.is("400 key-missing");
    update(r#""""#).await.is("400 key-invalid");
}

#[tokio::test]
async fn signup_survives_a_double_click() {
    let service = start_example("signup", &[]).await;
    let form = service.client.get("/signup").send().await;
    let visitor = form.header("set-cookie").unwrap().split(';').next().unwrap();
    let text = form.text();
    let id = &text.split_once("value=\"").unwrap().1[..36];
    let click = |cookie| {
        let body = format!("form_id={id}&email=someone%40example.com");
        let call = service.client.post("/signup").header("Cookie", cookie);
        call.body("application/x-www-form-urlencoded", body).send()
    };
    let mut clicks = join_all([click(visitor), click(visitor)]).await;
    clicks.sort_by_key(|reply| reply.is_replay());
    clicks[1].replays(&clicks[0]);
    assert!(clicks[1].header("set-cookie").unwrap().starts_with("session="));
    service.client.get(clicks[1].header("location").unwrap()).send().await.is("200");
    let stranger = click("visitor=other").await.is("303");
    assert_ne!(stranger.header("set-cookie"), clicks[0].header("set-cookie"));
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn licence_resumes_after_a_kill() {
    let redis = Redis::start().await;
    let start = async || start_example("licence", &[("REDIS_URL", &redis.url())]).await;
    let (mut killed, other) = (start().await, start().await);
    let state = async |key| {
        let reply = other.client.get(&format!("/api/activations/{key}")).send().await;
        if reply.status == 200 { reply.json()["state"].clone() } else { reply.status.into() }
    };
    let activate = |client: &idempotent_tests::client::Client, key| {
        client.post("/api/activations").key(key).json(format!(r#"{{"licence":"{key}"}}"#))
    };
    assert_eq!(state("A-1").await, 404);
    let first = tokio::spawn(activate(&killed.client, "A-1").try_send());
    let seat = killed.process.says("reserved seat").await;
    until("it verifies", async || state("A-1").await == "verifying").await;
    killed.process.kill();
    assert!(first.await.unwrap().is_err());

    until("the lease lapses", async || state("A-1").await == "interrupted").await;
    let resumed = activate(&other.client, "A-1").send().await.is("200").json();
    assert_eq!((&resumed["seat"], &resumed["attempt"]), (&seat.into(), &2.into()));
    assert_eq!(state("A-1").await, "active");
    activate(&other.client, "X-1").send().await.is("403");
    assert_eq!(state("X-1").await, "failed");
}

#[tokio::test]
async fn webhook_handles_each_signed_event_once() {
    let service = start_example("webhook", &[]).await;
    let deliver = |secret: &str, account: &str, status: &str, delivery: u8| {
        let body = json!({ "account": account, "id": "m", "status": status, "delivery": delivery });
        let body = body.to_string();
        let mac = Hmac::<sha2::Sha256>::new_from_slice(secret.as_bytes()).unwrap();
        let signature = hex::encode(mac.chain_update(&body).finalize().into_bytes());
        service.client.post("/webhook").header("Signature", signature).json(body).send()
    };
    for (account, status) in [("a", "sent"), ("a", "delivered"), ("a", "read"), ("b", "read")] {
        deliver("wrong", account, status, 1).await.is("401");
        let first = deliver("example-secret", account, status, 1).await.is("200");
        deliver("example-secret", account, status, 2).await.replays(&first);
        deliver("wrong", account, status, 1).await.is("401");
    }
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn stock_falls_once_for_a_message_that_arrives_twice() {
    let redis = Redis::start().await;
    let consumer = Process::start(Command::new(example("stock")).env("REDIS_URL", redis.url()));
    consumer.says("Consuming").await;
    redis.run("SET stock:mug 10").await;
    redis.run("XADD orders * sku mug quantity 3").await;
    consumer.says("Replayed(7)").await;
    assert_eq!(redis.query::<i64>(&["GET", "stock:mug"]).await, 7);
    let pending = ["XPENDING", "orders", "stock", "-", "+", "1"];
    let is_acknowledged =
        async || redis.query::<Vec<(String, String, u64, u64)>>(&pending).await.is_empty();
    until("the message is acknowledged", is_acknowledged).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn transfers_apply_exactly_once_through_duplicates_and_sigkill() {
    const USERS: u64 = 64;
    let (postgres, wanted) = (Postgres::start().await, scale("TRANSFERS", 3000));
    let url = Postgres::url_at(postgres.port);
    let start = async || start_example("transfers", &[("DATABASE_URL", &url)]).await;
    let mut services = [start().await, start().await];
    let clients = RefCell::new(services.each_ref().map(|service| service.client.clone()));
    let (receipts, requests) = (RefCell::new(HashMap::new()), RefCell::new(0));

    let deliver = async |key: &str, body: &str, mut at: usize| {
        for _ in 0..1000 {
            *requests.borrow_mut() += 1;
            let call = clients.borrow()[at % 2].post("/api/transfers").key(key).json(body);
            match call.try_send().await {
                Ok(reply) if reply.status == 201 => return reply.json()["transfer"].as_i64(),
                Ok(reply) => assert!(reply.header("retry-after").is_some(), "{reply:?}"),
                Err(_) => {}
            }
            at += 1;
            pause(20).await;
        }
        None
    };
    let user = async |user| {
        let mut random = fastrand::Rng::with_seed(user);
        for number in (user..wanted).step_by(USERS as usize) {
            let (from, to, cents) = (random.i32(1..=100), random.i32(1..=100), random.i64(1..500));
            let (key, body) =
                (format!("t-{number}"), format!(r#"{{"from":{from},"to":{to},"cents":{cents}}}"#));
            let ids =
                join_all((0..random.u8(1..3)).map(|_| deliver(&key, &body, random.usize(..2))))
                    .await;
            assert!(ids.iter().all(|id| *id == ids[0]), "{key}: {ids:?}");
            receipts.borrow_mut().insert(key, (ids[0].expect("an answer"), from, to, cents));
        }
    };
    let mut kills = 0;
    let killer = async {
        let mut random = fastrand::Rng::with_seed(1);
        loop {
            let next = receipts.borrow().len() + random.usize(100..700);
            while receipts.borrow().len() < next {
                pause(random.u64(..10)).await;
            }
            services[kills % 2].process.kill();
            services[kills % 2] = start().await;
            clients.borrow_mut()[kills % 2] = services[kills % 2].client.clone();
            kills += 1;
        }
    };
    tokio::select! {
        _ = join_all((0..USERS).map(user)) => {}
        () = killer => {}
    }

    let (pool, receipts) = (postgres.pool(1).await, receipts.take());
    let rows = sqlx::query_as("SELECT request_key, id, payer, payee, cents FROM transfers");
    let rows: Vec<(String, i64, i32, i32, i64)> = rows.fetch_all(&pool).await.unwrap();
    assert_eq!((rows.len() as u64, receipts.len() as u64), (wanted, wanted));
    let mut expected = [1_000_000; 100];
    for (key, id, from, to, cents) in rows {
        assert_eq!(receipts[&key], (id, from, to, cents));
        expected[from as usize - 1] -= cents;
        expected[to as usize - 1] += cents;
    }
    let balances = sqlx::query_scalar("SELECT cents FROM accounts ORDER BY id");
    assert_eq!(balances.fetch_all(&pool).await.unwrap() as Vec<i64>, expected);
    assert!(kills as u64 >= wanted / 1000);
    println!("{wanted} transfers, {} requests, {kills} SIGKILLs", requests.borrow());
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn the_checkout_example_finishes_its_order_after_a_kill() {
    let redis = Redis::with("appendonly yes").await;
    let url = redis.url();
    let start = async || start_example("checkout", &[("STORE_URL", &url)]).await;
    let mut first = start().await;
    let order = |item| format!(r#"{{"item": "{item}", "cents": 500}}"#);
    for item in ["lamp", "unicorn"] {
        let call = first.client.post("/api/orders").key(item).header("Cookie", "user=ada");
        call.json(order(item)).send().await.is("202");
    }
    first.process.kill();
    let second = start().await;
    let pending = second.client.post("/api/orders").key("desk").header("Cookie", "user=ada");
    pending.json(r#"{"item": "desk", "cents": 900, "card": "pending"}"#).send().await.is("202");
    second.process.says("/webhooks/paid").await;
    let command = second.process.lines_with("/webhooks/paid").remove(0);
    let webhook = second.client.post("/webhooks/paid").json(command.split('\'').nth(1).unwrap());
    assert_eq!(webhook.send().await.text(), "The order goes on.\n");
    for line in ["Shipped lamp", "Refunded", "Shipped desk"] {
        second.process.says(line).await;
    }
    assert_eq!(second.process.lines_with("Charged 500"), [""; 0]);
}
