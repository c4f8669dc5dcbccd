//! Reads a Redis URL or a StackExchange.Redis connection string.

#[cfg(test)]
mod tests;

use std::collections::HashMap;

use deadpool_redis::redis::{ConnectionAddr, IntoConnectionInfo, RedisConnectionInfo};

use crate::store::address::{AddressError, flag, scheme, unwrapped};

/// The options that count, in lower case.
const USED: &str = "defaultdatabase defaults password proxy sentinelpassword sentineluser \
    servicename ssl sslhost tunnel user";

/// Options that tune the .NET client, and change neither the server nor how it is reached.
/// rustls speaks only TLS 1.2 and 1.3, which is what `sslProtocols` is set to ask for.
const IGNORED: &str = "abortconnect allowadmin asynctimeout channelprefix \
    checkcertificaterevocation configchannel configcheckseconds connectretry connecttimeout \
    highintegrity highprioritythreads keepalive maintnotifications maintposteventrelaxed \
    maintrelaxedtimeout maintrelaxedwindowmax name preserveasyncorder protocol resolvedns \
    responsetimeout setlib sslprotocols synctimeout tcpkeepalive tiebreaker \
    topologyrefreshseconds version writebuffer";

/// The commands that must keep their names, which `$NAME=other` would say that they have not.
const NEEDED: &str = "$auth $del $eval $evalsha $get $mget $ping $pttl $select $set";

/// Hosts for which StackExchange.Redis turns TLS on by itself: on any port, and on 6380.
const AZURE_MANAGED: &str = ".redis.azure.net .redis.chinacloudapi.cn .redis.usgovcloudapi.net \
    .redis.sovcloud-api.de .redis.sovcloud-api.fr .redisenterprise.cache.azure.net";
const AZURE_CACHE: &str = ".redis.cache.windows.net .redis.cache.chinacloudapi.cn \
    .redis.cache.usgovcloudapi.net .redis.cache.cloudapi.de .redis.cache.sovcloud-api.de \
    .redis.cache.sovcloud-api.fr";

/// A server's place. Whether TLS is used is the address's to say.
pub(crate) type Host = ConnectionAddr;

#[derive(Clone)]
pub(crate) struct Address {
    /// Never empty.
    pub hosts: Vec<Host>,
    pub login: RedisConnectionInfo,
    pub tls: bool,
    /// The name on the certificate, where it is not the host's.
    #[cfg_attr(not(feature = "tls"), allow(dead_code))]
    pub tls_name: Option<String>,
    /// Whether any certificate will do.
    #[cfg_attr(not(feature = "tls"), allow(dead_code))]
    pub trusts_anyone: bool,
    /// An HTTP proxy to connect through.
    pub tunnel: Option<(String, u16)>,
    /// Whether the hosts are proxies, any of which will do.
    pub are_proxies: bool,
    /// If set, the hosts are Sentinels. It has their service and their login.
    pub sentinel: Option<(String, RedisConnectionInfo)>,
}

fn invalid(problem: impl std::fmt::Display) -> AddressError {
    AddressError::invalid("Redis", problem)
}

pub(crate) fn parse(text: &str) -> Result<Address, AddressError> {
    let text = unwrapped(text);
    let address = match scheme(text) {
        Some(scheme) => url(text, &scheme)?,
        None => connection_string(text)?,
    };
    match address {
        Address { tls: true, .. } if !cfg!(feature = "tls") => Err(needs_tls()),
        Address { sentinel: Some(_), .. } if !cfg!(feature = "sentinel") => {
            Err(AddressError::needs_feature("Redis", "serviceName", "sentinel"))
        }
        address => Ok(address),
    }
}

fn needs_tls() -> AddressError {
    AddressError::needs_feature("Redis", "TLS, which Azure's hosts have by default,", "tls")
}

fn url(text: &str, scheme: &str) -> Result<Address, AddressError> {
    let tls = matches!(scheme, "rediss" | "valkeys");
    if tls && !cfg!(feature = "tls") {
        return Err(needs_tls());
    }
    let server = text.into_connection_info().map_err(|_| {
        invalid(
            "write a URL as redis://[user:password@]host[:port][/database], \
             with special characters in the password percent-encoded",
        )
    })?;
    let (host, trusts_anyone) = match server.addr().clone() {
        Host::TcpTls { host, port, insecure, .. } => (Host::Tcp(host, port), insecure),
        host => (host, false),
    };
    let (hosts, login) = (vec![host], signing_in(server.redis_settings().clone()));
    Ok(Address {
        hosts,
        login,
        tls,
        tls_name: None,
        trusts_anyone,
        tunnel: None,
        are_proxies: false,
        sentinel: None,
    })
}

/// Without a password, redis-rs would stay the user `default`.
fn signing_in(login: RedisConnectionInfo) -> RedisConnectionInfo {
    match (login.username(), login.password()) {
        (Some(user), None) if user != "default" => login.set_password(""),
        _ => login,
    }
}

fn is_among(words: &str, word: &str) -> bool {
    words.split(' ').any(|known| known == word)
}

