//! How many attempts of one name run here, and whose turn is next.

use std::{
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    sync::{Notify, OwnedSemaphorePermit, Semaphore},
    time::{Instant, timeout},
};

/// How long a task queues to get its place back. It then goes on without, since those that have the
/// places may be waiting for something that it holds.
const QUEUE_FOR: Duration = Duration::from_secs(2);

const NEWCOMER_FOR: Duration = Duration::from_secs(2);

/// Each task that waits costs memory, renewals and polls, so there is an end to how many do.
const MOST_WAITING_PER_PLACE: usize = 16;
const LEAST_MOST_WAITING: usize = 1024;

tokio::task_local! {
    /// That of the task whose work is being polled.
    static PLACE: Arc<Place>;
}

/// What the poller and the attempts tell each other.
#[derive(Default)]
pub(crate) struct Signals {
    /// Makes it look now.
    pub bell: Arc<Notify>,
    pub last_freed: Mutex<Option<Instant>>,
    /// When the store first answered a poll.
    pub first_poll: OnceLock<Instant>,
    /// Set by a test, whose store has not been away.
    pub is_in_a_test: AtomicBool,
}

impl Signals {
    /// A server that has just started cannot know whether the store has just come back.
    pub fn is_newcomer(&self) -> bool {
        !self.is_in_a_test.load(SeqCst)
            && self.first_poll.get().is_none_or(|at| at.elapsed() < NEWCOMER_FOR)
    }
}

/// The places for one name of tasks.
pub(crate) struct Room {
    free: Arc<Semaphore>,
    signals: Arc<Signals>,
    waiting: AtomicUsize,
    most_waiting: usize,
    /// Counts the signs that tasks are due in the store.
    signs: AtomicU64,
    /// That count, as it was before the last poll that left none there.
    answered: AtomicU64,
}

impl Room {
    pub fn new(places: usize, signals: Arc<Signals>) -> Arc<Self> {
        Arc::new(Self {
            free: Arc::new(Semaphore::new(places)),
            signals,
            waiting: AtomicUsize::new(0),
            most_waiting: places.saturating_mul(MOST_WAITING_PER_PLACE).max(LEAST_MOST_WAITING),
            signs: AtomicU64::new(0),
            answered: AtomicU64::new(0),
        })
    }

    /// Whether so many tasks wait that only children may start.
    pub fn is_crowded(&self) -> bool {
        self.waiting.load(SeqCst) >= self.most_waiting
    }

    /// How many of its tasks wait for another's result.
    #[cfg(feature = "testing")]
    pub fn waiting(&self) -> usize {
        self.waiting.load(SeqCst)
    }

    pub fn free(&self) -> usize {
        self.free.available_permits()
    }

    /// Whether older tasks may be due, which a new one must not overtake.
    pub fn is_behind(&self) -> bool {
        self.signs() != self.answered.load(SeqCst)
    }

    pub fn note_due(&self) {
        self.signs.fetch_add(1, SeqCst);
        if self.free() > 0 {
            self.signals.bell.notify_one();
        }
    }

    pub fn signs(&self) -> u64 {
        self.signs.load(SeqCst)
    }

    /// A poll that began at this count of [`signs`](Self::signs) has taken all that was due.
    pub fn note_caught_up(&self, signs: u64) {
        self.answered.store(signs, SeqCst);
    }

    pub fn place_now(self: &Arc<Self>) -> Option<Arc<Place>> {
        Some(self.place_with(Some(self.free.clone().try_acquire_owned().ok()?)))
    }

    pub async fn place(self: &Arc<Self>) -> Arc<Place> {
        self.place_with(self.free.clone().acquire_owned().await.ok())
    }

    fn place_with(self: &Arc<Self>, permit: Option<OwnedSemaphorePermit>) -> Arc<Place> {
        let seat = Mutex::new(Seat { permit, waits: 0 });
        Arc::new(Place { room: self.clone(), seat, began_waiting: Arc::default() })
    }

    fn give_back(&self, permit: Option<OwnedSemaphorePermit>) {
        drop(permit);
        *self.signals.last_freed.lock() = Some(Instant::now());
        if self.is_behind() {
            self.signals.bell.notify_one();
        }
    }
}

/// Room for one attempt on this server.
pub(crate) struct Place {
    room: Arc<Room>,
    seat: Mutex<Seat>,
    /// Rings when its task begins to wait for another.
    pub began_waiting: Arc<Notify>,
}

struct Seat {
    permit: Option<OwnedSemaphorePermit>,
    /// How many of the attempt's waits are under way. It has no permit meanwhile.
    waits: usize,
}

impl Place {
    pub fn around<F: Future>(self: Arc<Self>, work: F) -> impl Future<Output = F::Output> {
        PLACE.scope(self, work)
    }

    /// Lets another task have the place for as long as `wait` takes.
    pub async fn lend_during<T>(&self, wait: impl Future<Output = T>) -> T {
        let lending = Lending::start(self);
        let output = wait.await;
        drop(lending);
        if self.seat.lock().needs_permit() {
            let permit = timeout(QUEUE_FOR, self.room.free.clone().acquire_owned()).await;
            let mut seat = self.seat.lock();
            if seat.needs_permit() {
                seat.permit = permit.ok().and_then(Result::ok);
            }
        }
        output
    }
}

/// A task that waits for another lends its place, which that other may need.
pub(crate) async fn lend_if_a_task<T>(wait: impl Future<Output = T>) -> T {
    match PLACE.try_with(Arc::clone) {
        Ok(place) => {
            place.began_waiting.notify_waiters();
            place.lend_during(wait).await
        }
        Err(_) => wait.await,
    }
}

impl Seat {
    fn needs_permit(&self) -> bool {
        self.waits == 0 && self.permit.is_none()
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.room.give_back(self.seat.get_mut().permit.take());
    }
}

struct Lending<'a>(&'a Place);

impl<'a> Lending<'a> {
    fn start(place: &'a Place) -> Self {
        let mut seat = place.seat.lock();
        seat.waits += 1;
        place.room.waiting.fetch_add(1, SeqCst);
        place.room.give_back(seat.permit.take());
        Self(place)
    }
}

impl Drop for Lending<'_> {
    /// A wait that is dropped cannot queue for a place. If none is free, its task goes on without.
    fn drop(&mut self) {
        let mut seat = self.0.seat.lock();
        seat.waits -= 1;
        self.0.room.waiting.fetch_sub(1, SeqCst);
        if seat.needs_permit() {
            seat.permit = self.0.room.free.clone().try_acquire_owned().ok();
        }
    }
}
