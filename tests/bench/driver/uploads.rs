//! The memory that uploads take, and how long they keep their worker from other requests.

use std::time::{Duration, Instant};

use futures::future::join_all;
use idempotent_tests::{new_key, pause, redis::Redis};
use tokio::io::AsyncWriteExt;

use crate::rig::Rig;

const UPLOADS: usize = 100;
const STALLED: usize = 2000;
const RAW: &str = "application/octet-stream";
const JSON: &str = "application/json";
const FORM: &str = "application/x-www-form-urlencoded";
const MULTIPART: &str = "multipart/form-data; boundary=b";

fn body(content_type: &str, size: usize) -> Vec<u8> {
    let (start, middle, end) = match content_type {
        MULTIPART => {
            ("--b\r\nContent-Disposition: form-data; name=a\r\n\r\n", "xy", "\r\n--b--\r\n")
        }
        JSON => ("[", r#"{"b":1,"a":2},"#, "0]"),
        _ => ("", "b&a&", ""),
    };
    [start, &middle.repeat(size / middle.len()), end].concat().into()
}

pub async fn uploads() {
    println!("\n{UPLOADS} uploads at once\n");
    println!(
        "| Body | MB each | Route | Peak MiB | Slowest other request, ms |\n|---|---|---|---|---|"
    );
    for (content_type, size, route) in [
        (RAW, 8 << 20, "none"),
        (RAW, 8 << 20, "ours"),
        (RAW, 49_000_000, "ours"),
        (MULTIPART, 8 << 20, "ours"),
        (MULTIPART, 49_000_000, "ours"),
        (JSON, 8 << 20, "ours"),
        (FORM, 8 << 20, "ours"),
    ] {
        let (rig, body) = (Rig::start("redis").await, body(content_type, size));
        let client = &rig.service.client;
        let headers = format!(
            "Content-Type: {content_type}\r\nContent-Length: {}\r\nConnection: close\r\n",
            body.len()
        );
        let upload = async |_| {
            let path = format!("/upload/{route}");
            let mut raw = client.raw(&path, &new_key(), &headers).await.unwrap();
            raw.write(&body).await;
            let mut reply = String::new();
            tokio::io::AsyncReadExt::read_to_string(&mut raw.0, &mut reply).await.unwrap();
            assert!(reply.ends_with(&body.len().to_string()), "{reply}");
        };
        let mut slowest = Duration::ZERO;
        let others = async {
            loop {
                let start = Instant::now();
                client.post("/none").json("{}").send().await.is("201");
                slowest = slowest.max(start.elapsed());
                pause(10).await;
            }
        };
        tokio::select! {
            _ = join_all((0..UPLOADS).map(upload)) => {}
            () = others => {}
        }
        let (peak, slowest) = (rig.service_mib("VmHWM"), slowest.as_millis());
        println!("| {content_type} | {} | {route} | {peak:.0} | {slowest} |", size / 1_000_000);
    }
}

pub async fn stalled() {
    println!(
        "\n{STALLED} uploads that stall before their last byte: peak MiB (file descriptors)\n"
    );
    println!(
        "| KiB | Body | Handler takes | Unprotected | Attribute | Filter | Released attribute | Released filter |"
    );
    println!("|---|---|---|---|---|---|---|---|");
    for kib in [250, 20, 500] {
        for (name, content_type, takes) in [
            ("JSON", JSON, "Json"),
            ("Form", FORM, "Form"),
            ("Raw", RAW, "Bytes"),
            ("Multipart", MULTIPART, "Bytes"),
            ("JSON", JSON, "Payload"),
            ("Multipart", MULTIPART, "Payload"),
            ("Raw", RAW, "nothing"),
        ] {
            let body = body(content_type, kib << 10);
            let cell = async |rig, door| stall(rig, door, takes, content_type, &body).await;
            let mut cells = Vec::new();
            for door in ["none", "attribute", "filter"] {
                cells.push(cell(Rig::start("redis").await, door).await);
            }
            for door in ["attribute", "filter"] {
                cells.push(cell(Rig::released(Redis::start().await, "redis").await, door).await);
            }
            println!("| {kib} | {name} | {takes} | {} |", cells.join(" | "));
        }
    }
}

async fn stall(rig: Rig, door: &str, takes: &str, content_type: &str, body: &[u8]) -> String {
    let path = format!("/stalled/{door}/{takes}");
    let headers = format!("Content-Type: {content_type}\r\nContent-Length: {}\r\n", body.len() + 1);
    let mut clients = Vec::new();
    for _ in 0..STALLED {
        clients.push(rig.service.client.raw(&path, &new_key(), &headers).await.unwrap());
    }
    let sent = join_all(clients.iter_mut().map(|client| client.0.write_all(body))).await;
    // The service has read all that it will once it is idle.
    let mut cpu_ms = 0.0;
    while rig.service_cpu_ms() > cpu_ms + 1.0 {
        cpu_ms = rig.service_cpu_ms();
        pause(100).await;
    }
    // Only an unprotected handler that takes no body answers without it.
    if (door, takes) != ("none", "nothing") {
        assert!(sent.iter().all(Result::is_ok), "{path} closed a connection");
        assert!(clients.iter().all(|it| it.0.try_read(&mut [0]).is_err()), "{path} answered");
    }
    format!("{:.0} ({})", rig.service_mib("VmHWM"), rig.service_descriptors())
}
