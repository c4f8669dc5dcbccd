//! A Cluster that is named by one primary, which fails while the service is idle.

use idempotent_core::{Engine, Lookup};
use idempotent_tests::{
    jobs::{engine_at, run, summary},
    topology::Cluster,
    until,
};

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn any_first_call_finds_the_other_nodes() {
    // With one primary, no redirection tells of the others.
    let (mut cluster, replica) = Cluster::of_with_replica(1).await;
    let new = || engine_at(&cluster.nodes[0].url());
    let engines: [(&str, Engine); 4] = [
        ("a claim", new()),
        ("a claim that needs no `INFO`", new().allow_eviction()),
        ("a ping", new()),
        ("a read", new()),
    ];
    assert_eq!(summary(&run(&engines[0].1, 0).await), "ran");
    assert_eq!(summary(&run(&engines[1].1, 1).await), "ran");
    engines[2].1.ping().await.unwrap();
    assert!(engines[3].1.status(&Lookup::new("job", "absent")).await.unwrap().is_none());

    cluster.nodes[0].process.kill();
    replica.run("CLUSTER FAILOVER TAKEOVER").await;
    let mut keys = 100..;
    for (first_call, engine) in &engines {
        let runs = async || summary(&run(engine, keys.next().unwrap()).await) == "ran";
        until(&format!("the replica serves after {first_call}"), runs).await;
    }
}
