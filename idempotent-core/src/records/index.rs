//! Keeps records and their entries in the index in step.
//!
//! An entry is written after its record and before any work begins. It is removed only by someone
//! who has seen that the record needs nobody, or has first written the entry that it does need.

use std::{sync::Arc, time::Duration};

use futures::{Stream, TryStreamExt, stream};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{
    Records,
    entries::{About, HOLDS, entry_for},
};
use crate::{
    runtime::Runtime,
    store::{
        Action, Purpose, RecordId, StoreError, Stored,
        index::{DueIn, Entry, Indexed, Op, PAGE, due_in},
    },
};

/// A task needs a person once it has been due for this long, and no server has taken its kind.
pub(crate) const STRANDED_AFTER: Duration = Duration::from_secs(60);

/// How long an index that is not set up is left alone by work that can do without.
const ASK_AGAIN_AFTER: Duration = Duration::from_secs(10);

const NOTE_WORK_EVERY: Duration = Duration::from_secs(60);

/// When this process next does what it need not do each time.
#[derive(Default)]
pub(crate) struct Pace {
    skips_until: Mutex<Option<Instant>>,
    pub next_sweep: Mutex<Option<Instant>>,
    pub purges: Every,
    pub notes_of_work: Every,
}

/// Lets something happen at most once in a period.
#[derive(Default)]
pub(crate) struct Every(Mutex<Option<Instant>>);

impl Every {
    pub fn takes_turn(&self, period: Duration) -> bool {
        let mut last = self.0.lock();
        let is_due = last.is_none_or(|at| at.elapsed() >= period);
        if is_due {
            *last = Some(Instant::now());
        }
        is_due
    }

    /// For a turn that may have come to nothing.
    pub fn give_back(&self) {
        *self.0.lock() = None;
    }
}

/// Says in the index that this server writes records that need entries. Such an entry may be lost,
/// so the store is then swept again soon.
pub(crate) fn note_work(records: &Arc<Records>, runtime: &Runtime) {
    if !records.pace.notes_of_work.takes_turn(NOTE_WORK_EVERY) {
        return;
    }
    let (records, until) = (records.clone(), due_in(2 * NOTE_WORK_EVERY));
    runtime.spawn(async move {
        let noted = records.index().put(About::Work.entry(), until, Purpose::Other).await;
        if noted.is_err_and(|error| error.is_outage()) {
            records.pace.notes_of_work.give_back();
        }
    });
}

/// The index of one prefix.
#[derive(Clone, Copy)]
pub(crate) struct Index<'a> {
    pub(super) records: &'a Records,
}

impl<'a> Index<'a> {
    /// A store that has no index is `not-configured`.
    pub async fn ask(self, op: Op, purpose: Purpose) -> Result<Indexed, StoreError> {
        let records = self.records;
        // A call on the index uses only the prefix of its id.
        let id = RecordId::from_hash(&records.prefix, [0; 16]);
        let indexed = records.call(&id, Action::Index(&op), purpose, None).await?.indexed;
        indexed.map(|it| *it).ok_or_else(|| {
            StoreError::unsupported(
                "this store has no index, and so cannot keep tasks or list a history: use Redis or \
                 PostgreSQL, and forward `call` in a store that wraps one",
            )
        })
    }

    /// Work that holds runs without an entry where there is no index, since a walk then finds it.
    pub async fn put(
        self,
        entry: Entry,
        due_in: DueIn,
        purpose: Purpose,
    ) -> Result<(), StoreError> {
        if entry.list == HOLDS && self.skips_holds() {
            return Ok(());
        }
        match self.ask(Op::Put(entry, due_in), purpose).await {
            Err(error) if entry.list == HOLDS && error.is_out_of_reach() => {
                *self.records.pace.skips_until.lock() = Some(Instant::now() + ASK_AGAIN_AFTER);
                Ok(())
            }
            put => put.map(drop),
        }
    }

    pub(super) fn skips_holds(self) -> bool {
        self.records.pace.skips_until.lock().is_some_and(|until| Instant::now() < until)
    }

    /// Writes the entry that a record needs, if it needs one.
    pub async fn file(self, id: &RecordId, found: &Stored) -> Result<(), StoreError> {
        let Some(entry) = entry_for(id, &found.record) else { return Ok(()) };
        self.put(entry, found.due_in(), Purpose::Other).await
    }

    /// Brings an entry in step with what was just `found` under its name.
    pub async fn refile(
        self,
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
            self.ask(Op::Remove(old), Purpose::Other).await?;
        }
        Ok(())
    }

    /// As [`refile`](Self::refile), for a task that another server may be running. If that attempt ends
    /// meanwhile, its own entry would be put off for a whole lease. So it is then left due, for whoever
    /// takes it to mend.
    pub async fn refile_task(
        self,
        old: Entry,
        id: &RecordId,
        found: Option<&Stored>,
    ) -> Result<(), StoreError> {
        self.refile(old, id, found).await?;
        if found.is_some_and(|it| it.record.is_running())
            && let Some(now) = self.records.get(id).await?.filter(|now| !now.record.is_running())
            && let Some(entry) = entry_for(id, &now.record).filter(|_| now.record.task.is_some())
        {
            self.put(entry, 0, Purpose::Other).await?;
        }
        Ok(())
    }

    /// A list's entries in order, from one on.
    pub fn entries(
        self,
        from: Entry,
    ) -> impl Stream<Item = Result<(Entry, DueIn), StoreError>> + Send + 'a {
        let page = move |from: Option<Entry>| async move {
            let Some(from) = from else { return Ok::<_, StoreError>(None) };
            let entries = self.ask(Op::Read(from), Purpose::Other).await?.entries;
            let next =
                entries.last().filter(|_| entries.len() >= PAGE).and_then(|it| it.0.successor());
            Ok(Some((stream::iter(entries.into_iter().map(Ok)), next)))
        };
        stream::try_unfold(Some(from), page).try_flatten()
    }
}
