//! What sleeping tasks cost, and what submitting many in one call gains.

use std::time::Instant;

use idempotent_tests::{new_key, pause, postgres::Postgres, proxy::Proxy, scale};

use crate::{
    rig::{Rig, number_after, patiently},
    speed::spread,
};

async fn commands(rig: &Rig) -> f64 {
    number_after(&rig.redis.info("stats").await, "total_commands_processed:")
}

async fn commands_in(rig: &Rig, seconds: u64) -> f64 {
    let before = commands(rig).await;
    pause(seconds * 1000).await;
    commands(rig).await - before
}

async fn median_ms(rounds: usize, call: impl AsyncFn()) -> f64 {
    let mut times = Vec::new();
    for _ in 0..rounds {
        let start = Instant::now();
        call().await;
        times.push(start.elapsed());
    }
    times.sort();
    times[rounds / 2].as_secs_f64() * 1e3
}

async fn count_held_ms(rig: &Rig) -> f64 {
    let start = Instant::now();
    assert_eq!(patiently(rig.service.client.post("/held")).await, "100");
    start.elapsed().as_secs_f64() * 1e3
}

/// A server that has started on a Redis with this many sleeping tasks. It prints its row.
async fn beside_sleepers(count: u64) -> Rig {
    let rig = Rig::workflows("redis").await;
    for _ in 0..100 {
        rig.service.client.keyed("/stuck", &new_key()).await.is("502");
    }
    patiently(rig.service.client.post(&format!("/sleepers/{count}"))).await;
    pause(5000).await;
    let rig = rig.restart_workflows().await;
    let (idle, own) = (commands_in(&rig, 10).await, rig.service_mib("VmRSS"));
    // The first list begins a sweep, if one is due.
    let before = commands(&rig).await;
    count_held_ms(&rig).await;
    while commands_in(&rig, 1).await > 100.0 {}
    let (sweep, redis) = (commands(&rig).await - before, rig.redis_bytes().await / 1048576.0);
    println!("| {count} | {idle} | {own:.0} | {sweep} | {redis:.0} |");
    rig
}

pub async fn sleeping() {
    const TURNS: u32 = 101;
    println!("\nSleeping tasks, beside 100 held keys\n");
    println!(
        "| Tasks | Redis commands in 10 idle s | Service MiB | Commands in a sweep | Redis MiB |"
    );
    println!("|---|---|---|---|---|");
    let few = beside_sleepers(1000).await;
    let many = beside_sleepers(scale("SLEEPERS", 1_000_000)).await;
    // The first rig has had minutes to grow cold.
    count_held_ms(&few).await;
    let (before, mut turns) = ([commands(&few).await, commands(&many).await], Vec::new());
    for _ in 0..TURNS {
        turns.push([count_held_ms(&few).await, count_held_ms(&many).await]);
    }
    println!("\nA page of the 100 held keys, in {TURNS} turns\n");
    println!("| Sleeping tasks | Redis commands | ms | This ÷ few |\n|---|---|---|---|");
    for (at, (name, rig)) in [("Few", &few), ("Many", &many)].into_iter().enumerate() {
        let each = (commands(rig).await - before[at]) / f64::from(TURNS);
        let [_, ms, _] = spread(turns.iter().map(|turn| turn[at]));
        let [low, ratio, high] = spread(turns.iter().map(|turn| turn[at] / turn[0]));
        println!("| {name} | {each:.0} | {ms:.1} | {ratio:.2} ({low:.2}–{high:.2}) |");
    }
}

pub async fn submitting() {
    println!("\n5,000 tasks in a handler's transaction\n");
    println!("| PostgreSQL | `submit_in`, ms | `submit_all_in`, ms | Ratio |\n|---|---|---|---|");
    let postgres = Postgres::with("fsync = on").await;
    let far = Proxy::to(postgres.port).await;
    far.delay_replies(1);
    for (port, place, rounds) in
        [(postgres.port, "On loopback", 5), (far.port, "1 ms on each reply", 1)]
    {
        let rig = Rig::workflows(&Postgres::url_at(port)).await;
        let submit =
            async |path| _ = patiently(rig.service.client.post(path).key(&new_key())).await;
        let all = median_ms(5, async || submit("/submit/all").await).await;
        let each = median_ms(rounds, async || submit("/submit/each").await).await;
        println!("| {place} | {each:.0} | {all:.0} | {:.3} |", all / each);
    }
}
