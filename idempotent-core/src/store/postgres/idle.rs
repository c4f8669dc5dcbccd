//! Takes a connection from a pool whose idle ones a firewall may have dropped, with no reset.

use std::{collections::VecDeque, time::Duration};

use parking_lot::Mutex;
use sqlx::{Connection, PgConnection, PgPool, Postgres, pool::PoolConnection};
use tokio::time::{Instant, timeout};

const TRUSTED_FOR: Duration = Duration::from_secs(1);

/// A connection with a statement under way. Dropping it closes it, because the pool would keep
/// its slot until the statement ends.
pub(super) struct Busy(pub Option<PoolConnection<Postgres>>);

impl Busy {
    pub fn connection(&mut self) -> Result<&mut PgConnection, sqlx::Error> {
        self.0.as_deref_mut().ok_or(sqlx::Error::PoolClosed)
    }

    pub fn give_back(mut self) {
        self.0 = None;
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        drop(self.0.take().map(PoolConnection::detach));
    }
}

/// When each of a pool's latest connections was taken, the newest first. A pool hands them out in
/// turn, so the next of `n` idle ones was last used about `n` turns ago.
#[derive(Default)]
pub(super) struct Turns(Mutex<VecDeque<Instant>>);

impl Turns {
    /// Tests a connection that has been idle, within a part of the call's `limit`. One that fails
    /// takes the other idle ones with it, since each would cost the same wait.
    pub async fn acquire(
        &self,
        pool: &PgPool,
        limit: Duration,
    ) -> Result<PoolConnection<Postgres>, sqlx::Error> {
        let is_old = |nth| self.0.lock().get(nth).is_none_or(|at| at.elapsed() > TRUSTED_FOR);
        let mut tested = None;
        if pool.num_idle().checked_sub(1).is_some_and(is_old) {
            tested = timeout(limit / 5, Box::pin(test(pool))).await.ok().flatten();
            while tested.is_none()
                && let Some(idle) = pool.try_acquire()
            {
                drop(idle.detach());
            }
        }
        let connection = match tested {
            Some(connection) => connection,
            // Its 13 KB would be part of each handler that has a `Transaction`.
            None => Box::pin(pool.acquire()).await?,
        };
        let mut turns = self.0.lock();
        turns.push_front(Instant::now());
        turns.truncate(pool.options().get_max_connections() as usize);
        Ok(connection)
    }
}

async fn test(pool: &PgPool) -> Option<PoolConnection<Postgres>> {
    let mut busy = Busy(pool.acquire().await.ok());
    if !pool.options().get_test_before_acquire() {
        busy.connection().ok()?.ping().await.ok()?;
    }
    busy.0.take()
}
