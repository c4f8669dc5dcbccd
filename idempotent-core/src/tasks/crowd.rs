//! Spreads out the tasks that a provider has turned away, so that they do not all come back together.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::request::name::Hash;

const LEAST_WAIT: Duration = Duration::from_secs(1);
/// The room that a task takes in its queue, by how often it has been turned away. So the queues slow
/// down to the provider's pace.
const GAPS_MS: [u64; 6] = [25, 100, 400, 1600, 6400, 10_000];
const LONGEST_QUEUE: Duration = Duration::from_secs(3600);

/// Those of one name on this server, as the times at which their queues end.
///
/// A task waits behind those that were turned away no more often than it. So tasks that are always
/// turned away, as by one customer's server, hold no others up.
#[derive(Default)]
pub(crate) struct Crowd(Mutex<[Option<Instant>; GAPS_MS.len()]>);

impl Crowd {
    /// How long a task waits that was told `asked`, for the `nth` time in a row. Its name gives the jitter.
    pub fn wait(&self, asked: Duration, nth: u32, task: Hash) -> Duration {
        let (now, ends) = (Instant::now(), &mut *self.0.lock());
        let own = (nth as usize).clamp(1, GAPS_MS.len()) - 1;
        let ahead = ends[..=own].iter().flatten().max();
        let queue = ahead.map_or(Duration::ZERO, |end| end.saturating_duration_since(now));
        ends[own] = Some(now + (queue + Duration::from_millis(GAPS_MS[own])).min(LONGEST_QUEUE));
        let asked = asked.max(LEAST_WAIT);
        asked + asked * u32::from(task[nth as usize % 16]) / 1024 + queue
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn those_that_are_always_turned_away_hold_no_other_up() {
        let crowd = Crowd::default();
        (0..50).for_each(|_| _ = crowd.wait(LEAST_WAIT, 9, [0; 16]));
        assert_eq!(crowd.wait(LEAST_WAIT, 1, [0; 16]), LEAST_WAIT);
    }

    #[tokio::test(start_paused = true)]
    async fn a_crowd_slows_down_to_its_providers_pace() {
        let (crowd, start) = (Crowd::default(), Instant::now());
        let mut due = BTreeSet::from_iter((0..1500_u32).map(|task| (start, task, 1)));
        let (mut refused, mut served) = (0, [0_u32; 600]);
        while let Some((at, task, nth)) = due.pop_first() {
            tokio::time::sleep_until(at).await;
            let this_second = &mut served[start.elapsed().as_secs() as usize];
            if *this_second < 10 {
                *this_second += 1;
                continue;
            }
            refused += 1;
            let name = std::array::from_fn(|at| blake3::hash(&task.to_be_bytes()).as_bytes()[at]);
            let wait = crowd.wait(LEAST_WAIT, nth, name);
            assert!(wait >= LEAST_WAIT);
            due.insert((Instant::now() + wait, task, nth + 1));
        }
        assert!(
            refused < 3000 && start.elapsed().as_secs() < 300,
            "{refused} {:?}",
            start.elapsed()
        );
    }
}
