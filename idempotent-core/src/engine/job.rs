//! The engine without HTTP.

use std::{fmt, time::Duration};

use serde::{Serialize, de::DeserializeOwned};
use tracing::{Instrument, Span};

use super::{
    Engine,
    attempt::{Attempt, read_result},
    begin::{Begin, Request},
    claim::Verdict,
    support::Lookup,
};
use crate::{
    Disposition, OnUnknown, Refusal, RefusalCode,
    fingerprint::Fingerprint,
    policy::Policy,
    record::Response,
    telemetry,
    value::{self, Digest},
};

/// Describes one piece of work for [`Engine::run`].
#[derive(Clone)]
#[must_use]
pub struct Job {
    lookup: Lookup,
    fingerprint: Result<Fingerprint, Refusal>,
    business_key: Result<Option<Digest>, Refusal>,
    policy: Policy,
}

impl Job {
    /// The work of `operation` for `key`, such as a message id of at most 255 bytes.
    pub fn new(operation: impl Into<String>, key: impl Serialize) -> Self {
        Self {
            lookup: Lookup::new(operation, key),
            fingerprint: value::fingerprint_of(&()),
            business_key: Ok(None),
            policy: Policy::DEFAULT,
        }
    }

    /// Whose key it is. Default: shared by all callers.
    pub fn caller(mut self, caller: impl Serialize) -> Self {
        self.lookup = self.lookup.caller(caller);
        self
    }

    /// Refuses a repeat whose `value` differs, such as the message's body. Default: none.
    pub fn fingerprint(mut self, value: impl Serialize) -> Self {
        self.fingerprint = value::fingerprint_of(&value);
        self
    }

    /// A natural key that catches the same work under a new message id. Default: none.
    pub fn business_key(mut self, value: impl Serialize) -> Self {
        self.business_key = value::business_key_of(&value);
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

    /// How long a live owner renews its lease. Default: 10 minutes.
    pub fn max_run(mut self, max_run: Duration) -> Self {
        self.policy.max_run = max_run;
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
}

impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Job").field("operation", &self.lookup.operation).finish_non_exhaustive()
    }
}

/// What became of a [`Job`].
#[derive(Debug)]
#[must_use]
#[non_exhaustive]
pub enum Outcome<T, E> {
    /// The work ran now, and gave this.
    Ran(T),
    /// The work ran earlier, and gave this.
    Replayed(T),
    /// The work ran now, and failed.
    Failed(E),
    /// The work did not run, or its transaction did not commit.
    Refused(Refusal),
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

impl<T, E> Outcome<T, E> {
    /// Whether to acknowledge the message.
    pub fn advice(&self) -> Advice {
        match self {
            Self::Ran(_) | Self::Replayed(_) => Advice::Acknowledge,
            Self::Failed(_) => Advice::RetryLater,
            Self::Refused(refusal) => match refusal.code() {
                RefusalCode::ResponseUnavailable => Advice::Acknowledge,
                _ if refusal.retry_after().is_some() => Advice::RetryLater,
                _ => Advice::SetAside,
            },
        }
    }
}

pub(super) fn json_response(value: &impl Serialize) -> Result<Response, Refusal> {
    let json = serde_json::to_vec(value).map_err(|error| {
        Refusal::not_configured(format!("a result must serialize as JSON: {error}"))
    })?;
    let body = (json.len() <= Policy::MAX_RESPONSE_BYTES).then(|| json.into());
    Ok(Response::new(200, [("content-type", b"application/json".as_slice())], body))
}

impl Engine {
    /// Runs `work` once for the job's key, and gives every repeat its result.
    ///
    /// An `Ok` is stored as JSON; over 1 MiB, repeats get `response-unavailable` instead. An
    /// `Err`, a panic, or dropping this future while the work runs is an unknown outcome, unless
    /// the work [overrules](Attempt::overrule) that. An `Err` cannot be stored, so
    /// [`Disposition::Store`] holds its key.
    pub async fn run<T, E, F>(&self, job: Job, work: impl FnOnce(Attempt) -> F) -> Outcome<T, E>
    where
        T: Serialize + DeserializeOwned,
        F: Future<Output = Result<T, E>>,
    {
        let span = telemetry::span();
        let outcome = self.try_run(job, work, &span).instrument(span.clone()).await;
        match &outcome {
            Ok(Outcome::Replayed(_)) => telemetry::answered(&span, "replayed"),
            Ok(_) => telemetry::answered(&span, "ran"),
            Err(refusal) => telemetry::refused(&span, refusal),
        }
        outcome.unwrap_or_else(Outcome::Refused)
    }

    async fn try_run<T, E, F>(
        &self,
        job: Job,
        work: impl FnOnce(Attempt) -> F,
        span: &Span,
    ) -> Result<Outcome<T, E>, Refusal>
    where
        T: Serialize + DeserializeOwned,
        F: Future<Output = Result<T, E>>,
    {
        let request = Request {
            operation: job.lookup.operation,
            caller: job.lookup.caller?,
            key: job.lookup.key?,
            fingerprint: job.fingerprint?,
            credentials: None,
            business_key: job.business_key?,
        };
        let claim = match self.begin(self.wants(request, &job.policy), &job.policy, span).await? {
            Begin::Replay(response) => return read_result(response.body()?).map(Outcome::Replayed),
            Begin::Run(claim) | Begin::Recover(claim) => claim,
        };
        let result = claim.renewing(work(claim.attempt().clone())).await;
        let verdict = match (&result, claim.disposition()) {
            (_, Some(Disposition::Free)) => Verdict::Free,
            (Ok(value), None | Some(Disposition::Store)) => {
                Verdict::Store(json_response(value).unwrap_or_else(|refusal| {
                    tracing::error!(?refusal, "the work is done, but its result cannot be stored");
                    Response::new(200, [], None)
                }))
            }
            (Err(_), None) => Verdict::Unknown,
            _ => Verdict::Hold,
        };
        claim.finish(verdict, result.is_ok()).await?;
        Ok(result.map_or_else(Outcome::Failed, Outcome::Ran))
    }
}
