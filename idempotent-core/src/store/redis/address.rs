//! Reads a Redis URL or a StackExchange.Redis connection string.

use std::{error::Error, fmt, io};

use deadpool_redis::redis::{
    ConnectionAddr, ConnectionInfo, IntoConnectionInfo, RedisConnectionInfo,
};

/// Options that tune the .NET client, and change neither the server nor how it is reached.
const IGNORED: [&str; 18] = [
    "abortConnect",
    "allowAdmin",
    "asyncTimeout",
    "channelPrefix",
    "configChannel",
    "configCheckSeconds",
    "connectRetry",
    "connectTimeout",
    "keepAlive",
    "name",
    "protocol",
    "resolveDns",
    "responseTimeout",
    "setlib",
    "syncTimeout",
    "tiebreaker",
    "version",
    "writeBuffer",
];

/// A Redis address that cannot be used. Its message never holds a password.
///
/// It converts into [`io::Error`], so `?` works in an actix `main`.
#[derive(Clone, Debug)]
pub struct AddressError(String);

impl AddressError {
    pub(super) fn new(problem: impl Into<String>) -> Self {
        Self(problem.into())
    }

    pub(super) fn needs_feature(what: &str, feature: &str) -> Self {
        Self(format!("{what} needs the cargo feature `{feature}`"))
    }
}

impl fmt::Display for AddressError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "invalid Redis address: {}", self.0)
    }
}

impl Error for AddressError {}

impl From<AddressError> for io::Error {
    fn from(error: AddressError) -> Self {
        Self::new(io::ErrorKind::InvalidInput, error)
    }
}

pub(super) struct Address {
    /// Never empty.
    pub servers: Vec<ConnectionInfo>,
    /// If set, the servers are Sentinels that watch this service.
    pub service_name: Option<String>,
}

pub(super) fn parse(text: &str) -> Result<Address, AddressError> {
    let text = text.trim();
    let is_url = text.split_once("://").is_some_and(|(scheme, _)| !scheme.contains([',', '=']));
    let mut address = if is_url { url(text)? } else { connection_string(text)? };
    for server in &mut address.servers {
        *server = server.clone().set_tcp_settings(server.tcp_settings().clone().set_nodelay(true));
    }
    Ok(address)
}

fn url(text: &str) -> Result<Address, AddressError> {
    let starts =
        |scheme: &str| text.get(..scheme.len()).is_some_and(|it| it.eq_ignore_ascii_case(scheme));
    if !cfg!(feature = "tls") && (starts("rediss:") || starts("valkeys:")) {
        return Err(AddressError::needs_feature("TLS", "tls"));
    }
    let server = text.into_connection_info().map_err(|_| {
        AddressError::new(
            "write a URL as redis://[user:password@]host[:port][/database], \
             with special characters in the password percent-encoded",
        )
    })?;
    Ok(Address { servers: vec![server], service_name: None })
}

fn connection_string(text: &str) -> Result<Address, AddressError> {
    let (mut endpoints, mut settings) = (Vec::new(), RedisConnectionInfo::default());
    let (mut tls, mut tls_host, mut service_name) = (false, None, None);
    for item in text.split(',').map(str::trim).filter(|item| !item.is_empty()) {
        let Some((name, value)) = item.split_once('=') else {
            endpoints.push(item);
            continue;
        };
        let (name, value) = (name.trim(), value.trim());
        let needs = |what| AddressError(format!("`{name}` must be {what}"));
        match name.to_ascii_lowercase().as_str() {
            "password" | "user" if value.is_empty() => {}
            "password" => settings = settings.set_password(value),
            "user" => settings = settings.set_username(value),
            "defaultdatabase" => {
                let database = value.parse::<u32>().map_err(|_| needs("a database number"))?;
                settings = settings.set_db(database.into());
            }
            "ssl" => {
                tls = value.to_ascii_lowercase().parse().map_err(|_| needs("True or False"))?
            }
            "sslhost" => tls_host = Some(value),
            // rustls speaks only TLS 1.2 and 1.3, which is what this option is set to ask for.
            "sslprotocols" => {}
            "servicename" => service_name = Some(value.to_owned()),
            _ if IGNORED.iter().any(|known| known.eq_ignore_ascii_case(name)) => {}
            // Anything but a plain word with a value may be the tail of a password with a comma.
            _ if !name.bytes().all(|byte| byte.is_ascii_alphabetic())
                || value.trim_matches('=').is_empty() =>
            {
                return Err(bad_endpoint());
            }
            _ => {
                return Err(AddressError(format!(
                    "unknown option `{name}`: remove it, or use password, user, ssl, \
                     defaultDatabase or serviceName"
                )));
            }
        }
    }
    if tls && !cfg!(feature = "tls") {
        return Err(AddressError::needs_feature("ssl=True", "tls"));
    }
    let default_port = match (&service_name, tls) {
        (Some(_), _) => 26379,
        (None, true) => 6380,
        (None, false) => 6379,
    };
    let server = |endpoint| {
        let (host, port) = host_and_port(endpoint, default_port).ok_or_else(bad_endpoint)?;
        if tls_host.is_some_and(|name| !name.eq_ignore_ascii_case(&host)) {
            return Err(AddressError::new("`sslHost` must be the host that is connected to"));
        }
        let address = match tls {
            true => ConnectionAddr::TcpTls { host, port, insecure: false, tls_params: None },
            false => ConnectionAddr::Tcp(host, port),
        };
        let server = address.into_connection_info().map_err(|_| bad_endpoint())?;
        Ok(server.set_redis_settings(settings.clone()))
    };
    let servers: Vec<_> = endpoints.into_iter().map(server).collect::<Result<_, _>>()?;
    if servers.is_empty() {
        return Err(bad_endpoint());
    }
    Ok(Address { servers, service_name })
}

