//! Reads a PostgreSQL address as libpq or Npgsql does. Each setting has its effect, is harmless to
//! ignore, or is an error that names it.

mod environment;
mod libpq;
mod npgsql;
#[cfg(all(unix, feature = "tls"))]
mod relay;
mod tls;

use std::{
    collections::{BTreeMap, BTreeSet},
    env,
    fmt::Display,
    sync::Arc,
};

use sqlx::{
    ConnectOptions, PgConnection, PgPool,
    postgres::{PgConnectOptions, PgPoolOptions},
};
use sqlx_core::Url;

use crate::store::address::{AddressError, is_libpq, scheme};

/// What an address asks for.
#[derive(Default)]
struct Wanted {
    pool: PgPoolOptions,
    /// The parameters that sqlx reads from a URL as libpq does.
    server: BTreeMap<String, String>,
    /// The server's settings for each connection.
    session: BTreeMap<&'static str, String>,
    tls: tls::Wanted,
    /// The keywords that have a value, which the environment then leaves alone.
    given: BTreeSet<String>,
}

/// Who speaks TLS to a server whose certificate is not to be verified.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Handshake {
    BySqlx,
    ByRelay,
}

/// Why one setting cannot be used.
enum Fault {
    Unknown,
    MustBe(&'static str),
    /// With what to do instead.
    Unsupported(&'static str),
}

impl Fault {
    /// An unknown name after a password may be its tail, so it is not shown.
    fn about(self, name: &str, follows_password: bool) -> AddressError {
        match self {
            Self::Unknown if follows_password => invalid(
                "the setting after the password is unknown: remove it, \
                 or quote the password, which in a URL must be percent-encoded",
            ),
            Self::Unknown => Self::Unsupported("remove it").about(name, false),
            Self::MustBe(what) => invalid(format_args!("`{name}` must be {what}")),
            Self::Unsupported(fix) => invalid(format_args!("`{name}` is not supported: {fix}")),
        }
    }
}

fn invalid(problem: impl Display) -> AddressError {
    AddressError::invalid("PostgreSQL", problem)
}

fn is_among(words: &str, word: &str) -> bool {
    words.split(' ').any(|known| known == word)
}

/// Splits `host:port`, where the host may be an IPv6 address. The port is empty if there is none.
fn host_and_port(place: &str) -> (&str, &str) {
    let split =
        place.rsplit_once(':').filter(|(host, _)| !host.contains(':') || host.ends_with(']'));
    let (host, port) = split.filter(|_| !place.contains(['/', ','])).unwrap_or((place, ""));
    (host.trim_matches(['[', ']']), port)
}

/// What each connection needs once it is open.
pub(crate) struct Session {
    settings: BTreeMap<&'static str, String>,
    /// It ends with the last pool that connects through it.
    _relay: Option<tls::Relay>,
}

impl Session {
    /// sqlx would override a time zone in the options, and a pooler would refuse the rest there.
    pub async fn start(&self, connection: &mut PgConnection) -> Result<(), sqlx::Error> {
        for (name, value) in &self.settings {
            let set = sqlx::query("SELECT set_config($1, $2, false)").bind(name).bind(value);
            set.execute(&mut *connection).await?;
        }
        Ok(())
    }
}

pub(crate) fn pool(
    address: &str,
    handshake: Handshake,
) -> Result<(PgPool, Arc<Session>), AddressError> {
    let mut wanted = match scheme(address) {
        Some(_) => libpq::url(address)?,
        // A host by itself is in both forms, and only Npgsql's may have a port in it.
        None if is_libpq(address) && address.contains(char::is_whitespace) => {
            libpq::keywords(address)?
        }
        None if address.starts_with("dbname=") => libpq::keywords(address)?,
        None => npgsql::connection_string(address)?,
    };
    environment::fill_in(&mut wanted)?;
    let Wanted { pool, mut server, mut session, tls, .. } = wanted;
    let number = server.get("hostaddr").cloned().or(env::var("PGHOSTADDR").ok());
    if let Some(number) = &number {
        server.entry("host".into()).or_insert(number.clone());
    }
    let url = Url::parse_with_params("postgres://", server).map_err(invalid)?;
    let server = PgConnectOptions::from_url(&url).map_err(invalid)?;
    if let Some(zone) = server.get_options().and_then(time_zone).or(env::var("PGTZ").ok()) {
        session.entry("timezone").or_insert(zone);
    }
    let (server, _relay) = tls.apply(server, number, handshake)?;
    let session = Arc::new(Session { settings: session, _relay });
    let shared = session.clone();
    // The store itself tests a connection that has been idle, and replaces one that is broken.
    let pool = pool.test_before_acquire(false).after_connect(move |connection, _| {
        let session = shared.clone();
        Box::pin(async move { session.start(connection).await })
    });
    // pgbouncer refuses this setting, and from PostgreSQL 12 floats are exact without it.
    Ok((pool.connect_lazy_with(server.extra_float_digits(None)), session))
}

/// The last time zone among the server's options: `-c name=value`, `-cname=value`, `--name=value`.
fn time_zone(options: &str) -> Option<String> {
    let settings = options.split_whitespace().filter_map(|word| word.split_once('='));
    let mut zones = settings
        .filter(|(name, _)| is_among("timezone -ctimezone --timezone", &name.to_ascii_lowercase()));
    zones.next_back().map(|(_, zone)| zone.to_owned())
}