/// The endpoints, and the options that count by their names in lower case.
fn split(text: &str) -> Result<(Vec<&str>, HashMap<String, &str>), AddressError> {
    let (mut endpoints, mut options) = (Vec::new(), HashMap::new());
    for item in text.split(',').map(str::trim).filter(|item| !item.is_empty()) {
        let Some((name, value)) = item.split_once('=') else {
            endpoints.push(item);
            continue;
        };
        let (name, value, lower) = (name.trim(), value.trim(), name.trim().to_ascii_lowercase());
        let is_word = |text: &str| text.bytes().all(|byte| byte.is_ascii_alphabetic());
        let is_renamed = !value.is_empty() && !value.eq_ignore_ascii_case(name.trim_matches('$'));
        if is_among(USED, &lower) {
            options.insert(lower, value);
        } else if is_among(NEEDED, &lower) && is_renamed {
            return Err(invalid(format_args!("`{name}` renames a command that the store needs")));
        } else if is_among(IGNORED, &lower) || name.strip_prefix('$').is_some_and(is_word) {
            continue;
        } else if !is_word(name) || value.trim_matches('=').is_empty() {
            // Anything but a plain word with a value may be the tail of a password with a comma.
            return Err(bad_endpoint());
        } else {
            return Err(invalid(format_args!(
                "unknown option `{name}`: remove it, or use password, user, ssl, \
                 defaultDatabase or serviceName"
            )));
        }
    }
    options.retain(|_, value| !value.is_empty());
    Ok((endpoints, options))
}

fn connection_string(text: &str) -> Result<Address, AddressError> {
    let (endpoints, options) = split(text)?;
    let option = |name: &str| options.get(&name.to_ascii_lowercase()).copied();
    let must_be = |name: &str, what| invalid(format_args!("`{name}` must be {what}"));
    let login = |user: Option<&str>, password: Option<&str>| {
        let login =
            user.into_iter().fold(RedisConnectionInfo::default(), |it, user| it.set_username(user));
        signing_in(password.into_iter().fold(login, |it, password| it.set_password(password)))
    };

    let endpoints: Vec<_> =
        endpoints.into_iter().map(endpoint).collect::<Option<_>>().unwrap_or_default();
    if endpoints.is_empty() {
        return Err(bad_endpoint());
    }
    let tls = match option("ssl") {
        Some(value) => flag(value).ok_or_else(|| must_be("ssl", "True or False"))?,
        None => endpoints.iter().any(|host| has_tls_by_default(host, option("defaults"))),
    };
    let database = option("defaultDatabase").map_or(Ok(0), str::parse::<u32>);
    let database = database.map_err(|_| must_be("defaultDatabase", "a database number"))?;
    let are_proxies = match option("proxy").map(str::to_ascii_lowercase).as_deref() {
        None | Some("none" | "0") => false,
        Some("twemproxy" | "envoyproxy" | "1" | "2") => true,
        Some(_) => return Err(must_be("proxy", "None, Twemproxy or Envoyproxy")),
    };
    let tunnel = option("tunnel").map(|value| {
        let proxy = value.split_once(':').filter(|(kind, _)| kind.eq_ignore_ascii_case("http"));
        match proxy.and_then(|(_, proxy)| endpoint(proxy.trim_matches('/'))) {
            Some(Host::Tcp(host, port)) => Ok((host, if port == 0 { 80 } else { port })),
            _ => Err(must_be("tunnel", "http:host:port")),
        }
    });
    let sentinel = option("serviceName").map(|service| {
        let password = option("sentinelPassword").or(option("password"));
        (service.to_owned(), login(option("sentinelUser").or(option("user")), password))
    });

    let default_port = match (&sentinel, tls) {
        (Some(_), _) => 26379,
        (None, true) => 6380,
        (None, false) => 6379,
    };
    let with_port = |host| match host {
        Host::Tcp(name, 0) => Host::Tcp(name, default_port),
        host => host,
    };
    Ok(Address {
        hosts: endpoints.into_iter().map(with_port).collect(),
        login: login(option("user"), option("password")).set_db(database.into()),
        tls,
        tls_name: option("sslHost").map(str::to_owned),
        trusts_anyone: false,
        tunnel: tunnel.transpose()?,
        are_proxies,
        sentinel,
    })
}

fn has_tls_by_default(host: &Host, defaults: Option<&str>) -> bool {
    let Host::Tcp(name, port) = host else { return false };
    let is = |provider: &str, suffixes: &str| match defaults {
        Some(named) => named.eq_ignore_ascii_case(provider),
        None => suffixes.split(' ').any(|suffix| name.to_ascii_lowercase().ends_with(suffix)),
    };
    is("amr", AZURE_MANAGED) || (is("azure", AZURE_CACHE) && *port == 6380)
}

fn bad_endpoint() -> AddressError {
    invalid(
        "write host[:port] and name=value options between commas; \
         a password that holds a comma needs a redis:// URL",
    )
}

/// With port 0 if it names none.
fn endpoint(text: &str) -> Option<Host> {
    if let Some(path) = text.strip_prefix('!').filter(|path| path.starts_with('/')) {
        return Some(Host::Unix(path.into()));
    }
    let (host, port) = match text.strip_prefix('[') {
        Some(bracketed) => bracketed.split_once(']')?,
        None if text.parse::<std::net::Ipv6Addr>().is_ok() => (text, ""),
        None => text.split_at(text.find(':').unwrap_or(text.len())),
    };
    let port = if port.is_empty() { 0 } else { port.strip_prefix(':')?.parse().ok()? };
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b".-_:".contains(&byte);
    (!host.is_empty() && host.bytes().all(is_plain)).then(|| Host::Tcp(host.to_owned(), port))
}
