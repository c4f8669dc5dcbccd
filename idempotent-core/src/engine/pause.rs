//! What an attempt at a task knows of the wait or the barrier that its work has come to. `stops` acts on it.

use std::task::Waker;

use tokio::time::Instant;

use crate::{
    record::{Fit, Wait},
    records::write::Write,
};

#[derive(Default)]
pub(crate) struct Pause {
    pub stage: Stage,
    /// The first that the work has met. After it, steps begin only inside those that are in flight.
    pub barrier: Option<Barrier>,
    /// The fix for a wait that cannot be kept. It ends the attempt, since an `Err` could be taken for
    /// the wait's end, as in a `select`.
    pub slip: Option<&'static str>,
    /// Whether the work has dropped a wait. That is a slip if it then goes on, and not if it fails.
    pub was_dropped: bool,
    /// For news from a future that the work has spawned.
    pub driver: Option<Waker>,
    /// When the time that the wait has left was last worked out.
    pub counted_at: Option<Instant>,
}

/// Where an attempt is with a wait.
#[derive(Default)]
pub(crate) enum Stage {
    #[default]
    None,
    /// The work has called a wait, which is looking whether its signal has come.
    Called,
    /// The attempt ends as soon as no step is under way.
    Wanted(Wait, Instant),
}

/// A step that the attempt must not go past.
pub(crate) struct Barrier {
    pub step: String,
    pub reason: Reason,
    /// The steps that it is inside, which cannot end.
    pub stuck: Vec<String>,
    /// Other steps in flight may be waiting for it too. So they have only one lease in which to end.
    pub wait_until: Instant,
}

#[derive(Clone, Copy)]
pub(crate) enum Reason {
    /// This server's type does not read its result whole.
    Misfit(Fit),
    /// It is in doubt, and its provider may have forgotten its key.
    TooOld,
}

impl Pause {
    /// Notes that the work goes on, to a step or to its result. A wait can never win a `select`, so
    /// after one it would do so as if no signal had come.
    pub fn go_on(&mut self) {
        if self.was_dropped {
            self.slip.get_or_insert(
                "a wait was dropped, as by `select` or a timeout, which it can never win: await it, \
                 and give a signal its limit",
            );
        }
    }

    #[cfg(feature = "postgres")]
    pub fn is_called(&self) -> bool {
        !matches!(self.stage, Stage::None)
    }

    /// Takes off a wait the time that its write has been held up, as by an outage.
    pub fn shorten(&mut self, write: &mut Write) {
        if let Some((_, keep)) = write.new.as_mut().filter(|(record, _)| record.wait().is_some())
            && let Some(before) = self.counted_at.replace(Instant::now())
        {
            *keep = keep.saturating_sub(before.elapsed());
        }
    }

    pub fn wake_driver(&mut self) {
        if let Some(driver) = self.driver.take() {
            driver.wake();
        }
    }
}
