//! Time limits on calls to a store.

use tokio::time::Instant;

pub(super) fn in_timed_batch<F: Future>(_: Instant, answer: F) -> F {
    answer
}
