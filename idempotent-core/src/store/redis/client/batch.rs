//! Gathers the calls that a thread makes at about the same time into one write.
//!
//! Each write to the socket costs the client more than its bytes, and starting a script costs
//! Redis more than a call's own work. A small batch stays open for one more turn of the event
//! loop. It never waits for a timer or for input, so an idle worker sends a lone call at once.

use std::{collections::VecDeque, pin::pin, sync::Arc};

use deadpool_redis::redis::{self, Pipeline, RedisResult, Value};
use futures::future::{Either, select};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::{
    connection::{Connection, Toward},
    keyspace::Keyspace,
    recent::Recent,
};
use crate::store::redis::{
    command::{Command, Form, shared_script},
    errors::failed,
};

/// These bound how long one script keeps Redis from its other clients.
const MAX_CALLS: usize = 64;
const MAX_BYTES: usize = 64 << 10;

/// A batch of this many is sent without another turn. Waiting for more would gather most of a
/// worker's requests into one batch, and leave it idle while Redis works.
const ENOUGH_CALLS: usize = 16;

/// How long Redis waits for replicas.
const REPLICA_WAIT_MS: u32 = 500;

/// A session's unsent batches. Each has a task, which sends the oldest.
pub(super) struct Batches {
    connection: Connection,
    /// If not 0, this is for claims that have landed. Each batch writes them again and ends with a
    /// `WAIT` for this many replicas, which covers only its own connection's writes.
    replicas: u32,
    pub proofs: Recent<Keyspace>,
    unsent: Mutex<VecDeque<Batch>>,
    /// `WAIT` blocks its connection, so the next batch gathers meanwhile.
    waiting: tokio::sync::Mutex<()>,
}

type Entry = (Arc<Command>, Form);

/// `None` if the command shared a script that failed it.
type Reply = RedisResult<Option<Value>>;

#[derive(Default)]
struct Batch {
    commands: Vec<Entry>,
    callers: Vec<oneshot::Sender<Reply>>,
    bytes: usize,
}

impl Batches {
    pub fn new(connection: Connection, replicas: u32) -> Arc<Self> {
        let (unsent, waiting) = Default::default();
        Arc::new(Self { connection, replicas, proofs: Recent::new(), unsent, waiting })
    }

    pub fn waits(&self) -> bool {
        self.replicas > 0
    }

    /// Sends a command with the next batch.
    pub fn join(self: &Arc<Self>, command: &Arc<Command>, form: Form) -> oneshot::Receiver<Reply> {
        let ((caller, reply), mut unsent) = (oneshot::channel(), self.unsent.lock());
        let mut batch = match unsent.pop_back() {
            Some(batch) if self.fits(&batch, command) => batch,
            full => {
                unsent.extend(full);
                tokio::spawn(self.clone().send_oldest());
                let (commands, callers) =
                    (Vec::with_capacity(2 * ENOUGH_CALLS), Vec::with_capacity(2 * ENOUGH_CALLS));
                Batch { commands, callers, bytes: 0 }
            }
        };
        batch.bytes += command.size();
        batch.commands.push((command.clone(), form));
        batch.callers.push(caller);
        unsent.push_back(batch);
        reply
    }

    fn fits(&self, batch: &Batch, command: &Command) -> bool {
        let is_small =
            batch.commands.len() < MAX_CALLS && batch.bytes + command.size() <= MAX_BYTES;
        // A Cluster pool sends a whole write to its first key's node.
        !self.connection.routes_by_itself() && (is_small || self.waits())
    }

    async fn send_oldest(self: Arc<Self>) {
        let Self { unsent, waiting, .. } = &*self;
        let takes_turns = self.waits() && !self.connection.routes_by_itself();
        let _turn = if takes_turns { Some(waiting.lock().await) } else { None };
        if unsent.lock().front().is_some_and(|batch| batch.commands.len() < ENOUGH_CALLS) {
            tokio::task::yield_now().await;
        }
        let Batch { mut commands, mut callers, .. } = unsent.lock().pop_front().unwrap_or_default();
        // A claim that was given up on must not land after its undo.
        while let Some(at) = callers.iter().rposition(oneshot::Sender::is_closed) {
            callers.remove(at);
            commands.remove(at);
        }
        let all_gave_up = async {
            for caller in &mut callers {
                caller.closed().await;
            }
        };
        let replies = match select(pin!(all_gave_up), pin!(self.write(&mut commands))).await {
            Either::Left(_) => return,
            Either::Right((replies, _)) => replies,
        };
        let mut replies = replies.map(Vec::into_iter);
        for caller in callers {
            let reply = replies.as_mut().map(|replies| replies.next().flatten());
            let _ = caller.send(reply.map_err(|error| error.clone()));
        }
    }

    /// Sends the commands, of which there is at least one, and gives each its reply.
    async fn write(&self, commands: &mut [Entry]) -> RedisResult<Vec<Option<Value>>> {
        // Commands share a script only under one prefix, which has shown to be one keyspace.
        let (has_company, mut proof) = (commands.len() > 1, None);
        let mut shares = |prefix| {
            let is_one = || has_company && self.proofs.is_one(&self.connection, prefix);
            *proof.get_or_insert_with(|| (prefix, is_one())) == (prefix, true)
        };
        let (mut pipeline, mut shared) = (Pipeline::with_capacity(commands.len() + 1), Vec::new());
        for (command, form) in commands.iter_mut() {
            match (&**command, *form) {
                (Command::Record(record), Form::Shared) if shares(record.id.prefix()) => {
                    shared.push(record);
                    continue;
                }
                (_, Form::Shared) => *form = Form::Alone,
                (_, Form::Asking) => _ = pipeline.cmd("ASKING"),
                _ => {}
            }
            pipeline.add_command(command.in_form(*form));
        }
        let sharers = shared.len();
        if sharers > 0 {
            pipeline.add_command(shared_script(&shared, false));
        }
        if self.waits() {
            pipeline.add_command(redis::cmd("WAIT").arg(self.replicas).arg(REPLICA_WAIT_MS).take());
        }

        let (first, form) = &commands[0];
        let toward = if *form == Form::Asking { Toward::Any } else { Toward::Key(first.key()) };
        let mut replies = self.connection.send_all(pipeline, toward).await?;
        if self.waits() {
            let count = replies.pop().unwrap_or_default().extract_error()?;
            if !matches!(count, Value::Int(count) if count >= self.replicas.into()) {
                return Err(failed("too few replicas acknowledged the claim"));
            }
        }
        let from_shared = match replies.pop_if(|_| sharers > 0) {
            Some(only) if sharers == 1 => vec![only],
            Some(Value::Array(all)) if all.len() == sharers => all,
            _ => Vec::new(),
        };
        let (mut replies, mut from_shared) = (replies.into_iter(), from_shared.into_iter());
        let reply = |(_, form): &Entry| match form {
            Form::Shared => from_shared.next().filter(|it| !matches!(it, Value::ServerError(_))),
            Form::Asking => replies.nth(1),
            _ => replies.next(),
        };
        Ok(commands.iter().map(reply).collect())
    }
}
