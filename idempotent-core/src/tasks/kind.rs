//! One name of tasks, as this server has declared it.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use compact_str::CompactString;
use futures::future::{BoxFuture, LocalBoxFuture, Shared};
use parking_lot::Mutex;
use tokio::{
    sync::{Semaphore, watch},
    time::{Instant, timeout_at},
};

use super::{
    crowd::Crowd,
    decide::SUSPECTS_AT_ONCE,
    hooks::Hooks,
    place::{Room, Signals},
};
use crate::{
    engine::{Core, attempt::Attempt},
    policy::Policy,
    record::{Fit, Response},
    request::name::Hash,
    store::{StoreError, index::List},
};

pub(crate) struct Kind {
    pub core: Core,
    pub roster: Arc<Roster>,
    pub signals: Arc<Signals>,
    pub name: CompactString,
    pub policy: Policy,
    pub list: List,
    pub room: Arc<Room>,
    pub fit: fn(&[u8]) -> Fit,
    pub run: Box<Run>,
    pub hooks: Hooks,
    pub crowd: Crowd,
    /// The attempts that run here. Each sender is dropped when its attempt has ended.
    pub running: Mutex<HashMap<Hash, watch::Receiver<()>>>,
    pub announcement: Mutex<Option<Announcement>>,
}

impl Kind {
    /// Waits for the end of a task's attempt, if one runs here, or for the deadline.
    pub(super) async fn await_attempt_here(&self, hash: Hash, deadline: Instant) {
        let running = self.running.lock().get(&hash).cloned();
        if let Some(mut attempt) = running {
            let _ = timeout_at(deadline, attempt.changed()).await;
        }
    }
}

/// The work, on an input as JSON.
pub(crate) type Run =
    dyn Fn(Attempt, &[u8]) -> LocalBoxFuture<'static, Result<Response, Failure>> + Send + Sync;

/// Why an attempt has no result to store, as text.
pub(crate) enum Failure {
    Error(String),
    /// The work is done, so another attempt would not help.
    ResultNotKept(String),
}

/// The latest announcement of a name, which all submits share, with its start.
pub(crate) type Announcement = (Shared<BoxFuture<'static, Result<(), StoreError>>>, Instant);

/// What an engine shares with all that are made from it, whatever their settings.
pub(crate) struct Roster {
    /// Each prefix and name that has been started.
    pub started: Mutex<HashSet<(String, CompactString)>>,
    /// Shared out among the tasks that may be what has killed their servers.
    pub apart: Semaphore,
}

impl Default for Roster {
    fn default() -> Self {
        Self { started: Mutex::default(), apart: Semaphore::new(SUSPECTS_AT_ONCE[0] as usize) }
    }
}
