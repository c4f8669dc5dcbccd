//! The store goes away for longer than a lease, and no server dies.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use actix_web::{HttpResponse, post, web};
use idempotent_actix::{
    Attempt, Idempotency, Job, KeyState, Lookup, OnUnknown, Task, idempotent, testing::TestStore,
};
use idempotent_tests::{
    app::{Probe, Runs, Server},
    jobs::{engine_at, summary},
    pause,
    postgres::Postgres,
    proxy::Proxy,
    until,
};

use super::{LONG, durable_redis, end_of, once_held, state};

const LEASE: Duration = Duration::from_secs(2);
/// Long enough that a poll often comes between two tries at a renewal.
const FLEET_LEASE: Duration = Duration::from_secs(6);
const OUTAGE_MS: u64 = 7000;
const TASKS: u32 = 30;

/// Its result is the number of its attempt. The key's parity chooses its gate.
fn gated(
    idempotency: &Idempotency,
    gates: &Arc<[Probe; 2]>,
    on_unknown: OnUnknown,
    lease: Duration,
) -> Task<u32, u32> {
    let gates = gates.clone();
    let work = async move |attempt: Attempt, key: u32| {
        gates[key as usize % 2].add_and_wait().await;
        // Spreads the saves and their retries over a second, so that some come after a poll.
        pause(u64::from(key * 1000 / TASKS)).await;
        anyhow::Ok(attempt.number())
    };
    idempotency.task("gated", work).lease(lease).on_unknown(on_unknown).start()
}

/// Half of the tasks succeed while the store is away, and the others run on until it is back.
struct Fleet {
    servers: Vec<(Idempotency, Task<u32, u32>)>,
    gates: Arc<[Probe; 2]>,
}

impl Fleet {
    async fn start(address: &str, size: usize, on_unknown: OnUnknown) -> Self {
        let (gates, mut servers) = (Arc::<[Probe; 2]>::default(), Vec::new());
        for _ in 0..size {
            let connected = Idempotency::connect(address).await.unwrap();
            let idempotency = connected.prefix(&format!("{on_unknown:?}-{size}"));
            let task = gated(&idempotency, &gates, on_unknown, FLEET_LEASE);
            servers.push((idempotency, task));
            // Servers do not poll in step, and nor do tasks renew in step.
            pause(170).await;
        }
        for key in 0..TASKS {
            servers[key as usize % size].1.submit(key, &key).await.unwrap();
            pause(15).await;
        }
        let fleet = Self { servers, gates };
        until("all run", async || fleet.runs() == TASKS).await;
        fleet
    }

    fn runs(&self) -> u32 {
        self.gates.iter().map(|gate| gate.count() as u32).sum()
    }

    /// How many runs there were, and how many tasks were held.
    async fn finish(&self) -> (u32, u32) {
        self.gates[1].open_gate();
        let (idempotency, mut held) = (&self.servers[0].0, 0);
        until("the store answers", async || idempotency.ping().await.is_ok()).await;
        for key in 0..TASKS {
            held += u32::from(end_of(idempotency, "gated", key).await != KeyState::Succeeded);
        }
        (self.runs(), held)
    }
}

