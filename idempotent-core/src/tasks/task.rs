//! The handle through which a task is submitted and awaited.

use std::{
    borrow::Borrow, collections::HashMap, fmt, marker::PhantomData, sync::Arc, time::Duration,
};

use futures::{StreamExt, TryStreamExt, stream};
use serde::{Serialize, de::DeserializeOwned};
use tokio::time::Instant;
use tracing::{Instrument, Span};

use super::{
    decide,
    family::Parents,
    kind::Kind,
    links,
    send::{self, Sent},
    submit::Submission,
    wait,
};
use crate::{
    Refusal, RefusalCode,
    engine::decide::Bid,
    policy::MAX_TIME,
    record::{
        Signal,
        results::{self, Unfit},
    },
    records::lookup::key_of,
    request::{Request, fingerprint::Fingerprint, note::Note, value::Caller},
    store::RecordId,
    telemetry::if_wanted,
};

const MAX_INPUT_BYTES: usize = 256 << 10;
/// The most tasks that one call submits, and the most that their inputs have together.
const MAX_BATCH: (usize, usize) = (100_000, 64 << 20);
/// The stores put the calls that come together into one round trip.
const SUBMITS_AT_ONCE: usize = 128;

/// A declared task, through which work is submitted and awaited. `I` is its input and `O` its result.
/// `R` is what its refusals become: `idempotent-actix` has one that is also a response.
///
/// Once [`submit`](Self::submit) has returned, the task ends in a result or is held, on any
/// server that declares it.
pub struct Task<I, O, R = Refusal> {
    pub(super) kind: Arc<Kind>,
    caller: Result<Caller, Refusal>,
    note: Option<Note>,
    types: PhantomData<fn(I) -> (O, R)>,
}

