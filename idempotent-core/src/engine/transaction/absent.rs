//! No attempt has a transaction.

use crate::{
    Refusal,
    engine::{
        decide::{Ending, Fate},
        guard::LeaseGuard,
        lease::Lease,
    },
    record::Response,
    store::StoreError,
};

pub(crate) async fn reserve(_: &Lease) -> Result<(), Refusal> {
    Ok(())
}

pub(crate) fn free_connection_to_wait() -> Result<(), StoreError> {
    Ok(())
}

pub(crate) fn commits(_: &Lease, _: Ending) -> bool {
    false
}

pub(crate) async fn commit(
    guard: LeaseGuard,
    fate: Fate,
    result: Option<Response>,
) -> Result<(), Refusal> {
    guard.finish(fate, result).await;
    Ok(())
}
