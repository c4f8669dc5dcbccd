//! Runs what must outlive a blocked worker, and knows when each lease is first renewed.
//!
//! It has a thread of its own. Work that ends before its first renewal only enters the timetable
//! and leaves it again, which wakes nobody.

use std::{
    collections::BTreeMap,
    sync::{Arc, Weak},
};

use async_trait::async_trait;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};
use tokio_util::{
    sync::CancellationToken,
    task::{TaskTracker, task_tracker::TaskTrackerToken},
};

use crate::{policy::Policy, runtime::Runtime};

/// All clones of an engine share one.
#[derive(Default)]
pub(crate) struct Keeper {
    pub runtime: Runtime,
    /// Counts the attempts and the chores that a drain waits for.
    pub busy: TaskTracker,
    /// Set once a drain has given up. The tasks that it then hands back are counted.
    pub gave_up: CancellationToken,
    pub to_hand_back: TaskTracker,
    /// Counts what is on its way between two attempts at a task, so that a test can wait for it.
    pub errands: TaskTracker,
    timetable: Mutex<Timetable>,
}

/// A lease, as the keeper knows it.
#[async_trait]
pub(crate) trait Renewed: Send + Sync {
    /// Gives the time of the next renewal, or `None` once the lease is over.
    async fn renew_in_turn(self: Arc<Self>) -> Option<Instant>;
}

/// When a lease is first renewed, and a number that no other has.
pub(crate) type Due = (Instant, u64);

#[derive(Default)]
struct Timetable {
    leases: BTreeMap<Due, Weak<dyn Renewed>>,
    entered: u64,
    /// When the keeper looks at it next.
    alarm: Option<Instant>,
}

impl Keeper {
    pub fn on(runtime: Runtime) -> Self {
        Self { runtime, ..Self::default() }
    }

    /// Counts a request as running. `None` once a drain has begun; taking the token first means
    /// that a drain either sees this request or is seen by it.
    pub fn admit(&self, policy: &Policy) -> Option<TaskTrackerToken> {
        Some(self.busy.token()).filter(|_| policy.is_admitted || !self.busy.is_closed())
    }

    /// Makes a lease, and renews it from `first` on, until it ends.
    pub fn enter<L: Renewed + 'static>(
        self: &Arc<Self>,
        first: Instant,
        lease: impl FnOnce(Due) -> L,
    ) -> Arc<L> {
        let mut timetable = self.timetable.lock();
        timetable.entered += 1;
        let due = (first, timetable.entered);
        let lease = Arc::new(lease(due));
        timetable.leases.insert(due, Arc::<L>::downgrade(&lease));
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
            self.runtime.spawn(async move {
                sleep_until(at).await;
                if let Some(keeper) = keeper.upgrade() {
                    keeper.ring(at);
                }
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
            self.runtime
                .spawn(self.runtime.restarting("renews a lease", move || renew(lease.clone())));
        }
        if let Some(&(next, _)) = timetable.leases.keys().next() {
            self.set_alarm(timetable, next);
        }
    }
}

/// It holds the lease only while it renews, so that one that has ended is freed at once.
async fn renew(kept: Weak<dyn Renewed>) {
    while let Some(lease) = kept.upgrade()
        && let Some(next) = lease.renew_in_turn().await
    {
        sleep_until(next).await;
    }
}
