//! What `step_in` must do on any pool.

use std::{sync::Arc, time::Duration};

use anyhow::anyhow;
use futures::future::{join, join_all};
use idempotent_core::{
    Attempt, Database, Dialect, Engine, Job, MemoryStore, Outcome, SqlError, SqlPool,
};
use parking_lot::Mutex;

use crate::{jobs::summary, new_key, pause, until};

/// Runs one statement in a transaction of its own.
pub async fn sql<P: SqlPool>(pool: &P, statement: &str) -> Vec<String> {
    let mut open = pool.begin().await.unwrap();
    let rows = P::run(&mut open, statement, &[]).await.unwrap();
    P::commit(open).await.unwrap();
    rows
}

/// With a table of orders, in which nothing is unique.
pub async fn shop<P: SqlPool>(pool: P) -> Database<P> {
    sql(&pool, "CREATE TABLE IF NOT EXISTS orders (name VARCHAR(80), run VARCHAR(80))").await;
    let database = Database::new(pool);
    for migrated in join_all([database.migrate(), database.migrate(), database.migrate()]).await {
        migrated.unwrap();
    }
    database
}

/// The runs whose order under this name has committed.
pub async fn orders<P: SqlPool>(database: &Database<P>, name: &str) -> Vec<String> {
    // At READ UNCOMMITTED, a plain read would also see a run that is still rolling back.
    let lock = if database.pool().dialect() == Dialect::MySql { "LOCK IN SHARE MODE" } else { "" };
    let select = format!("SELECT run AS value FROM orders WHERE name = '{name}' {lock}");
    sql(database.pool(), &select).await
}

pub async fn receipts<P: SqlPool>(database: &Database<P>) -> Vec<String> {
    sql(database.pool(), "SELECT receipt AS value FROM idempotent_receipts").await
}

/// Inserts an order, and gives a text that no other run has.
pub async fn insert<P: SqlPool>(open: &mut P::Transaction, name: &str) -> anyhow::Result<String> {
    let run = new_key();
    let inserted =
        P::run(open, &format!("INSERT INTO orders VALUES ('{name}', '{run}')"), &[]).await;
    inserted.map(|_| run).map_err(|error| anyhow!(error))
}

pub async fn step<P: SqlPool>(
    attempt: &Attempt,
    database: &Database<P>,
    name: &str,
) -> anyhow::Result<String> {
    attempt.step_in(database, name, async |open| insert::<P>(open, name).await).await
}

/// An engine that has forgotten every key, as after a flush.
pub fn forgetful() -> Engine {
    Engine::new(MemoryStore::new())
}

pub async fn place<P: SqlPool>(
    engine: &Engine,
    database: &Database<P>,
    name: &str,
) -> Outcome<String, anyhow::Error> {
    engine.run(Job::new("order", name), async |attempt| step(&attempt, database, name).await).await
}

#[track_caller]
pub fn ran(outcome: Outcome<String, anyhow::Error>) -> String {
    let Outcome::Ran(run) = outcome else { panic!("{outcome:?}") };
    run
}

/// What becomes of a commit.
#[derive(Clone, Copy, Debug)]
pub enum Commit {
    /// It fails, and has rolled back.
    Fails,
    /// Its reply is lost, and it has landed.
    LosesReply,
    /// Its reply is lost, and it lands a while later.
    LandsLate,
    /// It fails, and its transaction stays open for a while before it rolls back.
    RollsBackLate,
    /// As `LosesReply`, and the database is away from then on.
    IsTheLast,
}

/// A real pool whose commits can be made to fail.
pub struct Flaky<P> {
    pub pool: P,
    pub faults: Arc<Mutex<Faults>>,
}

#[derive(Default)]
pub struct Faults {
    /// For the next transaction that writes a receipt.
    pub next: Option<Commit>,
    pub is_down: bool,
}

pub struct FlakyOpen<P: SqlPool> {
    open: P::Transaction,
    faults: Arc<Mutex<Faults>>,
    has_receipt: bool,
}

impl<P: SqlPool<Transaction: 'static>> SqlPool for Flaky<P> {
    type Transaction = FlakyOpen<P>;

    fn dialect(&self) -> Dialect {
        self.pool.dialect()
    }

    async fn begin(&self) -> Result<FlakyOpen<P>, SqlError> {
        if self.faults.lock().is_down {
            return Err("the database is away".into());
        }
        let open = self.pool.begin().await?;
        Ok(FlakyOpen { open, faults: self.faults.clone(), has_receipt: false })
    }

    async fn run(
        own: &mut FlakyOpen<P>,
        sql: &str,
        texts: &[&str],
    ) -> Result<Vec<String>, SqlError> {
        own.has_receipt |= sql.starts_with("INSERT INTO idempotent_receipts");
        P::run(&mut own.open, sql, texts).await
    }

    async fn commit(FlakyOpen { open, faults, has_receipt }: FlakyOpen<P>) -> Result<(), SqlError> {
        let fault = faults.lock().next.take_if(|_| has_receipt);
        match fault {
            None => return P::commit(open).await,
            Some(Commit::Fails) => drop(open),
            Some(Commit::LosesReply) => P::commit(open).await?,
            Some(Commit::IsTheLast) => {
                P::commit(open).await?;
                faults.lock().is_down = true;
            }
            Some(Commit::RollsBackLate) => drop(tokio::spawn(async {
                pause(300).await;
                P::roll_back(open).await;
            })),
            Some(Commit::LandsLate) => drop(tokio::spawn(async {
                pause(300).await;
                P::commit(open).await.unwrap();
            })),
        }
        Err("the connection broke".into())
    }

    async fn roll_back(own: FlakyOpen<P>) {
        P::roll_back(own.open).await;
    }

    fn sql_state(error: &SqlError) -> Option<String> {
        P::sql_state(error)
    }
}

