//! Where a lease keeps its attempt's transaction. Without PostgreSQL there is nothing to keep.

#[cfg(not(feature = "postgres"))]
mod absent;
#[cfg(feature = "postgres")]
mod postgres;

#[cfg(not(feature = "postgres"))]
pub(crate) use self::absent::*;
#[cfg(feature = "postgres")]
pub(crate) use self::postgres::*;
