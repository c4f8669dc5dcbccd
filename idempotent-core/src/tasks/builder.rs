//! Declaring a task, with its options.

use std::{
    collections::HashMap,
    fmt,
    marker::PhantomData,
    sync::{Arc, atomic::Ordering::SeqCst},
    time::Duration,
};

use compact_str::CompactString;
use futures::FutureExt;
use parking_lot::Mutex;
use serde::{Serialize, de::DeserializeOwned};
use tokio::sync::Semaphore;
use tracing::Span;

use super::{
    crowd::Crowd,
    hooks::{Hooks, TaskFailure, Tracing},
    kind::{Failure, Kind, Run},
    place::Room,
    poll::{self, Host},
    task::Task,
};
use crate::{
    OnUnknown, Refusal,
    engine::{attempt::Attempt, decide::task::Cause},
    policy::{DAY, Policy},
    record::{Fit, results},
    records::entries::list_of,
};

const DEFAULT_CONCURRENCY: usize = 64;

/// A task's options. Nothing is declared until [`start`](Self::start).
#[must_use = "call `start`"]
pub struct TaskBuilder<I, O, R = Refusal> {
    host: Host,
    name: CompactString,
    pub(super) policy: Policy,
    concurrency: usize,
    fit: fn(&[u8]) -> Fit,
    run: Box<Run>,
    hooks: Hooks,
    types: PhantomData<fn(I) -> (O, R)>,
}

impl<I, O, R> TaskBuilder<I, O, R> {
    pub(crate) fn new<E: fmt::Display>(
        host: Host,
        name: String,
        work: impl AsyncFn(Attempt, I) -> Result<O, E> + Send + Sync + 'static,
    ) -> Self
    where
        I: Serialize + DeserializeOwned + 'static,
        O: Serialize + DeserializeOwned + 'static,
    {
        let work = Arc::new(work);
        let run: Box<Run> = Box::new(move |attempt, json| {
            let (input, work) = (results::read::<I>(json), work.clone());
            let run = async move {
                let input =
                    input.map_err(|_| Failure::Error(Cause::UnreadableInput.as_str().into()))?;
                let result = work(attempt, input).await;
                let result = result.map_err(|error| Failure::Error(format!("{error:#}")))?;
                results::of_work(&result).map_err(|refusal| {
                    Failure::ResultNotKept(
                        refusal.cause().map(ToString::to_string).unwrap_or_default(),
                    )
                })
            };
            run.boxed_local()
        });
        host.board.has_tasks.store(true, SeqCst);
        Self {
            host,
            name: name.into(),
            policy: Policy { ttl: DAY, ..Policy::DEFAULT },
            concurrency: DEFAULT_CONCURRENCY,
            fit: Fit::of::<I>,
            run,
            hooks: Hooks::default(),
            types: PhantomData,
        }
    }

    /// After how many failed attempts it is held. A saved step starts the count again. At least 1.
    /// Default: 10, over about 40 minutes.
    pub fn attempts(mut self, attempts: u32) -> Self {
        self.policy.attempts = attempts.max(1);
        self
    }

    /// Tries a step again for this long, however many attempts that takes, and then holds the task.
    /// They are at most about an hour apart. Whoever the step calls must know a repeat for as long.
    /// A later [`attempts`](Self::attempts) limits them again. Default: a day, and 10 attempts.
    pub fn retry_for(mut self, time: Duration) -> Self {
        (self.policy.retry_for, self.policy.attempts) = (time, u32::MAX);
        self
    }

    /// How many this server runs at once. With 0 it only submits. Default: 64.
    ///
    /// A task that waits for another does not count. Once 16 times as many wait, and at least 1,024, the
    /// server starts only tasks that another has submitted.
    pub fn concurrency(mut self, most: usize) -> Self {
        self.concurrency = most.min(Semaphore::MAX_PERMITS);
        self
    }

    /// How long the result is kept, and its key makes no second task. Default: a day.
    pub fn ttl(mut self, ttl: Duration) -> Self {
        self.policy.ttl = ttl;
        self
    }

    /// How long a silent server keeps the task, before another takes it over. Default: 20 seconds.
    pub fn lease(mut self, lease: Duration) -> Self {
        self.policy.lease = lease;
        self
    }

    /// Cancels an attempt that takes longer, which then counts as failed. Default: no limit.
    pub fn max_run(mut self, max_run: Duration) -> Self {
        self.policy.max_run = Some(max_run);
        self
    }

    /// An attempt is listed as held once it has saved no step for this long. It goes on running
    /// until a person ends it. Default: 10 minutes.
    pub fn overdue_after(mut self, time: Duration) -> Self {
        self.policy.overdue_after = time;
        self
    }

    /// With [`OnUnknown::Hold`], it is held after its first `Err`, panic or crash. Default: it is tried again.
    pub fn on_unknown(mut self, on_unknown: OnUnknown) -> Self {
        self.policy.on_unknown = on_unknown;
        self
    }

    /// Calls `hook` after each attempt that fails on this server, and when this server takes over or
    /// holds a task. It must not block. Default: the log tells of each, without the error.
    pub fn on_failure(mut self, hook: impl Fn(&TaskFailure<'_>) + Send + Sync + 'static) -> Self {
        self.hooks.on_failure = Some(Box::new(hook));
        self
    }

    /// Carries the submitter's trace to each attempt, on any server. `capture` runs in `submit`, and
    /// writes fields such as `traceparent`, of at most 16 KiB. `restore` gets them with an attempt's
    /// span, before that is entered. Default: only the record's name links the two.
    pub fn carry_trace(
        mut self,
        capture: impl Fn(&mut HashMap<String, String>) + Send + Sync + 'static,
        restore: impl Fn(&Span, &HashMap<String, String>) + Send + Sync + 'static,
    ) -> Self {
        self.hooks.tracing =
            Some(Tracing { capture: Box::new(capture), restore: Box::new(restore) });
        self
    }

    /// From now until it drains, this server takes its share, whether or not the handle is kept.
    ///
    /// # Panics
    /// If this name has been started on this engine or a clone of it, under the same prefix.
    #[track_caller]
    pub fn start(self) -> Task<I, O, R> {
        let Self { host, name, policy, concurrency, fit, run, hooks, .. } = self;
        let prefix = host.core.records.prefix.clone();
        let is_first = host.roster.started.lock().insert((prefix, name.clone()));
        assert!(
            is_first,
            "the task `{name}` is declared twice, so either closure could be given the other's work: \
             declare it once, outside `HttpServer::new`, and put what differs in its input"
        );
        let kind = Arc::new(Kind {
            core: host.core.clone(),
            roster: host.roster.clone(),
            signals: host.board.signals.clone(),
            list: list_of(&name),
            name,
            policy,
            room: Room::new(concurrency, host.board.signals.clone()),
            fit,
            run,
            hooks,
            crowd: Crowd::default(),
            running: Mutex::default(),
            announcement: Mutex::default(),
        });
        if concurrency > 0 {
            poll::join(host, kind.clone());
        }
        Task::of(kind)
    }
}

impl<I, O, R> fmt::Debug for TaskBuilder<I, O, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("TaskBuilder").field(&self.name).finish()
    }
}
