//! When the driver drops work that has not ended.

use std::{future::poll_fn, pin::pin, task::Poll};

use futures::future::{Either, select};

use super::{
    barrier,
    lease::{Lease, LeaseState},
    waits,
    watch::{Cut, Stop},
};
use crate::Disposition;

/// Returns once the work must be dropped. It must be polled after the work, each time that the
/// work is.
pub(super) async fn until_one(lease: &Lease) -> Stop {
    let by_the_work = poll_fn(|context| {
        lease.live.lock().pause.driver.get_or_insert_with(|| context.waker().clone());
        let stop = for_slip(lease).or_else(|| barrier::stop(lease)).or_else(|| waits::stop(lease));
        stop.map_or(Poll::Pending, Poll::Ready)
    });
    match select(pin!(lease.cut()), by_the_work).await {
        Either::Left((cut, _)) => Stop::Cut(cut),
        Either::Right((stop, _)) => stop,
    }
}

/// For work that has returned. It may have dropped a wait or a barred step, and succeeded without it.
pub(super) fn at_end(lease: &Lease, has_succeeded: bool) -> Option<Stop> {
    if !has_succeeded {
        return for_slip(lease);
    }
    lease.live.lock().pause.go_on();
    for_slip(lease).or_else(|| barrier::end_attempt(lease))
}

fn for_slip(lease: &Lease) -> Option<Stop> {
    let LeaseState { pause, overruled, .. } = &mut *lease.live.lock();
    let fix = pause.slip?;
    *overruled = Some(Disposition::Hold);
    Some(Stop::Cut(Cut::BadWait(fix)))
}
