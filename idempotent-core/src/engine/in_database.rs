//! A step that commits in the service's own database, together with its receipt.
//!
//! The receipt is written last, and its id is unique. So of two attempts that overlap only one can
//! commit, and one that is frozen half-way through its work locks nothing of ours.

use serde::{Serialize, de::DeserializeOwned};

use super::{
    barrier,
    decide::{self, Remains},
    lease::{Lease, LeaseState},
    steps,
};
use crate::{
    Disposition, Refusal, RefusalCode,
    database::{
        Database, SqlError, SqlPool,
        receipt::ReceiptId,
        table::{self, Row, Table},
    },
    record::{Fit, results},
    request::Target,
};

/// Why this attempt's transaction is not known to have committed.
enum Failure<E> {
    /// The work's own error, or a refusal. It has rolled back.
    Stopped(E),
    Sql(SqlError),
}

/// Runs `work` and commits it, unless some attempt has: then gives that one's result.
pub(super) async fn once<P: SqlPool, T, E>(
    lease: &Lease,
    database: &Database<P>,
    name: &str,
    work: impl AsyncFnOnce(&mut P::Transaction) -> Result<T, E>,
) -> Result<T, E>
where
    T: Serialize + DeserializeOwned,
    E: From<Refusal>,
{
    let mut in_flight = InFlight(Some(lease));
    let result = find_or_commit(lease, database, name, work).await;
    in_flight.0 = None;
    result
}

/// A step that is dropped, as by a timeout, may be committing just then.
struct InFlight<'a>(Option<&'a Lease>);

impl Drop for InFlight<'_> {
    fn drop(&mut self) {
        if let Some(lease) = self.0 {
            in_doubt(
                lease,
                table::unavailable("a step was dropped, and may have committed".into()),
            );
        }
    }
}

/// The step may have committed, so the work must not go on as if it had failed.
fn in_doubt(lease: &Lease, refusal: Refusal) -> Refusal {
    lease.live.lock().steps.doubt = Some(refusal.clone());
    lease.interrupt(refusal)
}

async fn find_or_commit<P: SqlPool, T, E>(
    lease: &Lease,
    database: &Database<P>,
    name: &str,
    work: impl AsyncFnOnce(&mut P::Transaction) -> Result<T, E>,
) -> Result<T, E>
where
    T: Serialize + DeserializeOwned,
    E: From<Refusal>,
{
    let table = database.table();
    let Some(target) = lease.identity.as_ref().map(|identity| identity.authority()) else {
        return without_key(lease, table, work).await;
    };
    database.serve(&lease.records, &lease.keeper.runtime);
    let id = ReceiptId::new(target, name);
    let since = lease.first_attempt_at();
    let row = Row { id: &id.text, ttl: decide::ttl(target, &lease.policy), since };
    let step = Step { name, lease, table, target, id: &id, row };

    // A first attempt saves the read. If the store has forgotten an earlier one, its write finds out.
    if !lease.is_first_attempt() {
        match table.read(&step.row).await {
            Ok(Some(receipt)) => return Ok(step.result_in(&receipt).await?),
            Ok(None) => {}
            Err(error) => return Err(in_doubt(lease, table.explain(error).await).into()),
        }
    }
    let open =
        table.pool.begin().await.map_err(|error| in_doubt(lease, table::unavailable(error)))?;
    let failure = match step.commit(open, work).await {
        Ok(value) => return Ok(value),
        Err(failure) => failure,
    };
    // Even the work's own error may come from an earlier commit, as a duplicate order number does.
    match (table.settle(&step.row).await, failure) {
        (Ok(Some(receipt)), _) => Ok(step.result_in(&receipt).await?),
        (Ok(None), Failure::Stopped(error)) => Err(error),
        (Ok(None), Failure::Sql(error)) => Err(lease.interrupt(table.explain(error).await).into()),
        (Err(error), Failure::Stopped(_)) | (Err(_), Failure::Sql(error)) => {
            Err(in_doubt(lease, table.explain(error).await).into())
        }
    }
}

