//! One attempt at a task, from its entry to its end.

use std::{
    any::Any,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
    time::SystemTime,
};

use futures::{FutureExt, future::LocalBoxFuture};
use tokio::{
    sync::{OwnedSemaphorePermit, watch},
    time::Instant,
};
use tokio_util::task::task_tracker::TaskTrackerToken;
use tracing::{Instrument, Span};

use super::Kind;
use crate::{
    Attempt,
    engine::{
        claim::{Claim, new_token},
        decide::{self, Doubt, Ending, Start, task::Due},
        driver::{Driver, Finding, Work},
        index::{HOLDS, entry_for},
        lease::{Claims, Tenure},
        listings::is_unreadable,
        status::holders_id,
    },
    record::Response,
    request::{Identity, Target, id::Hash},
    store::{Action, Purpose, RecordId, StoreError, Stored, index::Entry},
    telemetry::Trace,
};

const MISFIT: &str = "its input no longer fits its type";

/// The work with its input. It gives what to store, or its error as text.
type Prepared = Box<dyn FnOnce(Attempt) -> LocalBoxFuture<'static, Result<Response, String>>>;

/// Reads an input, if that fits its type.
pub(super) type Prepare = dyn Fn(&[u8]) -> Option<Prepared> + Send + Sync;

/// Room for one attempt on this server, for which a drain waits.
pub(super) struct Place {
    kind: Arc<Kind>,
    room: Option<OwnedSemaphorePermit>,
    _admission: TaskTrackerToken,
}

impl Drop for Place {
    fn drop(&mut self) {
        self.room = None;
        self.kind.engine.board.note_room();
    }
}

/// Wakes those who wait here for an attempt, when it is dropped.
pub(super) struct Running(Arc<Kind>, Hash, watch::Sender<()>);

impl Drop for Running {
    fn drop(&mut self) {
        let Self(kind, hash, ended) = self;
        let mut running = kind.running.lock();
        if running.get(hash).is_some_and(|it| it.same_channel(&ended.subscribe())) {
            running.remove(hash);
        }
    }
}

impl Kind {
    pub(super) fn place_now(self: &Arc<Self>) -> Option<Place> {
        self.place(self.room.clone().try_acquire_owned().ok()?)
    }

    fn place(self: &Arc<Self>, room: OwnedSemaphorePermit) -> Option<Place> {
        let keeper = &self.engine.keeper;
        let _admission = keeper.admit(&self.job.policy).filter(|_| keeper.check_room().is_ok())?;
        Some(Place { kind: self.clone(), room: Some(room), _admission })
    }

    pub(super) fn note_running(self: &Arc<Self>, identity: &Identity) -> Running {
        let (hash, (sender, receiver)) = (identity.key.id.hash(), watch::channel(()));
        self.running.lock().insert(hash, receiver);
        Running(self.clone(), hash, sender)
    }

    /// Sees to an entry that this server has taken. If that fails, the entry comes due again.
    pub(super) async fn pick_up(self: Arc<Self>, entry: Entry, place: Option<Place>) {
        let place = match place {
            Some(place) => Some(place),
            None => self.room.clone().acquire_owned().await.ok().and_then(|it| self.place(it)),
        };
        let picked = match &place {
            Some(_) => self.look_and_run(entry).await,
            None => self.engine.records.put(entry, 0, Purpose::Other).await,
        };
        if let Err(error) = picked {
            tracing::warn!(
                task = self.job.operation(),
                error = error.to_string(),
                "could not pick up a task"
            );
            // A passing fault must not cost a whole lease.
            let soon = if is_unreadable(&error) { 30_000 } else { 1000 };
            let _ = self.engine.records.put(entry, soon, Purpose::Other).await;
        }
    }

    async fn look_and_run(self: &Arc<Self>, entry: Entry) -> Result<(), StoreError> {
        let records = &self.engine.records;
        let id = RecordId::from_hash(&records.prefix, entry.hash);
        let found = match records.get(&id).await {
            // Another server may be able to read it. Meanwhile a person is told.
            Err(error) if is_unreadable(&error) && error.outline.is_some() => {
                records.put(Entry { list: HOLDS, ..entry }, 0, Purpose::Other).await?;
                return Err(error);
            }
            Err(error) if is_unreadable(&error) => return Err(error),
            found => found?,
        };
        let own = found.as_ref().filter(|it| entry_for(&id, &it.record) == Some(entry));
        let Some((stored, identity)) = own.and_then(|it| Some((it, identity_of(&id, it)?))) else {
            return records.refile(entry, &id, found.as_ref()).await;
        };
        let reason = match decide::task::on_due(stored, &self.job.policy) {
            Due::Leave => return records.refile(entry, &id, Some(stored)).await,
            Due::Park(reason) => reason,
            Due::Run => match self.prepared(stored.record.task.as_ref().map(|it| &*it.input)) {
                None => Some(MISFIT),
                Some(work) => {
                    return match self.claim(&identity, stored.clone(), false).await? {
                        Ok(tenure) => {
                            let _running = self.note_running(&identity);
                            self.run(tenure, Some(work), Span::none()).await;
                            Ok(())
                        }
                        Err(found) => records.refile(entry, &id, found.as_ref()).await,
                    };
                }
            },
        };
        let parked = decide::task::parked(&stored.record, new_token(SystemTime::now()), reason);
        let park = Action::Replace(stored.record.revision, &parked, parked.retention);
        if records.call(&identity.key.id, park, Purpose::Finish, None).await?.changed {
            self.tell_of_parking(&id);
        }
        records.refile(entry, &id, records.get(&id).await?.as_ref()).await
    }

