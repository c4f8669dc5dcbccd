//! Passwords that are short-lived tokens.

use std::{error::Error, sync::Arc, time::Duration};

use deadpool_redis::redis::{self, aio::MultiplexedConnection};
use futures::future::BoxFuture;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::store::{StoreError, within};

const FETCH_LIMIT: Duration = Duration::from_secs(30);

type Cause = Box<dyn Error + Send + Sync>;
type Fetch = dyn Fn() -> BoxFuture<'static, Result<String, Cause>> + Send + Sync;

pub(crate) struct Passwords {
    fetch: Box<Fetch>,
    every: Duration,
    latest: Mutex<Option<(Instant, String)>>,
}

impl Passwords {
    pub fn new(every: Duration, fetch: Box<Fetch>) -> Arc<Self> {
        let every = every.max(Duration::from_millis(10));
        Arc::new(Self { fetch, every, latest: Mutex::default() })
    }

    /// The latest password, unless it is old or is the one that was just `refused`. While the
    /// service's function fails, an old one is still worth a try.
    pub async fn get(&self, refused: Option<&str>) -> Result<String, StoreError> {
        let latest = self.latest.lock().clone().filter(|(_, it)| Some(it.as_str()) != refused);
        if let Some((_, password)) = latest.as_ref().filter(|it| it.0.elapsed() < self.every / 2) {
            return Ok(password.clone());
        }
        let failed = |cause| StoreError::unavailable(format!("no password for Redis: {cause}"));
        let fetched = within(FETCH_LIMIT, async { (self.fetch)().await.map_err(failed) }).await;
        match fetched {
            Ok(password) => Ok(self.latest.lock().insert((Instant::now(), password)).1.clone()),
            Err(error) => {
                tracing::warn!(error = error.to_string(), "could not renew a password");
                latest.map(|(_, password)| password).ok_or(error.unapplied())
            }
        }
    }

    /// Gives a connection each new password, since servers drop one whose token has expired.
    pub async fn keep_signed_in(
        self: Arc<Self>,
        mut node: MultiplexedConnection,
        user: Option<String>,
        mut used: String,
    ) {
        loop {
            tokio::time::sleep(self.every / 2).await;
            let Ok(password) = self.get(None).await else { continue };
            if password != used {
                match redis::cmd("AUTH").arg(&user).arg(&password).exec_async(&mut node).await {
                    Ok(_) => used = password,
                    Err(error) if error.code().is_none() => return,
                    Err(error) => {
                        tracing::warn!(code = error.code(), "Redis refused a new password")
                    }
                }
            }
        }
    }
}
