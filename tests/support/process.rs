//! Child processes, and ports for them.

use std::{
    io::{BufRead, BufReader},
    net::Ipv4Addr,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    sync::{
        Arc, LazyLock,
        atomic::{AtomicU32, Ordering},
    },
};

use parking_lot::Mutex;
use tokio::net::TcpSocket;

use crate::{client::Client, until};

/// A free port, with the one 10,000 above it that a Cluster node also takes. Both are below the
/// range that outgoing connections use, so a server can restart on its port.
pub fn free_port() -> u16 {
    static NEXT: LazyLock<AtomicU32> = LazyLock::new(|| AtomicU32::new(fastrand::u32(..10_000)));
    std::iter::repeat_with(|| 12_000 + (NEXT.fetch_add(1, Ordering::Relaxed) % 10_000) as u16)
        .take(10_000)
        .find(|&port| is_free(port) && is_free(port + 10_000))
        .expect("a free port")
}

/// Binds and does not listen. A child that another thread starts holds a copy of each open socket
/// for a moment, and the copy of a listener would keep the port from whoever takes it next.
fn is_free(port: u16) -> bool {
    let probe = TcpSocket::new_v4().unwrap();
    probe.set_reuseaddr(true).unwrap();
    probe.bind((Ipv4Addr::LOCALHOST, port).into()).is_ok()
}

pub struct Process {
    child: Child,
    output: Arc<Mutex<Vec<String>>>,
}

impl Process {
    pub fn start(command: &mut Command) -> Self {
        let mut child = command
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap_or_else(|error| panic!("cannot start {command:?} ({error}): use tests/run"));
        let output = Arc::new(Mutex::new(Vec::new()));
        let (stdout, stderr) = (child.stdout.take().unwrap(), child.stderr.take().unwrap());
        for stream in [Box::new(stdout) as Box<dyn std::io::Read + Send>, Box::new(stderr)] {
            let output = output.clone();
            std::thread::spawn(move || {
                for line in BufReader::new(stream).lines().map_while(Result::ok) {
                    output.lock().push(line);
                }
            });
        }
        Self { child, output }
    }

    /// As [`start`](Self::start), in a process group of its own.
    pub fn start_group(command: &mut Command) -> Self {
        Self::start(std::os::unix::process::CommandExt::process_group(command, 0))
    }

    /// Kills the group that [`start_group`](Self::start_group) made.
    pub fn kill_group(&self) {
        let kill = format!("kill -s KILL -- -{}", self.child.id());
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    }

    pub fn lines_with(&self, text: &str) -> Vec<String> {
        self.output.lock().iter().filter(|line| line.contains(text)).cloned().collect()
    }

    /// Waits for a line of output, and returns what follows `text` in it.
    pub async fn says(&self, text: &str) -> String {
        until(&format!("the process says {text:?}"), async || {
            // A process can end before its readers have its last lines.
            let is_all_read = Arc::strong_count(&self.output) == 1;
            let said = !self.lines_with(text).is_empty();
            assert!(said || !is_all_read, "the process ended: {:#?}", self.lines_with(""));
            said
        })
        .await;
        self.lines_with(text)[0].split_once(text).unwrap().1.trim().to_owned()
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, name: &str) {
        let kill = format!("kill -{name} {}", self.child.id());
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    }

    pub fn has_exited(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    pub fn wait(&mut self) {
        self.child.wait().unwrap();
    }

    /// SIGKILL.
    pub fn kill(&mut self) {
        let _ = self.child.kill();
        self.wait();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}

/// A service in a process of its own.
pub struct Service {
    pub process: Process,
    pub client: Client,
}

impl Service {
    pub async fn start(program: impl AsRef<Path>, environment: &[(&str, &str)]) -> Self {
        let mut command = Command::new(program.as_ref());
        command
            .env_remove("DATABASE_URL")
            .env_remove("REDIS_URL")
            .env_remove("STORE_URL")
            .env("PORT", "0");
        Self::of(command.envs(environment.iter().copied())).await
    }

    pub async fn of(command: &mut Command) -> Self {
        let process = Process::start(command);
        let client = Client::new(process.says("Listening on http://").await.parse().unwrap());
        Self { process, client }
    }
}

/// An example's program, built in the tests' own profile.
pub fn example(name: &str) -> PathBuf {
    static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
        let mut build = Command::new(env!("CARGO"));
        build.args(["build", "--quiet", "--workspace", "--examples"]);
        build.args((!cfg!(debug_assertions)).then_some("--release"));
        // What cargo sets for a running test would make build scripts run again.
        for (name, _) in std::env::vars().filter(|(name, _)| name.starts_with("CARGO_PKG_")) {
            build.env_remove(name);
        }
        build.env_remove("CARGO_MANIFEST_DIR").current_dir(env!("CARGO_MANIFEST_DIR"));
        assert!(build.status().unwrap().success(), "the examples do not build");
        std::env::current_exe().unwrap().ancestors().nth(2).unwrap().join("examples")
    });
    FOLDER.join(name)
}

#[cfg(test)]
mod tests {
    use std::{net::TcpListener, process::Command, thread};

    #[test]
    fn a_port_with_a_listener_is_not_free() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        assert!(!super::is_free(listener.local_addr().unwrap().port()));
    }

    #[test]
    fn a_free_port_can_be_taken_at_once_while_other_threads_start_processes() {
        let in_use = thread::spawn(|| {
            let ports = std::iter::repeat_with(super::free_port).take(9_000);
            ports.filter(|&port| TcpListener::bind(("127.0.0.1", port)).is_err()).count()
        });
        thread::scope(|scope| {
            for _ in 0..2 {
                scope.spawn(|| {
                    while !in_use.is_finished() {
                        assert!(Command::new("true").status().unwrap().success());
                    }
                });
            }
        });
        assert_eq!(in_use.join().unwrap(), 0);
    }
}
