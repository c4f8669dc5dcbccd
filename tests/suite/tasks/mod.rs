//! Work that any server can finish.

mod bad_tasks;
pub(crate) mod checkouts;
mod hooks;
pub(crate) mod lifecycle;
mod many;
mod payouts;
mod promises;
mod retrying_later;
pub(crate) mod waits;
