//! The threads that run tasks.

use std::{
    collections::VecDeque, io, pin::pin, sync::Arc, thread::available_parallelism, time::Duration,
};

use futures::{FutureExt, future::LocalBoxFuture};
use parking_lot::Mutex;
use tokio::{
    runtime::{Builder, Runtime},
    sync::{Notify, oneshot},
    task::{LocalSet, spawn_local},
    time::{Instant, timeout},
};

/// Work that no thread has begun by then goes back to whoever offered it.
const BEGIN_WITHIN: Duration = Duration::from_secs(1);

/// One thread for each core, to poll the futures of tasks.
///
/// Their sockets and timers belong to `io`, which has other threads. So a connection that a task
/// has opened, and left in a shared pool, serves others while that task's thread is blocked.
pub(super) struct TaskThreads {
    pub io: Runtime,
    offers: Arc<Offers>,
}

#[derive(Default)]
struct Offers {
    waiting: Mutex<VecDeque<(Instant, Offer)>>,
    bell: Notify,
}

type Offer = Box<dyn FnOnce() -> LocalBoxFuture<'static, ()> + Send>;

impl TaskThreads {
    pub fn start() -> io::Result<Self> {
        let cores = available_parallelism().map_or(1, usize::from);
        let mut io = Builder::new_multi_thread();
        let io = io.worker_threads(cores).thread_name("idempotent-io").enable_all().build()?;
        let offers = Arc::<Offers>::default();
        for _ in 0..cores {
            let (io, offers) = (io.handle().clone(), offers.clone());
            let serve = move || {
                let local = LocalSet::new();
                local.spawn_local(offers.serve());
                io.block_on(local);
            };
            std::thread::Builder::new().name("idempotent-task".into()).spawn(serve)?;
        }
        Ok(Self { io, offers })
    }

    /// Has the first thread that is free begin `work`. Gives `value` back if all are blocked.
    pub async fn begin<T, F>(&self, value: T, work: fn(T) -> F) -> Result<(), T>
    where
        T: Send + 'static,
        F: Future<Output = ()> + 'static,
    {
        let (offered, (begun, has_begun)) = (Arc::new(Mutex::new(Some(value))), oneshot::channel());
        let to_take = offered.clone();
        let offer = move || {
            let work = to_take.lock().take().map(work);
            let _ = begun.send(());
            futures::future::OptionFuture::from(work).map(drop).boxed_local()
        };
        self.offers.waiting.lock().push_back((Instant::now(), Box::new(offer)));
        self.offers.bell.notify_waiters();
        let _ = timeout(BEGIN_WITHIN, has_begun).await;
        let left = offered.lock().take();
        left.map_or(Ok(()), Err)
    }

    /// An offer that was taken back stays in the queue, until a thread is free to clear it away.
    pub fn are_all_blocked(&self) -> bool {
        let waiting = self.offers.waiting.lock();
        waiting.front().is_some_and(|(since, _)| since.elapsed() >= BEGIN_WITHIN)
    }
}

impl Offers {
    /// Takes one offer and becomes its work, so that nothing on this thread can block in between.
    fn serve(self: Arc<Self>) -> LocalBoxFuture<'static, ()> {
        Box::pin(async move {
            let offer = self.next().await;
            spawn_local(self.serve());
            offer().await;
        })
    }

    /// The bell wakes every thread, since the one that it would choose may be blocked.
    async fn next(&self) -> Offer {
        loop {
            let rung = pin!(self.bell.notified());
            if let Some((_, offer)) = self.waiting.lock().pop_front() {
                return offer;
            }
            rung.await;
        }
    }
}
