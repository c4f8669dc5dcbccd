//! A Memcached server of the test's own.

use std::process::Command;

use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::TcpStream,
};

use crate::{
    process::{Process, free_port},
    until,
};

pub struct Memcached {
    pub port: u16,
    pub process: Process,
    command: Command,
}

fn command(port: u16, flags: &[&str]) -> Command {
    let mut command = Command::new("memcached");
    // As root it needs a user to become, and otherwise ignores this one.
    command.args(["-u", "nobody", "-l", "127.0.0.1", "-p", &port.to_string()]).args(flags);
    command
}

impl Memcached {
    /// One that does not evict.
    pub async fn start() -> Self {
        Self::with(&["-M"]).await
    }

    pub async fn with(flags: &[&str]) -> Self {
        let port = free_port();
        let mut command = command(port, flags);
        let server = Self { port, process: Process::start(&mut command), command };
        server.listens().await;
        server
    }

    async fn listens(&self) {
        let connects = async || TcpStream::connect(("127.0.0.1", self.port)).await.is_ok();
        until("Memcached listens", connects).await;
    }

    /// Starts it again on the same port, empty.
    pub async fn restart(&mut self) {
        self.process.kill();
        self.process = Process::start(&mut self.command);
        self.listens().await;
    }

    pub async fn restart_with(&mut self, flags: &[&str]) {
        self.command = command(self.port, flags);
        self.restart().await;
    }

    pub fn url(&self) -> String {
        format!("memcached://127.0.0.1:{}", self.port)
    }

    /// Adds items of about this size until it takes no more.
    pub async fn fill_with(&self, bytes: usize) {
        let stream = TcpStream::connect(("127.0.0.1", self.port)).await.unwrap();
        stream.set_nodelay(true).unwrap();
        let (mut stream, value) = (BufReader::new(stream), "x".repeat(bytes));
        for round in 0.. {
            let add =
                |n, reply| format!("add {bytes}-{round}-{n} 0 0 {bytes}{reply}\r\n{value}\r\n");
            let many = String::from_iter((1..50_000 / (bytes + 50)).map(|n| add(n, " noreply")));
            let mut reply = String::new();
            // It may hang up on an item that it has no room for.
            let _ = stream.write_all((many + &add(0, "")).as_bytes()).await;
            let _ = stream.read_line(&mut reply).await;
            if reply != "STORED\r\n" {
                return;
            }
        }
    }

    /// Waits until the server's whole-second clock moves.
    pub async fn ticks(&self) {
        let clock = async || {
            let stats = self.ask("stats").await;
            stats.lines().find(|line| line.starts_with("STAT uptime ")).unwrap().to_owned()
        };
        let before = clock().await;
        until("its clock moves", async || clock().await != before).await;
    }

    pub async fn ask(&self, line: &str) -> String {
        let mut stream = TcpStream::connect(("127.0.0.1", self.port)).await.unwrap();
        stream.write_all(format!("{line}\r\nquit\r\n").as_bytes()).await.unwrap();
        let mut reply = String::new();
        stream.read_to_string(&mut reply).await.unwrap();
        reply
    }
}
