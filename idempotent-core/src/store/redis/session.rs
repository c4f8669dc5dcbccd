//! One connection, and the forms in which a batch of calls travels on it.

use std::{
    borrow::Borrow,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use deadpool_redis::redis::{self, ErrorKind, Pipeline, RedisError, RedisResult, Value};
use parking_lot::Mutex;
use tokio::{sync::oneshot, time::Instant};

use super::{
    batch::{Batch, Open, Opened, while_wanted},
    command::{Action, Command, Shortcut, Writes},
    dial::Dialled,
    keyspace::Proofs,
    survey::Survey,
    wire::{Toward, Wire},
};
use crate::record::Glimpse;

/// How long Redis waits for replicas.
const REPLICA_WAIT_MS: u32 = 500;

/// `None` asks the caller to send its script alone.
type Answer = RedisResult<Option<Value>>;

pub(super) struct Session {
    dialled: Dialled,
    pub opened_at: Instant,
    pub proofs: Proofs,
    pub survey: Survey,
    /// If not 0, this is for claims that have landed. Each batch writes them again and ends with a
    /// `WAIT` for this many replicas, which covers only its own connection's writes.
    replicas: u32,
    /// `WAIT` blocks its connection, so the next batch gathers meanwhile.
    waiting: tokio::sync::Mutex<()>,
    /// By [`Shortcut`], whether the server has answered it with a syntax error.
    lacks: [AtomicBool; 2],
    open: Mutex<Open<Arc<Command>, Answer>>,
}

impl Session {
    pub fn new(dialled: Dialled, replicas: u32, survey: Survey) -> Arc<Self> {
        let (proofs, waiting, lacks, open) = Default::default();
        let opened_at = Instant::now();
        Arc::new(Self { dialled, opened_at, proofs, survey, replicas, waiting, lacks, open })
    }

    pub fn waits(&self) -> bool {
        self.replicas > 0
    }

    pub fn wire(&self) -> &Wire {
        &self.dialled.wire
    }

    /// Gives the reply of the call's script, in whichever form the call went.
    pub async fn send(self: &Arc<Self>, command: &Arc<Command>) -> RedisResult<Value> {
        let answer = match self.wire().routes_by_itself() {
            _ if command.goes_alone && self.replicas == 0 => None,
            true => self.send_now(&[&**command]).await?.pop().flatten(),
            false => self.join(command).await.map_err(|_| failed("the runtime is stopping"))??,
        };
        match answer {
            Some(reply) => Ok(reply),
            None if self.replicas > 0 => Err(failed("too few replicas acknowledged the claim")),
            None => self.send_alone(command).await.inspect(|it| self.note_written(command, it)),
        }
    }

    /// The next write can then name the bytes that it replaces, and needs no script.
    fn note_written(&self, command: &Command, reply: &Value) {
        if matches!(reply, Value::Int(1))
            && !self.lacks[Shortcut::Swap as usize].load(Relaxed)
            && let (true, Action::Record { new: Some((claim, _)), .. }) =
                (command.writes != Writes::Other, &command.action)
        {
            *command.id.written().lock() = Some(claim.clone());
        }
    }

    async fn send_alone(&self, command: &Command) -> RedisResult<Value> {
        match self.wire().send(&command.script(false)).await? {
            reply if code(&reply) == Some("NOSCRIPT") => {
                self.wire().send(&command.script(true)).await
            }
            reply => Ok(reply),
        }
    }

    /// As [`send`](Self::send), to a node that the key's slot is still on its way to.
    pub async fn send_asking(&self, command: &Command) -> RedisResult<Value> {
        let mut all = Pipeline::new();
        all.cmd("ASKING").add_command(command.script(true));
        if self.replicas > 0 {
            all.add_command(self.wait());
        }
        match &mut self.wire().send_all(all, Toward::Any).await?[..] {
            [_, reply] => Ok(std::mem::take(reply)),
            [_, reply, count] if self.is_enough(count) => Ok(std::mem::take(reply)),
            _ => Err(failed("too few replicas acknowledged the claim")),
        }
    }

    fn wait(&self) -> redis::Cmd {
        redis::cmd("WAIT").arg(self.replicas).arg(REPLICA_WAIT_MS).take()
    }

    fn is_enough(&self, count: &Value) -> bool {
        matches!(count, Value::Int(count) if *count >= self.replicas.into())
    }

    fn join(self: &Arc<Self>, command: &Arc<Command>) -> oneshot::Receiver<Answer> {
        let bytes = (self.replicas == 0).then(|| command.size());
        let (answered, opened) = self.open.lock().join(command.clone(), bytes);
        if let Some(opened) = opened {
            tokio::spawn(self.clone().send_batch(opened));
        }
        answered
    }

    async fn send_batch(self: Arc<Self>, opened: Opened<Arc<Command>, Answer>) {
        let _turn = match self.replicas {
            0 => None,
            _ => Some(self.waiting.lock().await),
        };
        let Batch { calls, mut answers, .. } = opened.close().await;
        let Some(replies) = while_wanted(&mut answers, self.send_now(&calls)).await else { return };
        let answers = answers.into_iter();
        match replies {
            Ok(values) => answers.zip(values).for_each(|(it, value)| _ = it.send(Ok(value))),
            Err(error) => answers.for_each(|it| _ = it.send(Err(error.clone()))),
        }
    }

    fn form(&self, command: &Command, shares: &mut impl FnMut(&Command) -> bool) -> Form {
        match command.shortcut() {
            _ if self.replicas > 0 => Form::Alone,
            Some(it) if !self.lacks[it as usize].load(Relaxed) => Form::Plain(it),
            _ if matches!(command.action, Action::Record { .. }) && shares(command) => Form::Shared,
            _ => Form::Alone,
        }
    }

    /// Sends the calls in one write, and gives each its reply. One without must go again, alone.
    pub async fn send_now(
        &self,
        calls: &[impl Borrow<Command>],
    ) -> RedisResult<Vec<Option<Value>>> {
        let commands = || calls.iter().map(<_ as Borrow<Command>>::borrow);
        let Some(first) = commands().next() else { return Ok(Vec::new()) };
        let mut is_one = (calls.len() == 1).then_some(false);
        let mut shares = |command: &Command| {
            command.id.prefix() == first.id.prefix()
                && *is_one.get_or_insert_with(|| self.proofs.is_one(self.wire(), first.id.prefix()))
        };
        let forms: Vec<_> = commands().map(|it| self.form(it, &mut shares)).collect();

        let (mut pipeline, mut shared) = (Pipeline::with_capacity(calls.len() + 1), Vec::new());
        for (command, form) in commands().zip(&forms) {
            match form {
                Form::Plain(_) => _ = pipeline.add_command(command.plain()),
                // A claim may have gone as a plain command, so its server may not know the script.
                Form::Alone => _ = pipeline.add_command(command.script(self.replicas > 0)),
                Form::Shared => shared.push(command),
            }
        }
        if !shared.is_empty() {
            pipeline.add_command(Command::shared_script(&shared, false));
        } else if self.replicas > 0 {
            pipeline.add_command(self.wait());
        }
        let mut replies = self.wire().send_all(pipeline, Toward::Key(first.key())).await?;

        let last = (!shared.is_empty() || self.replicas > 0).then(|| replies.pop()).flatten();
        let mut from_shared = match last {
            Some(count) if self.replicas > 0 && !self.is_enough(&count) => {
                count.extract_error()?;
                return Ok(vec![None; calls.len()]);
            }
            Some(only) if shared.len() == 1 => vec![only],
            Some(Value::Array(all)) if all.len() == shared.len() => all,
            _ => Vec::new(),
        }
        .into_iter();
        let mut replies = replies.into_iter();
        let answer = |(form, command): (&Form, &Command)| {
            let reply = match form {
                Form::Plain(shortcut) => self.read_plain(command, *shortcut, replies.next()?),
                Form::Alone => replies.next().filter(|it| code(it) != Some("NOSCRIPT")),
                // On its own, it gets an error of its own.
                Form::Shared => from_shared.next().filter(|it| code(it).is_none()),
            };
            reply.inspect(|reply| self.note_written(command, reply))
        };
        Ok(forms.iter().zip(commands()).map(answer).collect())
    }

    /// What the script would have said, if a plain command's reply is enough to tell.
    fn read_plain(&self, command: &Command, shortcut: Shortcut, reply: Value) -> Option<Value> {
        match (shortcut, &reply) {
            (Shortcut::Claim, Value::Nil) | (Shortcut::Swap, Value::Okay) => Some(Value::Int(1)),
            (Shortcut::Claim, Value::BulkString(found)) if Glimpse::says_finished(found) => {
                Some(reply)
            }
            (Shortcut::Claim, Value::BulkString(_)) => {
                command.id.note_seen();
                None
            }
            (_, Value::ServerError(error)) if matches!(error.code(), "MOVED" | "ASK") => {
                Some(reply)
            }
            (_, Value::ServerError(error)) if error.code() == "ERR" => {
                self.lacks[shortcut as usize].store(true, Relaxed);
                None
            }
            _ => None,
        }
    }
}

#[derive(Clone, Copy)]
enum Form {
    Plain(Shortcut),
    /// In one script with the batch's other calls of this form.
    Shared,
    Alone,
}

fn code(reply: &Value) -> Option<&str> {
    match reply {
        Value::ServerError(error) => Some(error.code()),
        _ => None,
    }
}

fn failed(what: &'static str) -> RedisError {
    (ErrorKind::Client, what).into()
}
