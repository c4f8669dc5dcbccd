//! Redis as it runs in production: behind TLS, under Sentinels, and as a Cluster.

use std::path::PathBuf;

use futures::future::join_all;
use tempfile::TempDir;

use crate::{process::free_port, redis::Redis, until};

pub struct Tls {
    pub redis: Redis,
    pub port: u16,
    pub certificate: PathBuf,
    _folder: TempDir,
}

impl Tls {
    /// A server with a self-signed certificate for `localhost`.
    pub async fn start(settings: &str) -> Self {
        let (folder, port) = (TempDir::new().unwrap(), free_port());
        let made = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
        let (certificate, key) = (folder.path().join("cert.pem"), folder.path().join("key.pem"));
        std::fs::write(&certificate, made.cert.pem()).unwrap();
        std::fs::write(&key, made.signing_key.serialize_pem()).unwrap();
        let files = format!("tls-cert-file {certificate:?}\ntls-key-file {key:?}");
        let settings = format!("tls-port {port}\ntls-auth-clients no\n{files}\n{settings}");
        Self { redis: Redis::with(&settings).await, port, certificate, _folder: folder }
    }
}

pub async fn replica_of(primary: &Redis) -> Redis {
    replica_with(primary, "").await
}

async fn replica_with(primary: &Redis, settings: &str) -> Redis {
    let replica = Redis::with(&format!("replicaof 127.0.0.1 {}\n{settings}", primary.port)).await;
    until("the replica is in step", async || {
        primary.info("replication").await.contains("state=online")
            && replica.info("replication").await.contains("master_link_status:up")
    })
    .await;
    // A new replica gets no writes until its first acknowledgement, up to a second later.
    primary.run("SET probe 1 PX 5000").await;
    until("writes reach the replica", async || replica.keys().await == ["probe"]).await;
    primary.run("DEL probe").await;
    replica
}

pub struct Sentinels {
    pub primary: Redis,
    pub replica: Redis,
    pub sentinels: Vec<Redis>,
}

impl Sentinels {
    pub async fn start() -> Self {
        Self::with("", "").await
    }

    /// With lines of configuration for the two servers, and for the Sentinels.
    pub async fn with(servers: &str, sentinels: &str) -> Self {
        let primary = Redis::with(servers).await;
        let replica = replica_with(&primary, servers).await;
        let settings = format!(
            "sentinel monitor shop 127.0.0.1 {} 2\nsentinel down-after-milliseconds shop 1000\n\
             sentinel failover-timeout shop 3000\n{sentinels}",
            primary.port
        );
        let launch = |_| Redis::launch("redis-server".into(), &settings, &["--sentinel"]);
        let sentinels = join_all((0..3).map(launch)).await;
        for sentinel in &sentinels {
            let ready = async || sentinel.info("sentinel").await.contains("slaves=1,sentinels=3");
            until("the Sentinels have met", ready).await;
        }
        Self { primary, replica, sentinels }
    }

    pub fn address(&self) -> String {
        format!("{},serviceName=shop", hosts(&self.sentinels))
    }
}

fn hosts(servers: &[Redis]) -> String {
    servers.iter().map(|it| format!("127.0.0.1:{}", it.port)).collect::<Vec<_>>().join(",")
}

async fn cluster_node(settings: &str) -> Redis {
    Redis::launch(
        "redis-server".into(),
        settings,
        &["--cluster-enabled", "yes", "--appendonly", "yes"],
    )
    .await
}

pub struct Cluster {
    /// The primaries that it started with.
    pub nodes: Vec<Redis>,
}

impl Cluster {
    /// Three primaries, with a third of the slots each.
    pub async fn start() -> Self {
        Self::of(3, "").await
    }

