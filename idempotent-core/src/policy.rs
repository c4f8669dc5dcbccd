//! The options that the engine decides by.

use std::time::Duration;

use crate::Refusal;

pub(crate) const DAY: Duration = Duration::from_secs(24 * 60 * 60);
/// Every record has an expiry, so this also stands for no limit.
pub(crate) const MAX_TIME: Duration = Duration::from_secs(3650 * DAY.as_secs());

/// How long past its TTL a task's result is kept for its parent, unless a server that takes tasks
/// finds out sooner whether that is needed.
pub(crate) const FOR_PARENT: Duration = Duration::from_secs(90 * DAY.as_secs());

/// A task that waits expires this much later than its time would have it. So a release that knows no
/// waits never finds it due.
pub(crate) const FOR_WAIT: Duration = MAX_TIME;

/// What happens to a key after a crash, a panic, or an error that is not stored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum OnUnknown {
    /// The next retry runs the work again.
    #[default]
    Rerun,
    /// Retries get `outcome-unknown` until the key is resolved, released or forgotten.
    Hold,
}

/// A handler's own decision about its key, which overrules the options for one result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Disposition {
    /// Store this result and replay it, whatever its status.
    Store,
    /// Nothing was done, so the next retry may run.
    Free,
    /// The work may have been done, so hold the key.
    Hold,
}

/// The options that the engine decides by.
#[derive(Clone, Copy, Debug)]
pub struct Policy {
    /// How long a result replays.
    pub ttl: Duration,
    /// How long a business key's result replays. By default, the longer of `ttl` and a day.
    pub business_ttl: Option<Duration>,
    /// How long a silent owner keeps its claim.
    pub lease: Duration,
    /// After how long work is cancelled.
    pub max_run: Option<Duration>,
    /// After how long with no saved step a task, or work that holds, comes before a person.
    pub overdue_after: Duration,
    /// How long a held key waits to be settled.
    pub max_hold: Duration,
    /// How long a duplicate waits.
    pub wait: Duration,
    /// What happens after an unknown outcome, unless `recovers`.
    pub on_unknown: OnUnknown,
    /// Whether the adapter has a `recover` function to ask about an unknown outcome.
    pub recovers: bool,
    /// Whether work runs unprotected when the store fails.
    pub run_on_store_error: bool,
    /// Whether errors are stored too.
    pub remembers_errors: bool,
    /// Whether a drain must let this work start, because it was asked for in time.
    pub is_admitted: bool,
    /// Whether a job or a task begins only once it has a connection for its transaction.
    pub reserves_connection: bool,
    /// After how many attempts a task is held.
    pub attempts: u32,
    /// For how long a task's step is tried, before the task is held.
    pub retry_for: Duration,
}

impl Policy {
    /// The defaults.
    pub const DEFAULT: Self = Self {
        ttl: Duration::from_secs(60 * 60),
        business_ttl: None,
        lease: Duration::from_secs(20),
        max_run: None,
        overdue_after: Duration::from_mins(10),
        max_hold: MAX_TIME,
        wait: Duration::from_secs(5),
        on_unknown: OnUnknown::Rerun,
        recovers: false,
        run_on_store_error: false,
        remembers_errors: false,
        is_admitted: false,
        reserves_connection: false,
        attempts: 10,
        retry_for: DAY,
    };

    /// The most of a response that is stored, by default.
    pub const MAX_RESPONSE_BYTES: usize = 1 << 20;

    /// Fails for a time that is out of range.
    pub fn validate(&self) -> Result<(), Refusal> {
        let check = |name, time: Duration, least_ms| {
            if (Duration::from_millis(least_ms)..=MAX_TIME).contains(&time) {
                return Ok(());
            }
            Err(out_of_range(name, least_ms))
        };
        check("ttl", self.ttl, 1)?;
        check("business_ttl", self.business_ttl(), 1)?;
        check("lease", self.lease, 1)?;
        check("max_run", self.max_run.unwrap_or(MAX_TIME), 1)?;
        check("overdue_after", self.overdue_after, 1)?;
        check("max_hold", self.max_hold, 1)?;
        check("retry_for", self.retry_for, 1)?;
        check("wait", self.wait, 0)
    }

    pub(crate) fn business_ttl(&self) -> Duration {
        self.business_ttl.unwrap_or(self.ttl.max(DAY))
    }

    /// Whether unknown outcomes are held. A claim made with `recover` holds, so that a version without it does not run blindly.
    pub fn holds(&self) -> bool {
        self.on_unknown == OnUnknown::Hold || self.recovers
    }
}

fn out_of_range(name: &str, least_ms: u64) -> Refusal {
    Refusal::not_configured(format!("set `{name}` to between {least_ms} ms and 3650 days"))
}
