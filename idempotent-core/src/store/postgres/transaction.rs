//! A handler's transaction, which commits together with its record.

use std::{
    fmt,
    sync::{Arc, OnceLock},
    time::Duration,
};

use sqlx::{FromRow, PgConnection, Row, SqlSafeStr, postgres::PgTransactionManager as Manager};
use sqlx_core::transaction::TransactionManager as _;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::{
    commit::{self, Home, Save},
    errors::{explain, explain_commit, has_code, needs_new_connection, unsent},
    idle::{Busy, Turns},
    pools::Lane,
    queue::Queues,
    sql,
};
use crate::{
    RefusalCode,
    store::{Record, RecordId, Revision, StoreError, Stored, index::Entry, within},
};

/// Fails on a read-only server, and takes no snapshot, so the handler can still choose its
/// isolation level.
const BEGIN: &str = "BEGIN; SAVEPOINT writable; SET TRANSACTION READ WRITE; RELEASE writable";
const NOT_WRITABLE: &str = "25001";

const TASKS_A_STATEMENT: usize = 2000;
const TASKS_PAUSE: Duration = Duration::from_millis(250);

/// A store's ability to commit a handler's writes together with its record. Only
/// [`PostgresStore`](crate::PostgresStore) has it, and a store that wraps one can pass it on.
pub struct Transactions {
    queues: Arc<Queues>,
    home: OnceLock<Arc<Home>>,
    turns: Turns,
    /// Tasks may have half of the service's connections, and leave the rest to handlers.
    for_tasks: Arc<Semaphore>,
}

/// One of the service's connections, in a transaction. Dropping it rolls that back.
pub(crate) struct Open {
    busy: Busy,
    home: Arc<Home>,
    limit: Duration,
    tasks_share: Option<OwnedSemaphorePermit>,
}

/// A task's record and its entry, as a statement takes them.
pub(crate) struct NewTask {
    place: usize,
    name: String,
    token: i64,
    record: Vec<u8>,
    keep: f64,
    entry: String,
}

impl NewTask {
    pub fn new(place: usize, id: &RecordId, record: &Record, entry: Entry) -> Self {
        Self {
            place,
            name: id.name(),
            token: record.revision.token.cast_signed(),
            record: record.to_bytes(),
            keep: record.retention.as_secs_f64(),
            entry: super::index::name(id.prefix(), entry),
        }
    }
}

impl Transactions {
    pub(super) fn new(queues: Arc<Queues>) -> Self {
        let half = queues.pools.service.options().get_max_connections() as usize / 2;
        let for_tasks = Arc::new(Semaphore::new(half.max(1)));
        Self { queues, home: OnceLock::new(), turns: Turns::default(), for_tasks }
    }

