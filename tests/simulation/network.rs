//! Nodes that crash and pause, and the unreliable way from each of them to one store.

use std::{
    future::{pending, poll_fn},
    pin::pin,
    sync::Arc,
    task::{Poll, ready},
    time::Duration,
};

use idempotent_core::adapter::on_this_runtime;
use idempotent_core::{
    Engine,
    store::{self, Record, RecordId, Reply, Revision, Store, StoreError, Stored, async_trait},
};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, sleep_until};

use crate::{
    LEASE, ms,
    plan::{Removed, Stage},
    world::{Answer, Call, RUNNING, World, is_the_librarys, state},
};

#[derive(Clone, Copy, PartialEq)]
enum Fate {
    Delivered,
    Lost,
    ReplyLost,
    Repeated,
    Late,
    RepeatedLate,
}

struct Health {
    crashed: bool,
    paused_until: Instant,
    /// Only its worker stands still, and its keeper goes on.
    blocked_until: Instant,
    cut_off_until: Instant,
    /// In gentle weather, faults keep far enough apart for a live owner to keep its lease.
    spared_until: Instant,
}

/// One process, as the engine's store.
#[derive(Clone)]
pub struct Node {
    pub world: Arc<World>,
    pub process: usize,
    health: Arc<Mutex<Health>>,
    store: usize,
}

impl Node {
    pub fn new(world: Arc<World>, process: usize) -> Self {
        let now = Instant::now();
        let health = Health {
            crashed: false,
            paused_until: now,
            blocked_until: now,
            cut_off_until: now,
            spared_until: now,
        };
        Self { world, process, health: Arc::new(Mutex::new(health)), store: 0 }
    }

    pub fn engine(&self, stage: Stage) -> Engine {
        let [old, new] = [0, 1].map(|store| Engine::new(Indexed(Self { store, ..self.clone() })));
        let engine = match stage {
            Stage::Old => old,
            Stage::Both => new.moving_from(old),
            Stage::New => new,
        };
        on_this_runtime(engine.store_timeout(ms(200)))
    }

    fn may_suffer(&self) -> bool {
        let (now, mut health) = (Instant::now(), self.health.lock());
        let may = now < self.world.storm_ends && now >= health.spared_until;
        if may && !self.world.plan.harsh {
            health.spared_until = now + LEASE / 2;
        }
        may
    }

    fn outage_ends(&self) -> Instant {
        let longest = if self.world.plan.harsh { LEASE * 3 } else { LEASE / 6 };
        Instant::now() + ms(self.world.below(longest.as_millis() as u64))
    }

    pub fn pause(&self) {
        if self.may_suffer() {
            self.health.lock().paused_until = self.outage_ends();
        }
    }

    /// For up to three leases, also in gentle weather.
    pub fn block_worker(&self) {
        self.world.history.lock().note("blocked", 0);
        let time = ms(self.world.below(3 * LEASE.as_millis() as u64));
        self.health.lock().blocked_until = Instant::now() + time;
    }

    pub fn cut_off(&self) {
        if self.may_suffer() {
            self.health.lock().cut_off_until = self.outage_ends();
        }
    }

    pub fn crash(&self) {
        if !std::mem::replace(&mut self.health.lock().crashed, true) {
            self.world.history.lock().crash(self.process);
        }
    }

    pub fn has_crashed(&self) -> bool {
        self.health.lock().crashed
    }

