//! actix drops a handler's future when its client resets or a timeout middleware fires. A payment
//! must not stop half-way because of that.

use std::{
    pin::Pin,
    rc::Rc,
    task::{Context, Poll, ready},
};

use crate::protect::Shared;

/// Polls a future in place, and hands it to a task of its own if it is dropped with a claim out.
pub(crate) struct Detachable<F: Future + 'static> {
    future: Option<Pin<Box<F>>>,
    shared: Rc<Shared>,
}

impl<F: Future + 'static> Detachable<F> {
    #[inline]
    pub fn new(shared: Rc<Shared>, future: F) -> Self {
        Self { future: Some(Box::pin(future)), shared }
    }
}

impl<F: Future + 'static> Future for Detachable<F> {
    type Output = F::Output;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        let Some(future) = &mut self.future else {
            return Poll::Pending;
        };
        let output = ready!(future.as_mut().poll(cx));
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
