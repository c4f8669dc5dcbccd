//! A store's host name gets another address. The service runs with a hosts file of its own.

use deadpool_redis::{Config, Runtime};
use idempotent_core::{Engine, RedisStore};
use idempotent_tests::{
    jobs::all_are,
    ledger::Ledger,
    memcached::Memcached,
    new_key, pause,
    process::{Service, free_port},
    proxy::Proxy,
    redis::Redis,
    until,
};
use tempfile::NamedTempFile;

use crate::LEDGER_SERVICE;

/// The name `store.test`, with a server behind each of two loopback addresses.
struct Name {
    hosts: NamedTempFile,
    doors: [Proxy; 2],
    ledger: Ledger,
}

impl Name {
    async fn of(first: u16, second: u16) -> Self {
        let port = free_port();
        let doors =
            [Proxy::at("127.0.0.1", port, first).await, Proxy::at("127.0.0.2", port, second).await];
        Self { hosts: NamedTempFile::new().unwrap(), doors, ledger: Ledger::new(LEDGER_SERVICE) }
    }

    fn point_at(&self, door: usize) {
        std::fs::write(&self.hosts, format!("127.0.0.{} store.test\n", door + 1)).unwrap();
    }

    async fn service(&self, scheme: &str) -> Service {
        self.point_at(0);
        let url = format!("{scheme}://store.test:{}", self.doors[0].port);
        let hosts = ("NSS_WRAPPER_HOSTS", self.hosts.path().to_str().unwrap());
        let wrapper = ("LD_PRELOAD", "libnss_wrapper.so");
        self.ledger.service_with(&[("STORE_URL", &url), hosts, wrapper]).await
    }
}

async fn order(service: &Service) -> u16 {
    service.client.keyed("/hold/0", &new_key()).await.status
}

#[tokio::test]
#[ignore = "needs Redis, Memcached and nss_wrapper: use tests/run"]
async fn connections_follow_a_name_and_stay_where_it_has_several_addresses() {
    let redis_moves = async {
        let (old, new) = tokio::join!(Redis::start(), Redis::start());
        let name = Name::of(old.port, new.port).await;
        let service = name.service("redis").await;
        assert_eq!([order(&service).await, order(&service).await], [201; 2]);
        pause(1100).await;
        name.point_at(1);
        until("the new server has a key", async || {
            pause(300).await;
            assert_eq!(order(&service).await, 201);
            !new.keys().await.is_empty()
        })
        .await;
    };
    let redis_has_two = async {
        let redis = Redis::start().await;
        let name = Name::of(redis.port, redis.port).await;
        let service = name.service("redis").await;
        assert_eq!(order(&service).await, 201);
        for turn in 1..8 {
            name.point_at(turn % 2);
            pause(3000).await;
            assert_eq!(order(&service).await, 201);
        }
        let open = redis.query::<String>(&["CLIENT", "LIST"]).await;
        let is_first =
            |line: &str| line.split(' ').any(|it| it.starts_with("age=2") && it.len() == 6);
        assert!(open.lines().any(is_first), "{open}");
    };
    let memcached_moves = async {
        let (mut old, new) = tokio::join!(Memcached::start(), Memcached::start());
        let name = Name::of(old.port, new.port).await;
        let service = name.service("memcached").await;
        assert_eq!(order(&service).await, 201);
        pause(1100).await;
        old.process.kill();
        name.point_at(1);
        until("it recovers", async || order(&service).await == 201).await;
    };
    let pool_moves = async {
        let (old, new) = tokio::join!(Redis::start(), Redis::start());
        let proxy = Proxy::to(old.port).await;
        let pool = Config::from_url(proxy.url()).create_pool(Some(Runtime::Tokio1)).unwrap();
        let (engine, mut keys) = (Engine::new(RedisStore::from_pool(pool)), 1..);
        all_are("ran", &engine, 0..1).await;
        proxy.redirect(new.port);
        until("the pool's new server has a key", async || {
            pause(300).await;
            let key = keys.next().unwrap();
            all_are("ran", &engine, key..key + 1).await;
            !new.keys().await.is_empty()
        })
        .await;
    };
    tokio::join!(redis_moves, redis_has_two, memcached_moves, pool_moves);
}
