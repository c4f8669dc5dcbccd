//! Makes actix-web handlers safe to retry.
//!
//! A client that gets no answer cannot know whether its order was placed, so it sends it again.
//! With [`#[idempotent]`](macro@idempotent), the first request with a key runs, its response is
//! stored, and every retry gets that response back, on any server.
//!
//! ```no_run
//! use actix_web::{App, HttpServer, Responder, post};
//! use idempotent_actix::{Idempotency, idempotent};
//!
//! #[post("/api/orders")]
//! #[idempotent(ttl_minutes = 60)]
//! async fn create_order(order: String) -> impl Responder {
//!     format!("placed {order}")
//! }
//!
//! #[actix_web::main]
//! async fn main() -> std::io::Result<()> {
//!     let idempotency = Idempotency::redis("redis://127.0.0.1:6379")?;
//!     HttpServer::new(move || App::new().app_data(idempotency.clone()).service(create_order))
//!         .bind(("127.0.0.1", 8080))?
//!         .run()
//!         .await
//! }
//! ```
//!
//! # Words
//!
//! A **record** belongs to an **operation**, a **caller** and a **key**. The first request
//! **claims** it and makes an **attempt**, under a **lease** that it renews. A later request with
//! the same **fingerprint** gets a **replay**; any other gets a **refusal**.
//!
//! # Where to look
//!
//! - [`macro@idempotent`] protects one handler, and [`IdempotencyFilter`] a route, scope or app.
//! - [`Idempotency`] holds the store and the defaults, and has the calls for support staff.
//! - [`Attempt`] gives a handler its key, a key for a payment provider, and resumable steps.
//!
//! # Stores and features
//!
//! | Feature | Adds |
//! |---|---|
//! | none | [`RedisStore`] and [`MemoryStore`] |
//! | `tls`, `sentinel`, `cluster` | Those ways to reach Redis |
//! | `postgres` | `PostgresStore`, and a `Transaction` that commits with the response |
//! | `aspnet` | `AspNetRedisStore`, which shares entries with an ASP.NET Core filter |
//! | `metrics` | Counters and histograms through the `metrics` facade |
//! | `utoipa` | The header and the refusals, for an OpenAPI document |
//! | `testing` | A store whose clock and faults your tests control |

mod attempt;
mod attribute;
mod detach;
mod filter;
pub mod header;
mod idempotency;
#[cfg(feature = "utoipa")]
pub mod openapi;
mod options;
mod protect;
mod recover;
mod refusal;
mod response;
mod route;
mod tap;
#[cfg(feature = "postgres")]
mod transaction;

#[cfg(feature = "testing")]
pub use idempotent_core::testing;
pub use idempotent_core::{
    AddressError, Disposition, KeyState, KeyStatus, Lookup, MemoryStore, OnUnknown, RedisStore,
    RefusalCode, deadpool_redis, store,
};
#[cfg(feature = "aspnet")]
pub use idempotent_core::{AspNetRedisStore, Handover};
#[cfg(feature = "postgres")]
pub use idempotent_core::{PostgresStore, sqlx};
/// The first request with a key runs the handler, and every retry gets its response back.
///
/// It goes on an `async fn` with any extractors and any `Responder`, above or below a route
/// macro. The app needs an [`Idempotency`] in its `app_data`.
///
/// ```
/// # use actix_web::{Responder, post, web};
/// # use idempotent_actix::idempotent;
/// #[post("/api/accounts/{account}/payments")]
/// #[idempotent(ttl_hours = 24, caller = *account, on_unknown = "hold")]
/// async fn pay(account: web::Path<u64>, cents: web::Json<u64>) -> impl Responder {
///     format!("charged {cents} to {account}")
/// }
/// ```
///
/// Extractors run on every request, and the body only on the first. So **check permissions in an
/// extractor or a middleware**: a replay skips a check inside the body.
///
/// | Option | Default | Meaning |
/// |---|---|---|
/// | `ttl_seconds`, `ttl_minutes`, `ttl_hours`, `ttl_days` | 60 minutes | How long a response replays. |
/// | `required` | `true` | With `false`, a request without a key runs unprotected. |
/// | `header` | [three](header::KEY_HEADERS) | Read the key from this header instead. |
/// | `key = expr` | | Take the key from the handler's arguments. |
/// | `caller = expr` | the same credentials | Whose key it is. `()` shares keys between all callers. |
/// | `operation` | method and pattern | A fixed name, to outlive a renamed route or serve two. |
/// | `fingerprint = expr` | the whole request | Compare only this. `()` compares nothing. |
/// | `business_key = expr` | | Catches the same work sent under a new key. |
/// | `business_ttl_seconds` to `business_ttl_days` | the TTL, at least a day | How long it does. |
/// | `remember` | `"success"` | Or `"all"`. See [`Remember`]. |
/// | `on_unknown` | `"rerun"` | Or `"hold"`. See [`OnUnknown`]. |
/// | `recover = function` | | Decides unknown outcomes instead. See [`Recovery`]. |
/// | `wait_ms` | 5000 | How long a duplicate waits before it gets 409. |
/// | `lease_seconds` | 20 | How long a silent owner keeps its claim. |
/// | `max_run_seconds` | 600 | How long a running handler renews its lease. |
/// | `max_request_bytes` | 8 MiB | The most that is buffered of a body that no extractor read. |
/// | `max_response_bytes` | 1 MiB | The largest response that is stored. |
/// | `max_response_ms` | 5000 | How long a streamed response is collected for. |
/// | `replay_cookies` | `false` | Whether replays have `Set-Cookie`. |
/// | `on_store_error` | `"reject"` | Or `"run"`. See [`OnStoreError`]. |
///
/// Numbers are constant expressions. Other expressions borrow the handler's arguments, after all
/// extractors have succeeded, and may be anything `Serialize`. A key of `None` is missing, a
/// caller of `None` is refused, and a business key of `None` is no business key.
pub use idempotent_macros::idempotent;

#[cfg(feature = "postgres")]
pub use self::transaction::Transaction;
pub use self::{
    attempt::Attempt,
    filter::IdempotencyFilter,
    idempotency::Idempotency,
    options::{OnStoreError, Remember},
    recover::Recovery,
    refusal::Refusal,
};

/// What the attribute expands to. It may change in any release.
#[doc(hidden)]
pub mod __private {
    pub use actix_web::HttpResponse;

    pub use crate::{
        attribute::{Entry, run, whole_number},
        options::Options,
        route::Route,
    };
}
