//! Each store, on real servers.

mod aspnet;
mod connecting;
mod contract;
mod memcached;
mod names_that_move;
mod overload;
mod own_stores;
mod pgbouncer;
mod postgres;
mod postgres_addresses;
mod postgres_setups;
mod redis_changes;
mod redis_cost;
mod redis_failovers;
pub(crate) mod redis_faults;
mod redis_listings;
mod redis_shards;
