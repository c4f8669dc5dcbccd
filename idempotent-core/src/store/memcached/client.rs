//! The calls on a record, which block.
//!
//! Only the meta commands give an item's remaining time, and only the classic ones leave it in
//! place when a write fails. So it reads and deletes with the first, and writes with the second.

use std::{io, net::TcpStream, sync::Arc, time::Duration};

use memcache::{
    ToMemcacheValue,
    exp::{Meta, MetaClient, MutationStatus},
};

use super::{
    SOCKET_LIMIT, failed,
    stats::{Stats, no_cas},
};
use crate::{
    record::Glimpse,
    store::{Purpose, Record, Reply, Revision, StoreError, Stored, error::Fault, names::Tie},
};

/// Memcached reads a longer time as a Unix time.
const LONGEST_RELATIVE: u64 = 30 * 24 * 60 * 60;

/// Far more races than one insert can lose in a row.
const MOST_ADDS: usize = 64;

pub(super) struct Client {
    classic: memcache::Client,
    meta: MetaClient,
    pub stats: Stats,
    pub tie: Option<Arc<Tie>>,
}

pub(super) struct Write {
    pub record: Record,
    pub keep: Duration,
    pub purpose: Purpose,
    pub needs_keeping: bool,
}

struct Item {
    bytes: Vec<u8>,
    left: Duration,
    cas: u64,
}

/// A value, and its flags.
struct Flagged(Vec<u8>, u32);

impl<W: io::Write> ToMemcacheValue<W> for &Flagged {
    fn get_flags(&self) -> u32 {
        self.1
    }

    fn get_length(&self) -> usize {
        self.0.len()
    }

    fn write_to(&self, stream: &mut W) -> io::Result<()> {
        stream.write_all(&self.0)
    }
}

impl Client {
    /// All its connections go to one of the name's addresses, since another may be another server.
    pub fn connect(named: &str, most: u32) -> Result<Self, StoreError> {
        let place = TcpStream::connect(named).and_then(|it| it.peer_addr()).map_err(failed)?;
        let tie = named.rsplit_once(':').and_then(|(name, _)| Tie::of(name, place.ip()));
        let address = &*place.to_string();
        let (stats, limit, seconds) =
            (Stats::of(address)?, Some(SOCKET_LIMIT), SOCKET_LIMIT.as_secs());
        let url = format!("memcache://{address}?protocol=ascii&tcp_nodelay=true&timeout={seconds}");
        let classic = memcache::Client::builder().add_server(url).map_err(failed)?;
        let classic = classic.with_connection_timeout(SOCKET_LIMIT).with_max_pool_size(most);
        let classic = classic.with_min_idle_conns(1).build().map_err(failed)?;
        if classic.version().is_ok_and(|all| all.iter().any(|(_, version)| is_too_old(version))) {
            return Err(StoreError::misconfigured("Memcached is too old: use 1.6.10 or later"));
        }
        let meta = MetaClient::builder().max_idle(most as usize).connect_timeout(limit);
        let meta = meta.io_timeout(limit).connect(address).map_err(failed)?;
        Ok(Self { classic, meta, stats, tie })
    }

    pub fn ping(&self) -> Result<(), StoreError> {
        self.meta.noop().map_err(failed)
    }

    pub fn get(&self, name: &str) -> Result<Reply, StoreError> {
        reply(self.read(name)?)
    }

    pub fn insert(&self, name: &str, new: &Write) -> Result<Reply, StoreError> {
        if let Some(item) = self.read(name).map_err(StoreError::unapplied)? {
            return reply(Some(item));
        }
        let is_others = |it: &Item| Glimpse::revision_of(&it.bytes) != Some(new.record.revision);
        for _ in 0..MOST_ADDS {
            // The client does not say whether its `add` wrote.
            self.write(name, new, None)?;
            // With no item now, the `add` lost to a record that has been deleted since.
            if let Some(item) = self.read(name)? {
                return reply(Some(item).filter(is_others));
            }
        }
        Err(failed("it loses each record at once"))
    }

    pub fn replace(&self, name: &str, old: Revision, new: &Write) -> Result<Reply, StoreError> {
        self.swap(name, Some(old), |cas| self.write(name, new, Some(cas)))
    }

    pub fn delete(&self, name: &str, expected: Option<Revision>) -> Result<Reply, StoreError> {
        self.swap(name, expected, |cas| {
            let deleted = self.meta.delete(name).compare_cas(cas).send().map_err(failed)?;
            Ok(deleted.status == MutationStatus::Applied)
        })
    }

