//! The service's own database, in which a step commits together with its *receipt*.
//!
//! `pool` is what a driver must do, `dialect` has the SQL, and `table` runs it. `engine/in_database.rs`
//! is the step itself. This folder uses `records`, to encrypt a receipt and to see whether its record
//! is gone.

mod dialect;
mod pool;
mod purge;
pub(crate) mod receipt;
#[cfg(feature = "sea-orm")]
mod sea_orm;
#[cfg(feature = "sqlx")]
mod sqlx;
pub(crate) mod table;

use std::{
    collections::HashMap,
    fmt,
    sync::{Arc, Weak},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::sleep;

use self::table::Table;
pub use self::{
    dialect::Dialect,
    pool::{SqlError, SqlPool},
};
use crate::{records::Records, runtime::Runtime};

/// Soon, so that a program that runs only briefly purges too.
const FIRST_PURGE_AFTER: Duration = Duration::from_secs(1);
const PURGE_EVERY: Duration = Duration::from_secs(60);

/// The service's own SQL database, for [`Attempt::step_in`](crate::Attempt::step_in). Clones share the pool.
///
/// It keeps a *receipt* of each step in the table `idempotent_receipts`. From its first step on, it
/// deletes the receipts of expired records once a minute.
pub struct Database<P> {
    shared: Arc<Shared<P>>,
}

struct Shared<P> {
    table: Table<P>,
    /// By prefix, the records that its steps have belonged to.
    served: Mutex<HashMap<String, Weak<Records>>>,
}

impl<P: SqlPool> Database<P> {
    /// The database behind the pool that the service already has.
    pub fn new(pool: P) -> Self {
        Self { shared: Arc::new(Shared { table: Table { pool }, served: Mutex::default() }) }
    }

    /// The pool that it was made with.
    pub fn pool(&self) -> &P {
        &self.shared.table.pool
    }

    /// Makes the table of receipts, unless it is there. Several servers may call it at once.
    /// [`Dialect::schema`] has its SQL, for a migration tool of your own.
    ///
    /// # Errors
    /// The driver's, if the database does not answer or refuses.
    pub async fn migrate(&self) -> std::io::Result<()> {
        self.table().create().await.map_err(std::io::Error::other)
    }

    pub(crate) fn table(&self) -> &Table<P> {
        &self.shared.table
    }

    /// Sees to it that the receipts of these records are purged.
    pub(crate) fn serve(&self, records: &Arc<Records>, runtime: &Runtime) {
        let mut served = self.shared.served.lock();
        if served.get(&records.prefix).is_some_and(|known| known.strong_count() > 0) {
            return;
        }
        let is_first = served.is_empty();
        served.insert(records.prefix.clone(), Arc::downgrade(records));
        if is_first {
            let shared = Arc::downgrade(&self.shared);
            let purging =
                runtime.restarting("purges receipts", move || keep_purging(shared.clone()));
            let (kept, records) = (self.shared.clone(), records.clone());
            runtime.spawn(async move {
                sleep(FIRST_PURGE_AFTER).await;
                // A service may make a `Database` for each request. Those take turns.
                if Arc::strong_count(&kept) == 1 && records.pace.purges.takes_turn(PURGE_EVERY) {
                    kept.purge().await;
                }
                drop((kept, records));
                purging.await;
            });
        }
    }
}

impl<P: SqlPool> Shared<P> {
    async fn purge(&self) {
        let all = Vec::from_iter(self.served.lock().values().filter_map(Weak::upgrade));
        for records in all {
            if let Err(error) = purge::purge(&self.table, &records).await {
                tracing::warn!(error = error.to_string(), "could not purge the expired receipts");
            }
        }
    }
}

/// It holds the pool only while it purges, and ends with the last clone of the database.
async fn keep_purging<P: SqlPool>(database: Weak<Shared<P>>) {
    while let Some(shared) = database.upgrade() {
        shared.purge().await;
        drop(shared);
        sleep(PURGE_EVERY).await;
    }
}

impl<P> Clone for Database<P> {
    fn clone(&self) -> Self {
        Self { shared: self.shared.clone() }
    }
}

impl<P> fmt::Debug for Database<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Database").finish_non_exhaustive()
    }
}
