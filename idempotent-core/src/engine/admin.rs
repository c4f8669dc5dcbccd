//! Looking at keys, and settling them by hand.

use std::time::Duration;

use uuid::Uuid;

use super::{
    Engine,
    decide::admin::{may_settle, settled},
    history::{self, Event, EventKind, Intent},
    index::entry_for,
    listings::is_unreadable,
    lookup::Lookup,
    records::Records,
    status::{KeyStatus, Unfinished, holders_id},
};
use crate::{
    Refusal, RefusalCode,
    record::Response,
    store::{Action, Purpose, Record, RecordId, Revision, StoreError, Stored},
};

type Found = (RecordId, Stored);

#[derive(Clone, Copy)]
pub(super) struct Admin<'a>(pub &'a Records, pub &'a Engine);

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

impl Admin<'_> {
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

    /// Gives an unknown outcome its `result`, or frees the key if there is none. Gives the key of its
    /// event, or `None` if nothing was changed.
    pub async fn settle(
        self,
        lookup: &Lookup,
        result: Option<Response>,
    ) -> Result<Option<Uuid>, Refusal> {
        let key = self.event_key(lookup, result.as_ref())?;
        let token = key.as_u64_pair().0 ^ key.as_u64_pair().1;
        let mut found = self.to_settle(lookup).await?;
        found.retain(|(_, stored)| result.is_some() || stored.is_unknown());
        let Some((authority, first)) = found.first() else {
            return Ok(self.was_done(lookup, key, token).await?.then_some(key));
        };
        let operation = first.record.origin.as_ref().map(|it| it.operation.to_string());
        if let Some((operation, result)) = operation.as_ref().zip(result.as_ref()) {
            self.1.readers.check(operation, result)?;
        }
        if first.record.task.is_some() && result.as_ref().is_some_and(|it| it.status() >= 400) {
            return Err(Refusal::not_configured(
                "a task ends in a result, so give it the status 200",
            ));
        }
        let kind = if result.is_some() { EventKind::Resolve } else { EventKind::Release };
        let event = Event { record: Some(authority.name()), operation, ..self.1.actor.event(kind) };
        let about = Vec::from_iter(found.iter().map(|(id, _)| id.hash()));
        let intent = Intent::write(self.1, key, event, &about).await?;

        for (index, (id, stored)) in found.iter().enumerate() {
            let (new, keep) = settled(&stored.record, token, result.clone());
            let swapped = self.swap(id, &stored.record, &new, keep).await;
            // The authority decides who was first. A key's record that has moved on follows it.
            if !swapped.inspect_err(|_| self.log(id, kind, "may have settled a key"))? && index == 0
            {
                let was_done = intent.withdraw().await?;
                let is_running = self.0.get(id).await?.is_some_and(|now| now.is_live());
                return if is_running && lookup.listed.is_none() {
                    Err(in_progress())
                } else {
                    Ok(was_done.then_some(key))
                };
            }
            // If this fails, the next one to read the old entry does it.
            if let Some(entry) = entry_for(id, &stored.record) {
                let _ = self.0.refile(entry, id, Some(&Stored::new(new, keep))).await;
            }
        }
        self.log(authority, kind, "settled a key");
        intent.end(true, 0).await;
        Ok(Some(key))
    }

    /// The records that settling this key changes, authority first. None if it may not be settled.
    async fn to_settle(self, lookup: &Lookup) -> Result<Vec<Found>, Refusal> {
        let mut found = self.find(lookup).await?;
        let Some(((id, own), business)) = found.split_last() else { return Ok(found) };
        if !may_settle(own, business.first().map(|it| &it.1), lookup.listed)
            .map_err(Refusal::new)?
        {
            return Ok(Vec::new());
        }
        let record = &own.record;
        if record.business_key.is_some() && business_of(id, own).is_none() {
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
        found.extend(key);
        Ok(found)
    }

    /// The same for each click on one form, which then also writes the same revision.
    fn event_key(self, lookup: &Lookup, result: Option<&Response>) -> Result<Uuid, Refusal> {
        let Some(listed) = lookup.listed.filter(|_| self.1.actor.repeats) else {
            return Ok(Uuid::new_v4());
        };
        let (hash, who) = (lookup.id(&self.0.prefix)?.hash(), self.1.actor.who.as_bytes());
        let result = result.map(|it| {
            format!("{} {:?} {:?}", it.status(), Vec::from_iter(it.headers()), it.body().ok())
        });
        Ok(self.0.own_key(&[&hash, &listed.to_bytes(), who, result.unwrap_or_default().as_bytes()]))
    }

    /// Whether an earlier click did it, perhaps without learning so, and it is not stuck again.
    async fn was_done(self, lookup: &Lookup, key: Uuid, token: u64) -> Result<bool, Refusal> {
        if !self.1.actor.repeats {
            return Ok(false);
        }
        let Some(event) = history::event(self.0, &self.0.own_id(key)?).await? else {
            return Ok(false);
        };
        let (id, is_confirmed) = (lookup.id(&self.0.prefix)?, event.is_confirmed);
        let now = self.0.get(&id).await?;
        let has_landed =
            !is_confirmed && now.as_ref().is_some_and(|it| it.record.revision.token == token);
        if has_landed {
            self.log(&id, event.kind, "settled a key");
            Intent::write(self.1, key, event, &[id.hash()]).await?.end(true, 0).await;
        }
        Ok(has_landed || is_confirmed && !now.is_some_and(|it| it.is_unknown()))
    }

    fn log(self, id: &RecordId, kind: EventKind, what: &str) {
        let action = format!("{kind:?}").to_lowercase();
        tracing::info!(record = id.name(), action, staff = self.1.actor.who.as_str(), "{what}");
    }

    async fn change(self, id: &RecordId, action: Action<'_>) -> Result<bool, StoreError> {
        Ok(self.0.call(id, action, Purpose::Other, None).await?.changed)
    }

    /// A store may repeat a call, and then finds what the first one wrote.
    pub async fn swap(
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
        let Some((first, _)) = doomed.first() else { return Ok(false) };
        let event = Event { record: Some(first.name()), ..self.1.actor.event(EventKind::Forget) };
        let about = Vec::from_iter(doomed.iter().map(|(id, _)| id.hash()));
        let intent = Intent::write(self.1, Uuid::new_v4(), event, &about).await?;
        for (id, expected) in &doomed {
            let is_deleted = match self.change(id, Action::Delete(*expected)).await {
                // Some stores cannot compare a revision without reading the whole record.
                Err(error) if is_unreadable(&error) && fence_for(&error)? == *expected => {
                    self.change(id, Action::Delete(None)).await
                }
                deleted => deleted,
            };
            if !is_deleted? && self.0.get(id).await?.is_some() {
                intent.withdraw().await?;
                return Err(in_progress());
            }
            self.log(id, EventKind::Forget, "settled a key");
        }
        intent.end(true, 0).await;
        Ok(true)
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
