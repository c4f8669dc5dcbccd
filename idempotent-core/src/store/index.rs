//! The index: lists of records that someone should look at again, each with the time at which.
//!
//! An entry is a hint. Its record stays the only truth, so the two need not be written together.

use std::time::Duration;

use crate::request::name::Hash;

/// The most entries that one [`Op::Read`] gives.
pub(crate) const PAGE: usize = 256;

/// A list's number. Each prefix has its own lists.
pub(crate) type List = u64;

/// Entries sort by these fields, in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Entry {
    pub list: List,
    /// Tells apart the entries for one record, so that removing an old one never removes a new one.
    pub ticket: u64,
    pub hash: Hash,
}

/// Milliseconds from now, by the store's clock. A time that has passed is negative.
pub(crate) type DueIn = i64;

#[derive(Clone, Debug)]
pub(crate) enum Op {
    /// Adds an entry, or gives it another time.
    Put(Entry, DueIn),
    Remove(Entry),
    /// Gives the entries that are due, the earliest first, and puts each off.
    Take(Vec<Share>),
    /// Gives a list's entries in order, from this one on.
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
pub(crate) struct Share {
    pub list: List,
    pub most: usize,
    pub put_off_by: DueIn,
}

/// What an [`Op`] gave.
#[derive(Debug, Default)]
pub(crate) struct Indexed {
    pub entries: Vec<(Entry, DueIn)>,
    pub count: u64,
}

pub(crate) fn due_in(time: Duration) -> DueIn {
    time.as_millis().try_into().unwrap_or(DueIn::MAX)
}

impl Entry {
    pub const fn first_of(list: List) -> Self {
        Self { list, ticket: 0, hash: [0; 16] }
    }

    /// Where the page after one that ends with this entry begins.
    pub fn successor(self) -> Option<Self> {
        Some(match u128::from_be_bytes(self.hash).checked_add(1) {
            Some(hash) => Self { hash: hash.to_be_bytes(), ..self },
            None => Self { ticket: self.ticket.checked_add(1)?, ..Self::first_of(self.list) },
        })
    }

    /// 64 hex digits, which sort as entries do. The first 16 are the list's.
    pub fn to_hex(self) -> String {
        format!("{:016x}{:016x}{:032x}", self.list, self.ticket, u128::from_be_bytes(self.hash))
    }

    pub fn from_hex(hex: &str) -> Option<Self> {
        let number = |range| u64::from_str_radix(hex.get(range)?, 16).ok();
        let hash = u128::from_str_radix(hex.get(32..64)?, 16).ok()?.to_be_bytes();
        Some(Self { list: number(0..16)?, ticket: number(16..32)?, hash })
    }
}
