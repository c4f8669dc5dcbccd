//! How far a move has come, and what that allows each server to do.
//!
//! Each of the two stores has a *sign*. So a server that knows only one of them can still tell
//! whether that one has every key.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::policy::DAY;

/// Servers with both stores write the old one's sign again this often. With none of them for a day,
/// the move has been rolled back.
const REWRITE_AFTER: Duration = Duration::from_secs(3600);
const ABANDONED_AFTER: Duration = DAY;

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub struct Sign {
    /// The same in both stores.
    pub move_id: u64,
    pub stage: Stage,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Stage {
    /// The old store, from step 1 on. It still has every key.
    Leaving,
    /// The old store, after a rollback. It no longer notes what the new one has missed.
    Abandoned,
    /// The old store, from the start of step 2 on.
    Closed,
    /// The new store, from step 1 on. It lacks keys.
    Arriving,
    /// The new store, once step 2 has ended.
    Arrived,
    /// The new store, from step 3 on. The old one is out of date.
    InUse,
}

/// A step that was skipped, repeated or done on the wrong store.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Slip {
    LeftBehind,
    NotFinished,
    Swapped,
    OldIsClosed,
    OldIsUnfinished,
    NewIsStale,
    NewIsInUse,
}

impl Slip {
    pub fn fix(self) -> &'static str {
        match self {
            Self::LeftBehind => {
                "the service has moved from this store: give this server the new one, \
                 or roll the move back with `reopen_old_store`"
            }
            Self::NotFinished => {
                "the move to this store is not finished, so it lacks keys: \
                 keep `moving_from` until `finish_move` has returned `Ok`"
            }
            Self::Swapped => {
                "the store that `moving_from` is called on has the service's records, or has been \
                 moved from: swap the two stores, or empty that one"
            }
            Self::OldIsClosed => {
                "a move has closed the store that `moving_from` names, and this new store is not \
                 that move's: check its address, or call `reopen_old_store`"
            }
            Self::OldIsUnfinished => {
                "the store that `moving_from` names is the new one of a move that is not finished: \
                 swap the two stores, or finish that move first"
            }
            Self::NewIsStale => {
                "the new store has records from an earlier try at this move: empty it"
            }
            Self::NewIsInUse => {
                "the new store is in use since another move, and `moving_from` names a store with \
                 other records: remove `moving_from`, or move to an empty store"
            }
        }
    }
}

/// What a server may do.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Duty {
    /// Its own store has every key.
    Serve,
    /// The same, and another store has copies, which must not outlive what it ends.
    ServeAndNoteEndings,
    ServeOnBoth,
    Refuse(Slip),
}

/// What a server does about the signs that it has read. After a write it reads them again.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Next {
    Do(Duty),
    /// On its own store, which for a server with two is the new one.
    WriteOwn(Sign),
    WriteOld(Sign),
    /// Begin a new move, unless the stores look swapped.
    Begin,
}

/// For a server that has one store. `age` is the time since the sign was written.
pub fn alone(sign: Option<Sign>, age: Duration) -> Next {
    let Some(sign) = sign else { return Next::Do(Duty::Serve) };
    match sign.stage {
        Stage::InUse | Stage::Abandoned => Next::Do(Duty::Serve),
        Stage::Leaving if age > ABANDONED_AFTER => {
            Next::WriteOwn(Sign { stage: Stage::Abandoned, ..sign })
        }
        Stage::Leaving => Next::Do(Duty::ServeAndNoteEndings),
        Stage::Closed => Next::Do(Duty::Refuse(Slip::LeftBehind)),
        Stage::Arriving => Next::Do(Duty::Refuse(Slip::NotFinished)),
        Stage::Arrived => Next::WriteOwn(Sign { stage: Stage::InUse, ..sign }),
    }
}

