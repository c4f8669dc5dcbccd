//! Runs tasks now, so that a test waits for no poll and no real time.

use std::{collections::HashSet, pin::pin, sync::atomic::Ordering::SeqCst, time::Duration};

use futures::TryStreamExt;
use tokio::time::{Instant, sleep};

use super::TestStore;
use crate::{
    Engine, Refusal,
    records::entries::Lists,
    store::{
        Purpose,
        index::{DueIn, Entry, due_in},
    },
    tasks::{poll, wake::LOOK_AGAIN_AFTER},
};

const PAUSE: Duration = Duration::from_millis(1);
/// Between two advances, the signals and children's results that are still needed are kept longer.
const LONGEST_ADVANCE: Duration = Duration::from_hours(30 * 24);
/// A task that waits for another's result polls for it in real time. That other may be held.
const FOR_A_PARENT_TO_NOTICE: Duration = Duration::from_secs(2);

impl Engine {
    /// For a test: runs each task that is due, and returns once all have ended, are held, or wait.
    ///
    /// # Errors
    /// If the store fails.
    pub async fn run_due_tasks(&self) -> Result<(), Refusal> {
        let board = &self.admin.board;
        board.signals.is_in_a_test.store(true, SeqCst);
        let mut hurried = HashSet::new();
        loop {
            while !self.is_idle() {
                sleep(PAUSE).await;
            }
            self.hurry_signals(&mut hurried).await?;
            // The poller may have taken something meanwhile.
            if poll::take(&self.core, &board.signals, &board.kinds()).await? == 0 && self.is_idle()
            {
                return Ok(());
            }
        }
    }

    /// For a test: runs the tasks until each has ended or is held, and [advances](TestStore::advance)
    /// the clock of this engine's `store` whenever all of them wait. A signal that has not been sent
    /// reaches its limit, and results expire as their time passes.
    ///
    /// # Errors
    /// If the store fails.
    pub async fn finish_tasks(&self, store: &TestStore) -> Result<(), Refusal> {
        let mut last_advance = Instant::now();
        loop {
            self.run_due_tasks().await?;
            // This is asked first, since a task that ends meanwhile may leave an entry.
            let is_any_running = self.is_any_running();
            let last_end = *self.admin.board.signals.last_freed.lock();
            let last_change = last_end.map_or(last_advance, |end| end.max(last_advance));
            match self.next_task_due_in().await? {
                Some(next) => {
                    let next = Duration::from_millis(next.max(0).unsigned_abs() + 1);
                    store.advance(next.min(LONGEST_ADVANCE));
                    last_advance = Instant::now();
                }
                None if is_any_running && last_change.elapsed() < FOR_A_PARENT_TO_NOTICE => {}
                None if self.is_idle() => return Ok(()),
                None => {}
            }
            sleep(PAUSE).await;
        }
    }

    /// A signal that came while its task ran is put off in real time. Each is made due only once,
    /// since its task may be running on another engine.
    async fn hurry_signals(&self, hurried: &mut HashSet<Entry>) -> Result<(), Refusal> {
        let index = self.core.records.index();
        for kind in self.admin.board.kinds() {
            let mut bells = pin!(index.entries(Entry::first_of(Lists::of(kind.list).signals)));
            while let Some((bell, time)) = bells.try_next().await? {
                let is_put_off = (1..=due_in(LOOK_AGAIN_AFTER)).contains(&time);
                let is_running = kind.running.lock().contains_key(&bell.hash);
                if is_put_off && !is_running && hurried.insert(bell) {
                    index.put(bell, 0, Purpose::Other).await?;
                }
            }
        }
        Ok(())
    }

    fn is_any_running(&self) -> bool {
        self.admin.board.kinds().iter().any(|kind| !kind.running.lock().is_empty())
    }

    /// A task that waits for another's result counts as idle, since that other may be asleep.
    fn is_idle(&self) -> bool {
        let has_no_errand = || self.core.keeper.errands.is_empty();
        let kinds = self.admin.board.kinds();
        has_no_errand()
            && kinds.iter().all(|kind| kind.running.lock().len() <= kind.room.waiting())
            && has_no_errand()
    }

    /// Leaves out a task that runs here, whose entry is due only because the clock has jumped.
    async fn next_task_due_in(&self) -> Result<Option<DueIn>, Refusal> {
        let mut next = None::<DueIn>;
        for kind in self.admin.board.kinds() {
            let Lists { first, waited, .. } = Lists::of(kind.list);
            for list in [first, waited] {
                let mut entries = pin!(self.core.records.index().entries(Entry::first_of(list)));
                while let Some((entry, due_in)) = entries.try_next().await? {
                    if !kind.running.lock().contains_key(&entry.hash) {
                        next = Some(next.map_or(due_in, |next| next.min(due_in)));
                    }
                }
            }
        }
        Ok(next)
    }
}