    fn read(&self, name: &str) -> Result<Option<Item>, StoreError> {
        let found = self.meta.get(name).meta(Meta::default().cas().ttl()).send().map_err(failed)?;
        let Some(bytes) = found.value else { return Ok(None) };
        let cas = found.item.cas.filter(|&cas| cas != 0).ok_or_else(no_cas)?;
        let left = found.item.ttl.and_then(|seconds| seconds.try_into().ok()).unwrap_or(0);
        let left = Duration::from_secs(left + u64::from(found.client_flags.unwrap_or(0)));
        Ok(Some(Item { bytes, left, cas }))
    }

    /// The server's clock is in whole seconds, and is set by a timer that drifts. So it can be two
    /// seconds behind at a write and then catch up, which must not end a lease early.
    fn expiry(&self, keep: Duration) -> Result<u64, StoreError> {
        let mut seconds = keep.as_secs().saturating_add(2 + u64::from(keep.subsec_nanos() > 0));
        if seconds > LONGEST_RELATIVE {
            seconds = seconds.saturating_add(self.stats.latest_time()?);
        }
        Ok(seconds)
    }

    /// Writes over the item with this CAS token, or else only where there is none.
    fn write(&self, name: &str, new: &Write, cas: Option<u64>) -> Result<bool, StoreError> {
        if new.needs_keeping {
            self.stats.check_eviction()?;
        }
        // No expiry can lie past January 2038. The rest goes in the flags, or a lease would be lost.
        let wanted = self.expiry(new.keep)?;
        let expiry = wanted.min(i32::MAX as u64) as u32;
        let rest = (wanted - u64::from(expiry)).try_into().unwrap_or(u32::MAX);
        let value = Flagged(new.record.to_bytes(), rest);
        let written = match cas {
            Some(cas) => self.classic.cas(name, &value, expiry, cas),
            None => self.classic.add(name, &value, expiry).map(|()| true),
        };
        written.map_err(|error| error.to_string().to_lowercase()).or_else(|cause| {
            if cause.contains("too large") {
                return Err(StoreError::too_large(
                    "a record does not fit in an item: raise Memcached's -I",
                ));
            } else if !cause.contains("out of memory") {
                return Err(failed(cause));
            }
            // Marking an item as stale, which no reader minds, moves its expiry and needs no room.
            if let Some(cas) = cas.filter(|_| new.purpose == Purpose::Renewal) {
                let extend = self.meta.delete(name).compare_cas(cas).invalidate();
                extend.stale_for_raw(expiry).send().map_err(failed)?;
            }
            // Room is kept by size, so there may be some for a result without its body.
            let mut error = failed(cause).unapplied();
            if new.purpose == Purpose::Save {
                error.fault = Fault::NoRoomOfThisSize;
            }
            Err(error)
        })
    }

    /// Changes the item for as long as it is one that `expected` covers.
    fn swap(
        &self,
        name: &str,
        expected: Option<Revision>,
        change: impl Fn(u64) -> Result<bool, StoreError>,
    ) -> Result<Reply, StoreError> {
        let is_covered = |item: &Item| {
            expected.is_none_or(|it| {
                Glimpse::revision_of(&item.bytes).is_some_and(|found| it.covers(found))
            })
        };
        while let Some(item) = self.read(name)?.filter(is_covered) {
            if change(item.cas)? {
                return Ok(Reply::changed(true));
            }
        }
        Ok(Reply::changed(false))
    }
}

fn reply(found: Option<Item>) -> Result<Reply, StoreError> {
    found.map(|item| Stored::decode(item.bytes, item.left)).transpose().map(Reply::found)
}

/// The meta commands had other replies before. A proxy's version is no number, and passes.
fn is_too_old(version: &str) -> bool {
    let numbers = version.split(['.', ' ', '-']).take(3).map(str::parse::<u32>);
    numbers.collect::<Result<Vec<_>, _>>().is_ok_and(|it| it.len() == 3 && it < vec![1, 6, 10])
}

#[cfg(test)]
mod tests {
    #[test]
    fn versions_compare_as_numbers() {
        let all = ["1.5.22 Ubuntu", "1.6.9", "1.6.10", "1.6.38", "1.10.0", "mcrouter 41.0"];
        assert_eq!(all.map(super::is_too_old), [true, true, false, false, false, false]);
    }
}
