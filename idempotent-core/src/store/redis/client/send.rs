//! The one way of a call to its server, through queues, redirections and broken connections.

use std::{
    pin::{Pin, pin},
    sync::Arc,
};

use deadpool_redis::redis::{ErrorKind, RedisError, Value};
use futures::future::poll_immediate;
use tokio::time::{Instant, timeout_at};

use super::{
    Client,
    connection::Toward,
    facts::{Facts, must_last},
    layout::{UNNAMED, host_beside},
    link::Link,
    node::Node,
    router::Router,
    session::Session,
};
use crate::store::{
    Call, StoreError,
    redis::{
        command::Command,
        errors::{explain, needs_new_connection, refuses_wait},
    },
};

const MAX_TRIES: usize = 6;

/// After a broken connection, the next try may meet another that broke with it.
const MAX_RETRIES: usize = 2;

enum Failure {
    Unsent(StoreError),
    Redis(RedisError),
}

impl From<StoreError> for Failure {
    fn from(error: StoreError) -> Self {
        Self::Unsent(error.unapplied())
    }
}

struct Sending<'a> {
    router: Arc<Router>,
    call: &'a Call<'a>,
    command: Arc<Command>,
    /// Whether this try follows an `ASK`.
    is_asking: bool,
    /// Whether an earlier try may have written.
    may_have_landed: bool,
}

impl Client {
    /// Sends one of `call`'s commands, which is safe to repeat.
    pub async fn send(&self, call: &Call<'_>, command: Command) -> Result<Value, StoreError> {
        let (router, command) = (self.router(), Arc::new(command));
        let mut sending =
            Sending { router, call, command, is_asking: false, may_have_landed: false };
        let reply = sending.run().await;
        reply.map_err(|error| if sending.may_have_landed { error.perhaps_applied() } else { error })
    }
}

impl Sending<'_> {
    async fn run(&mut self) -> Result<Value, StoreError> {
        let (mut node, mut retries) = (self.route().await?, 0..MAX_RETRIES);
        for _ in 0..MAX_TRIES {
            node = match self.try_at(&node).await {
                Ok(reply) => return Ok(reply),
                Err(Failure::Redis(ref error)) if let Some((to, _)) = error.redirect_node() => {
                    self.router.topology.meet_cluster()?;
                    self.is_asking = error.code() == Some("ASK");
                    if !self.is_asking {
                        self.router.doubt();
                    }
                    let (name, port) = to.rsplit_once(':').unwrap_or_default();
                    if name == UNNAMED {
                        self.queued(pin!(self.router.read().0)).await?;
                        self.route().await?
                    } else {
                        let port = port.parse().unwrap_or(0);
                        self.router.node_at(&host_beside(&node.host, name, port))
                    }
                }
                Err(Failure::Redis(error)) => {
                    self.may_have_landed |= error.code().is_none();
                    self.router.doubt();
                    if !needs_new_connection(&error) || retries.next().is_none() {
                        return Err(explain(error));
                    }
                    self.router.read_again().await?;
                    self.route().await?
                }
                Err(Failure::Unsent(error)) if error.is_eviction => return Err(error),
                // Only another node can do better.
                Err(Failure::Unsent(error)) => {
                    self.router.doubt();
                    if retries.next().is_none() || Instant::now() >= self.call.send_by() {
                        return Err(error);
                    }
                    self.router.read_again().await?;
                    Some(self.route().await?).filter(|next| next.host != node.host).ok_or(error)?
                }
            };
        }
        Err(StoreError::unavailable("Redis keeps redirecting the call").unapplied())
    }

    async fn route(&mut self) -> Result<Arc<Node>, StoreError> {
        self.is_asking = false;
        let node = pin!(self.router.node(self.command.key()));
        self.queued(node).await.map_err(StoreError::unapplied)
    }

    /// Takes room on a link, checks the server, sends, and waits for replicas if the call must.
    async fn try_at(&mut self, node: &Node) -> Result<Value, Failure> {
        let call = self.call;
        let prepare = async {
            let (link, room) = node.room(call.purpose, self.command.size()).await;
            let session = link.session().await?;
            let facts = self.facts(link, &session).await?;
            facts.admit(call)?;
            // It is opened first, so that a server without `WAIT` gets no claim.
            let waiting = match node.waits_for_replicas(call, &facts) {
                true => node.replicas.waiting_session().await?,
                false => None,
            };
            Ok::<_, Failure>((link, room, session, waiting))
        };
        let (link, room, session, waiting) = self.queued(pin!(prepare)).await?;
        let reply = self.exchange(link, &session).await?;
        link.window.note_reply(&reply);
        drop(room);

        let Some(waiting) = waiting.filter(|_| reply == Value::Int(1)) else { return Ok(reply) };
        self.may_have_landed = true;
        let waited = self.exchange(&node.replicas, &waiting).await;
        match &waited {
            // The replica that did not answer may have just gone.
            Err(Failure::Redis(error)) if error.kind() == ErrorKind::Client => {
                let session = self.queued(pin!(link.session())).await?;
                session.survey.forget();
                let facts = self.queued(pin!(self.facts(link, &session))).await?;
                if !node.waits_for_replicas(call, &facts) {
                    return Ok(reply);
                }
            }
            // The next connection finds out whether `WAIT` is still allowed.
            Err(Failure::Redis(error)) if refuses_wait(error) => node.replicas.close(&waiting),
            _ => {}
        }
        waited
    }

    async fn facts(&self, link: &Arc<Link>, session: &Arc<Session>) -> Result<Facts, Failure> {
        if !self.call.needs_keeping() && !must_last(self.call) {
            return Ok(Facts::default());
        }
        let facts = session.survey.facts(&session.connection, Toward::Key(self.command.key()));
        self.router.watch(link, session, pin!(facts)).await.map_err(Failure::Redis)
    }

    async fn exchange(
        &mut self,
        link: &Arc<Link>,
        session: &Arc<Session>,
    ) -> Result<Value, Failure> {
        let reply = session.send(&self.command, self.is_asking, &mut self.may_have_landed);
        self.router.watch(link, session, pin!(reply)).await.map_err(Failure::Redis)
    }

    /// Refuses a call that is still waiting when it should have been sent. Most never wait, and
    /// need no timer.
    async fn queued<T, E: From<StoreError>>(
        &self,
        mut wait: Pin<&mut impl Future<Output = Result<T, E>>>,
    ) -> Result<T, E> {
        if let Some(ready) = poll_immediate(&mut wait).await {
            return ready;
        }
        let late = |_| StoreError::unavailable("Redis did not take the call in time").unapplied();
        Box::pin(timeout_at(self.call.send_by(), wait)).await.map_err(late)?
    }
}
