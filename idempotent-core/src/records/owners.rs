//! Which owners are alive although their leases have lapsed.
//!
//! A lease also lapses while the store is away. So a process counts as live the work that it runs
//! itself, and after an outage it gives the other servers time to renew.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{
    request::name::Hash,
    store::{Owner, Stored},
};

/// Owners have as long as the outage lasted, up to this. It covers a call that hangs, a new
/// connection, and the pause between two tries.
const LONGEST_GRACE: Duration = Duration::from_secs(10);
/// Failures that are no further apart are one outage, as when only one shard is down.
const ONE_OUTAGE_WITHIN: Duration = Duration::from_secs(5);
/// With no answer at all for this long, no owner can have used the time that it was given.
const SILENCE: Duration = Duration::from_secs(2);
/// How soon to look again at a record that this process runs.
const OWN_GRACE: Duration = Duration::from_secs(1);
/// All workers share the time of the last answer, so it is written no more often than this.
const ANSWER_PRECISION_MS: u64 = 50;

pub(crate) struct Owners {
    /// How many attempts in this process run or save each record.
    here: Mutex<HashMap<Hash, u32>>,
    born: Instant,
    /// When the store last answered, in milliseconds from `born`.
    answered: AtomicU64,
    is_failing: AtomicBool,
    outage: Mutex<Option<Outage>>,
}

struct Outage {
    /// The last answer before it.
    since: Instant,
    /// The first answer after its latest failure.
    back_at: Option<Instant>,
    /// When each lapsed lease was first seen. Its time counts from then at the latest, so that a
    /// shard that stays down does not keep the keys of the others.
    first_seen: HashMap<Hash, Instant>,
}

/// Counts a record as one that this process runs, until it is dropped.
pub(crate) struct Here {
    owners: Arc<Owners>,
    hash: Hash,
}

impl Owners {
    pub fn new() -> Arc<Self> {
        Arc::new(Self {
            here: Mutex::default(),
            born: Instant::now(),
            answered: AtomicU64::new(0),
            is_failing: AtomicBool::new(false),
            outage: Mutex::new(None),
        })
    }

    pub fn enter(self: &Arc<Self>, hash: Hash) -> Here {
        *self.here.lock().entry(hash).or_default() += 1;
        Here { owners: self.clone(), hash }
    }

    pub fn is_here(&self, hash: Hash) -> bool {
        self.here.lock().contains_key(&hash)
    }

    pub fn note_failure(&self) {
        let mut outage = self.outage.lock();
        outage.take_if(|it| it.back_at.is_some_and(|at| at.elapsed() > ONE_OUTAGE_WITHIN));
        let since = self.last_answer();
        let new = || Outage { since, back_at: None, first_seen: HashMap::new() };
        outage.get_or_insert_with(new).back_at = None;
        self.is_failing.store(true, Relaxed);
    }

    pub fn note_answer(&self) {
        let now = Instant::now();
        if self.is_failing.load(Relaxed)
            && let Some(outage) = &mut *self.outage.lock()
        {
            self.is_failing.store(false, Relaxed);
            outage.back_at = Some(now);
            if now - self.last_answer() > SILENCE {
                outage.first_seen.clear();
            }
        }
        let millis = (now - self.born).as_millis() as u64;
        if millis > self.answered.load(Relaxed) + ANSWER_PRECISION_MS {
            self.answered.store(millis, Relaxed);
        }
    }

    fn last_answer(&self) -> Instant {
        self.born + Duration::from_millis(self.answered.load(Relaxed))
    }

    /// Makes a record whose lease has lapsed count as live, if its owner may be.
    pub fn spare(&self, hash: Hash, found: &mut Stored) {
        if found.record.is_running()
            && !found.is_live()
            && let Some(grace) = self.grace(hash)
        {
            found.owner = Owner::Awaited(grace);
        }
    }

    fn grace(&self, hash: Hash) -> Option<Duration> {
        if self.is_here(hash) {
            return Some(OWN_GRACE);
        }
        let (now, mut outage) = (Instant::now(), self.outage.lock());
        let Outage { since, back_at, first_seen } = outage.as_mut()?;
        let back_at = back_at.unwrap_or(now);
        let grace = LONGEST_GRACE.min(back_at - *since);
        if now >= back_at + grace {
            first_seen.clear();
            return None;
        }
        let from = back_at.min(*first_seen.entry(hash).or_insert(now));
        Some(from + grace - now).filter(|left| !left.is_zero())
    }
}

impl Drop for Here {
    fn drop(&mut self) {
        let mut here = self.owners.here.lock();
        if let Some(count) = here.remove(&self.hash).filter(|&count| count > 1) {
            here.insert(self.hash, count - 1);
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::advance;

    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[tokio::test(start_paused = true)]
    async fn owners_have_as_long_as_the_outage_lasted_and_at_most_ten_seconds() {
        for (outage, grace) in [(3, 3), (25, 10)] {
            let owners = Owners::new();
            assert_eq!(owners.grace([1; 16]), None);
            owners.note_failure();
            advance(outage * SECOND).await;
            owners.note_answer();
            assert_eq!(owners.grace([1; 16]), Some(grace * SECOND));
            advance(grace * SECOND).await;
            assert_eq!(owners.grace([2; 16]), None);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_shard_that_stays_down_spares_each_lease_once() {
        let owners = Owners::new();
        let mut spared = Vec::new();
        for second in 0..60 {
            advance(SECOND).await;
            owners.note_failure();
            owners.note_answer();
            if second >= 30 && owners.grace([1; 16]).is_some() {
                spared.push(second);
            }
        }
        assert_eq!(spared, Vec::from_iter(30..40));
    }
}
