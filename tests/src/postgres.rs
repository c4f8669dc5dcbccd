//! A PostgreSQL server of the test's own.

use std::{
    os::unix::{fs::MetadataExt, process::CommandExt},
    process::Command,
};

use idempotent_actix::PostgresStore;
use sqlx::{PgPool, postgres::PgPoolOptions};
use tempfile::TempDir;

use crate::process::{Process, free_port};

/// PostgreSQL refuses to run as root, so root runs it as this user.
const NOBODY: u32 = 65534;

pub struct Postgres {
    pub port: u16,
    process: Process,
    _folder: TempDir,
}

impl Postgres {
    pub async fn start() -> Self {
        let (folder, port) = (TempDir::new().unwrap(), free_port());
        let is_root = folder.path().metadata().unwrap().uid() == 0;
        if is_root {
            std::os::unix::fs::chown(folder.path(), Some(NOBODY), Some(NOBODY)).unwrap();
        }
        let command = |program: &str, arguments: &str| {
            let mut command = Command::new(program);
            command.current_dir(folder.path()).env("LC_ALL", "C").args(arguments.split(' '));
            if is_root {
                command.uid(NOBODY).gid(NOBODY);
            }
            Process::start(&mut command)
        };
        let mut initdb = command("initdb", "-D data -U test -A trust -E UTF8 --no-sync");
        initdb.says("Success").await;
        initdb.wait();
        let process = command("postgres", &format!("-D data -F -h 127.0.0.1 -p {port} -k ."));
        process.says("ready to accept connections").await;
        Self { port, process, _folder: folder }
    }

    pub fn url_at(port: u16) -> String {
        format!("postgres://test@127.0.0.1:{port}/postgres")
    }

    pub async fn pool(&self, size: u32) -> PgPool {
        PgPoolOptions::new().max_connections(size).connect_lazy(&Self::url_at(self.port)).unwrap()
    }

    pub async fn store(&self, pool_size: u32) -> PostgresStore {
        let store = PostgresStore::new(self.pool(pool_size).await);
        store.migrate().await.unwrap();
        store
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        // Unlike SIGKILL, this also ends the server's children.
        self.process.signal("QUIT");
        self.process.wait();
    }
}
