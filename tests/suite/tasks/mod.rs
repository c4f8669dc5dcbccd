//! Work that any server can finish.

mod bad_tasks;
pub(crate) mod checkouts;
pub(crate) mod lifecycle;
mod promises;
