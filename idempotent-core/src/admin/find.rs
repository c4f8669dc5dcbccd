//! Looking one key up.

use bytes::Bytes;

use super::{
    Admin,
    describe::business_of,
    status::{KeyStatus, Unfinished},
};
use crate::{
    Refusal,
    records::{lookup::Lookup, overdue},
    store::{RecordId, StoreError, Stored},
};

pub(crate) type Found = (RecordId, Stored);

impl Admin {
    pub async fn read(&self, id: Option<RecordId>) -> Result<Option<Found>, StoreError> {
        let Some(id) = id else { return Ok(None) };
        Ok(self.records.get(&id).await?.filter(|it| !it.record.is_vacant()).map(|it| (id, it)))
    }

    /// The records that exist for a key, authority first.
    pub async fn find(&self, lookup: &Lookup) -> Result<Vec<Found>, Refusal> {
        let Some(own) = self.read(Some(lookup.id(&self.records.prefix)?)).await? else {
            return Ok(Vec::new());
        };
        Ok(self.read(business_of(&own.0, &own.1)).await?.into_iter().chain([own]).collect())
    }

    /// The record that speaks for a key.
    async fn decisive(&self, lookup: &Lookup) -> Result<Option<Found>, Refusal> {
        let mut found = self.find(lookup).await?;
        let finished = found.iter().rposition(|(_, stored)| stored.record.response().is_some());
        Ok((!found.is_empty()).then(|| found.swap_remove(finished.unwrap_or(0))))
    }

    pub async fn status(&self, lookup: &Lookup) -> Result<Option<KeyStatus>, Refusal> {
        Ok(self.decisive(lookup).await?.map(|(_, stored)| KeyStatus::of(&stored)))
    }

    pub async fn result(&self, lookup: &Lookup) -> Result<Option<Bytes>, Refusal> {
        self.decisive(lookup).await?.and_then(|(_, it)| it.record.result()).transpose()
    }

    pub async fn entry(&self, lookup: &Lookup) -> Result<Option<Unfinished>, Refusal> {
        let Some((id, mut stored)) = self.decisive(lookup).await? else { return Ok(None) };
        overdue::look_up(&self.records, &mut stored).await?;
        Ok(Unfinished::of(&id, &stored))
    }

    pub async fn derived_key(
        &self,
        lookup: &Lookup,
        label: &str,
    ) -> Result<Option<String>, Refusal> {
        let found = self.find(lookup).await?;
        let Some((id, stored)) = found.first() else { return Ok(None) };
        // A key's record that links to a business record has the checks of that one in its origin.
        Ok(match id.source().filter(|_| stored.record.business_key.is_none()) {
            Some(source) => {
                stored.record.checks.map(|checks| source.secret.derive(label, &checks).to_string())
            }
            None => Unfinished::of(id, stored).and_then(|it| it.derived_key(label)),
        })
    }
}
