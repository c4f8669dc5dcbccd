//! What is watched while work runs: whether it makes progress, and whether it must be cut short.

use std::{future::pending, pin::pin, sync::Arc, time::Duration};

use futures::{FutureExt, future::select};
use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    time::{Instant, sleep},
};
use tokio_util::sync::CancellationToken;

use crate::records::overdue::{self, Notice};

/// Why work is cancelled.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Cut {
    RanOut,
    /// It is overdue, and its record is no longer its own: a person has ended it.
    Ended,
    /// A drain has given up, so another server goes on with this task.
    HandedBack,
    /// A task cannot wait as it has asked, for this cause.
    BadWait(&'static str),
}

/// Why work is dropped before its end.
pub(super) enum Stop {
    Cut(Cut),
    /// A task leaves its server, and its draft says until when.
    Paused,
    /// A task's attempt ends as if it had given this error.
    Failed(String),
}

pub(crate) struct Watch {
    seen: Mutex<Seen>,
    lost: Notify,
}

struct Seen {
    progress_at: Instant,
    /// When its notices were last written, if it has made no progress since.
    told_at: Option<Instant>,
    /// Whether it has been logged as overdue since its last progress.
    is_logged: bool,
    /// Whether its record is no longer its own.
    is_lost: bool,
    /// All that it has written. Once it has one, a person may end it.
    notices: Vec<Arc<Notice>>,
    /// The time spent waiting for a connection, and the start of a wait that goes on.
    queued: (Duration, Option<Instant>),
}

impl Watch {
    pub fn new(start: Instant) -> Self {
        let seen = Seen {
            progress_at: start,
            told_at: None,
            is_logged: false,
            is_lost: false,
            notices: Vec::new(),
            queued: (Duration::ZERO, None),
        };
        Self { seen: Mutex::new(seen), lost: Notify::new() }
    }

    pub fn note_progress(&self) {
        let mut seen = self.seen.lock();
        (seen.progress_at, seen.told_at, seen.is_logged) = (Instant::now(), None, false);
    }

    /// How long it has until it is overdue.
    pub fn time_left(&self, overdue_after: Duration) -> Duration {
        overdue_after.saturating_sub(self.seen.lock().progress_at.elapsed())
    }

    /// True once for each time that it becomes overdue.
    pub fn is_news(&self) -> bool {
        !std::mem::replace(&mut self.seen.lock().is_logged, true)
    }

    /// Whether its notices are due to be written.
    pub fn must_tell(&self) -> bool {
        self.seen.lock().told_at.is_none_or(|at| at.elapsed() > overdue::TELL_EVERY)
    }

    /// Comes before the notice is written, since a person may act on it at once.
    pub fn add_notice(&self, notice: Arc<Notice>) {
        let notices = &mut self.seen.lock().notices;
        if !notices.contains(&notice) {
            notices.push(notice);
        }
    }

    pub fn note_told(&self) {
        self.seen.lock().told_at = Some(Instant::now());
    }

    pub fn notices(&self) -> Vec<Arc<Notice>> {
        self.seen.lock().notices.clone()
    }

    pub fn note_loss(&self) {
        self.seen.lock().is_lost = true;
        self.lost.notify_one();
    }

    /// Overdue work that loses its record has been ended. Any other goes on, so that its client
    /// still gets its answer.
    pub fn is_ended(&self) -> bool {
        let seen = self.seen.lock();
        seen.is_lost && !seen.notices.is_empty()
    }

    /// The time that `wait` takes does not count toward `max_run`.
    #[allow(dead_code, reason = "only a transaction queues")]
    pub async fn in_queue<T>(&self, wait: impl Future<Output = T>) -> T {
        struct Queueing<'a>(&'a Watch);

        impl Drop for Queueing<'_> {
            fn drop(&mut self) {
                let queued = self.0.queued();
                self.0.seen.lock().queued = (queued, None);
            }
        }

        self.seen.lock().queued.1 = Some(Instant::now());
        let _queueing = Queueing(self);
        wait.await
    }

    fn queued(&self) -> Duration {
        let (earlier, since) = self.seen.lock().queued;
        earlier + since.map_or(Duration::ZERO, |since| since.elapsed())
    }

    /// Returns once the work must be cancelled. A task that has lost its lease is in no list, so it
    /// has `after_loss` from its last progress.
    pub async fn cut(
        &self,
        max_run: Option<Duration>,
        after_loss: Option<Duration>,
        drain: Option<&CancellationToken>,
    ) -> Cut {
        let ended = async {
            self.lost.notified().await;
            match after_loss {
                _ if self.is_ended() => {}
                Some(limit) => sleep(self.time_left(limit)).await,
                None => pending().await,
            }
            Cut::Ended
        };
        let ran_out = async {
            let (start, Some(limit)) = (Instant::now(), max_run) else { return pending().await };
            while start.elapsed() < limit + self.queued() {
                sleep((limit + self.queued()).saturating_sub(start.elapsed())).await;
            }
            Cut::RanOut
        };
        let handed_back = async {
            let Some(drain) = drain else { return pending().await };
            drain.cancelled().await;
            Cut::HandedBack
        };
        let (ran_out, handed_back) = (pin!(ran_out), pin!(handed_back));
        let by_time = select(ran_out, handed_back).map(|first| first.factor_first().0);
        select(pin!(ended), by_time).await.factor_first().0
    }
}
