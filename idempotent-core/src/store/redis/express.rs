//! The way that nearly every call takes: routed and sent with its batch, in one task.
//!
//! A request's own task then runs little code, which is cold each time. A call that would have to
//! wait, or that fails, goes back to its caller for a `trip` of its own.

use std::{sync::Arc, time::Duration};

use deadpool_redis::redis::{RedisError, Value};
use futures::{FutureExt, future::join_all};
use tokio::{sync::oneshot::Sender, time::timeout};

use super::{
    address::Host,
    batch::{Batch, Opened, while_wanted},
    command::Command,
    node::{Node, Ticket},
    router::Router,
    trip::{InFlight, Returned},
};

pub(super) type Answer = Result<Value, Box<Returned>>;

fn give_back(command: Command, answer: Sender<Answer>, failure: Option<(RedisError, Host)>) {
    let _ = answer.send(Err(Box::new((command, failure))));
}

/// A call that has no reply within `limit` gets no answer.
pub(super) async fn send(router: Arc<Router>, opened: Opened<Command, Answer>, limit: Duration) {
    let Batch { calls, answers, .. } = opened.close().await;
    let nodes = Vec::from_iter(calls.iter().map(|command| router.node_now(command.key())));
    let mut groups: Vec<(&Node, Ticket<'_>, Batch<_, _>)> = Vec::new();
    for ((command, answer), node) in calls.into_iter().zip(answers).zip(&nodes) {
        let ticket = node.as_deref().and_then(|node| Some((node, node.ticket_now(&command)?)));
        let Some((node, ticket)) = ticket.filter(|(node, it)| goes_at_once(node, it, &command))
        else {
            give_back(command, answer, None);
            continue;
        };
        let group = match groups.iter().position(|it| Arc::ptr_eq(&it.1.session, &ticket.session)) {
            Some(at) => {
                groups[at].1.merge(ticket);
                &mut groups[at]
            }
            None => groups.push_mut((node, ticket, Batch::with_capacity(nodes.len()))),
        };
        group.2.push(command, answer);
    }
    let send = |(node, ticket, batch)| send_to(&router, node, ticket, batch);
    let _ = timeout(limit, join_all(groups.into_iter().map(send))).await;
}

fn goes_at_once(node: &Node, ticket: &Ticket<'_>, command: &Command) -> bool {
    !ticket.session.wire().routes_by_itself()
        && ticket.facts(command).now_or_never().and_then(Result::ok).is_some_and(|facts| {
            facts.admit(&command.id).is_ok() && node.replicas_for(command, &facts).is_none()
        })
}

async fn send_to(
    router: &Arc<Router>,
    node: &Node,
    ticket: Ticket<'_>,
    Batch { calls, mut answers, .. }: Batch<Command, Answer>,
) {
    let in_flight = InFlight::new(router, &ticket.lane.link, &ticket.session);
    let replies = while_wanted(&mut answers, ticket.session.send_now(&calls)).await;
    let Some(replies) = replies else { return };
    in_flight.land();
    let mut replies = replies.map(Vec::into_iter);
    for (mut command, answer) in calls.into_iter().zip(answers) {
        let error = match replies.as_mut().map(|replies| replies.next().flatten()) {
            Ok(Some(Value::ServerError(error))) => error.into(),
            Ok(Some(reply)) => {
                ticket.lane.note_reply(&reply);
                let _ = answer.send(Ok(reply));
                continue;
            }
            Ok(None) => {
                command.goes_alone = true;
                give_back(command, answer, None);
                continue;
            }
            Err(error) => error.clone(),
        };
        ticket.lane.link.close_after(&ticket.session, &error);
        give_back(command, answer, Some((error, node.host.clone())));
    }
}