async fn nothing_runs_twice_or_is_held(address: &str, mut set_down: impl AsyncFnMut(bool)) {
    let mut fleets = Vec::new();
    for size in [1, 3] {
        for on_unknown in [OnUnknown::Rerun, OnUnknown::Hold] {
            fleets.push(Fleet::start(address, size, on_unknown).await);
        }
    }
    set_down(true).await;
    fleets.iter().for_each(|fleet| fleet.gates[0].open_gate());
    pause(OUTAGE_MS).await;
    set_down(false).await;
    pause(3000).await;
    let ends = futures::future::join_all(fleets.iter().map(Fleet::finish)).await;
    assert_eq!(ends, [(TASKS, 0); 4], "one server that reruns, one that holds, then three of each");
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn a_clean_restart_of_redis_reruns_and_holds_nothing() {
    let mut redis = durable_redis().await;
    let address = redis.url();
    let set_down = async |down| if down { redis.stop().await } else { redis.restart().await };
    nothing_runs_twice_or_is_held(&address, set_down).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn an_outage_of_postgres_reruns_and_holds_nothing() {
    let postgres = Postgres::with("max_connections = 300").await;
    let proxy = Proxy::to(postgres.port).await;
    let set_down = async |down| proxy.set_down(down);
    nothing_runs_twice_or_is_held(&Postgres::url_at(proxy.port), set_down).await;
}

#[tokio::test]
async fn a_server_never_takes_over_or_holds_what_it_runs() {
    for on_unknown in [OnUnknown::Rerun, OnUnknown::Hold] {
        let (store, gates) = (TestStore::new(), Arc::<[Probe; 2]>::default());
        let idempotency = Idempotency::new(store.clone());
        let task = gated(&idempotency, &gates, on_unknown, LEASE);
        task.submit(0, &0).await.unwrap();
        gates[0].reaches(1).await;
        for _ in 0..250 {
            store.advance(2 * LEASE);
            pause(10).await;
        }
        assert_eq!(gates[0].count(), 1, "{on_unknown:?}");
        let entry = idempotency.find_unfinished(&Lookup::new("gated", 0)).await.unwrap().unwrap();
        assert_eq!(entry.last_error(), None, "{on_unknown:?}");
        gates[0].open_gate();
        assert_eq!(task.wait(0, LONG).await.unwrap(), Some(1));
    }
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn the_first_server_back_spares_a_late_owner_but_not_a_dead_one() {
    let (redis, gates) = (durable_redis().await, Arc::<[Probe; 2]>::default());
    let (late, dead, first) =
        tokio::join!(Proxy::to(redis.port), Proxy::to(redis.port), Proxy::to(redis.port));
    let [on_late, on_dead, on_first] = [&late, &dead, &first].map(|proxy| {
        gated(&Idempotency::redis(proxy.url()).unwrap(), &gates, OnUnknown::Rerun, LEASE)
    });
    on_late.submit(0, &0).await.unwrap();
    on_dead.submit(1, &1).await.unwrap();
    tokio::join!(gates[0].reaches(1), gates[1].reaches(1));
    [&late, &dead, &first].iter().for_each(|proxy| proxy.set_down(true));
    pause(OUTAGE_MS + 1000).await;
    first.set_down(false);
    pause(2000).await;
    late.set_down(false);

    gates[1].reaches(2).await;
    gates.iter().for_each(Probe::open_gate);
    assert_eq!(on_first.wait(0, LONG).await.unwrap(), Some(1));
    assert_eq!(on_first.wait(1, LONG).await.unwrap(), Some(2));
    assert_eq!(gates[0].count(), 1);
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn a_step_waits_for_the_store() {
    let (mut redis, gate) = (durable_redis().await, Arc::<Probe>::default());
    let (idempotency, inside) = (redis.idempotency(), gate.clone());
    let work = async move |attempt: Attempt, _: ()| {
        let charge = attempt.step("charge", async { anyhow::Ok(inside.add_and_wait().await) });
        anyhow::Ok((charge.await?, attempt.step("ship", async { anyhow::Ok(inside.add()) }).await?))
    };
    let task = idempotency.task("steps", work).lease(LEASE).on_unknown(OnUnknown::Hold).start();
    task.submit(1, &()).await.unwrap();
    gate.reaches(1).await;
    redis.stop().await;
    gate.open_gate();
    pause(OUTAGE_MS).await;
    redis.restart().await;
    until("the store answers", async || idempotency.ping().await.is_ok()).await;
    // Until its owner renews, work that holds looks as if it needed a person.
    until("it ends, or has an error", async || {
        let entry = idempotency.find_unfinished(&Lookup::new("steps", 1)).await.unwrap();
        assert_eq!(entry.as_ref().and_then(|it| it.last_error()), None);
        entry.is_none()
    })
    .await;
    assert_eq!(task.wait(1, LONG).await.unwrap(), Some((1, 2)));
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn a_late_result_replaces_a_hold_unless_a_person_has_acted() {
    let (redis, gates) = (durable_redis().await, Arc::<[Probe; 2]>::default());
    let proxy = Proxy::to(redis.port).await;
    let (owner, other) = (Idempotency::redis(proxy.url()).unwrap(), redis.idempotency());
    let task = gated(&owner, &gates, OnUnknown::Hold, LEASE);
    for key in [0, 1] {
        task.submit(key, &0).await.unwrap();
    }
    gates[0].reaches(2).await;
    proxy.set_down(true);
    let task = gated(&other, &gates, OnUnknown::Hold, LEASE);
    for key in [0, 1] {
        once_held(&other, "gated", key).await;
    }
    assert!(other.resolve(&Lookup::new("gated", 1), HttpResponse::Ok().json(77)).await.unwrap());

    gates[0].open_gate();
    proxy.set_down(false);
    assert!(owner.drain(LONG).await);
    assert_eq!(state(&other, "gated", 0).await, Some(KeyState::Succeeded));
    assert_eq!(task.wait(0, LONG).await.unwrap(), Some(1));
    assert_eq!(task.wait(1, LONG).await.unwrap(), Some(77));
    assert_eq!((other.count_held().await.unwrap(), gates[0].count()), (0, 2));
}

/// Retries all through an outage, and gives the first answer after it. The owner's store is back last.
async fn retry_through_outage(
    owners: &Proxy,
    others: &Proxy,
    retry: impl AsyncFn() -> String,
) -> String {
    owners.set_down(true);
    others.set_down(true);
    let start = Instant::now();
    while start.elapsed() < Duration::from_millis(OUTAGE_MS) {
        assert!(retry().await.contains("store-unavailable"));
        pause(200).await;
    }
    others.set_down(false);
    let mut answer = String::new();
    until("the retry reaches the store", async || {
        answer = retry().await;
        !answer.contains("store-unavailable")
    })
    .await;
    owners.set_down(false);
    answer
}

#[post("/pay")]
#[idempotent(lease_seconds = 2, wait_ms = 0)]
async fn pay(runs: Runs) -> HttpResponse {
    HttpResponse::Created().json(runs.add_and_wait().await)
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn a_retried_request_gives_the_owner_time_to_renew() {
    let redis = durable_redis().await;
    let (owners, others) = tokio::join!(Proxy::to(redis.port), Proxy::to(redis.port));
    let [owner, other] = [&owners, &others].map(|proxy| {
        let routes = |app: &mut web::ServiceConfig| _ = app.service(pay);
        Server::start(Idempotency::redis(proxy.url()).unwrap(), routes)
    });
    other.runs.open_gate();
    let retries = async {
        owner.runs.reaches(1).await;
        let retry = async || other.keyed("/pay", "k").await.summary();
        assert_eq!(retry_through_outage(&owners, &others, retry).await, "409 in-progress");
        owner.runs.open_gate();
    };
    tokio::join!(owner.keyed("/pay", "k"), retries);
    until("it is saved", async || other.keyed("/pay", "k").await.is_replay()).await;
    assert_eq!((owner.runs.count(), other.runs.count()), (1, 0));
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn a_retried_job_gives_the_owner_time_to_renew() {
    let (redis, gate) = (durable_redis().await, Probe::default());
    let (owners, others) = tokio::join!(Proxy::to(redis.port), Proxy::to(redis.port));
    let (owner, other) = (engine_at(&owners.url()), engine_at(&others.url()));
    let job = || Job::new("pay", 1).lease(LEASE).wait(Duration::ZERO);
    let retry =
        async || summary(&other.run(job(), async |_| anyhow::Ok(gate.add())).await).to_owned();
    let retries = async {
        gate.reaches(1).await;
        assert_eq!(retry_through_outage(&owners, &others, &retry).await, "in-progress");
        gate.open_gate();
    };
    let first = owner.run(job(), async |_| anyhow::Ok(gate.add_and_wait().await));
    let (_outcome, ()) = tokio::join!(first, retries);
    until("it is saved", async || retry().await == "replayed").await;
    assert_eq!(gate.count(), 1);
}
