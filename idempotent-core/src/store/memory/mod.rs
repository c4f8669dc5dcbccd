//! Records in the memory of this process.

mod lists;

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    ops::Bound,
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use compact_str::CompactString;
use parking_lot::{Mutex, MutexGuard};
use tokio::time::Instant;

use self::lists::Lists;
use super::{
    Action, Call, Listed, Listing, Record, RecordId, Reply, Revision, Store, StoreError, Stored,
    async_trait, index::due_in,
};
use crate::request::name::Hash;

const DEFAULT_MAX_BYTES: usize = 256 << 20;

/// What a record is charged beyond its own bytes, for its place in the two indexes.
const ENTRY_OVERHEAD: usize = 256;

/// Each call drops at most this many expired records, so none holds the lock for long.
const SWEEP_BATCH: usize = 64;

/// A listing looks at this many records each time that it takes the lock.
const PAGE: usize = 1000;

/// Keeps records in this process, for development, tests and single-process services.
///
/// Clones share their records, and a restart loses them. When it is full it refuses new keys
/// with `store-unavailable`; it never evicts a live record.
#[derive(Clone)]
pub struct MemoryStore(Arc<Mutex<Table>>);

struct Table {
    entries: BTreeMap<Hash, Entry>,
    by_expiry: BTreeSet<(Duration, Hash)>,
    lists: BTreeMap<CompactString, Lists>,
    bytes: usize,
    max_bytes: usize,
    started: Instant,
    skipped: Duration,
    now: Duration,
}

struct Entry {
    prefix: CompactString,
    revision: Revision,
    encoded: Bytes,
    expires: Duration,
}

impl MemoryStore {
    /// A store that takes new keys until it holds 256 MiB.
    pub fn new() -> Self {
        Self::with_max_bytes(DEFAULT_MAX_BYTES)
    }

    /// A store that takes new keys until it holds `max_bytes`. A record counts as its encoded
    /// size plus 256 bytes. Work that already runs can always save its result.
    pub fn with_max_bytes(max_bytes: usize) -> Self {
        Self(Arc::new(Mutex::new(Table {
            entries: BTreeMap::new(),
            by_expiry: BTreeSet::new(),
            lists: BTreeMap::new(),
            bytes: 0,
            max_bytes,
            started: Instant::now(),
            skipped: Duration::ZERO,
            now: Duration::ZERO,
        })))
    }

    fn table(&self) -> MutexGuard<'_, Table> {
        let mut table = self.0.lock();
        table.now = table.started.elapsed().saturating_add(table.skipped);
        for _ in 0..SWEEP_BATCH {
            match table.by_expiry.first().copied() {
                Some((expires, hash)) if expires <= table.now => table.remove(&hash),
                _ => break,
            }
        }
        table
    }

    #[cfg(feature = "testing")]
    pub(crate) fn advance(&self, time: Duration) {
        let mut table = self.0.lock();
        table.skipped = table.skipped.saturating_add(time);
    }
}

impl Table {
    fn live(&self, id: &RecordId) -> Option<&Entry> {
        self.entries.get(&id.hash()).filter(|entry| entry.expires > self.now)
    }

    fn find(&self, id: &RecordId) -> Option<(Bytes, Duration)> {
        self.live(id).map(|entry| (entry.encoded.clone(), entry.expires - self.now))
    }

    /// Whether there is a record, at a revision that `expected` covers if that is given.
    fn covers(&self, id: &RecordId, expected: Option<Revision>) -> bool {
        self.live(id).is_some_and(|entry| expected.is_none_or(|it| it.covers(entry.revision)))
    }

    /// Gives the record that was there instead.
    fn insert(
        &mut self,
        id: &RecordId,
        record: &Record,
        keep: Duration,
    ) -> Result<Option<(Bytes, Duration)>, StoreError> {
        let found = self.find(id);
        if found.is_none() {
            if self.bytes >= self.max_bytes {
                let fix = "the memory store is full: raise its size, shorten the TTL or use Redis";
                return Err(StoreError::unavailable(fix).unapplied());
            }
            self.put(id, record.revision, encode(record), keep);
        }
        Ok(found)
    }

    fn remove(&mut self, hash: &Hash) {
        if let Some(entry) = self.entries.remove(hash) {
            self.by_expiry.remove(&(entry.expires, *hash));
            self.bytes -= entry.encoded.len() + ENTRY_OVERHEAD;
        }
    }

    fn put(&mut self, id: &RecordId, revision: Revision, encoded: Bytes, keep: Duration) {
        self.remove(&id.hash());
        let expires = self.now.saturating_add(keep);
        self.bytes += encoded.len() + ENTRY_OVERHEAD;
        self.by_expiry.insert((expires, id.hash()));
        self.entries
            .insert(id.hash(), Entry { prefix: id.prefix().into(), revision, encoded, expires });
    }
}

fn encode(record: &Record) -> Bytes {
    record.to_bytes().into_boxed_slice().into()
}

/// It comes after the table's lock is given up, since a large body takes a while.
fn decoded(found: Option<(Bytes, Duration)>) -> Result<Reply, StoreError> {
    Ok(Reply::found(found.map(|(bytes, left)| Stored::decode(bytes, left)).transpose()?))
}

#[async_trait]
impl Store for MemoryStore {
    async fn call(&self, call: Call<'_>) -> Result<Reply, StoreError> {
        let id = call.id;
        match call.action {
            Action::Get => {
                let found = self.table().find(id);
                decoded(found)
            }
            Action::Insert(record, keep) => {
                let found = self.table().insert(id, record, keep)?;
                decoded(found)
            }
            Action::Replace(expected, record, keep) => {
                let encoded = encode(record);
                let mut table = self.table();
                let is_covered = table.covers(id, Some(expected));
                if is_covered {
                    table.put(id, record.revision, encoded, keep);
                }
                Ok(Reply::changed(is_covered))
            }
            Action::Delete(expected) => {
                let mut table = self.table();
                let is_covered = table.covers(id, expected);
                if is_covered {
                    table.remove(&id.hash());
                }
                Ok(Reply::changed(is_covered))
            }
            Action::Index(op) => {
                let table = &mut *self.table();
                let lists = table.lists.entry(id.prefix().into()).or_default();
                Ok(Reply::indexed(lists.apply(op, due_in(table.now))))
            }
        }
    }

    async fn ping(&self) -> Result<(), StoreError> {
        drop(self.table());
        Ok(())
    }

    fn list<'a>(&'a self, listing: &'a Listing) -> Listed<'a> {
        listing.pages(Bound::Unbounded, move |after| async move {
            tokio::task::yield_now().await;
            let table = self.table();
            let (mut ids, mut next) = (Vec::new(), None);
            for (hash, entry) in table.entries.range((after, Bound::Unbounded)).take(PAGE) {
                let head = entry.encoded.get(..listing.head_bytes()).unwrap_or(&entry.encoded);
                if entry.prefix == listing.prefix() && listing.wants(head) {
                    ids.push(listing.id_of(*hash));
                }
                next = Some(Bound::Excluded(*hash));
            }
            Ok((ids, next))
        })
    }
}

impl Default for MemoryStore {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for MemoryStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let table = self.0.lock();
        f.debug_struct("MemoryStore")
            .field("records", &table.entries.len())
            .field("bytes", &table.bytes)
            .finish()
    }
}
