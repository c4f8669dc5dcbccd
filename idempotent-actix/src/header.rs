//! The headers that clients send and read, as a CORS set-up needs them.

use actix_web::http::header::{HeaderName, HeaderValue, RETRY_AFTER};

/// `Idempotency-Key`, from the IETF draft and Stripe: 1 to 255 printable ASCII characters.
pub const IDEMPOTENCY_KEY: HeaderName = HeaderName::from_static("idempotency-key");

/// `Idempotence-Key`, from the ASP.NET Core filter: a GUID.
pub const IDEMPOTENCE_KEY: HeaderName = HeaderName::from_static("idempotence-key");

/// `Idempotent-Replayed`, which is `true` on every replay.
pub const IDEMPOTENT_REPLAYED: HeaderName = HeaderName::from_static("idempotent-replayed");

/// `Idempotent-Outcome`, on a response that is no success: `declined` if nothing was done, and
/// `unknown` if the work may have been. Each refusal has it too.
pub const IDEMPOTENT_OUTCOME: HeaderName = HeaderName::from_static("idempotent-outcome");

pub(crate) const DECLINED: HeaderValue = HeaderValue::from_static("declined");
pub(crate) const UNKNOWN: HeaderValue = HeaderValue::from_static("unknown");

/// Every header that a key is read from by default, for `Cors::allowed_headers`. The third is
/// `IdempotencyKey`, from the IdempotentAPI package.
pub const KEY_HEADERS: [HeaderName; 3] =
    [IDEMPOTENCY_KEY, IDEMPOTENCE_KEY, HeaderName::from_static("idempotencykey")];

/// The response headers that a retrying client reads, for `Cors::expose_headers`.
pub const EXPOSED_HEADERS: [HeaderName; 3] = [IDEMPOTENT_REPLAYED, IDEMPOTENT_OUTCOME, RETRY_AFTER];
