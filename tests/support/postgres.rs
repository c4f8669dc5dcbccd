//! A PostgreSQL server of the test's own.

use std::{
    os::unix::{
        fs::{MetadataExt, PermissionsExt},
        process::CommandExt,
    },
    path::{Path, PathBuf},
    process::Command,
};

use futures::future::try_join_all;
use idempotent_actix::PostgresStore;
use rcgen::KeyPair;
use sqlx::{
    PgPool,
    postgres::{PgConnectOptions, PgPoolOptions},
};
use tempfile::TempDir;

use crate::process::{Process, free_port};

/// PostgreSQL refuses to run as root, so root runs it as this user.
const NOBODY: u32 = 65534;

/// Starts a program in `folder`, as the user who owns that.
fn start_in(folder: &Path, program: &str, arguments: &str) -> Process {
    let mut command = Command::new(program);
    command.current_dir(folder).env("LC_ALL", "C").args(arguments.split(' '));
    if folder.metadata().unwrap().uid() == NOBODY {
        command.uid(NOBODY).gid(NOBODY);
    }
    Process::start(&mut command)
}

pub struct Postgres {
    pub port: u16,
    process: Process,
    folder: TempDir,
}

impl Postgres {
    pub async fn start() -> Self {
        Self::with("").await
    }

    /// `settings` are lines of a configuration file. It has a certificate, for `ssl = on`.
    pub async fn with(settings: &str) -> Self {
        let made = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
        Self::with_certificate(settings, made.cert.pem(), &made.signing_key).await
    }

    /// `certificate` is in PEM form.
    pub async fn with_certificate(settings: &str, certificate: String, key: &KeyPair) -> Self {
        let (folder, port) = (TempDir::new().unwrap(), free_port());
        let is_root = folder.path().metadata().unwrap().uid() == 0;
        if is_root {
            std::os::unix::fs::chown(folder.path(), Some(NOBODY), Some(NOBODY)).unwrap();
        }
        let mut initdb =
            start_in(folder.path(), "initdb", "-D data -U test -A trust -E UTF8 --no-sync");
        initdb.says("Success").await;
        initdb.wait();
        for (name, text) in [
            ("postgresql.auto.conf", format!("fsync = off\n{settings}")),
            ("server.crt", certificate),
            ("server.key", key.serialize_pem()),
        ] {
            let file = folder.path().join("data").join(name);
            std::fs::write(&file, text).unwrap();
            std::fs::set_permissions(&file, PermissionsExt::from_mode(0o600)).unwrap();
            if is_root {
                std::os::unix::fs::chown(&file, Some(NOBODY), Some(NOBODY)).unwrap();
            }
        }
        let process =
            start_in(folder.path(), "postgres", &format!("-D data -h 127.0.0.1 -p {port} -k ."));
        process.says("ready to accept connections").await;
        Self { port, process, folder }
    }

    pub fn certificate(&self) -> PathBuf {
        self.folder.path().join("data/server.crt")
    }

    pub fn url_at(port: u16) -> String {
        format!("postgres://test@127.0.0.1:{port}/postgres")
    }

    pub fn url(&self) -> String {
        Self::url_at(self.port)
    }

    pub async fn pool(&self, size: u32) -> PgPool {
        PgPoolOptions::new().max_connections(size).connect_lazy(&Self::url_at(self.port)).unwrap()
    }

    /// pgbouncer in transaction mode, with three sessions that take turns. Gives its URL, and a
    /// pool that it accepts.
    pub async fn pooler(&self, settings: &str) -> (Process, String, PgPool) {
        let (folder, port) = (self.folder.path(), free_port());
        let settings = format!(
            "[databases]\npostgres = host=127.0.0.1 port={} user=test\n[pgbouncer]\n\
             listen_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\nauth_type = any\n\
             pool_mode = transaction\ndefault_pool_size = 3\nserver_round_robin = 1\n{settings}",
            self.port
        );
        std::fs::write(folder.join("pgbouncer.ini"), settings).unwrap();
        let program = std::env::var("PGBOUNCER").expect("set PGBOUNCER");
        let process = start_in(folder, &program, "pgbouncer.ini");
        process.says("process up").await;
        let url = Self::url_at(port);
        let options = url.parse::<PgConnectOptions>().unwrap().extra_float_digits(None);
        let pool = PgPool::connect_lazy_with(options);
        // It opens a session only when the others are in use.
        for open in try_join_all([(); 3].map(|()| pool.begin())).await.unwrap() {
            open.rollback().await.unwrap();
        }
        (process, url, pool)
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
