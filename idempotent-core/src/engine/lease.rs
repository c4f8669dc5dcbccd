//! An attempt's lease on its records: renewing it while the work runs, and ending it.

use std::{convert::Infallible, future::poll_fn, pin::pin, sync::Arc, task::Poll};

use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

#[cfg(feature = "postgres")]
use super::slot::Slot;
use super::{
    decide::{self, Ending, Fate, Standing},
    steps::Steps,
    writes::{Change, Purpose, Write, Writer, lost_lease},
};
use crate::{
    Disposition, Refusal, RefusalCode,
    policy::Policy,
    record::{Response, State},
    request::{Identity, Target, id::Checks},
    store::{Record, Revision, StoreError},
    telemetry,
};

/// The claims that an attempt runs under, as they were written.
pub(super) struct Claims {
    /// When the first was sent, which is no later than when the lease began.
    pub since: Instant,
    pub key: Box<Record>,
    pub business: Option<Box<Record>>,
}

pub(super) struct Lease {
    pub writer: Arc<Writer>,
    pub policy: Policy,
    /// `None` if the request has no key.
    pub identity: Option<Identity>,
    /// `None` if the work runs unprotected.
    claims: Option<Claims>,
    pub progress: Mutex<Progress>,
    /// Held during a checkpoint, which must not overlap the start of a transaction.
    #[cfg(feature = "postgres")]
    pub writing: tokio::sync::Mutex<()>,
}

#[derive(Default)]
pub(super) struct Progress {
    pub standing: Standing,
    pub steps: Steps,
    pub overruled: Option<Disposition>,
    /// Set once the attempt has ended or lost its lease.
    pub is_over: bool,
    /// What derived keys rest on, where there is no key.
    pub seed: Option<uuid::Uuid>,
    #[cfg(feature = "postgres")]
    pub transaction: Slot,
}

impl Lease {
    #[inline]
    pub fn new(
        writer: &Arc<Writer>,
        policy: &Policy,
        identity: Option<Identity>,
        claims: Option<Claims>,
    ) -> Arc<Self> {
        let mut standing = Standing { number: 1, ..Standing::default() };
        if let Some(Claims { key, business, .. }) = &claims {
            let authority = business.as_deref().unwrap_or(key);
            (standing.number, standing.steps) = (authority.attempt, authority.steps.clone());
            standing.hold = authority.hold || key.hold;
            standing.follows_unknown = authority.follows_unknown || key.follows_unknown;
        }
        let progress = Mutex::new(Progress { standing, ..Progress::default() });
        Arc::new(Self {
            writer: writer.clone(),
            policy: *policy,
            identity,
            claims,
            progress,
            #[cfg(feature = "postgres")]
            writing: tokio::sync::Mutex::default(),
        })
    }

    pub fn is_protected(&self) -> bool {
        self.claims.is_some()
    }

    /// What derived keys rest on.
    pub fn checks(&self) -> Option<Checks> {
        self.claims.as_ref().and_then(|it| it.business.as_ref().unwrap_or(&it.key).checks)
    }

    pub fn fate(&self, ending: Ending) -> Fate {
        let progress = self.progress.lock();
        decide::on_ending(ending, progress.overruled, progress.steps.trail(), &self.policy)
    }

    /// Polls `work` to its end, and renews the lease meanwhile. A lost lease never cancels it.
    pub async fn renewing<T>(&self, work: impl Future<Output = T>) -> T {
        let (mut work, mut renewals) = (pin!(work), None);
        poll_fn(|cx| {
            let poll = work.as_mut().poll(cx);
            if let (Poll::Pending, Some(claims)) = (&poll, &self.claims) {
                let renewals = renewals.get_or_insert_with(|| Box::pin(self.renew(claims.since)));
                let Poll::Pending = renewals.as_mut().poll(cx);
            }
            poll
        })
        .await
    }