    pub async fn on_worker<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        self.host(|health| health.paused_until.max(health.blocked_until), work).await
    }

    /// Polls `work` only once it `wakes`. `None` if the node crashes first.
    async fn host<T>(
        &self,
        wakes: fn(&Health) -> Instant,
        work: impl Future<Output = T>,
    ) -> Option<T> {
        let (mut work, mut alarm) = (pin!(work), pin!(sleep(Duration::ZERO)));
        poll_fn(|cx| {
            let (crashed, paused_until) = {
                let health = self.health.lock();
                (health.crashed, wakes(&health))
            };
            if crashed {
                return Poll::Ready(None);
            }
            if Instant::now() < paused_until {
                alarm.as_mut().reset(paused_until);
                ready!(alarm.as_mut().poll(cx));
            }
            work.as_mut().poll(cx).map(Some)
        })
        .await
    }

    fn fate(&self) -> Fate {
        use Fate::*;
        if self.world.is_store_out() || Instant::now() < self.health.lock().cut_off_until {
            return Lost;
        }
        let faults = [Lost, ReplyLost, Repeated, Late, RepeatedLate];
        let fault = faults.get(self.world.below(25) as usize);
        fault.copied().filter(|_| self.may_suffer()).unwrap_or(Delivered)
    }

    async fn send(&self, id: &RecordId, call: Call) -> Result<Answer, StoreError> {
        let (store, id, call) = (self.store, id.clone(), Arc::new(call));
        self.deliver(move |world| {
            let (id, call) = (id.clone(), call.clone());
            async move { world.apply(store, &id, &call).await }
        })
        .await
    }

    async fn deliver<T: Send + 'static, F: Future<Output = T> + Send>(
        &self,
        apply: impl Fn(Arc<World>) -> F + Send + 'static,
    ) -> Result<T, StoreError> {
        // The keeper pauses and dies with its node too.
        if self.host(|health| health.paused_until, async {}).await.is_none() {
            return Err(StoreError::unreadable("crashed"));
        }
        let (world, fate) = (self.world.clone(), self.fate());
        let (reply, answer) = tokio::sync::oneshot::channel();
        // A task of its own, since a call that was sent lands whether or not its sender waits.
        tokio::spawn(async move {
            let late = async || {
                world.history.lock().excuse_holds();
                sleep(ms(world.below(2 * LEASE.as_millis() as u64))).await;
            };
            match fate {
                Fate::Lost => return,
                Fate::Late => late().await,
                _ => sleep_until(Instant::now() + world.latency()).await,
            }
            if fate == Fate::Repeated {
                apply(world.clone()).await;
                sleep(ms(world.below(20))).await;
            }
            let answer = apply(world.clone()).await;
            sleep(world.latency()).await;
            if fate != Fate::ReplyLost {
                let _ = reply.send(answer);
            }
            if fate == Fate::RepeatedLate {
                late().await;
                apply(world.clone()).await;
            }
        });
        match answer.await {
            Ok(answer) => Ok(answer),
            Err(_) if self.world.below(2) == 0 => Err(StoreError::unavailable("reset")),
            Err(_) => pending().await,
        }
    }
}

/// A node's way to the store's records and its index.
struct Indexed(Node);

#[async_trait]
impl Store for Indexed {
    async fn call(&self, call: store::Call<'_>) -> Result<Reply, StoreError> {
        let store::Action::Index(op) = call.action() else { return self.0.call(call).await };
        let (id, op, store) = (call.id().clone(), op.clone(), self.0.store);
        let apply = move |world: Arc<World>| {
            let (id, op) = (id.clone(), op.clone());
            async move {
                let call = store::Call::new(&id, store::Action::Index(&op));
                world.stores[store].call(call).await.unwrap()
            }
        };
        self.0.deliver(apply).await
    }

    fn list<'a>(&'a self, listing: &'a store::Listing) -> store::Listed<'a> {
        self.0.world.stores[self.0.store].list(listing)
    }

    async fn ping(&self) -> Result<(), StoreError> {
        Ok(())
    }
}

#[async_trait]
impl Store for Node {
    async fn get(&self, id: &RecordId) -> Result<Option<Stored>, StoreError> {
        Ok(self.send(id, Call::Get).await?.0)
    }

    async fn insert(
        &self,
        id: &RecordId,
        record: &Record,
        keep: Duration,
    ) -> Result<Option<Stored>, StoreError> {
        Ok(self.send(id, Call::Insert(record.clone(), keep)).await?.0)
    }

    async fn replace(
        &self,
        id: &RecordId,
        expected: Revision,
        record: &Record,
        keep: Duration,
    ) -> Result<bool, StoreError> {
        let is_renewal = record.revision().token() == expected.token() && state(record) == RUNNING;
        if is_renewal && self.world.plan.removed == Removed::Renewal {
            return Ok(true);
        }
        Ok(self.send(id, Call::Replace(expected, record.clone(), keep)).await?.1)
    }

    async fn delete(&self, id: &RecordId, expected: Option<Revision>) -> Result<bool, StoreError> {
        self.world.require(expected.is_some() || is_the_librarys(id), "a delete is not fenced");
        Ok(self.send(id, Call::Delete(expected)).await?.1)
    }

    async fn ping(&self) -> Result<(), StoreError> {
        Ok(())
    }
}
