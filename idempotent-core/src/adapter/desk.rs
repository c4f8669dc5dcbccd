//! What the dashboard needs beyond the public calls.

use std::{collections::BTreeSet, sync::Arc};

use futures::{Stream, StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use uuid::Uuid;

use crate::{
    Refusal,
    admin::{
        Admin,
        decide::Settlement,
        describe::{Seen, look_at_task, read_each},
        erasure::{self, Walked},
        failing,
        history::{self, Actor, Event},
        listings,
        status::Unfinished,
    },
    api::Engine,
    policy::MAX_TIME,
    record::{Response, Revision},
    records::{lookup::Lookup, own},
    store::{Action, Purpose, index::Entry},
    tasks::links,
};

/// Clients choose the methods, so there is an end.
const MOST_OPERATIONS: usize = 1024;

/// What the servers that have a dashboard share through the store.
#[derive(Clone, Default, Deserialize, Serialize)]
pub struct Directory {
    /// Where a search looks for a key.
    pub operations: BTreeSet<String>,
    secret: [u8; 32],
}

impl Directory {
    /// A text that only a page of the dashboard can have given this person.
    pub fn token_for(&self, staff: &str) -> blake3::Hash {
        blake3::keyed_hash(&self.secret, staff.as_bytes())
    }
}

/// Some of the tasks that have not ended.
#[derive(Default)]
pub struct Census {
    /// Those that this server can read.
    pub tasks: Vec<Unfinished>,
    /// How many it cannot.
    pub unreadable: usize,
    /// Whether there are more than were read.
    pub is_cut_short: bool,
}

impl Extend<Seen> for Census {
    fn extend<I: IntoIterator<Item = Seen>>(&mut self, all: I) {
        for seen in all {
            match seen {
                Seen::Task(task) => self.tasks.push(*task),
                Seen::Unreadable => self.unreadable += 1,
            }
        }
    }
}

/// An engine, as the dashboard uses it.
#[derive(Clone, Copy)]
pub struct Desk<'a> {
    engine: &'a Engine,
    admin: &'a Admin,
}

impl<'a> Desk<'a> {
    /// That of this engine.
    pub fn of(engine: &'a Engine) -> Self {
        Self { engine, admin: &engine.admin }
    }

