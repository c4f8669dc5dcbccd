//! Claims, leases, steps and outcomes.

mod branches;
pub(crate) mod business_keys;
mod holds;
mod interruptions;
mod jobs;
mod keeper;
mod outcomes;
mod steps;
