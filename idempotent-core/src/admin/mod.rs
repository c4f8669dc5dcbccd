//! What people and reconcilers do: look up, list, settle, erase, and finish a move. Also the history,
//! the sweep that mends the index, and the gauges.
//!
//! `decide` makes its decisions. It uses `tasks`, `engine` and `records`, and runs no work.

pub(crate) mod decide;
pub(crate) mod describe;
pub(crate) mod erasure;
pub(crate) mod failing;
mod find;
#[cfg(feature = "metrics")]
pub(crate) mod gauges;
pub(crate) mod history;
pub(crate) mod listings;
pub(crate) mod moving;
mod settle;
pub(crate) mod status;
pub(crate) mod sweep;

use std::sync::Arc;

use self::history::Actor;
use crate::{
    engine::keeper::Keeper, record::results::Readers, records::Records, store::Listing,
    tasks::poll::Board,
};

/// One engine's records, and on whose behalf they are changed.
#[derive(Clone)]
pub(crate) struct Admin {
    pub records: Arc<Records>,
    pub keeper: Arc<Keeper>,
    /// The tasks that this server takes.
    pub board: Arc<Board>,
    pub readers: Arc<Readers>,
    pub actor: Arc<Actor>,
    /// What a walk for unfinished work borrows.
    pub unfinished: Arc<Listing>,
}
