//! Two stores as one, while a service moves from the old to the new.
//!
//! Each write of a record goes to the old store and then to the new, and counts only if both take it. So a
//! server that knows only one of them meets the same claims. It is no `Store`, because telling the
//! later of two records needs them decrypted.
//!
//! `copies` says which of two records is the later, and `stage` what each server may do. `duty`
//! reads the stage from the stores' `signs`.

pub(crate) mod copies;
pub(crate) mod duty;
mod index;
pub(crate) mod signs;
pub(crate) mod stage;

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use futures::future::join;

use self::{
    copies::{gives_way, has_ended_since, is_same_write, is_trace, needs_copy, old_leads},
    signs::Signpost,
};
use super::{DEFAULT_PREFIX, MAX_RACES, Records, Side, own};
use crate::{
    Refusal,
    record::{Record, Revision},
    records::Extras,
    store::{Action, Purpose, RecordId, Reply, Store, StoreError, Stored, Terms},
};

pub(crate) struct Old {
    store: Arc<dyn Store>,
    /// The settings that it was given. They have no effect, so the new store must have them too.
    /// The prefix is `None` if it was the default or the new store's, so a scope may take another.
    prefix: Option<String>,
    has_keyring: bool,
    is_moving_itself: bool,
    /// Whether it has shown to be another store than the new one.
    is_another: AtomicBool,
}

impl Old {
    pub fn new(old: &Records, new: &Records) -> Arc<Self> {
        Arc::new(Self {
            store: old.store.clone(),
            prefix: Some(old.prefix.clone()).filter(|it| it != DEFAULT_PREFIX && *it != new.prefix),
            has_keyring: old.has_keyring(),
            is_moving_itself: old.old.is_some(),
            is_another: false.into(),
        })
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Moving<'a> {
    pub records: &'a Records,
    old: &'a Old,
    /// The old store, then the new.
    pub sides: [Side<'a>; 2],
}

/// A call by a server that has both stores, or that has the old one while others have both.
pub(crate) async fn call(
    records: &Records,
    id: &RecordId,
    action: Action<'_>,
    purpose: Purpose,
) -> Result<Reply, StoreError> {
    // Running work was allowed to start, and must be able to end.
    if records.moving().is_some() && !purpose.is_of_running_work() && purpose != Purpose::Undo {
        duty::check_both(records).await?;
    }
    if let Some(both) = records.moving() {
        return both.call(id, action, purpose).await;
    }
    note_if_ending(records, id, action, purpose).await?;
    records.call_on(records.side(), id, action, purpose, Extras::default()).await
}

/// A first attempt at a request has no copy that this server did not write, and needs no note.
pub(crate) async fn note_if_ending(
    records: &Records,
    id: &RecordId,
    action: Action<'_>,
    purpose: Purpose,
) -> Result<(), StoreError> {
    let ends = match (action, purpose) {
        (Action::Replace(_, new, _), Purpose::Save) => new.response().is_some() && new.attempt > 1,
        (Action::Replace(_, new, _), Purpose::Finish | Purpose::Other) => {
            new.response().is_some() || new.is_vacant()
        }
        (Action::Delete(_), Purpose::Other) => id.operation() != own::OPERATION,
        _ => false,
    };
    if ends && records.duty.notes_endings() {
        let own = Signpost { records, side: records.side() };
        own.note_ending(id).await.map_err(StoreError::unapplied)?;
    }
    Ok(())
}

/// What each store has for a key.
pub(crate) struct Pair {
    pub id: RecordId,
    /// The old store's, then the new one's.
    pub found: [Option<Stored>; 2],
}

impl Pair {
    /// A task's later copy counts the attempts of both, since it may lead by a step alone.
    fn new(id: RecordId, mut found: [Option<Stored>; 2]) -> Self {
        if let [Some(old), Some(new)] = &mut found {
            let (later, earlier) = if old_leads(old, new) { (old, new) } else { (new, old) };
            if later.record.task.is_some() && earlier.record.task.is_some() {
                later.record.attempt = later.record.attempt.max(earlier.record.attempt);
            }
        }
        Self { id, found }
    }

    pub fn current(&self) -> Option<&Stored> {
        match &self.found {
            [Some(old), Some(new)] => Some(if old_leads(old, new) { old } else { new }),
            [old, new] => old.as_ref().or(new.as_ref()),
        }
    }
}

/// A replace, a delete, or with no revision an insert.
#[derive(Clone, Copy)]
struct Change<'a> {
    expected: Option<Revision>,
    new: Option<(&'a Record, Duration)>,
    purpose: Purpose,
}

impl Change<'_> {
    fn is_undo(self) -> bool {
        self.purpose == Purpose::Undo
    }

    /// Whether it takes work from its last attempt without starting or finishing it, as a holding does.
    fn sets_aside(self) -> bool {
        let Some(((new, _), expected)) = self.new.zip(self.expected) else { return false };
        let is_anothers = new.revision.token != expected.token && !self.is_undo();
        is_anothers && !new.is_running() && new.response().is_none()
    }

    fn is_made_in(self, found: &Stored) -> bool {
        self.new.is_some_and(|(new, _)| is_same_write(new, &found.record))
    }

    fn may_replace(self, found: &Stored) -> bool {
        self.expected.is_some_and(|it| it.covers(found.record.revision)) || self.is_made_in(found)
    }
}

impl<'a> Moving<'a> {
    pub fn new(records: &'a Records, old: &'a Old) -> Self {
        // That it loses records may be why the service moves, and the new store has each record too.
        let terms = Terms { allows_eviction: true, allows_data_loss: true, ..records.terms };
        Self { records, old, sides: [Side { store: &*old.store, terms }, records.side()] }
    }

