//! All that must outlive a blocked worker: renewals, and writes that are retried.
//!
//! It runs on a thread of its own. Work that ends before its first renewal only enters the
//! timetable and leaves it again, which wakes nobody.

mod chore;

use std::{
    collections::BTreeMap,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;
use tokio::{
    runtime::Handle,
    time::{Instant, sleep_until},
};
use tokio_util::task::{TaskTracker, task_tracker::TaskTrackerToken};

use self::chore::Backlog;
pub(super) use self::chore::Chore;
use super::lease::Lease;
use crate::{policy::Policy, store::StoreError};

/// All clones of an engine share one.
#[derive(Default)]
pub(super) struct Keeper {
    /// In the place of the keeper's thread, for tests in virtual time.
    runtime: Option<Handle>,
    /// Counts the attempts and the chores that a drain waits for.
    pub busy: TaskTracker,
    timetable: Mutex<Timetable>,
    backlog: Backlog,
}

/// When a lease is first renewed, and a number that no other has.
pub(super) type Due = (Instant, u64);

#[derive(Default)]
struct Timetable {
    leases: BTreeMap<Due, Weak<Lease>>,
    entered: u64,
    /// When the keeper looks at it next.
    alarm: Option<Instant>,
}

impl Keeper {
    pub fn on(runtime: Handle) -> Self {
        Self { runtime: Some(runtime), ..Self::default() }
    }

    /// Counts a request as running. `None` once a drain has begun; taking the token first means
    /// that a drain either sees this request or is seen by it.
    pub fn admit(&self, policy: &Policy) -> Option<TaskTrackerToken> {
        Some(self.busy.token()).filter(|_| policy.is_admitted || !self.busy.is_closed())
    }

    /// Fails if the keeper could not look after more work.
    pub fn check_room(&self) -> Result<(), StoreError> {
        self.runtime()?;
        self.backlog.check_room()
    }

    fn runtime(&self) -> Result<&Handle, StoreError> {
        self.runtime.as_ref().map_or_else(|| crate::thread::runtime(), Ok)
    }

    /// No key is claimed without a runtime, so there is one.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        let _ = self.runtime().map(|runtime| runtime.spawn(task));
    }

    /// Runs a future that need not be `Send` on one of the threads for tasks, never on the keeper's.
    pub fn spawn_work<F: Future<Output = ()> + 'static>(
        &self,
        work: impl FnOnce() -> F + Send + 'static,
    ) {
        match self.runtime {
            Some(_) => drop(tokio::task::spawn_local(work())),
            None => drop(crate::thread::for_tasks().spawn_pinned(work)),
        }
    }

    /// Makes a lease, and renews it from `first` on, until it ends.
    pub fn enter(self: &Arc<Self>, first: Instant, lease: impl FnOnce(Due) -> Lease) -> Arc<Lease> {
        let mut timetable = self.timetable.lock();
        timetable.entered += 1;
        let due = (first, timetable.entered);
        let lease = Arc::new(lease(due));
        timetable.leases.insert(due, Arc::downgrade(&lease));
        self.set_alarm(&mut timetable, first);
        lease
    }

    pub fn forget(&self, due: Due) {
        self.timetable.lock().leases.remove(&due);
    }

    fn set_alarm(self: &Arc<Self>, timetable: &mut Timetable, at: Instant) {
        if timetable.alarm.is_none_or(|alarm| at < alarm) {
            timetable.alarm = Some(at);
            let keeper = Arc::downgrade(self);
            self.spawn(async move {
                sleep_until(at).await;
                keeper.upgrade().inspect(|keeper| keeper.ring(at));
            });
        }
    }

    fn ring(self: &Arc<Self>, alarm: Instant) {
        let timetable = &mut *self.timetable.lock();
        if timetable.alarm.take_if(|set| *set == alarm).is_none() {
            return;
        }
        let later = timetable.leases.split_off(&(Instant::now(), u64::MAX));
        for lease in std::mem::replace(&mut timetable.leases, later).into_values() {
            self.spawn(renew(lease));
        }
        if let Some(&(next, _)) = timetable.leases.keys().next() {
            self.set_alarm(timetable, next);
        }
    }
}

/// Renews after each third of the lease, until the attempt's last write has landed.
async fn renew(kept: Weak<Lease>) {
    while let Some(lease) = kept.upgrade() {
        let (sent, length) = (Instant::now(), lease.policy.lease);
        let next = match lease.renew("renew").await {
            Ok(true) => sent + length / 3,
            Ok(false) => return,
            Err(error) => {
                tracing::warn!(error = error.to_string(), "could not renew a lease");
                Instant::now() + length / 20
            }
        };
        drop(lease);
        sleep_until(next).await;
    }
}
