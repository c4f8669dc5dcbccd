//! Looking at keys, and settling them by hand.

use std::{
    collections::HashSet,
    future::ready,
    time::{Duration, SystemTime},
};

use futures::{Stream, TryStreamExt, future::try_join_all, stream};

use super::{
    claim::new_token,
    decide,
    lookup::Lookup,
    records::Records,
    status::{KeyStatus, Unfinished, holders_id},
};
use crate::{
    Refusal, RefusalCode,
    record::{Response, State},
    store::{Action, Listing, Purpose, Record, RecordId, Revision, StoreError, Stored},
};

/// How many of a listing's records are read at once.
const READS_AT_ONCE: usize = 16;

type Found = (RecordId, Stored);

#[derive(Clone, Copy)]
pub(super) struct Admin<'a>(pub &'a Records);

fn in_progress() -> Refusal {
    Refusal::new(RefusalCode::InProgress)
}

/// The business record that is the authority for a key's record, if it can be worked out.
fn business_of((id, stored): &Found) -> Option<RecordId> {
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
        Ok(self.read(business_of(&own)).await?.into_iter().chain([own]).collect())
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
        if record.business_key.is_some() && business_of(own).is_none() {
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
        let follows = |key: &Found| business_of(key).is_some_and(|it| it.hash() == id.hash());
        let key = key.filter(|key| key.1.is_unknown() && follows(key));
        let name = id.name();
        found.extend(key);
        found.retain(|(_, stored)| result.is_some() || stored.is_unknown());

        for (index, (id, Stored { record: old, .. })) in found.iter().enumerate() {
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
                    next = business_of(&found).filter(|_| doomed.is_empty());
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

    /// Each record that the store lists, once.
    fn listed(self, listing: &'a Listing) -> impl Stream<Item = Result<RecordId, Refusal>> + 'a {
        let mut seen = HashSet::new();
        let is_new = move |id: &RecordId| ready(listing.caller.is_some() || seen.insert(id.hash()));
        self.0.store.list(listing).try_filter(is_new).err_into()
    }

    pub fn unfinished(
        self,
        listing: &'a Listing,
    ) -> impl Stream<Item = Result<Unfinished, Refusal>> + Send + 'a {
        // No read is under way between entries. It would keep its connection from the consumer.
        let groups = self.listed(listing).try_chunks(READS_AT_ONCE).map_err(|error| error.1);
        let entries = groups
            .and_then(move |ids| try_join_all(ids.into_iter().map(move |id| self.entry_for(id))));
        entries.map_ok(|entries| stream::iter(entries.into_iter().flatten().map(Ok))).try_flatten()
    }

    async fn entry_for(self, id: RecordId) -> Result<Option<Unfinished>, Refusal> {
        let own = match self.read(Some(id.clone())).await {
            // A held key must be counted, even if it can be shown only by its name.
            Err(error)
                if let Some(outline) = Stored::outline_in(&error)
                    && !outline.record.retention.is_zero() =>
            {
                Some((id.clone(), outline))
            }
            read => readable(&id, read)?,
        };
        let Some(own) = own else { return Ok(None) };
        // Where there is a business record, it stands for the work.
        let business = readable(&id, self.read(business_of(&own)).await)?;
        let is_spoken_for = business.is_some_and(|(_, it)| !is_released(&it));
        // Only a ping writes a claim with no retention.
        let entry = Unfinished::of(&id, &own.1).filter(|_| !own.1.record.retention.is_zero());
        Ok(entry.filter(|_| !is_spoken_for))
    }

    pub async fn count_held(self, listing: &'a Listing) -> Result<u64, Refusal> {
        let add = |count, it: Unfinished| ready(Ok(count + u64::from(it.is_held())));
        self.unfinished(listing).try_fold(0, add).await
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
        let erased = self.listed(listing).map_ok(erase).try_buffer_unordered(READS_AT_ONCE);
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

fn is_released(stored: &Stored) -> bool {
    stored.record.state == State::Released
}

fn is_unreadable(error: &StoreError) -> bool {
    error.code() == RefusalCode::RecordUnreadable
}

/// The revision at which an unreadable record may be deleted. A server that can read it may be
/// running it, or about to.
fn fence_for(unreadable: &StoreError) -> Result<Option<Revision>, Refusal> {
    match Stored::outline_in(unreadable) {
        Some(outline) if outline.is_live() => Err(in_progress()),
        outline => Ok(outline.map(|it| it.record.revision)),
    }
}

/// One record that cannot be read must not hide the others.
fn readable(
    id: &RecordId,
    read: Result<Option<Found>, StoreError>,
) -> Result<Option<Found>, StoreError> {
    match read {
        Err(error) if is_unreadable(&error) => {
            tracing::error!(record = ?id, cause = error.to_string(), "skipped an unreadable record");
            Ok(None)
        }
        read => read,
    }
}
