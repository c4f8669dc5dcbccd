//! A MariaDB server of the test's own.

use std::process::Command;

use tempfile::TempDir;

use crate::process::{Process, free_port};

pub struct MariaDb {
    pub port: u16,
    _process: Process,
    _folder: TempDir,
}

impl MariaDb {
    /// It has an empty database, and asks for no password.
    pub async fn start(isolation: &str) -> Self {
        let (folder, port) = (TempDir::new().unwrap(), free_port());
        std::fs::create_dir(folder.path().join("shop")).unwrap();
        let mut command = Command::new("mariadbd");
        command.args(["--no-defaults", "--user=root", "--skip-grant-tables", "--socket="]);
        command.args(["--bind-address=127.0.0.1", "--innodb-flush-log-at-trx-commit=0"]);
        command.args(["--innodb-log-file-size=4M", "--innodb-buffer-pool-size=16M"]);
        command.arg(format!("--datadir={}", folder.path().display())).arg(format!("--port={port}"));
        command.arg(format!("--transaction-isolation={}", isolation.replace(' ', "-")));
        let process = Process::start(&mut command);
        process.says("ready for connections").await;
        Self { port, _process: process, _folder: folder }
    }

    pub fn url(&self) -> String {
        format!("mysql://root@127.0.0.1:{}/shop", self.port)
    }
}
