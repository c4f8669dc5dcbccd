//! Those who wait for a record queue in one room, and only the first in line talks to the store.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    sync::OwnedMutexGuard,
    time::{Instant, sleep_until, timeout_at},
};

use crate::{
    records::Records,
    request::name::Hash,
    store::{RecordId, StoreError, Stored},
};

const FIRST_PAUSE: Duration = Duration::from_millis(2);

/// What a record is awaited for.
#[derive(Clone, Copy)]
pub(crate) enum Until {
    /// A duplicate waits until nobody runs it.
    NotLive,
    /// A task's result may take many attempts.
    Finished,
}

impl Until {
    fn is_met_by(self, found: Option<&Stored>) -> bool {
        match self {
            Self::NotLive => !found.is_some_and(Stored::is_live),
            Self::Finished => found.is_some_and(|it| it.record.response().is_some()),
        }
    }

    fn longest_pause(self) -> Duration {
        match self {
            Self::NotLive => Duration::from_millis(50),
            Self::Finished => Duration::from_millis(250),
        }
    }
}

pub(crate) enum Waited {
    /// With the record as it then was.
    Met(Option<Stored>),
    TooLong,
}

type Room = tokio::sync::Mutex<LastPoll>;

#[derive(Default)]
pub(crate) struct Rooms(Mutex<HashMap<Hash, Weak<Room>>>);

/// What the first in line leaves for the next.
struct LastPoll {
    /// The record, once the wait is over.
    settled: Option<Stored>,
    pause: Duration,
    next_poll: Instant,
}

/// A seat in a room's queue. The last to leave removes the room.
pub(crate) struct Seat<'a> {
    rooms: &'a Rooms,
    id: &'a RecordId,
    room: Option<Arc<Room>>,
    turn: Option<OwnedMutexGuard<LastPoll>>,
}

impl Rooms {
    /// Takes a seat in the record's room, unless `seat` is one.
    pub fn join<'a, 's>(
        &'a self,
        id: &'a RecordId,
        seat: &'s mut Option<Seat<'a>>,
    ) -> &'s mut Seat<'a> {
        seat.take_if(|seat| seat.id.hash() != id.hash());
        seat.get_or_insert_with(|| self.seat(id))
    }

    fn seat<'a>(&'a self, id: &'a RecordId) -> Seat<'a> {
        let mut rooms = self.0.lock();
        let room = rooms.get(&id.hash()).and_then(Weak::upgrade).unwrap_or_else(|| {
            let next_poll = Instant::now();
            let room =
                Arc::new(Room::new(LastPoll { settled: None, pause: FIRST_PAUSE, next_poll }));
            rooms.insert(id.hash(), Arc::downgrade(&room));
            room
        });
        Seat { rooms: self, id, room: Some(room), turn: None }
    }
}

impl Seat<'_> {
    /// Waits for the record, and returns it. The turn is kept until this seat is
    /// dropped, so that waiters try their claims one at a time.
    pub async fn wait(
        &mut self,
        records: &Records,
        deadline: Instant,
        until: Until,
    ) -> Result<Waited, StoreError> {
        let last = match self.turn.take() {
            Some(turn) => self.turn.insert(turn),
            None => {
                let Some(room) = self.room.clone() else { return Ok(Waited::TooLong) };
                let Ok(turn) = timeout_at(deadline, room.lock_owned()).await else {
                    return Ok(Waited::TooLong);
                };
                let last = self.turn.insert(turn);
                if last.settled.is_some() && until.is_met_by(last.settled.as_ref()) {
                    return Ok(Waited::Met(last.settled.clone()));
                }
                last
            }
        };
        last.settled = None;
        while last.next_poll.max(Instant::now()) < deadline {
            if last.next_poll > Instant::now() {
                sleep_until(last.next_poll).await;
            }
            let found = records.get(self.id).await?;
            if until.is_met_by(found.as_ref()) {
                last.settled.clone_from(&found);
                last.pause = FIRST_PAUSE;
                last.next_poll = Instant::now() + FIRST_PAUSE;
                return Ok(Waited::Met(found));
            }
            last.pause = until.longest_pause().min(last.pause * 2);
            last.next_poll = Instant::now() + last.pause;
        }
        sleep_until(deadline).await;
        Ok(Waited::TooLong)
    }
}

impl Drop for Seat<'_> {
    fn drop(&mut self) {
        self.turn = None;
        let mut rooms = self.rooms.0.lock();
        self.room = None;
        if rooms.get(&self.id.hash()).is_some_and(|room| room.strong_count() == 0) {
            rooms.remove(&self.id.hash());
        }
    }
}
