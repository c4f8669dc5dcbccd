//! Duplicates queue in one room a record, and only the first in line talks to the store.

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

use super::records::Records;
use crate::{
    Refusal, RefusalCode,
    request::id::Hash,
    store::{RecordId, StoreError, Stored},
};

const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(50);

type Room = tokio::sync::Mutex<Notice>;

#[derive(Default)]
pub(super) struct Rooms(Mutex<HashMap<Hash, Weak<Room>>>);

/// What the first in line leaves for the next.
struct Notice {
    /// The record, once nobody runs it any more.
    settled: Option<Stored>,
    pause: Duration,
    next_poll: Instant,
}

/// A seat in a room's queue. The last to leave removes the room.
pub(super) struct Seat<'a> {
    rooms: &'a Rooms,
    id: &'a RecordId,
    room: Option<Arc<Room>>,
    turn: Option<OwnedMutexGuard<Notice>>,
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
            let next_poll = Instant::now() + FIRST_PAUSE;
            let room = Arc::new(Room::new(Notice { settled: None, pause: FIRST_PAUSE, next_poll }));
            rooms.insert(id.hash(), Arc::downgrade(&room));
            room
        });
        Seat { rooms: self, id, room: Some(room), turn: None }
    }
}

impl Seat<'_> {
    /// Waits until nobody runs the record, and returns it. The turn is kept until this seat is
    /// dropped, so that waiters try their claims one at a time.
    pub async fn wait(
        &mut self,
        records: &Records,
        deadline: Instant,
    ) -> Result<Option<Stored>, StoreError> {
        let in_progress = || StoreError::refusing(Refusal::new(RefusalCode::InProgress));
        let notice = match self.turn.take() {
            Some(turn) => self.turn.insert(turn),
            None => {
                let room = self.room.clone().ok_or_else(in_progress)?;
                let turn = timeout_at(deadline, room.lock_owned()).await;
                let notice = self.turn.insert(turn.map_err(|_| in_progress())?);
                if notice.settled.is_some() {
                    return Ok(notice.settled.clone());
                }
                notice
            }
        };
        notice.settled = None;
        while notice.next_poll.max(Instant::now()) < deadline {
            sleep_until(notice.next_poll).await;
            let found = records.get(self.id).await?;
            if !found.as_ref().is_some_and(Stored::is_live) {
                notice.settled.clone_from(&found);
                notice.pause = FIRST_PAUSE;
                notice.next_poll = Instant::now() + FIRST_PAUSE;
                return Ok(found);
            }
            notice.pause = LONGEST_PAUSE.min(notice.pause * 2);
            notice.next_poll = Instant::now() + notice.pause;
        }
        sleep_until(deadline).await;
        Err(in_progress())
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
