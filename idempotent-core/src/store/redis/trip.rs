//! Takes one call to the node that has its key, through queues, redirections and broken
//! connections.

use std::sync::Arc;

use deadpool_redis::redis::{ErrorKind, RedisError, Value};
use futures::FutureExt;
use tokio::{
    runtime,
    time::{Instant, timeout_at},
};

use super::{
    address::Host,
    command::Command,
    errors::{explain, needs_new_connection, refuses_wait},
    layout::host_beside,
    link::Link,
    node::{Node, Ticket},
    router::Router,
    session::Session,
    source::HANDSHAKE_LIMIT,
    survey::Facts,
};
use crate::store::StoreError;

const MAX_TRIES: usize = 6;

/// A call in flight. If it is dropped unanswered, its connection and the layout are in doubt.
pub(super) struct InFlight<'a>(&'a Arc<Router>, &'a Link, &'a Arc<Session>);

impl<'a> InFlight<'a> {
    pub fn new(router: &'a Arc<Router>, link: &'a Link, session: &'a Arc<Session>) -> Self {
        Self(router, link, session)
    }

    pub fn land(self) {
        std::mem::forget(self);
    }
}

impl Drop for InFlight<'_> {
    fn drop(&mut self) {
        let Self(router, link, session) = *self;
        if runtime::Handle::try_current().is_ok() {
            link.doubt(session);
            router.doubt();
        }
    }
}

enum Failure {
    /// Nothing was sent.
    Unsent(StoreError),
    Redis(RedisError),
}

struct Trip<'a> {
    router: Arc<Router>,
    command: &'a Arc<Command>,
    /// After this, a call that is still in a queue is refused.
    send_by: Instant,
    /// Where a redirection points, and whether it is an `ASK`.
    redirect: Option<(Arc<Node>, bool)>,
    may_have_landed: bool,
}

/// A call that is not done, and the node that failed it, if one did.
pub(super) type Returned = (Command, Option<(RedisError, Host)>);

pub(super) async fn send(
    router: Arc<Router>,
    (command, failure): Returned,
) -> Result<Value, StoreError> {
    let (now, wait) = (Instant::now(), command.id.scope().time_to_send());
    let (send_by, command) =
        (now.checked_add(wait).unwrap_or(now + HANDSHAKE_LIMIT), &Arc::new(command));
    // A reply that could not decide a call does not prove that it changed nothing.
    let may_have_landed = command.goes_alone;
    let mut trip = Trip { router, command, send_by, redirect: None, may_have_landed };
    let first = match failure {
        Some((error, host)) => Err((Failure::Redis(error), Some(host))),
        None => trip.try_once().await,
    };
    let reply = match first {
        Ok(reply) => return Ok(reply),
        Err(failure) => trip.go_on_after(failure).await,
    };
    reply.map_err(|mut error| {
        error.may_have_landed |= trip.may_have_landed;
        error
    })
}

