//! Three services under retries, resets, SIGKILL and broken Redis connections, checked against a
//! ledger outside Redis. `CHAOS_REQUESTS` sets the length.

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, HashMap},
    time::{Duration, Instant},
};

use futures::future::join_all;
use idempotent_tests::{
    client::Client, ledger::Ledger, new_key, pause, proxy::Proxy, redis::Redis, scale,
    topology::Cluster, until,
};

use crate::LEDGER_SERVICE;

const LONGEST: Duration = Duration::from_secs(20 * 60);

#[derive(Default)]
struct Run {
    clients: RefCell<Vec<Client>>,
    requests: Cell<u64>,
    faults: Cell<u64>,
    counts: RefCell<BTreeMap<String, u64>>,
    /// The path of each key, and the first response that was acknowledged for it.
    keys: RefCell<HashMap<String, (String, Option<String>)>>,
}

impl Run {
    fn count(&self, what: &str) {
        *self.counts.borrow_mut().entry(what.to_owned()).or_default() += 1;
    }

    async fn send(&self, path: &str, key: &str, pick: usize) {
        self.requests.set(self.requests.get() + 1);
        let client = self.clients.borrow()[pick % 3].clone();
        if pick.is_multiple_of(10) {
            if let Ok(connection) = client.raw(path, key, "Content-Length: 0\r\n").await {
                pause(2).await;
                connection.reset();
            }
            return self.count("client resets");
        }
        let Ok(reply) = client.post(path).key(key).try_send().await else {
            self.count("broken connections");
            return pause(20).await;
        };
        self.count(&reply.summary());
        match reply.summary().as_str() {
            "201" | "201 replay" => {
                let mut keys = self.keys.borrow_mut();
                let first = keys.get_mut(key).unwrap().1.get_or_insert(reply.text());
                assert_eq!(*first, reply.text(), "an acknowledged response changed");
            }
            "409 outcome-unknown" | "409 in-progress" | "503 store-unavailable" => pause(20).await,
            _ => panic!("{reply:?}"),
        }
    }
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn under_hold_no_key_runs_twice_and_no_response_changes() {
    let redis = Redis::start().await;
    let proxies = join_all((0..3).map(|_| Proxy::to(redis.port))).await;
    let fault = async |turn: u64, at: usize, milliseconds: u64| {
        let (proxy, name) =
            (&proxies[at], ["cut", "stall", "cut", "lost replies"][turn as usize % 4]);
        match name {
            "cut" => proxy.cut(),
            // Up to longer than both the store timeout and the lease.
            "stall" => {
                proxy.set_stalled(true);
                pause(milliseconds).await;
                proxy.set_stalled(false);
            }
            _ => proxy.lose_replies(pause(milliseconds / 6)).await,
        }
        name
    };
    no_key_runs_twice([0, 1, 2].map(|at| proxies[at].url()), fault).await;
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn so_too_on_a_cluster_that_fails_over() {
    let (cluster, replica) = Cluster::with_replica().await;
    let is_primary = async |node: &Redis| node.info("replication").await.contains("role:master");
    let fault = async |turn: u64, at: usize, milliseconds: u64| match turn {
        // The replica gets what the frozen primary had sent. It stays frozen.
        2 => {
            cluster.nodes[0].process.signal("STOP");
            until("the replica takes over", async || is_primary(&replica).await).await;
            "failover"
        }
        _ if turn.is_multiple_of(2) => {
            let node = &cluster.nodes[1 + at % 2];
            node.run(&format!("CLIENT PAUSE {}", milliseconds + 1)).await;
            node.run("PING").await;
            "stall"
        }
        _ => {
            [&replica, &cluster.nodes[1], &cluster.nodes[2]][at]
                .run("CLIENT KILL TYPE normal")
                .await;
            "cut"
        }
    };
    // Each service knows one node, as a plain connection string does.
    let addresses = [0, 1, 2].map(|at| format!("127.0.0.1:{}", cluster.nodes[1 + at % 2].port));
    no_key_runs_twice(addresses, fault).await;
}

/// `fault` gets its turn, one of the three services and a random time, and says what it did.
async fn no_key_runs_twice(
    addresses: [String; 3],
    fault: impl AsyncFn(u64, usize, u64) -> &'static str,
) {
    let (wanted, start) = (scale("CHAOS_REQUESTS", 5000), Instant::now());
    let (ledger, run) = (Ledger::new(LEDGER_SERVICE), Run::default());
    let mut services = join_all(addresses.iter().map(|it| ledger.service(it))).await;
    run.clients.replace(services.iter().map(|service| service.client.clone()).collect());
    let goes_on = || {
        assert!(start.elapsed() < LONGEST, "the run took too long");
        run.requests.get() < wanted || run.faults.get() < 12
    };

    let user = async |seed| {
        let mut random = fastrand::Rng::with_seed(seed);
        while goes_on() {
            let (key, path) = (new_key(), format!("/hold/{}", random.u8(..4) * 5));
            run.keys.borrow_mut().insert(key.clone(), (path.clone(), None));
            for _ in 0..2 {
                let at_once = (0..random.u8(1..4)).map(|_| run.send(&path, &key, random.usize(..)));
                join_all(at_once).await;
            }
        }
    };
    let faults = async {
        let mut random = fastrand::Rng::with_seed(1);
        while goes_on() {
            pause(random.u64(..300)).await;
            let (at, turn) = (random.usize(..3), run.faults.get());
            if turn.is_multiple_of(3) {
                services[at].process.kill();
                services[at] = ledger.service(&addresses[at]).await;
                run.clients.borrow_mut()[at] = services[at].client.clone();
                run.count("SIGKILL");
            } else {
                run.count(fault(turn - turn / 3 - 1, at, random.u64(..3000)).await);
            }
            run.faults.set(turn + 1);
        }
    };
    tokio::join!(join_all((0..64).map(user)), faults);

    let (keys, client) = (run.keys.take(), &services[0].client);
    let (keys, held) = (Vec::from_iter(keys), Cell::new(0));
    let settle = async |(key, (path, acknowledged)): &(String, (String, Option<String>))| {
        let mut reply = client.keyed(path, key).await;
        // A service that was idle through a failover has yet to learn of it.
        for _ in 0..3 {
            if reply.status == 503 {
                reply = client.keyed(path, key).await;
            }
        }
        if reply.status != 201 {
            reply.is("409 outcome-unknown");
            held.set(held.get() + 1);
            return acknowledged.clone().map(|receipt| (key.clone(), receipt));
        }
        assert!(acknowledged.as_ref().is_none_or(|first| *first == reply.text()), "{key} changed");
        Some((key.clone(), reply.text()))
    };
    let mut receipts = Vec::new();
    for batch in keys.chunks(64) {
        receipts.extend(join_all(batch.iter().map(settle)).await.into_iter().flatten());
    }
    let runs = ledger.runs();
    assert_eq!(runs.iter().find(|(_, receipts)| receipts.len() > 1), None, "a key ran twice");
    assert!(receipts.iter().all(|(key, receipt)| runs[key][0] == *receipt));
    assert!(held.get() * 4 < keys.len(), "{} of {} keys are held", held.get(), keys.len());
    let (requests, counts) = (run.requests.get(), run.counts.borrow());
    println!("{requests} requests, {} keys, {} held: {counts:?}", keys.len(), held.get());
}
