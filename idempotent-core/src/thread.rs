//! The library's own threads: the keeper's, which no handler can block, and those that run tasks.

use std::{future::pending, sync::OnceLock, thread::available_parallelism};

use tokio::runtime::{Builder, Handle};
use tokio_util::task::LocalPoolHandle;

use crate::store::StoreError;

/// Starts the keeper's on first use. It sleeps while it has nothing to do.
pub(crate) fn runtime() -> Result<&'static Handle, StoreError> {
    static RUNTIME: OnceLock<Handle> = OnceLock::new();
    static STARTING: parking_lot::Mutex<()> = parking_lot::Mutex::new(());
    if let Some(handle) = RUNTIME.get() {
        return Ok(handle);
    }
    let _alone = STARTING.lock();
    let start = || {
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let (handle, thread) = (runtime.handle().clone(), std::thread::Builder::new());
        thread.name("idempotent-keeper".into()).spawn(move || runtime.block_on(pending::<()>()))?;
        std::io::Result::Ok(handle)
    };
    let handle = RUNTIME.get().cloned().map_or_else(start, Ok);
    let handle = handle.map_err(|error| StoreError::unavailable(error).unapplied())?;
    Ok(RUNTIME.get_or_init(|| handle))
}

/// One for each core, started with the first task.
pub(crate) fn for_tasks() -> &'static LocalPoolHandle {
    static POOL: OnceLock<LocalPoolHandle> = OnceLock::new();
    POOL.get_or_init(|| LocalPoolHandle::new(available_parallelism().map_or(1, usize::from)))
}
