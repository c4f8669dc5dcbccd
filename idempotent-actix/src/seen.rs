//! The operations that this server has served, where the dashboard looks for a key.

use std::collections::BTreeSet;

use parking_lot::RwLock;

/// Clients choose the methods, so there is an end.
const MOST: usize = 1024;

#[derive(Default)]
pub(crate) struct Seen(RwLock<BTreeSet<String>>);

impl Seen {
    pub fn add(&self, operation: &str) {
        let is_new = |seen: &BTreeSet<String>| seen.len() < MOST && !seen.contains(operation);
        if is_new(&self.0.read()) {
            self.0.write().insert(operation.to_owned());
        }
    }

    pub fn all(&self) -> BTreeSet<String> {
        self.0.read().clone()
    }
}
