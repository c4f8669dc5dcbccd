//! Work that is accepted now, and finished by whichever server survives.
//!
//! `submit` stores a task, `poll` takes what is due, `decide` says what becomes of it, and `run`
//! takes one attempt through the driver. `task` is the handle that a service has. It uses `engine`
//! and `records`.

pub(crate) mod decide;
mod family;
#[cfg(feature = "postgres")]
mod in_transaction;
mod input;
pub(crate) mod kind;
mod place;
pub(crate) mod poll;
mod run;
mod submit;
pub(crate) mod task;
mod wait;
