//! The one way of a call to its server, through queues, redirections and broken connections.

use std::{
    pin::{Pin, pin},
    sync::Arc,
};

use deadpool_redis::redis::{ErrorKind, RedisError, Value};
use futures::future::poll_immediate;
use tokio::time::{Instant, timeout_at};

use super::{
    connection::Toward,
    facts::Facts,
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
const MAX_RETRIES: u8 = 2;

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
    retries: u8,
    /// Whether this try follows an `ASK`.
    is_asking: bool,
    /// Whether an earlier try may have written.
    may_have_landed: bool,
}

/// Sends one of `call`'s commands, which is safe to repeat.
///
/// Each call allocates this future, so what few calls need is boxed.
pub(super) async fn send(
    router: Arc<Router>,
    call: &Call<'_>,
    command: Arc<Command>,
) -> Result<Value, StoreError> {
    let mut sending =
        Sending { router, call, command, retries: 0, is_asking: false, may_have_landed: false };
    let mut node = match sending.router.known_node(sending.command.key()) {
        Some(node) => node,
        None => sending.route().await?,
    };
    for _ in 0..MAX_TRIES {
        let next = match sending.try_at(&node).await {
            Ok(reply) => return Ok(reply),
            Err(failure) => Box::pin(sending.next_after(failure, &node)),
        };
        node = next.await.map_err(|error| sending.give_up(error))?;
    }
    let error = StoreError::unavailable("Redis keeps redirecting the call").unapplied();
    Err(sending.give_up(error))
}

impl Sending<'_> {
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
            if self.router.topology.is_unexplored() {
                Box::pin(self.explore(link, &session)).await?;
            }
            let facts = match session.survey.facts_for(call) {
                Some(facts) => facts,
                None => Box::pin(self.facts(link, &session)).await?,
            };
            facts.admit(call)?;
            // It is opened first, so that a server without `WAIT` gets no claim.
            let waiting = match node.waits_for_replicas(call, &facts) {
                true => node.replicas.waiting_session().await?,
                false => None,
            };
            Ok::<_, Failure>((link, room, session, waiting, facts))
        };
        let (link, room, session, waiting, facts) = self.queued(pin!(prepare)).await?;
        let watch = self.router.watch(link, &session);
        let reply = session.send(&self.command, self.is_asking, &mut self.may_have_landed).await;
        watch.end(&reply);
        let reply = reply.map_err(Failure::Redis)?;
        link.window.note_reply(&reply);
        drop(room);

        match waiting.filter(|_| reply == Value::Int(1)) {
            Some(waiting) => Box::pin(self.wait_for_replicas(node, link, waiting, facts)).await,
            None => Ok(reply),
        }
    }

    /// Learns the other nodes, if the one server in the address is in a Cluster. It may have failed
    /// by the next call, and then only they know who took its place.
    async fn explore(&self, link: &Arc<Link>, session: &Arc<Session>) -> Result<(), Failure> {
        if self.facts(link, session).await?.is_cluster {
            self.router.read_again().await?;
        } else {
            self.router.topology.note_explored();
        }
        Ok(())
    }

    /// Repeats a write that has landed by way of `link`, on the session that waits.
    async fn wait_for_replicas(
        &mut self,
        node: &Node,
        link: &Arc<Link>,
        waiting: Arc<Session>,
        facts: Facts,
    ) -> Result<Value, Failure> {
        self.may_have_landed = true;
        let watch = self.router.watch(&node.replicas, &waiting);
        let waited = waiting.send(&self.command, self.is_asking, &mut self.may_have_landed).await;
        watch.end(&waited);
        match &waited {
            Ok(_) => {
                if let Some(placeholder) = facts.placeholder() {
                    placeholder.note_answer();
                }
            }
            // The replica that did not answer may have just gone, or never have been there.
            Err(error) if error.kind() == ErrorKind::Client => {
                let session = self.queued(pin!(link.session())).await?;
                session.survey.forget();
                let facts = self.queued(pin!(self.facts(link, &session))).await?;
                node.note_silence(&facts);
                if !node.waits_for_replicas(self.call, &facts) {
                    facts.admit(self.call)?;
                    return Ok(Value::Int(1));
                }
            }
            // The next connection finds out whether `WAIT` is still allowed.
            Err(error) if refuses_wait(error) => node.replicas.close(&waiting),
            _ => {}
        }
        waited.map_err(Failure::Redis)
    }

    /// Where to try again after a failure at `node`, if that may help.
    async fn next_after(&mut self, failure: Failure, node: &Node) -> Result<Arc<Node>, StoreError> {
        match failure {
            Failure::Redis(error) => {
                if let Some((to, _)) = error.redirect_node() {
                    return self.follow(to, error.code() == Some("ASK"), node).await;
                }
                self.may_have_landed |= error.code().is_none();
                self.router.doubt();
                if !needs_new_connection(&error) || self.retries == MAX_RETRIES {
                    return Err(explain(error));
                }
                self.route_again().await
            }
            Failure::Unsent(error) if error.may_lose() => Err(error),
            // Only another node can do better.
            Failure::Unsent(error) => {
                self.router.doubt();
                if self.retries == MAX_RETRIES || Instant::now() >= self.call.send_by() {
                    return Err(error);
                }
                Some(self.route_again().await?).filter(|next| next.host != node.host).ok_or(error)
            }
        }
    }

    /// The node that `from` has sent the call on to.
    async fn follow(
        &mut self,
        to: &str,
        is_asking: bool,
        from: &Node,
    ) -> Result<Arc<Node>, StoreError> {
        self.router.topology.meet_cluster()?;
        self.is_asking = is_asking;
        if !is_asking {
            self.router.doubt();
        }
        let (name, port) = to.rsplit_once(':').unwrap_or_default();
        if name == UNNAMED {
            self.queued(pin!(self.router.read().0)).await?;
            return self.route().await;
        }
        Ok(self.router.node_at(&host_beside(&from.host, name, port.parse().unwrap_or(0))))
    }

    async fn route_again(&mut self) -> Result<Arc<Node>, StoreError> {
        self.retries += 1;
        self.router.read_again().await?;
        self.route().await
    }

    fn give_up(&self, error: StoreError) -> StoreError {
        if self.may_have_landed { error.perhaps_applied() } else { error }
    }

    async fn facts(&self, link: &Arc<Link>, session: &Arc<Session>) -> Result<Facts, Failure> {
        let watch = self.router.watch(link, session);
        let facts =
            session.survey.facts(&session.connection, Toward::Key(self.command.key())).await;
        watch.end(&facts);
        facts.map_err(Failure::Redis)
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
