//! A Redis server of the test's own.

use std::{path::PathBuf, process::Command};

use deadpool_redis::redis::{self, FromRedisValue, RedisResult};
use idempotent_actix::{Idempotency, RedisStore};
use tempfile::TempDir;

use crate::{
    process::{Process, free_port},
    until,
};

pub struct Redis {
    pub port: u16,
    pub process: Process,
    password: String,
    command: Command,
    _folder: TempDir,
}

impl Redis {
    pub async fn start() -> Self {
        Self::with("").await
    }

    /// `settings` are lines of a configuration file. `REDIS_SERVER` may name another build.
    pub async fn with(settings: &str) -> Self {
        let program = std::env::var_os("REDIS_SERVER").unwrap_or("redis-server".into());
        Self::launch(program.into(), settings, &[]).await
    }

    /// The build that tests/run names in this environment variable.
    pub async fn build(variable: &str) -> Self {
        let program = std::env::var_os(variable);
        Self::launch(program.unwrap_or_else(|| panic!("tests/run sets {variable}")).into(), "", &[])
            .await
    }

    pub async fn launch(program: PathBuf, settings: &str, flags: &[&str]) -> Self {
        let (port, folder) = (free_port(), TempDir::new().unwrap());
        let file = folder.path().join("redis.conf");
        let is_sentinel = flags.contains(&"--sentinel");
        // Only processes are killed, so nothing needs to wait for a disk that other tests fill.
        let no_disk =
            if is_sentinel { "" } else { "save \"\"\nappendfsync no\nrepl-diskless-sync-delay 0" };
        std::fs::write(&file, format!("bind 127.0.0.1\nport {port}\n{no_disk}\n{settings}\n"))
            .unwrap();
        let mut command = Command::new(program);
        command.arg(file).args(flags).current_dir(folder.path());
        let process = Process::start(&mut command);
        process.says(if is_sentinel { "+monitor" } else { "eady to accept connections" }).await;
        let password = settings.lines().find_map(|line| line.strip_prefix("requirepass "));
        let password = password.unwrap_or_default().to_owned();
        Self { port, process, password, command, _folder: folder }
    }

    /// Shuts it down cleanly, until [`restart`](Self::restart).
    pub async fn stop(&mut self) {
        self.process.signal("TERM");
        until("Redis stops", async || self.process.has_exited()).await;
    }

    /// Starts it again on the same port, empty unless it has an append-only file.
    pub async fn restart(&mut self) {
        self.process.kill();
        self.process = Process::start(&mut self.command);
        self.process.says("eady to accept connections").await;
    }

    pub fn url(&self) -> String {
        match self.password.as_str() {
            "" => format!("redis://127.0.0.1:{}", self.port),
            password => format!("redis://:{password}@127.0.0.1:{}", self.port),
        }
    }

    pub fn store(&self) -> RedisStore {
        RedisStore::from_url(&self.url()).unwrap()
    }

    pub fn idempotency(&self) -> Idempotency {
        Idempotency::new(self.store())
    }

    pub async fn try_query<T: FromRedisValue>(&self, words: &[&str]) -> RedisResult<T> {
        self.send(redis::Cmd::new().arg(words)).await
    }

    async fn send<T: FromRedisValue>(&self, command: &redis::Cmd) -> RedisResult<T> {
        let config = redis::AsyncConnectionConfig::new().set_response_timeout(None);
        let client = redis::Client::open(self.url())?;
        let mut connection = client.get_multiplexed_async_connection_with_config(&config).await?;
        command.query_async(&mut connection).await
    }

    pub async fn query<T: FromRedisValue>(&self, words: &[&str]) -> T {
        self.try_query(words).await.unwrap_or_else(|error| panic!("{words:?}: {error}"))
    }

    /// Runs a command whose words hold no spaces.
    pub async fn run(&self, line: &str) {
        self.query::<redis::Value>(&line.split(' ').collect::<Vec<_>>()).await;
    }

    pub async fn info(&self, section: &str) -> String {
        self.query(&["INFO", section]).await
    }

    /// How often the server has run `command`, which is in lower case, also inside scripts.
    pub async fn calls(&self, command: &str) -> u64 {
        let (stats, label) = (self.info("commandstats").await, format!("cmdstat_{command}:calls="));
        let count = stats.split_once(&label).and_then(|(_, rest)| rest.split(',').next());
        count.map_or(0, |count| count.parse().unwrap())
    }

    /// Writes a value that expires in an hour.
    pub async fn set(&self, name: &str, value: &[u8]) {
        self.send(redis::cmd("SET").arg(name).arg(value).arg("EX").arg(3600)).await.unwrap()
    }

    /// Every value, as one text to search.
    pub async fn all_values(&self) -> String {
        let values: Vec<Vec<u8>> =
            self.send(redis::cmd("MGET").arg(self.keys().await)).await.unwrap();
        String::from_utf8_lossy(&values.concat()).into_owned()
    }

    /// All but the index, and the keys with which the store finds out whether this is one keyspace.
    pub async fn keys(&self) -> Vec<String> {
        let all: Vec<String> = self.query(&["KEYS", "*"]).await;
        all.into_iter()
            .filter(|name| !name.ends_with(":index") && !name.contains(":probe-"))
            .collect()
    }
}
