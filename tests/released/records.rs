//! One record in each state on each store: how they are made and checked.

use idempotent_actix::{AspNetRedisStore, Idempotency};
use idempotent_tests::{
    client::{Call, Client},
    jobs::guid,
    postgres::Postgres,
    redis::Redis,
};
use serde_json::{Value, json};

const ENDS: [&str; 6] = ["finished", "compressed", "unavailable", "unknown", "released", "running"];

pub enum Place {
    Redis(Redis),
    Encrypted(Redis),
    AspNet(Redis),
    Postgres(Postgres),
}

/// A request that leaves one state behind.
pub struct Case {
    pub route: &'static str,
    pub end: &'static str,
    pub number: u32,
}

impl Case {
    pub fn call(&self, client: &Client, run: &str) -> Call {
        let call = client.post(&format!("/{}/{}?b=1&a=2", self.route, self.number));
        let call = call.key(&guid(self.number)).header("Authorization", "Bearer token");
        call.header("attempt-run", run).json(r#"{"b": [1.50, "é"], "a": null}"#)
    }

    /// Retries it. `first` is the body of the first response.
    pub async fn check(&self, client: &Client, first: &Value) {
        let reply = self.call(client, "second").send().await;
        let expected = match (self.end, self.route) {
            ("finished" | "compressed", _) => "201 replay",
            ("unavailable", _) => "410 response-unavailable",
            ("running", _) => "409 in-progress",
            ("unknown", "hold" | "invoice") => "409 outcome-unknown",
            _ => "201",
        };
        assert_eq!(reply.summary(), expected, "{} on {}", self.end, self.route);
        match expected {
            "201 replay" => {
                assert_eq!((&reply.json(), reply.header("x-own")), (first, Some("header")))
            }
            "201" => assert_eq!(reply.json(), json!(["second", "first", first[2], ""])),
            _ => {}
        }
    }
}

impl Place {
    pub async fn each() -> [Self; 4] {
        let durable = || Redis::with("appendonly yes");
        let (redis, encrypted, aspnet, postgres) =
            tokio::join!(durable(), durable(), Redis::start(), Postgres::start());
        [
            Self::Redis(redis),
            Self::Encrypted(encrypted),
            Self::AspNet(aspnet),
            Self::Postgres(postgres),
        ]
    }

    pub async fn each_with_tasks() -> impl Iterator<Item = Self> {
        Self::each().await.into_iter().filter(|it| !matches!(it, Self::AspNet(_)))
    }

    pub fn name_and_url(&self) -> (&'static str, String) {
        match self {
            Self::Redis(redis) => ("redis", redis.url()),
            Self::Encrypted(redis) => ("encrypted", redis.url()),
            Self::AspNet(redis) => ("aspnet", redis.url()),
            Self::Postgres(postgres) => ("postgres", postgres.url()),
        }
    }

    pub async fn idempotency(&self) -> Idempotency {
        let idempotency = match self {
            Self::AspNet(redis) => Idempotency::new(AspNetRedisStore::new(redis.store())),
            Self::Encrypted(redis) => {
                redis.idempotency().encrypt_with(super::routes::KEYS.parse().unwrap())
            }
            _ => Idempotency::connect(self.name_and_url().1).await.unwrap(),
        };
        idempotency.lease_seconds(3600)
    }

    pub fn cases(&self) -> Vec<Case> {
        let routes = ["hold", "rerun", "invoice"];
        let routes = routes.into_iter().take(if matches!(self, Self::AspNet(_)) { 2 } else { 3 });
        let pairs = routes.flat_map(|route| ENDS.map(|end| (route, end)));
        pairs.zip(1..).map(|((route, end), number)| Case { route, end, number }).collect()
    }
}
