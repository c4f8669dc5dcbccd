//! The service under load, and what can be read off it.

use std::{
    process::Command,
    sync::atomic::{AtomicU32, Ordering::Relaxed},
};

use idempotent_tests::{client::Call, process::Service, redis::Redis};
use serde_json::json;
use tempfile::NamedTempFile;

/// An order of exactly `size` bytes, with random items.
pub fn order(size: usize) -> String {
    let mut random = fastrand::Rng::with_seed(1);
    let mut item = || {
        let sku = format!("SKU-{:08X}", random.u32(..));
        json!({ "sku": sku, "quantity": random.u8(1..10), "cents": random.u32(1000..10_000) })
    };
    let items: Vec<_> = (0..(size - 88) / 49).map(|_| item()).collect();
    let order = |note: &str| {
        let (id, items) = (uuid::Uuid::nil(), json!(items));
        format!(r#"{{"id":"{id}","buyer":123,"note":"{note}","items":{items}}}"#)
    };
    let padding = size - order("").len();
    order(&String::from_iter((0..padding).map(|_| random.alphanumeric())))
}

pub struct Sample {
    pub requests: f64,
    pub per_second: f64,
    pub p50_ms: f64,
    pub p99_ms: f64,
}

#[derive(Clone, Copy)]
pub struct Load {
    pub route: &'static str,
    /// The response's bytes.
    pub size: usize,
    /// Whether the request is as large, or only names a buyer.
    pub echoes: bool,
    pub connections: u32,
    pub seconds: u64,
    pub replays: bool,
}

impl Load {
    pub fn echoing(size: usize) -> Self {
        Self { size, echoes: true, ..Self::SMALL }
    }

    pub fn at(self, route: &'static str) -> Self {
        Self { route, ..self }
    }

    pub const SMALL: Self = Self {
        route: "ours",
        size: 196,
        echoes: false,
        connections: 64,
        seconds: 1,
        replays: false,
    };
}

pub struct Rig {
    pub redis: Redis,
    pub service: Service,
}

impl Rig {
    pub async fn start(store: &str) -> Self {
        Self::on(Redis::start().await, store).await
    }

    /// The service with one worker. Its other contenders use `redis`, whatever `store` is.
    pub async fn on(redis: Redis, store: &str) -> Self {
        Self::launch("BENCH_SERVICE", redis, store).await
    }

    /// The same service, built against the latest release.
    pub async fn released(redis: Redis, store: &str) -> Self {
        Self::launch("RELEASED_BENCH_SERVICE", redis, store).await
    }

    /// The service with its keys in Redis, and its orders at `database`.
    pub async fn with_database(database: &str) -> Self {
        let (program, redis) = (std::env::var("BENCH_SERVICE").unwrap(), Redis::start().await);
        let environment =
            [("REDIS_URL", &*redis.url()), ("STORE", "redis"), ("DATABASE_URL", database)];
        Self { service: Service::start(program, &environment).await, redis }
    }

    /// The service that has tasks.
    pub async fn workflows(store: &str) -> Self {
        // Tasks need a Redis that would keep them through a restart.
        let redis = Redis::with(if store == "redis" { "appendonly yes" } else { "" }).await;
        Self::launch("WORKFLOWS_SERVICE", redis, store).await
    }

    /// Another such service in its place, on the same Redis.
    pub async fn restart_workflows(self) -> Self {
        drop(self.service);
        Self::launch("WORKFLOWS_SERVICE", self.redis, "redis").await
    }

    async fn launch(variable: &str, redis: Redis, store: &str) -> Self {
        let (program, url) = (std::env::var(variable).expect("use tests/bench/run"), redis.url());
        let service = Service::start(program, &[("REDIS_URL", &*url), ("STORE", store)]).await;
        Self { redis, service }
    }

    /// Runs wrk. Any error or refusal stops the benchmark.
    pub async fn apply(&self, load: Load) -> Sample {
        const REPLAYED_KEYS: u32 = 64;
        static RUNS: AtomicU32 = AtomicU32::new(1);
        let run = RUNS.fetch_add(1, Relaxed);
        let body = if load.echoes { order(load.size) } else { r#"{"buyer":123}"#.to_owned() };
        let keys = if load.replays { REPLAYED_KEYS } else { 0 };
        for key in 0..keys {
            let call = self.service.client.post(&format!("/{}", load.route));
            let call = call.header("Authorization", "Bearer 3f9c1e7a5b2d48c6a0e4f8b7d1c5a923");
            let call = call.key(&format!("{run:08x}-0000-4000-8000-{key:012x}")).json(&body);
            assert_eq!(call.send().await.is("201").body.len(), load.size);
        }
        let file = NamedTempFile::new().unwrap();
        std::fs::write(&file, body).unwrap();
        let output = Command::new("wrk")
            .args(["-t1", "--timeout", "10s", "-s", "tests/bench/load.lua"])
            .args([format!("-c{}", load.connections), format!("-d{}s", load.seconds)])
            .arg(format!("http://{}/{}", self.service.client.address, load.route))
            .arg("--")
            .arg(file.path())
            .args([run.to_string(), keys.to_string()])
            .output();
        let text = String::from_utf8(output.unwrap().stdout).unwrap();
        let numbers = text.split_once("result").expect(&text).1.split_whitespace();
        let numbers: Vec<f64> = numbers.map(|number| number.parse().unwrap()).collect();
        let [requests, micros, p50, p99, 0.0] = numbers[..] else { panic!("{text}") };
        // What was in flight when wrk stopped must not run into the next measurement.
        idempotent_tests::pause(100).await;
        Sample {
            requests,
            per_second: requests / micros * 1e6,
            p50_ms: p50 / 1e3,
            p99_ms: p99 / 1e3,
        }
    }

    /// Sends new keys until Redis has at least `count`.
    pub async fn fill(&self, load: Load, count: f64) {
        while self.records().await < count {
            self.apply(load).await;
        }
    }

    pub async fn records(&self) -> f64 {
        self.redis.query::<u64>(&["DBSIZE"]).await as f64
    }

    pub async fn redis_bytes(&self) -> f64 {
        number_after(&self.redis.info("memory").await, "used_memory:")
    }

    fn proc_file(&self, name: &str) -> String {
        std::fs::read_to_string(format!("/proc/{}/{name}", self.service.process.id())).unwrap()
    }

    /// `VmRSS` for the service's memory now, or `VmHWM` for its peak.
    pub fn service_mib(&self, field: &str) -> f64 {
        number_after(&self.proc_file("status"), &format!("{field}:")) / 1024.0
    }

    pub fn service_descriptors(&self) -> usize {
        std::fs::read_dir(format!("/proc/{}/fd", self.service.process.id())).unwrap().count()
    }

    pub fn service_cpu_ms(&self) -> f64 {
        let threads = std::fs::read_dir(format!("/proc/{}/task", self.service.process.id()));
        let read =
            |thread: std::fs::DirEntry| std::fs::read_to_string(thread.path().join("schedstat"));
        threads.unwrap().flatten().flat_map(read).map(|text| number_after(&text, "") / 1e6).sum()
    }
}

pub fn number_after(text: &str, label: &str) -> f64 {
    text.split_once(label).expect(label).1.split_whitespace().next().unwrap().parse().unwrap()
}

/// The body of the 200 that a long call gets.
pub async fn patiently(call: Call) -> String {
    Call(call.0.timeout(std::time::Duration::from_secs(1800))).send().await.is("200").text()
}
