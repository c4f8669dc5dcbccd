//! What is stored for a key: its state, its bytes, its encryption, and results as JSON.
//!
//! It uses `request`, and knows no store.

mod assignment;
pub(crate) mod codec;
#[cfg(feature = "encryption")]
pub(crate) mod keyring;
mod origin;
mod response;
pub(crate) mod results;
mod state;
#[cfg(test)]
mod tests;

pub(crate) use self::{
    assignment::{Assignment, Fit, Pauses, TaskState, Wait},
    codec::{Glimpse, HEAD_BYTES},
    origin::{BusinessRecord, Holder, Origin},
    state::{
        Kind, NO_REQUEST, Remark, State, Step, VACANT_FOR, holders_id, names_as_shown, new_token,
    },
};
pub use self::{
    response::Response,
    state::{Record, Revision},
};
