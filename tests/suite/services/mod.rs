//! Whole services, in processes of their own.

mod chaos;
mod examples;
mod processes;