impl<I, O, R> Task<I, O, R> {
    pub(super) fn of(kind: Arc<Kind>) -> Self {
        Self { kind, caller: Ok(Caller::default()), note: None, types: PhantomData }
    }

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
        Ok(self.store(self.submission(key, input, &parents)?, &parents).await?)
    }

    /// As [`submit`](Self::submit), for each key and input. They share their round trips.
    ///
    /// # Errors
    /// As `submit`. `request-too-large` for more than 100,000 tasks, or 64 MiB of inputs. A bad key or
    /// input stores none of them. After any other error some may be stored: submit them all again.
    pub async fn submit_all<K: Serialize>(
        &self,
        tasks: impl IntoIterator<Item = (K, impl Borrow<I>)>,
    ) -> Result<(), R> {
        let parents = Parents::current();
        let tasks = stream::iter(self.submissions(tasks, &parents)?).map(Ok);
        Ok(tasks.try_for_each_concurrent(SUBMITS_AT_ONCE, |it| self.store(it, &parents)).await?)
    }

    async fn store(&self, mut task: Submission, parents: &Parents) -> Result<(), Refusal> {
        task.untried.record.parent = parents.outlasting(&self.kind.policy);
        let span = self.span_for(&task.identity.key.id);
        self.kind.submit_patiently(&task).instrument(span).await?;
        links::add(&self.kind, &task);
        Ok(())
    }

    /// Gives `value` to the task for `key`, which gets it from [`signal`](crate::Attempt::signal) under
    /// `name`. The first value under a name wins, and a repeat is harmless.
    ///
    /// One that comes before the `submit` is kept for the task's TTL. So is one for a task whose result
    /// has expired, and one with the wrong key or [`caller`](Self::caller).
    ///
    /// The task must read all of `value`, as it must its input. Of a `serde_json::Value` it may read a part.
    ///
    /// # Errors
    /// `request-too-large` for a value of over 256 KiB as JSON. Otherwise as [`submit`](Self::submit).
    /// After `store-unavailable` the task may still get it: send it again.
    pub async fn send<T>(&self, key: impl Serialize, name: &str, value: &T) -> Result<Sent, R>
    where
        T: Serialize + DeserializeOwned,
    {
        let task = (self.caller.clone()?, key_of(key)?);
        let json = Signal::<T>::around(&json_of(value, "A signal's value")?);
        results::read::<Signal<T>>(&json).map_err(|_| {
            Refusal::explained(
                RefusalCode::RequestTooLarge,
                "A signal's value is nested too deeply.",
            )
        })?;
        Ok(send::to(&self.kind, task, name, json).await?)
    }

    /// The result for `key`, as soon as there is one. `None` if there is none after `limit`: the
    /// task still runs, waits or is held, or was never submitted. A task that calls this does not
    /// count towards `concurrency` meanwhile.
    ///
    /// # Errors
    /// `stopped` if a person has stopped it; `response-unavailable` if the result was erased; `record-unreadable` if it is not an `O`;
    /// otherwise if the key is invalid, or the store still fails after `limit`.
    pub async fn wait(&self, key: impl Serialize, limit: Duration) -> Result<Option<O>, R> {
        let (prefix, name) = (&self.kind.core.records.prefix, self.kind.name.clone());
        let id = RecordId::new(prefix, name, self.caller.clone()?, key_of(key)?);
        let deadline = Instant::now() + limit.min(MAX_TIME);
        let result = wait::for_result(&self.kind, &id, deadline).await.map_err(Refusal::from)?;
        Ok(result.and_then(|it| it.result()).map(|json| results::read(&json?)).transpose()?)
    }

    /// It is inside the span of the request, and has the record that the task's own spans have.
    pub(super) fn span_for(&self, id: &RecordId) -> Span {
        let span =
            if_wanted(|| tracing::info_span!("submit", operation = id.operation(), record = ?id));
        tracing::debug!(parent: &span, "submitting a task");
        span
    }

    /// Each key once, since a repeat with the same input is the same task.
    pub(super) fn submissions<K: Serialize>(
        &self,
        tasks: impl IntoIterator<Item = (K, impl Borrow<I>)>,
        parents: &Parents,
    ) -> Result<Vec<Submission>, Refusal> {
        let (mut all, mut places, mut bytes) = (Vec::<Submission>::new(), HashMap::new(), 0);
        for (count, (key, input)) in tasks.into_iter().enumerate() {
            let task = self.submission(key, input.borrow(), parents)?;
            bytes += task.untried.record.task.as_ref().map_or(0, |it| it.input.len());
            if count >= MAX_BATCH.0 || bytes > MAX_BATCH.1 {
                let detail = "One call may submit 100,000 tasks, with 64 MiB of inputs as JSON.";
                return Err(Refusal::explained(RefusalCode::RequestTooLarge, detail));
            }
            let first = *places.entry(task.identity.key.id.hash()).or_insert(all.len());
            match all.get(first) {
                Some(first) => task.check_repeat_of(&first.untried.record)?,
                None => all.push(task),
            }
        }
        Ok(all)
    }

    fn submission(
        &self,
        key: impl Serialize,
        input: &I,
        parents: &Parents,
    ) -> Result<Submission, Refusal> {
        let policy = &self.kind.policy;
        policy.validate()?;
        let json = json_of(input, "A task's input")?;
        let (name, fingerprint) = (self.kind.name.clone(), Fingerprint::of_value(input)?);
        let request = Request::new(name, self.caller.clone()?, key_of(key)?, fingerprint);
        let request = Request { note: self.note.clone(), ..request };
        let mut identity = request.identify(&self.kind.core.records.prefix);
        let sameness = parents.adopt(&mut identity.key);
        let mut untried = decide::untried(&identity, policy, Bid::now(false), json.into());
        if let Some(task) = &mut untried.record.task {
            task.trace = self.kind.hooks.trace();
        }
        let (parents_age, deriver) = (parents.age_of_task(), parents.deriver_of(&identity.key));
        Ok(Submission { identity, untried, sameness, parents_age, deriver })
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

/// An input or a signal's value, as it is stored. `what` starts the sentence that refuses it.
fn json_of<T>(value: &T, what: &str) -> Result<Vec<u8>, Refusal>
where
    T: Serialize + DeserializeOwned,
{
    results::write_readable(value, MAX_INPUT_BYTES).map_err(|unfit| match unfit {
        Unfit::TooLarge => Refusal::explained(
            RefusalCode::RequestTooLarge,
            format!("{what} may have at most 256 KiB as JSON. Send an id in place of the data."),
        ),
        Unfit::Other(refusal) => refusal,
    })
}
