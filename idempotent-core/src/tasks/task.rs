//! Declaring a task, and the handle through which it is submitted and awaited.

use std::{
    fmt,
    marker::PhantomData,
    sync::{Arc, atomic::Ordering::SeqCst},
    time::Duration,
};

use compact_str::CompactString;
use futures::FutureExt;
use parking_lot::Mutex;
use serde::{Serialize, de::DeserializeOwned};
use tokio::{sync::Semaphore, time::Instant};
use tracing::{Instrument, Span};

use super::{
    decide,
    family::Parents,
    input,
    kind::{Failure, Kind, Run},
    place::Room,
    poll::{self, Host},
    submit::Submission,
    wait,
};
use crate::{
    OnUnknown, Refusal, RefusalCode,
    engine::{
        attempt::Attempt,
        decide::{Bid, task::Cause},
    },
    policy::{DAY, MAX_TIME, Policy},
    record::{
        Fit,
        results::{self, Unfit},
    },
    records::{entries::list_of, lookup::key_of},
    request::{Request, fingerprint::Fingerprint, note::Note, value::Caller},
    store::RecordId,
    telemetry::if_wanted,
};

const DEFAULT_CONCURRENCY: usize = 64;
const MAX_INPUT_BYTES: usize = 256 << 10;

/// A declared task, through which work is submitted and awaited. `I` is its input and `O` its result.
/// `R` is what its refusals become: `idempotent-actix` has one that is also a response.
///
/// Once [`submit`](Self::submit) has returned, the task ends in a result or before a person, on any
/// server that declares it.
pub struct Task<I, O, R = Refusal> {
    pub(super) kind: Arc<Kind>,
    caller: Result<Caller, Refusal>,
    note: Option<Note>,
    types: PhantomData<fn(I) -> (O, R)>,
}

/// A task's options. Nothing is declared until [`start`](Self::start).
#[must_use = "call `start`"]
pub struct TaskBuilder<I, O, R = Refusal> {
    host: Host,
    name: CompactString,
    pub(super) policy: Policy,
    concurrency: usize,
    fit: fn(&[u8]) -> Fit,
    run: Box<Run>,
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
            fit: input::fit::<I>,
            run,
            types: PhantomData,
        }
    }

    /// After how many failed attempts it is parked. A saved step starts the count again. At least 1.
    /// Default: 10, over about 40 minutes.
    pub fn attempts(mut self, attempts: u32) -> Self {
        self.policy.attempts = attempts.max(1);
        self
    }

    /// How many this server runs at once. With 0 it only submits. Default: 64.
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

    /// An attempt comes before a person once it has saved no step for this long. It goes on running
    /// until they end it. Default: 10 minutes.
    pub fn overdue_after(mut self, time: Duration) -> Self {
        self.policy.overdue_after = time;
        self
    }

    /// With [`OnUnknown::Hold`], the first `Err`, panic or crash parks it. Default: it is tried again.
    pub fn on_unknown(mut self, on_unknown: OnUnknown) -> Self {
        self.policy.on_unknown = on_unknown;
        self
    }

    /// From now until it drains, this server takes its share, whether or not the handle is kept.
    ///
    /// # Panics
    /// If this name has been started on this engine or a clone of it, under the same prefix.
    #[track_caller]
    pub fn start(self) -> Task<I, O, R> {
        let Self { host, name, policy, concurrency, fit, run, types } = self;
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
            running: Mutex::default(),
            announcement: Mutex::default(),
        });
        if concurrency > 0 {
            poll::join(host, kind.clone());
        }
        Task { kind, caller: Ok(Caller::default()), note: None, types }
    }
}

impl<I, O, R> Task<I, O, R> {
    /// The same task, with keys that belong to `caller`. Default: shared by all callers.
    #[must_use]
    pub fn caller(&self, caller: impl Serialize) -> Self {
        Self { caller: Caller::from_value(&caller), ..self.clone() }
    }

    /// The same task, with what a person sees beside what it submits, such as an order's number. At
    /// most 512 bytes of its JSON are kept. Default: none.
    #[must_use]
    pub fn note(&self, value: impl Serialize) -> Self {
        Self { note: Some(Note::of(&value)), ..self.clone() }
    }
}

