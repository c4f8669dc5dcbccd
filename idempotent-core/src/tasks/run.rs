//! One attempt at a task, from its entry to its end.
//!
//! All up to the claim happens beside the threads for tasks, any of which may be blocked.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    pin::pin,
    sync::Arc,
    time::{Duration, SystemTime},
};

use futures::future::select;
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout},
};
use tokio_util::task::task_tracker::TaskTrackerToken;
use tracing::{Instrument, Span};

use super::{
    decide::{self, Due, Reading, SUSPECTS_AT_ONCE},
    kind::Kind,
    place::Place,
    wake,
    work::Attempted,
};
use crate::{
    engine::{
        claim::Over,
        decide::{Ending, Start, task::Cause},
        driver::{Driver, Started, claim_task},
        guard::LeaseGuard,
    },
    record::{Fit, Record, TaskState, holders_id, new_token},
    records::entries::{About, Lists, entry_for, entry_of_failing},
    request::{Identity, Target, name::Hash},
    store::{
        Action, Purpose, RecordId, StoreError, Stored,
        index::{Entry, Op, due_in},
    },
    telemetry::Trace,
};

/// A passing fault must not cost a whole lease.
const SOON: Duration = Duration::from_secs(1);
const AFTER_UNREADABLE: Duration = Duration::from_secs(30);

/// A suspect that has run for this long lets the next one start.
const APART_FOR: Duration = Duration::from_secs(60);

/// This server's leave to make one attempt. A drain waits for it.
pub(crate) struct Admitted {
    place: Arc<Place>,
    _tokens: (TaskTrackerToken, Option<TaskTrackerToken>),
}

/// An attempt whose claim has landed, on its way to a thread.
pub(crate) struct Claimed {
    kind: Arc<Kind>,
    guard: LeaseGuard,
    admitted: Admitted,
    running: Running,
    /// The span of the submit, where that was in this process.
    cause: Span,
}

/// Wakes those who wait here for an attempt, when it is dropped.
struct Running {
    kind: Arc<Kind>,
    hash: Hash,
    ended: watch::Sender<()>,
}

impl Drop for Running {
    fn drop(&mut self) {
        let mut running = self.kind.running.lock();
        if running.get(&self.hash).is_some_and(|it| it.same_channel(&self.ended.subscribe())) {
            running.remove(&self.hash);
        }
    }
}

/// A task whose entry this server has taken.
struct Taken {
    entry: Entry,
    identity: Identity,
    stored: Stored,
}

impl Kind {
    /// `None` during a drain, while saves are behind, and while every thread is blocked.
    pub(crate) fn admit(&self, place: Arc<Place>) -> Option<Admitted> {
        let (keeper, policy) = (&self.core.keeper, &self.policy);
        let busy = keeper.admit(policy).filter(|_| self.core.check_room_for_tasks().is_ok())?;
        let to_hand_back = (!policy.holds()).then(|| keeper.to_hand_back.token());
        Some(Admitted { place, _tokens: (busy, to_hand_back) })
    }

    /// Sees to an entry that this server has taken. If that fails, the entry comes due again.
    pub(crate) async fn pick_up(self: Arc<Self>, entry: Entry, place: Option<Arc<Place>>) {
        let place = match place {
            Some(place) => place,
            None => self.room.place().await,
        };
        if let Err(error) = self.see_to(entry, place).await {
            let (task, cause) = (self.name.as_str(), error.to_string());
            tracing::warn!(task, error = cause, "could not pick up a task");
            let pause = if error.is_unreadable() { AFTER_UNREADABLE } else { SOON };
            let _ = self.put_off(entry, pause).await;
        }
    }

    async fn put_off(&self, entry: Entry, time: Duration) -> Result<(), StoreError> {
        self.core.records.index().put(entry, due_in(time), Purpose::Other).await
    }

    async fn see_to(self: &Arc<Self>, entry: Entry, place: Arc<Place>) -> Result<(), StoreError> {
        let records = &self.core.records;
        let entry = match entry.list == Lists::of(self.list).signals {
            true => wake::for_signal(records, entry).await?,
            false => Some(entry),
        };
        let Some(entry) = entry else { return Ok(()) };
        let Some(taken) = self.read(entry).await? else { return Ok(()) };
        let Taken { identity, stored, .. } = &taken;
        if self.signals.is_newcomer() && stored.task_state() == Some(TaskState::Abandoned) {
            return self.put_off(entry, SOON).await;
        }
        let suspects_at_once = match decide::on_due(stored, &self.policy) {
            Due::Leave => {
                return records.index().refile_task(entry, &identity.key.id, Some(stored)).await;
            }
            Due::Wake => {
                wake::at_its_time(records, &identity.key.id, stored).await?;
                return Box::pin(self.see_to(entry, place)).await;
            }
            Due::Hold(cause) => return self.hold(&taken, cause).await,
            Due::Run => None,
            Due::RunApart(at_once) => Some(at_once),
        };
        // A task can be due again before its last attempt has heard that its save has landed. To put
        // it off would not do, since that attempt then files the entry under the time that it saved.
        if decide::is_between_attempts(&stored.record) {
            self.await_attempt_here(entry.hash, Instant::now() + SOON).await;
        }
        // An attempt that has lost its lease, or that a person has ended, may not have stopped.
        if records.owners.is_here(entry.hash) {
            return match stored.due_in() < -due_in(self.policy.overdue_after) {
                true => self.hold(&taken, Some(Cause::StillBlocked)).await,
                false => self.put_off(entry, SOON).await,
            };
        }
        if self.room.is_crowded() && stored.record.parent.is_none() {
            // It keeps its place meanwhile, or this server would race through the whole backlog.
            sleep(SOON).await;
            return self.put_off(entry, Duration::ZERO).await;
        }
        let fit = self.fit_of(&stored.record);
        match decide::on_input(stored, fit) {
            Reading::Run => match suspects_at_once {
                Some(at_once) => self.start_apart(taken, place, at_once).await,
                None => self.start(taken, place).await.map(drop),
            },
            Reading::Doubt => self.doubt(&taken, fit).await,
            Reading::LeaveToOthers => self.leave_to_others(&taken).await,
            Reading::Hold(cause) => self.hold(&taken, Some(cause)).await,
        }
    }

