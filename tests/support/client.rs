//! An HTTP client that reads whole replies, and a raw one that can misbehave.

use std::{net::SocketAddr, time::Duration};

use reqwest::{Method, RequestBuilder, header::HeaderMap};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

#[derive(Clone)]
pub struct Client {
    pub address: SocketAddr,
    http: reqwest::Client,
}

fn builder() -> reqwest::ClientBuilder {
    let builder = reqwest::Client::builder()
        .pool_idle_timeout(std::time::Duration::from_secs(2))
        .no_proxy()
        .timeout(Duration::from_secs(60));
    builder.redirect(reqwest::redirect::Policy::none())
}

impl Client {
    pub fn new(address: SocketAddr) -> Self {
        Self { address, http: builder().build().unwrap() }
    }

    pub fn over_http2(&self) -> Self {
        Self { address: self.address, http: builder().http2_prior_knowledge().build().unwrap() }
    }

    pub fn request(&self, method: Method, path: &str) -> Call {
        Call(self.http.request(method, format!("http://{}{path}", self.address)))
    }

    pub fn get(&self, path: &str) -> Call {
        self.request(Method::GET, path)
    }

    pub fn post(&self, path: &str) -> Call {
        self.request(Method::POST, path)
    }

    /// Posts nothing, with a key.
    pub async fn keyed(&self, path: &str, key: &str) -> Reply {
        self.post(path).key(key).send().await
    }

    /// Sends the head of a POST. `headers` are whole lines.
    pub async fn raw(&self, path: &str, key: &str, headers: &str) -> std::io::Result<Raw> {
        let mut raw = Raw(TcpStream::connect(self.address).await?);
        raw.0.set_nodelay(true)?;
        raw.head(path, key, headers).await?;
        Ok(raw)
    }
}

pub struct Call(pub RequestBuilder);

impl Call {
    pub fn header(self, name: &str, value: impl AsRef<[u8]>) -> Self {
        Self(self.0.header(name, value.as_ref()))
    }

    pub fn key(self, key: &str) -> Self {
        self.header("Idempotency-Key", key)
    }

    pub fn body(self, content_type: &str, body: impl AsRef<[u8]>) -> Self {
        Self(self.header("Content-Type", content_type).0.body(body.as_ref().to_vec()))
    }

    pub fn json(self, body: impl AsRef<[u8]>) -> Self {
        self.body("application/json", body)
    }

    pub async fn try_send(self) -> reqwest::Result<Reply> {
        let response = self.0.send().await?;
        let (status, headers) = (response.status().as_u16(), response.headers().clone());
        Ok(Reply { status, headers, body: response.bytes().await?.into() })
    }

    pub async fn send(self) -> Reply {
        self.try_send().await.expect("a reply")
    }
}

#[derive(Clone)]
pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: Vec<u8>,
}

impl Reply {
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into_owned()
    }

    pub fn json(&self) -> serde_json::Value {
        serde_json::from_slice(&self.body).unwrap_or_else(|_| panic!("not JSON: {self:?}"))
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(|value| value.to_str().unwrap())
    }

    pub fn is_replay(&self) -> bool {
        self.header("idempotent-replayed") == Some("true")
    }

    /// The status, then the refusal's code or `replay` if it is one: `409 in-progress`.
    pub fn summary(&self) -> String {
        match self.header("content-type") {
            _ if self.is_replay() => format!("{} replay", self.status),
            Some("application/problem+json") => {
                format!("{} {}", self.status, self.json()["code"].as_str().unwrap_or_default())
            }
            _ => self.status.to_string(),
        }
    }

    #[track_caller]
    pub fn is(self, summary: &str) -> Self {
        assert_eq!(self.summary(), summary, "{self:?}");
        self
    }

    /// Asserts the same status, headers and bytes as `first`, marked as a replay.
    #[track_caller]
    pub fn replays(&self, first: &Self) {
        let headers = |reply: &Self| {
            let mut headers = reply.headers.clone();
            headers.remove("connection");
            headers.remove("date");
            headers.remove("idempotent-replayed");
            headers
        };
        assert!(self.is_replay(), "not a replay: {self:?}");
        assert_eq!((self.status, headers(self)), (first.status, headers(first)));
        assert!(self.body == first.body, "{self:?} differs from {first:?}");
    }
}

impl std::fmt::Debug for Reply {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} {:?} {:.400}", self.status, self.headers, self.text())
    }
}

pub struct Raw(pub TcpStream);

impl Raw {
    pub async fn head(&mut self, path: &str, key: &str, headers: &str) -> std::io::Result<()> {
        let host = self.0.peer_addr()?;
        let head = format!(
            "POST {path} HTTP/1.1\r\nHost: {host}\r\nIdempotency-Key: {key}\r\n{headers}\r\n"
        );
        self.0.write_all(head.as_bytes()).await
    }

    pub async fn write(&mut self, bytes: impl AsRef<[u8]>) {
        self.0.write_all(bytes.as_ref()).await.unwrap();
    }

    /// Everything until the server closes the connection.
    pub async fn read_to_end(mut self) -> String {
        let mut all = Vec::new();
        let read =
            tokio::time::timeout(Duration::from_secs(30), self.0.read_to_end(&mut all)).await;
        assert!(read.is_ok(), "the connection hangs");
        String::from_utf8_lossy(&all).into_owned()
    }

    /// Ends the connection with a TCP reset.
    pub fn reset(self) {
        let _ = self.0.set_zero_linger();
    }
}
