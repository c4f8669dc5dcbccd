//! The buffer that JSON and forms are rewritten into.

use std::ops::Range;

use crate::key::Key;

/// Ends a text. No UTF-8 holds this byte, so texts cannot run into each other.
pub(super) const END_OF_TEXT: u8 = 0xFF;

/// A member of an object, or a field of a form, within the output.
struct Member {
    whole: Range<usize>,
    name_end: usize,
}

pub(super) struct Canonical<'a> {
    pub out: &'a mut Vec<u8>,
    /// The members of all objects that are still open, outermost first.
    members: Vec<Member>,
    key: Option<&'a Key>,
    /// How many values were the key.
    pub masked: usize,
}

impl<'a> Canonical<'a> {
    pub fn new(out: &'a mut Vec<u8>, key: Option<&'a Key>) -> Self {
        Self { out, members: Vec::new(), key, masked: 0 }
    }

    /// Writes a placeholder, and returns true, if this value is the request's key.
    #[inline]
    pub fn mask(&mut self, value: &str) -> bool {
        let is_key = self.key.is_some_and(|key| key.is_spelled(value));
        if is_key {
            self.masked += 1;
            self.out.push(b'k');
        }
        is_key
    }

    pub fn open_members(&self) -> usize {
        self.members.len()
    }

    /// Notes that the output from `start` on is one member, whose name ends at `name_end`.
    #[inline]
    pub fn end_member(&mut self, start: usize, name_end: usize) {
        self.members.reserve(16);
        self.members.push(Member { whole: start..self.out.len(), name_end });
    }

    /// Sorts the members from `first` on by name. Those with one name keep their order.
    pub fn close_members(&mut self, first: usize) {
        let out = &mut *self.out;
        let members = &mut self.members[first..];
        let name = |member: &Member| &out[member.whole.start..member.name_end];
        if !members.is_sorted_by_key(name) {
            let (start, end) = (members[0].whole.start, out.len());
            members.sort_by_key(name);
            for member in members {
                out.extend_from_within(member.whole.clone());
            }
            out.drain(start..end);
        }
        self.members.truncate(first);
    }
}
