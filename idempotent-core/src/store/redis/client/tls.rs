//! TLS to Redis, where the name on the certificate may not be the one that is connected to.

use std::{
    io,
    net::IpAddr,
    sync::{Arc, OnceLock},
};

use rustls::{ClientConfig, RootCertStore, crypto::CryptoProvider, pki_types::ServerName};
use tokio::net::TcpStream;
use tokio_rustls::{TlsConnector, client::TlsStream};

use super::address::{Address, Host};

/// rustls panics if it has to choose between two providers. Losing a race to install one is fine.
pub(super) fn provider() -> Option<Arc<CryptoProvider>> {
    if CryptoProvider::get_default().is_none() {
        let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    }
    CryptoProvider::get_default().cloned()
}

fn connector() -> io::Result<TlsConnector> {
    static CONFIG: OnceLock<Option<Arc<ClientConfig>>> = OnceLock::new();
    let config = CONFIG.get_or_init(|| {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        let builder =
            ClientConfig::builder_with_provider(provider()?).with_safe_default_protocol_versions();
        Some(Arc::new(builder.ok()?.with_root_certificates(roots).with_no_client_auth()))
    });
    config
        .clone()
        .map(TlsConnector::from)
        .ok_or_else(|| io::Error::other("the TLS provider is unusable"))
}

/// A Cluster's nodes are often known by number, and have the certificate of the address's host.
pub(super) async fn connect<F>(
    address: &Address,
    host: &str,
    tcp: impl Fn() -> F,
) -> io::Result<TlsStream<TcpStream>>
where
    F: Future<Output = io::Result<TcpStream>>,
{
    let name = |name: &str| ServerName::try_from(name.to_owned()).map_err(io::Error::other);
    if let Some(declared) = &address.tls_name {
        return connector()?.connect(name(declared)?, tcp().await?).await;
    }
    if let Some(Host::Tcp(first, _)) = address.hosts.first()
        && first != host
        && host.parse::<IpAddr>().is_ok()
        && let Ok(stream) = connector()?.connect(name(first)?, tcp().await?).await
    {
        return Ok(stream);
    }
    connector()?.connect(name(host)?, tcp().await?).await
}
