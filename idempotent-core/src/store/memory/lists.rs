//! One prefix's index.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    request::name::Hash,
    store::index::{Entry, Indexed, List, Op, PAGE},
};

/// Times are milliseconds of the store's clock.
#[derive(Default)]
pub(super) struct Lists {
    times: BTreeMap<Entry, i64>,
    by_time: BTreeSet<(List, i64, Hash, u64)>,
}

impl Lists {
    pub fn apply(&mut self, op: &Op, now: i64) -> Indexed {
        let mut found = Indexed::default();
        match *op {
            Op::Put(entry, due_in) => self.set(entry, Some(now.saturating_add(due_in))),
            Op::Remove(entry) => self.set(entry, None),
            Op::Take(ref shares) => {
                for share in shares {
                    for entry in Vec::from_iter(self.due(share.list, now).take(share.most)) {
                        self.set(entry, Some(now.saturating_add(share.put_off_by)));
                        found.entries.push((entry, 0));
                    }
                }
            }
            Op::Read(from) => {
                let own = self.times.range(from..).take_while(|(it, _)| it.list == from.list);
                found.entries.extend(own.take(PAGE).map(|(&it, at)| (it, at.saturating_sub(now))));
            }
            Op::Count(list) => found.count = self.due(list, now).count() as u64,
        }
        found
    }

    fn due(&self, list: List, now: i64) -> impl Iterator<Item = Entry> {
        let due = self.by_time.range((list, i64::MIN, [0; 16], 0)..(list, now + 1, [0; 16], 0));
        due.map(|&(list, _, hash, ticket)| Entry { list, ticket, hash })
    }

    fn set(&mut self, entry: Entry, time: Option<i64>) {
        let at = |time| (entry.list, time, entry.hash, entry.ticket);
        if let Some(old) = self.times.remove(&entry) {
            self.by_time.remove(&at(old));
        }
        if let Some(time) = time {
            self.times.insert(entry, time);
            self.by_time.insert(at(time));
        }
    }
}