    /// Primaries with an equal share of the slots each.
    pub async fn of(count: usize, settings: &str) -> Self {
        let nodes = join_all((0..count).map(|_| cluster_node(settings))).await;
        for (index, node) in nodes.iter().enumerate() {
            let slots = index * 16384 / count..(index + 1) * 16384 / count;
            let slots: String = slots.map(|slot| format!(" {slot}")).collect();
            node.run(&format!("CLUSTER ADDSLOTS{slots}")).await;
            node.run(&format!("CLUSTER SET-CONFIG-EPOCH {}", index + 1)).await;
        }
        for node in &nodes[1..] {
            node.run(&format!("CLUSTER MEET 127.0.0.1 {}", nodes[0].port)).await;
        }
        for node in &nodes {
            let is_up =
                async || node.query::<String>(&["CLUSTER", "INFO"]).await.contains("state:ok");
            until("the Cluster is up", is_up).await;
        }
        Self { nodes }
    }

    /// A Valkey that has every slot, as a managed server with one endpoint does.
    pub async fn of_one_valkey() -> Redis {
        let valkey = std::env::var_os("VALKEY_SERVER").expect("tests/run sets VALKEY_SERVER");
        let node = Redis::launch(valkey.into(), "", &["--cluster-enabled", "yes"]).await;
        node.run("CLUSTER ADDSLOTSRANGE 0 16383").await;
        let is_up = async || node.query::<String>(&["CLUSTER", "INFO"]).await.contains("state:ok");
        until("the Cluster is up", is_up).await;
        node
    }

    /// Three primaries, and a replica of the first that takes over after three seconds.
    pub async fn with_replica() -> (Self, Redis) {
        Self::of_with_replica(3).await
    }

    pub async fn of_with_replica(count: usize) -> (Self, Redis) {
        let settings = "cluster-node-timeout 3000\ncluster-require-full-coverage no\n\
                        cluster-replica-validity-factor 0\nrepl-ping-replica-period 1";
        let (cluster, replica) = tokio::join!(Self::of(count, settings), cluster_node(settings));
        let primary = &cluster.nodes[0];
        let id: String = primary.query(&["CLUSTER", "MYID"]).await;
        replica.run(&format!("CLUSTER MEET 127.0.0.1 {}", primary.port)).await;
        let follows =
            async || replica.try_query::<()>(&["CLUSTER", "REPLICATE", &id]).await.is_ok();
        until("the replica knows its primary", follows).await;
        until("the replica is in step", async || {
            let state = primary.info("replication").await;
            state.contains("state=online") && !state.contains("online,offset=0,")
        })
        .await;
        // A node lists a replica only once gossip has told it that the replica has data.
        for node in &cluster.nodes {
            let lists = async || {
                let slots: deadpool_redis::redis::Value = node.query(&["CLUSTER", "SLOTS"]).await;
                format!("{slots:?}").contains(&format!("int({})", replica.port))
            };
            until("every node lists the replica", lists).await;
        }
        (cluster, replica)
    }

    pub fn address(&self) -> String {
        hosts(&self.nodes)
    }

    /// Moves each slot that holds a record on one node to the next node. Returns how many.
    pub async fn move_occupied_slots(&self, from: usize) -> usize {
        let (source, target) = (&self.nodes[from % 3], &self.nodes[(from + 1) % 3]);
        let source_id: String = source.query(&["CLUSTER", "MYID"]).await;
        let target_id: String = target.query(&["CLUSTER", "MYID"]).await;
        let mut slots = std::collections::BTreeSet::new();
        for key in source.keys().await {
            slots.insert(source.query::<u16>(&["CLUSTER", "KEYSLOT", &key]).await.to_string());
        }
        for slot in &slots {
            target.run(&format!("CLUSTER SETSLOT {slot} IMPORTING {source_id}")).await;
            source.run(&format!("CLUSTER SETSLOT {slot} MIGRATING {target_id}")).await;
            for key in source.query::<Vec<String>>(&["CLUSTER", "GETKEYSINSLOT", slot, "100"]).await
            {
                source.run(&format!("MIGRATE 127.0.0.1 {} {key} 0 5000", target.port)).await;
            }
            // Calls for the key are answered with ASK meanwhile, and with MOVED afterwards.
            crate::pause(10).await;
            for node in [target, source, &self.nodes[(from + 2) % 3]] {
                node.run(&format!("CLUSTER SETSLOT {slot} NODE {target_id}")).await;
            }
        }
        slots.len()
    }
}
