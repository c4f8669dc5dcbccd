//! A TCP proxy in front of a real server, which counts what is sent and injects faults.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU16, AtomicU64, AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{
        TcpListener, TcpStream,
        tcp::{OwnedReadHalf, OwnedWriteHalf},
    },
    sync::{Notify, mpsc},
    task::JoinHandle,
    time::{Instant, sleep_until},
};

use crate::{pause, process::free_port};

#[derive(Default)]
struct Faults {
    server_port: AtomicU16,
    /// Closes each connection as it arrives.
    down: AtomicBool,
    stalled: AtomicBool,
    deaf: AtomicBool,
    reply_delay_ms: AtomicU64,
    connections: AtomicUsize,
    cut: Notify,
    forget: Notify,
    hold_back: Mutex<Option<Vec<u8>>>,
    hold_back_all: Mutex<Option<&'static [u8]>>,
    deliver: Notify,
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
        Self::at("127.0.0.1", free_port(), server_port).await
    }

    /// Listens on this loopback address.
    pub async fn at(address: &str, port: u16, server_port: u16) -> Self {
        let listener = TcpListener::bind((address, port)).await.unwrap();
        let faults = Arc::<Faults>::default();
        faults.server_port.store(server_port, SeqCst);
        let shared = faults.clone();
        let task = tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                shared.connections.fetch_add(1, SeqCst);
                tokio::spawn(serve(client, shared.clone()));
            }
        });
        Self { port, faults, task }
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    /// Sends new connections to another server, as a DNS change does. Open ones stay.
    pub fn redirect(&self, server_port: u16) {
        self.faults.server_port.store(server_port, SeqCst);
    }

    /// How many connections clients have opened.
    pub fn connections(&self) -> usize {
        self.faults.connections.load(SeqCst)
    }

    /// Delays each reply on new connections, as distance does.
    pub fn delay_replies(&self, milliseconds: u64) {
        self.faults.reply_delay_ms.store(milliseconds, SeqCst);
    }

    /// Closes every connection.
    pub fn cut(&self) {
        self.faults.cut.notify_waiters();
    }

    /// Drops all that open connections send from now on, with no reset, as a load balancer does to
    /// idle ones.
    pub fn forget_connections(&self) {
        self.faults.forget.notify_waiters();
    }

    pub fn set_down(&self, down: bool) {
        self.faults.down.store(down, SeqCst);
        self.cut();
    }

    /// Holds bytes back in both directions, and delivers them afterwards.
    pub fn set_stalled(&self, stalled: bool) {
        self.faults.stalled.store(stalled, SeqCst);
    }

    /// Delivers requests and loses their replies while `meanwhile` runs. Then closes every
    /// connection, since TCP never goes on after a gap.
    pub async fn lose_replies<T>(&self, meanwhile: impl Future<Output = T>) -> T {
        self.faults.deaf.store(true, SeqCst);
        let output = meanwhile.await;
        self.faults.deaf.store(false, SeqCst);
        self.cut();
        output
    }

    /// Delivers the next request that holds `text`, and closes its connection before the reply.
    pub fn cut_after(&self, text: &'static [u8]) {
        *self.faults.cut_after.lock() = Some(text);
    }

    /// Stalls only the connection of the next request that holds `bytes`, before that request.
    pub fn hold_back(&self, bytes: impl Into<Vec<u8>>) {
        *self.faults.hold_back.lock() = Some(bytes.into());
    }

    /// As [`hold_back`](Self::hold_back), for every such request from now on.
    pub fn hold_back_all(&self, text: &'static [u8]) {
        *self.faults.hold_back_all.lock() = Some(text);
    }

    pub fn deliver_held_back(&self) {
        self.faults.deliver.notify_waiters();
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

async fn serve(client: TcpStream, faults: Arc<Faults>) -> std::io::Result<()> {
    let (cut, forgotten) = (faults.cut.notified(), faults.forget.notified());
    if faults.down.load(SeqCst) {
        return Ok(());
    }
    let server = TcpStream::connect(("127.0.0.1", faults.server_port.load(SeqCst))).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let ((from_client, to_client), (from_server, to_server)) =
        (client.into_split(), server.into_split());
    let requests = pump(from_client, to_server, &faults, true);
    let replies = pump_replies(from_server, to_client, &faults);
    tokio::pin!(cut, requests, replies);
    tokio::select! {
        biased;
        () = &mut cut => return Ok(()),
        () = forgotten => cut.await,
        ended = &mut requests => ended?,
        ended = &mut replies => ended?,
    }
    Ok(())
}

async fn pump_replies(
    mut from: OwnedReadHalf,
    to: OwnedWriteHalf,
    faults: &Faults,
) -> std::io::Result<()> {
    let delay = Duration::from_millis(faults.reply_delay_ms.load(SeqCst));
    if delay.is_zero() {
        return pump(from, to, faults, false).await;
    }
    let (near, mut far) = tokio::io::duplex(64 << 10);
    let (sender, mut on_the_way) = mpsc::unbounded_channel();
    let read = async move {
        let mut buffer = vec![0; 64 << 10];
        while let length @ 1.. = from.read(&mut buffer).await? {
            let _ = sender.send((Instant::now() + delay, buffer[..length].to_vec()));
        }
        Ok(())
    };
    let arrive = async move {
        while let Some((due, bytes)) = on_the_way.recv().await {
            sleep_until(due).await;
            far.write_all(&bytes).await?;
        }
        Ok(())
    };
    tokio::try_join!(read, arrive, pump(near, to, faults, false)).map(drop)
}

async fn pump(
    mut from: impl AsyncReadExt + Unpin,
    mut to: OwnedWriteHalf,
    faults: &Faults,
    is_request: bool,
) -> std::io::Result<()> {
    let (mut buffer, mut has_gap) = (vec![0; 64 << 10], false);
    while let length @ 1.. = from.read(&mut buffer).await? {
        let bytes = &buffer[..length];
        let has = |text: &[u8]| is_request && bytes.windows(text.len()).any(|it| it == text);
        let holds_all = faults.hold_back_all.lock().is_some_and(has);
        if holds_all || faults.hold_back.lock().take_if(|text| has(text)).is_some() {
            faults.deliver.notified().await;
        }
        while faults.stalled.load(SeqCst) {
            pause(5).await;
        }
        has_gap |= !is_request && faults.deaf.load(SeqCst);
        if !has_gap {
            if let Some(sent) = faults.sent.lock().as_mut().filter(|_| is_request) {
                sent.push(bytes.to_vec());
            }
            to.write_all(bytes).await?;
        }
        if faults.cut_after.lock().take_if(|text| has(text)).is_some() {
            break;
        }
    }
    Ok(())
}
