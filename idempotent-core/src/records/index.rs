//! Which entry each record has in the index, and how the two are kept in step.
//!
//! An entry is written after its record and before any work begins. It is removed only by someone
//! who has seen that the record needs nobody, or has first written the entry that it does need.

use std::time::Duration;

use futures::{Stream, TryStreamExt, stream};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::Records;
use crate::{
    record::{Record, State, TaskState},
    store::{
        Action, Purpose, RecordId, StoreError, Stored,
        index::{DueIn, Entry, Indexed, List, Op, PAGE},
    },
};

/// Work that holds, while it runs and while it is held, and tasks that are parked.
pub(crate) const HOLDS: List = 1;
/// For each list of tasks, with the list as its ticket: an entry that stays, and one that the
/// servers that take from it keep putting off.
pub(crate) const KINDS: List = 2;
/// One entry, from the end of the first sweep on, with the time of the next.
pub(crate) const SWEEP: List = 3;
/// Events, due when they expire: by their time, and by their record.
pub(crate) const HISTORY: List = 4;
pub(crate) const HISTORIES: List = 5;
/// The results of tasks that are kept for their parents, due when their TTL is over.
pub(crate) const CHILDREN: List = 6;
/// Tasks that are overdue. Each also keeps its entry in its own list.
pub(crate) const OVERDUE: List = 7;

/// A task needs a person once it has been due for this long, and no server has taken its kind.
pub(crate) const STRANDED_AFTER: Duration = Duration::from_secs(60);

/// How long an index that is not set up is left alone by work that can do without.
const ASK_AGAIN_AFTER: Duration = Duration::from_secs(10);

/// When this process next does what it need not do each time.
#[derive(Default)]
pub(crate) struct Pace {
    skips_until: Mutex<Option<Instant>>,
    pub next_sweep: Mutex<Option<Instant>>,
}

/// The list of the tasks with this name.
pub(crate) fn list_of(name: &str) -> List {
    let hash = blake3::hash(name.as_bytes());
    u64::from_be_bytes(std::array::from_fn(|at| hash.as_bytes()[at])) | 1 << 63
}

/// The entry that says that a list of tasks exists, or that a server takes from it.
pub(crate) fn kind(list: List, is_taker: bool) -> Entry {
    Entry { list: KINDS, ticket: list, hash: [is_taker.into(); 16] }
}

/// `None` for a record that needs nobody.
pub(crate) fn entry_for(id: &RecordId, record: &Record) -> Option<Entry> {
    let (list, ticket) = match (&record.task, &record.state) {
        (Some(task), _) if record.task_state() != Some(TaskState::Parked) => {
            (list_of(&record.origin.as_ref()?.operation), task.ticket)
        }
        (_, State::Running | State::Unknown) if record.hold => (HOLDS, record.revision.token),
        _ if record.is_kept_for_parent() => (CHILDREN, record.revision.token),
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
            StoreError::unsupported(
                "this store has no index, and so cannot keep tasks or list a history: use Redis or PostgreSQL, \
                 and forward `call` in a store that wraps one",
            )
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
            Err(error) if entry.list == HOLDS && error.is_out_of_reach() => {
                *self.pace.skips_until.lock() = Some(Instant::now() + ASK_AGAIN_AFTER);
                Ok(())
            }
            put => put.map(drop),
        }
    }

    pub(super) fn skips_holds(&self) -> bool {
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
