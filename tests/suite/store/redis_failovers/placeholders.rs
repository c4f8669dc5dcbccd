//! A managed server's `INFO` may list a made-up replica, whether or not it has a real one.

use deadpool_redis::redis::cmd;
use idempotent_actix::Idempotency;
use idempotent_core::RefusalCode;
use idempotent_tests::{jobs::engine_at, logs::Logs, redis::Redis, topology::replica_of, until};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};

use super::holding::hold;

const PLACEHOLDERS: [&str; 3] = [
    r"\r\nslave0:ip=0.0.0.0,port=0,state=online,offset=0,lag=0",
    r"\r\nslave0:ip=0.0.0.0,port=0,state=online,offset=1,lag=0",
    "",
];

/// The address of a mock in front of `redis`. Its `INFO` counts one replica, and lists `line`.
async fn listing(line: &str, redis: &Redis) -> String {
    let script = format!(
        r"local info = redis.call('INFO'):gsub('slave0:[^\n]*\n', '')
          return (info:gsub('connected_slaves:%d+', 'connected_slaves:1{line}'))"
    );
    let rewritten = cmd("EVAL").arg(script).arg(0).get_packed_command();
    let (listener, port) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), redis.port);
    let address = listener.local_addr().unwrap().to_string();
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            tokio::spawn(relay(client, port, rewritten.clone()));
        }
    });
    address
}

async fn relay(mut client: TcpStream, port: u16, in_place_of_info: Vec<u8>) -> std::io::Result<()> {
    let mut server = TcpStream::connect(("127.0.0.1", port)).await?;
    let ((mut from_client, mut to_client), (mut from_server, mut to_server)) =
        (client.split(), server.split());
    let requests = async {
        let (info, mut buffer) = (cmd("INFO").get_packed_command(), vec![0; 64 << 10]);
        while let length @ 1.. = from_client.read(&mut buffer).await? {
            let mut bytes = buffer[..length].to_vec();
            if let Some(at) = bytes.windows(info.len()).position(|it| it == info) {
                bytes.splice(at..at + info.len(), in_place_of_info.iter().copied());
            }
            to_server.write_all(&bytes).await?;
        }
        to_server.shutdown().await
    };
    tokio::try_join!(requests, tokio::io::copy(&mut from_server, &mut to_client)).map(drop)
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn with_no_replica_behind_it_work_runs_and_the_log_says_so() {
    let (redis, logs) = (Redis::start().await, Logs::capture());
    for (first, line) in (0..).step_by(10).zip(PLACEHOLDERS) {
        let engine = engine_at(&listing(line, &redis).await);
        engine.ping().await.unwrap();
        assert_eq!(hold(&engine, first).await, "ran", "{line}");
        let waits = redis.calls("wait").await;
        assert_eq!(hold(&engine, first + 1).await, "ran", "{line}");
        assert_eq!(redis.calls("wait").await, waits, "only the first claim pays for the answer");
    }
    assert_eq!(logs.text().matches("`WAIT` counts none").count(), PLACEHOLDERS.len());
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn a_replica_behind_it_is_waited_for() {
    let primary = Redis::start().await;
    let replica = replica_of(&primary).await;
    primary.set("past the first bytes", &[0; 5000]).await;
    for (first, line) in (0..).step_by(10).zip(PLACEHOLDERS) {
        until("it is in step", async || replica.keys().await.len() == primary.keys().await.len())
            .await;
        let engine = engine_at(&listing(line, &primary).await);
        assert_eq!(hold(&engine, first).await, "ran", "{line}");
        replica.process.signal("STOP");
        assert_eq!(hold(&engine, first + 1).await, "store-unavailable", "{line}");
        replica.process.signal("CONT");
        until("it runs", async || hold(&engine, first + 2).await == "ran").await;
    }
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn it_is_no_copy_that_a_task_could_rest_on() {
    for (settings, refusal) in [("", Some(RefusalCode::NotConfigured)), ("appendonly yes", None)] {
        let redis = Redis::with(settings).await;
        let idempotency = Idempotency::redis(listing(PLACEHOLDERS[0], &redis).await).unwrap();
        let task =
            idempotency.task("ship", async |_, (): ()| anyhow::Ok(())).concurrency(0).start();
        for key in [1, 2] {
            assert_eq!(task.submit(key, &()).await.err().map(|it| it.code()), refusal);
        }
    }
}
