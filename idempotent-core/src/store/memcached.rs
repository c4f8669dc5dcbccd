//! Records in Memcached: one item each.
//!
//! Only the meta commands give an item's remaining time, and only the classic ones leave it in
//! place when a write fails. So it reads and deletes with the first, and writes with the second.

use std::{
    fmt,
    io::{self, BufRead, BufReader, Write},
    net::TcpStream,
    sync::Arc,
    time::{Duration, Instant},
};

use memcache::{
    Client, ToMemcacheValue,
    exp::{Meta, MetaClient, MutationStatus},
};
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::{
    Listed, Listing, Record, RecordId, Revision, Store, StoreError, Stored,
    address::{AddressError, unwrapped},
    async_trait, listing,
};
use crate::{record::Glimpse, request::id::Scope};

/// The client blocks, so this bounds threads as well as connections. New work gets only some.
const CALLS_AT_ONCE: u32 = 32;
const NEW_CALLS_AT_ONCE: usize = 24;

/// A blocked thread is given up on after this, whatever the engine's own limit.
const SOCKET_LIMIT: Duration = Duration::from_secs(5);

/// Memcached reads a longer time as a Unix time.
const LONGEST_RELATIVE: u64 = 30 * 24 * 60 * 60;
const CLOCK_TRUSTED_FOR: Duration = Duration::from_secs(10);

const SETTINGS_TRUSTED_FOR: Duration = Duration::from_secs(2);
/// For a server that does not tell its settings.
const SILENCE_TRUSTED_FOR: Duration = Duration::from_secs(30);
/// How long the settings may take, before the server is asked whether it answers at all.
const PATIENCE: Duration = Duration::from_millis(400);

/// Keeps records in one Memcached server, of version 1.6 or later.
///
/// Memcached forgets everything when it restarts, and a key whose record is lost runs again. It
/// must be started with `-M`, unless the service allows eviction. It cannot list its records.
#[derive(Clone)]
pub struct MemcachedStore(Arc<Server>);

struct Server {
    place: String,
    clients: Mutex<Option<Arc<Clients>>>,
    all_calls: Arc<Semaphore>,
    new_calls: Semaphore,
}

struct Clients {
    classic: Client,
    meta: MetaClient,
    place: String,
    /// The server's time, and when it was asked for.
    clock: Mutex<Option<(Instant, u64)>>,
    settings: Mutex<Option<Settings>>,
}

/// What `stats settings` said.
#[derive(Clone, Copy)]
struct Settings {
    evicts: bool,
    trusted_until: Instant,
}

struct Item {
    bytes: Vec<u8>,
    left: Duration,
    cas: u64,
}

/// A value, and its flags.
struct Flagged(Vec<u8>, u32);

impl<W: Write> ToMemcacheValue<W> for &Flagged {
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

impl MemcachedStore {
    /// A store on the server at `memcached://host[:port]`. It connects on first use.
    ///
    /// # Errors
    /// If the address is malformed, names several servers, or has a login.
    pub fn from_url(address: &str) -> Result<Self, AddressError> {
        let invalid = |problem| AddressError::invalid("Memcached", problem);
        let address = unwrapped(address);
        if address.contains('@') {
            return Err(invalid("a login is not supported: keep the server on a private network"));
        }
        if address.contains(',') {
            return Err(invalid(
                "name one server, since a key that moved to another would run again",
            ));
        }
        let url = url::Url::parse(address).ok();
        let url = url
            .filter(|it| matches!(it.scheme(), "memcached" | "memcache") && it.query().is_none());
        let place = url
            .and_then(|url| Some(format!("{}:{}", url.host_str()?, url.port().unwrap_or(11211))));
        Ok(Self(Arc::new(Server {
            place: place.ok_or_else(|| invalid("write memcached://host[:port]"))?,
            clients: Mutex::default(),
            all_calls: Arc::new(Semaphore::new(CALLS_AT_ONCE as usize)),
            new_calls: Semaphore::new(NEW_CALLS_AT_ONCE),
        })))
    }

    async fn call<T: Send + 'static>(
        &self,
        scope: &Scope,
        is_new_work: bool,
        call: impl FnOnce(&Clients) -> Result<T, StoreError> + Send + 'static,
    ) -> Result<T, StoreError> {
        let turn = async {
            let new = if is_new_work { self.0.new_calls.acquire().await.ok() } else { None };
            (new, self.0.all_calls.clone().acquire_owned().await)
        };
        let turn = tokio::time::timeout(scope.time_to_send(), turn).await;
        let (_new, any) =
            turn.map_err(|_| StoreError::unavailable("Memcached is not taking calls").unapplied())?;
        let server = self.0.clone();
        let blocking = tokio::task::spawn_blocking(move || {
            let _turn = any;
            let clients = server.clients().map_err(StoreError::unapplied)?;
            call(&clients).inspect_err(|error| {
                // It may come back with other flags.
                if let Some(mut settings) = clients.settings.try_lock().filter(|_| error.is_outage)
                {
                    *settings = None;
                }
            })
        });
        blocking.await.map_err(StoreError::unavailable)?
    }
}

