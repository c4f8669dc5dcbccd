//! Storing a task.

use std::{sync::Arc, time::Duration};

use futures::{FutureExt, StreamExt};
use tokio::{
    sync::oneshot,
    time::{Instant, timeout},
};
use tracing::Span;

use super::{
    decide::{self, Sameness},
    kind::Kind,
    run::Admitted,
};
use crate::{
    Refusal, RefusalCode,
    engine::{
        claim::Over,
        driver::{Started, claim_task},
        patience,
    },
    record::{Record, TaskState},
    records::{
        MAX_RACES, Records,
        entries::{About, entry_for},
    },
    request::{Identity, name::Hash},
    store::{
        Action, Purpose, StoreError, Stored, Wanted,
        index::{List, due_in},
    },
};

const ANNOUNCE_EVERY: Duration = Duration::from_secs(600);

/// A task on its way to the store.
pub(crate) struct Submission {
    pub identity: Identity,
    pub untried: Stored,
    pub sameness: Sameness,
    /// How long ago its parent was submitted, if that is a task.
    pub parents_age: Option<Duration>,
    /// The record of the request or job whose key should lead to it.
    pub deriver: Option<Hash>,
}

impl Submission {
    fn purpose(&self) -> Purpose {
        if self.parents_age.is_some() { Purpose::SubmitChild } else { Purpose::Submit }
    }

    pub fn check_repeat_of(&self, found: &Record) -> Result<(), Refusal> {
        decide::on_repeat(&self.identity.key, self.sameness, found).map_err(Refusal::new)
    }
}

impl Kind {
    /// It runs on the keeper's thread, so that no submit waits for a worker that is blocked.
    pub(super) async fn announce(&self) -> Result<(), StoreError> {
        self.core.records.check_open().await?;
        self.core.note_work();
        let start = || {
            let (records, list) = (self.core.records.clone(), self.list);
            let (sender, answer) = oneshot::channel();
            self.core
                .keeper
                .runtime
                .spawn(async move { _ = sender.send(announce(&records, list).await) });
            let answer = answer.map(|sent| sent.map_err(StoreError::unavailable).flatten());
            (answer.boxed().shared(), Instant::now())
        };
        let announcement = {
            let mut latest = self.announcement.lock();
            latest.take_if(|(answer, at)| {
                at.elapsed() > ANNOUNCE_EVERY || answer.peek().is_some_and(Result::is_err)
            });
            latest.get_or_insert_with(start).0.clone()
        };
        announcement.await
    }

    pub(super) async fn submit_patiently(
        self: &Arc<Self>,
        task: &Submission,
    ) -> Result<(), Refusal> {
        patience::call(task.purpose() == Purpose::SubmitChild, || self.submit(task)).await
    }

    async fn submit(self: &Arc<Self>, task: &Submission) -> Result<(), Refusal> {
        self.announce().await?;
        let (records, id) = (&self.core.records, &task.identity.key.id);
        // A child is a part of work that has had its turn.
        let is_next =
            task.parents_age.is_some() || !(self.room.is_behind() || self.room.is_crowded());
        let place = if is_next { self.room.place_now() } else { None };
        let found = match place.and_then(|place| self.admit(place)) {
            Some(admitted) => self.start_here(task, admitted).await?,
            None => self.queue(task).await?,
        };
        let Some(mut found) = found else { return Ok(()) };
        // The first submit may have failed half-way, so a repeat does all of it again.
        for _ in 0..MAX_RACES {
            task.check_repeat_of(&found.record)?;
            let again = Action::Replace(found.record.revision, &found.record, found.expires_in());
            match found.task_state() {
                None => return Ok(()),
                Some(TaskState::Untried)
                    if !records.call(id, again, Purpose::Accept, None).await?.changed => {}
                Some(_) => return Ok(self.enter(task, &found).await?),
            }
            found = records.get(id).await?.ok_or(Refusal::new(RefusalCode::InProgress))?;
        }
        Err(Refusal::new(RefusalCode::InProgress))
    }

    /// Stores the task for any server. Gives the record that was there instead, if there was one.
    async fn queue(&self, task: &Submission) -> Result<Option<Stored>, StoreError> {
        let (id, untried) = (&task.identity.key.id, &task.untried);
        let insert = Action::Insert(&untried.record, untried.expires_in());
        let found = self.core.records.call(id, insert, task.purpose(), None).await?.found;
        if found.is_none() {
            self.core.records.check_open().await?;
            self.enter(task, untried).await?;
        }
        Ok(found)
    }

    async fn enter(&self, task: &Submission, stored: &Stored) -> Result<(), StoreError> {
        let Some(entry) = entry_for(&task.identity.key.id, &stored.record) else { return Ok(()) };
        // A child takes its parent's turn. Behind a backlog of parents, all of those would start
        // and wait before any could end.
        let due = match (stored.task_state(), task.parents_age) {
            (Some(TaskState::Untried), Some(age)) => {
                -due_in(Duration::from_secs(age.as_secs() + 2))
            }
            _ => stored.due_in(),
        };
        self.core.records.index().put(entry, due, Purpose::Accept).await?;
        if due <= 0 {
            self.room.note_due();
        }
        Ok(())
    }

    /// Stores the task as already claimed, and hands it to a thread. Gives the record that was there
    /// instead, if there was one.
    async fn start_here(
        self: &Arc<Self>,
        task: &Submission,
        admitted: Admitted,
    ) -> Result<Option<Stored>, StoreError> {
        let over = Over::NewTask { untried: task.untried.clone(), purpose: task.purpose() };
        let guard = match claim_task(&self.core, &self.policy, &task.identity, over).await? {
            Started::Under(guard) => guard,
            Started::Lost(found) => return Ok(found),
        };
        guard.enter(&self.core).await?;
        self.hand_to_thread(&task.identity, guard, admitted, Span::current());
        Ok(None)
    }
}

/// Lets every server find a name's list. It fails on a store that cannot keep tasks.
async fn announce(records: &Records, list: List) -> Result<(), StoreError> {
    records.index().put(About::Kind(list).entry(), 0, Purpose::Accept).await?;
    if records.terms.allows_data_loss {
        return Ok(());
    }
    let listing = records.listing(Wanted::Nothing);
    match timeout(records.terms.limit / 2, records.list_new(&listing).next()).await {
        Ok(Some(Err(error))) if error.is_out_of_reach() => {
            Err(StoreError::refusing(Refusal::not_configured(format!(
                "a task whose entry the index loses is found again only by listing the store, which \
                 failed ({error}): on Redis allow `SCAN` and `GETRANGE`, or accept the loss with \
                 `allow_data_loss()`"
            ))))
        }
        // Any other failure may pass, and a sweep is tried again.
        _ => Ok(()),
    }
}
