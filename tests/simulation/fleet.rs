//! Three servers that declare a story's tasks, and what a person can find out through them.

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
    sync::Arc,
    time::Duration,
};

use futures::TryStreamExt;
use idempotent_core::{Engine, Lookup, RefusalCode, Task, Unfinished};
use tokio::time::{Instant, sleep, sleep_until};

use crate::{ms, network::Node, plan::Stage, world::World};

pub const SERVERS: usize = 3;
/// The place of a server that has both stores throughout a move.
const HAS_BOTH: usize = 1;

/// Longer than a task waits for a server that can read its input.
const PATIENCE: Duration = Duration::from_secs(8 * 60);

pub struct Server<T> {
    pub node: Node,
    pub engine: Engine,
    pub tasks: T,
}

type Declare<T> = dyn Fn(&Engine, &Node) -> T;

pub struct Fleet<T> {
    pub world: Arc<World>,
    declare: Box<Declare<T>>,
    servers: RefCell<Vec<Rc<Server<T>>>>,
    started: Cell<usize>,
}

/// Where a task stands.
pub enum Seen {
    Result(u64),
    /// It has ended, and its result is not kept.
    Unavailable,
    Held(Box<Unfinished>),
    Nowhere,
}

impl Seen {
    pub fn result(&self) -> Option<u64> {
        if let Self::Result(result) = self { Some(*result) } else { None }
    }
}

impl<T> Fleet<T> {
    pub fn start(world: &Arc<World>, declare: impl Fn(&Engine, &Node) -> T + 'static) -> Self {
        let (servers, started) = Default::default();
        let fleet = Self { world: world.clone(), declare: Box::new(declare), servers, started };
        fleet.servers.replace((0..SERVERS).map(|place| fleet.new_server(place)).collect());
        fleet
    }

    fn new_server(&self, place: usize) -> Rc<Server<T>> {
        let node = Node::new(self.world.clone(), self.started.replace(self.started.get() + 1));
        let stage = self.world.plan.stages[self.world.below(2) as usize];
        let engine =
            node.engine(if self.is_moving() && place == HAS_BOTH { Stage::Both } else { stage });
        Rc::new(Server { tasks: (self.declare)(&engine, &node), node, engine })
    }

    pub fn at(&self, place: usize) -> Rc<Server<T>> {
        self.servers.borrow()[place].clone()
    }

    pub fn any(&self) -> Rc<Server<T>> {
        self.at(self.world.below(SERVERS as u64) as usize)
    }

    /// A server from which to settle and erase. During a move, that takes both stores.
    pub fn for_staff(&self) -> Rc<Server<T>> {
        if self.is_moving() { self.at(HAS_BOTH) } else { self.any() }
    }

    fn is_moving(&self) -> bool {
        self.world.plan.stages.contains(&Stage::Both)
    }

    /// Starts a new server, and gives the old one `grace` to drain before its process ends.
    pub async fn replace(&self, place: usize, grace: Duration) {
        let new = self.new_server(place);
        let old = std::mem::replace(&mut self.servers.borrow_mut()[place], new);
        if !old.engine.drain(grace).await && !old.node.has_crashed() {
            self.world.note("drain-gave-up", place as u64);
        }
        old.node.crash();
    }

    pub async fn restart_the_dead(&self) {
        for place in 0..SERVERS {
            if self.at(place).node.has_crashed() {
                self.replace(place, Duration::ZERO).await;
            }
        }
    }

    /// Crashes, cuts off, blocks and pauses servers until the storm is over.
    pub async fn suffer(&self) {
        loop {
            sleep(ms(self.world.below(3000))).await;
            if !self.world.is_stormy() {
                return;
            }
            let node = self.any().node.clone();
            match self.world.below(4) {
                0 => node.crash(),
                1 => node.cut_off(),
                2 => node.block_worker(),
                _ => node.pause(),
            }
            self.restart_the_dead().await;
        }
    }

    pub async fn await_calm(&self) {
        sleep_until(self.world.calm_begins()).await;
    }

    /// Submits until some server accepts it, with the key as its input.
    pub async fn submit(&self, key: u64, task: impl Fn(&T) -> &Task<u64, u64>) {
        let submit = async || {
            let server = self.any();
            let submitted = server.node.on_worker(task(&server.tasks).submit(key, &key)).await;
            matches!(submitted, Some(Ok(())))
        };
        self.world.require(until(submit).await, "a task is never accepted");
        self.world.accept(key);
    }

    /// Looks once. `Nowhere` also if the server that was asked has died.
    pub async fn look(&self, lookup: &Lookup) -> Seen {
        let engine = self.any().engine.clone();
        match engine.result(lookup).await {
            Ok(Some(result)) => return Seen::Result(result),
            Err(refusal) if refusal.code() == RefusalCode::ResponseUnavailable => {
                return Seen::Unavailable;
            }
            _ => {}
        }
        let Ok(Some(own)) = engine.find_unfinished(lookup).await else { return Seen::Nowhere };
        let held: Vec<_> = engine.held().try_collect().await.unwrap_or_default();
        let listed = held.into_iter().find(|it| it.name() == own.name());
        listed.map_or(Seen::Nowhere, |it| Seen::Held(Box::new(it)))
    }

    /// Waits until an accepted task has ended, or is in `held()`.
    pub async fn await_seen(&self, lookup: &Lookup) -> Seen {
        let mut seen = Seen::Nowhere;
        let is_seen = async || {
            seen = self.look(lookup).await;
            !matches!(seen, Seen::Nowhere)
        };
        self.world.require(until(is_seen).await, "an accepted task stays unseen");
        seen
    }
}

/// Asks less and less often. Returns false if it never came true.
pub async fn until(mut is_true: impl AsyncFnMut() -> bool) -> bool {
    let began = Instant::now();
    while began.elapsed() < PATIENCE {
        if is_true().await {
            return true;
        }
        sleep((began.elapsed() / 8).max(ms(500))).await;
    }
    false
}
