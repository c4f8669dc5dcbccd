//! A TCP proxy in front of a real server, which counts what is sent and injects faults.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::SeqCst},
};

use parking_lot::Mutex;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{
        TcpListener, TcpStream,
        tcp::{OwnedReadHalf, OwnedWriteHalf},
    },
    sync::Notify,
    task::JoinHandle,
};

use crate::pause;

#[derive(Default)]
pub struct Faults {
    /// Closes each connection as it arrives.
    down: AtomicBool,
    stalled: AtomicBool,
    deaf: AtomicBool,
    cut: Notify,
    cut_after: Mutex<Option<&'static [u8]>>,
    sent: Mutex<Option<Vec<Vec<u8>>>>,
}

pub struct Proxy {
    pub port: u16,
    faults: Arc<Faults>,
    task: JoinHandle<()>,
}

impl Proxy {
    pub async fn to(server_port: u16) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (port, faults) = (listener.local_addr().unwrap().port(), Arc::<Faults>::default());
        let shared = faults.clone();
        let task = tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(serve(client, server_port, shared.clone()));
            }
        });
        Self { port, faults, task }
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    /// Closes every connection.
    pub fn cut(&self) {
        self.faults.cut.notify_waiters();
    }

    pub fn set_down(&self, down: bool) {
        self.faults.down.store(down, SeqCst);
        self.cut();
    }

    /// Holds bytes back in both directions, and delivers them afterwards.
    pub fn set_stalled(&self, stalled: bool) {
        self.faults.stalled.store(stalled, SeqCst);
    }

    /// Delivers requests, and loses their replies.
    pub fn set_deaf(&self, deaf: bool) {
        self.faults.deaf.store(deaf, SeqCst);
    }

    /// Delivers the next request that holds `text`, and closes its connection before the reply.
    pub fn cut_after(&self, text: &'static [u8]) {
        *self.faults.cut_after.lock() = Some(text);
    }

    /// Returns the writes that clients have made since the last call.
    pub fn take_sent(&self) -> Vec<Vec<u8>> {
        self.faults.sent.lock().replace(Vec::new()).unwrap_or_default()
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.task.abort();
        self.cut();
    }
}

async fn serve(client: TcpStream, server_port: u16, faults: Arc<Faults>) -> std::io::Result<()> {
    let cut = faults.cut.notified();
    if faults.down.load(SeqCst) {
        return Ok(());
    }
    let server = TcpStream::connect(("127.0.0.1", server_port)).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let ((from_client, to_client), (from_server, to_server)) =
        (client.into_split(), server.into_split());
    tokio::select! {
        () = cut => Ok(()),
        ended = pump(from_client, to_server, &faults, true) => ended,
        ended = pump(from_server, to_client, &faults, false) => ended,
    }
}

async fn pump(
    mut from: OwnedReadHalf,
    mut to: OwnedWriteHalf,
    faults: &Faults,
    is_request: bool,
) -> std::io::Result<()> {
    let mut buffer = vec![0; 64 << 10];
    while let length @ 1.. = from.read(&mut buffer).await? {
        let bytes = &buffer[..length];
        while faults.stalled.load(SeqCst) {
            pause(5).await;
        }
        if is_request || !faults.deaf.load(SeqCst) {
            if let Some(sent) = faults.sent.lock().as_mut().filter(|_| is_request) {
                sent.push(bytes.to_vec());
            }
            to.write_all(bytes).await?;
        }
        let is_held =
            |text: &mut &[u8]| is_request && bytes.windows(text.len()).any(|it| it == *text);
        if faults.cut_after.lock().take_if(is_held).is_some() {
            break;
        }
    }
    Ok(())
}
