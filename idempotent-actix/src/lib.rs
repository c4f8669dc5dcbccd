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
//! - [`Idempotency`] holds the store and the defaults, runs jobs, and settles held keys.
//! - [`Attempt`] gives a handler its key, a key for a payment provider, and resumable steps.
//!
//! | You need to | See |
//! |---|---|
//! | Commit your own writes once | [`Attempt::step_in`], with a [`Database`] |
//! | Finish accepted work when its server dies | [`Idempotency::task`], which declares a [`Task`] |
//! | Handle a queue's message once | [`Idempotency::run`] |
//! | Let staff settle held payments and tasks | [`Dashboard`](struct.Dashboard.html), under the feature `dashboard`, or [`Idempotency::held`] |
//! | Stop a server without cutting off its work | [`Idempotency::drain_on_signal`] |
//! | Move a live service to another store | [`Idempotency::moving_from`] |
//! | Forget a customer | [`Idempotency::erase`] |
//!
//! # Stores and features
//!
//! | Feature | Adds |
//! |---|---|
//! | none | [`MemoryStore`] |
//! | `redis`, by default | `RedisStore` |
//! | `sqlx`, `sea-orm` | [`SqlPool`] for the pools of sqlx 0.9 and SeaORM 2 |
//! | `client`, `reqwest`, `awc` | `client::Call`, which calls another protected service |
//! | `tls`, `sentinel`, `cluster` | Those ways to reach Redis |
//! | `postgres` | `PostgresStore`, and a `Transaction` that commits with the response |
//! | `aspnet` | `AspNetRedisStore`, which shares entries with an ASP.NET Core filter |
//! | `memcached` | `MemcachedStore` |
//! | `encryption` | `Keyring`, which encrypts what is stored |
//! | `dashboard` | `Dashboard`, where staff find and settle held keys |
//! | `metrics` | Counters, gauges and histograms through the `metrics` facade |
//! | `utoipa`, `utoipa5` | The header and the refusals, for an OpenAPI document of utoipa 6 or 5 |
//! | `testing` | A store whose clock and faults your tests control |

#![cfg_attr(docsrs, feature(doc_cfg))]

mod attempt;
mod attribute;
mod calls;
#[cfg(feature = "client")]
pub mod client;
mod context;
mod credentials;
#[cfg(feature = "dashboard")]
mod dashboard;
mod detach;
mod filter;
mod formerly;
mod handlers;
pub mod header;
mod http;
mod idempotency;
mod keep_running;
#[cfg(any(feature = "utoipa", feature = "utoipa5"))]
pub mod openapi;
mod options;
mod protect;
mod recover;
mod route;
#[cfg(feature = "dashboard")]
mod seen;
#[cfg(feature = "postgres")]
mod transaction;

#[cfg(feature = "aspnet")]
pub use idempotent_core::AspNetRedisStore;
#[cfg(feature = "memcached")]
pub use idempotent_core::MemcachedStore;
#[cfg(feature = "testing")]
pub use idempotent_core::testing;
pub use idempotent_core::{
    AddressError, Advice, Database, Dialect, Disposition, Erasure, Event, EventKind, Job, KeyState,
    KeyStatus, Lookup, MemoryStore, OnUnknown, RefusalCode, Sent, SqlError, SqlPool, TaskFailure,
    Unfinished, Waiting, WaitsFor, store,
};
#[cfg(feature = "encryption")]
pub use idempotent_core::{Keyring, KeyringError};
#[cfg(feature = "postgres")]
pub use idempotent_core::{PostgresStore, sqlx};
#[cfg(feature = "redis")]
pub use idempotent_core::{RedisStore, deadpool_redis};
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
#[doc = idempotent_macros::option_table!()]
///
/// Numbers are constant expressions. Other expressions borrow the handler's arguments, after all
/// extractors have succeeded, and may be anything `Serialize`. A key of `None` is missing, a
/// caller of `None` is refused, and a business key of `None` is no business key.
pub use idempotent_macros::idempotent;

#[cfg(feature = "dashboard")]
pub use self::dashboard::Dashboard;
#[cfg(feature = "postgres")]
pub use self::transaction::Transaction;
pub use self::{
    attempt::{Attempt, StepError},
    calls::{Outcome, Task, TaskBuilder},
    filter::IdempotencyFilter,
    http::refusal::Refusal,
    idempotency::Idempotency,
    keep_running::KeepRunning,
    options::{OnStoreError, Remember},
    recover::Recovery,
};

/// What the attribute expands to. It may change in any release.
#[doc(hidden)]
pub mod __private {
    pub use actix_web::HttpResponse;
    pub use inventory::submit;

    pub use crate::{
        attribute::{Entry, run, run_or_recover, whole_number},
        handlers::{Handler, Registered},
        options::Options,
        recover::Asker,
        route::RouteValues,
    };
}
