//! Claims a key, runs its work, and records how that ended.
//!
//! `driver` is the path of one request, and `decide` makes its decisions. A *claim* that lands
//! becomes a *lease*, on which the work has its *attempt*. The `keeper` renews leases, and the
//! `backlog` retries writes. It uses `records` and `database`, and neither picks up tasks nor settles keys.

pub(crate) mod attempt;
pub(crate) mod backlog;
pub(crate) mod claim;
pub(crate) mod current;
pub(crate) mod decide;
pub(crate) mod driver;
pub(crate) mod guard;
mod in_database;
pub(crate) mod job;
pub(crate) mod keeper;
pub(crate) mod lease;
pub(crate) mod patience;
mod pause;
mod renewals;
mod slot;
pub(crate) mod steps;
pub(crate) mod transaction;
pub(crate) mod waiting;
pub(crate) mod waits;
pub(crate) mod watch;

use std::{sync::Arc, time::Duration};

use self::{backlog::Backlog, keeper::Keeper, waiting::Rooms};
use crate::{
    records::{Records, entries::About},
    store::{Purpose, StoreError, index::due_in},
};

const NOTE_WORK_EVERY: Duration = Duration::from_secs(60);

/// What all work on one store shares.
#[derive(Clone)]
pub(crate) struct Core {
    pub records: Arc<Records>,
    pub keeper: Arc<Keeper>,
    pub backlog: Arc<Backlog>,
    pub rooms: Arc<Rooms>,
    /// Called by those who write to the index, so that it is swept also where nobody reads it.
    /// It is `admin::sweep::now_and_then`, which this folder may not name.
    pub tend_index: fn(&Core),
}

impl Core {
    pub fn new(records: Arc<Records>, keeper: Keeper, tend_index: fn(&Core)) -> Self {
        let keeper = Arc::new(keeper);
        let backlog = Arc::new(Backlog::new(keeper.clone()));
        Self { records, keeper, backlog, rooms: Arc::default(), tend_index }
    }

    /// Says in the index that this server writes records that need entries. Only then can an entry
    /// be lost, so only then is the store swept again.
    pub fn note_work(&self) {
        if !self.records.pace.notes_of_work.takes_turn(NOTE_WORK_EVERY) {
            return;
        }
        let (records, until) = (self.records.clone(), due_in(2 * NOTE_WORK_EVERY));
        self.keeper.runtime.spawn(async move {
            let noted = records.index().put(About::Work.entry(), until, Purpose::Other).await;
            if noted.is_err_and(|error| error.is_outage()) {
                records.pace.notes_of_work.give_back();
            }
        });
    }

    /// Fails if more work could not be looked after.
    pub fn check_room(&self) -> Result<(), StoreError> {
        self.keeper.runtime.handle()?;
        self.backlog.check_room()
    }

    /// As [`check_room`](Self::check_room), and fails too if no thread would begin a task.
    pub fn check_room_for_tasks(&self) -> Result<(), StoreError> {
        if self.keeper.runtime.are_all_task_threads_blocked()? {
            return Err(StoreError::unavailable("tasks block every thread that runs them"));
        }
        self.check_room()
    }
}
