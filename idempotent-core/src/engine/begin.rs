//! From a request to a claim, a replay or a refusal.

use compact_str::CompactString;
use tokio::time::Instant;
use tokio_util::task::task_tracker::TaskTrackerToken;
use tracing::Span;

use super::{
    Engine,
    attempt::Attempt,
    claim::Claim,
    seat::{Found, Seat, Want, Wants, in_use},
    waiting::Place,
};
use crate::{
    Refusal, RefusalCode,
    fingerprint::Fingerprint,
    key::Key,
    policy::Policy,
    record::Response,
    store::{RecordId, Stored},
    telemetry,
    value::{Caller, Digest},
};

/// Everything that identifies a request.
pub struct Request {
    /// What is being done.
    pub operation: CompactString,
    /// Whose key it is.
    pub caller: Caller,
    /// The key.
    pub key: Key,
    /// What must be equal for a replay.
    pub fingerprint: Fingerprint,
    /// The credentials, where they stand in for a declared caller.
    pub credentials: Option<Fingerprint>,
    /// The business key.
    pub business_key: Option<Digest>,
}

/// What to do with a request that was not refused.
pub enum Begin {
    /// Answer with the first response.
    Replay(Response),
    /// Run the work under this claim.
    Run(Claim),
    /// An earlier attempt's outcome is unknown: ask `recover`, under this claim.
    Recover(Claim),
}

enum Try<'a> {
    Done(Begin),
    Busy(&'a RecordId),
}

impl Engine {
    /// Claims the request's records, waiting for a running duplicate if need be.
    #[doc(hidden)]
    pub async fn begin(
        &self,
        wants: Wants,
        policy: &Policy,
        span: &Span,
    ) -> Result<Begin, Refusal> {
        policy.validate()?;
        span.record("operation", wants.key.id.operation());
        span.record("record", tracing::field::debug(&wants.key.id));

        let mut busy_with = match self.try_begin(&wants, policy, None).await {
            Ok(Try::Done(begin)) => return Ok(begin),
            Ok(Try::Busy(id)) => id,
            // Only here, where no record has been seen: a waiter knows that the work is running.
            Err(refusal) if policy.run_on_store_error && is_store_failure(&refusal) => {
                let cause = refusal.cause().map(|cause| format!("{cause:#}"));
                tracing::warn!(parent: span, cause, "running unprotected: the store failed");
                telemetry::count("idempotent_unprotected_runs_total", "reason", "store-error");
                return Ok(Begin::Run(self.unprotected(Some(wants))));
            }
            Err(refusal) => return Err(refusal),
        };

        // Boxed, because few requests wait and every request carries this future.
        Box::pin(async {
            let deadline = Instant::now() + policy.wait;
            let mut place = Place::join(self, busy_with);
            loop {
                let seen = place.wait(deadline).await?.map(|stored| (busy_with, Box::new(stored)));
                match self.try_begin(&wants, policy, seen).await? {
                    Try::Done(begin) => return Ok(begin),
                    Try::Busy(id) => busy_with = id,
                }
                if !place.is_for(busy_with) {
                    place = Place::join(self, busy_with);
                }
            }
        })
        .await
    }

    /// A claim on nothing, for a request that has no key and needs none.
    #[doc(hidden)]
    pub fn begin_keyless(&self) -> Claim {
        telemetry::count("idempotent_unprotected_runs_total", "reason", "no-key");
        self.unprotected(None)
    }

    fn unprotected(&self, wants: Option<Wants>) -> Claim {
        Claim::new(Attempt::unprotected(self.clone(), wants), self.admission())
    }

    /// Counts the request as running. `None` once a drain has begun; taking the token first
    /// means that a drain either sees this request or is seen by it.
    fn admission(&self) -> Option<TaskTrackerToken> {
        Some(self.shared.busy.token()).filter(|_| !self.is_draining())
    }

    /// The records that a request needs. They are all that it has to keep while it waits.
    #[doc(hidden)]
    pub fn wants(&self, request: Request, policy: &Policy) -> Wants {
        let Request { operation, caller, key, fingerprint, credentials, business_key } = request;
        let want = |id: RecordId, ttl, business_key| Want {
            checks: id.checks(&fingerprint, credentials.as_ref()),
            id,
            ttl,
            hold: policy.holds(),
            business_key,
        };
        let id = RecordId::new(self.prefix.clone(), operation, caller, key);
        let business = business_key.map(|it| want(id.business(&it), policy.business_ttl(), None));
        let link = business_key.map(|it| Box::new(id.mask(&it)));
        Wants { key: want(id, policy.ttl, link), business }
    }

    async fn try_begin<'a>(
        &self,
        wants: &'a Wants,
        policy: &Policy,
        mut seen: Option<(&RecordId, Box<Stored>)>,
    ) -> Result<Try<'a>, Refusal> {
        let admission = self.admission();
        let sent = Instant::now();
        let mut seen_of = |want: &Want| {
            seen.take_if(|(id, _)| id.digest() == want.id.digest()).map(|(_, stored)| stored)
        };
        let seat =
            match self.take(&wants.key, policy, admission.is_some(), seen_of(&wants.key)).await? {
                Found::Seated(seat) => seat,
                Found::Finished(response) => return Ok(Try::Done(Begin::Replay(response))),
                Found::Busy => return Ok(Try::Busy(&wants.key.id)),
            };

        let start = |key: Seat<'_>, business: Option<Seat<'_>>| {
            let in_doubt = key.is_in_doubt() || business.as_ref().is_some_and(Seat::is_in_doubt);
            let attempt = Attempt::claimed(self.clone(), policy, sent, key, business);
            let claim = Claim::new(attempt, admission);
            let asks = in_doubt && policy.recovers;
            Try::Done(if asks { Begin::Recover(claim) } else { Begin::Run(claim) })
        };
        let Some(want) = &wants.business else {
            return Ok(start(seat, None));
        };

        Box::pin(async {
            let stricter = Want { hold: seat.record.hold, ..want.clone() };
            let answer = match self.take(&stricter, policy, true, seen_of(want)).await {
                Ok(Found::Finished(response)) => {
                    seat.finish_with(response.clone()).await;
                    return Ok(Try::Done(Begin::Replay(response)));
                }
                // The key's own record is in doubt, and the business record cannot speak for it.
                Ok(Found::Seated(business))
                    if seat.is_in_doubt() && seat.record.hold && !policy.recovers =>
                {
                    business.give_back().await;
                    Err(Refusal::new(RefusalCode::OutcomeUnknown))
                }
                Ok(Found::Seated(business)) => return Ok(start(seat, Some(business))),
                Ok(Found::Busy) => Ok(Try::Busy(&want.id)),
                // Dropping the seat gives it back without a second wait for a failing store.
                Err(refusal) if is_store_failure(&refusal) => {
                    return Err(if seat.previous.is_some() { in_use(refusal) } else { refusal });
                }
                Err(refusal) => Err(refusal),
            };
            seat.give_back().await;
            answer
        })
        .await
    }
}

fn is_store_failure(refusal: &Refusal) -> bool {
    refusal.code() == RefusalCode::StoreUnavailable && refusal.cause().is_some()
}
