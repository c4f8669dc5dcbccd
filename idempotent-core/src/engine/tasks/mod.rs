//! Work that is accepted now, and finished by whichever server survives.
//!
//! `submit` stores a task, `poll` picks up what is due, and `run` takes one attempt through the
//! driver.

mod poll;
mod run;
mod submit;

use std::{collections::HashMap, fmt, marker::PhantomData, sync::Arc, time::Duration};

use futures::FutureExt;
use parking_lot::Mutex;
use serde::{Serialize, de::DeserializeOwned};
use tokio::{
    sync::{Semaphore, watch},
    time::Instant,
};

pub(super) use self::poll::Board;
use self::run::Prepare;
use super::{Engine, attempt::Attempt, index::list_of, job::Job, results};
use crate::{OnUnknown, policy::DAY, request::id::Hash, store::index::List};

const DEFAULT_CONCURRENCY: usize = 64;

/// One name of tasks, as this server has declared it.
struct Kind {
    engine: Engine,
    /// The name and the options.
    job: Job,
    list: List,
    concurrency: usize,
    room: Arc<Semaphore>,
    prepare: Box<Prepare>,
    /// The attempts that run here. Each sender is dropped when its attempt has ended.
    running: Mutex<HashMap<Hash, watch::Receiver<()>>>,
    /// When the index was last told of this name.
    announced_at: Mutex<Option<Instant>>,
}

/// A declared task, through which work is submitted and awaited. `I` is its input and `O` its result.
///
/// Once [`submit`](Self::submit) has returned, the task ends in a result or before a person, on any
/// server that declares it.
pub struct Task<I, O> {
    kind: Arc<Kind>,
    /// With the caller.
    job: Job,
    types: PhantomData<fn(I) -> O>,
}

/// A task's options. Nothing is declared until [`start`](Self::start).
#[must_use = "call `start`"]
pub struct TaskBuilder<I, O> {
    kind: Kind,
    types: PhantomData<fn(I) -> O>,
}

impl Engine {
    /// Declares the task `name`. Do it once at start-up, on every server, and keep the name: it is
    /// stored.
    ///
    /// An `Err`, a panic or a crash is tried again later, after the saved steps. So a business "no"
    /// is an `Ok`. The work runs on threads of the library's own, each with a tokio runtime.
    ///
    /// ```
    /// # use std::time::Duration;
    /// use idempotent_core::{Engine, MemoryStore};
    ///
    /// # #[tokio::main] async fn main() -> anyhow::Result<()> {
    /// let engine = Engine::new(MemoryStore::new());
    /// let double = engine.task("double", async |_, n: u32| anyhow::Ok(2 * n)).start();
    ///
    /// double.submit("a", &21).await?;
    /// assert_eq!(double.wait("a", Duration::from_secs(30)).await?, Some(42));
    /// # Ok(()) }
    /// ```
    pub fn task<I, O, E>(
        &self,
        name: impl Into<String>,
        work: impl AsyncFn(Attempt, I) -> Result<O, E> + Send + Sync + 'static,
    ) -> TaskBuilder<I, O>
    where
        I: Serialize + DeserializeOwned + 'static,
        O: Serialize + DeserializeOwned + 'static,
        E: fmt::Display,
    {
        let work = Arc::new(work);
        let prepare: Box<Prepare> = Box::new(move |json| {
            let (input, work) = (results::read::<I>(json).ok()?, work.clone());
            Some(Box::new(move |attempt| {
                let stored = |result: O| results::of_work(&result);
                async move { work(attempt, input).await.map(stored).map_err(|it| format!("{it:#}")) }.boxed_local()
            }))
        });
        let job = Job::new(name, "unused").ttl(DAY);
        self.readers.learn::<O>(job.operation());
        let (engine, list) = (self.clone(), list_of(job.operation()));
        let (concurrency, room) = (DEFAULT_CONCURRENCY, Arc::new(Semaphore::new(0)));
        let (running, announced_at) = Default::default();
        let kind = Kind { engine, job, list, concurrency, room, prepare, running, announced_at };
        TaskBuilder { kind, types: PhantomData }
    }
}

impl<I, O> TaskBuilder<I, O> {
    fn with(mut self, option: impl FnOnce(Job) -> Job) -> Self {
        self.kind.job = option(self.kind.job);
        self
    }

    /// After how many failed attempts it is parked. At least 1. Default: 10, over about 40 minutes.
    pub fn attempts(mut self, attempts: u32) -> Self {
        self.kind.job.policy.attempts = attempts.max(1);
        self
    }

    /// How many this server runs at once. With 0 it only submits. Default: 64.
    pub fn concurrency(mut self, most: usize) -> Self {
        self.kind.concurrency = most.min(Semaphore::MAX_PERMITS);
        self
    }

    /// How long the result is kept, and its key makes no second task. Default: a day.
    pub fn ttl(self, ttl: Duration) -> Self {
        self.with(|job| job.ttl(ttl))
    }

    /// How long a silent server keeps the task, before another takes it over. Default: 20 seconds.
    pub fn lease(self, lease: Duration) -> Self {
        self.with(|job| job.lease(lease))
    }

    /// Cancels an attempt that takes longer, which then counts as failed. Default: no limit.
    pub fn max_run(self, max_run: Duration) -> Self {
        self.with(|job| job.max_run(max_run))
    }

    /// With [`OnUnknown::Hold`], the first `Err`, panic or crash parks it. Default: it is tried again.
    pub fn on_unknown(self, on_unknown: OnUnknown) -> Self {
        self.with(|job| job.on_unknown(on_unknown))
    }

    /// Says that the work uses its transaction. If it also holds, an attempt then starts only once
    /// it has a connection, so that a busy pool does not park it.
    #[cfg(feature = "postgres")]
    pub fn with_transaction(self) -> Self {
        self.with(Job::with_transaction)
    }

    /// From now until it drains, this server takes its share, whether or not the handle is kept.
    pub fn start(self) -> Task<I, O> {
        let kind = Arc::new(self.kind);
        kind.room.add_permits(kind.concurrency);
        if kind.concurrency > 0 {
            poll::join(kind.clone());
        }
        Task { job: kind.job.clone(), kind, types: PhantomData }
    }
}

impl<I, O> Task<I, O> {
    /// The same task, with keys that belong to `caller`. Default: shared by all callers.
    #[must_use]
    pub fn caller(&self, caller: impl Serialize) -> Self {
        Self { job: self.job.clone().caller(caller), ..self.clone() }
    }

    /// The same task, with what a person sees beside what it submits, such as an order's number. At
    /// most 512 bytes of its JSON are kept. Default: none.
    #[must_use]
    pub fn note(&self, value: impl Serialize) -> Self {
        Self { job: self.job.clone().note(value), ..self.clone() }
    }
}

impl<I, O> Clone for Task<I, O> {
    fn clone(&self) -> Self {
        Self { kind: self.kind.clone(), job: self.job.clone(), types: PhantomData }
    }
}

impl<I, O> fmt::Debug for Task<I, O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Task").field(&self.job.operation()).finish()
    }
}

impl<I, O> fmt::Debug for TaskBuilder<I, O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("TaskBuilder").field(&self.kind.job.operation()).finish()
    }
}
