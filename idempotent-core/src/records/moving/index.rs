//! Two indexes as one. The old store may have none.

use futures::future::join;

use super::Moving;
use crate::{
    records::{Extras, entries::SWEEP},
    store::{
        Action, Purpose, RecordId, Reply, StoreError,
        index::{Indexed, Op, PAGE},
    },
};

impl Moving<'_> {
    pub(crate) async fn index(
        self,
        id: &RecordId,
        op: &Op,
        purpose: Purpose,
    ) -> Result<Reply, StoreError> {
        let new =
            self.records.call_on(self.sides[1], id, Action::Index(op), purpose, Extras::default());
        let (old, new) = match op {
            // The old store's sweeps have not filled the new one's index.
            Op::Read(from) if from.list == SWEEP => return new.await,
            Op::Take(shares) => {
                let (new, mut rest) = (new.await?, shares.clone());
                for share in &mut rest {
                    let taken = new
                        .indexed
                        .iter()
                        .flat_map(|it| &it.entries)
                        .filter(|it| it.0.list == share.list);
                    share.most = share.most.saturating_sub(taken.count());
                }
                rest.retain(|share| share.most > 0);
                (self.old_index(id, &Op::Take(rest), purpose).await, Ok(new))
            }
            _ => join(self.old_index(id, op, purpose), new).await,
        };
        let (mut reply, old) = (new?, old?);
        if let Some(both) = &mut reply.indexed {
            both.count = both.count.max(old.count);
            both.entries.extend(old.entries);
            if let Op::Read(_) = op {
                both.entries.sort_by_key(|&(entry, due_in)| (entry, std::cmp::Reverse(due_in)));
                both.entries.dedup_by_key(|(entry, _)| *entry);
                both.entries.truncate(PAGE);
            }
        }
        Ok(reply)
    }

    async fn old_index(
        self,
        id: &RecordId,
        op: &Op,
        purpose: Purpose,
    ) -> Result<Indexed, StoreError> {
        match self
            .records
            .call_on(self.sides[0], id, Action::Index(op), purpose, Extras::default())
            .await
        {
            Err(error) if error.is_out_of_reach() => Ok(Indexed::default()),
            reply => Ok(reply?.indexed.map(|it| *it).unwrap_or_default()),
        }
    }
}