    /// The old store's, then the new one's.
    pub fn signposts(self) -> [Signpost<'a>; 2] {
        self.sides.map(|side| Signpost { records: self.records, side })
    }

    pub fn check_settings(self) -> Result<(), StoreError> {
        let setting = if self.old.prefix.as_ref().is_some_and(|it| *it != self.records.prefix) {
            "prefix"
        } else if self.old.has_keyring && !self.records.has_keyring() {
            "encrypt_with"
        } else if self.old.is_moving_itself {
            let fix = "the value that `moving_from` is given is moving too: finish that move first";
            return Err(StoreError::refusing(Refusal::not_configured(fix)));
        } else {
            return Ok(());
        };
        Err(StoreError::refusing(Refusal::only_on_the_old(setting)))
    }

    async fn call(
        self,
        id: &RecordId,
        action: Action<'_>,
        purpose: Purpose,
    ) -> Result<Reply, StoreError> {
        let (expected, new) = match action {
            Action::Index(op) => return self.index(id, op, purpose).await,
            Action::Delete(None) => {
                let delete =
                    |side| self.records.call_on(side, id, action, purpose, Extras::default());
                let (old, new) = (delete(self.sides[0]).await?, delete(self.sides[1]).await?);
                return Ok(Reply::changed(old.changed || new.changed));
            }
            Action::Get | Action::Insert(..) => (None, action.record()),
            Action::Replace(expected, ..) | Action::Delete(Some(expected)) => {
                (Some(expected), action.record())
            }
        };
        let change = Change { expected, new, purpose };
        let pair = self.read(id, purpose).await?;
        match expected {
            Some(_) => self.replace(pair, change).await.map(Reply::changed),
            None if new.is_some() && pair.current().is_none() => {
                self.insert(pair, change).await.map(Reply::found)
            }
            None => self.answer(pair).await.map(Reply::found),
        }
    }

    /// A record that is written to one store must not be found in the other.
    async fn check_two(self) -> Result<(), StoreError> {
        if !self.old.is_another.load(Relaxed) {
            let ((id, probe), [old, new]) = (self.records.probe(), self.sides);
            let call = |side, action| {
                self.records.call_on(side, &id, action, Purpose::Other, Extras::default())
            };
            call(old, Action::Insert(&probe, 4 * old.terms.limit))
                .await
                .map_err(StoreError::unapplied)?;
            let found = call(new, Action::Get).await.map_err(StoreError::unapplied)?.found;
            let _ = call(old, Action::Delete(Some(probe.revision))).await;
            if found.is_some() {
                let fix = "`moving_from` names the store that the service is moving to: give it the old one";
                return Err(StoreError::refusing(Refusal::not_configured(fix)));
            }
            self.old.is_another.store(true, Relaxed);
        }
        Ok(())
    }

