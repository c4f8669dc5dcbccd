//! One connection, with what has been learnt about its server.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use deadpool_redis::redis::{RedisResult, Value};
use tokio::time::Instant;

use super::{batch::Batches, connection::Connection, facts::Survey};
use crate::store::redis::{
    command::{Command, Form, Shortcut},
    errors::failed,
};

pub(crate) struct Session {
    pub connection: Connection,
    pub opened_at: Instant,
    pub(super) survey: Survey,
    pub(super) batches: Arc<Batches>,
    /// By [`Shortcut`], whether the server has answered it with a syntax error.
    lacks: [AtomicBool; 2],
}

impl Session {
    pub(super) fn new(connection: Connection, replicas: u32, survey: Survey) -> Arc<Self> {
        let batches = Batches::new(connection.clone(), replicas);
        let (opened_at, lacks) = (Instant::now(), Default::default());
        Arc::new(Self { connection, opened_at, survey, batches, lacks })
    }

    pub fn waits(&self) -> bool {
        self.batches.waits()
    }

    /// Sends a command in its cheapest form, and then in surer ones until a reply decides it.
    /// Sets `may_have_landed` if a form that failed may have written.
    pub async fn send(
        &self,
        command: &Arc<Command>,
        is_asking: bool,
        may_have_landed: &mut bool,
    ) -> RedisResult<Value> {
        let mut form = match command.cheapest_form() {
            _ if is_asking => Form::Asking,
            // A claim may have gone as a plain command, so its server may not know the script.
            _ if self.waits() => Form::InFull,
            Form::Plain(shortcut) if self.lacks[shortcut as usize].load(Relaxed) => Form::Shared,
            form => form,
        };
        loop {
            let reply = self.batches.join(command, form).await;
            let Some(reply) = reply.map_err(|_| failed("the runtime is stopping"))?? else {
                // On its own, it gets an error of its own.
                (form, *may_have_landed) = (Form::Alone, true);
                continue;
            };
            form = match (form, reply.extract_error()) {
                (Form::Plain(Shortcut::Claim), Ok(Value::Nil))
                | (Form::Plain(Shortcut::Swap), Ok(Value::Okay)) => return Ok(Value::Int(1)),
                (Form::Plain(Shortcut::Claim), Ok(found @ Value::BulkString(_))) => {
                    return Ok(found);
                }
                (_, Err(error)) if error.redirect_node().is_some() => return Err(error),
                (Form::Plain(shortcut), Err(error)) if error.code() == Some("ERR") => {
                    self.lacks[shortcut as usize].store(true, Relaxed);
                    // A proxy also says this when it has lost its server's reply.
                    *may_have_landed = true;
                    Form::Alone
                }
                (Form::Plain(_), _) => Form::Alone,
                (Form::Shared | Form::Alone, Err(error)) if error.code() == Some("NOSCRIPT") => {
                    Form::InFull
                }
                (_, reply) => return reply,
            };
        }
    }
}
