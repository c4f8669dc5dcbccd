//! Resolving, releasing and forgetting a key, and stopping a task.

use std::time::SystemTime;

use uuid::Uuid;

use super::{
    Admin,
    decide::{Settlement, may_settle, settled},
    describe::business_of,
    find::Found,
    history::{self, Event, EventKind, Intent},
};
use crate::{
    Refusal, RefusalCode,
    engine::decide::task::Cause,
    record::{Record, Revision, holders_id, new_token},
    records::{
        MAX_RACES,
        entries::entry_for,
        index,
        lookup::Lookup,
        overdue::{self, Notice},
        own,
    },
    store::{Action, Owner, Purpose, RecordId, StoreError, Stored},
    tasks::decide::put_on_hold,
};

fn in_progress() -> Refusal {
    Refusal::new(RefusalCode::InProgress)
}

impl Admin {
    /// Gives the key of its event, or `None` if nothing was changed.
    pub async fn settle(
        &self,
        lookup: &Lookup,
        settlement: Settlement,
    ) -> Result<Option<Uuid>, Refusal> {
        self.records.check_open().await?;
        let (kind, key) = (settlement.kind(), self.event_key(lookup, &settlement)?);
        let token = key.as_u64_pair().0 ^ key.as_u64_pair().1;
        let lookup = &self.cancel_if_overdue(lookup, &settlement).await?;
        let mut found = self.to_settle(lookup).await?;
        found.retain(|(_, stored)| kind != EventKind::Release || stored.is_unknown());
        let Some((authority, first)) = found.first() else {
            return Ok(self.was_done(lookup, key, token).await?.then_some(key));
        };
        self.check_fits(&first.record, &settlement)?;
        let operation = first.record.origin.as_ref().map(|it| it.operation.to_string());
        let event = Event { record: Some(authority.name()), operation, ..self.actor.event(kind) };
        let about = Vec::from_iter(found.iter().map(|(id, _)| id.hash()));
        let intent = Intent::write(self, key, event, &about).await?;
        index::note_work(&self.records, &self.keeper.runtime);

        for (place, (id, stored)) in found.iter().enumerate() {
            let (new, keep) = settled(&stored.record, token, &settlement);
            let swapped = self.records.swap(id, &stored.record, &new, keep).await;
            // The authority decides who was first. A key's record that has moved on follows it.
            if !swapped.inspect_err(|_| self.log(id, kind, "may have settled a key"))? && place == 0
            {
                let was_done = intent.withdraw().await?;
                let is_running = self.records.get(id).await?.is_some_and(|now| now.is_live());
                return if is_running && lookup.listed.is_none() {
                    Err(in_progress())
                } else {
                    Ok(was_done.then_some(key))
                };
            }
            // If this fails, the next one to read the old entry does it.
            if let Some(entry) = entry_for(id, &stored.record) {
                let _ = self.records.index().refile(entry, id, Some(&Stored::new(new, keep))).await;
            }
        }
        self.log(authority, kind, "settled a key");
        intent.end(true, 0).await;
        Ok(Some(key))
    }

    fn check_fits(&self, work: &Record, settlement: &Settlement) -> Result<(), Refusal> {
        if matches!(settlement, Settlement::Stop) && work.task.is_none() {
            return Err(Refusal::not_configured(
                "only a task can be stopped: resolve or release a key",
            ));
        }
        let Some(result) = settlement.result() else { return Ok(()) };
        if let Some(origin) = &work.origin {
            self.readers.check(&origin.operation, result)?;
        }
        if work.task.is_some() && result.status() >= 400 {
            let fix = "a task ends in a result, so give it the status 200";
            return Err(Refusal::not_configured(fix));
        }
        Ok(())
    }

    /// Holds work that is overdue, and waits until its owner has cancelled it, so that no further
    /// attempt runs beside it. Gives the lookup with which to settle it then.
    async fn cancel_if_overdue(
        &self,
        lookup: &Lookup,
        settlement: &Settlement,
    ) -> Result<Lookup, Refusal> {
        let (mut lookup, mut found) = (lookup.clone(), self.find(lookup).await?);
        for (_, stored) in &mut found {
            overdue::look_up(&self.records, stored).await?;
        }
        let is_as_listed =
            |(_, it): &Found| lookup.listed.is_none_or(|listed| listed == it.shown_revision());
        let Some((_, authority)) = found.first() else { return Ok(lookup) };
        if authority.owner != Owner::Overdue || !found.iter().any(is_as_listed) {
            return Ok(lookup);
        }
        self.check_fits(&authority.record, settlement)?;
        let token = new_token(SystemTime::now());
        for (id, stored) in &found {
            self.hold_overdue(id, &stored.record, token).await?;
        }
        let notice = Notice::of(
            &self.records,
            &authority.record,
            authority.record.finished_steps().count(),
        )?;
        notice.until_taken_down(&self.records).await?;
        lookup.listed = lookup.listed.and(Some(Revision { token, sequence: 0 }));
        Ok(lookup)
    }