    async fn renew(&self, since: Instant) -> Infallible {
        let length = self.policy.lease;
        let mut next = since + length / 3;
        loop {
            sleep_until(next).await;
            let sent = Instant::now();
            if sent - since >= self.policy.max_run {
                tracing::warn!("the work has outrun its longest time, so its lease will lapse");
                break;
            }
            next = match Box::pin(self.checkpoint("renew")).await {
                Ok(true) => sent + length / 3,
                Ok(false) => break,
                Err(error) => {
                    tracing::warn!(error = error.to_string(), "could not renew a lease");
                    Instant::now() + length / 20
                }
            };
        }
        std::future::pending().await
    }

    /// A checkpoint that the work may go on after.
    pub async fn confirm(&self, at: &'static str) -> Result<(), Refusal> {
        let stands = self.checkpoint(at).await?;
        stands.then_some(()).ok_or_else(|| Refusal::new(RefusalCode::InProgress))
    }

    /// Saves the steps so far and renews the lease. Returns false if the lease is lost.
    async fn checkpoint(&self, at: &'static str) -> Result<bool, StoreError> {
        #[cfg(feature = "postgres")]
        let _writing = self.writer.records.store.transactions().map(|_| self.writing.lock());
        #[cfg(feature = "postgres")]
        let _writing = futures::future::OptionFuture::from(_writing).await;
        let [authority, follower] = {
            let mut progress = self.progress.lock();
            if progress.is_over {
                return Ok(false);
            }
            self.writes(&mut progress, Some(State::Running))
        };
        if let Some(mut write) = authority
            && !self.write_authority(&mut write).await?
        {
            self.progress.lock().is_over = true;
            lost_lease(&write.id, at);
            return Ok(false);
        }
        if let Some(mut write) = follower {
            // Whoever takes this record over consults the authority, so its lease is a courtesy.
            let _ = self.writer.apply(&mut write).await;
        }
        Ok(true)
    }

    async fn write_authority(&self, write: &mut Write) -> Result<bool, StoreError> {
        #[cfg(feature = "postgres")]
        if self.progress.lock().transaction.has_begun()
            && let Some(transactions) = self.writer.records.store.transactions()
            && let Change::Put(_, keep) = write.change
        {
            let renewal = transactions.renew(
                &write.id,
                write.expected,
                keep,
                self.writer.records.scope.timeout,
            );
            return self.writer.records.call("replace", Box::pin(renewal)).await;
        }
        self.writer.apply(write).await
    }

    /// The writes that put the attempt's records into `state`, or delete them, authority first.
    fn writes(&self, progress: &mut Progress, state: Option<State>) -> [Option<Write>; 2] {
        let (Some(claims), Some(identity)) = (&self.claims, &self.identity) else {
            return [None, None];
        };
        let (standing, policy) = (&mut progress.standing, &self.policy);
        let previous = standing.sequence;
        standing.sequence = previous.saturating_add(1);
        let write = |target: &Target, claim: &Record, state: Option<State>| {
            let change = state.map_or(Change::Delete, |state| {
                let record = decide::next(identity, target, policy, (claim, standing), state);
                let keep = decide::keep(&record, target, policy);
                Change::Put(record.into(), keep)
            });
            let expected = Revision { sequence: previous, ..claim.revision };
            Some(Write { id: target.id.clone(), expected, change })
        };
        match identity.business.as_ref().zip(claims.business.as_ref()) {
            None => [write(&identity.key, &claims.key, state), None],
            Some((target, claim)) => {
                [write(target, claim, state.clone()), write(&identity.key, &claims.key, state)]
            }
        }
    }
}

/// The duty to end a lease. Dropping it unfinished makes the outcome unknown.
pub(super) struct Tenure<'a> {
    lease: &'a Lease,
    is_finished: bool,
}

impl<'a> Tenure<'a> {
    pub fn new(lease: &'a Lease) -> Self {
        Self { lease, is_finished: false }
    }

