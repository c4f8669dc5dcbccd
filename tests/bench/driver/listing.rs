//! Counting a hundred held keys, from the index and by a walk.

use std::time::Instant;

use idempotent_tests::{new_key, postgres::Postgres};

use crate::rig::{Load, Rig};

async fn hold_a_hundred(rig: &Rig) {
    for _ in 0..100 {
        rig.service.client.keyed("/stuck", &new_key()).await.is("502");
    }
}

async fn measure(store: &str, records: u32, rig: &Rig) {
    let median_ms = async |path| {
        let mut times = Vec::new();
        for _ in 0..5 {
            let start = Instant::now();
            assert_eq!(rig.service.client.get(path).send().await.text(), "100");
            times.push(start.elapsed());
        }
        times.sort();
        times[2].as_secs_f64() * 1e3
    };
    let (walk, index) = (median_ms("/walk").await, median_ms("/held").await);
    let (ratio, peak) = (walk / index, rig.service_mib("VmHWM"));
    println!("| {store} | {records} | {walk:.0} | {index:.1} | {ratio:.0} | {peak:.0} |");
}

/// Copies the first finished record under `count` other names.
async fn copy_in(postgres: &Postgres, count: u32) {
    let copies = format!(
        "INSERT INTO idempotent_records (name, token, sequence, record, expires_at)
        SELECT 'idem:' || translate(encode(decode(md5(n::text), 'hex'), 'base64'), '+/=', '-_'),
            token, sequence, record, expires_at
        FROM (SELECT * FROM idempotent_records ORDER BY expires_at LIMIT 1) it, generate_series(1, {count}) n;
        ANALYZE idempotent_records"
    );
    sqlx::raw_sql(sqlx::AssertSqlSafe(copies)).execute(&postgres.pool(1).await).await.unwrap();
}

pub async fn listing() {
    println!("\n100 held keys\n");
    println!(
        "| Store | Records | Walk, ms | Index, ms | Walk ÷ index | Peak MiB |\n|---|---|---|---|---|---|"
    );
    // Each size has a store of its own, so that no sweep is due while it is measured.
    for records in [100_000, 1_000_000] {
        let rig = Rig::start("redis").await;
        hold_a_hundred(&rig).await;
        rig.fill(Load::SMALL, records.into()).await;
        measure("Redis", records, &rig).await;
    }
    for records in [100_000, 1_000_000] {
        let postgres = Postgres::start().await;
        let rig = Rig::start(&postgres.url()).await;
        rig.service.client.post("/ours").key("k").json("{}").send().await.is("201");
        hold_a_hundred(&rig).await;
        copy_in(&postgres, records).await;
        measure("PostgreSQL", records, &rig).await;
    }
}
