//! What happens in a seed, beside the faults of the network.

mod drains;
mod family;
mod hung;
mod killer;
mod people;
mod put_off;
mod receipts;
mod retries;
mod storm;
mod versions;
mod waits;

use std::sync::Arc;

use crate::world::World;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Story {
    Storm,
    Outage,
    People,
    Retries,
    Versions,
    Hung,
    Killer,
    Family,
    Drains,
    Receipts,
    Waits,
    PutOff,
}

impl Story {
    pub const ALL: [Self; 12] = {
        use Story::*;
        [
            Storm, Outage, People, Retries, Versions, Hung, Killer, Family, Drains, Receipts,
            Waits, PutOff,
        ]
    };

    pub fn named(name: &str) -> Self {
        let story = Self::ALL.into_iter().find(|it| format!("{it:?}").eq_ignore_ascii_case(name));
        story.unwrap_or_else(|| panic!("the stories are {:?}", Self::ALL))
    }

    pub async fn play(self, world: &Arc<World>) {
        match self {
            Self::Storm | Self::Outage => storm::play(world).await,
            Self::People => people::play(world).await,
            Self::Retries => retries::play(world).await,
            Self::Versions => versions::play(world).await,
            Self::Hung => hung::play(world).await,
            Self::Killer => killer::play(world).await,
            Self::Family => family::play(world).await,
            Self::Drains => drains::play(world).await,
            Self::Receipts => receipts::play(world).await,
            Self::Waits => waits::play(world).await,
            Self::PutOff => put_off::play(world).await,
        }
    }

    /// The others are about what is promised while each owner keeps its lease.
    pub fn may_be_harsh(self) -> bool {
        matches!(self, Self::Storm | Self::People | Self::Retries | Self::Receipts | Self::Waits)
    }

    /// Whether no stored result may change. In the others, results are forgotten, erased or expire.
    pub fn keeps_every_result(self) -> bool {
        !matches!(self, Self::People | Self::Hung | Self::Family)
    }

    /// Events without which its checks would pass for nothing.
    pub fn must_meet(self) -> &'static [&'static str] {
        match self {
            Self::Storm => &[
                "replay",
                "crash",
                "blocked",
                "outcome-unknown",
                "business-key-conflict",
                "verify",
                "task-held",
            ],
            Self::Outage => &["outage"],
            Self::People => &["resolved", "resolved-untried", "released", "forgot", "erased"],
            Self::Retries => &["submitted-again"],
            Self::Versions => &["read-whole", "held-unread", "dropped-by-leave"],
            Self::Hung => &["overdue"],
            Self::Killer => &["killer-named"],
            Self::Family => &["parent-released"],
            Self::Drains => &["drain-gave-up"],
            Self::Receipts => &["committed", "reply-lost", "found-receipt", "refunded"],
            Self::Waits => &["signal-won", "limit-won", "too-late", "turned-away"],
            Self::PutOff => &["held-in-doubt"],
        }
    }
}
