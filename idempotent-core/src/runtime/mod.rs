//! The library's own threads: the keeper's, which no handler can block, and those that run tasks.
//!
//! A process has one set of them. Each engine has a [`Runtime`], which starts its work there,
//! restarts its loops, and tells its `ping` how they fare. It uses nothing else of this crate.

mod task_threads;

use std::{
    future::pending,
    io,
    panic::AssertUnwindSafe,
    sync::{Arc, OnceLock},
    time::Duration,
};

use futures::FutureExt;
use parking_lot::Mutex;
use tokio::{
    runtime::{Builder, Handle},
    time::{Instant, sleep, timeout},
};

use self::task_threads::TaskThreads;

const RESTART_AFTER: Duration = Duration::from_secs(1);
/// A loop that keeps panicking does so more often than this, and so fails every check.
const REPORT_PANIC_FOR: Duration = Duration::from_secs(15);

/// The system would not start a thread.
pub(crate) struct NoThread(pub io::Error);

/// Where an engine's background work runs.
#[derive(Clone, Default)]
pub(crate) struct Runtime {
    /// In the place of the library's threads, for tests in virtual time.
    borrowed: Option<Handle>,
    /// What the loop does that panicked last, and when that was.
    last_panic: Arc<Mutex<Option<(&'static str, Instant)>>>,
}

impl Runtime {
    pub fn borrowing(handle: Handle) -> Self {
        Self { borrowed: Some(handle), ..Self::default() }
    }

    /// That of the keeper's thread.
    pub fn handle(&self) -> Result<&Handle, NoThread> {
        match &self.borrowed {
            Some(handle) => Ok(handle),
            None => keeper(),
        }
    }

    /// Runs `work` on the keeper's thread. No key is claimed without that thread, so there is one.
    pub fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) {
        if let Ok(handle) = self.handle() {
            handle.spawn(work);
        }
    }

    /// Runs a loop until it returns. After a panic, as in the service's metrics recorder, it is
    /// begun again.
    pub fn restarting<S, F>(
        &self,
        what: &'static str,
        mut begin: S,
    ) -> impl Future<Output = ()> + use<S, F>
    where
        S: FnMut() -> F,
        F: Future<Output = ()>,
    {
        let last_panic = self.last_panic.clone();
        async move {
            while AssertUnwindSafe(begin()).catch_unwind().await.is_err() {
                *last_panic.lock() = Some((what, Instant::now()));
                sleep(RESTART_AFTER).await;
            }
        }
    }

    /// Fails, with the cause, if a loop has lately panicked or the keeper's thread is stuck.
    pub async fn check(&self, limit: Duration) -> Result<(), String> {
        let last_panic = *self.last_panic.lock();
        if let Some((what, _)) = last_panic.filter(|(_, at)| at.elapsed() < REPORT_PANIC_FOR) {
            return Err(format!("the loop that {what} has panicked, and is begun again"));
        }
        let handle = self.handle().map_err(|NoThread(cause)| cause.to_string())?;
        match timeout(limit, handle.spawn(async {})).await {
            Ok(Ok(())) => Ok(()),
            _ => Err("the thread that renews leases is blocked".to_owned()),
        }
    }

    pub fn are_all_task_threads_blocked(&self) -> Result<bool, NoThread> {
        Ok(self.borrowed.is_none() && task_threads()?.are_all_blocked())
    }

    /// For what leads up to a task's attempt. It reads inputs, and so stays off the keeper's thread.
    pub fn spawn_beside_tasks(&self, work: impl Future<Output = ()> + Send + 'static) {
        if let Some(handle) = &self.borrowed {
            handle.spawn(work);
        } else if let Ok(threads) = task_threads() {
            threads.io.spawn(work);
        }
    }

    /// Runs a future that need not be `Send` on a thread for tasks. Gives `value` back if none is free.
    pub async fn begin_task<T, F>(&self, value: T, work: fn(T) -> F) -> Result<(), T>
    where
        T: Send + 'static,
        F: Future<Output = ()> + 'static,
    {
        if self.borrowed.is_some() {
            tokio::task::spawn_local(work(value));
            return Ok(());
        }
        match task_threads() {
            Ok(threads) => threads.begin(value, work).await,
            Err(_) => Err(value),
        }
    }
}

/// The keeper's thread, on which stores also keep their own connections. It starts on first use.
pub(crate) fn keeper() -> Result<&'static Handle, NoThread> {
    static RUNTIME: OnceLock<Handle> = OnceLock::new();
    started(&RUNTIME, || {
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let (handle, thread) = (runtime.handle().clone(), std::thread::Builder::new());
        thread.name("idempotent-keeper".into()).spawn(move || runtime.block_on(pending::<()>()))?;
        Ok(handle)
    })
}

/// They start with the first task.
fn task_threads() -> Result<&'static TaskThreads, NoThread> {
    static THREADS: OnceLock<TaskThreads> = OnceLock::new();
    started(&THREADS, TaskThreads::start)
}

/// A start that fails is tried again by the next caller.
fn started<T>(cell: &OnceLock<T>, start: impl FnOnce() -> io::Result<T>) -> Result<&T, NoThread> {
    static STARTING: Mutex<()> = Mutex::new(());
    if let Some(value) = cell.get() {
        return Ok(value);
    }
    let _alone = STARTING.lock();
    if let Some(value) = cell.get() {
        return Ok(value);
    }
    let value = start().map_err(NoThread)?;
    Ok(cell.get_or_init(|| value))
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

    use super::*;

    const LIMIT: Duration = Duration::from_millis(100);

    #[tokio::test(start_paused = true)]
    async fn a_loop_that_panics_is_begun_again_and_fails_the_check_for_a_while() {
        let (runtime, begun) = (Runtime::borrowing(Handle::current()), AtomicU32::new(0));
        runtime.check(LIMIT).await.unwrap();
        let round = || async { assert!(begun.fetch_add(1, SeqCst) >= 2, "it panics on purpose") };
        runtime.restarting("counts", round).await;
        assert_eq!(begun.load(SeqCst), 3);
        assert!(runtime.check(LIMIT).await.unwrap_err().contains("the loop that counts"));
        sleep(REPORT_PANIC_FOR).await;
        runtime.check(LIMIT).await.unwrap();
    }

    #[test]
    fn a_thread_that_does_not_answer_fails_the_check() {
        let [stuck, own] =
            [(); 2].map(|()| Builder::new_current_thread().enable_time().build().unwrap());
        let checked = own.block_on(Runtime::borrowing(stuck.handle().clone()).check(LIMIT));
        assert!(checked.unwrap_err().contains("is blocked"));
    }
}
