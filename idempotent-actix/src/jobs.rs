//! Jobs on the service's own store.

use std::rc::Rc;

use idempotent_core::{Job, Outcome};
use serde::{Serialize, de::DeserializeOwned};
use tracing::Span;

use crate::{
    attempt::Attempt,
    context::Context,
    detach::{Detachable, begin_work, is_inside_running_work},
    idempotency::Idempotency,
};

impl Idempotency {
    /// Runs `work` once for the job's key, on this service's store and prefix, and gives every
    /// repeat its result. The job has its own options, and takes none of the routes' defaults.
    ///
    /// Once it has started it outlives its client, on actix's runtime. A [drain](Self::drain)
    /// waits for it from this call on, and still admits it if a protected handler or job makes
    /// the call. It does not outlive its server: for that, use a [task](Self::task).
    ///
    /// An `Ok` is stored as JSON. An `Err` or a panic is an unknown outcome.
    ///
    /// ```
    /// use idempotent_actix::{Idempotency, Job, Outcome};
    ///
    /// # #[actix_web::main] async fn main() {
    /// let idempotency = Idempotency::memory();
    /// let ship = |cents: u32| {
    ///     idempotency.run(Job::new("ship", "parcel-7"), async move |_| Ok::<_, ()>(cents))
    /// };
    /// assert!(matches!(ship(3).await, Outcome::Ran(3)));
    /// assert!(matches!(ship(4).await, Outcome::Replayed(3)));
    /// # }
    /// ```
    #[must_use = "a job starts when its future is awaited or spawned"]
    pub fn run<W, F, T, E>(
        &self,
        mut job: Job,
        work: W,
    ) -> impl Future<Output = Outcome<T, E>> + use<W, F, T, E>
    where
        W: FnOnce(Attempt) -> F + 'static,
        F: Future<Output = Result<T, E>> + 'static,
        T: Serialize + DeserializeOwned + 'static,
        E: 'static,
    {
        let engine = self.0.engine.clone();
        let admission = engine.admit(&mut job, is_inside_running_work());
        #[cfg(feature = "dashboard")]
        self.0.operations.add(job.operation(), &engine);
        Detachable::new(Rc::default(), Span::current(), move |context: Rc<Context>| async move {
            context.must_finish.set(true);
            let work = |attempt| {
                begin_work(&context, &attempt);
                work(Attempt(context.clone()))
            };
            let outcome = engine.run(job, work).await;
            drop(admission);
            outcome
        })
    }
}
