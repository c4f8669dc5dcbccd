//! A connection that is opened on demand, and replaced once it has proved dead.
//!
//! A handshake is a task of its own, so a call that times out cancels neither it nor any other
//! call. While a connection is in doubt, new calls wait here, where giving up costs nothing.

use std::{pin::pin, sync::Arc, time::Duration};

use deadpool_redis::redis::{ErrorKind, Pipeline, RedisError, Value};
use futures::{
    FutureExt,
    future::{BoxFuture, Either, Shared, select},
};
use parking_lot::Mutex;

use super::{
    address::Host,
    errors::{needs_new_connection, refuses_wait, unsent},
    session::Session,
    source::{HANDSHAKE_LIMIT, Source},
    survey::Survey,
    wire::Toward,
};
use crate::store::{StoreError, within};

/// How long a connection in doubt has to answer, before a new one races it.
const GRACE: Duration = Duration::from_millis(250);

/// How long a refusal of `WAIT` is believed.
const ASK_FOR_WAIT_AFTER: Duration = Duration::from_secs(10);

type Opened = Result<Arc<Session>, StoreError>;

#[derive(Clone, Default)]
enum State {
    #[default]
    Closed,
    Opening(Shared<BoxFuture<'static, Opened>>),
    Open(Arc<Session>),
    /// It serves until the next is open.
    Retiring(Arc<Session>),
}

#[derive(Clone)]
pub(super) struct Link(Arc<Inner>);

struct Inner {
    source: Arc<Source>,
    host: Host,
    replicas: u32,
    state: Mutex<State>,
}

impl Link {
    /// With `replicas`, it is for claims that wait for that many.
    pub fn new(source: &Arc<Source>, host: &Host, replicas: u32) -> Self {
        let (source, host) = (source.clone(), host.clone());
        Self(Arc::new(Inner { source, host, replicas, state: Mutex::default() }))
    }

    pub fn if_open(&self) -> Option<Arc<Session>> {
        match &*self.0.state.lock() {
            State::Open(session) | State::Retiring(session) => Some(session.clone()),
            State::Closed | State::Opening(_) => None,
        }
    }

    pub async fn session(&self) -> Opened {
        let opening = {
            let mut state = self.0.state.lock();
            match &*state {
                State::Open(session) | State::Retiring(session) => return Ok(session.clone()),
                State::Opening(opening) => opening.clone(),
                State::Closed => {
                    let opening = self.start(None);
                    *state = State::Opening(opening.clone());
                    opening
                }
            }
        };
        opening.await
    }

    /// A session that can wait for replicas. `None` if the server has lately refused `WAIT`.
    pub async fn waiting_session(&self) -> Result<Option<Arc<Session>>, StoreError> {
        if let Some(old) = self.if_open()
            && !old.waits()
            && old.opened_at.elapsed() > ASK_FOR_WAIT_AFTER
        {
            self.close(&old);
        }
        Ok(Some(self.session().await?).filter(|session| session.waits()))
    }

    /// Drops a connection that has broken, or leads to the wrong server.
    pub fn close(&self, session: &Arc<Session>) {
        let mut state = self.0.state.lock();
        if matches!(&*state, State::Open(open) if Arc::ptr_eq(open, session)) {
            *state = State::Closed;
        }
    }

    /// Drops the connection if `error` says that another may do better.
    pub fn close_after(&self, session: &Arc<Session>, error: &RedisError) {
        if error.kind() != ErrorKind::Client && needs_new_connection(error) {
            self.close(session);
        }
    }

    /// A call went unanswered. The server may be slow, or gone without a word.
    pub fn doubt(&self, session: &Arc<Session>) {
        let mut state = self.0.state.lock();
        if matches!(&*state, State::Open(open) if Arc::ptr_eq(open, session)) {
            // A Cluster pool's connection still serves its other nodes, and only a new one
            // learns of a failover.
            *state = match session.wire().routes_by_itself() {
                true => (self.start(None), State::Retiring(session.clone())).1,
                false => State::Opening(self.start(Some(session.clone()))),
            };
        }
    }

    fn start(&self, doubted: Option<Arc<Session>>) -> Shared<BoxFuture<'static, Opened>> {
        let link = self.clone();
        let task = tokio::spawn(async move {
            let opened = within(HANDSHAKE_LIMIT, link.first_to_answer(doubted)).await;
            let mut state = link.0.state.lock();
            *state = match (&opened, &*state) {
                (Ok(session), _) | (Err(_), State::Retiring(session)) => {
                    State::Open(session.clone())
                }
                (Err(_), _) => State::Closed,
            };
            opened
        });
        let opened = task.map(|ended| ended.map_err(StoreError::unavailable).flatten());
        opened.map(|opened| opened.map_err(StoreError::unapplied)).boxed().shared()
    }

    async fn first_to_answer(&self, doubted: Option<Arc<Session>>) -> Opened {
        let Some(old) = doubted else { return self.open().await };
        let revived = async { old.wire().ping().await.map(|_| old.clone()).map_err(unsent) };
        let new = async {
            tokio::time::sleep(GRACE).await;
            self.open().await
        };
        match select(pin!(revived), pin!(new)).await {
            Either::Left((Ok(session), _)) | Either::Right((Ok(session), _)) => Ok(session),
            Either::Left((Err(_), new)) => new.await,
            Either::Right((Err(error), _)) => Err(error),
        }
    }

    async fn open(&self) -> Opened {
        let Inner { source, host, replicas, .. } = &*self.0;
        let dialled = source.open(host).await?;
        let survey = Survey::new(source, host);
        let mut wait = Pipeline::new();
        wait.cmd("WAIT").arg(0).arg(1);
        if *replicas > 0
            && let replies = dialled.wire.send_all(wait, Toward::Any).await
            && let Err(error) = replies.and_then(|it| Value::Array(it).extract_error())
            && refuses_wait(&error)
        {
            return match source.replicas {
                Some(_) => Err(StoreError::misconfigured(format!(
                    "Redis refused `WAIT` ({error}): allow it, or remove `wait_for_replicas`"
                ))),
                None => Ok(Session::new(dialled, 0, survey)),
            };
        }
        Ok(Session::new(dialled, *replicas, survey))
    }
}
