//! Spreads out the tasks that a provider has turned away, so that they do not all come back together.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::request::name::Hash;

const LEAST_WAIT: Duration = Duration::from_secs(1);
/// The room that a task takes in the queue, when it is first turned away. Each further time it takes
/// four times as much, so that the queue slows down to the provider's pace.
const FIRST_GAP: Duration = Duration::from_millis(25);
const LONGEST_GAP: Duration = Duration::from_secs(10);
const LONGEST_QUEUE: Duration = Duration::from_secs(3600);

/// Those of one name on this server, as the time at which their queue ends.
#[derive(Default)]
pub(crate) struct Crowd(Mutex<Option<Instant>>);

impl Crowd {
    /// How long a task waits that was told `asked`, for the `nth` time in a row. Its name gives the jitter.
    pub fn wait(&self, asked: Duration, nth: u32, task: Hash) -> Duration {
        let (now, end) = (Instant::now(), &mut *self.0.lock());
        let queue = end.map_or(Duration::ZERO, |end| end.saturating_duration_since(now));
        let gap = FIRST_GAP.saturating_mul(4_u32.saturating_pow(nth - 1)).min(LONGEST_GAP);
        *end = Some(now + (queue + gap).min(LONGEST_QUEUE));
        let asked = asked.max(LEAST_WAIT);
        asked + asked * u32::from(task[nth as usize % 16]) / 1024 + queue
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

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
            refused < 3000 && start.elapsed().as_secs() < 200,
            "{refused} {:?}",
            start.elapsed()
        );
    }
}
