//! Runs work once for a key, and gives every repeat the first result.
//!
//! This crate holds the engine and the stores. For HTTP handlers use `idempotent-actix`, which
//! re-exports what they need. Use this crate directly for queue consumers and other jobs:
//!
//! ```
//! use idempotent_core::{Engine, Job, MemoryStore, Outcome};
//!
//! # #[tokio::main] async fn main() {
//! let engine = Engine::new(MemoryStore::new());
//! let job = || Job::new("reserve-stock", "message-17");
//!
//! let first = engine.run(job(), |_| async { anyhow::Ok(3) }).await;
//! assert!(matches!(first, Outcome::Ran(3)));
//!
//! let redelivery = engine.run(job(), |_| async { anyhow::Ok(4) }).await;
//! assert!(matches!(redelivery, Outcome::Replayed(3)));
//! # }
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
//! | You need to | See |
//! |---|---|
//! | Handle a message once | [`Engine::run`], with a [`Job`] |
//! | Finish accepted work when its server dies | [`Engine::task`], which declares a [`Task`] |
//! | Let a later attempt skip what is done | [`Attempt::step`] |
//! | Wait for days, or for a webhook | [`Attempt::sleep`] and [`Attempt::signal`] |
//! | Commit your own writes once | [`Attempt::step_in`], with a [`Database`] |
//! | Settle held work | [`Engine::held`], or the `Dashboard` of `idempotent-actix` |
//! | Move a live service to another store | [`Engine::moving_from`] |
//!
//! # Stores and features
//!
//! | Feature | Adds |
//! |---|---|
//! | none | [`MemoryStore`] |
//! | `redis`, by default | `RedisStore` |
//! | `sqlx`, `sea-orm` | [`SqlPool`] for the pools of sqlx 0.9 and SeaORM 2 |
//! | `tls`, `sentinel`, `cluster` | Those ways to reach Redis |
//! | `postgres` | `PostgresStore`, and writes that commit with the result |
//! | `aspnet` | `AspNetRedisStore`, which shares entries with an ASP.NET Core filter |
//! | `memcached` | `MemcachedStore` |
//! | `encryption` | `Keyring`, which encrypts what is stored |
//! | `metrics` | Counters, gauges and histograms through the `metrics` facade |
//! | `testing` | A store that tests control, and the suite for stores of your own |

#![cfg_attr(docsrs, feature(doc_cfg))]

#[doc(hidden)]
pub mod adapter;
mod admin;
mod api;
mod database;
mod engine;
mod policy;
mod record;
mod records;
mod refusal;
mod request;
mod runtime;
mod shape;
// Much of what the stores share goes unused where only the one in memory is built.
#[cfg_attr(not(feature = "redis"), allow(dead_code, unused_imports))]
pub mod store;
mod tasks;
mod telemetry;
#[cfg(feature = "testing")]
pub mod testing;
mod wire;

#[cfg(feature = "redis")]
pub use deadpool_redis;
#[cfg(feature = "postgres")]
pub use sqlx;

#[cfg(feature = "encryption")]
pub use self::record::keyring::{Keyring, KeyringError};
#[cfg(feature = "aspnet")]
pub use self::store::aspnet::AspNetRedisStore;
#[cfg(feature = "memcached")]
pub use self::store::memcached::MemcachedStore;
#[cfg(feature = "redis")]
pub use self::store::redis::RedisStore;
pub use self::{
    admin::{
        erasure::Erasure,
        history::{Event, EventKind},
        status::{KeyState, KeyStatus, Unfinished, Waiting, WaitsFor},
    },
    api::Engine,
    database::{Database, Dialect, SqlError, SqlPool},
    engine::{
        attempt::Attempt,
        job::{Advice, Job, Outcome},
    },
    policy::{Disposition, OnUnknown},
    records::lookup::Lookup,
    refusal::{Refusal, RefusalCode},
    store::{address::AddressError, memory::MemoryStore},
    tasks::{builder::TaskBuilder, hooks::TaskFailure, send::Sent, task::Task},
};
#[cfg(feature = "postgres")]
pub use self::{engine::transaction::Transaction, store::postgres::PostgresStore};