    /// `None` if the entry was out of date.
    async fn read(&self, entry: Entry) -> Result<Option<Taken>, StoreError> {
        let records = &self.core.records;
        let id = RecordId::from_hash(&records.prefix, entry.hash);
        let found = match records.get(&id).await {
            // Another server may be able to read it. Meanwhile a person is told.
            Err(error) if error.outline().is_some() => {
                let held = About::Hold { token: entry.ticket, record: entry.hash };
                records.index().put(held.entry(), 0, Purpose::Other).await?;
                return Err(error);
            }
            found => found?,
        };
        let own = found.as_ref().filter(|it| entry_for(&id, &it.record) == Some(entry));
        match (own.and_then(|it| identity_of(&id, &it.record)), found) {
            (Some(identity), Some(stored)) => Ok(Some(Taken { entry, identity, stored })),
            (_, found) => records.index().refile(entry, &id, found.as_ref()).await.map(|()| None),
        }
    }

    fn fit_of(&self, record: &Record) -> Fit {
        let input = record.task.as_ref().map_or(&[][..], |task| &task.input);
        catch_unwind(AssertUnwindSafe(|| (self.fit)(input))).unwrap_or(Fit::Unreadable)
    }

    async fn doubt(&self, taken: &Taken, fit: Fit) -> Result<(), StoreError> {
        let doubted = decide::doubted(&taken.stored, new_token(SystemTime::now()), fit);
        if self.replace(taken, &doubted).await? {
            let (task, record) = (self.name.as_str(), taken.identity.key.id.name());
            tracing::warn!(task, record, "cannot read a task's input whole: left to other servers");
        }
        self.leave_to_others(taken).await
    }

    /// The time varies, since this server might otherwise be the first to poll after it each time.
    /// It comes from the store's clock, so that a simulation's seed can be played again.
    async fn leave_to_others(&self, Taken { entry, stored, .. }: &Taken) -> Result<(), StoreError> {
        let hash = blake3::hash(&[&entry.hash[..], &stored.due_in().to_be_bytes()].concat());
        let millis = 250 + 8 * u64::from(hash.as_bytes()[0]);
        self.put_off(*entry, Duration::from_millis(millis)).await
    }

    async fn hold(&self, taken: &Taken, cause: Option<Cause>) -> Result<(), StoreError> {
        let (records, id) = (&self.core.records, &taken.identity.key.id);
        let held = decide::put_on_hold(&taken.stored.record, new_token(SystemTime::now()), cause);
        if self.replace(taken, &held).await? {
            self.tell_of_holding(id);
            let error = held.task.as_ref().map_or("", |task| &task.error);
            self.hooks.tell_of_failure(id, held.counted_attempt(), error, true);
        }
        records.index().refile(taken.entry, id, records.get(id).await?.as_ref()).await
    }

    async fn replace(&self, taken: &Taken, new: &Record) -> Result<bool, StoreError> {
        let replace = Action::Replace(taken.stored.record.revision, new, new.retention);
        let id = &taken.identity.key.id;
        Ok(self.core.records.call(id, replace, Purpose::Finish, None).await?.changed)
    }

    fn tell_of_holding(&self, id: &RecordId) {
        tracing::error!(task = self.name.as_str(), record = ?id, "held a task: it needs a person");
    }

