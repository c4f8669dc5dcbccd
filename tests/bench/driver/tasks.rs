//! What sleeping tasks cost, and what submitting many in one call gains.

use std::time::Instant;

use idempotent_tests::{new_key, pause, postgres::Postgres, proxy::Proxy, scale};

use crate::rig::{Rig, number_after, patiently};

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

pub async fn sleeping() {
    println!("\nSleeping tasks, beside 100 held keys\n");
    println!(
        "| Tasks | Redis commands in 10 idle s | Service MiB | Held keys, ms | Commands in a sweep | Redis MiB |"
    );
    println!("|---|---|---|---|---|---|");
    for count in [1000, scale("SLEEPERS", 1_000_000)] {
        let rig = Rig::workflows("redis").await;
        let client = &rig.service.client;
        for _ in 0..100 {
            client.keyed("/stuck", &new_key()).await.is("502");
        }
        patiently(client.post(&format!("/sleepers/{count}"))).await;
        pause(5000).await;
        let rig = rig.restart_workflows().await;
        let client = &rig.service.client;
        let held = async || assert_eq!(patiently(client.post("/held")).await, "100");
        let (idle, own) = (commands_in(&rig, 10).await, rig.service_mib("VmRSS"));
        // The first list begins a sweep, if one is due.
        let before = commands(&rig).await;
        held().await;
        while commands_in(&rig, 1).await > 100.0 {}
        let sweep = commands(&rig).await - before;
        let (held_ms, redis) = (median_ms(9, held).await, rig.redis_bytes().await / 1048576.0);
        println!("| {count} | {idle} | {own:.0} | {held_ms:.1} | {sweep} | {redis:.0} |");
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
