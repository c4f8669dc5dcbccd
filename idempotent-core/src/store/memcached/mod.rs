//! Records in Memcached: one item each.

mod client;
mod stats;

use std::{fmt, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{
    sync::Semaphore,
    time::{Instant, timeout_at},
};
use tokio_util::task::AbortOnDropHandle;

use self::client::{Client, Write};
use super::{
    Action, Call, Listed, Listing, Purpose, Reply, Store, StoreError, Terms,
    address::{AddressError, unwrapped},
    async_trait, listing,
};
use crate::runtime;

/// A blocked thread is given up on after this, whatever the engine's own limit.
const SOCKET_LIMIT: Duration = Duration::from_secs(5);

/// Running work has this many, and all else as many again. The client blocks, so each is a thread.
const CALLS_AT_ONCE: u32 = 24;

/// Keeps records in one Memcached server, of version 1.6.10 or later.
///
/// Memcached forgets everything when it restarts, and a key whose record is lost runs again. It
/// must be started with `-M`, unless the service allows eviction. It cannot list its records.
#[derive(Clone)]
pub struct MemcachedStore(Arc<Server>);

struct Server {
    address: String,
    client: Mutex<Option<Arc<Client>>>,
    turns: [Arc<Semaphore>; 2],
}

impl Server {
    fn client(&self) -> Result<Arc<Client>, StoreError> {
        let has_moved = |it: &mut Arc<Client>| it.tie.as_ref().is_some_and(|tie| tie.has_moved());
        self.client.lock().take_if(has_moved);
        if let Some(client) = &*self.client.lock() {
            return Ok(client.clone());
        }
        let client = Client::connect(&self.address, 2 * CALLS_AT_ONCE)?;
        Ok(self.client.lock().get_or_insert(Arc::new(client)).clone())
    }

    /// A server that fails is left as soon as its name has another address.
    fn doubt(&self, client: &Arc<Client>, error: &StoreError) {
        client.stats.doubt_after(error);
        if error.is_outage() && client.tie.as_ref().is_some_and(|tie| tie.was_missed()) {
            self.client.lock().take_if(|it| Arc::ptr_eq(it, client));
        }
    }
}

impl MemcachedStore {
    /// A store on the server at `memcached://host[:port]`. It connects on first use.
    ///
    /// # Errors
    /// If the address is malformed, names several servers, or has a login.
    pub fn from_url(address: &str) -> Result<Self, AddressError> {
        let invalid = |problem| AddressError::invalid("Memcached", problem);
        let address = unwrapped(address);
        if address.contains('@') {
            return Err(invalid("a login is not supported: keep the server on a private network"));
        }
        if address.contains(',') {
            return Err(invalid(
                "name one server, since a key that moved to another would run again",
            ));
        }
        let url = url::Url::parse(address).ok();
        let url = url
            .filter(|it| matches!(it.scheme(), "memcached" | "memcache") && it.query().is_none());
        let address = url
            .and_then(|url| Some(format!("{}:{}", url.host_str()?, url.port().unwrap_or(11211))));
        Ok(Self(Arc::new(Server {
            address: address.ok_or_else(|| invalid("write memcached://host[:port]"))?,
            client: Mutex::default(),
            turns: [(); 2].map(|()| Arc::new(Semaphore::new(CALLS_AT_ONCE as usize))),
        })))
    }

    /// It waits on the keeper's thread, because a turn that went to a blocked worker would be lost.
    /// It keeps the turn until `ask` has ended, whether or not its caller still waits.
    async fn in_turn<T: Send + 'static>(
        &self,
        purpose: Purpose,
        send_by: Instant,
        ask: impl FnOnce(&Client) -> Result<T, StoreError> + Send + 'static,
    ) -> Result<T, StoreError> {
        let server = self.0.clone();
        let unsent = || failed("it is not taking calls").unapplied();
        let task = runtime::keeper()?.spawn(async move {
            let turns = server.turns[usize::from(purpose.is_of_running_work())].clone();
            let turn = timeout_at(send_by, turns.acquire_owned()).await.map_err(|_| unsent())?;
            let blocking = tokio::task::spawn_blocking(move || {
                let _turn = turn;
                let client = server.client().map_err(StoreError::unapplied)?;
                if send_by < Instant::now() {
                    return Err(unsent());
                }
                ask(&client).inspect_err(|error| server.doubt(&client, error))
            });
            blocking.await.map_err(failed)?
        });
        AbortOnDropHandle::new(task).await.map_err(failed)?
    }
}

fn failed(error: impl fmt::Display) -> StoreError {
    StoreError::unavailable(format!("Memcached: {error}"))
}

#[async_trait]
impl Store for MemcachedStore {
    async fn call(&self, call: Call<'_>) -> Result<Reply, StoreError> {
        let (name, purpose, send_by) = (call.id.name(), call.purpose, call.send_by());
        if call.id.prefix().len() > 200 || !name.bytes().all(|byte| byte.is_ascii_graphic()) {
            let fix = "on Memcached, use a prefix of at most 200 ASCII characters, without spaces";
            return Err(StoreError::misconfigured(fix));
        }
        let needs_keeping = call.needs_keeping();
        let write =
            |record, keep| Write { record: Clone::clone(record), keep, purpose, needs_keeping };
        let ask: Box<dyn FnOnce(&Client) -> _ + Send> = match call.action {
            Action::Get => Box::new(move |it| it.get(&name)),
            Action::Insert(record, keep) => {
                let write = write(record, keep);
                Box::new(move |it| it.insert(&name, &write))
            }
            Action::Replace(expected, record, keep) => {
                let write = write(record, keep);
                Box::new(move |it| it.replace(&name, expected, &write))
            }
            Action::Index(_) => return Ok(Reply::default()),
            Action::Delete(expected) => Box::new(move |it| it.delete(&name, expected)),
        };
        self.in_turn(purpose, send_by, ask).await
    }

    async fn ping(&self) -> Result<(), StoreError> {
        self.in_turn(Purpose::Other, Instant::now() + Terms::DEFAULT.limit, Client::ping).await
    }

    fn list<'a>(&'a self, _: &'a Listing) -> Listed<'a> {
        listing::cannot("Memcached cannot list its records: look each key up with `status`")
    }
}

impl fmt::Debug for MemcachedStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemcachedStore").finish_non_exhaustive()
    }
}
