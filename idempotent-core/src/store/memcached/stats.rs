//! What a server says of itself: its settings and its clock.

use std::{
    io::{self, BufRead, BufReader, Write},
    net::TcpStream,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use super::{SOCKET_LIMIT, failed};
use crate::store::StoreError;

const CLOCK_TRUSTED_FOR: Duration = Duration::from_secs(10);
const SETTINGS_TRUSTED_FOR: Duration = Duration::from_secs(2);
/// For a server that does not tell its settings.
const SILENCE_TRUSTED_FOR: Duration = Duration::from_secs(30);
/// How long the settings may take, before the server is asked whether it answers at all.
const PATIENCE: Duration = Duration::from_millis(400);

pub(super) struct Stats {
    address: String,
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

impl Stats {
    pub fn of(address: &str) -> Result<Self, StoreError> {
        let settings = Mutex::new(Some(Settings::of(address)?));
        Ok(Self { address: address.to_owned(), clock: Mutex::default(), settings })
    }

    /// A server that was down may come back with other flags.
    pub fn doubt_after(&self, error: &StoreError) {
        self.settings.try_lock().filter(|_| error.is_outage()).and_then(|mut known| known.take());
    }

    /// Fails if the server may evict. Claims that arrive together share one question.
    pub fn check_eviction(&self) -> Result<(), StoreError> {
        let known = self.settings.try_lock_for(SOCKET_LIMIT);
        let mut known =
            known.ok_or_else(|| failed("it is slow to tell its settings").unapplied())?;
        let settings = match known.filter(|it| Instant::now() < it.trusted_until) {
            Some(settings) => settings,
            None => *known.insert(Settings::of(&self.address)?),
        };
        match settings.evicts {
            true => Err(StoreError::evicting("Memcached", "start it with -M")),
            false => Ok(()),
        }
    }

    /// A Unix time that the server's clock has not passed.
    pub fn latest_time(&self) -> Result<u64, StoreError> {
        let known = self.clock.lock().filter(|(asked, _)| asked.elapsed() < CLOCK_TRUSTED_FOR);
        let (asked, time) = match known {
            Some(known) => known,
            None => {
                let (asked, stats) = (Instant::now(), stats(&self.address, "stats", SOCKET_LIMIT)?);
                let time = stats.iter().find_map(|it| it.strip_prefix("STAT time ")?.parse().ok());
                *self.clock.lock().insert((asked, time.ok_or_else(|| failed("it tells no time"))?))
            }
        };
        Ok(time.saturating_add(asked.elapsed().as_secs() + 1))
    }
}

impl Settings {
    fn of(address: &str) -> Result<Self, StoreError> {
        let ask = || stats(address, "stats settings", PATIENCE);
        // Silence is an answer only from a server that answers something else meanwhile.
        let lines = ask().or_else(|_| {
            stats(address, "version", SOCKET_LIMIT).map(|_| ask().unwrap_or_default())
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
fn stats(address: &str, command: &str, limit: Duration) -> Result<Vec<String>, StoreError> {
    let ask = || {
        let mut stream = TcpStream::connect(address)?;
        stream.set_read_timeout(Some(limit))?;
        stream.write_all(format!("{command}\r\n").as_bytes())?;
        let is_stat =
            |line: &io::Result<String>| line.as_ref().map_or(true, |it| it.starts_with("STAT"));
        BufReader::new(stream).lines().take_while(is_stat).take(1000).collect::<io::Result<_>>()
    };
    ask().map_err(|error| failed(error).unapplied())
}

pub(super) fn no_cas() -> StoreError {
    StoreError::misconfigured("Memcached has compare-and-swap turned off: start it without -C")
}