/// A request that has no key has no retry, so it needs no receipt.
async fn without_key<P: SqlPool, T, E: From<Refusal>>(
    lease: &Lease,
    table: &Table<P>,
    work: impl AsyncFnOnce(&mut P::Transaction) -> Result<T, E>,
) -> Result<T, E> {
    let refuse = |error| lease.interrupt(table::unavailable(error));
    let mut open = table.pool.begin().await.map_err(refuse)?;
    let value = work(&mut open).await?;
    // After a statement has failed, PostgreSQL takes a commit for a rollback, and reports no error.
    if let Err(error) = table.check(&mut open).await {
        P::roll_back(open).await;
        return Err(lease.interrupt(table.explain(error).await).into());
    }
    P::commit(open).await.map_err(|error| in_doubt(lease, table::unavailable(error)))?;
    Ok(value)
}

struct Step<'a, P> {
    name: &'a str,
    lease: &'a Lease,
    table: &'a Table<P>,
    target: &'a Target,
    id: &'a ReceiptId,
    row: Row<'a>,
}

impl<P: SqlPool> Step<'_, P> {
    async fn commit<T, E>(
        &self,
        mut open: P::Transaction,
        work: impl AsyncFnOnce(&mut P::Transaction) -> Result<T, E>,
    ) -> Result<T, Failure<E>>
    where
        T: Serialize + DeserializeOwned,
        E: From<Refusal>,
    {
        let refuse = |refusal| Failure::Stopped(self.lease.interrupt(refusal).into());
        let prepare = async {
            let value = work(&mut open).await.map_err(Failure::Stopped)?;
            let receipt = self.receipt_of(&value).map_err(refuse)?;
            if !self.table.write(&mut open, &self.row, &receipt).await.map_err(Failure::Sql)? {
                return Err(Failure::Sql("another attempt has committed this step".into()));
            }
            // An attempt that took over before the write may have seen this step fail, and have made up
            // for it. One that takes over after the write waits for this transaction.
            self.lease.make_sure("step").await.map_err(refuse)?;
            Ok(value)
        };
        match prepare.await {
            Ok(value) => P::commit(open).await.map(|()| value).map_err(Failure::Sql),
            Err(failure) => {
                P::roll_back(open).await;
                Err(failure)
            }
        }
    }

    fn receipt_of<T: Serialize + DeserializeOwned>(&self, value: &T) -> Result<String, Refusal> {
        let room = steps::room_beside(&self.lease.live.lock().draft);
        let json =
            results::write_readable(value, room).map_err(|it| it.or_too_large(steps::TOO_LARGE))?;
        Ok(self.id.write(&self.lease.records, self.target, json)?)
    }

    async fn result_in<T: Serialize + DeserializeOwned>(
        &self,
        receipt: &str,
    ) -> Result<T, Refusal> {
        let read = self.id.read(&self.lease.records, receipt);
        let record = read.map_err(|error| in_doubt(self.lease, error.into()))?;
        if let Some(code) = decide::mismatch(self.target, &record) {
            // The store has forgotten whose key this is. A record of this request would keep them out.
            {
                let LeaseState { overruled, draft, .. } = &mut *self.lease.live.lock();
                (*overruled, draft.remains) = (Some(Disposition::Free), Remains::Never);
                if !draft.steps.is_empty() {
                    tracing::error!("steps ran under a key that a receipt shows to be another's");
                }
            }
            return Err(self.lease.interrupt(Refusal::new(code)));
        }
        let response = record.response().ok_or_else(|| Refusal::new(RefusalCode::RecordUnreadable));
        let json = response.and_then(|response| response.body());
        let json = json.map_err(|refusal| in_doubt(self.lease, refusal))?;
        let result = match barrier::reason(self.lease, self.name, Some(json), Fit::of::<T>) {
            Some(reason) => {
                Err(barrier::stop_at(self.lease, self.name, reason, Some(self.name)).await)
            }
            None => results::read(json),
        };
        result.map_err(|refusal| in_doubt(self.lease, refusal))
    }
}
