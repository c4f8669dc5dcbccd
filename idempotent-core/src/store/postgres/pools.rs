//! The store's own connections. They have the settings and hooks of the service's pool, and never
//! queue behind its handlers. Running work has its own, so it does not queue behind new claims.

use std::{
    pin::pin,
    sync::{Arc, OnceLock},
    time::Duration,
};

use futures::future::{Either, select};
use parking_lot::Mutex;
use sqlx::{
    AssertSqlSafe, Execute, Executor, PgConnection, PgPool, Postgres,
    pool::PoolConnection,
    postgres::{PgConnectOptions, PgRow},
};
use tokio::time::{Instant, timeout};

use super::{
    errors::{Failure, NOT_SERIALIZABLE, has_code, needs_new_connection, unsent},
    idle::Turns,
    sql::Query,
};
use crate::store::StoreError;

const MOST_CONNECTIONS: u32 = 8;
const CAREFUL_FOR: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Lane {
    NewWork,
    Owners,
}

pub(super) struct Pools {
    pub service: PgPool,
    own: OnceLock<[PgPool; 2]>,
    turns: [Arc<Turns>; 2],
    settings: Mutex<Arc<PgConnectOptions>>,
    /// Until then each statement gets a transaction with its own isolation level and time limit.
    careful_until: Mutex<Option<Instant>>,
}

impl Pools {
    pub fn new(service: PgPool) -> Self {
        let settings = Mutex::new(service.connect_options());
        let (own, turns, careful_until) = Default::default();
        Self { service, own, turns, settings, careful_until }
    }

    pub fn size(&self) -> u32 {
        self.service.options().get_max_connections().div_ceil(2).clamp(1, MOST_CONNECTIONS)
    }

    pub fn service_is_busy(&self) -> bool {
        let pool = &self.service;
        pool.num_idle() == 0 && pool.size() >= pool.options().get_max_connections()
    }

    fn own(&self, lane: Lane) -> &PgPool {
        let settings = self.service.connect_options();
        let own = self.own.get_or_init(|| {
            let options = self.service.options().clone().min_connections(0);
            // A statement that meets a broken connection is sent again, which spares each a ping.
            let options = options.max_connections(self.size()).test_before_acquire(false);
            let own = [(); 2].map(|()| options.clone().connect_lazy_with((*settings).clone()));
            for pool in own.clone() {
                // It must not keep the service's pool alive, so it waits on an event of each.
                let closed = select(self.service.close_event(), pool.close_event());
                tokio::spawn(async move {
                    closed.await;
                    pool.close().await;
                });
            }
            own
        });
        // The service may have a new password.
        let mut known = self.settings.lock();
        if !Arc::ptr_eq(&known, &settings) {
            own.iter().for_each(|pool| pool.set_connect_options((*settings).clone()));
            *known = settings;
        }
        &own[lane as usize]
    }

    /// Only for the keeper's thread: a socket or a pool's task stays on the runtime that made it.
    pub async fn acquire(
        &self,
        lane: Lane,
        limit: Duration,
    ) -> Result<PoolConnection<Postgres>, StoreError> {
        // A task of its own, since the service's hooks may panic.
        let (pool, turns) = (self.own(lane).clone(), self.turns[lane as usize].clone());
        let acquire = async move { turns.acquire(&pool, limit).await };
        let acquired = tokio::spawn(timeout(limit, acquire)).await;
        let acquired = acquired.map_err(|error| StoreError::unavailable(error).unapplied())?;
        acquired.unwrap_or(Err(sqlx::Error::PoolTimedOut)).map_err(unsent)
    }

    /// Runs one statement and commits it, unless `limit` or `unwanted` ends first.
    pub async fn execute(
        &self,
        mut connection: PoolConnection<Postgres>,
        query: Query,
        limit: Duration,
        unwanted: impl Future,
    ) -> Result<Vec<PgRow>, Failure> {
        // A listing's page is planned and run in two steps, which a pooler keeps on one
        // connection only within a transaction.
        let is_careful = !Execute::persistent(&query)
            || self.careful_until.lock().is_some_and(|until| Instant::now() < until);
        let fetch = fetch(&mut connection, query, is_careful.then_some(limit));
        let error = match timeout(limit, select(pin!(fetch), pin!(unwanted))).await {
            Ok(Either::Left((Ok(rows), _))) => return Ok(rows),
            Ok(Either::Left((Err(error), _))) => Some(error),
            _ => None,
        };
        // A session that waits for a lock does not notice that its client has gone.
        if error.as_ref().is_none_or(|it| has_code(it, NOT_SERIALIZABLE)) {
            *self.careful_until.lock() = Some(Instant::now() + CAREFUL_FOR);
        }
        let is_sound =
            |it: &sqlx::Error| it.as_database_error().is_some() && !needs_new_connection(it);
        if !error.as_ref().is_some_and(is_sound) {
            drop(connection.detach());
        }
        Err(error.map_or_else(|| StoreError::late(limit).into(), Failure::of))
    }
}

impl Drop for Pools {
    fn drop(&mut self) {
        // Calling it marks the pool as closed, which ends the task that watches it.
        self.own.get().into_iter().flatten().for_each(|pool| drop(pool.close()));
    }
}

/// Reads to the end, so that the statement's commit has answered before any work runs.
async fn fetch(
    connection: &mut PgConnection,
    query: Query,
    careful_limit: Option<Duration>,
) -> Result<Vec<PgRow>, sqlx::Error> {
    let Some(limit) = careful_limit.map(millis) else { return connection.fetch_all(query).await };
    let begin =
        format!("BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL statement_timeout = {limit}");
    connection.execute(AssertSqlSafe(begin)).await?;
    let rows = connection.fetch_all(query).await;
    connection.execute(if rows.is_ok() { "COMMIT" } else { "ROLLBACK" }).await?;
    rows
}

/// As PostgreSQL's settings take a time.
pub(super) fn millis(time: Duration) -> u128 {
    time.as_millis().clamp(1, i32::MAX as u128)
}