/// Panics unless steps commit once through this pool, whose database is empty.
pub async fn check<P: SqlPool<Transaction: 'static>>(pool: P) {
    let faults = Arc::<Mutex<Faults>>::default();
    let flaky = Flaky { pool, faults: faults.clone() };
    let database = &shop(flaky).await;
    a_receipt_goes_with_its_record(database).await;
    a_store_that_forgets_gets_the_first_result(database).await;
    an_error_or_a_drop_rolls_back(database).await;
    attempts_that_overlap_share_one_commit(database).await;
    a_receipt_that_has_not_committed_is_not_read(database, &faults).await;
    for fault in [Commit::LosesReply, Commit::LandsLate, Commit::Fails, Commit::IsTheLast] {
        let (engine, name) = (forgetful(), format!("{fault:?}"));
        faults.lock().next = Some(fault);
        let mut outcome = place(&engine, database, &name).await;
        if matches!(fault, Commit::Fails | Commit::IsTheLast) {
            assert!(format!("{outcome:?}").contains("store-unavailable"), "{outcome:?}");
            faults.lock().is_down = false;
            outcome = place(&engine, database, &name).await;
        }
        assert_eq!(vec![ran(outcome)], orders(database, &name).await, "{fault:?}");
    }
    // Unrelated keys must not fail each other, whatever the isolation level.
    let (engine, names) = (forgetful(), Vec::from_iter((0..20).map(|n| format!("many-{n}"))));
    for outcome in join_all(names.iter().map(|name| place(&engine, database, name))).await {
        ran(outcome);
    }
}

/// It comes first, since the first step starts the first purge.
async fn a_receipt_goes_with_its_record<P: SqlPool>(database: &Database<P>) {
    let (engine, ttl) = (forgetful(), Duration::from_millis(1));
    let run = async || {
        let work = async |attempt| step(&attempt, database, "brief").await;
        ran(engine.run(Job::new("order", "brief").ttl(ttl), work).await)
    };
    let first = run().await;
    pause(20).await;
    assert_ne!(run().await, first, "a key is free again after its TTL");
    assert_eq!(orders(database, "brief").await.len(), 2);
    until("the receipt is purged", async || receipts(database).await.is_empty()).await;
}

async fn a_store_that_forgets_gets_the_first_result<P: SqlPool>(database: &Database<P>) {
    let first = ran(place(&forgetful(), database, "flushed").await);
    assert_eq!(ran(place(&forgetful(), database, "flushed").await), first);
    let refuses = async |attempt: Attempt| {
        attempt.step_in(database, "flushed", async |_| Err(anyhow!("a duplicate"))).await
    };
    let again = forgetful().run(Job::new("order", "flushed"), refuses).await;
    assert_eq!(ran(again), first, "also where the work now fails");
    assert_eq!(orders(database, "flushed").await, [first]);
}

async fn an_error_or_a_drop_rolls_back<P: SqlPool>(database: &Database<P>) {
    let engine = forgetful();
    let ends_badly = async |hangs: bool| {
        let work = async |open: &mut P::Transaction| {
            insert::<P>(open, "undone").await?;
            pause(if hangs { 600_000 } else { 0 }).await;
            Err::<String, _>(anyhow!("no"))
        };
        let job = Job::new("order", "undone").max_run(Duration::from_millis(if hangs {
            300
        } else {
            60_000
        }));
        summary(&engine.run(job, async |it| it.step_in(database, "undone", work).await).await)
    };
    assert_eq!([ends_badly(false).await, ends_badly(true).await], ["failed", "timed-out"]);
    let run = ran(place(&engine, database, "undone").await);
    assert_eq!(orders(database, "undone").await, [run]);
}

async fn attempts_that_overlap_share_one_commit<P: SqlPool>(database: &Database<P>) {
    let run = async || {
        let work = async |open: &mut P::Transaction| {
            let run = insert::<P>(open, "overlap").await;
            pause(200).await;
            run
        };
        let work = async |attempt: Attempt| attempt.step_in(database, "insert", work).await;
        ran(forgetful().run(Job::new("order", "overlap"), work).await)
    };
    let (one, other) = join(run(), run()).await;
    assert_eq!(one, other);
    assert_eq!(orders(database, "overlap").await, [one]);
}

async fn a_receipt_that_has_not_committed_is_not_read<P: SqlPool>(
    database: &Database<P>,
    faults: &Mutex<Faults>,
) {
    // Only a later attempt begins with a read.
    let engine = forgetful();
    let first = engine.run(Job::new("order", "open"), async |_| Err::<String, _>(())).await;
    assert_eq!(summary(&first), "failed");
    faults.lock().next = Some(Commit::RollsBackLate);
    let retry = async {
        until("the other has written its receipt", async || faults.lock().next.is_none()).await;
        ran(place(&engine, database, "open").await)
    };
    let (_, run) = join(place(&forgetful(), database, "open"), retry).await;
    assert_eq!(orders(database, "open").await, [run]);
}
