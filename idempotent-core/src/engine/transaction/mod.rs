//! All that a `Transaction` adds to the path of a request. Without PostgreSQL it adds nothing.

#[cfg(not(feature = "postgres"))]
mod absent;
#[cfg(feature = "postgres")]
mod postgres;

#[cfg(not(feature = "postgres"))]
pub(crate) use self::absent::*;
#[cfg(feature = "postgres")]
pub use self::postgres::*;
