//! Real servers, clients and fault injectors for the tests. Every server listens on a free
//! loopback port, and stops when its handle is dropped.
#![allow(missing_docs, reason = "nothing outside the tests uses this")]

pub mod app;
pub mod browser;
pub mod client;
pub mod faulty;
pub mod jobs;
pub mod ledger;
pub mod logs;
pub mod mariadb;
pub mod memcached;
pub mod postgres;
pub mod process;
pub mod proxy;
pub mod receipts;
pub mod redis;
pub mod shards;
pub mod topology;

use std::time::{Duration, Instant};

pub fn new_key() -> String {
    uuid::Uuid::new_v4().to_string()
}

pub async fn pause(milliseconds: u64) {
    tokio::time::sleep(Duration::from_millis(milliseconds)).await;
}

/// Polls until `condition` holds. The limit only keeps a broken test from hanging.
pub async fn until(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    let start = Instant::now();
    while !condition().await {
        assert!(start.elapsed() < Duration::from_secs(60), "gave up waiting until {what}");
        pause(20).await;
    }
}

/// A count from the environment, for running a test at a larger scale.
pub fn scale(variable: &str, default: u64) -> u64 {
    std::env::var(variable).map_or(default, |text| text.parse().expect(variable))
}

/// The Rust snippets of each page compile and run as tests.
#[cfg(doctest)]
mod pages {
    macro_rules! pages {
        ($($name:ident: $path:literal,)*) => {$(
            #[doc = include_str!(concat!("../../", $path))]
            mod $name {}
        )*};
    }

    pages! {
        readme: "README.md",
        business_keys: "docs/business-keys.md",
        calling: "docs/calling.md",
        forms: "docs/forms.md",
        deploys: "docs/deploys.md",
        http: "docs/http.md",
        jobs: "docs/jobs.md",
        migrating: "docs/migrating-from-aspnet.md",
        monitoring: "docs/monitoring.md",
        moving_stores: "docs/moving-stores.md",
        options: "docs/options.md",
        payments: "docs/payments.md",
        privacy: "docs/privacy.md",
        recipes: "docs/recipes.md",
        steps: "docs/steps.md",
        stores: "docs/stores.md",
        stuck_work: "docs/stuck-work.md",
        tasks: "docs/tasks.md",
        testing: "docs/testing.md",
        transactions: "docs/transactions.md",
        waits: "docs/waits.md",
    }
}
