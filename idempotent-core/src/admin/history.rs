//! Who settled or erased what, when and why.
//!
//! An event is written before its action and confirmed after it, so one whose reply was lost is
//! there too.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use futures::{
    TryStreamExt,
    future::{ready, try_join_all},
    stream::BoxStream,
};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use uuid::Uuid;

use super::{Admin, describe::read_each};
use crate::{
    policy::DAY,
    records::{
        Records,
        entries::{About, HISTORIES, HISTORY},
        own,
    },
    request::name::Hash,
    store::{
        Action, Purpose, RecordId, StoreError,
        index::{Entry, Op, Share, due_in},
    },
};

const KEEP: Duration = Duration::from_secs(30 * DAY.as_secs());
const MAX_TEXT_BYTES: usize = 500;

/// What a person or a reconciler did. It serializes as its name in lower case.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum EventKind {
    /// A key was given its result.
    Resolve,
    /// A key was freed, or a task was given new attempts.
    Release,
    /// A key's record was deleted.
    Forget,
    /// A caller's results were removed.
    Erase,
    /// A task was ended with no result.
    Stop,
    /// A task's next try was brought forward. With no record, that of each task that was failing.
    Retry,
}

/// One entry of the history. It holds no response.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[non_exhaustive]
pub struct Event {
    /// What was done.
    pub kind: EventKind,
    /// When, by the clock of the server that did it.
    pub at: SystemTime,
    /// The staff member, or the name that was given to `acting_as`. Otherwise empty.
    pub who: String,
    /// The reason that was given, or empty.
    pub why: String,
    /// The name of the record, except for an erasure.
    pub record: Option<String>,
    /// The record's operation, where it said.
    pub operation: Option<String>,
    /// For an erasure: whose, and how many records it has changed. Unless it is confirmed, there may be more.
    pub erased: Option<(Value, u64)>,
    /// False if the store failed meanwhile, so that it may have happened in part or not at all.
    pub is_confirmed: bool,
}

/// An event as it is stored. 0.2.0 fails on a kind that it does not know, so it is given the nearest.
#[derive(Deserialize, Serialize)]
struct Kept {
    #[serde(flatten)]
    event: Event,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    exact_kind: Option<EventKind>,
}

impl Kept {
    fn of(event: Event) -> Self {
        let kind = match event.kind {
            EventKind::Stop => EventKind::Resolve,
            EventKind::Retry => EventKind::Release,
            kind => kind,
        };
        Self {
            exact_kind: (kind != event.kind).then_some(event.kind),
            event: Event { kind, ..event },
        }
    }

    fn event(&self) -> Event {
        Event { kind: self.exact_kind.unwrap_or(self.event.kind), ..self.event.clone() }
    }
}

/// On whose behalf an engine settles and erases.
#[derive(Clone, Default)]
pub(crate) struct Actor {
    pub who: String,
    pub why: String,
    /// Whether the same action on the same outcome is a second click, and no new event.
    pub repeats: bool,
}

impl Actor {
    pub fn new(who: &str, why: &str) -> Self {
        let cut = |text: &str| text[..text.floor_char_boundary(MAX_TEXT_BYTES)].trim().to_owned();
        Self { who: cut(who), why: cut(why), repeats: false }
    }

    pub fn event(&self, kind: EventKind) -> Event {
        let (at, who, why) = (SystemTime::now(), self.who.clone(), self.why.clone());
        Event {
            kind,
            at,
            who,
            why,
            record: None,
            operation: None,
            erased: None,
            is_confirmed: false,
        }
    }
}

/// An event whose action is under way.
pub(crate) struct Intent<'a> {
    records: &'a Records,
    id: RecordId,
    event: Event,
}