    /// It goes on past a renewal, but leaves work that has made progress or has ended.
    async fn hold_overdue(&self, id: &RecordId, seen: &Record, token: u64) -> Result<(), Refusal> {
        for _ in 0..MAX_RACES {
            let Some(Stored { record, .. }) = self.records.get(id).await? else { return Ok(()) };
            let is_same_attempt = record.revision.token == seen.revision.token;
            if !(is_same_attempt && record.is_running() && record.steps == seen.steps) {
                return Ok(());
            }
            let held = put_on_hold(&record, token, Some(Cause::EndedByAPerson));
            if self.records.swap(id, &record, &held, held.retention).await? {
                return Ok(());
            }
        }
        Err(in_progress())
    }

    /// The records that settling this key changes, authority first. None if it may not be settled.
    async fn to_settle(&self, lookup: &Lookup) -> Result<Vec<Found>, Refusal> {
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
    fn event_key(&self, lookup: &Lookup, settlement: &Settlement) -> Result<Uuid, Refusal> {
        let Some(listed) = lookup.listed.filter(|_| self.actor.repeats) else {
            return Ok(Uuid::new_v4());
        };
        let (hash, who) = (lookup.id(&self.records.prefix)?.hash(), self.actor.who.as_bytes());
        let result = settlement.result().map(|it| {
            format!("{} {:?} {:?}", it.status(), Vec::from_iter(it.headers()), it.body().ok())
        });
        Ok(own::key(
            &self.records,
            &[
                &hash,
                &listed.to_bytes(),
                who,
                result.unwrap_or_default().as_bytes(),
                &[settlement.kind() as u8],
            ],
        ))
    }

    /// Whether an earlier click did it, perhaps without learning so, and it is not stuck again.
    async fn was_done(&self, lookup: &Lookup, key: Uuid, token: u64) -> Result<bool, Refusal> {
        if !self.actor.repeats {
            return Ok(false);
        }
        let Some(event) = history::event(&self.records, &own::id(&self.records, key)?).await?
        else {
            return Ok(false);
        };
        let (id, is_confirmed) = (lookup.id(&self.records.prefix)?, event.is_confirmed);
        let now = self.records.get(&id).await?;
        let has_landed =
            !is_confirmed && now.as_ref().is_some_and(|it| it.record.revision.token == token);
        if has_landed {
            self.log(&id, event.kind, "settled a key");
            Intent::write(self, key, event, &[id.hash()]).await?.end(true, 0).await;
        }
        Ok(has_landed || is_confirmed && !now.is_some_and(|it| it.is_unknown()))
    }

    pub(super) fn log(&self, id: &RecordId, kind: EventKind, what: &str) {
        let action = format!("{kind:?}").to_lowercase();
        tracing::info!(record = id.name(), action, staff = self.actor.who.as_str(), "{what}");
    }

    async fn change(&self, id: &RecordId, action: Action<'_>) -> Result<bool, StoreError> {
        Ok(self.records.call(id, action, Purpose::Other, None).await?.changed)
    }

    pub async fn forget(&self, lookup: &Lookup) -> Result<bool, Refusal> {
        self.records.check_open().await?;
        match self.cancel_if_overdue(lookup, &Settlement::Release).await {
            Err(refusal) if refusal.code() != RefusalCode::RecordUnreadable => return Err(refusal),
            _ => {}
        }
        let (mut doomed, mut next) = (Vec::new(), Some(lookup.id(&self.records.prefix)?));
        while let Some(id) = next.take() {
            let expected = match self.read(Some(id.clone())).await {
                Ok(None) => break,
                Ok(Some((_, stored))) if stored.is_live() => return Err(in_progress()),
                Ok(Some(found)) => {
                    next = business_of(&found.0, &found.1).filter(|_| doomed.is_empty());
                    Some(found.1.record.revision)
                }
                Err(error) if error.is_unreadable() => fence_for(&error)?,
                Err(error) => return Err(error.into()),
            };
            doomed.insert(0, (id, expected));
        }
        let Some((first, _)) = doomed.first() else { return Ok(false) };
        let event = Event { record: Some(first.name()), ..self.actor.event(EventKind::Forget) };
        let about = Vec::from_iter(doomed.iter().map(|(id, _)| id.hash()));
        let intent = Intent::write(self, Uuid::new_v4(), event, &about).await?;
        for (id, expected) in &doomed {
            let is_deleted = match self.change(id, Action::Delete(*expected)).await {
                // Some stores cannot compare a revision without reading the whole record.
                Err(error) if error.is_unreadable() && fence_for(&error)? == *expected => {
                    self.change(id, Action::Delete(None)).await
                }
                deleted => deleted,
            };
            if !is_deleted? && self.records.get(id).await?.is_some() {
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
