//! The key header and the refusals, for `#[utoipa::path]`. It needs the feature `utoipa` for
//! utoipa 6, or `utoipa5`.
//!
//! ```
//! # use actix_web::{Responder, post};
//! use idempotent_actix::{idempotent, openapi::{KeyHeader, Refusals}};
//!
//! #[utoipa::path(post, path = "/api/orders", params(KeyHeader), responses(Refusals, (status = 200)))]
//! #[post("/api/orders")]
//! #[idempotent]
//! async fn create_order() -> impl Responder {
//!     "placed"
//! }
//! ```

// The same source, once for each version of utoipa.
#[cfg(feature = "utoipa5")]
#[path = "."]
mod version_5 {
    use utoipa5 as utoipa;
    mod impls;
}
#[cfg(feature = "utoipa")]
#[path = "."]
mod version_6 {
    use ::utoipa;
    #[allow(clippy::duplicate_mod, reason = "each copy has another utoipa")]
    mod impls;
}

use idempotent_core::RefusalCode;

const CODES: [RefusalCode; 14] = [
    RefusalCode::KeyMissing,
    RefusalCode::KeyInvalid,
    RefusalCode::InProgress,
    RefusalCode::OutcomeUnknown,
    RefusalCode::BusinessKeyConflict,
    RefusalCode::ResponseUnavailable,
    RefusalCode::RequestTooLarge,
    RefusalCode::RequestMismatch,
    RefusalCode::CallerMismatch,
    RefusalCode::StepFailed,
    RefusalCode::NotConfigured,
    RefusalCode::RecordUnreadable,
    RefusalCode::StoreUnavailable,
    RefusalCode::TimedOut,
];

/// A required `Idempotency-Key` header, for `params(..)`.
#[derive(Debug)]
#[non_exhaustive]
pub struct KeyHeader;

/// An optional `Idempotency-Key` header, for `params(..)` on a route with `required = false`.
#[derive(Debug)]
#[non_exhaustive]
pub struct OptionalKeyHeader;

/// Every refusal, by status, for `responses(..)`.
///
/// There a response of your own with the same status, such as a 409, takes its place. To keep both, also give
/// it to the document, as `#[openapi(modifiers(&Refusals))]`. That adds the refusals to the responses of
/// each operation that has a key header or lists them.
#[derive(Debug)]
pub struct Refusals;
