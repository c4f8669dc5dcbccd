//! What is stored for a key.

mod assignment;
mod codec;
#[cfg(feature = "encryption")]
pub(crate) mod keyring;
mod origin;
mod response;
mod state;
#[cfg(test)]
mod tests;

pub(crate) use self::{
    assignment::Assignment,
    codec::{Glimpse, HEAD_BYTES},
    origin::{Holder, Origin},
    state::{OWN_RETENTION, State, Step},
};
pub use self::{
    response::Response,
    state::{Record, Revision},
};
