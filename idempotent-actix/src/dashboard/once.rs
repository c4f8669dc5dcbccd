//! An action whose report is kept for an hour, so that a second click, a reload and Back all show the same.

use std::{convert::Infallible, time::Duration};

use idempotent_core::{Attempt, Disposition, Job, Lookup, Outcome, Refusal, adapter::request::Key};
use serde::{Serialize, de::DeserializeOwned};

use super::{form::Form, page::Visit};

/// A second click waits for the first.
const WAIT: Duration = Duration::from_secs(600);

fn operation<R: Report>() -> String {
    format!("idempotent {}", R::NAME)
}

pub(super) trait Report: Serialize + DeserializeOwned {
    const NAME: &str;
}

/// Runs `action` once for this form. After an `Err`, the form can be sent again.
pub(super) async fn run<R: Report, E>(
    visit: &Visit<'_>,
    form: &Form,
    action: impl Future<Output = Result<R, E>>,
) -> Outcome<R, E> {
    let job = Job::new(operation::<R>(), &form.once).fingerprint((&form.caller, &form.outcome));
    let work =
        async |attempt: Attempt| action.await.inspect_err(|_| attempt.overrule(Disposition::Free));
    // A store that has been set to evict must still be settled and erased.
    visit.desk().allowing_eviction().run(job.wait(WAIT), work).await
}

/// Keeps `value` under a new `once`, and gives that. `None` if the store has not taken it whole.
pub(super) async fn keep<R: Report>(visit: &Visit<'_>, value: R) -> Option<String> {
    let form = Form { once: Key::random().as_str().to_owned(), ..Form::default() };
    if let Outcome::Refused(_) = run(visit, &form, async { Ok::<_, Infallible>(value) }).await {
        return None;
    }
    report::<R>(visit, &form.once).await.ok().flatten().map(|_| form.once)
}

/// The report of the form that had this `once`.
pub(super) async fn report<R: Report>(visit: &Visit<'_>, once: &str) -> Result<Option<R>, Refusal> {
    match once.is_empty() {
        true => Ok(None),
        false => visit.engine().result(&Lookup::new(operation::<R>(), once)).await,
    }
}
