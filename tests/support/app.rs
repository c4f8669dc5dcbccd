//! An actix server inside the test's process.

use std::{
    net::TcpListener,
    ops::Deref,
    sync::atomic::{AtomicUsize, Ordering},
    thread::JoinHandle,
};

use actix_web::{
    App, HttpServer, Result,
    body::BoxBody,
    dev::{ServerHandle, ServiceRequest, ServiceResponse},
    middleware::{Next, from_fn},
    web,
};
use idempotent_actix::Idempotency;

use crate::{client::Client, until};

/// Counts a handler's runs, and can hold it at a gate.
#[derive(Debug, Default)]
pub struct Probe {
    runs: AtomicUsize,
    opened: AtomicUsize,
    arrived: AtomicUsize,
    ended: AtomicUsize,
}

pub type Runs = web::Data<Probe>;

impl Probe {
    /// Counts a run, and returns its number.
    pub fn add(&self) -> usize {
        self.runs.fetch_add(1, Ordering::SeqCst) + 1
    }

    /// Counts a run, and waits until the test lets it through.
    pub async fn add_and_wait(&self) -> usize {
        let run = self.add();
        until("the gate opens", async || self.opened.load(Ordering::SeqCst) >= run).await;
        run
    }

    pub fn open_gate(&self) {
        self.opened.store(usize::MAX, Ordering::SeqCst);
    }

    pub fn count(&self) -> usize {
        self.runs.load(Ordering::SeqCst)
    }

    pub async fn reaches(&self, runs: usize) {
        until("the handler runs", async || self.count() >= runs).await;
    }

    pub fn requests(&self) -> usize {
        self.arrived.load(Ordering::SeqCst)
    }

    /// Waits until this many requests have reached the app.
    pub async fn sees_requests(&self, count: usize) {
        until("the requests arrive", async || self.requests() >= count).await;
    }

    /// Waits until actix has answered or dropped this many requests.
    pub async fn sees_requests_end(&self, count: usize) {
        until("the requests end", async || self.ended.load(Ordering::SeqCst) >= count).await;
    }
}

struct Visit(Runs);

impl Drop for Visit {
    fn drop(&mut self) {
        self.0.ended.fetch_add(1, Ordering::SeqCst);
    }
}

async fn count(
    runs: Runs,
    request: ServiceRequest,
    next: Next<BoxBody>,
) -> Result<ServiceResponse> {
    runs.arrived.fetch_add(1, Ordering::SeqCst);
    let _visit = Visit(runs);
    next.call(request).await
}

pub struct Server {
    pub runs: Runs,
    client: Client,
    handle: ServerHandle,
    thread: Option<JoinHandle<()>>,
}

pub trait Routes: Fn(&mut web::ServiceConfig) + Clone + Send + 'static {}

impl<F: Fn(&mut web::ServiceConfig) + Clone + Send + 'static> Routes for F {}

impl Server {
    pub fn start(idempotency: Idempotency, routes: impl Routes) -> Self {
        Self::bare(true, move |app: &mut web::ServiceConfig| {
            routes(app.app_data(idempotency.clone()))
        })
    }

    pub fn in_memory(routes: impl Routes) -> Self {
        Self::start(Idempotency::memory(), routes)
    }

    /// Two workers, HTTP/1 and HTTP/2, and no `Idempotency` unless `routes` adds one.
    pub fn bare(allow_half_closed: bool, routes: impl Routes) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let client = Client::new(listener.local_addr().unwrap());
        let runs = Runs::default();
        let (data, (sender, receiver)) = (runs.clone(), std::sync::mpsc::channel());
        let thread = std::thread::spawn(move || {
            actix_web::rt::System::new().block_on(async move {
                let app = move || {
                    App::new().app_data(data.clone()).configure(routes.clone()).wrap(from_fn(count))
                };
                let server = HttpServer::new(app).workers(2).disable_signals();
                #[allow(deprecated, reason = "the least actix-web needs it for HTTP/2")]
                let server =
                    server.h1_allow_half_closed(allow_half_closed).listen_auto_h2c(listener);
                let server = server.unwrap().run();
                sender.send(server.handle()).unwrap();
                server.await.unwrap();
            });
        });
        Self { runs, client, handle: receiver.recv().unwrap(), thread: Some(thread) }
    }
}

impl Deref for Server {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        drop(self.handle.stop(false));
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
