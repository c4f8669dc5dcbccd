//! A Memcached server of the test's own.

use std::process::Command;

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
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

    pub async fn ask(&self, line: &str) -> String {
        let mut stream = TcpStream::connect(("127.0.0.1", self.port)).await.unwrap();
        stream.write_all(format!("{line}\r\nquit\r\n").as_bytes()).await.unwrap();
        let mut reply = String::new();
        stream.read_to_string(&mut reply).await.unwrap();
        reply
    }
}
