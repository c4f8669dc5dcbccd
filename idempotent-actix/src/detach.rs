//! actix drops a handler's future when its client resets or a timeout middleware fires. A payment
//! must not stop half-way because of that.

use std::{
    cell::Cell,
    future::poll_fn,
    panic::{AssertUnwindSafe, catch_unwind},
    pin::{Pin, pin},
    rc::Rc,
    task::{self, Poll},
};

use idempotent_core::Attempt;

use crate::context::Context;

thread_local! {
    /// Whether the future that this thread is polling has begun its work.
    static IS_WORKING: Cell<bool> = const { Cell::new(false) };
}

/// Whether the caller is a protected handler or a job.
pub(crate) fn is_inside_running_work() -> bool {
    IS_WORKING.get()
}

/// Notes that the work of the [`Detachable`] being polled begins.
pub(crate) fn begin_work(context: &Context, attempt: &Attempt) {
    context.attempt.get_or_init(|| attempt.clone());
    IS_WORKING.set(true);
}

/// Puts back what held before, also after a panic.
struct Outer(bool);

impl Outer {
    fn entering(context: &Context) -> Self {
        Self(IS_WORKING.replace(context.attempt.get().is_some()))
    }
}

impl Drop for Outer {
    fn drop(&mut self) {
        IS_WORKING.set(self.0);
    }
}

/// Polls work that cannot be dropped by a client, as a [`Detachable`] would.
pub(crate) async fn in_context<T>(context: &Context, work: impl Future<Output = T>) -> T {
    let mut work = pin!(work);
    poll_fn(|cx| {
        let _outer = Outer::entering(context);
        work.as_mut().poll(cx)
    })
    .await
}

/// Polls a future in place, and hands it to a task of its own if it is dropped with a claim out.
pub(crate) struct Detachable<F: Future + 'static> {
    future: Option<Pin<Box<F>>>,
    context: Rc<Context>,
    is_detached: bool,
}

impl<F: Future + 'static> Detachable<F> {
    pub fn new(context: Rc<Context>, start: impl FnOnce(Rc<Context>) -> F) -> Self {
        // Unlike `Box::pin`, this makes the future in place, and copies none of its unused room.
        let future = Box::into_pin(Box::write(Box::new_uninit(), start(context.clone())));
        Self { future: Some(future), context, is_detached: false }
    }
}

impl<F: Future + 'static> Future for Detachable<F> {
    type Output = F::Output;

    fn poll(mut self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<F::Output> {
        let _outer = Outer::entering(&self.context);
        let Some(mut future) = self.future.take() else {
            return Poll::Pending;
        };
        // It is put back only if it is neither done nor has panicked.
        let poll = future.as_mut().poll(cx);
        self.future = poll.is_pending().then_some(future);
        poll
    }
}

impl<F: Future + 'static> Drop for Detachable<F> {
    fn drop(&mut self) {
        if self.future.is_some()
            && !self.is_detached
            && self.context.must_finish.get()
            && !std::thread::panicking()
            && tokio::runtime::Handle::try_current().is_ok()
        {
            self.context.is_detached.set(true);
            let rest = Self {
                future: self.future.take(),
                context: self.context.clone(),
                is_detached: true,
            };
            // A job may be on a thread that has no local tasks, and nothing tells that beforehand.
            let _ = catch_unwind(AssertUnwindSafe(|| actix_web::rt::spawn(rest)));
        }
    }
}
