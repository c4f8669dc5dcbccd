//! Deletes the receipts that have expired, unless their record is still there.

use futures::future::try_join_all;

use super::{
    dialect::{BATCH, Statement},
    pool::{SqlError, SqlPool},
    receipt,
    table::{Millis, Table, millis, now},
};
use crate::{
    policy::MAX_TIME,
    records::Records,
    store::{StoreError, Stored},
};

/// How long a receipt's record is still there.
struct Need {
    left: Millis,
    /// When its work began, or 0 if it does not say. A receipt that had expired by then is of an
    /// earlier use of the key, and must not come back.
    since: Millis,
}

impl Need {
    fn of(found: &Stored) -> Option<Self> {
        // A key that a person has released is vacant, and its retry must still find the receipt.
        let is_free = found.record.is_vacant() && found.record.origin.is_none();
        let since = found.record.origin.as_ref().map_or(0, |origin| origin.started);
        (!is_free).then(|| Self { left: millis(found.expires_in().min(MAX_TIME)), since })
    }
}

pub(super) async fn purge<P: SqlPool>(table: &Table<P>, records: &Records) -> Result<(), SqlError> {
    let (own, start) = (format!("{}%", receipt::start_of(&records.prefix)), now().to_string());
    loop {
        let ids = table.alone(Statement::Expired, &[&own, &start]).await?;
        let Some(first) = ids.first() else { return Ok(()) };
        let needs = try_join_all(Vec::from_iter(ids.iter().map(|id| need(records, id)))).await?;

        let mut open = table.pool.begin().await?;
        for (id, need) in ids.iter().zip(needs) {
            if let Some(Need { left, since }) = need {
                let [now, left, since] = [now(), left, since].map(|it| it.to_string());
                table.run(&mut open, Statement::Extend, &[&now, &left, &left, id, &since]).await?;
            }
        }
        // A short batch repeats an id, so that there is one statement to prepare.
        let mut parameters = vec![start.as_str()];
        parameters.extend(ids.iter().map(String::as_str));
        parameters.resize(1 + BATCH, first);
        table.run(&mut open, Statement::Delete, &parameters).await?;
        P::commit(open).await?;
        if ids.len() < BATCH {
            return Ok(());
        }
    }
}

async fn need(records: &Records, id: &str) -> Result<Option<Need>, StoreError> {
    let Some(record) = receipt::record_of(&records.prefix, id) else { return Ok(None) };
    match records.get(&record).await {
        // Another server may be able to read it.
        Err(error) if error.is_unreadable() => Ok(Some(Need { left: millis(MAX_TIME), since: 0 })),
        found => Ok(found?.as_ref().and_then(Need::of)),
    }
}
