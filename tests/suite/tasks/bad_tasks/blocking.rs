//! A task that blocks its thread holds up nothing else.

use std::{rc::Rc, thread::available_parallelism};

use actix_web::{rt, web};
use idempotent_actix::{Idempotency, OnUnknown};
use idempotent_tests::{pause, postgres::Postgres, process::Service, until};
use tempfile::TempDir;

use super::{LONG, lasting_redis, result_of, submitter, task_service};

/// A service in which tasks block threads until it is told to let them go.
struct Blocked {
    service: Service,
    folder: TempDir,
}

impl Blocked {
    async fn start(url: &str, idempotency: &Idempotency, name: &str, threads: usize) -> Self {
        let folder = TempDir::new().unwrap();
        let gate = folder.path().join("gate");
        let service = task_service(&[("STORE_URL", url), ("GATE", gate.to_str().unwrap())]).await;
        let task = submitter(idempotency, name);
        for count in 1..=threads {
            task.submit(count, &0).await.unwrap();
            until("a thread is blocked", async || {
                service.process.lines_with("A thread is blocked").len() == count
            })
            .await;
        }
        Self { service, folder }
    }

    async fn submit_quick(&self, key: u32) {
        self.service.client.post(&format!("/quick/{key}")).send().await.is("202");
    }

    fn unblock(&self) {
        std::fs::write(self.folder.path().join("gate"), "").unwrap();
    }
}

fn task_threads() -> usize {
    available_parallelism().unwrap().get()
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn the_one_thread_that_is_free_runs_every_task() {
    let redis = lasting_redis().await;
    let idempotency = redis.idempotency();
    let blocked = Blocked::start(&redis.url(), &idempotency, "block", task_threads() - 1).await;
    let elsewhere = submitter(&idempotency, "order");
    for key in 1..=20 {
        elsewhere.submit(key, &key).await.unwrap();
        blocked.submit_quick(key).await;
    }
    for key in 1..=20 {
        assert_eq!(result_of::<u32>(&idempotency, "quick", key).await, key);
        assert_eq!(result_of::<u32>(&idempotency, "order", key).await, key);
    }
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn a_claim_that_no_thread_begins_is_given_back_and_costs_no_attempt() {
    let redis = lasting_redis().await;
    let (idempotency, other) = (redis.idempotency(), redis.idempotency());
    let blocked = Blocked::start(&redis.url(), &idempotency, "block", task_threads()).await;
    let elsewhere = submitter(&idempotency, "quick");
    let submit_both_ways = async |first, second| {
        blocked.submit_quick(first).await;
        elsewhere.submit(second, &second).await.unwrap();
        pause(2500).await;
    };

    submit_both_ways(1, 2).await;
    let quick = other.task("quick", async |_, number: u32| anyhow::Ok(number));
    quick.attempts(1).on_unknown(OnUnknown::Hold).start();
    for key in [1, 2] {
        assert_eq!(result_of::<u32>(&idempotency, "quick", key).await, key);
    }
    assert!(other.drain(LONG).await);

    submit_both_ways(3, 4).await;
    blocked.unblock();
    for key in [3, 4] {
        assert_eq!(result_of::<u32>(&idempotency, "quick", key).await, key);
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn handlers_use_the_pools_connections_that_a_blocked_task_opened() {
    let postgres = Postgres::start().await;
    let idempotency = Idempotency::new(postgres.store(2).await).store_timeout_ms(20_000);
    let blocked = Blocked::start(&postgres.url(), &idempotency, "connect-and-block", 1).await;
    let mut openers = Vec::new();
    for key in 0..8 {
        let reply = blocked.service.client.keyed("/transaction", &key.to_string()).await;
        openers.push(reply.is("201").text());
    }
    // A connection that does not answer is replaced, but only after the handler has stalled on it.
    assert!(openers.iter().any(|opener| opener == "task"), "{openers:?}");
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn handlers_use_the_http_connection_that_a_blocked_task_opened() {
    let redis = lasting_redis().await;
    let blocked = Blocked::start(&redis.url(), &redis.idempotency(), "connect-and-block", 1).await;
    blocked.service.client.post("/relay").send().await.is("200");
}

#[tokio::test]
async fn a_task_can_spawn_and_block_as_a_handler_does_but_has_no_system() {
    let idempotency = Idempotency::memory();
    let work = async |_, (): ()| {
        let not_send = Rc::new(1);
        let spawned = rt::spawn(async move {
            pause(10).await;
            *not_send
        });
        anyhow::Ok((spawned.await?, web::block(|| 2).await?, rt::System::try_current().is_some()))
    };
    idempotency.task("actix", work).attempts(1).start().submit(1, &()).await.unwrap();
    assert_eq!(result_of::<(u32, u32, bool)>(&idempotency, "actix", 1).await, (1, 2, false));
}
