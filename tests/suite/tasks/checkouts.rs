//! Checkouts on three servers that are killed at random, with no client retry.

use std::collections::{HashMap, HashSet};

use idempotent_core::{Engine, Lookup};
use idempotent_tests::{
    client::Client, ledger::Ledger, pause, postgres::Postgres, redis::Redis, scale,
    topology::Cluster, until,
};

use crate::LEDGER_SERVICE;

/// The provider acts once for each derived key.
pub async fn all_end_once(ledger: &Ledger, address: &str, accepted: &[u64]) {
    let (engine, mut results) = (Engine::connect(address).await.unwrap(), HashMap::new());
    for &order in accepted {
        until(&format!("order {order} ends"), async || {
            let result = engine.result::<bool>(&Lookup::new("checkout", order)).await;
            results.extend(result.ok().flatten().map(|is_shipped| (order, is_shipped)));
            results.contains_key(&order)
        })
        .await;
    }
    let runs = ledger.runs();
    for (order, is_shipped) in results {
        let acts = |step| {
            runs.get(&format!("{step}-{order}")).map_or(0, |it| HashSet::<_>::from_iter(it).len())
        };
        assert_eq!(is_shipped, order % 4 != 0);
        let expected = [1, is_shipped.into(), (!is_shipped).into()];
        assert_eq!(["charge", "ship", "refund"].map(acts), expected, "order {order}");
    }
}

pub async fn submit(client: &Client, order: u64) -> bool {
    client.post(&format!("/checkout/{order}")).try_send().await.is_ok_and(|it| it.status == 202)
}

async fn through_kills(address: &str, mut half_way: impl AsyncFnMut()) {
    let (ledger, mut random) = (Ledger::new(LEDGER_SERVICE), fastrand::Rng::with_seed(1));
    let start = async || ledger.service_with(&[("STORE_URL", address), ("TASKS", "")]).await;
    let (mut services, mut accepted) = ([start().await, start().await, start().await], Vec::new());
    let (wanted, mut has_failed_over) = (scale("CHECKOUTS", 200) as usize, false);
    for order in 0.. {
        let service = &mut services[random.usize(..3)];
        accepted.extend(submit(&service.client, order).await.then_some(order));
        pause(15).await;
        if order % 16 == 15 {
            service.process.kill();
            *service = start().await;
        }
        if accepted.len() == wanted / 2 && !std::mem::replace(&mut has_failed_over, true) {
            half_way().await;
        } else if accepted.len() == wanted {
            break;
        }
    }
    all_end_once(&ledger, address, &accepted).await;
    assert!(ledger.runs().values().any(|runs| runs.len() > 1), "no kill hit a step");
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn on_redis() {
    let redis = Redis::with("appendonly yes").await;
    through_kills(&redis.url(), async || {}).await;
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn on_a_cluster_that_fails_over() {
    let (mut cluster, _replica) = Cluster::with_replica().await;
    through_kills(&cluster.address(), async || cluster.nodes[0].process.kill()).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn on_postgres() {
    let postgres = Postgres::start().await;
    through_kills(&postgres.url(), async || {}).await;
}
