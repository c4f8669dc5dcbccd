//! actix drops a handler's future when its client resets or a timeout middleware fires. A payment
//! must not stop half-way because of that.

use std::{
    pin::Pin,
    rc::Rc,
    task::{Context, Poll, ready},
};

use tracing::{Instrument, Span};

use crate::protect::Shared;

/// Polls a future in place, and hands it to a task of its own if it is dropped with a claim out.
pub(crate) struct Detachable<F: Future + 'static> {
    future: Option<Pin<Box<F>>>,
    shared: Rc<Shared>,
    span: Span,
}

impl<F: Future + 'static> Detachable<F> {
    /// `start` makes the future straight in its box, which spares each request a copy of it.
    #[inline]
    pub fn new(shared: Rc<Shared>, span: Span, start: impl FnOnce() -> F) -> Self {
        Self { future: Some(Box::write(Box::new_uninit(), start()).into()), shared, span }
    }
}

impl<F: Future + 'static> Future for Detachable<F> {
    type Output = F::Output;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        let Self { future: slot, span, .. } = &mut *self;
        let Some(future) = slot else {
            return Poll::Pending;
        };
        let _entered = span.enter();
        let output = ready!(future.as_mut().poll(cx));
        *slot = None;
        Poll::Ready(output)
    }
}

impl<F: Future + 'static> Drop for Detachable<F> {
    fn drop(&mut self) {
        if let Some(future) = self.future.take()
            && self.shared.must_finish.get()
            && !std::thread::panicking()
            && tokio::runtime::Handle::try_current().is_ok()
        {
            actix_web::rt::spawn(future.instrument(self.span.clone()));
        }
    }
}
