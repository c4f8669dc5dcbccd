//! Looking at keys, and settling them by hand.

use std::{
    future::ready,
    time::{Duration, SystemTime},
};

use futures::TryStreamExt;

use super::{
    claim::new_token,
    decide,
    index::entry_for,
    listings::{READS_AT_ONCE, is_unreadable},
    lookup::Lookup,
    records::Records,
    status::{KeyStatus, Unfinished, holders_id},
};
use crate::{
    Refusal, RefusalCode,
    record::{Response, State},
    store::{Action, Listing, Purpose, Record, RecordId, Revision, StoreError, Stored},
};

type Found = (RecordId, Stored);

#[derive(Clone, Copy)]
pub(super) struct Admin<'a>(pub &'a Records);

fn in_progress() -> Refusal {
    Refusal::new(RefusalCode::InProgress)
}

/// The business record that is the authority for a key's record, if it can be worked out.
pub(super) fn business_of(id: &RecordId, stored: &Stored) -> Option<RecordId> {
    let link = stored.record.business_key.as_ref()?;
    match id.is_only_a_name() {
        false => Some(id.business(&id.mask(link))),
        true => Some(id.sibling(**stored.record.origin.as_ref()?.business.as_ref()?)),
    }
}

impl<'a> Admin<'a> {
    async fn read(self, id: Option<RecordId>) -> Result<Option<Found>, StoreError> {
        let Some(id) = id else { return Ok(None) };
        Ok(self.0.get(&id).await?.filter(|it| !it.record.is_vacant()).map(|it| (id, it)))
    }

    /// The records that exist for a key, authority first.
    async fn find(self, lookup: &Lookup) -> Result<Vec<Found>, Refusal> {
        let Some(own) = self.read(Some(lookup.id(&self.0.prefix)?)).await? else {
            return Ok(Vec::new());
        };
        Ok(self.read(business_of(&own.0, &own.1)).await?.into_iter().chain([own]).collect())
    }

    /// The record that speaks for a key.
    async fn decisive(self, lookup: &Lookup) -> Result<Option<Found>, Refusal> {
        let mut found = self.find(lookup).await?;
        let finished = found.iter().rposition(|(_, stored)| stored.record.response().is_some());
        Ok((!found.is_empty()).then(|| found.swap_remove(finished.unwrap_or(0))))
    }

    pub async fn status(self, lookup: &Lookup) -> Result<Option<KeyStatus>, Refusal> {
        Ok(self.decisive(lookup).await?.map(|(_, stored)| KeyStatus::of(&stored)))
    }

    pub async fn response(self, lookup: &Lookup) -> Result<Option<Response>, Refusal> {
        Ok(self.decisive(lookup).await?.and_then(|(_, it)| it.record.response().cloned()))
    }

    pub async fn entry(self, lookup: &Lookup) -> Result<Option<Unfinished>, Refusal> {
        Ok(self.decisive(lookup).await?.and_then(|(id, stored)| Unfinished::of(&id, &stored)))
    }

    pub async fn derived_key(
        self,
        lookup: &Lookup,
        label: &str,
    ) -> Result<Option<String>, Refusal> {
        let found = self.find(lookup).await?;
        Ok(found.first().and_then(|(id, Stored { record, .. })| {
            if id.is_only_a_name() || record.business_key.is_some() {
                return Unfinished::of(id, &found[0].1)?.derived_key(label);
            }
            Some(id.derive(label, &record.checks?).to_string())
        }))
    }

    /// Gives an unknown outcome its `result`, or frees the key if there is none.
    pub async fn settle(self, lookup: &Lookup, result: Option<Response>) -> Result<bool, Refusal> {
        let mut found = self.find(lookup).await?;
        let Some((own @ (id, Stored { record, .. }), business)) = found.split_last() else {
            return Ok(false);
        };
        if !decide::may_settle(&own.1, business.first().map(|it| &it.1), lookup.listed)
            .map_err(Refusal::new)?
        {
            return Ok(false);
        }
        if record.business_key.is_some() && business_of(id, &own.1).is_none() {
            return Err(Refusal::explained(
                RefusalCode::KeyMissing,
                "This record links to a business record that only its key can find. \
                 Look it up by its operation, key and caller.",
            ));
        }
        // A business record settles the key that it was last claimed under.
        let is_business = record.business_key.is_none()
            && record.origin.as_ref().is_some_and(|origin| origin.business.is_some());
        let key = self.read(holders_id(id, record).filter(|_| is_business)).await?;
        let follows =
            |key: &Found| business_of(&key.0, &key.1).is_some_and(|it| it.hash() == id.hash());
        let key = key.filter(|key| key.1.is_unknown() && follows(key));
        let name = id.name();
        found.extend(key);
        found.retain(|(_, stored)| result.is_some() || stored.is_unknown());
        if found.is_empty() {
            return Ok(false);
        }

        for (index, (id, stored @ Stored { record: old, .. })) in found.iter().enumerate() {
            let (new, keep) = decide::settled(old, new_token(SystemTime::now()), result.clone());
            // The authority decides who was first. A key's record that has moved on follows it.
            if !self.swap(id, old, &new, keep).await? && index == 0 {
                let is_running = self.0.get(id).await?.is_some_and(|now| now.is_live());
                return if is_running && lookup.listed.is_none() {
                    Err(in_progress())
                } else {
                    Ok(false)
                };
            }
            // If this fails, the next one to read the old entry does it.
            if let Some(entry) = entry_for(id, stored) {
                let _ = self.0.refile(entry, id, Some(&Stored::new(new, keep))).await;
            }
        }
        let action = if result.is_some() { "resolve" } else { "release" };
        tracing::info!(record = name, action, "settled a key");
        Ok(true)
    }

