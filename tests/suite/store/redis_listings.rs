//! A list, a count or an erasure on Redis is whole, or an error.

use std::pin::pin;

use futures::{StreamExt, TryStreamExt};
use idempotent_core::{Engine, Job, OnUnknown, RefusalCode};
use idempotent_tests::{
    jobs::{all_are, engine_at},
    redis::Redis,
    shards::Twemproxy,
    topology::Cluster,
};

async fn hold(engine: &Engine, count: u32) {
    for key in 0..count {
        let job = Job::new("charge", key).on_unknown(OnUnknown::Hold);
        let _ = engine.run(job, async |_| Err::<(), _>(())).await;
    }
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn a_listing_across_a_restart_is_not_short() {
    let mut redis = Redis::with("appendonly yes").await;
    let engine = engine_at(&redis.url());
    hold(&engine, 200).await;
    redis.query::<()>(&["EVAL", "for i = 1, 9000 do redis.call('SET', i, i) end", "0"]).await;
    let mut listing = pin!(engine.unfinished());
    listing.next().await.unwrap().unwrap();
    redis.restart().await;
    // Another call finds the broken connection first.
    all_are("ran", &engine, 0..1).await;
    let rest = listing.try_collect::<Vec<_>>().await;
    assert!(rest.as_ref().map_or(true, |rest| rest.len() == 199), "{:?}", rest.map(|it| it.len()));
    assert_eq!(engine.unfinished().count().await, 200);
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn a_listing_while_slots_move_is_not_short() {
    let cluster = Cluster::start().await;
    let engine = engine_at(&cluster.address());
    hold(&engine, 90).await;
    for from in 0..3 {
        let mut listing = pin!(engine.unfinished());
        listing.next().await.unwrap().unwrap();
        cluster.move_occupied_slots(from).await;
        let rest = listing.try_collect::<Vec<_>>().await.map(|rest| rest.len());
        assert!(rest.as_ref().map_or(true, |&rest| rest == 89), "{rest:?}");
    }
    assert_eq!(engine.unfinished().try_collect::<Vec<_>>().await.unwrap().len(), 90);

    // Keys may be on either side of a slot that is half moved.
    let target: String = cluster.nodes[1].query(&["CLUSTER", "MYID"]).await;
    let slots: String = cluster.nodes[0].query(&["CLUSTER", "NODES"]).await;
    let own = slots.lines().find(|it| it.contains("myself")).unwrap().rsplit([' ', '-']).next();
    cluster.nodes[0].run(&format!("CLUSTER SETSLOT {} MIGRATING {target}", own.unwrap())).await;
    let refusal = engine.erase(7).await.unwrap_err();
    assert!(format!("{refusal:?}").contains("slots are moving"), "{refusal:?}");
}

#[tokio::test]
#[ignore = "needs twemproxy: use tests/run"]
async fn twemproxy_with_one_shard_says_that_it_cannot_list() {
    let proxy = Twemproxy::over([Redis::start().await]).await;
    let engine = engine_at(&format!("127.0.0.1:{}", proxy.port));
    all_are("ran", &engine, 0..5).await;
    let refusal = engine.erase(7).await.unwrap_err();
    assert_eq!(refusal.code(), RefusalCode::NotConfigured, "{refusal:?}");
    assert!(format!("{refusal:?}").contains("cannot list"), "{refusal:?}");
}
