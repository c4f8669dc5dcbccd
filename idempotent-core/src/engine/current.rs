//! The attempts whose work is being polled, for a call that is not given one, such as `submit`.

use std::sync::Arc;

use super::lease::Lease;

tokio::task_local! {
    static CURRENT: Current;
}

#[derive(Clone)]
struct Current {
    lease: Arc<Lease>,
    /// The attempt whose work runs this one, as a handler may run a job.
    outer: Option<Box<Current>>,
}

pub(crate) fn within<F: Future>(lease: Arc<Lease>, work: F) -> impl Future<Output = F::Output> {
    let outer = CURRENT.try_with(|outer| Box::new(outer.clone())).ok();
    CURRENT.scope(Current { lease, outer }, work)
}

/// The innermost comes first.
pub(crate) fn leases() -> Vec<Arc<Lease>> {
    let all = |current: &Current| {
        let chain = std::iter::successors(Some(current), |it| it.outer.as_deref());
        chain.map(|it| it.lease.clone()).collect()
    };
    CURRENT.try_with(all).unwrap_or_default()
}
