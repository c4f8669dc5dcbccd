//! TLS to Redis, where the name on the certificate may not be the one that is connected to.

use std::{io, net::IpAddr, sync::Arc};

use rustls::pki_types::ServerName;
use tokio::net::TcpStream;
use tokio_rustls::{TlsConnector, client::TlsStream};

use super::address::{Address, Host};
use crate::store::tls::Trust;

/// A Cluster's nodes are often known by number, and have the certificate of the address's host.
pub(super) async fn connect<F>(
    address: &Address,
    host: &str,
    tcp: impl Fn() -> F,
) -> io::Result<TlsStream<TcpStream>>
where
    F: Future<Output = io::Result<TcpStream>>,
{
    let trust = if address.trusts_anyone { Trust::Anyone } else { Trust::System };
    let connector = TlsConnector::from(Arc::new(trust.config()?.with_no_client_auth()));
    let name = |name: &str| ServerName::try_from(name.to_owned()).map_err(io::Error::other);
    if let Some(declared) = &address.tls_name {
        return connector.connect(name(declared)?, tcp().await?).await;
    }
    if let Some(Host::Tcp(first, _)) = address.hosts.first()
        && first != host
        && host.parse::<IpAddr>().is_ok()
        && let Ok(stream) = connector.connect(name(first)?, tcp().await?).await
    {
        return Ok(stream);
    }
    connector.connect(name(host)?, tcp().await?).await
}
