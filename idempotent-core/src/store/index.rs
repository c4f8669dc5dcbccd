//! The index: lists of records that someone should look at again, each with the time at which.
//!
//! An entry is a hint. Its record stays the only truth, so the two need not be written together.
//! A store needs an index for tasks and for the history. It gives the entries no meaning.

use std::time::Duration;

/// The most entries that one [`Op::Read`] gives.
pub const PAGE: usize = 256;

/// A list's number. Each prefix has its own lists.
pub type List = u64;

/// A place in a list. Entries sort by these fields, in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Entry {
    /// The list that it is in.
    pub list: List,
    /// What it sorts by within its list.
    pub ticket: u64,
    /// What tells it from the others with its ticket.
    pub hash: [u8; 16],
}

/// Milliseconds from now, by the store's clock. A time that has passed is negative.
pub type DueIn = i64;

/// What is asked of an index. Each is atomic.
#[derive(Clone, Debug)]
pub enum Op {
    /// Adds an entry, or gives it another time.
    Put(Entry, DueIn),
    /// Removes an entry, if it is there.
    Remove(Entry),
    /// Gives the entries that are due, the earliest first, and puts each off.
    Take(Vec<Share>),
    /// Gives a list's entries in order, from this one on, with their times. At most a [`PAGE`].
    Read(Entry),
    /// Counts the entries that are due.
    Count(List),
}

/// The change to a record's entry that is due if a write to the record is taken.
#[derive(Clone, Copy)]
pub(crate) enum Filing {
    Put(Entry, DueIn),
    Remove(Entry),
}

/// What an [`Op::Take`] wants from one list.
#[derive(Clone, Copy, Debug)]
pub struct Share {
    /// The list.
    pub list: List,
    /// The most entries to take.
    pub most: usize,
    /// When each that is taken is due again.
    pub put_off_by: DueIn,
}

/// What an [`Op`] gave.
#[derive(Debug, Default)]
pub struct Indexed {
    /// Of a take or a read. The times of a take are not used.
    pub entries: Vec<(Entry, DueIn)>,
    /// Of a count.
    pub count: u64,
}

pub(crate) fn due_in(time: Duration) -> DueIn {
    time.as_millis().try_into().unwrap_or(DueIn::MAX)
}

impl Entry {
    pub(crate) const fn first_of(list: List) -> Self {
        Self { list, ticket: 0, hash: [0; 16] }
    }

    /// Where the page after one that ends with this entry begins.
    pub(crate) fn successor(self) -> Option<Self> {
        Some(match u128::from_be_bytes(self.hash).checked_add(1) {
            Some(hash) => Self { hash: hash.to_be_bytes(), ..self },
            None => Self { ticket: self.ticket.checked_add(1)?, ..Self::first_of(self.list) },
        })
    }

    /// 64 hex digits, which sort as entries do. The first 16 are the list's.
    pub(crate) fn to_hex(self) -> String {
        format!("{:016x}{:016x}{:032x}", self.list, self.ticket, u128::from_be_bytes(self.hash))
    }

    pub(crate) fn from_hex(hex: &str) -> Option<Self> {
        let number = |range| u64::from_str_radix(hex.get(range)?, 16).ok();
        let hash = u128::from_str_radix(hex.get(32..64)?, 16).ok()?.to_be_bytes();
        Some(Self { list: number(0..16)?, ticket: number(16..32)?, hash })
    }
}
