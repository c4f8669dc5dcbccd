//! TLS to a server whose issuer is pinned, or with a version 1 certificate.
//!
//! sqlx trusts the system's issuers beside a given one, refuses version 1, and takes no stream of
//! ours. So it connects to a Unix socket that serves only this process, and the keeper's thread
//! speaks TLS for it.

use std::{fs, io, path::PathBuf, sync::Arc, time::Duration};

use rustls::{
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, pem::PemObject},
    sign::{CertifiedKey, SingleCertAndKey},
};
use sqlx::postgres::PgConnectOptions;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, copy_bidirectional},
    net::{TcpStream, UnixListener, UnixStream},
    time::{sleep, timeout},
};
use tokio_rustls::{TlsConnector, client::TlsStream};
use tokio_util::task::AbortOnDropHandle;
use uuid::Uuid;

use crate::{
    runtime,
    store::{
        postgres::errors::TLS_FAILED,
        tls::{Trust, provider},
    },
};

const CONNECT_LIMIT: Duration = Duration::from_secs(30);
const ASK_FOR_TLS: [u8; 8] = [0, 0, 0, 8, 4, 210, 22, 47];
/// sqlx's pool tries again after this one, as after a refused connection.
const CANNOT_CONNECT_NOW: &str = "57P03";

pub(super) struct Relay {
    folder: PathBuf,
    _listening: AbortOnDropHandle<()>,
}

struct Server {
    place: (String, u16),
    name: ServerName<'static>,
    connector: TlsConnector,
}

/// What a setting holds, or else the file that it names.
fn pem(setting: &str) -> io::Result<Vec<u8>> {
    match setting.contains("-----BEGIN") {
        true => Ok(setting.into()),
        false => fs::read(setting).map_err(|error| io::Error::other(format!("{setting}: {error}"))),
    }
}

fn certificates(setting: &str) -> io::Result<Vec<CertificateDer<'static>>> {
    let all = CertificateDer::pem_slice_iter(&pem(setting)?).collect::<Result<Vec<_>, _>>();
    let none = || io::Error::other("a certificate's file holds none in PEM form");
    all.ok().filter(|all| !all.is_empty()).ok_or_else(none)
}

/// rustls's own way to load one would refuse version 1, which only the server has to read.
fn client_identity(certificate: &str, key: &str) -> io::Result<SingleCertAndKey> {
    let key = PrivateKeyDer::from_pem_slice(&pem(key)?)
        .map_err(|_| io::Error::other("`sslkey` holds no plain key in PEM form"))?;
    let provider = provider().ok_or_else(|| io::Error::other("there is no TLS provider"))?;
    let key = provider.key_provider.load_private_key(key).map_err(io::Error::other)?;
    let identity = CertifiedKey::new(certificates(certificate)?, key);
    if identity.keys_match() == Err(rustls::InconsistentKeys::KeyMismatch.into()) {
        return Err(io::Error::other("`sslkey` is not the key of `sslcert`"));
    }
    Ok(identity.into())
}

impl Relay {
    /// Trusts the issuers in the file `pinned`, or else anyone. Also gives the folder that sqlx is
    /// to connect to.
    pub fn start(
        certificate: Option<&str>,
        key: Option<&str>,
        pinned: Option<&str>,
        checks_name: bool,
        server: &PgConnectOptions,
        number: Option<String>,
    ) -> io::Result<(Self, PathBuf)> {
        let trust = match pinned {
            Some(file) => Trust::Pinned { issuers: certificates(file)?, checks_name },
            None => Trust::Anyone,
        };
        let config = trust.config()?;
        let config = match (certificate, key) {
            (Some(certificate), Some(key)) => {
                config.with_client_cert_resolver(Arc::new(client_identity(certificate, key)?))
            }
            (None, None) => config.with_no_client_auth(),
            _ => return Err(io::Error::other("give both `sslcert` and `sslkey`")),
        };
        let (host, port) = (server.get_host().to_owned(), server.get_port());
        let server = Arc::new(Server {
            name: host.clone().try_into().map_err(io::Error::other)?,
            place: (number.unwrap_or(host), port),
            connector: Arc::new(config).into(),
        });

        // On Linux the socket needs no file, which a read-only disk or a cleaner could deny it.
        let name = format!("idempotent-{}", Uuid::new_v4().simple());
        let folder = match cfg!(target_os = "linux") {
            true => PathBuf::from(format!("\0{name}")),
            false => PathBuf::from("/tmp").join(name),
        };
        if folder.is_absolute() {
            fs::create_dir(&folder)?;
        }
        let keeper = runtime::keeper().map_err(|no_thread| no_thread.0)?;
        let _on_keeper = keeper.enter();
        let listener = UnixListener::bind(folder.join(format!(".s.PGSQL.{port}")))?;
        let _listening = AbortOnDropHandle::new(keeper.spawn(server.listen(listener)));
        Ok((Self { folder: folder.clone(), _listening }, folder))
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.folder);
    }
}

impl Server {
    async fn listen(self: Arc<Self>, listener: UnixListener) {
        let own = std::process::id().cast_signed();
        loop {
            match listener.accept().await {
                // Another process must not borrow this one's client certificate.
                Ok((client, _)) if client.peer_cred().is_ok_and(|it| it.pid() == Some(own)) => {
                    tokio::spawn(self.clone().serve(client));
                }
                Ok(_) => {}
                Err(_) => sleep(Duration::from_millis(100)).await,
            }
        }
    }

    /// A failure reaches sqlx as an error from the server.
    async fn serve(self: Arc<Self>, mut client: UnixStream) -> io::Result<()> {
        let error = match timeout(CONNECT_LIMIT, self.connect()).await? {
            Ok(mut server) => return copy_bidirectional(&mut client, &mut server).await.map(drop),
            Err(error) => error,
        };
        let is_final = error.kind() == io::ErrorKind::InvalidData;
        let code = if is_final { TLS_FAILED } else { CANNOT_CONNECT_NOW };
        let fields = format!("SFATAL\0C{code}\0M{error}\0\0");
        let length = (fields.len() as u32 + 4).to_be_bytes();
        client.write_all(&[b"E", &length[..], fields.as_bytes()].concat()).await?;
        tokio::io::copy(&mut client, &mut tokio::io::sink()).await.map(drop)
    }

    async fn connect(&self) -> io::Result<TlsStream<TcpStream>> {
        let mut stream = TcpStream::connect(&self.place).await?;
        stream.set_nodelay(true)?;
        stream.write_all(&ASK_FOR_TLS).await?;
        match stream.read_u8().await? {
            b'S' => self.connector.connect(self.name.clone(), stream).await,
            b'N' => Err(io::Error::new(io::ErrorKind::InvalidData, "the server has no TLS")),
            _ => Err(io::Error::other("the server refused the connection")),
        }
    }
}
