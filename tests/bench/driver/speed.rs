//! Throughput and latency. Contenders take turns, and each ratio is taken within one round.

use idempotent_tests::{
    memcached::Memcached, postgres::Postgres, proxy::Proxy, redis::Redis, scale, topology::Cluster,
};

use crate::{
    chart,
    rig::{Load, Rig, Sample},
};

type Contender<'a> = (&'a str, &'a Rig, Load);

/// The lower quartile, the median and the upper quartile.
pub fn spread(values: impl Iterator<Item = f64>) -> [f64; 3] {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    [1, 2, 3].map(|quarter| values[values.len() * quarter / 4])
}

async fn race(contenders: &[Contender<'_>], replays: bool, rounds: u64) -> Vec<f64> {
    let mut samples: Vec<Vec<Sample>> = contenders.iter().map(|_| Vec::new()).collect();
    take_turns(contenders, replays, rounds, &mut samples).await;
    report(contenders.iter().map(|(name, ..)| *name), replays, &samples)
}

async fn take_turns(
    contenders: &[Contender<'_>],
    replays: bool,
    rounds: u64,
    samples: &mut [Vec<Sample>],
) {
    for round in 0..scale("ROUNDS", rounds) as usize {
        for turn in 0..contenders.len() {
            let at = (round + turn) % contenders.len();
            let (_, rig, load) = contenders[at];
            rig.redis.run("FLUSHALL").await;
            samples[at].push(rig.apply(Load { replays, ..load }).await);
        }
    }
}

/// Prints a row for each contender, and returns how many times as fast the first was.
fn report<'a>(
    names: impl IntoIterator<Item = &'a str>,
    replays: bool,
    samples: &[Vec<Sample>],
) -> Vec<f64> {
    let row = |(name, own): (&str, &Vec<Sample>)| {
        let [_, median, _] = spread(own.iter().map(|it| it.per_second / 1e3));
        let [_, p50, _] = spread(own.iter().map(|it| it.p50_ms));
        let [_, p99, _] = spread(own.iter().map(|it| it.p99_ms));
        let ratios = samples[0].iter().zip(own).map(|(first, it)| first.per_second / it.per_second);
        let ([low, ratio, high], keys) = (spread(ratios), if replays { "replays" } else { "new" });
        println!(
            "| {name} | {keys} | {median:.1} | {p50:.2} | {p99:.2} | {ratio:.2} ({low:.2}–{high:.2}) |"
        );
        ratio
    };
    names.into_iter().zip(samples).map(row).collect()
}

fn heading(what: &str, first: &str, load: Load) {
    let ways = if load.echoes { "each way" } else { "out" };
    println!("\n{what}: {} bytes {ways}, connections: {}\n", load.size, load.connections);
    println!("| | Keys | 1000 requests/s | p50 ms | p99 ms | {first} ÷ this |");
    println!("|---|---|---|---|---|---|");
}

async fn compare(what: &str, contenders: &[Contender<'_>], rounds: u64) -> [Vec<f64>; 2] {
    heading(what, contenders[0].0, contenders[0].2);
    [race(contenders, false, rounds).await, race(contenders, true, rounds).await]
}

pub async fn on_one_redis(load: Load, rounds: u64) {
    let rig = Rig::start("redis").await;
    let contenders = ["ours", "peer", "floor"].map(|route| (route, &rig, load.at(route)));
    compare("One Redis", &contenders, rounds).await;
}

/// It takes this many rounds to tell a few percent from the noise. They are spread over fresh
/// processes, so that no one start's luck decides: `ROUNDS` is for each of ten starts.
pub async fn beside_the_release() {
    let names = ["ours", "released"];
    for load in [Load::SMALL, Load::echoing(4000)] {
        heading("One Redis", names[0], load);
        for replays in [false, true] {
            let mut samples = [Vec::new(), Vec::new()];
            for _ in 0..10 {
                let ours = Rig::start("redis").await;
                let released = Rig::released(Redis::start().await, "redis").await;
                let contenders = [(names[0], &ours, load), (names[1], &released, load)];
                take_turns(&contenders, replays, 20, &mut samples).await;
            }
            report(names, replays, &samples);
        }
    }
}

pub async fn shards() {
    let (rig, load) = (Rig::on(Cluster::of_one_valkey().await, "redis").await, Load::SMALL);
    let released = Rig::released(Cluster::of_one_valkey().await, "redis").await;
    let contenders =
        [("ours", &rig, load), ("released", &released, load), ("floor", &rig, load.at("floor"))];
    compare("Valkey as a Cluster of one node", &contenders, 15).await;
}

pub async fn transaction() {
    let (postgres, load) = (Postgres::with("fsync = on").await, Load::SMALL.at("transaction"));
    let far = Proxy::to(postgres.port).await;
    far.delay_replies(2);
    for (port, place) in [(postgres.port, "on loopback"), (far.port, "2 ms on each reply")] {
        let rig = Rig::start(&Postgres::url_at(port)).await;
        let released = Rig::released(Redis::start().await, &Postgres::url_at(port)).await;
        let contenders = [
            ("ours", &rig, load),
            ("released", &released, load),
            ("by hand", &rig, load.at("by-hand")),
        ];
        heading(&format!("One insert in a transaction, with fsync, {place}"), "ours", load);
        race(&contenders, false, 15).await;
    }
}

pub async fn step_in() {
    let (postgres, load) = (Postgres::with("fsync = on").await, Load::SMALL.at("step-in"));
    let far = Proxy::to(postgres.port).await;
    far.delay_replies(2);
    for (port, place) in [(postgres.port, "on loopback"), (far.port, "2 ms on each reply")] {
        let rig = Rig::with_database(&Postgres::url_at(port)).await;
        heading(&format!("One insert in a step, with the keys in Redis, {place}"), "ours", load);
        race(&[("ours", &rig, load), ("by hand", &rig, load.at("by-hand"))], false, 15).await;
    }
}

pub async fn tasks() {
    let (postgres, load) = (Postgres::with("fsync = on").await, Load { size: 1, ..Load::SMALL });
    let rig = Rig::workflows(&postgres.url()).await;
    heading("Three steps on PostgreSQL, with fsync", "task", load);
    race(&["task", "steps", "dbos"].map(|route| (route, &rig, load.at(route))), false, 15).await;
}

pub async fn moving() {
    // A store that is part of a move does not serve alone, so there are two of each.
    let postgres = [Postgres::with("fsync = on").await, Postgres::with("fsync = on").await];
    let redis = [Redis::start().await, Redis::start().await];
    for (name, [new, same]) in [
        ("another Redis", redis.each_ref().map(Redis::url)),
        ("PostgreSQL", postgres.each_ref().map(Postgres::url)),
    ] {
        let (moving, alone) = (Rig::workflows(&new).await, Rig::workflows(&same).await);
        let contenders = [
            ("moving", &moving, Load::SMALL.at("moving/order")),
            ("old", &alone, Load::SMALL.at("old/order")),
            ("new", &alone, Load::SMALL.at("new/order")),
        ];
        compare(&format!("From Redis to {name}"), &contenders, 9).await;
    }
}

pub async fn holding() {
    let (rig, load) = (Rig::start("redis").await, Load::SMALL);
    compare("A route that holds", &["holding", "ours"].map(|it| (it, &rig, load.at(it))), 15).await;

    let far = Proxy::to(rig.redis.port).await;
    far.delay_replies(5);
    let (rig, load) = (Rig::start(&far.url()).await, Load { connections: 1, ..load });
    heading("The same, with 5 ms on each reply", "holding", load);
    race(&["holding", "ours"].map(|it| (it, &rig, load.at(it))), false, 5).await;
}

pub async fn encryption() {
    let (encrypted, clear) = (Rig::start("encrypted").await, Rig::start("redis").await);
    for load in [Load::SMALL, Load::echoing(4000)] {
        compare("Encryption", &[("encrypted", &encrypted, load), ("clear", &clear, load)], 15)
            .await;
    }
}

/// One request at a time, so that no time is spent in a queue.
pub async fn latency() {
    let rig = Rig::start("redis").await;
    for size in [196, 4000, 100_000] {
        let load = Load { connections: 1, ..Load::echoing(size) };
        compare("Latency", &[("ours", &rig, load), ("none", &rig, load.at("none"))], 5).await;
    }
}

pub async fn stores() {
    let postgres = Postgres::with("fsync = on").await;
    let memcached = Memcached::with(&["-M", "-m", "2048"]).await;
    let rigs = [
        ("Memory", Rig::start("memory").await),
        ("Redis", Rig::start("redis").await),
        ("Valkey Cluster", Rig::on(Cluster::of_one_valkey().await, "redis").await),
        ("ASP.NET layout", Rig::start("aspnet").await),
        ("Memcached", Rig::start(&memcached.url()).await),
        ("PostgreSQL", Rig::start(&postgres.url()).await),
    ];
    let load = Load::echoing(4000);
    let mut contenders = vec![("none", &rigs[0].1, load.at("none"))];
    contenders.extend(rigs.iter().map(|(name, rig)| (*name, rig, load)));
    let [new, replays] = compare("Each store", &contenders, 21).await;
    let bar = |at: usize| (contenders[at].0, [1.0 / new[at], 1.0 / replays[at]]);
    let chart = chart::bars(&Vec::from_iter((1..contenders.len()).map(bar)));
    std::fs::write("docs/cost.svg", chart).unwrap();
}