fn bad_endpoint() -> AddressError {
    AddressError::new(
        "write host[:port] and name=value options between commas; \
         a password that holds a comma needs a redis:// URL",
    )
}

fn host_and_port(endpoint: &str, default_port: u16) -> Option<(String, u16)> {
    let (host, port) = match endpoint.strip_prefix('[') {
        Some(bracketed) => bracketed.split_once(']')?,
        None if endpoint.parse::<std::net::Ipv6Addr>().is_ok() => (endpoint, ""),
        None => endpoint.split_at(endpoint.find(':').unwrap_or(endpoint.len())),
    };
    let port = if port.is_empty() { default_port } else { port.strip_prefix(':')?.parse().ok()? };
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b".-_:".contains(&byte);
    (!host.is_empty() && host.bytes().all(is_plain)).then(|| (host.to_owned(), port))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> String {
        let server = parse(text).map_err(|error| error.to_string()).unwrap().servers.remove(0);
        let settings = server.redis_settings();
        let tls = matches!(server.addr(), ConnectionAddr::TcpTls { .. });
        let (user, password) = (settings.username(), settings.password());
        format!("{} {tls} {user:?} {password:?} {}", server.addr(), settings.db())
    }

    #[test]
    fn urls_and_connection_strings_name_the_same_server() {
        for text in
            ["localhost", " localhost:6379, ", "redis://localhost", "REDIS://localhost:6379/"]
        {
            assert_eq!(read(text), "localhost:6379 false None None 0", "{text}");
        }
        for text in [
            "db:7000,user=shop,password=a://b=,defaultDatabase=3,abortConnect=False",
            "PASSWORD = a://b= , DefaultDatabase=3, ssl=FALSE, User=shop, db:7000",
            "redis://shop:a%3A%2F%2Fb%3D@db:7000/3",
        ] {
            assert_eq!(read(text), r#"db:7000 false Some("shop") Some("a://b=") 3"#, "{text}");
        }
        assert!(read("[::1]:7000").contains("::1"));
    }

    #[test]
    fn ssl_uses_its_own_port_or_names_the_feature() {
        let text = "shop.example,password=pw,ssl=True,abortConnect=False";
        if cfg!(feature = "tls") {
            assert_eq!(read(text), r#"shop.example:6380 true None Some("pw") 0"#);
        } else {
            assert!(parse(text).err().unwrap().to_string().contains("`tls`"));
        }
    }

    #[test]
    fn errors_name_the_cause_and_never_the_password() {
        for (text, cause) in [
            ("db,password=hunter2,proxy=Twemproxy", "`proxy`"),
            ("db,password=hunter2,ssl=hunter2", "`ssl`"),
            ("db,password=hunter2,defaultDatabase=-1", "`defaultDatabase`"),
            ("db,password=a,hunter2!", "comma"),
            ("db,password=a,hunter2=", "comma"),
            ("db,password=a,tail==", "comma"),
            ("password=hunter2", "host[:port]"),
            ("db:99999,password=hunter2", "host[:port]"),
            ("redis://:hunter2@db:port", "redis://"),
            ("", "host[:port]"),
        ] {
            let error = parse(text).err().unwrap();
            let shown = format!("{error} {error:?}");
            assert!(shown.contains(cause) && !shown.contains("hunter2"), "{shown}");
        }
    }
}
