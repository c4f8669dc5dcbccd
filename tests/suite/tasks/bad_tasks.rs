//! Work that never ends, or would take its neighbours with it.

mod blocking;
mod failed_steps;
mod families;
mod killing;
mod overdue;
mod progress;
mod room;
mod stores;

use std::{
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::SeqCst},
    },
    time::Duration,
};

use actix_web::web;
use idempotent_actix::{Dashboard, Idempotency, KeyState, Lookup, Task};
use idempotent_tests::{app::Server, process::Service, redis::Redis, until};
use serde::{Serialize, de::DeserializeOwned};

use crate::{
    actix::dashboard::encoded,
    tasks::{LONG, the_held},
};

const SECOND: Duration = Duration::from_secs(1);

async fn lasting_redis() -> Redis {
    Redis::with("appendonly yes").await
}

async fn task_service(environment: &[(&str, &str)]) -> Service {
    Service::start(env!("CARGO_BIN_EXE_task_service"), environment).await
}

/// A handle on a task that only other servers run.
fn submitter(idempotency: &Idempotency, name: &str) -> Task<u32, u32> {
    idempotency.task(name, async |_, number: u32| anyhow::Ok(number)).concurrency(0).start()
}

/// Waits for a task's result, and fails as soon as it is held.
async fn result_of<O>(idempotency: &Idempotency, name: &str, key: u32) -> O
where
    O: Serialize + DeserializeOwned,
{
    let lookup = Lookup::new(name, key);
    until(&format!("{name} {key} ends"), async || {
        let Some(entry) = idempotency.find_unfinished(&lookup).await.unwrap() else { return true };
        let (attempt, error) = (entry.attempt(), entry.last_error());
        assert_ne!(entry.state(), KeyState::Unknown, "{name} {key}, attempt {attempt}: {error:?}");
        false
    })
    .await;
    idempotency.result(&lookup).await.unwrap().expect("a result")
}

/// Counts the runs of some work that have begun, and those that have ended or were dropped.
#[derive(Clone, Default)]
struct Tally {
    begun: Arc<AtomicU32>,
    gone: Arc<AtomicU32>,
}

struct Run(Tally);

impl Drop for Run {
    fn drop(&mut self) {
        self.0.gone.fetch_add(1, SeqCst);
    }
}

impl Tally {
    fn enter(&self) -> Run {
        self.begun.fetch_add(1, SeqCst);
        Run(self.clone())
    }

    /// A call to a provider that never answers.
    async fn hang(&self) {
        let _run = self.enter();
        std::future::pending().await
    }

    fn begun(&self) -> u32 {
        self.begun.load(SeqCst)
    }

    fn gone(&self) -> u32 {
        self.gone.load(SeqCst)
    }

    async fn reaches(&self, runs: u32) {
        until("the work begins", async || self.begun() >= runs).await;
    }
}

fn dashboard(idempotency: &Idempotency) -> Server {
    let idempotency = idempotency.clone();
    Server::bare(true, move |app: &mut web::ServiceConfig| {
        app.service(Dashboard::new("/keys", idempotency.clone(), |_| Some("Ada".to_owned())));
    })
}

async fn page(dashboard: &Server, query: &[(&str, &str)]) -> String {
    dashboard.get(&format!("/keys?{}", encoded(query))).send().await.is("200").text()
}
