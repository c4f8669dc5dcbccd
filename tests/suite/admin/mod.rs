//! What people and reconcilers see and do.

mod monitoring;
mod reconciling;
pub(crate) mod settling;
