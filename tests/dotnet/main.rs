//! A retry starts on one service and lands on the other. Run it with `tests/dotnet/run`.

use std::process::Command;

use actix_web::{HttpRequest, HttpResponse, http::StatusCode, web};
use idempotent_actix::{AspNetRedisStore, Idempotency, idempotent};
use idempotent_tests::{
    app::{Runs, Server},
    client::{Call, Client},
    new_key,
    process::Process,
    redis::Redis,
    until,
};

const CSHARP_ROUTES: [&str; 2] = ["/controller", "/minimal"];

/// Answers with the request's own body and type, and the status that its `Status` header asks for.
#[idempotent(remember = "all", fingerprint = ())]
async fn echo(request: HttpRequest, body: web::Bytes, runs: Runs) -> HttpResponse {
    let header = |name| request.headers().get(name).map(|value| value.as_bytes());
    if header("gated").is_some() {
        runs.add_and_wait().await;
    } else {
        runs.add();
    }
    HttpResponse::build(StatusCode::from_bytes(header("status").unwrap_or(b"201")).unwrap())
        .content_type(header("content-type").unwrap_or(b"application/json"))
        .insert_header(("Location", "/orders/2"))
        .body(body)
}

struct Both {
    rust: Server,
    csharp: Client,
    _servers: (Process, Redis),
}

impl Both {
    async fn start() -> Self {
        let redis = Redis::start().await;
        let service = std::env::var("DOTNET_SERVICE").expect("use tests/dotnet/run");
        let mut dotnet = Command::new("dotnet");
        let process = Process::start(dotnet.arg(service).env("REDIS_PORT", redis.port.to_string()));
        let csharp = Client::new(process.says("Listening on http://").await.parse().unwrap());
        let store =
            AspNetRedisStore::from_url(&format!("127.0.0.1:{},abortConnect=False", redis.port));
        let idempotency =
            Idempotency::new(store.unwrap().instance_name("Shop:").restore_camel_case(true));
        let rust = Server::start(idempotency, |app| _ = app.route("/", web::post().to(echo)));
        Self { rust, csharp, _servers: (process, redis) }
    }

    fn to_rust(&self, key: &str) -> Call {
        self.rust.post("/").header("Idempotence-Key", key)
    }

    fn to_csharp(&self, path: &str, key: &str) -> Call {
        self.csharp.post(path).header("Idempotence-Key", key.to_uppercase())
    }

    async fn csharp_runs(&self) -> usize {
        self.csharp.get("/runs").send().await.text().parse().unwrap()
    }
}

#[tokio::test]
async fn what_csharp_ran_replays_in_rust() {
    let both = Both::start().await;
    for path in CSHARP_ROUTES {
        let key = new_key();
        let first = both.to_csharp(path, &key).send().await.is("201");
        let replay = both.to_rust(&key).send().await.is("201 replay");
        assert_eq!(replay.json(), first.json());
        assert!(replay.text().contains(r#""total":1.10,"urlCount":18446744073709551615,"#));
    }
    assert_eq!((both.csharp_runs().await, both.rust.runs.count()), (2, 0));
}

#[tokio::test]
async fn what_rust_ran_replays_in_csharp() {
    let both = Both::start().await;
    let deep = "[".repeat(32) + &"]".repeat(32);
    for body in [r#"{"total":1.10,"big":123456789012345678901234567890,"ad":"ş <&>"}"#, "7", &deep]
    {
        let key = new_key();
        let first = both.to_rust(&key).json(body).send().await.is("201");
        for (path, status) in CSHARP_ROUTES.into_iter().zip(["201", "200"]) {
            assert_eq!(both.to_csharp(path, &key).send().await.is(status).text(), body);
        }
        both.to_rust(&key).json(body).send().await.replays(&first);
    }
    assert_eq!((both.csharp_runs().await, both.rust.runs.count()), (0, 3));
}

#[tokio::test]
async fn what_csharp_cannot_replay_is_a_500_there_and_no_run() {
    let both = Both::start().await;
    let deep = "[".repeat(33) + &"]".repeat(33);
    for (status, content_type, body) in [
        ("200", "application/pdf", &b"\xFF\x00"[..]),
        ("200", "application/json", deep.as_bytes()),
        ("422", "application/json", b"{}"),
        ("303", "application/json", b""),
    ] {
        let key = new_key();
        both.to_rust(&key)
            .header("Status", status)
            .body(content_type, body)
            .send()
            .await
            .is(status);
        for path in CSHARP_ROUTES {
            both.to_csharp(path, &key).send().await.is("500");
        }
    }
    assert_eq!(both.csharp_runs().await, 0);
}

#[tokio::test]
async fn while_rust_runs_a_key_csharp_does_not() {
    let (both, key) = (Both::start().await, new_key());
    let retries = async {
        both.rust.runs.reaches(1).await;
        for path in CSHARP_ROUTES {
            both.to_csharp(path, &key).send().await.is("500");
        }
        both.rust.runs.open_gate();
    };
    tokio::join!(both.to_rust(&key).header("Gated", "1").json("7").send(), retries).0.is("201");
    assert_eq!(both.to_csharp("/controller", &key).send().await.is("201").text(), "7");
    assert_eq!(both.csharp_runs().await, 0);
}

#[tokio::test]
async fn where_csharp_was_already_running_its_result_stays() {
    let (both, key) = (Both::start().await, new_key());
    let csharp = async {
        let first = both.to_csharp("/controller?gated=true", &key).send().await;
        both.rust.runs.open_gate();
        first
    };
    let rust = async {
        until("C# runs", async || both.csharp_runs().await == 1).await;
        both.to_rust(&key).header("Gated", "1").json("7").send().await.is("201");
    };
    let overwrite = async {
        both.rust.runs.reaches(1).await;
        both.csharp.post("/open-gate").send().await;
    };
    let (first, (), ()) = tokio::join!(csharp, rust, overwrite);
    assert_eq!(both.to_rust(&key).send().await.is("201 replay").json(), first.json());
}