    fn tell_of_parking(&self, id: &RecordId) {
        tracing::error!(task = self.job.operation(), record = ?id, "parked a task: it needs a person");
    }

    fn prepared(&self, input: Option<&[u8]>) -> Option<Prepared> {
        catch_unwind(AssertUnwindSafe(|| (self.prepare)(input?))).ok().flatten()
    }

    /// Counts an attempt and starts its lease. If another write came first, gives what is there.
    pub(super) async fn claim(
        &self,
        identity: &Identity,
        previous: Stored,
        is_first: bool,
    ) -> Result<Result<Tenure, Option<Stored>>, StoreError> {
        let (engine, policy, since) = (&self.engine, &self.job.policy, Instant::now());
        let mut claim =
            Claim::new(engine, (identity, &identity.key), policy, policy.holds(), Some(previous));
        claim.is_first = is_first;
        Ok(claim.write().await?.map(|()| {
            let is_in_doubt = claim.doubt() != Doubt::None;
            let claims = Claims { since, key: claim.into_record(), business: None, is_in_doubt };
            Tenure::start(engine, policy, Some(identity), Some(claims))
        }))
    }

    /// `cause` is the span of the submit, where that was in this process.
    pub(super) async fn run(&self, tenure: Tenure, work: Option<Prepared>, cause: Span) {
        let lease = tenure.lease.clone();
        let Some((id, claim)) = lease.claimed().next() else { return };
        let work = work.or_else(|| self.prepared(claim.task.as_ref().map(|it| &*it.input)));
        let trace = Trace::of_task(id, claim.attempt, &cause);
        drop(cause);
        let mut work = Attempted { work, job: &self.job, result: None };
        let attempt = async {
            lease.make_sure("start").await?;
            Driver::new(&self.engine, &self.job.policy, &mut work).run(tenure, Start::Run).await
        };
        if let Err(refusal) = attempt.instrument(trace.0.clone()).await {
            tracing::warn!(parent: &trace.0, ?refusal, "an attempt was cut short");
        }
        if work.result.is_none() && lease.is_parked() {
            self.tell_of_parking(id);
        }
    }
}

/// A task's record says whose it is.
fn identity_of(found_as: &RecordId, Stored { record, .. }: &Stored) -> Option<Identity> {
    let (id, checks) = (holders_id(found_as, record)?, record.checks?);
    let key = Target { id, checks, marks: record.marks, business_key: None };
    Some(Identity { key, business: None, note: record.note.clone() })
}

/// A task's work, as the driver takes it.
struct Attempted<'a> {
    work: Option<Prepared>,
    #[cfg_attr(not(feature = "postgres"), expect(dead_code))]
    job: &'a crate::Job,
    result: Option<Response>,
}

impl Work for Attempted<'_> {
    async fn recover(&mut self, _: &Attempt) -> Finding {
        Finding::Unknown
    }

    async fn run(&mut self, attempt: &Attempt) -> Ending {
        #[cfg(feature = "postgres")]
        if self.job.reserves_connection
            && let Err(refusal) = attempt.reserve_connection().await
        {
            attempt.0.note_error(&refusal.to_string());
            return Ending::NeverRan;
        }
        let work = async { self.work.take().ok_or(MISFIT)?(attempt.clone()).await };
        let (ending, error) = match AssertUnwindSafe(work).catch_unwind().await {
            Ok(Ok(result)) => {
                self.result = Some(result);
                return Ending::Succeeded;
            }
            Ok(Err(error)) => (Ending::Errored, error),
            Err(panic) => (Ending::Vanished, format!("it panicked: {}", message_of(&*panic))),
        };
        // The error may quote the input, so only the record has it.
        tracing::warn!("an attempt at a task failed");
        attempt.0.note_error(&error);
        ending
    }

    async fn result(&mut self) -> Response {
        self.result.clone().unwrap_or_else(|| Response::unavailable(200))
    }
}

fn message_of(panic: &(dyn Any + Send)) -> &str {
    let owned = panic.downcast_ref::<String>().map(String::as_str);
    owned.or(panic.downcast_ref::<&str>().copied()).unwrap_or_default()
}