impl Server {
    fn clients(&self) -> Result<Arc<Clients>, StoreError> {
        if let Some(clients) = self.clients.lock().clone() {
            return Ok(clients);
        }
        let settings = Mutex::new(Some(Settings::of(&self.place)?));
        let limit = Some(SOCKET_LIMIT);
        let meta = MetaClient::builder()
            .max_idle(CALLS_AT_ONCE as usize)
            .connect_timeout(limit)
            .io_timeout(limit);
        let url = format!(
            "memcache://{}?protocol=ascii&tcp_nodelay=true&timeout={}",
            self.place,
            SOCKET_LIMIT.as_secs()
        );
        let classic = Client::builder()
            .add_server(url)
            .map_err(failed)?
            .with_connection_timeout(SOCKET_LIMIT);
        let classic = classic
            .with_max_pool_size(CALLS_AT_ONCE)
            .with_min_idle_conns(1)
            .build()
            .map_err(failed)?;
        let meta = meta.connect(self.place.as_str()).map_err(failed)?;
        let (place, clock) = (self.place.clone(), Mutex::default());
        let clients = Clients { classic, meta, place, clock, settings };
        Ok(self.clients.lock().get_or_insert(Arc::new(clients)).clone())
    }
}

impl Settings {
    fn of(place: &str) -> Result<Self, StoreError> {
        let ask = || stats(place, "stats settings", PATIENCE);
        // Silence is an answer only from a server that answers something else meanwhile.
        let lines = ask().or_else(|_| {
            stats(place, "version", SOCKET_LIMIT).map(|_| ask().unwrap_or_default())
        })?;
        let has = |line: &str| lines.iter().any(|it| it == line);
        if has("STAT cas_enabled no") {
            return Err(no_cas());
        }
        let trusted = if lines.is_empty() { SILENCE_TRUSTED_FOR } else { SETTINGS_TRUSTED_FOR };
        Ok(Self { evicts: has("STAT evictions on"), trusted_until: Instant::now() + trusted })
    }
}

/// The client has no call for `stats settings`, and leaves the reply to `stats` half read.
fn stats(place: &str, command: &str, limit: Duration) -> Result<Vec<String>, StoreError> {
    let ask = || {
        let mut stream = TcpStream::connect(place)?;
        stream.set_read_timeout(Some(limit))?;
        stream.write_all(format!("{command}\r\n").as_bytes())?;
        let is_stat =
            |line: &io::Result<String>| line.as_ref().map_or(true, |it| it.starts_with("STAT"));
        BufReader::new(stream).lines().take_while(is_stat).take(1000).collect::<io::Result<_>>()
    };
    ask().map_err(|error| failed(error).unapplied())
}

fn failed(error: impl fmt::Display) -> StoreError {
    StoreError::unavailable(format!("Memcached: {error}"))
}

fn no_cas() -> StoreError {
    StoreError::misconfigured("Memcached has compare-and-swap turned off: start it without -C")
}

fn name_of(id: &RecordId) -> Result<String, StoreError> {
    let fits = id.prefix().len() <= 200 && id.prefix().bytes().all(|byte| byte.is_ascii_graphic());
    let fix = "on Memcached, use a prefix of at most 200 ASCII characters, without spaces";
    fits.then(|| id.name()).ok_or_else(|| StoreError::misconfigured(fix))
}

/// Whether the write must be refused by a server that may evict.
fn needs_keeping(id: &RecordId, record: &Record, keep: Duration) -> bool {
    record.starts_work(keep) && !id.scope().allows_eviction
}

impl Clients {
    /// Fails if the server may evict. Claims that arrive together share one question.
    fn check_eviction(&self) -> Result<(), StoreError> {
        let known = self.settings.try_lock_for(SOCKET_LIMIT);
        let mut known =
            known.ok_or_else(|| failed("it is slow to tell its settings").unapplied())?;
        let settings = match known.filter(|it| Instant::now() < it.trusted_until) {
            Some(settings) => settings,
            None => *known.insert(Settings::of(&self.place)?),
        };
        match settings.evicts {
            true => Err(StoreError::evicting("Memcached", "start it with -M")),
            false => Ok(()),
        }
    }

    fn read(&self, name: &str) -> Result<Option<Item>, StoreError> {
        let found = self.meta.get(name).meta(Meta::default().cas().ttl()).send().map_err(failed)?;
        let Some(bytes) = found.value else { return Ok(None) };
        let cas = found.item.cas.filter(|&cas| cas != 0).ok_or_else(no_cas)?;
        let left = found.item.ttl.and_then(|seconds| seconds.try_into().ok()).unwrap_or(0);
        let left = Duration::from_secs(left + u64::from(found.client_flags.unwrap_or(0)));
        Ok(Some(Item { bytes, left, cas }))
    }

    /// Expiry is in whole seconds, and may come one early, which must not end a lease.
    fn expiry(&self, keep: Duration) -> Result<u64, StoreError> {
        let mut seconds = keep.as_secs().saturating_add(1 + u64::from(keep.subsec_nanos() > 0));
        if seconds > LONGEST_RELATIVE {
            seconds = seconds.saturating_add(self.latest_time()?);
        }
        Ok(seconds)
    }

