//! A session that is opened on demand, and replaced once it has proved dead.
//!
//! While a session is in doubt, new calls wait here, where giving up costs nothing.

use std::{pin::pin, sync::Arc, time::Duration};

use deadpool_redis::redis;
use futures::future::{Either, select};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{
    Handshake, address::Host, connection::Toward, facts::Survey, handshake, layout::role_of,
    session::Session, source::Source, window::Window,
};
use crate::store::{
    StoreError,
    redis::errors::{refuses_wait, unsent},
};

/// How long a session in doubt has to answer, before a new one races it.
const GRACE: Duration = Duration::from_millis(250);

/// How long a refusal of `WAIT` is believed.
const ASK_FOR_WAIT_AFTER: Duration = Duration::from_secs(10);

/// Where a move of the server's name cannot be seen, a session of the first age is replaced in the
/// background. From the second, calls wait for that.
const RENEW_AFTER: [Duration; 2] = [Duration::from_secs(20), Duration::from_secs(25)];

pub(crate) struct Link {
    source: Arc<Source>,
    host: Host,
    /// If not 0, it is for claims that wait for this many.
    replicas: u32,
    pub(super) window: Window,
    sessions: Mutex<Sessions>,
}

#[derive(Default)]
struct Sessions {
    open: Option<Arc<Session>>,
    next: Option<Handshake<Arc<Session>>>,
    /// When a new one was last tried, if they are replaced by age.
    tried_at: Option<Instant>,
}

impl Link {
    pub(super) fn new(source: &Arc<Source>, host: &Host, replicas: u32) -> Arc<Self> {
        let (source, host, window) = (source.clone(), host.clone(), Window::new());
        Arc::new(Self { source, host, replicas, window, sessions: Mutex::default() })
    }

    pub fn is_open(&self) -> bool {
        self.sessions.lock().open.is_some()
    }

    pub fn open_session(&self) -> Option<Arc<Session>> {
        self.sessions.lock().open.clone()
    }

    pub async fn session(self: &Arc<Self>) -> Result<Arc<Session>, StoreError> {
        let (old, next) = {
            let Sessions { open, next, tried_at } = &mut *self.sessions.lock();
            open.take_if(|session| session.connection.has_moved());
            let age = tried_at.map_or(Duration::ZERO, |at| at.elapsed());
            if age > RENEW_AFTER[0] && next.is_none() {
                *next = Some(self.start(None));
            }
            match open {
                Some(session) if age < RENEW_AFTER[1] => return Ok(session.clone()),
                _ => (open.clone(), next.get_or_insert_with(|| self.start(None)).clone()),
            }
        };
        next.await.or_else(|error| old.ok_or(error))
    }

    /// A session that can wait for replicas. `None` if the server has lately refused `WAIT`.
    pub async fn waiting_session(self: &Arc<Self>) -> Result<Option<Arc<Session>>, StoreError> {
        let is_due = |old: &Session| !old.waits() && old.opened_at.elapsed() > ASK_FOR_WAIT_AFTER;
        self.sessions.lock().open.take_if(|old| is_due(old));
        Ok(Some(self.session().await?).filter(|session| session.waits()))
    }

    /// Drops a session that has broken, or leads to the wrong server.
    pub fn close(&self, session: &Arc<Session>) {
        let Sessions { open, next, .. } = &mut *self.sessions.lock();
        let still_serves = next.is_some() && session.connection.routes_by_itself();
        open.take_if(|open| Arc::ptr_eq(open, session) && !still_serves);
    }

    /// A call went unanswered. The server may be slow, or gone without a word. Or this thread was
    /// blocked, so the session is kept if it answers now.
    pub fn doubt(self: &Arc<Self>, session: &Arc<Session>) {
        let Sessions { open, next, .. } = &mut *self.sessions.lock();
        if next.is_none() && open.as_ref().is_some_and(|open| Arc::ptr_eq(open, session)) {
            // A Cluster pool's connection still serves its other nodes, and only a new one
            // learns of a failover.
            *next = Some(self.start(open.take_if(|open| !open.connection.routes_by_itself())));
        }
    }

    fn start(self: &Arc<Self>, doubted: Option<Arc<Session>>) -> Handshake<Arc<Session>> {
        let link = self.clone();
        handshake(self.clone().first_to_answer(doubted), move |opened| {
            let Sessions { open, next, tried_at } = &mut *link.sessions.lock();
            *tried_at = link.source.hides_name().then(Instant::now);
            (*open, *next) = (opened.clone().ok().or(open.take()), None);
        })
    }

    async fn first_to_answer(
        self: Arc<Self>,
        doubted: Option<Arc<Session>>,
    ) -> Result<Arc<Session>, StoreError> {
        let Some(old) = doubted else { return self.open().await };
        let revived = async { old.connection.ping().await.map(|_| old.clone()).map_err(unsent) };
        let new = async {
            tokio::time::sleep(GRACE).await;
            self.open().await
        };
        match select(pin!(revived), pin!(new)).await {
            Either::Left((Err(_), new)) => new.await,
            Either::Left((first, _)) | Either::Right((first, _)) => first,
        }
    }

    async fn open(&self) -> Result<Arc<Session>, StoreError> {
        let connection = self.source.open(&self.host).await?;
        if self.source.has_sentinels() && role_of(&connection).await.is_ok_and(|it| it == "slave") {
            return Err(StoreError::unavailable("the Sentinels name a replica as the primary"));
        }
        let survey = Survey::new(&self.source, &self.host);
        if self.replicas > 0
            && let Err(error) = connection.ask(redis::cmd("WAIT").arg(0).arg(1), Toward::Any).await
            && refuses_wait(&error)
        {
            return match self.source.replicas {
                Some(_) => Err(StoreError::misconfigured(format!(
                    "Redis refused `WAIT` ({error}): allow it, or remove `wait_for_replicas`"
                ))),
                None => Ok(Session::new(connection, 0, survey)),
            };
        }
        Ok(Session::new(connection, self.replicas, survey))
    }
}