impl<'a> Intent<'a> {
    /// `about` has the records on whose pages it shows. A store that is full or has no index must
    /// not keep a key from being settled, so only one that may be down fails this.
    pub async fn write(
        admin: &'a Admin,
        key: Uuid,
        event: Event,
        about: &[Hash],
    ) -> Result<Self, StoreError> {
        let intent = Self { records: &admin.records, id: own::id(&admin.records, key)?, event };
        match intent.enter(about).await {
            Err(error) if error.may_have_landed => return Err(error),
            Err(error) if !error.is_out_of_reach() => {
                tracing::warn!(error = error.to_string(), "an action is missing from the history");
            }
            _ => {}
        }
        Ok(intent)
    }

    async fn enter(&self, about: &[Hash]) -> Result<(), StoreError> {
        let (records, first) = (self.records, |old: Option<&Kept>| {
            old.is_none().then(|| Kept::of(self.event.clone()))
        });
        let at = own::change(records, &self.id, KEEP, first)
            .await?
            .map_or(self.event.at, |it| it.event.at);
        let micros = at.duration_since(UNIX_EPOCH).unwrap_or_default().as_micros() as u64;
        let event = self.id.hash();
        let places = about.iter().map(|&record| About::EventOf { record, event });
        let places = places.chain([About::Event { micros, event }]);
        let put = |place: About| records.index().put(place.entry(), due_in(KEEP), Purpose::Other);
        try_join_all(Vec::from_iter(places.map(put))).await?;
        // Each event clears away more entries than it adds.
        let shares = [HISTORY, HISTORIES].map(|list| Share { list, most: 8, put_off_by: 60_000 });
        for (expired, _) in
            records.index().ask(Op::Take(shares.into()), Purpose::Other).await?.entries
        {
            records.index().ask(Op::Remove(expired), Purpose::Other).await?;
        }
        Ok(())
    }

    /// Says how the action ended. If that fails, the event stays unconfirmed.
    pub async fn end(self, is_confirmed: bool, erased: u64) {
        let change = |old: Option<&Kept>| {
            let mut event = Event { is_confirmed, ..old.map_or(self.event.clone(), Kept::event) };
            if let Some((_, count)) = &mut event.erased {
                *count = erased;
            }
            Some(Kept::of(event))
        };
        let _ = own::change(self.records, &self.id, KEEP, change).await;
    }

    /// Someone else was first. Returns whether that was an earlier click.
    pub async fn withdraw(self) -> Result<bool, StoreError> {
        let Some((Kept { event, .. }, revision)) = own::read(self.records, &self.id).await? else {
            return Ok(false);
        };
        if !event.is_confirmed && event.at == self.event.at {
            self.records
                .call(&self.id, Action::Delete(Some(revision)), Purpose::Other, None)
                .await?;
        }
        Ok(event.is_confirmed)
    }
}

pub(crate) async fn event(records: &Records, id: &RecordId) -> Result<Option<Event>, StoreError> {
    match own::read::<Kept>(records, id).await {
        // Its key has been retired.
        Err(error) if error.is_unreadable() => Ok(None),
        read => Ok(read?.map(|(kept, _)| kept.event())),
    }
}

/// All events up to a Unix time in microseconds, the newest first.
pub(crate) fn until(records: &Records, time: u64) -> BoxStream<'_, Result<Event, StoreError>> {
    events(records, About::Event { micros: time, event: [0; 16] }.entry())
}

/// One record's events, in no order.
pub(crate) fn of(records: &Records, record: Hash) -> BoxStream<'_, Result<Event, StoreError>> {
    events(records, About::EventOf { record, event: [0; 16] }.entry())
}

fn events(records: &Records, from: Entry) -> BoxStream<'_, Result<Event, StoreError>> {
    let is_wanted =
        move |(it, _): &(Entry, _)| ready(Ok(from.list == HISTORY || it.ticket == from.ticket));
    read_each(
        records.index().entries(from).try_take_while(is_wanted),
        move |(entry, _)| async move {
            event(records, &RecordId::from_hash(&records.prefix, entry.hash)).await
        },
    )
}