    /// As [`reserve`](Self::reserve), for a task. No client waits for it, so it waits for its turn,
    /// and for a pool that is busy or a server that is away.
    pub(crate) async fn reserve_for_task(&self, limit: Duration) -> Result<Open, StoreError> {
        let share = self.for_tasks.clone().acquire_owned().await.ok();
        loop {
            match self.reserve(limit).await {
                Ok(mut open) => {
                    open.tasks_share = share;
                    return Ok(open);
                }
                Err(error)
                    if error.code() == RefusalCode::StoreUnavailable
                        && !self.queues.pools.service.is_closed() =>
                {
                    tokio::time::sleep(TASKS_PAUSE).await;
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// Takes a connection from the service's pool, and begins. After a failover, the pool may be
    /// full of connections that are broken or to a read-only server, which are closed on the way.
    pub(crate) async fn reserve(&self, limit: Duration) -> Result<Open, StoreError> {
        let home = within(limit, self.read_home(limit)).await?;
        let pool = &self.queues.pools.service;
        let is_stale = |error: &_| has_code(error, NOT_WRITABLE) || needs_new_connection(error);
        let mut stale = pool.size();
        loop {
            let mut busy = Busy(Some(self.turns.acquire(pool, limit).await.map_err(unsent)?));
            let begin =
                Manager::begin(busy.connection().map_err(unsent)?, Some(BEGIN.into_sql_str()));
            match within(limit, async { Ok(begin.await) }).await? {
                Ok(()) => return Ok(Open { busy, home, limit, tasks_share: None }),
                Err(error) if is_stale(&error) && stale > 0 => stale -= 1,
                Err(error) => return Err(unsent(error)),
            }
        }
    }

    /// Early callers each read it, since one that waited for another could wait for a blocked worker.
    async fn read_home(&self, limit: Duration) -> Result<Arc<Home>, StoreError> {
        if let Some(home) = self.home.get() {
            return Ok(home.clone());
        }
        let rows = self.queues.query(Lane::Owners, limit, || sqlx::query(Home::QUERY)).await?;
        let row = rows.first().ok_or(sqlx::Error::RowNotFound);
        let settings = row.and_then(|row| FromRow::from_row(&**row)).map_err(explain)?;
        Ok(self.home.get_or_init(|| Arc::new(Home::new(settings))).clone())
    }

    /// Renews a lease and leaves its record alone. Returns false if the record is another's.
    pub(crate) async fn renew(
        &self,
        id: &RecordId,
        expected: Revision,
        keep: Duration,
        limit: Duration,
    ) -> Result<bool, StoreError> {
        let name = id.name();
        let query = move || {
            let query = sqlx::query(sql::RENEW).bind(&name).bind(expected.token.cast_signed());
            query.bind(i64::from(expected.sequence)).bind(keep.as_secs_f64())
        };
        Ok(!self.queues.query(Lane::Owners, limit, query).await?.is_empty())
    }
}

impl Open {
    pub fn connection(&mut self) -> Result<&mut PgConnection, StoreError> {
        self.busy.connection().map_err(unsent)
    }

    /// Adds tasks and their entries to the transaction. Gives the records that were there instead,
    /// each with its task's place.
    pub async fn submit(
        &mut self,
        mut tasks: Vec<NewTask>,
    ) -> Result<Vec<(usize, Stored)>, StoreError> {
        let (connection, mut repeats) = (self.busy.connection().map_err(unsent)?, Vec::new());
        // One order keeps two transactions from a deadlock.
        tasks.sort_by(|one, other| one.name.cmp(&other.name));
        for batch in tasks.chunks(TASKS_A_STATEMENT) {
            let mut left = Vec::from_iter(batch);
            while !left.is_empty() {
                let (role, path) = self.home.go(connection).await.map_err(explain)?;
                let submit = sqlx::query(sql::SUBMIT)
                    .bind(Vec::from_iter(left.iter().map(|it| it.name.as_str())))
                    .bind(Vec::from_iter(left.iter().map(|it| it.token)))
                    .bind(Vec::from_iter(left.iter().map(|it| it.record.as_slice())))
                    .bind(Vec::from_iter(left.iter().map(|it| it.keep)))
                    .bind(Vec::from_iter(left.iter().map(|it| it.entry.as_str())));
                let rows = submit.bind(role).bind(path).fetch_all(&mut *connection).await;
                left.clear();
                for row in rows.map_err(explain)? {
                    let name: Option<&str> = row.try_get(0).map_err(explain)?;
                    let at = batch.binary_search_by_key(&name, |it| Some(&it.name));
                    let Some(task) = at.ok().map(|at| &batch[at]) else { continue };
                    match sql::reply(&row)?.found {
                        Some(found) => repeats.push((task.place, found)),
                        None => left.push(task),
                    }
                }
            }
        }
        Ok(repeats)
    }

    /// Commits, with the record if there is one. Rolls back and gives false if it is not ours.
    pub async fn commit(mut self, save: Option<Save<'_>>) -> Result<bool, StoreError> {
        // From here on, dropping this future closes the connection.
        let mut busy = Busy(self.busy.0.take());
        let connection = busy.connection().map_err(unsent)?;
        let committed = commit::send(connection, &self.home, save, self.limit).await;
        match committed {
            Ok(true) => busy.give_back(),
            _ => self.busy = busy,
        }
        committed.map_err(explain_commit)
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        let (mut busy, limit) = (Busy(self.busy.0.take()), self.limit);
        if busy.0.is_some()
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            runtime.spawn(within(limit, async move {
                Manager::rollback(busy.connection().map_err(unsent)?).await.map_err(explain)?;
                busy.give_back();
                Ok(())
            }));
        }
    }
}

impl fmt::Debug for Transactions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transactions").finish_non_exhaustive()
    }
}
