//! What is stored for a key: its state, its bytes, its encryption, and results as JSON.
//!
//! It uses `request`, and knows no store.

mod assignment;
pub(crate) mod codec;
mod fit;
#[cfg(feature = "encryption")]
pub(crate) mod keyring;
mod origin;
mod progress;
mod response;
pub(crate) mod results;
mod signal;
mod state;
#[cfg(test)]
mod tests;

pub(crate) use self::{
    assignment::{Assignment, Pauses, TaskState, Wait},
    codec::{Glimpse, HEAD_BYTES},
    fit::Fit,
    origin::{BusinessRecord, Holder, Origin},
    progress::{Misfit, Progress},
    signal::Signal,
    state::{
        Kind, NO_REQUEST, Remark, State, Step, VACANT_FOR, holders_id, names_as_shown, new_token,
    },
};
pub use self::{
    response::Response,
    state::{Record, Revision},
};
