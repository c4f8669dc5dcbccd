//! A job books an order with `step_in`, and refunds it if that fails. The database loses the replies to
//! commits, and lands them late.

use std::{collections::HashMap, sync::Arc};

use futures::future::{join, join_all};
use idempotent_core::{Attempt, Database, Dialect, Job, Outcome, SqlError, SqlPool};
use parking_lot::Mutex;
use tokio::{sync::OwnedMutexGuard, time::sleep};

use crate::{
    LEASE,
    fleet::{Fleet, until},
    ms,
    world::World,
};

const ORDERS: u64 = 4;

#[derive(Default)]
struct Tables {
    locks: HashMap<String, Arc<tokio::sync::Mutex<()>>>,
    receipts: HashMap<String, String>,
    /// By order, the runs that have committed.
    booked: HashMap<u64, Vec<u64>>,
    refunded: Vec<u64>,
    runs: u64,
}

/// As much of PostgreSQL as receipts use.
#[derive(Clone)]
struct Pool {
    world: Arc<World>,
    tables: Arc<Mutex<Tables>>,
}

struct Open {
    pool: Pool,
    booking: Option<(u64, u64)>,
    receipt: Option<(String, String, OwnedMutexGuard<()>)>,
}

impl Open {
    fn land(self) {
        let mut tables = self.pool.tables.lock();
        if let Some((order, run)) = self.booking {
            tables.booked.entry(order).or_default().push(run);
            self.pool.world.note("committed", order);
        }
        if let Some((id, receipt, _lock)) = self.receipt {
            tables.receipts.insert(id, receipt);
        }
    }
}

impl SqlPool for Pool {
    type Transaction = Open;

    fn dialect(&self) -> Dialect {
        Dialect::Postgres
    }

    async fn begin(&self) -> Result<Open, SqlError> {
        if self.world.is_stormy() && self.world.below(8) == 0 {
            return Err("the database is away".into());
        }
        Ok(Open { pool: self.clone(), booking: None, receipt: None })
    }

    async fn run(open: &mut Open, sql: &str, texts: &[&str]) -> Result<Vec<String>, SqlError> {
        sleep(open.pool.world.latency()).await;
        let committed = || open.pool.tables.lock().receipts.get(texts[0]).cloned();
        if sql.starts_with("SELECT receipt") {
            return Ok(Vec::from_iter(committed()));
        }
        if !sql.starts_with("INSERT") {
            return Ok(Vec::new());
        }
        let row = open.pool.tables.lock().locks.entry(texts[0].into()).or_default().clone();
        let lock = row.lock_owned().await;
        if committed().is_some() {
            return Ok(Vec::new());
        }
        open.receipt = Some((texts[0].into(), texts[1].into(), lock));
        Ok(vec![texts[0].into()])
    }

    async fn commit(open: Open) -> Result<(), SqlError> {
        let world = open.pool.world.clone();
        if open.booking.is_none() || !world.is_stormy() || world.below(3) == 0 {
            open.land();
            return Ok(());
        }
        world.note("reply-lost", 0);
        let (delay, lands) = (ms(world.below(2 * LEASE.as_millis() as u64)), world.below(3) > 0);
        tokio::spawn(async move {
            sleep(delay).await;
            if lands {
                open.land();
            }
        });
        Err("the connection broke".into())
    }
}

pub async fn play(world: &Arc<World>) {
    let fleet = Fleet::start(world, |_, _| ());
    let database = Database::new(Pool { world: world.clone(), tables: Arc::default() });
    join(fleet.suffer(), join_all((0..ORDERS).map(|order| client(&fleet, &database, order)))).await;
}

async fn client(fleet: &Fleet<()>, database: &Database<Pool>, order: u64) {
    let (world, mut answer) = (&fleet.world, None);
    sleep(ms(world.below(10_000))).await;
    let retry = async || {
        fleet.restart_the_dead().await;
        let (server, job) = (fleet.any(), Job::new("order", order).lease(LEASE).wait(ms(150)));
        let run = server.engine.run(job, |attempt| handle(attempt, database, order));
        if let Some(Outcome::Ran(run) | Outcome::Replayed(run)) = server.node.on_worker(run).await {
            answer = Some(run);
        }
        answer.is_some()
    };
    // A second client, so that an owner that is frozen is taken over.
    let impatient = async {
        sleep(2 * LEASE).await;
        let (server, job) = (fleet.any(), Job::new("order", order).lease(LEASE));
        let run = server.engine.run(job, |attempt| handle(attempt, database, order));
        let _ = server.node.on_worker(run).await;
    };
    world.require(join(until(retry), impatient).await.0, "a retry never succeeds");
    fleet.await_calm().await;
    let tables = database.pool().tables.lock();
    let booked = tables.booked.get(&order).cloned().unwrap_or_default();
    world.require(booked.len() <= 1, "a step committed twice");
    world.require(booked.is_empty() == tables.refunded.contains(&order), "booked and refunded");
    world.require(answer.flatten() == booked.first().copied(), "the answer is not the commit's");
}

/// Gives the run that booked the order, or `None` if it was refunded.
async fn handle(
    attempt: Attempt,
    database: &Database<Pool>,
    order: u64,
) -> Result<Option<u64>, Failed> {
    let (Pool { world, tables }, mut own) = (database.pool(), None);
    let book = async |open: &mut Open| {
        tables.lock().runs += 1;
        let run = *own.insert(tables.lock().runs);
        open.booking = Some((order, run));
        world.take_time().await;
        if world.below(4) == 0 { Err(Failed) } else { Ok(run) }
    };
    if let Ok(run) = attempt.step_in(database, "book", book).await {
        if own != Some(run) {
            world.note("found-receipt", order);
        }
        return Ok(Some(run));
    }
    let refund = async {
        tables.lock().refunded.push(order);
        world.note("refunded", order);
        Ok(None)
    };
    attempt.step("refund", refund).await
}

struct Failed;

impl From<idempotent_core::Refusal> for Failed {
    fn from(_: idempotent_core::Refusal) -> Self {
        Self
    }
}
