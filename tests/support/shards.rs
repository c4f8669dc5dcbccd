//! Proxies that spread keys over several Redis servers.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    io::Write,
    process::Command,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
};

use deadpool_redis::redis::{self, Value};
use tempfile::NamedTempFile;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
    task::JoinSet,
};

use crate::{
    process::{Process, free_port},
    redis::Redis,
    until,
};

pub struct Twemproxy<const SHARDS: usize = 2> {
    pub port: u16,
    pub shards: [Redis; SHARDS],
    _process: Process,
    _settings: NamedTempFile,
}

impl Twemproxy {
    pub async fn start() -> Self {
        Self::over([Redis::start().await, Redis::start().await]).await
    }
}

impl<const SHARDS: usize> Twemproxy<SHARDS> {
    pub async fn over(shards: [Redis; SHARDS]) -> Self {
        let (mut settings, port) = (NamedTempFile::new().unwrap(), free_port());
        let servers =
            shards.each_ref().map(|it| format!("    - 127.0.0.1:{}:1", it.port)).join("\n");
        let pool = "  redis: true\n  hash: murmur\n  distribution: modula";
        writeln!(settings, "shop:\n  listen: 127.0.0.1:{port}\n{pool}\n  servers:\n{servers}")
            .unwrap();
        let mut command = Command::new("nutcracker");
        command.arg("-c").arg(settings.path());
        let process =
            Process::start(command.args(["-a", "127.0.0.1", "-s", &free_port().to_string()]));
        until("twemproxy listens", async || TcpStream::connect(("127.0.0.1", port)).await.is_ok())
            .await;
        Self { port, shards, _process: process, _settings: settings }
    }
}

/// Sends a script to its first key's shard, and can gain a shard while its connections stay open.
pub struct ShardingProxy {
    pub port: u16,
    pub shards: [Redis; 2],
    in_use: Arc<AtomicUsize>,
    _tasks: JoinSet<()>,
}

impl ShardingProxy {
    /// With `in_use` of its two shards.
    pub async fn start(in_use: usize) -> Self {
        let shards = [Redis::start().await, Redis::start().await];
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (port, in_use) = (listener.local_addr().unwrap().port(), Arc::new(in_use.into()));
        let (urls, count) = (shards.each_ref().map(Redis::url), Arc::clone(&in_use));
        let mut tasks = JoinSet::new();
        tasks.spawn(async move {
            let mut clients = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                clients.spawn(serve(client, urls.clone(), Arc::clone(&count)));
            }
        });
        Self { port, shards, in_use, _tasks: tasks }
    }

    pub fn add_shard(&self) {
        self.in_use.store(2, SeqCst);
    }
}

async fn serve(
    client: TcpStream,
    urls: [String; 2],
    in_use: Arc<AtomicUsize>,
) -> anyhow::Result<()> {
    client.set_nodelay(true)?;
    let (mut client, mut shards) = (BufReader::new(client), Vec::new());
    let config = redis::AsyncConnectionConfig::new().set_response_timeout(None);
    for url in urls {
        let shard = redis::Client::open(url)?;
        shards.push(shard.get_multiplexed_async_connection_with_config(&config).await?);
    }
    loop {
        let mut words = Vec::new();
        for _ in 0..length(&mut client).await? {
            let mut word = vec![0; length(&mut client).await? + 2];
            client.read_exact(&mut word).await?;
            words.push(word[..word.len() - 2].to_vec());
        }
        let mut hasher = DefaultHasher::new();
        words.get(if words[0].starts_with(b"EVAL") { 3 } else { 1 }).hash(&mut hasher);
        let shard = &mut shards[hasher.finish() as usize % in_use.load(SeqCst)];
        let reply = shard.send_packed_command(redis::Cmd::new().arg(&words)).await?;
        client.write_all(&encode(&reply)).await?;
    }
}

async fn length(client: &mut BufReader<TcpStream>) -> anyhow::Result<usize> {
    let mut line = String::new();
    client.read_line(&mut line).await?;
    Ok(line.get(1..).unwrap_or_default().trim().parse()?)
}

fn encode(value: &Value) -> Vec<u8> {
    match value {
        Value::Nil => "$-1\r\n".into(),
        Value::Okay => "+OK\r\n".into(),
        Value::Int(number) => format!(":{number}\r\n").into(),
        Value::SimpleString(text) => format!("+{text}\r\n").into(),
        Value::BulkString(bytes) => {
            [format!("${}\r\n", bytes.len()).as_bytes(), bytes, b"\r\n"].concat()
        }
        Value::Array(items) => {
            let head = format!("*{}\r\n", items.len()).into_bytes();
            head.into_iter().chain(items.iter().flat_map(encode)).collect()
        }
        Value::ServerError(error) => {
            format!("-{} {}\r\n", error.code(), error.details().unwrap_or_default()).into()
        }
        other => panic!("not in RESP2: {other:?}"),
    }
}
