//! Services in processes of their own on one store, which are restarted, frozen and killed.

use futures::future::join_all;
use idempotent_tests::{
    client::Client, ledger::Ledger, memcached::Memcached, new_key, process::Service, redis::Redis,
    until,
};

use crate::{LEDGER_SERVICE, start_example};

async fn two_services(store: &str) -> (Ledger, Service, Service) {
    let ledger = Ledger::new(LEDGER_SERVICE);
    let (one, other) = (ledger.service(store).await, ledger.service(store).await);
    (ledger, one, other)
}

/// Makes a test of each scenario on each store.
macro_rules! on_each_store {
    ($($scenario:ident),*) => {$(
        mod $scenario {
            #[tokio::test]
            #[ignore = "needs Redis: use tests/run"]
            async fn on_redis() {
                let redis = super::Redis::start().await;
                super::$scenario(&redis.url()).await;
                for name in redis.keys().await {
                    assert_ne!(redis.query::<i64>(&["PTTL", &name]).await, -1);
                }
            }

            #[tokio::test]
            #[ignore = "needs Memcached: use tests/run"]
            async fn on_memcached() {
                let memcached = super::Memcached::start().await;
                super::$scenario(&memcached.url()).await;
            }
        }
    )*};
}

on_each_store!(
    a_key_runs_again_once_its_ttl_has_passed,
    a_handler_four_times_as_long_as_its_lease_runs_once,
    a_frozen_owner_cannot_overwrite_the_new_owners_result,
    under_hold_a_frozen_owner_is_not_replaced_and_its_late_save_counts,
    after_sigkill_a_key_reruns_or_is_held,
    sigterm_lets_handlers_finish_with_or_without_their_client
);

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn the_orders_example_runs_once_replays_after_a_restart_and_runs_after_its_ttl() {
    let redis = Redis::start().await;
    let start = async || start_example("orders", &[("REDIS_URL", &redis.url())]).await;
    for path in ["/api/orders", "/api/orders_mini"] {
        let key = new_key();
        let order = |client: &Client| {
            client.post(path).header("Idempotence-Key", &key).json(r#"{"BuyerId": 123}"#).send()
        };
        let services = [start().await, start().await];
        let mut replies = join_all((0..200).map(|n| order(&services[n % 2].client))).await;
        replies.sort_by_key(|reply| reply.is_replay());
        let first = replies.remove(0).is("201");
        replies.iter().for_each(|reply| reply.replays(&first));

        drop(services);
        let restarted = start().await;
        order(&restarted.client).await.replays(&first);

        // The hour is checked, and then cut short.
        let name = redis.keys().await.remove(0);
        assert!((3400..=3600).contains(&redis.query::<i64>(&["TTL", &name]).await));
        redis.run(&format!("PEXPIRE {name} 1")).await;
        until("it expires", async || redis.keys().await.is_empty()).await;
        assert_ne!(order(&restarted.client).await.is("201").body, first.body);
        redis.run("FLUSHALL").await;
    }
}

async fn a_key_runs_again_once_its_ttl_has_passed(store: &str) {
    let (ledger, one, other) = two_services(store).await;
    let start = std::time::Instant::now();
    one.client.keyed("/brief/0", "k").await.is("201");
    until("it runs again", async || other.client.keyed("/brief/0", "k").await.summary() == "201")
        .await;
    assert!(start.elapsed().as_secs() >= 2);
    assert_eq!(ledger.count("k"), 2);
}

async fn a_handler_four_times_as_long_as_its_lease_runs_once(store: &str) {
    let (ledger, one, other) = two_services(store).await;
    let clients = [&one.client, &other.client];
    let replies = join_all((0..50).map(|n| clients[n % 2].keyed("/rerun?8000", "k"))).await;
    assert!(replies.iter().all(|reply| reply.status == 201 && reply.body == replies[0].body));
    assert_eq!(ledger.count("k"), 1);
}

async fn a_frozen_owner_cannot_overwrite_the_new_owners_result(store: &str) {
    let (ledger, frozen, other) = two_services(store).await;
    let take_over = async {
        ledger.reaches("k", 1).await;
        frozen.process.signal("STOP");
        let second = other.client.keyed("/rerun?0", "k").await.is("201");
        frozen.process.signal("CONT");
        second
    };
    let (first, second) = tokio::join!(frozen.client.keyed("/rerun?1500", "k"), take_over);
    assert_ne!(first.is("201").body, second.body);
    for service in [&frozen, &other] {
        service.client.keyed("/rerun?0", "k").await.replays(&second);
    }
}

async fn under_hold_a_frozen_owner_is_not_replaced_and_its_late_save_counts(store: &str) {
    let (ledger, frozen, other) = two_services(store).await;
    let freeze = async {
        ledger.reaches("k", 1).await;
        frozen.process.signal("STOP");
        other.client.keyed("/hold/1500", "k").await.is("409 outcome-unknown");
        frozen.process.signal("CONT");
    };
    let (first, ()) = tokio::join!(frozen.client.keyed("/hold/1500", "k"), freeze);
    other.client.keyed("/hold/1500", "k").await.replays(&first);
}

async fn after_sigkill_a_key_reruns_or_is_held(store: &str) {
    let (ledger, mut killed, other) = two_services(store).await;
    let mut connections = Vec::new();
    for (path, key) in [("/rerun?60000", "rerun"), ("/hold/60000", "hold")] {
        connections.push(killed.client.raw(path, key, "Content-Length: 0\r\n").await.unwrap());
        ledger.reaches(key, 1).await;
    }
    killed.process.kill();
    other.client.keyed("/rerun?0", "rerun").await.is("201");
    other.client.keyed("/hold/60000", "hold").await.is("409 outcome-unknown");
    assert_eq!((ledger.count("rerun"), ledger.count("hold")), (2, 1));
}

async fn sigterm_lets_handlers_finish_with_or_without_their_client(store: &str) {
    let (ledger, other, _) = two_services(store).await;
    for key in ["connected", "reset"] {
        // Its second worker is idle, and would be the first to exit.
        let mut stopped = ledger.service(store).await;
        let headers = "Content-Length: 0\r\nConnection: close\r\n";
        let mut connection = stopped.client.raw("/hold/3000", key, headers).await.ok();
        ledger.reaches(key, 1).await;
        if let Some(connection) = connection.take_if(|_| key == "reset") {
            connection.reset();
            stopped.process.says("actix dropped a request").await;
        }
        stopped.process.signal("TERM");
        let receipt = ledger.runs()[key][0].clone();
        if let Some(connection) = connection {
            assert!(connection.read_to_end().await.ends_with(&receipt));
        }
        until("the service exits", async || stopped.process.has_exited()).await;
        assert_eq!(other.client.keyed("/hold/3000", key).await.is("201 replay").text(), receipt);
    }
}
