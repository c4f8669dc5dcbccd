//! libpq's two forms, and what each of its keywords does.

use std::time::Duration;

use percent_encoding::percent_decode_str;

use super::{Fault, Wanted, host_and_port, invalid, is_among};
use crate::store::address::AddressError;

/// They change neither the server nor how well the connection is protected. The last two are marks
/// that Supabase puts in its URLs.
const IGNORED: &str = "client_encoding gssdelegation gsslib keepalives krbsrvname \
    load_balance_hosts max_protocol_version min_protocol_version ssl_max_protocol_version \
    sslcompression sslkeylogfile sslnegotiation sslsni pgbouncer supa";

const UNSUPPORTED: &str = "oauth_client_id oauth_client_secret oauth_issuer oauth_scope \
    replication require_auth requirepeer scram_client_key scram_server_key service servicefile";

/// `postgres://[user[:password]@][host][:port][/database][?name=value&...]`
pub(super) fn url(text: &str) -> Result<Wanted, AddressError> {
    let malformed = || {
        invalid(
            "write a URL as postgres://user:password@host:port/database, \
             with special characters in the password percent-encoded",
        )
    };
    let decoded = |text: &str| {
        percent_decode_str(text).decode_utf8().map(String::from).map_err(|_| malformed())
    };
    let (_, rest) = text.split_once("://").unwrap_or_default();
    let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
    let (authority, database) = rest.split_once('/').unwrap_or((rest, ""));
    let (login, place) = authority.rsplit_once('@').unwrap_or(("", authority));
    let (user, password) = login.split_once(':').unwrap_or((login, ""));
    let (host, port) = host_and_port(place);
    // A `/` or a `?` in a password makes its start look like a port.
    let is_cut = login.is_empty() && place.contains(':') && database.contains('@');
    if is_cut || !port.is_empty() && port.parse::<u16>().is_err() {
        return Err(malformed());
    }

    let mut wanted = Wanted::default();
    let parts = [user, password, host, port, database];
    for (name, value) in ["user", "password", "host", "port", "dbname"].into_iter().zip(parts) {
        wanted.set(name, &decoded(value)?).map_err(|fault| fault.about(name, false))?;
    }
    let mut follows_password = login.is_empty() && !port.is_empty() && query.contains('@');
    for parameter in query.split('&').filter(|it| !it.is_empty()) {
        let (name, value) = parameter.split_once('=').ok_or_else(malformed)?;
        let name = decoded(name)?;
        // Most encoders of a query write a space as `+`, which to libpq is a `+`.
        let has_spaces = is_among("options application_name", &name) && !value.contains("%20");
        let value = decoded(&if has_spaces { value.replace('+', " ") } else { value.into() })?;
        wanted.set(&name, &value).map_err(|fault| fault.about(&name, follows_password))?;
        follows_password = is_password(&name);
    }
    Ok(wanted)
}

/// `host=db user=shop password='a secret'`
pub(super) fn keywords(mut text: &str) -> Result<Wanted, AddressError> {
    let (mut wanted, mut follows_password) = (Wanted::default(), false);
    while !text.trim().is_empty() {
        let (name, value, rest) = next_setting(text).ok_or_else(|| {
            invalid("write name=value between spaces, and quote a value that holds one")
        })?;
        wanted.set(name, &value).map_err(|fault| fault.about(name, follows_password))?;
        (text, follows_password) = (rest, is_password(name));
    }
    Ok(wanted)
}

fn is_password(name: &str) -> bool {
    name.to_ascii_lowercase().ends_with("password")
}

/// Splits off the first setting. A value may be in single quotes, and `\` escapes a character.
fn next_setting(text: &str) -> Option<(&str, String, &str)> {
    let (name, rest) = text.split_once('=')?;
    let name = Some(name.trim()).filter(|name| !name.contains(char::is_whitespace))?;
    let quoted = rest.trim_start().strip_prefix('\'');
    let (mut letters, mut value) = (quoted.unwrap_or(rest.trim_start()).chars(), String::new());
    loop {
        match (letters.next(), quoted) {
            (Some('\\'), _) => value.extend(letters.next()),
            (None, Some(_)) => return None,
            (Some('\''), Some(_)) | (None, None) => break,
            (Some(letter), None) if letter.is_whitespace() => break,
            (Some(letter), _) => value.push(letter),
        }
    }
    Some((name, value, letters.as_str()))
}

pub(super) fn number(value: &str) -> Result<u32, Fault> {
    value.parse().map_err(|_| Fault::MustBe("a whole number"))
}

/// `None` for 0, which is no limit.
pub(super) fn seconds(value: &str) -> Result<Option<Duration>, Fault> {
    number(value).map(|it| (it > 0).then(|| Duration::from_secs(it.into())))
}

impl Wanted {
    /// Takes one of libpq's keywords, or one that sqlx adds. An empty value is none.
    pub(super) fn set(&mut self, name: &str, value: &str) -> Result<(), Fault> {
        let (name, lower) = (name.to_ascii_lowercase(), value.to_ascii_lowercase());
        if !value.is_empty() {
            self.given.insert(name.clone());
        }
        let must = |is: bool, what| if is { Ok(()) } else { Err(Fault::MustBe(what)) };
        let session = match &*name {
            "keepalives_idle" => Some("tcp_keepalives_idle"),
            "keepalives_interval" => Some("tcp_keepalives_interval"),
            "keepalives_count" => Some("tcp_keepalives_count"),
            "tcp_user_timeout" => Some("tcp_user_timeout"),
            _ => None,
        };
        match &*name {
            "host" | "hostaddr" | "port" if value.contains(',') => {
                return Err(Fault::MustBe("one host: the primary"));
            }
            "port" if !value.is_empty() => must(value.parse::<u16>().is_ok(), "a port number")?,
            "hostaddr" => must(value.parse::<std::net::IpAddr>().is_ok(), "an IP address")?,
            "statement-cache-capacity" => _ = number(value)?,
            other if is_among("host port user password dbname application_name options", other) => {
            }
            other if other.starts_with("options[") => {}
            other => {
                let Some(setting) = session else {
                    return self.set_for_client(other, value, &lower);
                };
                number(value)?;
                self.session.insert(setting, value.into());
                return Ok(());
            }
        }
        if !value.is_empty() {
            self.server.insert(name, value.to_owned());
        }
        Ok(())
    }

    /// For a keyword that sqlx does not read, or reads in another way.
    fn set_for_client(&mut self, name: &str, value: &str, lower: &str) -> Result<(), Fault> {
        match name {
            "connect_timeout" => {
                let limit = seconds(value)?.unwrap_or(self.pool.get_acquire_timeout());
                self.pool = self.pool.clone().acquire_timeout(limit);
            }
            "fallback_application_name" => {
                self.server.entry("application_name".into()).or_insert(value.into());
            }
            "target_session_attrs" if is_among("standby read-only readonly", lower) => {
                return Err(Fault::MustBe("one that allows a primary"));
            }
            "passfile" => return Err(Fault::Unsupported("name the file in PGPASSFILE")),
            _ if is_among(UNSUPPORTED, name) => return Err(Fault::Unsupported("remove it")),
            _ if is_among(IGNORED, name) || name == "target_session_attrs" => {}
            _ => return self.tls.set(name, value),
        }
        Ok(())
    }
}
