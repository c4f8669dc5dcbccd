//! actix drops a handler's future when its client resets or a timeout middleware fires. A payment
//! must not stop half-way because of that.

use std::{
    pin::Pin,
    rc::Rc,
    task::{Context, Poll, ready},
};

use tracing::{Instrument, Span, instrument::Instrumented};

use crate::protect::Shared;

/// Polls a future in place, and hands it to a task of its own if it is dropped with a claim out.
pub(crate) struct Detachable<F: Future + 'static> {
    future: Option<Instrumented<Pin<Box<F>>>>,
    shared: Rc<Shared>,
}

impl<F: Future + 'static> Detachable<F> {
    /// `start` makes the future straight in its box, which spares each request a copy of it.
    #[inline]
    pub fn new(shared: Rc<Shared>, span: Span, start: impl FnOnce(Rc<Shared>, Span) -> F) -> Self {
        let future = Box::write(Box::new_uninit(), start(shared.clone(), span.clone()));
        Self { future: Some(Box::into_pin(future).instrument(span)), shared }
    }
}

impl<F: Future + 'static> Future for Detachable<F> {
    type Output = F::Output;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        let Some(future) = &mut self.future else {
            return Poll::Pending;
        };
        let output = ready!(Pin::new(future).poll(cx));
        self.future = None;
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
            actix_web::rt::spawn(future);
        }
    }
}