/// For a server that has both. The old store's sign is written first, and `age` is that one's.
pub fn on_both(new: Option<Sign>, old: Option<Sign>, age: Duration) -> Next {
    use Stage::*;
    let refuse = |slip| Next::Do(Duty::Refuse(slip));
    let Some(new) = new else {
        return match old {
            Some(Sign { stage: Closed, .. }) => refuse(Slip::OldIsClosed),
            Some(Sign { stage: Arriving, .. }) => refuse(Slip::OldIsUnfinished),
            Some(old @ Sign { stage: Leaving, .. }) => {
                Next::WriteOwn(Sign { stage: Arriving, ..old })
            }
            _ => Next::Begin,
        };
    };
    match (new.stage, old) {
        (InUse, _) => Next::Do(Duty::Serve),
        (Leaving | Abandoned | Closed, _) => refuse(Slip::Swapped),
        // The old store has lost its sign, as it may lose anything.
        (Arriving, None) => Next::WriteOld(Sign { stage: Leaving, ..new }),
        (Arrived, None) => Next::WriteOld(Sign { stage: Closed, ..new }),
        (_, Some(old)) if old.move_id != new.move_id || old.stage == Abandoned => {
            refuse(Slip::NewIsStale)
        }
        (_, Some(old)) if old.stage == Leaving && age > REWRITE_AFTER => Next::WriteOld(old),
        _ => Next::Do(Duty::ServeOnBoth),
    }
}

#[cfg(test)]
mod tests {
    use super::{Duty::*, Next::*, Slip::*, Stage::*, *};

    const NOW: Duration = Duration::ZERO;

    fn sign(stage: Stage) -> Sign {
        Sign { move_id: 1, stage }
    }

    #[test]
    fn what_a_server_with_one_store_does() {
        for (stage, age, expected) in [
            (None, NOW, Do(Serve)),
            (Some(Leaving), NOW, Do(ServeAndNoteEndings)),
            (Some(Leaving), 2 * DAY, WriteOwn(sign(Abandoned))),
            (Some(Abandoned), NOW, Do(Serve)),
            (Some(Closed), NOW, Do(Refuse(LeftBehind))),
            (Some(Arriving), NOW, Do(Refuse(NotFinished))),
            (Some(Arrived), NOW, WriteOwn(sign(InUse))),
            (Some(InUse), NOW, Do(Serve)),
        ] {
            assert_eq!(alone(stage.map(sign), age), expected, "{stage:?}");
        }
    }

    #[test]
    fn what_a_server_with_both_stores_does() {
        // The new store's stage, the old one's, and the age of that.
        for (new, old, age, expected) in [
            (None, None, NOW, Begin),
            (None, Some(InUse), NOW, Begin),
            (None, Some(Abandoned), NOW, Begin),
            (None, Some(Leaving), NOW, WriteOwn(sign(Arriving))),
            (None, Some(Closed), NOW, Do(Refuse(OldIsClosed))),
            (None, Some(Arriving), NOW, Do(Refuse(OldIsUnfinished))),
            (Some(Arriving), Some(Leaving), NOW, Do(ServeOnBoth)),
            (Some(Arriving), Some(Leaving), DAY, WriteOld(sign(Leaving))),
            (Some(Arriving), Some(Closed), DAY, Do(ServeOnBoth)),
            (Some(Arriving), Some(Abandoned), NOW, Do(Refuse(NewIsStale))),
            (Some(Arriving), None, NOW, WriteOld(sign(Leaving))),
            (Some(Arrived), Some(Closed), NOW, Do(ServeOnBoth)),
            (Some(Arrived), None, NOW, WriteOld(sign(Closed))),
            (Some(InUse), Some(Closed), NOW, Do(Serve)),
            (Some(Leaving), Some(Arriving), NOW, Do(Refuse(Swapped))),
            (Some(Closed), Some(InUse), NOW, Do(Refuse(Swapped))),
        ] {
            assert_eq!(on_both(new.map(sign), old.map(sign), age), expected, "{new:?} {old:?}");
        }
        let another = Sign { move_id: 2, stage: Leaving };
        assert_eq!(on_both(Some(sign(Arriving)), Some(another), NOW), Do(Refuse(NewIsStale)));
    }
}
