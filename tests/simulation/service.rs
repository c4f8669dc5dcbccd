//! A service on the real engine, which uses it as the actix adapter does.

use std::{sync::Arc, time::Duration};

use idempotent_core::{
    __private::{Begin, Caller, Claim, Key, Policy, Request, Response, Verdict, fingerprint_of},
    Attempt, Engine, OnUnknown, Refusal, RefusalCode,
};
use tokio::time::{Instant, sleep};

use super::{
    LEASE, Mode, Removed,
    history::{Asker, End, Finding},
    ms,
    network::{Node, World},
};

#[derive(Clone)]
pub struct Service {
    pub node: Node,
    pub process: usize,
    world: Arc<World>,
    engine: Engine,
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

fn response_of(run: usize) -> Response {
    Response::new(200, [], Some(run.to_string().into()))
}

impl Service {
    pub fn start(world: &Arc<World>, process: usize) -> Self {
        let (node, mode) = (Node::new(world.clone()), world.plan.mode);
        let holds = mode == Mode::Hold || (mode == Mode::Mixed && process.is_multiple_of(2));
        let policy = Policy {
            ttl: Duration::from_secs(3600),
            lease: LEASE,
            wait: ms(150),
            on_unknown: if holds { OnUnknown::Hold } else { OnUnknown::Rerun },
            recovers: mode == Mode::Recover,
            ..Policy::DEFAULT
        };
        let engine = Engine::new(node.clone()).store_timeout(ms(200));
        Self { node, process, world: world.clone(), engine, policy }
    }

    pub async fn serve(&self, ask: Ask) -> (Asker, Reply) {
        let asker = Asker {
            work: ask.work,
            variant: ask.variant,
            process: self.process,
            holds: self.policy.on_unknown == OnUnknown::Hold,
            arrived: self.world.history.lock().note(ask.work, self.process),
        };
        let reply = self.node.host(self.answer(ask, asker)).await.unwrap_or(Ok(Reply::Crashed));
        let reply = reply.unwrap_or_else(|refusal| {
            self.world.history.lock().note(refusal.code().as_str(), asker.arrived);
            Reply::Refused(refusal.code())
        });
        (asker, reply)
    }

    async fn answer(&self, ask: Ask, asker: Asker) -> Result<Reply, Refusal> {
        let history = &self.world.history;
        let request = Request {
            operation: ask.work.into(),
            caller: Caller::default(),
            key: Key::from_value(&ask.key)?.unwrap(),
            fingerprint: fingerprint_of(&(ask.variant & 1))?,
            credentials: Some(fingerprint_of(&(ask.variant & 2))?),
            business_key: self.world.plan.business_keys.then_some([7; 32]),
        };
        let wants = self.engine.wants(request, &self.policy);
        let claim = match self.engine.begin(wants, &self.policy, &tracing::Span::none()).await? {
            Begin::Replay(response) => {
                history.lock().replayed(&asker, serde_json::from_slice(response.body()?).unwrap());
                return Ok(Reply::Replayed);
            }
            Begin::Run(claim) => claim,
            Begin::Recover(claim) => {
                self.renewing(&claim, self.take_time()).await;
                let finding = history.lock().find(&asker);
                match finding {
                    Finding::Done(run) => {
                        claim.finish(Verdict::Store(response_of(run)), true).await?;
                        return Ok(Reply::Ran(End::Succeeded));
                    }
                    Finding::Pending => return Err(claim.keep_held().await),
                    Finding::NotDone => claim.confirm().await.map(|()| claim)?,
                }
            }
        };
        let run = history.lock().start(asker);
        let end = self.renewing(&claim, self.handle(claim.attempt(), asker, run)).await;
        let end = end.unwrap_or(End::Unknown);
        history.lock().end(run, end);
        let verdict = match end {
            End::Succeeded => Verdict::Store(response_of(run)),
            End::Declined => Verdict::Free,
            End::Unknown => Verdict::Unknown,
        };
        claim.finish(verdict, end == End::Succeeded).await?;
        Ok(Reply::Ran(end))
    }

    async fn renewing<T>(&self, claim: &Claim, work: impl Future<Output = T>) -> T {
        match self.world.plan.removed {
            Removed::Renewal => work.await,
            _ => claim.renewing(work).await,
        }
    }

    /// Mostly a moment, and sometimes longer than the lease.
    async fn take_time(&self) {
        let longest = if self.world.below(3) == 0 { 2 * LEASE } else { ms(50) };
        sleep(ms(self.world.below(longest.as_millis() as u64))).await;
    }

    async fn handle(&self, attempt: &Attempt, asker: Asker, run: usize) -> Result<End, Refusal> {
        let history = &self.world.history;
        let fails = || Instant::now() < self.world.storm_ends && self.world.below(4) == 0;
        for step in ["reserve", "verify"].into_iter().filter(|_| self.world.plan.steps) {
            let work = async {
                history.lock().step_runs(&asker, step);
                self.take_time().await;
                Ok::<_, Refusal>(run)
            };
            let result_of = attempt.step(step, work).await?;
            history.lock().step_saved(&asker, step, result_of);
            if fails() {
                return Ok(End::Declined);
            }
        }
        self.take_time().await;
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
