//! All that `idempotent-actix` uses beyond the public API. It may change in any release.
//!
//! | For | It has |
//! |---|---|
//! | Naming a request | [`request`], then [`identify`] |
//! | Serving it | [`drive`], with a [`Policy`], and the handler as [`Work`], inside a [`Trace`] |
//! | Refusing it | [`refuse`] |
//! | Jobs and tasks | [`admit`] and [`declare`] |
//! | The `Transaction` extractor | `transaction` |
//! | The dashboard | [`Desk`] |

mod desk;

use std::fmt;

use serde::{Serialize, de::DeserializeOwned};

pub use self::desk::{Census, Desk, Directory};
use crate::{
    Attempt, Engine, Job, Refusal, TaskBuilder,
    engine::{Core, driver::Driver, keeper::Keeper},
    request::{Identity, Request},
    runtime::Runtime,
};
pub use crate::{
    admin::decide::Settlement,
    engine::{
        decide::Ending,
        driver::{Answer, Finding, Work},
    },
    policy::Policy,
    record::Response,
    telemetry::Trace,
};

/// What a request is made of.
pub mod request {
    pub use crate::request::{
        Identity, Request,
        fingerprint::{BodyHasher, Fingerprint},
        key::Key,
        note::Note,
        value::{Caller, Digest, business_key_of},
    };
}

/// Makes refusals.
pub mod refuse {
    use std::borrow::Cow;

    use crate::{Refusal, RefusalCode};

    /// With a detail that the client is told.
    pub fn explained(code: RefusalCode, detail: impl Into<Cow<'static, str>>) -> Refusal {
        Refusal::explained(code, detail)
    }

    /// With a cause that only the log is told.
    pub fn caused(code: RefusalCode, cause: impl Into<anyhow::Error>) -> Refusal {
        Refusal::caused(code, cause)
    }

    /// With the fix, for the log.
    pub fn not_configured(fix: impl Into<String>) -> Refusal {
        Refusal::not_configured(fix)
    }

    /// For a setting that only the value given to `moving_from` has.
    pub fn only_on_the_old(setting: &str) -> Refusal {
        Refusal::only_on_the_old(setting)
    }
}

/// What a `Transaction` extractor does before its handler runs.
#[cfg(feature = "postgres")]
pub mod transaction {
    use crate::{Attempt, Engine, Refusal, engine::transaction, records::transactions};

    /// Fails if the engine's store has no transactions.
    pub fn check_store(engine: &Engine) -> Result<(), Refusal> {
        transactions::of(&engine.core.records).map(drop)
    }

    /// Sets a connection aside, where failing to get one would hold the key.
    pub async fn reserve(attempt: &Attempt) -> Result<(), Refusal> {
        transaction::reserve(&attempt.lease).await
    }

    /// Returns a connection that was set aside and is not needed.
    pub fn release(attempt: &Attempt) {
        transaction::release(&attempt.lease);
    }
}

/// Reduces a request to the hashes that the engine needs.
pub fn identify(engine: &Engine, request: Request) -> Identity {
    request.identify(&engine.core.records.prefix)
}

/// Takes one request from its claim to its answer. `identity` is `None` if it has no key.
pub fn drive<'a>(
    engine: &'a Engine,
    policy: &'a Policy,
    identity: Option<&'a Identity>,
    work: &'a mut impl Work,
) -> impl Future<Output = Result<Answer, Refusal>> {
    Driver::new(&engine.core, policy, work).drive(identity)
}

/// Whether a step or the transaction gave the work a refusal that cuts it short.
pub fn is_interrupted(attempt: &Attempt) -> bool {
    attempt.lease.live.lock().is_interrupted
}

/// Whether this attempt has got past a step of this name.
pub fn has_passed(attempt: &Attempt, step: &str) -> bool {
    attempt.lease.live.lock().steps.is_done(step)
}

/// Lets a job start later, and returns what makes a drain wait for it. Once a drain has begun,
/// only a job that `is_part_of_running_work` is let in.
pub fn admit(engine: &Engine, job: &mut Job, is_part_of_running_work: bool) -> impl Sized + use<> {
    job.policy.is_admitted = is_part_of_running_work;
    let admission = engine.core.keeper.admit(&job.policy);
    job.policy.is_admitted = admission.is_some();
    admission
}

/// As [`Engine::task`], for a task whose refusals become `R`.
pub fn declare<I, O, E, R>(
    engine: &Engine,
    name: String,
    work: impl AsyncFn(Attempt, I) -> Result<O, E> + Send + Sync + 'static,
) -> TaskBuilder<I, O, R>
where
    I: Serialize + DeserializeOwned + 'static,
    O: Serialize + DeserializeOwned + 'static,
    E: fmt::Display,
{
    engine.declare(name, work)
}

/// Does the engine's background work on the current runtime, for tests in virtual time.
#[must_use]
pub fn on_this_runtime(mut engine: Engine) -> Engine {
    let keeper = Keeper::on(Runtime::borrowing(tokio::runtime::Handle::current()));
    engine.core = Core::new(engine.core.records, keeper, engine.core.tend_index);
    (engine.admin.keeper, engine.gauges) = (engine.core.keeper.clone(), None);
    engine
}
