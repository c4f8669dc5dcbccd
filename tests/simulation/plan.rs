//! What a seed decides before anything runs.

use std::time::Duration;

use idempotent_core::OnUnknown;

use crate::stories::Story;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mode {
    Rerun,
    Hold,
    Recover,
    /// Half-way through a deploy from `rerun` to `hold`.
    Mixed,
}

/// Which stores the servers have. Two neighbouring stages serve side by side.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stage {
    Old,
    Both,
    New,
}

/// A protection to take out, to show that the checks notice.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Removed {
    Nothing,
    Fencing,
    Renewal,
}

#[derive(Clone, Copy, Debug)]
pub struct Plan {
    pub seed: u64,
    pub story: Story,
    pub mode: Mode,
    /// Whether a live owner may be frozen or cut off for longer than its lease.
    pub harsh: bool,
    pub steps: bool,
    pub business_keys: bool,
    pub removed: Removed,
    pub stages: [Stage; 2],
    /// Whether an insert that finds a finished record leaves its expiry unread, as on Redis.
    pub as_redis: bool,
    /// For how long, from the start, calls and nodes suffer faults.
    pub storm: Duration,
}

impl Plan {
    pub fn draw(seed: u64, story: Story, removed: Removed, random: &mut fastrand::Rng) -> Self {
        use Stage::*;
        let mode = [Mode::Rerun, Mode::Hold, Mode::Recover, Mode::Mixed][random.usize(..4)];
        let harsh = random.bool() && story.may_be_harsh();
        let (steps, business_keys) = (random.bool(), random.bool());
        let stages = [[Old, Old], [Old, Old], [Old, Both], [Both, New]][random.usize(..4)];
        let as_redis = !seed.is_multiple_of(3);
        let is_clear = story == Story::Drains && random.bool();
        let storm = Duration::from_secs(if is_clear { 0 } else { 15 });
        Self { seed, story, mode, harsh, steps, business_keys, removed, stages, as_redis, storm }
    }

    pub fn tasks_hold(&self) -> bool {
        self.mode == Mode::Hold
    }

    pub fn on_unknown_task(&self) -> OnUnknown {
        if self.tasks_hold() { OnUnknown::Hold } else { OnUnknown::Rerun }
    }
}
