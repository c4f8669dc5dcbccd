//! Opens a connection to one of an address's servers, and signs in.

use std::{io, sync::Arc, time::Duration};

use deadpool_redis::redis::{
    self, AsyncConnectionConfig, IntoConnectionInfo, RedisConnectionInfo, RedisResult,
    aio::MultiplexedConnection,
};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::TcpStream,
};
use tokio_util::task::AbortOnDropHandle;

use super::{
    address::{Address, Host},
    connection::Connection,
    passwords::Passwords,
};
use crate::store::{
    StoreError,
    names::Tie,
    redis::errors::{is_bad_login, turns_away, unsent},
};

/// Below the idle limits of cloud load balancers, which start at four minutes.
const KEEP_ALIVE: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub(crate) struct Dialler {
    pub address: Address,
    pub passwords: Option<Arc<Passwords>>,
}

impl Dialler {
    /// Connects to a server that holds records.
    pub async fn server(&self, host: &Host) -> Result<Connection, StoreError> {
        let login = &self.address.login;
        let Some(passwords) = self.passwords.clone() else {
            let (node, tie) = self.open(host, login).await.map_err(unsent)?;
            return Ok(Connection::Node { node, tie, _signing_in: None });
        };
        let mut password = passwords.get(None).await?;
        let mut opened = self.open(host, &login.clone().set_password(&password)).await;
        if opened.as_ref().is_err_and(is_bad_login) {
            password = passwords.get(Some(&password)).await?;
            opened = self.open(host, &login.clone().set_password(&password)).await;
        }
        let ((node, tie), user) = (opened.map_err(unsent)?, login.username().map(str::to_owned));
        let task = tokio::spawn(passwords.keep_signed_in(node.clone(), user, password));
        Ok(Connection::Node {
            node,
            tie,
            _signing_in: Some(Arc::new(AbortOnDropHandle::new(task))),
        })
    }

    /// Sentinels often have no password where their primary has one.
    pub async fn sentinel(
        &self,
        host: &Host,
        login: &RedisConnectionInfo,
    ) -> Result<Connection, StoreError> {
        let mut opened = self.open(host, login).await;
        if opened.as_ref().is_err_and(is_bad_login) {
            opened = self.open(host, &RedisConnectionInfo::default()).await;
        }
        opened.map(|(node, _)| node.into()).map_err(|error| match is_bad_login(&error) {
            true => StoreError::misconfigured(
                "a Sentinel refused the login: set `sentinelPassword`, and `sentinelUser` if it has one",
            ),
            false => unsent(error),
        })
    }

    async fn open(
        &self,
        host: &Host,
        login: &RedisConnectionInfo,
    ) -> RedisResult<(MultiplexedConnection, Option<Arc<Tie>>)> {
        // twemproxy closes the connection on `CLIENT SETINFO`.
        let login = login.clone().set_skip_set_lib_name();
        let tie = |name, tcp: &TcpStream| {
            Tie::of(name, tcp.peer_addr().ok().filter(|_| self.address.tunnel.is_none())?.ip())
        };
        let (tie, mut node) = match host {
            #[cfg(feature = "tls")]
            Host::Tcp(name, port) if self.address.tls => {
                let tcp = async || self.tcp(name, *port).await;
                let stream = super::tls::connect(&self.address, name, tcp).await?;
                (tie(name, stream.get_ref().0), start(stream, &login).await?)
            }
            Host::Tcp(name, port) => {
                let stream = self.tcp(name, *port).await?;
                (tie(name, &stream), start(stream, &login).await?)
            }
            socket => {
                let server = socket.clone().into_connection_info()?.set_redis_settings(login);
                let client = redis::Client::open(server)?;
                (None, client.get_multiplexed_async_connection_with_config(&config()).await?)
            }
        };
        match node.send_packed_command(&redis::cmd("PING")).await?.extract_error() {
            Err(error) if turns_away(&error) => Err(error),
            _ => Ok((node, tie)),
        }
    }

    async fn tcp(&self, name: &str, port: u16) -> io::Result<TcpStream> {
        let (first_hop, first_port) = self.address.tunnel.clone().unwrap_or((name.into(), port));
        // One of a name's addresses may be a black hole, so they race.
        let places = tokio::net::lookup_host((first_hop, first_port)).await?;
        let tries: Vec<_> = places.map(|place| Box::pin(TcpStream::connect(place))).collect();
        if tries.is_empty() {
            return Err(io::Error::other("the host's name has no address"));
        }
        let (mut stream, _) = futures::future::select_ok(tries).await?;
        stream.set_nodelay(true)?;
        let keep_alive = socket2::TcpKeepalive::new().with_time(KEEP_ALIVE);
        socket2::SockRef::from(&stream).set_tcp_keepalive(&keep_alive)?;
        if self.address.tunnel.is_some() {
            tunnel(&mut stream, name, port).await?;
        }
        Ok(stream)
    }
}

/// The engine's time limit decides, so redis-rs has none of its own.
fn config() -> AsyncConnectionConfig {
    let config = AsyncConnectionConfig::new().set_pipeline_buffer_size(1024);
    config.set_connection_timeout(None).set_response_timeout(None)
}

async fn start(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    login: &RedisConnectionInfo,
) -> RedisResult<MultiplexedConnection> {
    let (connection, driver) =
        MultiplexedConnection::new_with_config(login, stream, config()).await?;
    tokio::spawn(driver);
    Ok(connection)
}

async fn tunnel(stream: &mut TcpStream, name: &str, port: u16) -> io::Result<()> {
    let target =
        if name.contains(':') { format!("[{name}]:{port}") } else { format!("{name}:{port}") };
    let request = format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n\r\n");
    stream.write_all(request.as_bytes()).await?;
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") && head.len() < 8192 {
        head.push(stream.read_u8().await?);
    }
    match head.get(9..12) {
        Some(b"200") => Ok(()),
        _ => Err(io::Error::other("the tunnel refused to connect")),
    }
}
