//! Claims a key, runs its work, and records how that ended.
//!
//! `driver` is the path of one request, and `decide` makes its decisions. A *claim* that lands
//! becomes a *lease*, on which the work has its *attempt*. The `keeper` renews leases, and the
//! `backlog` retries writes. It uses `records` and `database`, and neither picks up tasks nor settles keys.

pub(crate) mod attempt;
pub(crate) mod backlog;
mod barrier;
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
mod stops;
pub(crate) mod transaction;
pub(crate) mod waiting;
pub(crate) mod waits;
pub(crate) mod watch;

use std::sync::Arc;

use self::{backlog::Backlog, keeper::Keeper, waiting::Rooms};
use crate::{
    records::{Records, index},
    store::StoreError,
};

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

    pub fn note_work(&self) {
        index::note_work(&self.records, &self.keeper.runtime);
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
