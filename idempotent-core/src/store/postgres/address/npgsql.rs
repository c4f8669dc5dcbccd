//! Npgsql's connection string, in the terms of libpq's keywords.

use super::{
    Fault, Wanted, host_and_port, invalid, is_among,
    libpq::{number, seconds},
};
use crate::store::address::{AddressError, flag};

/// Settings that tune the .NET client, and change neither the server nor how it is reached. Like
/// all names here, they are in lower case and without spaces.
const IGNORED: &str = "arraynullabilitymode autoprepareminusages cancellationtimeout \
    clientencoding commandtimeout connectionpruninginterval convertinfinitydatetime encoding \
    enlist entityadmindatabase entitytemplatedatabase hostrecheckseconds includeerrordetail \
    includeerrordetails includefailedbatchedcommand includerealm internalcommandtimeout \
    kerberosservicename krbsrvname loadbalancehosts loadtablecomposites logparameters \
    maxautoprepare multiplexing noresetonclose persistsecurityinfo pooling readbuffersize \
    servercompatibilitymode socketreceivebuffersize socketsendbuffersize sslnegotiation \
    tcpkeepalive writebuffersize writecoalescingbufferthresholdbytes";

fn keyword_for(name: &str) -> Option<&str> {
    Some(match name {
        "username" | "userid" | "uid" => "user",
        "pwd" | "psw" => "password",
        "database" | "db" => "dbname",
        "applicationname" => "application_name",
        "searchpath" => "options[search_path]",
        "timeout" => "connect_timeout",
        "keepalive" | "tcpkeepalivetime" => "keepalives_idle",
        "tcpkeepaliveinterval" => "keepalives_interval",
        "targetsessionattributes" => "target_session_attrs",
        "rootcertificate" => "sslrootcert",
        "sslcertificate" => "sslcert",
        "channelbinding" => "channel_binding",
        "gssencryptionmode" => "gssencmode",
        "port" | "user" | "password" | "options" | "passfile" => name,
        "ssl" | "sslmode" | "sslkey" | "sslpassword" => name,
        _ => return None,
    })
}

/// Splits off the first setting. A value may be in quotes of either kind, which it doubles.
fn next_setting(text: &str) -> Option<(&str, String, &str)> {
    let (name, rest) = text.split_once('=').filter(|(name, _)| !name.contains(';'))?;
    let mut rest = rest.trim_start();
    let Some(quote) = rest.chars().next().filter(|first| matches!(first, '"' | '\'')) else {
        let (value, rest) = rest.split_once(';').unwrap_or((rest, ""));
        return Some((name.trim(), value.trim_end().to_owned(), rest));
    };
    let mut pieces = Vec::new();
    while let Some(inside) = rest.strip_prefix(quote) {
        let piece;
        (piece, rest) = inside.split_once(quote)?;
        pieces.push(piece);
    }
    let is_at_end = rest.trim_start().chars().next().is_none_or(|next| next == ';');
    is_at_end.then(|| (name.trim(), pieces.join(&quote.to_string()), rest))
}

pub(super) fn connection_string(mut text: &str) -> Result<Wanted, AddressError> {
    let (mut wanted, mut port_of_host, mut follows_password) = (Wanted::default(), None, false);
    wanted.tls.is_npgsql = true;
    loop {
        text = text.trim_start_matches([';', ' ', '\t', '\r', '\n']);
        if text.is_empty() {
            wanted.server.extend(port_of_host.map(|port: u16| ("port".into(), port.to_string())));
            return Ok(wanted);
        }
        let (name, value, rest) = next_setting(text).ok_or_else(|| {
            invalid("write Name=value between semicolons, and quote a value that holds one")
        })?;
        let known = name.replace([' ', '_', '-'], "").to_ascii_lowercase();
        let set = match (&*known, host_and_port(&value)) {
            _ if value.is_empty() && !follows_password => Ok(()),
            ("host" | "server", (host, "")) => wanted.set("host", host),
            ("host" | "server", (host, port)) => {
                port_of_host = port.parse().ok();
                port_of_host.ok_or(Fault::MustBe("host[:port]")).and(wanted.set("host", host))
            }
            _ => set(&mut wanted, &known, &value),
        };
        set.map_err(|fault| fault.about(name, follows_password))?;
        (text, follows_password) = (rest, is_among("password pwd psw sslpassword", &known));
    }
}

fn set(wanted: &mut Wanted, name: &str, value: &str) -> Result<(), Fault> {
    let (pool, is_on) = (wanted.pool.clone(), || flag(value).ok_or(Fault::MustBe("True or False")));
    if let Some(keyword) = keyword_for(name) {
        return wanted.set(keyword, value);
    }
    match name {
        "timezone" => _ = wanted.session.insert("timezone", value.to_owned()),
        "trustservercertificate" => wanted.tls.trusts_anyone = is_on()?,
        "checkcertificaterevocation" | "integratedsecurity" if !is_on()? => {}
        "maximumpoolsize" | "maxpoolsize" => {
            wanted.pool = pool.max_connections(number(value)?.max(1))
        }
        "minimumpoolsize" | "minpoolsize" => wanted.pool = pool.min_connections(number(value)?),
        "connectionidlelifetime" => wanted.pool = pool.idle_timeout(seconds(value)?),
        "connectionlifetime" | "loadbalancetimeout" => {
            wanted.pool = pool.max_lifetime(seconds(value)?)
        }
        "checkcertificaterevocation" | "integratedsecurity" | "requireauth" => {
            return Err(Fault::Unsupported("remove it"));
        }
        _ if is_among(IGNORED, name) => {}
        _ => return Err(Fault::Unknown),
    }
    Ok(())
}
