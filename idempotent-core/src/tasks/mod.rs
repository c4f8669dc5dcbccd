//! Work that is accepted now, and finished by whichever server survives.
//!
//! `submit` stores a task, `poll` takes what is due, `decide` says what becomes of it, and `run`
//! takes one attempt through the driver. `send` leaves a signal, and `wake` ends a wait. `builder` and
//! `task` are what a service has. It uses `engine` and `records`.

pub(crate) mod builder;
mod crowd;
pub(crate) mod decide;
mod family;
pub(crate) mod hooks;
#[cfg(feature = "postgres")]
mod in_transaction;
pub(crate) mod kind;
pub(crate) mod links;
mod place;
pub(crate) mod poll;
mod run;
pub(crate) mod send;
mod submit;
pub(crate) mod task;
mod wait;
pub(crate) mod wake;
mod work;
