//! Work without HTTP.

use std::{fmt, time::Duration};

use compact_str::CompactString;
use serde::{Serialize, de::DeserializeOwned};

use super::{
    attempt::Attempt,
    decide::Ending,
    driver::{Answer, Finding, Work},
    transaction,
};
use crate::{
    OnUnknown, Refusal, RefusalCode,
    policy::Policy,
    record::{Response, results},
    records::lookup::key_of,
    request::{
        Identity, Request,
        fingerprint::Fingerprint,
        key::Key,
        note::Note,
        value::{self, Caller, Digest},
    },
};

/// Describes one piece of work for [`Engine::run`](crate::Engine::run).
#[derive(Clone)]
#[must_use]
pub struct Job {
    operation: CompactString,
    key: Result<Key, Refusal>,
    caller: Result<Caller, Refusal>,
    fingerprint: Result<Fingerprint, Refusal>,
    business_key: Result<Option<Digest>, Refusal>,
    note: Option<Note>,
    pub(crate) policy: Policy,
}

impl Job {
    /// The work of `operation` for `key`, such as a message id of at most 255 bytes.
    pub fn new(operation: impl Into<String>, key: impl Serialize) -> Self {
        Self {
            operation: operation.into().into(),
            key: key_of(key),
            caller: Ok(Caller::default()),
            fingerprint: Fingerprint::of_value(&()),
            business_key: Ok(None),
            note: None,
            policy: Policy::DEFAULT,
        }
    }

    /// Whose key it is. Default: shared by all callers.
    pub fn caller(mut self, caller: impl Serialize) -> Self {
        self.caller = Caller::from_value(&caller);
        self
    }

    /// Refuses a repeat whose `value` differs, such as the message's body. Default: none.
    pub fn fingerprint(mut self, value: impl Serialize) -> Self {
        self.fingerprint = Fingerprint::of_value(&value);
        self
    }

    /// A natural key that catches the same work under a new message id. Default: none.
    pub fn business_key(mut self, value: impl Serialize) -> Self {
        self.business_key = value::business_key_of(&value);
        self
    }

    /// What a person sees beside the key while it is unfinished, such as an invoice and its amount.
    /// At most 512 bytes of its JSON are kept. Default: none.
    pub fn note(mut self, value: impl Serialize) -> Self {
        self.note = Some(Note::of(&value));
        self
    }

    /// How long the result replays. Default: 60 minutes. Cover the broker's redeliveries.
    pub fn ttl(mut self, ttl: Duration) -> Self {
        self.policy.ttl = ttl;
        self
    }

    /// How long the business key's result replays. Default: the longer of the TTL and a day.
    pub fn business_ttl(mut self, ttl: Duration) -> Self {
        self.policy.business_ttl = Some(ttl);
        self
    }

    /// How long a silent owner keeps its claim. Default: 20 seconds.
    pub fn lease(mut self, lease: Duration) -> Self {
        self.policy.lease = lease;
        self
    }

    /// Cancels work that takes longer, as `timed-out`. Its outcome is then unknown.
    /// Default: no limit.
    pub fn max_run(mut self, max_run: Duration) -> Self {
        self.policy.max_run = Some(max_run);
        self
    }

    /// Under [`OnUnknown::Hold`], it is listed as held once it has saved no step for this long. It goes on
    /// running until a person ends it. Default: 10 minutes.
    pub fn overdue_after(mut self, time: Duration) -> Self {
        self.policy.overdue_after = time;
        self
    }

    /// How long a held key waits to be settled, and at least the TTL. After that a repeat runs.
    /// Default: no limit.
    pub fn max_hold(mut self, max_hold: Duration) -> Self {
        self.policy.max_hold = max_hold;
        self
    }

    /// How long a repeat waits for a running attempt. Default: 5 seconds.
    pub fn wait(mut self, wait: Duration) -> Self {
        self.policy.wait = wait;
        self
    }

    /// What follows a crash, a panic or an `Err`. Default: [`OnUnknown::Rerun`].
    pub fn on_unknown(mut self, on_unknown: OnUnknown) -> Self {
        self.policy.on_unknown = on_unknown;
        self
    }

    /// Says that the work uses its transaction. If it also holds, it then starts only once it has
    /// a connection, so that a busy pool leaves its key free.
    #[cfg(feature = "postgres")]
    pub fn with_transaction(mut self) -> Self {
        self.policy.reserves_connection = true;
        self
    }

    /// The operation that it was made with.
    pub fn operation(&self) -> &str {
        &self.operation
    }

