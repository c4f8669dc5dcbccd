//! A service whose handler is work for the engine's own driver, as the actix adapter's is.

use std::{sync::Arc, time::Duration};

use idempotent_core::{
    Attempt, Engine, OnUnknown, Refusal, RefusalCode, Task,
    adapter::{
        Answer, Ending, Finding, Policy, Response, Work, drive, identify,
        request::{Caller, Fingerprint, Key, Request},
    },
};
use tokio::time::sleep;

use crate::{
    LEASE,
    history::{Asker, End, Truth},
    ms,
    network::Node,
    plan::{Mode, Stage},
    tasks,
    world::World,
};

#[derive(Clone)]
pub struct Service {
    pub node: Node,
    pub process: usize,
    world: Arc<World>,
    pub engine: Engine,
    pub task: Task<u64, u64>,
    policy: Policy,
}

#[derive(Clone, Copy)]
pub struct Ask {
    pub work: &'static str,
    pub key: u64,
    pub variant: u8,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reply {
    Ran(End),
    Replayed,
    Refused(RefusalCode),
    Crashed,
}

/// One request's handler, which tells the history what it does.
struct Handler<'a> {
    service: &'a Service,
    asker: Asker,
    /// The run whose result it has, and how that ended.
    outcome: Option<(usize, End)>,
}

impl Work for Handler<'_> {
    async fn recover(&mut self, _: &Attempt) -> Finding {
        self.service.world.take_time().await;
        match self.service.world.history.lock().find(&self.asker) {
            Truth::Done(run) => {
                self.outcome = Some((run, End::Succeeded));
                Finding::Done
            }
            Truth::Pending => Finding::Unknown,
            Truth::NotDone => Finding::NotDone,
        }
    }

    async fn run(&mut self, attempt: &Attempt) -> Ending {
        let history = &self.service.world.history;
        let run = history.lock().start(self.asker);
        let handled = self.service.handle(attempt, self.asker, run).await;
        let (_, end) = *self.outcome.insert((run, *handled.as_ref().unwrap_or(&End::Unknown)));
        history.lock().end(run, end);
        match handled {
            Ok(End::Succeeded) => Ending::Succeeded,
            // After a step, any other 4xx is stored, as a success is.
            Ok(End::Declined) if self.service.world.plan.steps => Ending::Deferred,
            Ok(End::Declined) => Ending::Declined,
            Ok(End::Unknown) => Ending::Failed,
            Err(_) => Ending::Interrupted,
        }
    }

    async fn result(&mut self) -> Response {
        Response::new(200, [], Some(self.outcome.unwrap().0.to_string().into()))
    }
}

impl Service {
    pub fn in_turn(world: &Arc<World>, process: usize) -> Self {
        Self::start(world, process, world.plan.stages[world.below(2) as usize])
    }

    pub fn start(world: &Arc<World>, process: usize, stage: Stage) -> Self {
        let (node, mode) = (Node::new(world.clone(), process), world.plan.mode);
        let holds = mode == Mode::Hold || (mode == Mode::Mixed && process.is_multiple_of(2));
        let policy = Policy {
            ttl: Duration::from_secs(3600),
            lease: LEASE,
            wait: ms(150),
            on_unknown: if holds { OnUnknown::Hold } else { OnUnknown::Rerun },
            recovers: mode == Mode::Recover,
            ..Policy::DEFAULT
        };
        let engine = node.engine(stage);
        let task = tasks::declare(&engine, &node);
        Self { node, process, world: world.clone(), engine, task, policy }
    }

    pub async fn serve(&self, ask: Ask) -> (Asker, Reply) {
        let asker = Asker {
            work: ask.work,
            variant: ask.variant,
            process: self.process,
            holds: self.policy.on_unknown == OnUnknown::Hold,
            arrived: self.world.history.lock().note(ask.work, self.process),
        };
        let reply =
            self.node.on_worker(self.answer(ask, asker)).await.unwrap_or(Ok(Reply::Crashed));
        let reply = reply.unwrap_or_else(|refusal| {
            self.world.history.lock().note(refusal.code().as_str(), asker.arrived);
            Reply::Refused(refusal.code())
        });
        (asker, reply)
    }

    async fn answer(&self, ask: Ask, asker: Asker) -> Result<Reply, Refusal> {
        let history = &self.world.history;
        let (key, body) =
            (Key::from_value(&ask.key)?.unwrap(), Fingerprint::of_value(&(ask.variant & 1))?);
        let request = Request {
            credentials: Some(Fingerprint::of_value(&(ask.variant & 2))?),
            business_key: self.world.plan.business_keys.then_some([7; 32]),
            ..Request::new(ask.work.into(), Caller::default(), key, body)
        };
        let identity = identify(&self.engine, request);
        let mut handler = Handler { service: self, asker, outcome: None };
        match drive(&self.engine, &self.policy, Some(&identity), &mut handler).await? {
            Answer::Replayed(response) => {
                history.lock().replayed(&asker, serde_json::from_slice(response.body()?).unwrap());
                Ok(Reply::Replayed)
            }
            _ => Ok(Reply::Ran(handler.outcome.unwrap().1)),
        }
    }

    async fn handle(&self, attempt: &Attempt, asker: Asker, run: usize) -> Result<End, Refusal> {
        let history = &self.world.history;
        let fails = || self.world.is_stormy() && self.world.below(4) == 0;
        for step in ["reserve", "verify"].into_iter().filter(|_| self.world.plan.steps) {
            let work = async {
                history.lock().step_runs(&asker, step);
                self.world.take_time().await;
                Ok::<_, Refusal>(run)
            };
            let result_of = attempt.step(step, work).await?;
            history.lock().step_saved(&asker, step, result_of);
            if fails() {
                return Ok(End::Declined);
            }
        }
        self.world.take_time().await;
        for end in [End::Declined, End::Unknown] {
            if fails() {
                return Ok(end);
            }
        }
        history.lock().effect(run);
        sleep(ms(self.world.below(100))).await;
        Ok(if fails() { End::Unknown } else { End::Succeeded })
    }
}
