//! A replica that `INFO` counts and says nothing true of. A managed server may list one whether or
//! not it has any, so the claims' own `WAIT`s decide.

use std::{collections::HashMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::address::Host;

/// Redis drops a silent replica after this by default. A placeholder stays listed, so we count.
const GONE_AFTER: Duration = Duration::from_secs(60);
/// Each time that an absent replica is waited for, some claims are held up for the whole wait.
const ASK_AGAIN_AFTER: Duration = Duration::from_secs(30);

/// The placeholder of each server that has one. All threads and connections share it.
#[derive(Default)]
pub(crate) struct Placeholders(Mutex<HashMap<String, Arc<Placeholder>>>);

impl Placeholders {
    /// What was learnt of another process at `host` is dropped, as after a failover.
    pub(super) fn of(&self, host: &Host, run_id: &str) -> Arc<Placeholder> {
        let new = || Arc::new(Placeholder::new(run_id));
        let mut all = self.0.lock();
        let known = all.entry(host.to_string()).or_insert_with(new);
        if known.run_id != run_id {
            *known = new();
        }
        known.clone()
    }
}

pub(super) struct Placeholder {
    run_id: String,
    verdict: Mutex<Verdict>,
}

#[derive(Clone, Copy)]
enum Verdict {
    Untried,
    Real,
    Lagging { since: Instant },
    Absent { asked_at: Instant },
}

impl Placeholder {
    fn new(run_id: &str) -> Self {
        Self { run_id: run_id.into(), verdict: Mutex::new(Verdict::Untried) }
    }

    /// Whether `WAIT` has lately shown that no replica is behind it.
    pub fn is_absent(&self, now: Instant) -> bool {
        let verdict = *self.verdict.lock();
        matches!(verdict, Verdict::Absent { asked_at } if now - asked_at < ASK_AGAIN_AFTER)
    }

    pub fn note_answer(&self) {
        *self.verdict.lock() = Verdict::Real;
    }

    pub fn note_silence(&self, now: Instant) {
        let mut verdict = self.verdict.lock();
        *verdict = match *verdict {
            Verdict::Real => Verdict::Lagging { since: now },
            Verdict::Lagging { since } if now - since < GONE_AFTER => return,
            Verdict::Absent { .. } => Verdict::Absent { asked_at: now },
            Verdict::Untried | Verdict::Lagging { .. } => {
                tracing::warn!(
                    "Redis lists a replica, but `WAIT` counts none: until one answers, \
                     work that holds starts with its claim on the primary alone"
                );
                Verdict::Absent { asked_at: now }
            }
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_replica_that_has_answered_is_given_up_after_a_minute_and_then_asked_for_again() {
        let (placeholder, start) = (Placeholder::new("a"), Instant::now());
        let at = |seconds| start + Duration::from_secs(seconds);
        placeholder.note_answer();
        for (seconds, is_absent) in [(0, false), (59, false), (60, true)] {
            placeholder.note_silence(at(seconds));
            assert_eq!(placeholder.is_absent(at(seconds)), is_absent, "after {seconds} s");
        }
        assert!(placeholder.is_absent(at(89)) && !placeholder.is_absent(at(90)));
        placeholder.note_silence(at(90));
        assert!(placeholder.is_absent(at(90)));
    }

    #[test]
    fn another_process_at_the_address_is_judged_afresh() {
        let (all, host, now) = (Placeholders::default(), Host::Tcp("a".into(), 1), Instant::now());
        all.of(&host, "old").note_silence(now);
        assert!(all.of(&host, "old").is_absent(now) && !all.of(&host, "new").is_absent(now));
    }
}