    /// Records the fate. A save that fails is retried in the background.
    ///
    /// It fails only if the work wrote through a transaction that did not commit. The refusal
    /// must then replace the work's own result.
    #[cfg_attr(not(feature = "postgres"), expect(unused_variables))]
    pub async fn finish(
        mut self,
        ending: Ending,
        fate: Fate,
        result: Option<Response>,
    ) -> Result<(), Refusal> {
        result.as_ref().inspect(|result| telemetry::measure_record(result.size()));
        #[cfg(feature = "postgres")]
        if let Some(overruled) = {
            let progress = self.lease.progress.lock();
            progress.transaction.has_begun().then_some(progress.overruled)
        } && decide::commits(ending, overruled)
        {
            // On an error, the drop marks it unknown in the background, for a store that is down.
            return Box::pin(self.commit(fate, result)).await;
        }
        let writes = self.close(fate, result);
        self.lease.writer.pending(Purpose::Save, writes).flush().await;
        Ok(())
    }

    /// Holds the key again after `recover` could not tell. No work ran, so no attempt counts.
    pub async fn hold_again(self) {
        {
            let number = &mut self.lease.progress.lock().standing.number;
            *number = number.saturating_sub(1).max(1);
        }
        let _ = self.finish(Ending::Vanished, Fate::Hold, None).await;
    }

    /// Ends the attempt, rolls back what it did not commit, and returns the writes that say so.
    fn close(&mut self, fate: Fate, result: Option<Response>) -> [Option<Write>; 2] {
        self.is_finished = true;
        let mut progress = self.lease.progress.lock();
        progress.is_over = true;
        #[cfg(feature = "postgres")]
        drop(std::mem::take(&mut progress.transaction));
        progress.standing.hold |= fate == Fate::Hold;
        let state = decide::state_after(fate, result, !progress.standing.steps.is_empty());
        self.lease.writes(&mut progress, state)
    }

    /// Commits the work's writes together with the authority's record.
    #[cfg(feature = "postgres")]
    async fn commit(mut self, fate: Fate, result: Option<Response>) -> Result<(), Refusal> {
        let (lease, records) = (self.lease, &self.lease.writer.records);
        let (open, [authority, follower]) = {
            let mut progress = lease.progress.lock();
            let open = progress.transaction.take_to_commit()?;
            if fate != Fate::Store {
                return Err(Refusal::not_configured(
                    "a success that is not stored rolls its transaction back: do not overrule it",
                ));
            }
            let writes = lease.writes(&mut progress, result.map(State::Finished));
            // A COMMIT without a reply may have landed. The write that reports the failure gets
            // the same sequence number, so that only one of the two can stand.
            progress.standing.sequence = progress.standing.sequence.saturating_sub(1);
            (open, writes)
        };
        let sealed;
        let save = match &authority {
            Some(Write { id, expected, change: Change::Put(record, keep) }) => {
                sealed = records.seal(id, record)?;
                Some((id, *expected, sealed.as_deref().unwrap_or(record), *keep))
            }
            _ => None,
        };
        let committed = records.call("commit", Box::pin(open.commit(save))).await;
        if committed.as_ref().is_err_and(|error| !error.may_have_landed) {
            let fate = decide::on_rollback(lease.progress.lock().steps.trail());
            lease.writer.pending(Purpose::Save, self.close(fate, None)).flush().await;
        }
        if !committed? {
            authority.inspect(|write| lost_lease(&write.id, "commit"));
            return Err(Refusal::new(RefusalCode::InProgress));
        }
        // This only ends the attempt. The commit has stored the result.
        drop(self.close(Fate::Free, None));
        lease.writer.pending(Purpose::Save, [follower, None]).flush().await;
        Ok(())
    }
}

impl Drop for Tenure<'_> {
    fn drop(&mut self) {
        if !self.is_finished {
            let fate = self.lease.fate(Ending::Vanished);
            drop(self.lease.writer.pending(Purpose::Save, self.close(fate, None)));
        }
    }
}
