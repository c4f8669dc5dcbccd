//! Request in, response out.

pub(crate) mod extractor_errors;
pub(crate) mod keys;
pub(crate) mod page;
pub(crate) mod refusal;
pub(crate) mod response;
pub(crate) mod spool;
pub(crate) mod tap;