    /// A Unix time that the server's clock has not passed.
    fn latest_time(&self) -> Result<u64, StoreError> {
        let known = self.clock.lock().filter(|(asked, _)| asked.elapsed() < CLOCK_TRUSTED_FOR);
        let (asked, time) = match known {
            Some(known) => known,
            None => {
                let (asked, stats) = (Instant::now(), stats(&self.place, "stats", SOCKET_LIMIT)?);
                let time = stats.iter().find_map(|it| it.strip_prefix("STAT time ")?.parse().ok());
                *self.clock.lock().insert((asked, time.ok_or_else(|| failed("it tells no time"))?))
            }
        };
        Ok(time.saturating_add(asked.elapsed().as_secs() + 1))
    }

    /// Writes over the item with this CAS token, or else only where there is none.
    fn write(
        &self,
        name: &str,
        record: &Record,
        keep: Duration,
        cas: Option<u64>,
    ) -> Result<bool, StoreError> {
        // No expiry can lie past January 2038. The rest goes in the flags, or a lease would be lost.
        let wanted = self.expiry(keep)?;
        let expiry = wanted.min(i32::MAX as u64) as u32;
        let value =
            Flagged(record.to_bytes(), (wanted - u64::from(expiry)).try_into().unwrap_or(u32::MAX));
        let written = match cas {
            Some(cas) => self.classic.cas(name, &value, expiry, cas),
            None => self.classic.add(name, &value, expiry).map(|()| true),
        };
        written.map_err(|error| match error.to_string().contains("too large") {
            true => StoreError::too_large("a record does not fit in a Memcached item: raise -I"),
            false => failed(error),
        })
    }

    /// Changes the item for as long as it is one that `expected` covers.
    fn swap(
        &self,
        name: &str,
        expected: Option<Revision>,
        change: impl Fn(u64) -> Result<bool, StoreError>,
    ) -> Result<bool, StoreError> {
        let is_covered = |item: &Item| {
            expected.is_none_or(|it| {
                Glimpse::revision_of(&item.bytes).is_some_and(|found| it.covers(found))
            })
        };
        while let Some(item) = self.read(name)?.filter(is_covered) {
            if change(item.cas)? {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

#[async_trait]
impl Store for MemcachedStore {
    async fn get(&self, id: &RecordId) -> Result<Option<Stored>, StoreError> {
        let name = name_of(id)?;
        let item = self.call(id.scope(), true, move |clients| clients.read(&name)).await?;
        item.map(|item| Stored::decode(item.bytes, item.left)).transpose()
    }

    async fn insert(
        &self,
        id: &RecordId,
        record: &Record,
        keep: Duration,
    ) -> Result<Option<Stored>, StoreError> {
        let (name, new) = (name_of(id)?, record.clone());
        let checks = needs_keeping(id, record, keep);
        let insert = move |clients: &Clients| {
            if let Some(item) = clients.read(&name).map_err(StoreError::unapplied)? {
                return Ok(Some(item));
            }
            if checks {
                clients.check_eviction()?;
            }
            // The client does not say whether its `add` wrote.
            clients.write(&name, &new, keep, None)?;
            let item = clients.read(&name)?.ok_or_else(|| failed("it lost a record at once"))?;
            Ok(Some(item).filter(|item| Glimpse::revision_of(&item.bytes) != Some(new.revision)))
        };
        let item = self.call(id.scope(), true, insert).await?;
        item.map(|item| Stored::decode(item.bytes, item.left)).transpose()
    }

    async fn replace(
        &self,
        id: &RecordId,
        expected: Revision,
        record: &Record,
        keep: Duration,
    ) -> Result<bool, StoreError> {
        let (name, new) = (name_of(id)?, record.clone());
        let is_new_work = new.revision.token != expected.token;
        let checks = needs_keeping(id, record, keep);
        let replace = move |clients: &Clients| {
            if checks {
                clients.check_eviction()?;
            }
            clients.swap(&name, Some(expected), |cas| clients.write(&name, &new, keep, Some(cas)))
        };
        self.call(id.scope(), is_new_work, replace).await
    }

    async fn delete(&self, id: &RecordId, expected: Option<Revision>) -> Result<bool, StoreError> {
        let name = name_of(id)?;
        let delete = move |clients: &Clients| {
            clients.swap(&name, expected, |cas| {
                let deleted = clients.meta.delete(&name).compare_cas(cas).send().map_err(failed)?;
                Ok(deleted.status == MutationStatus::Applied)
            })
        };
        self.call(id.scope(), false, delete).await
    }

    async fn ping(&self) -> Result<(), StoreError> {
        self.call(&Scope::new(""), true, |clients| clients.meta.noop().map_err(failed)).await
    }

    fn list<'a>(&'a self, _: &'a Listing) -> Listed<'a> {
        listing::cannot("Memcached cannot list its records: look each key up with `status`")
    }
}

impl fmt::Debug for MemcachedStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemcachedStore").finish_non_exhaustive()
    }
}