    /// All work that holds, whether it is running or held, and the tasks that need a person.
    pub fn watched(self) -> impl Stream<Item = Result<Unfinished, Refusal>> + 'a {
        listings::watched(self.admin).err_into()
    }

    /// The engine, for a job of the dashboard's own that may run on a store that evicts.
    pub fn allowing_eviction(self) -> Engine {
        let mut engine = self.engine.clone();
        Arc::make_mut(&mut engine.core.records).terms.allows_eviction = true;
        engine
    }

    /// Names an entry's record in the state that it was listed in. It is hex digits and an `@`.
    pub fn mark(entry: &Unfinished) -> String {
        let Revision { token, sequence } = entry.revision;
        format!("{token:016x}{sequence:08x}@{:032x}", u128::from_be_bytes(entry.id.hash()))
    }

    /// The lookup of the entry that gave this [`mark`](Self::mark).
    pub fn from_mark(mark: &str) -> Option<Lookup> {
        let (revision, hash) = mark.split_once('@')?;
        let (token, sequence) = revision.split_at_checked(16)?;
        if (sequence.len(), hash.len()) != (8, 32) {
            return None;
        }
        let token = u64::from_str_radix(token, 16).ok()?;
        let sequence = u32::from_str_radix(sequence, 16).ok()?;
        let hash = u128::from_str_radix(hash, 16).ok()?.to_be_bytes();
        Some(Lookup::as_listed(hash, Revision { token, sequence }))
    }

    /// As `Engine::resolve`, with a whole response.
    pub async fn resolve(self, lookup: &Lookup, response: Response) -> Result<bool, Refusal> {
        Ok(self.admin.settle(lookup, Settlement::Resolve(response)).await?.is_some())
    }

    /// `lookup`, for only the outcome that `shown` is for.
    pub fn as_listed(mut lookup: Lookup, shown: &Lookup) -> Lookup {
        lookup.listed = shown.listed;
        lookup
    }

    /// How many tasks could start now.
    pub async fn tasks_due(self) -> Result<u64, Refusal> {
        Ok(listings::tasks_due(self.admin).await?)
    }

    /// Up to `most` of the tasks that have failed, and will be tried again.
    pub async fn failing(self, most: usize) -> Result<Census, Refusal> {
        let census: Census = failing::all(&self.admin.records).take(most).try_collect().await?;
        Ok(Census { is_cut_short: census.tasks.len() + census.unreadable == most, ..census })
    }

    /// The tasks that wait or run, up to `most` of each of the index's lists.
    pub async fn tasks(self, most: usize) -> Result<Census, Refusal> {
        let (records, mut census) = (&*self.admin.records, Census::default());
        for list in listings::lists_of_tasks(self.admin).await? {
            let entries = records.index().entries(Entry::first_of(list)).take(most + 1);
            let entries: Vec<_> = entries.try_collect().await?;
            census.is_cut_short |= entries.len() > most;
            let entries = stream::iter(entries).take(most).map(Ok);
            let read = read_each(entries, |(entry, _)| look_at_task(records, entry));
            census.extend(read.try_collect::<Vec<_>>().await?);
        }
        Ok(census)
    }

    /// The names of the tasks that a request or a job has submitted under its derived keys.
    pub async fn tasks_of(self, lookup: &Lookup) -> Result<Vec<String>, Refusal> {
        let records = &self.admin.records;
        Ok(links::of(records, lookup.id(&records.prefix)?.hash()).await?)
    }

    /// As `Engine::retry_now`. Gives the key of the event.
    pub async fn retry_now(self, lookup: &Lookup) -> Result<Option<String>, Refusal> {
        Ok(failing::retry_now(self.admin, lookup).await?.map(|key| key.to_string()))
    }

    /// The same for each failing task, or each of one name. Gives how many that were.
    pub async fn retry_all_now(self, name: Option<&str>) -> Result<u64, Refusal> {
        failing::retry_all_now(self.admin, name).await
    }

    /// Resolves, releases or stops, and gives the key of the event. A second click gives the first's.
    pub async fn settle(
        self,
        lookup: &Lookup,
        settlement: Settlement,
    ) -> Result<Option<String>, Refusal> {
        let actor = Arc::new(Actor { repeats: true, ..Actor::clone(&self.admin.actor) });
        let settled = Admin { actor, ..self.admin.clone() }.settle(lookup, settlement).await?;
        Ok(settled.map(|key| key.to_string()))
    }

    /// The event that [`settle`](Self::settle) gave this key for.
    pub async fn event(self, key: &str) -> Result<Option<Event>, Refusal> {
        let Ok(key) = Uuid::try_parse(key) else { return Ok(None) };
        Ok(history::event(&self.admin.records, &own::id(&self.admin.records, key)?).await?)
    }

    /// All events, the newest first, from this Unix time in microseconds back.
    pub fn history(self, until: Option<u64>) -> impl Stream<Item = Result<Event, Refusal>> + 'a {
        history::until(&self.admin.records, until.unwrap_or(u64::MAX)).err_into()
    }

    /// One record's events, the newest first.
    pub async fn history_of(self, lookup: &Lookup) -> Result<Vec<Event>, Refusal> {
        let hash = lookup.id(&self.admin.records.prefix)?.hash();
        let mut events: Vec<_> = history::of(&self.admin.records, hash).try_collect().await?;
        events.sort_by_key(|event| std::cmp::Reverse(event.at));
        Ok(events)
    }

    /// The name of the record that a lookup is for.
    pub fn name_of(self, lookup: &Lookup) -> Result<String, Refusal> {
        Ok(lookup.id(&self.admin.records.prefix)?.name())
    }

    /// Whether a result for this operation is checked against its type.
    pub fn checks_results_of(self, operation: &str) -> bool {
        self.admin.readers.knows(operation)
    }

    /// What erasing each of these callers would do, from one walk.
    pub async fn preview(self, callers: &[Value]) -> Result<Walked, Refusal> {
        let callers = callers.iter().map(erasure::caller_of).collect::<Result<_, _>>()?;
        Ok(erasure::walk(self.admin, callers, false).await)
    }

    /// The directory, once it has these operations too.
    pub async fn directory(self, operations: &BTreeSet<String>) -> Result<Directory, Refusal> {
        let records = &self.admin.records;
        let id = own::id(records, own::key(records, &[b"directory"]))?;
        let add = |old: Option<&Directory>| {
            let secret = || {
                *blake3::hash(&[Uuid::new_v4(), Uuid::new_v4()].map(Uuid::into_bytes).concat())
                    .as_bytes()
            };
            let mut new = old
                .cloned()
                .unwrap_or_else(|| Directory { secret: secret(), ..Directory::default() });
            let room = MOST_OPERATIONS.saturating_sub(new.operations.len());
            let added = Vec::from_iter(operations.difference(&new.operations).take(room).cloned());
            let is_changed = old.is_none() || !added.is_empty();
            new.operations.extend(added);
            is_changed.then_some(new)
        };
        let directory = match own::change(records, &id, MAX_TIME, add).await {
            // Its key has been retired.
            Err(error) if error.is_unreadable() => {
                records.call(&id, Action::Delete(None), Purpose::Other, None).await?;
                own::change(records, &id, MAX_TIME, add).await
            }
            directory => directory,
        };
        Ok(directory?.unwrap_or_default())
    }
}