    async fn change(self, id: &RecordId, action: Action<'_>) -> Result<bool, StoreError> {
        Ok(self.0.call(id, action, Purpose::Other, None).await?.changed)
    }

    /// A store may repeat a call, and then finds what the first one wrote.
    async fn swap(
        self,
        id: &RecordId,
        old: &Record,
        new: &Record,
        keep: Duration,
    ) -> Result<bool, StoreError> {
        Ok(self.change(id, Action::Replace(old.revision, new, keep)).await?
            || self.0.get(id).await?.is_some_and(|now| now.record.revision == new.revision))
    }

    pub async fn forget(self, lookup: &Lookup) -> Result<bool, Refusal> {
        let (mut doomed, mut next) = (Vec::new(), Some(lookup.id(&self.0.prefix)?));
        while let Some(id) = next.take() {
            let expected = match self.read(Some(id.clone())).await {
                Ok(None) => break,
                Ok(Some((_, stored))) if stored.is_live() => return Err(in_progress()),
                Ok(Some(found)) => {
                    next = business_of(&found.0, &found.1).filter(|_| doomed.is_empty());
                    Some(found.1.record.revision)
                }
                Err(error) if is_unreadable(&error) => fence_for(&error)?,
                Err(error) => return Err(error.into()),
            };
            doomed.insert(0, (id, expected));
        }
        for (id, expected) in &doomed {
            let is_deleted = match self.change(id, Action::Delete(*expected)).await {
                // Some stores cannot compare a revision without reading the whole record.
                Err(error) if is_unreadable(&error) && fence_for(&error)? == *expected => {
                    self.change(id, Action::Delete(None)).await
                }
                deleted => deleted,
            };
            if !is_deleted? && self.0.get(id).await?.is_some() {
                return Err(in_progress());
            }
            tracing::info!(record = ?id, action = "forget", "settled a key");
        }
        Ok(!doomed.is_empty())
    }

    pub async fn erase(self, listing: &'a Listing) -> Result<u64, Refusal> {
        let erase = move |id| async move {
            match self.erase_one(listing, id).await {
                Err(error) if is_unreadable(&error) => Ok(Err(error)),
                erased => Ok(Ok(erased?)),
            }
        };
        // A record that cannot be read may be the caller's. It fails the call, after the rest.
        let add = |(count, unreadable), erased| {
            ready(Ok::<_, Refusal>(match erased {
                Ok(is_erased) => (count + u64::from(is_erased), unreadable),
                Err(error) => (count, Some(error)),
            }))
        };
        let erased =
            self.0.store.list(listing).err_into().map_ok(erase).try_buffer_unordered(READS_AT_ONCE);
        let (count, unreadable) = erased.try_fold((0, None), add).await?;
        tracing::info!(records = count, action = "erase", "erased a caller's responses");
        unreadable.map_or(Ok(count), |error| Err(error.into()))
    }

    async fn erase_one(self, listing: &Listing, id: RecordId) -> Result<bool, StoreError> {
        let Some((id, stored)) = self.read(Some(id)).await? else { return Ok(false) };
        let old = &stored.record;
        let marked = old.marks.caller.zip(old.checks.map(|checks| checks.fingerprint));
        let Some(response) = old.response().filter(|_| listing.is_callers(marked)) else {
            return Ok(false);
        };
        let mut new = old.clone();
        new.state = State::Finished(Response::unavailable(response.status()));
        new.revision.sequence = old.revision.sequence.saturating_add(1);
        Ok(new.state != old.state && self.swap(&id, old, &new, stored.expires_in).await?)
    }
}

/// The revision at which an unreadable record may be deleted. A server that can read it may be
/// running it, or about to.
fn fence_for(unreadable: &StoreError) -> Result<Option<Revision>, Refusal> {
    match Stored::outline_in(unreadable) {
        Some(outline) if outline.is_live() => Err(in_progress()),
        outline => Ok(outline.map(|it| it.record.revision)),
    }
}
