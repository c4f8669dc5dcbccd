//! Which entry each record has in the index, and how the two are kept in step.
//!
//! An entry is written after its record and before any work begins. It is removed only by someone
//! who has seen that the record needs nobody, or has first written the entry that it does need.

use std::{sync::Arc, time::Duration};

use futures::{Stream, TryStreamExt, future::try_join_all, stream};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{decide::task::is_parked, lease::Lease, records::Records, sweep, write::Write};
use crate::{
    Refusal, RefusalCode,
    record::State,
    store::{
        Action, Purpose, Record, RecordId, StoreError, Stored,
        index::{DueIn, Entry, Indexed, List, Op, PAGE, due_in},
    },
};

/// Work that holds, while it runs and while it is held, and tasks that are parked.
pub(super) const HOLDS: List = 1;
/// For each list of tasks, with the list as its ticket: an entry that stays, and one that the
/// servers that take from it keep putting off.
pub(super) const KINDS: List = 2;
/// One entry, from the end of the first sweep on, with the time of the next.
pub(super) const SWEEP: List = 3;
/// Events, due when they expire: by their time, and by their record.
pub(super) const HISTORY: List = 4;
pub(super) const HISTORIES: List = 5;

/// How long an index that is not set up is left alone by work that can do without.
const ASK_AGAIN_AFTER: Duration = Duration::from_secs(10);

/// When this process next does what it need not do each time.
#[derive(Default)]
pub(super) struct Pace {
    skips_until: Mutex<Option<Instant>>,
    pub next_sweep: Mutex<Option<Instant>>,
}

/// The list of the tasks with this name.
pub(super) fn list_of(name: &str) -> List {
    let hash = blake3::hash(name.as_bytes());
    u64::from_be_bytes(std::array::from_fn(|at| hash.as_bytes()[at])) | 1 << 63
}

pub(super) fn kind(list: List, is_taker: bool) -> Entry {
    Entry { list: KINDS, ticket: list, hash: [is_taker.into(); 16] }
}

/// `None` for a record that needs nobody.
pub(super) fn entry_for(id: &RecordId, record: &Record) -> Option<Entry> {
    let (list, ticket) = match (&record.task, &record.state) {
        (Some(task), _) if !is_parked(record) => {
            (list_of(&record.origin.as_ref()?.operation), task.ticket)
        }
        (_, State::Running | State::Unknown) if record.hold => (HOLDS, record.revision.token),
        _ => return None,
    };
    Some(Entry { list, ticket, hash: id.hash() })
}

impl Records {
    /// A store that has no index is `not-configured`.
    pub async fn index(&self, op: Op, purpose: Purpose) -> Result<Indexed, StoreError> {
        let id = RecordId::from_hash(&self.prefix, [0; 16]);
        let indexed = self.call(&id, Action::Index(&op), purpose, None).await?.indexed;
        indexed.map(|it| *it).ok_or_else(|| {
            StoreError::refusing(Refusal::not_configured(
                "this store has no index, and so cannot keep tasks or list a history: use Redis or PostgreSQL, \
                 and forward `call` in a store that wraps one",
            ))
        })
    }

    /// Work that holds runs without an entry where there is no index, since a walk then finds it.
    pub async fn put(
        &self,
        entry: Entry,
        due_in: DueIn,
        purpose: Purpose,
    ) -> Result<(), StoreError> {
        if entry.list == HOLDS && self.skips_holds() {
            return Ok(());
        }
        match self.index(Op::Put(entry, due_in), purpose).await {
            Err(error)
                if entry.list == HOLDS
                    && error.code() == RefusalCode::NotConfigured
                    && !error.is_eviction =>
            {
                *self.pace.skips_until.lock() = Some(Instant::now() + ASK_AGAIN_AFTER);
                Ok(())
            }
            put => put.map(drop),
        }
    }

    fn skips_holds(&self) -> bool {
        self.pace.skips_until.lock().is_some_and(|until| Instant::now() < until)
    }

    /// Writes the entry that a record needs, if it needs one.
    pub async fn file(&self, id: &RecordId, found: &Stored) -> Result<(), StoreError> {
        let Some(entry) = entry_for(id, &found.record) else { return Ok(()) };
        self.put(entry, found.due_in(), Purpose::Other).await
    }

    /// Brings an entry in step with what was just `found` under its name.
    pub async fn refile(
        &self,
        old: Entry,
        id: &RecordId,
        found: Option<&Stored>,
    ) -> Result<(), StoreError> {
        let new = found.and_then(|it| Some((entry_for(id, &it.record)?, it.due_in())));
        let stays = new.is_some_and(|(new, _)| new == old);
        if let Some((new, due_in)) = new.filter(|_| !stays || old.list != HOLDS) {
            self.put(new, due_in, if stays { Purpose::Other } else { Purpose::Accept }).await?;
        }
        if !(stays || old.list == HOLDS && self.skips_holds()) {
            self.index(Op::Remove(old), Purpose::Other).await?;
        }
        Ok(())
    }

    /// A list's entries in order, from one on.
    pub fn entries(
        &self,
        from: Entry,
    ) -> impl Stream<Item = Result<(Entry, DueIn), StoreError>> + Send + '_ {
        let page = move |from: Option<Entry>| async move {
            let Some(from) = from else { return Ok::<_, StoreError>(None) };
            let entries = self.index(Op::Read(from), Purpose::Other).await?.entries;
            let next =
                entries.last().filter(|_| entries.len() >= PAGE).and_then(|it| it.0.successor());
            Ok(Some((stream::iter(entries.into_iter().map(Ok)), next)))
        };
        stream::try_unfold(Some(from), page).try_flatten()
    }
}

impl Lease {
    /// Enters its records, before any work begins.
    pub(super) async fn enter(&self) -> Result<(), StoreError> {
        let entries = Vec::from_iter(self.claimed().filter_map(|(id, it)| entry_for(id, it)));
        let put = |entry| self.records.put(entry, due_in(self.policy.lease), Purpose::Accept);
        sweep::now_and_then(&self.records, &self.keeper);
        try_join_all(entries.into_iter().map(put)).await.map(drop)
    }

    /// Follows a last write that has landed, in the background. If that fails, the next one to
    /// read the entry does it.
    pub(super) fn refile(&self, Write { id, new, .. }: &Write) {
        let claim = self.claimed().find(|it| it.0.hash() == id.hash());
        let old = claim.and_then(|(id, claim)| entry_for(id, claim));
        if old.is_none() && !new.as_ref().is_some_and(|(record, _)| record.hold) {
            return;
        }
        let unfinished = new.as_ref().filter(|(record, _)| record.response().is_none());
        let new = unfinished.map(|(record, keep)| Stored::new(record.clone(), *keep));
        let (records, id) = (Arc::clone(&self.records), id.clone());
        tokio::spawn(async move {
            match (old, &new) {
                (Some(old), _) => records.refile(old, &id, new.as_ref()).await,
                (None, Some(held)) => records.file(&id, held).await,
                (None, None) => Ok(()),
            }
        });
    }
}