impl<I, O, R> Task<I, O, R>
where
    I: Serialize + DeserializeOwned,
    O: Serialize + DeserializeOwned,
    R: From<Refusal>,
{
    /// Stores the task for `key`, and starts it here at once if it is next and there is room. The
    /// same key and input again make no second task. Under a
    /// [`derived_key`](crate::Attempt::derived_key) of the work that calls this, the first attempt's
    /// input wins.
    ///
    /// # Errors
    /// `request-mismatch` if any other key has another input, which a protected handler passes on as
    /// `not-configured`. `request-too-large` for an input of
    /// over 256 KiB as JSON. `not-configured` if the store cannot keep tasks or may lose them, or the
    /// input would not come back from its JSON. After `store-unavailable` the task may still run:
    /// submit it again.
    pub async fn submit(&self, key: impl Serialize, input: &I) -> Result<(), R> {
        let parents = Parents::current();
        let mut task = self.submission(key, input, &parents)?;
        task.untried.record.parent = parents.outlasting(&self.kind.policy);
        let span = self.span_for(&task.identity.key.id);
        Ok(self.kind.submit_patiently(&task).instrument(span).await?)
    }

    /// The result for `key`, as soon as there is one. `None` if there is none after `limit`: the
    /// task still runs, waits or is parked, or was never submitted. A task that calls this holds no
    /// place meanwhile.
    ///
    /// # Errors
    /// `response-unavailable` if the result was erased; `record-unreadable` if it is not an `O`;
    /// otherwise if the key is invalid, or the store still fails after `limit`.
    pub async fn wait(&self, key: impl Serialize, limit: Duration) -> Result<Option<O>, R> {
        let (prefix, name) = (&self.kind.core.records.prefix, self.kind.name.clone());
        let id = RecordId::new(prefix, name, self.caller.clone()?, key_of(key)?);
        let deadline = Instant::now() + limit.min(MAX_TIME);
        let result = wait::for_result(&self.kind, &id, deadline).await.map_err(Refusal::from)?;
        Ok(result.map(|result| results::read(result.body()?)).transpose()?)
    }

    /// It is inside the span of the request, and has the record that the task's own spans have.
    pub(super) fn span_for(&self, id: &RecordId) -> Span {
        let span =
            if_wanted(|| tracing::info_span!("submit", operation = id.operation(), record = ?id));
        tracing::debug!(parent: &span, "submitting a task");
        span
    }

    pub(super) fn submission(
        &self,
        key: impl Serialize,
        input: &I,
        parents: &Parents,
    ) -> Result<Submission, Refusal> {
        let policy = &self.kind.policy;
        policy.validate()?;
        let json = results::write_readable(input, MAX_INPUT_BYTES).map_err(|unfit| match unfit {
            Unfit::TooLarge => Refusal::explained(
                RefusalCode::RequestTooLarge,
                "A task's input may have at most 256 KiB as JSON. Send an id in place of the data.",
            ),
            Unfit::Other(refusal) => refusal,
        })?;
        let (name, fingerprint) = (self.kind.name.clone(), Fingerprint::of_value(input)?);
        let request = Request::new(name, self.caller.clone()?, key_of(key)?, fingerprint);
        let request = Request { note: self.note.clone(), ..request };
        let mut identity = request.identify(&self.kind.core.records.prefix);
        let sameness = parents.adopt(&mut identity.key);
        let untried = decide::untried(&identity, policy, Bid::now(false), json.into());
        Ok(Submission { identity, untried, sameness, parents_age: parents.age_of_task() })
    }
}

impl<I, O, R> Clone for Task<I, O, R> {
    fn clone(&self) -> Self {
        let (caller, note) = (self.caller.clone(), self.note.clone());
        Self { kind: self.kind.clone(), caller, note, types: PhantomData }
    }
}

impl<I, O, R> fmt::Debug for Task<I, O, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Task").field(&self.kind.name).finish()
    }
}

impl<I, O, R> fmt::Debug for TaskBuilder<I, O, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("TaskBuilder").field(&self.name).finish()
    }
}