    pub(crate) fn identify(&self, prefix: &str) -> Result<Identity, Refusal> {
        let Self { operation, key, caller, fingerprint, business_key, note, .. } = self.clone();
        let request = Request::new(operation, caller?, key?, fingerprint?);
        let request = Request { business_key: business_key?, note, ..request };
        Ok(request.identify(prefix))
    }
}

impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Job").field("operation", &self.operation).finish_non_exhaustive()
    }
}

/// What became of a [`Job`]. `R` is its refusal: `idempotent-actix` has one that is also a response.
#[derive(Debug)]
#[must_use]
#[non_exhaustive]
pub enum Outcome<T, E, R = Refusal> {
    /// The work ran now, and gave this.
    Ran(T),
    /// The work ran earlier, and gave this.
    Replayed(T),
    /// The work ran now, and failed.
    Failed(E),
    /// The work did not run, or its transaction did not commit.
    Refused(R),
}

/// What a consumer should do with its message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Advice {
    /// The work is done.
    Acknowledge,
    /// Leave the message for redelivery.
    RetryLater,
    /// No redelivery helps until a person looks, so move the message to a dead-letter queue.
    SetAside,
}

impl<T, E, R> Outcome<T, E, R> {
    /// The same outcome, with its refusal as another type.
    pub fn map_refusal<S>(self, map: impl FnOnce(R) -> S) -> Outcome<T, E, S> {
        match self {
            Self::Ran(value) => Outcome::Ran(value),
            Self::Replayed(value) => Outcome::Replayed(value),
            Self::Failed(error) => Outcome::Failed(error),
            Self::Refused(refusal) => Outcome::Refused(map(refusal)),
        }
    }
}

impl<T, E, R: AsRef<Refusal>> Outcome<T, E, R> {
    /// Whether to acknowledge the message.
    pub fn advice(&self) -> Advice {
        match self {
            Self::Ran(_) | Self::Replayed(_) => Advice::Acknowledge,
            Self::Failed(_) => Advice::RetryLater,
            Self::Refused(refusal) => match refusal.as_ref().code() {
                RefusalCode::ResponseUnavailable => Advice::Acknowledge,
                // The service is at fault, and would otherwise set every message aside.
                RefusalCode::NotConfigured => Advice::RetryLater,
                _ if refusal.as_ref().retry_after().is_some() => Advice::RetryLater,
                _ => Advice::SetAside,
            },
        }
    }
}

/// A job's closure, as work for the driver.
pub(crate) struct Closure<W, T, E> {
    work: Option<W>,
    outcome: Outcome<T, E>,
}

impl<W, T: Serialize + DeserializeOwned, E> Closure<W, T, E> {
    pub fn new(work: W) -> Self {
        let outcome = Outcome::Refused(Refusal::new(RefusalCode::InProgress));
        Self { work: Some(work), outcome }
    }

    pub fn outcome(self, answer: Answer) -> Outcome<T, E> {
        match answer {
            Answer::Ran(_) | Answer::Unprotected | Answer::Recovered => self.outcome,
            Answer::Replayed(response) => {
                let result = response.body().and_then(|json| results::read(json));
                result.map_or_else(Outcome::Refused, Outcome::Replayed)
            }
        }
    }
}

impl<W, F, T, E> Work for Closure<W, T, E>
where
    W: FnOnce(Attempt) -> F,
    F: Future<Output = Result<T, E>>,
    T: Serialize + DeserializeOwned,
{
    async fn recover(&mut self, _: &Attempt) -> Finding {
        Finding::Unknown
    }

    async fn run(&mut self, attempt: &Attempt) -> Ending {
        if attempt.lease.policy.reserves_connection
            && let Err(refusal) = Box::pin(transaction::reserve(&attempt.lease)).await
        {
            self.outcome = Outcome::Refused(refusal);
            return Ending::NeverRan;
        }
        let Some(work) = self.work.take() else { return Ending::NeverRan };
        let ending;
        // Boxed, so that a replay sets aside no room for running the work.
        (ending, self.outcome) = match Box::pin(work(attempt.clone())).await {
            Ok(value) => (Ending::Succeeded, Outcome::Ran(value)),
            Err(error) => (Ending::Errored, Outcome::Failed(error)),
        };
        ending
    }

    async fn result(&mut self) -> Response {
        let Outcome::Ran(value) = &self.outcome else { return Response::unavailable(200) };
        results::of_work(value).unwrap_or_else(|refusal| {
            tracing::error!(?refusal, "the work is done, but its result cannot be stored");
            Response::unavailable(200)
        })
    }
}
