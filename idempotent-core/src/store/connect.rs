//! From one setting to a store.

use std::sync::Arc;

use super::{
    Store,
    address::{AddressError, is_libpq, scheme, unwrapped},
    memory::MemoryStore,
};

const FORMS: &str = "write `memory:`, a redis://, postgres:// or memcached:// URL, \
                     or a StackExchange.Redis, Npgsql or libpq connection string";

pub(crate) async fn to(address: &str) -> Result<Arc<dyn Store>, AddressError> {
    let address = unwrapped(address);
    if address.trim_end_matches(['/', ':']).eq_ignore_ascii_case("memory") {
        return Ok(Arc::new(MemoryStore::new()));
    }
    match scheme(address).as_deref() {
        Some("postgres" | "postgresql") => postgres(address).await,
        Some("memcached" | "memcache") => memcached(address),
        Some(scheme) if !["redis", "valkey", "unix"].iter().any(|it| scheme.starts_with(it)) => {
            Err(AddressError::invalid("store", format_args!("no store is `{scheme}`: {FORMS}")))
        }
        None if address.is_empty() => {
            Err(AddressError::invalid("store", format_args!("it is empty: {FORMS}")))
        }
        None if is_libpq(address) || is_npgsql(address) => postgres(address).await,
        _ => redis(address),
    }
}

/// Npgsql's has a host between semicolons. StackExchange.Redis has no such setting, but its
/// password may hold anything but a comma, so a setting after a comma gives it away.
fn is_npgsql(address: &str) -> bool {
    let mut names = address.split(';').filter_map(|item| Some(item.split_once('=')?.0.trim()));
    let is_host = |name: &str| ["host", "server"].iter().any(|it| it.eq_ignore_ascii_case(name));
    let mut after_commas = address.split(';').take(1).flat_map(|first| first.split(',').skip(1));
    !after_commas.any(|item| item.contains('=')) && names.any(is_host)
}

#[cfg(feature = "redis")]
fn redis(address: &str) -> Result<Arc<dyn Store>, AddressError> {
    Ok(Arc::new(super::redis::RedisStore::from_url(address)?))
}

#[cfg(not(feature = "redis"))]
fn redis(_: &str) -> Result<Arc<dyn Store>, AddressError> {
    Err(AddressError::needs_feature("store", "Redis", "redis"))
}

#[cfg(feature = "postgres")]
async fn postgres(address: &str) -> Result<Arc<dyn Store>, AddressError> {
    Ok(Arc::new(super::postgres::PostgresStore::connect(address).await?))
}

#[cfg(not(feature = "postgres"))]
async fn postgres(_: &str) -> Result<Arc<dyn Store>, AddressError> {
    Err(AddressError::needs_feature("store", "PostgreSQL", "postgres"))
}

#[cfg(feature = "memcached")]
fn memcached(address: &str) -> Result<Arc<dyn Store>, AddressError> {
    Ok(Arc::new(super::memcached::MemcachedStore::from_url(address)?))
}

#[cfg(not(feature = "memcached"))]
fn memcached(_: &str) -> Result<Arc<dyn Store>, AddressError> {
    Err(AddressError::needs_feature("store", "Memcached", "memcached"))
}
