//! Memory, and how time and memory grow with the work.

use std::{process::Command, time::Instant};

use futures::future::join_all;
use idempotent_tests::{new_key, postgres::Postgres, redis::Redis, scale};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::rig::{Load, Rig, number_after, order, patiently};

pub async fn memory() {
    println!("\nRedis bytes a record\n\n| Response | ours | floor | peer |\n|---|---|---|---|");
    for (size, count) in [(196, 200_000.0), (4000, 20_000.0), (100_000, 2000.0)] {
        print!("| {size} |");
        for route in ["ours", "floor", "peer"] {
            let (rig, load) = (Rig::start("redis").await, Load { route, ..Load::echoing(size) });
            let empty = rig.redis_bytes().await;
            rig.fill(load, count).await;
            // Connections have buffers, which are no part of a record.
            rig.redis.run("CLIENT KILL TYPE normal").await;
            print!(" {:.0} |", (rig.redis_bytes().await - empty) / rig.records().await);
        }
        println!();
    }
}

pub async fn growth() {
    println!(
        "\nBody size, 8 connections\n\n| Bytes | Service CPU µs a request | Peak MiB |\n|---|---|---|"
    );
    for size in [10_000, 100_000, 1_000_000] {
        let rig = Rig::start("redis").await;
        let sample = rig.apply(Load { connections: 8, seconds: 3, ..Load::echoing(size) }).await;
        let cpu = rig.service_cpu_ms() * 1e3 / sample.requests;
        println!("| {size} | {cpu:.0} | {:.1} |", rig.service_mib("VmHWM"));
    }

    println!(
        "\nLive keys\n\n| Keys | 1000 requests/s | Redis bytes a record | Service MiB |\n|---|---|---|---|"
    );
    let rig = Rig::start("redis").await;
    for count in [100_000.0, 1_000_000.0] {
        rig.fill(Load::SMALL, count).await;
        let (records, bytes) = (rig.records().await, rig.redis_bytes().await);
        let speed = rig.apply(Load { seconds: 3, ..Load::SMALL }).await.per_second / 1e3;
        println!(
            "| {records} | {speed:.1} | {:.0} | {:.1} |",
            bytes / records,
            rig.service_mib("VmRSS")
        );
    }

    println!(
        "\nWaiters on one key for 2 s\n\n| Waiters | Redis commands | Service CPU ms | Added MiB |\n|---|---|---|---|"
    );
    for waiters in [100, 1000] {
        let (rig, body) = (Rig::start("redis").await, order(196));
        let send = |key| rig.service.client.post("/slow").key(key).json(&body).send();
        send("warm").await;
        rig.redis.run("CONFIG RESETSTAT").await;
        let (cpu, memory) = (rig.service_cpu_ms(), rig.service_mib("VmHWM"));
        assert!(join_all((0..waiters).map(|_| send("k"))).await.iter().all(|it| it.status == 201));
        let calls = number_after(&rig.redis.info("stats").await, "total_commands_processed:");
        let (cpu, memory) = (rig.service_cpu_ms() - cpu, rig.service_mib("VmHWM") - memory);
        println!("| {waiters} | {calls} | {cpu:.0} | {memory:.1} |");
    }
}

pub async fn limits() {
    const CAP: &str = "--data=134217728";
    let rig = Rig::start("redis").await;
    let client = &rig.service.client;
    client.keyed("/unread", "warm").await.is("201");
    let pid = format!("--pid={}", rig.service.process.id());
    assert!(Command::new("prlimit").args([CAP, &pid]).status().unwrap().success());
    println!(
        "\nPast each limit, under a cap of 128 MiB\n\n| Input | Status | ms | Peak MiB |\n|---|---|---|---|"
    );

    let chunk = format!("100000\r\n{}\r\n", "x".repeat(1 << 20));
    let part = "--b\r\nContent-Disposition: form-data; name=a\r\n\r\n\r\n";
    let sized = |kind, body: String| {
        (format!("Content-Type: {kind}\r\nContent-Length: {}\r\n", body.len()), body, 1)
    };
    for (name, key, (headers, piece, pieces)) in [
        ("a key of 60 KB", "k".repeat(60_000), sized("text/plain", String::new())),
        (
            "10 GB, declared",
            new_key(),
            ("Content-Length: 10000000000\r\n".into(), String::new(), 0),
        ),
        ("1 GiB, chunked", new_key(), ("Transfer-Encoding: chunked\r\n".into(), chunk, 1024)),
        ("JSON 4 million levels deep", new_key(), sized("application/json", "[".repeat(4_000_000))),
        (
            "100,000 multipart parts",
            new_key(),
            sized("multipart/form-data; boundary=b", part.repeat(100_000)),
        ),
    ] {
        let start = Instant::now();
        let (mut reader, mut writer) =
            client.raw("/unread", &key, &headers).await.unwrap().0.into_split();
        let send = async {
            for _ in 0..pieces {
                let _ = writer.write_all(piece.as_bytes()).await;
            }
            std::future::pending().await
        };
        let mut line = [0; 12];
        tokio::select! {
            read = reader.read_exact(&mut line) => assert!(read.is_ok()),
            () = send => {}
        }
        let (status, ms) =
            (String::from_utf8_lossy(&line[9..]), start.elapsed().as_secs_f64() * 1e3);
        println!("| {name} | {status} | {ms:.0} | {:.1} |", rig.service_mib("VmHWM"));
    }
    client.keyed("/unread", "warm").await.is("201 replay");
}

pub async fn backlog() {
    println!("\nA backlog of tasks of three steps\n");
    println!("| Store | Tasks | Seconds to drain | Peak MiB |\n|---|---|---|---|");
    for count in [10_000, 100_000] {
        let postgres = Postgres::start().await;
        for (name, store) in [("Redis", "redis"), ("PostgreSQL", &postgres.url())] {
            let rig = Rig::workflows(store).await;
            let call = rig.service.client.post(&format!("/backlog/{count}"));
            let seconds = patiently(call).await.parse::<f64>().unwrap();
            println!("| {name} | {count} | {seconds:.1} | {:.0} |", rig.service_mib("VmHWM"));
        }
    }
}

pub async fn finish_move() {
    println!("\n`finish_move`, from Redis\n");
    println!("| To | Records | Seconds | Peak MiB |\n|---|---|---|---|");
    // A move that is finished stays so, and so each has stores of its own.
    for records in [10_000, scale("MOVED", 100_000)] {
        let (postgres, redis) = (Postgres::start().await, Redis::start().await);
        for (name, new) in [("Redis", redis.url()), ("PostgreSQL", postgres.url())] {
            let rig = Rig::workflows(&new).await;
            rig.fill(Load::SMALL.at("old/order"), records as f64).await;
            let start = Instant::now();
            let copied = patiently(rig.service.client.post("/moving/finish")).await;
            let (seconds, peak) = (start.elapsed().as_secs_f64(), rig.service_mib("VmHWM"));
            println!("| {name} | {copied} | {seconds:.0} | {peak:.0} |");
        }
    }
}