    async fn get(
        self,
        side: Side<'_>,
        id: &RecordId,
        purpose: Purpose,
    ) -> Result<Option<Stored>, StoreError> {
        let purpose = if purpose.is_of_running_work() { Purpose::Renewal } else { Purpose::Other };
        Ok(self.records.call_on(side, id, Action::Get, purpose, Extras::default()).await?.found)
    }

    pub async fn read(self, id: &RecordId, purpose: Purpose) -> Result<Pair, StoreError> {
        let mut id = id.clone();
        loop {
            let [old, new] = self.sides.map(|side| self.get(side, &id, purpose));
            let found = match join(old, new).await {
                (Ok(old), Ok(new)) => [old, new],
                (Ok(Some(_)), Err(error)) | (Err(error), Ok(Some(_))) => {
                    return Err(error.in_use().unapplied());
                }
                (Err(error), _) | (_, Err(error)) => return Err(error.unapplied()),
            };
            if let [Some(only), None] | [None, Some(only)] = &found
                && let Some(full) = self.records.full_id(&id, only)
            {
                id = full;
                continue;
            }
            match &found {
                [None, Some(copy)] if self.signposts()[0].has_ended(&id, copy).await? => {
                    self.copy(&id, None, self.sides[1], Some(copy)).await?;
                }
                _ => return Ok(Pair::new(id, found)),
            }
        }
    }

    /// A result or a task is vouched for only once the new store has it, since the next server may know no other.
    async fn answer(self, pair: Pair) -> Result<Option<Stored>, StoreError> {
        let levelled = match &pair.found {
            [Some(old), Some(new)] if has_ended_since(old, new) => {
                self.copy(&pair.id, Some(new), self.sides[0], Some(old)).await.map(drop)
            }
            [Some(old), _] if old.record.response().is_some() || old.record.task.is_some() => {
                self.bring_over(&pair).await.map(drop)
            }
            _ => Ok(()),
        };
        levelled.map_err(|error| error.in_use().unapplied())?;
        Ok(pair.current().cloned())
    }

    /// `None` if the new store needs no copy. Otherwise whether it took one.
    pub async fn bring_over(
        self,
        Pair { id, found: [old, new] }: &Pair,
    ) -> Result<Option<bool>, StoreError> {
        match old.as_ref().filter(|old| needs_copy(old, new.as_ref())) {
            Some(old) => self.copy(id, Some(old), self.sides[1], new.as_ref()).await.map(Some),
            None => Ok(None),
        }
    }

    /// Gives a side what the other has, in the place of what was `seen` there.
    async fn copy(
        self,
        id: &RecordId,
        from: Option<&Stored>,
        to: Side<'_>,
        seen: Option<&Stored>,
    ) -> Result<bool, StoreError> {
        let new = from.map(|it| (&*it.record, it.expires_in()));
        let change =
            Change { expected: seen.map(|it| it.record.revision), new, purpose: Purpose::Other };
        self.write(to, id, seen, change).await
    }

    /// Makes a change on one side, over what was `seen` there.
    async fn write(
        self,
        side: Side<'_>,
        id: &RecordId,
        seen: Option<&Stored>,
        change: Change<'_>,
    ) -> Result<bool, StoreError> {
        // A save that is repeated may have dropped its body, which a side that has it keeps.
        let saved = seen.filter(|it| change.is_made_in(it) && it.record.response().is_some());
        let new = change.new.map(|(new, keep)| (saved.map_or(new, |it| &it.record), keep));
        let mut seen = seen.map(|it| it.record.revision);
        for _ in 0..MAX_RACES {
            let fence =
                seen.map(|seen| change.expected.filter(|it| it.covers(seen)).unwrap_or(seen));
            let action = match (fence, new) {
                (Some(fence), Some((record, keep))) => Action::Replace(fence, record, keep),
                (Some(fence), None) => Action::Delete(Some(fence)),
                // A renewal must not bring back what its own attempt is deleting.
                (None, Some((record, keep)))
                    if change.purpose != Purpose::Renewal || change.expected.is_none() =>
                {
                    Action::Insert(record, keep)
                }
                (None, _) => return Ok(true),
            };
            let reply =
                self.records.call_on(side, id, action, change.purpose, Extras::default()).await?;
            let now = match (seen, reply.found) {
                _ if reply.changed => return Ok(true),
                (None, None) => return Ok(true),
                (None, found) => found,
                (Some(_), _) => self.get(side, id, change.purpose).await?,
            };
            match now {
                Some(now) if change.is_made_in(&now) => return Ok(true),
                Some(now) if change.may_replace(&now) => seen = Some(now.record.revision),
                now => return Ok(now.is_none() && change.new.is_none()),
            }
        }
        Ok(false)
    }