    /// Suspects take turns, in ever smaller groups, until the one that kills the process is alone.
    async fn start_apart(
        self: &Arc<Self>,
        taken: Taken,
        place: Arc<Place>,
        at_once: u32,
    ) -> Result<(), StoreError> {
        let share = self.roster.apart.acquire_many(SUSPECTS_AT_ONCE[0] / at_once);
        let turn = timeout(self.policy.lease / 2, share);
        let Ok(_turn) = place.lend_during(turn).await else {
            return self.put_off(taken.entry, Duration::ZERO).await;
        };
        // Its age, and the time that it has left, were read before the wait.
        let is_unchanged = |now: &Taken| now.stored.record == taken.stored.record;
        match self.read(taken.entry).await? {
            Some(now) if is_unchanged(&now) && !now.stored.is_live() => {
                let (task, record) = (self.name.as_str(), now.identity.key.id.name());
                tracing::warn!(
                    task,
                    record,
                    at_once,
                    "a task's servers died under it: it runs apart"
                );
                // What it waits for may be a suspect too.
                let waits = place.began_waiting.clone().notified_owned();
                if let Some(mut ended) = self.start(now, place).await? {
                    let _ = timeout(APART_FOR, select(pin!(ended.changed()), pin!(waits))).await;
                }
                Ok(())
            }
            Some(now) => self.put_off(now.entry, SOON).await,
            None => Ok(()),
        }
    }

    /// Gives what tells of the attempt's end, if there is an attempt.
    async fn start(
        self: &Arc<Self>,
        Taken { entry, identity, stored }: Taken,
        place: Arc<Place>,
    ) -> Result<Option<watch::Receiver<()>>, StoreError> {
        self.core.records.check_open().await?;
        let Some(admitted) = self.admit(place) else {
            return self.put_off(entry, Duration::ZERO).await.map(|()| None);
        };
        let dead_attempt = stored.record.is_running().then(|| stored.record.counted_attempt());
        match claim_task(&self.core, &self.policy, &identity, Over::Found(stored)).await? {
            Started::Under(guard) => {
                if let Some(attempt) = dead_attempt {
                    let cause = Cause::ServerStopped.as_str();
                    self.hooks.tell_of_failure(&identity.key.id, attempt, cause, false);
                }
                Ok(Some(self.hand_to_thread(&identity, guard, admitted, Span::none())))
            }
            Started::Lost(found) => {
                self.core
                    .records
                    .index()
                    .refile_task(entry, &identity.key.id, found.as_ref())
                    .await?;
                Ok(None)
            }
        }
    }

    pub(crate) fn hand_to_thread(
        self: &Arc<Self>,
        identity: &Identity,
        guard: LeaseGuard,
        admitted: Admitted,
        cause: Span,
    ) -> watch::Receiver<()> {
        let (hash, (ended, has_ended)) = (identity.key.id.hash(), watch::channel(()));
        self.running.lock().insert(hash, has_ended.clone());
        let running = Running { kind: self.clone(), hash, ended };
        let claimed = Claimed { kind: self.clone(), guard, admitted, running, cause };
        let keeper = self.core.keeper.clone();
        self.core.keeper.runtime.spawn_beside_tasks(async move {
            if let Err(unbegun) = keeper.runtime.begin_task(claimed, Claimed::run).await {
                unbegun.give_back().await;
            }
        });
        has_ended
    }
}

impl Claimed {
    async fn run(self) {
        let Self { kind, guard, admitted, running, cause } = self;
        let lease = guard.lease.clone();
        let Some((id, claim)) = lease.claimed().next() else { return };
        let trace = Trace::of_task(id, claim.counted_attempt());
        kind.hooks.restore(&trace.span, claim);
        trace.span.follows_from(&cause);
        drop(cause);
        let input = claim.task.as_ref().map_or(&[][..], |task| &task.input);
        let mut work = Attempted::new(&kind, input);
        let attempt = async {
            lease.make_sure("start").await?;
            Driver::new(&kind.core, &kind.policy, &mut work).run(guard, Start::Run).await
        };
        let attempt = admitted.place.clone().around(attempt.instrument(trace.span.clone()));
        if let Err(refusal) = attempt.await {
            tracing::warn!(parent: &trace.span, ?refusal, "an attempt was cut short");
            (work.error, work.has_erred) =
                (Some(format!("{:#}", anyhow::Error::new(refusal))), true);
        }
        let is_held = lease.is_held();
        if is_held {
            kind.tell_of_holding(id);
        }
        if is_held || work.error.is_some() {
            let (attempt, error) = (claim.counted_attempt(), work.error.take().unwrap_or_default());
            trace.span.in_scope(|| kind.hooks.tell_of_failure(id, attempt, &error, is_held));
        }
        let is_failing = work.has_erred && !is_held;
        if let Some(entry) =
            entry_of_failing(id, claim).filter(|_| is_failing || decide::is_failing(claim))
        {
            let change = if is_failing { Op::Put(entry, 0) } else { Op::Remove(entry) };
            let _ = kind.core.records.index().ask(change, Purpose::Other).await;
        }
        drop((running, admitted));
    }

    /// It costs no attempt, and is due again for any server.
    async fn give_back(self) {
        let task = self.kind.name.as_str();
        tracing::warn!(task, "gave a task back: other tasks block every thread");
        let fate = self.guard.lease.fate(Ending::NeverRan);
        self.guard.finish(fate, None).await;
    }
}

/// A task's record says whose it is.
fn identity_of(found_as: &RecordId, record: &Record) -> Option<Identity> {
    let (id, checks) = (holders_id(found_as, record)?, record.checks?);
    let secret = id.source()?.secret;
    let key = Target { id, secret, checks, marks: record.marks, business_key: None };
    Some(Identity { key, business: None, note: record.note.clone() })
}
