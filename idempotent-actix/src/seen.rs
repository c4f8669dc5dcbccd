//! The operations that this server has served, where the dashboard looks for a key.

use std::{
    collections::BTreeSet,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use idempotent_core::{Engine, adapter::Desk};
use parking_lot::RwLock;

/// Clients choose the methods, so there is an end.
const MOST: usize = 1024;
const RETRY_AFTER: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(crate) struct Seen {
    all: RwLock<BTreeSet<String>>,
    /// Set once a dashboard is mounted. From then on the store keeps them, for after a restart.
    pub is_shared: AtomicBool,
}

impl Seen {
    pub fn add(self: &Arc<Self>, operation: &str, engine: &Engine) {
        let is_new = |seen: &BTreeSet<String>| seen.len() < MOST && !seen.contains(operation);
        if is_new(&self.all.read())
            && self.all.write().insert(operation.to_owned())
            && self.is_shared.load(Relaxed)
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            let (seen, engine) = (self.clone(), engine.clone());
            runtime.spawn(async move {
                while Desk::of(&engine).directory(&seen.all()).await.is_err() {
                    tokio::time::sleep(RETRY_AFTER).await;
                }
            });
        }
    }

    pub fn all(&self) -> BTreeSet<String> {
        self.all.read().clone()
    }
}