    /// Whether both sides took it.
    async fn write_both(
        self,
        Pair { id, found }: &Pair,
        change: Change<'_>,
    ) -> Result<bool, StoreError> {
        let write = |at: usize| self.write(self.sides[at], id, found[at].as_ref(), change);
        Ok(write(0).await? && write(1).await.map_err(StoreError::perhaps_applied)?)
    }

    async fn insert(
        self,
        mut pair: Pair,
        change: Change<'_>,
    ) -> Result<Option<Stored>, StoreError> {
        for _ in 0..MAX_RACES {
            if self.write_both(&pair, change).await? {
                return Ok(None);
            }
            pair = self.give_way(&pair.id, change).await.map_err(StoreError::perhaps_applied)?;
            if pair.current().is_some() {
                return self.answer(pair).await.map_err(StoreError::perhaps_applied);
            }
        }
        Err(StoreError::unavailable("the record keeps changing hands"))
    }

    async fn replace(self, mut pair: Pair, change: Change<'_>) -> Result<bool, StoreError> {
        let Some(current) = pair.current() else { return Ok(false) };
        // A stale copy may be overwritten. But an attempt's claim went to both stores, so whatever
        // else its later writes meet is no stale copy.
        let has_owner = !change.sets_aside()
            && (current.is_live() || change.purpose.is_of_running_work() || change.is_undo());
        let is_rival = |it: &Stored| {
            !change.may_replace(it) && !is_trace(&it.record) && (it.is_live() || has_owner)
        };
        let mut is_own = change.may_replace(current) && !pair.found.iter().flatten().any(is_rival);
        // A claim that gets only half-way gives way to the new store's record, which must not be stale.
        if let [Some(old), Some(new)] = &pair.found
            && is_own
            && !change.may_replace(new)
        {
            is_own = self.copy(&pair.id, Some(old), self.sides[1], Some(new)).await?;
            pair.found[1] = pair.found[0].clone();
        }
        if is_own && self.write_both(&pair, change).await? {
            return Ok(true);
        }
        self.give_way(&pair.id, change).await.map_err(StoreError::perhaps_applied).map(|_| false)
    }

    /// After a change that was not taken: a side that has its attempt's record gets the other's.
    async fn give_way(self, id: &RecordId, change: Change<'_>) -> Result<Pair, StoreError> {
        let pair = self.read(id, change.purpose).await?;
        let is_own = pair.found.each_ref().map(|it| it.as_ref().map(|it| change.may_replace(it)));
        let (own, other) = match is_own {
            [Some(true), Some(false)] => (0, 1),
            [Some(false), Some(true)] => (1, 0),
            // The new store's record, which this claim lost to, has since been freed.
            [Some(true), None]
                if change.purpose == Purpose::Claim
                    && pair.found[0].as_ref().is_some_and(|it| change.is_made_in(it)) =>
            {
                (0, 1)
            }
            _ => return Ok(pair),
        };
        let (from, seen) = (pair.found[other].as_ref(), pair.found[own].as_ref());
        let is_undone = |own| change.is_undo() && !change.is_made_in(own);
        if seen.zip(from).is_some_and(|(own, other)| !gives_way(own, other, is_undone(own))) {
            return Ok(pair);
        }
        self.copy(&pair.id, from, self.sides[own], seen).await?;
        self.read(id, change.purpose).await
    }
}
