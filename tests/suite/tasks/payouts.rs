//! Orders wait for a signal that comes early, late, twice or never, on servers that are killed at random.

use std::{cell::Cell, collections::HashSet};

use futures::future::{join, join_all};
use idempotent_core::{Engine, Lookup, Sent};
use idempotent_tests::{
    ledger::Ledger, pause, postgres::Postgres, redis::Redis, scale, topology::Cluster, until,
};

use crate::LEDGER_SERVICE;

/// Repeats a call until the store takes it, as a client or a provider does.
async fn patiently<T, E>(call: impl AsyncFn() -> Result<T, E>) -> T {
    let mut answer = None;
    until("the store answers", async || {
        answer = call().await.ok();
        answer.is_some()
    })
    .await;
    answer.unwrap()
}

async fn through_kills(address: &str) {
    let (ledger, engine) = (Ledger::new(LEDGER_SERVICE), Engine::connect(address).await.unwrap());
    let task = engine.task("payout", async |_, _: u64| anyhow::Ok(false)).concurrency(0).start();
    let (orders, ended) = (scale("PAYOUTS", 300), Cell::new(0));
    let follow = async |order: u64| {
        let send = async || patiently(async || task.send(order, "paid", &order).await).await;
        let mut told = Vec::new();
        pause(order * 15).await;
        if order.is_multiple_of(5) {
            told.push(send().await);
        }
        patiently(async || task.submit(order, &order).await).await;
        let delays = match order % 5 {
            1 => vec![300, 50],
            2 => vec![1500 + order * 7],
            3 => vec![5000],
            _ => vec![],
        };
        for delay in delays {
            pause(delay).await;
            told.push(send().await);
        }
        let mut is_paid = None;
        until("an order ends", async || {
            pause(400).await;
            is_paid = engine.result::<bool>(&Lookup::new("payout", order)).await.ok().flatten();
            is_paid.is_some()
        })
        .await;
        ended.set(ended.get() + 1);
        let expected = if is_paid == Some(true) { Sent::Accepted } else { Sent::TooLate };
        assert!(told.iter().all(|it| *it == expected), "order {order}: {told:?}, {is_paid:?}");
        assert!(!told.is_empty() || is_paid == Some(false), "order {order} was paid for nothing");
        (is_paid.unwrap(), !told.is_empty())
    };
    let kill = async {
        let start = async || ledger.service_with(&[("STORE_URL", address), ("PAYOUTS", "")]).await;
        let (mut services, mut random) =
            ([start().await, start().await, start().await], fastrand::Rng::with_seed(1));
        for _ in 0..orders / 15 {
            pause(400).await;
            let service = &mut services[random.usize(..3)];
            service.process.kill();
            *service = start().await;
        }
        until("all have ended", async || ended.get() == orders).await;
    };
    let (outcomes, ()) = join(join_all((0..orders).map(follow)), kill).await;

    let runs = ledger.runs();
    for (order, (is_paid, _)) in outcomes.iter().enumerate() {
        let acts = |step| {
            runs.get(&format!("{step}-{order}")).map_or(0, |it| HashSet::<_>::from_iter(it).len())
        };
        assert_eq!(
            ["pay", "cancel"].map(acts),
            [usize::from(*is_paid), usize::from(!is_paid)],
            "order {order}"
        );
    }
    assert!(outcomes.contains(&(true, true)), "no signal came in time");
    assert!(runs.values().any(|runs| runs.len() > 1), "no kill hit a step");
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn on_redis() {
    let redis = Redis::with("appendonly yes").await;
    through_kills(&redis.url()).await;
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn on_a_cluster() {
    let (cluster, _replica) = Cluster::with_replica().await;
    through_kills(&cluster.address()).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn on_postgres() {
    let postgres = Postgres::start().await;
    through_kills(&postgres.url()).await;
}