impl Trip<'_> {
    async fn queue<T>(
        &self,
        wait: impl Future<Output = Result<T, StoreError>>,
    ) -> Result<T, Failure> {
        let late = |_| StoreError::unavailable("Redis did not take the call in time");
        let ready = timeout_at(self.send_by, wait).await.map_err(late).flatten();
        ready.map_err(|error| Failure::Unsent(error.unapplied()))
    }

    async fn try_once(&mut self) -> Result<Value, (Failure, Option<Host>)> {
        let key = self.command.key();
        let (node, is_asking) = match self.redirect.take() {
            Some(redirect) => redirect,
            None => (self.queue(self.router.node(key)).await.map_err(|it| (it, None))?, false),
        };
        self.try_at(&node, is_asking).await.map_err(|failure| (failure, Some(node.host.clone())))
    }

    async fn try_at(&mut self, node: &Node, is_asking: bool) -> Result<Value, Failure> {
        let command = self.command;
        let ticket = match node.ticket_now(command) {
            Some(ticket) => ticket,
            None => self.queue(node.ticket(command)).await?,
        };
        let facts = self.facts(&ticket).await?;
        facts.admit(&command.id).map_err(Failure::Unsent)?;
        // It is opened first, so that a server without `WAIT` gets no claim.
        let replicas = match node.replicas_for(command, &facts) {
            Some(link) => self.queue(link.waiting_session()).await?.map(|it| (link, it)),
            None => None,
        };
        let reply = self.exchange(&ticket.lane.link, &ticket.session, is_asking).await?;
        ticket.lane.note_reply(&reply);
        drop(ticket);
        let Some((link, session)) = replicas.filter(|_| reply == Value::Int(1)) else {
            return Ok(reply);
        };
        self.may_have_landed = true;
        let waited = self.exchange(link, &session, is_asking).await;
        match &waited {
            // The replica that did not answer may have just gone.
            Err(Failure::Redis(error)) if error.kind() == ErrorKind::Client => {
                let ticket = self.queue(node.ticket(command)).await?;
                ticket.session.survey.forget();
                if node.replicas_for(command, &self.facts(&ticket).await?).is_none() {
                    return Ok(reply);
                }
            }
            // The next connection finds out whether `WAIT` is still allowed.
            Err(Failure::Redis(error)) if refuses_wait(error) => link.close(&session),
            _ => {}
        }
        waited
    }

    async fn facts(&self, ticket: &Ticket<'_>) -> Result<Facts, Failure> {
        let Ticket { lane, session, .. } = ticket;
        let in_flight = InFlight::new(&self.router, &lane.link, session);
        let facts = self.queue(ticket.facts(self.command).map(Ok)).await?;
        in_flight.land();
        facts.inspect_err(|error| lane.link.close_after(session, error)).map_err(Failure::Redis)
    }

    async fn exchange(
        &self,
        link: &Link,
        session: &Arc<Session>,
        is_asking: bool,
    ) -> Result<Value, Failure> {
        let in_flight = InFlight::new(&self.router, link, session);
        let reply = match is_asking {
            true => session.send_asking(self.command).await,
            false => session.send(self.command).await,
        };
        in_flight.land();
        let error = match reply {
            Ok(Value::ServerError(error)) => error.into(),
            Ok(reply) => return Ok(reply),
            Err(error) => error,
        };
        link.close_after(session, &error);
        Err(Failure::Redis(error))
    }

    /// Follows redirections. After a broken connection or a demoted primary, it tries again: twice,
    /// since the next try may meet another of the node's connections that broke with the first.
    async fn go_on_after(
        &mut self,
        mut last: (Failure, Option<Host>),
    ) -> Result<Value, StoreError> {
        let mut retries = 0..2;
        for _ in 1..MAX_TRIES {
            match last {
                (Failure::Redis(ref error), Some(ref asked))
                    if let Some((to, _)) = error.redirect_node() =>
                {
                    self.router.topology.meet_cluster()?;
                    let (name, port) = to.rsplit_once(':').unwrap_or_default();
                    let host = host_beside(asked, name, port.parse().unwrap_or_default());
                    let is_asking = error.code() == Some("ASK");
                    self.redirect = Some((self.router.node_at(&host), is_asking));
                    if !is_asking {
                        self.router.doubt();
                    }
                }
                (Failure::Redis(error), _) => {
                    self.may_have_landed |= error.code().is_none();
                    let may_mend =
                        error.kind() != ErrorKind::Client && needs_new_connection(&error);
                    if !(may_mend && retries.next().is_some()) {
                        self.router.doubt();
                        return Err(explain(error));
                    }
                    self.router.read_again().await?;
                }
                (Failure::Unsent(error), _) if error.is_eviction => return Err(error),
                (Failure::Unsent(error), tried) => {
                    self.router.doubt();
                    if tried.is_none() || retries.next().is_none() || Instant::now() >= self.send_by
                    {
                        return Err(error);
                    }
                    self.router.read_again().await?;
                    if self.router.node_now(self.command.key()).map(|it| it.host.clone()) == tried {
                        return Err(error);
                    }
                }
            }
            match self.try_once().await {
                Ok(reply) => return Ok(reply),
                Err(failure) => last = failure,
            }
        }
        Err(StoreError::unavailable("Redis keeps redirecting the call").unapplied())
    }
}
