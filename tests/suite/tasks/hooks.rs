//! A task's trace, and the hook for its failures.

use std::sync::Arc;

use anyhow::Context;
use idempotent_core::{Attempt, Engine, MemoryStore, adapter::on_this_runtime, testing::TestStore};
use opentelemetry::{
    propagation::TextMapPropagator,
    trace::{TraceContextExt, TracerProvider},
};
use opentelemetry_sdk::{propagation::TraceContextPropagator, trace::SdkTracerProvider};
use parking_lot::Mutex;
use tracing::{Instrument, Span};
use tracing_opentelemetry::OpenTelemetrySpanExt;
use tracing_subscriber::layer::SubscriberExt;

use super::LONG;

fn trace_id() -> String {
    Span::current().context().span().span_context().trace_id().to_string()
}

/// Both servers run on this thread, which alone has the subscriber.
#[tokio::test(flavor = "local")]
async fn an_attempt_on_another_server_is_in_its_submitters_trace_also_after_a_wait() {
    let _keeps_other_threads_from_deciding = idempotent_tests::logs::Logs::capture();
    let provider = SdkTracerProvider::builder().build();
    let layer = tracing_opentelemetry::layer().with_tracer(provider.tracer("shop"));
    let _guard = tracing::subscriber::set_default(tracing_subscriber::registry().with(layer));
    let store = MemoryStore::new();
    let declare = |places| {
        let work = async |attempt: Attempt, (): ()| {
            let before = attempt.step("first", async { anyhow::Ok(trace_id()) }).await?;
            attempt.sleep("moment", std::time::Duration::ZERO).await?;
            anyhow::Ok([before, trace_id()])
        };
        let task = on_this_runtime(Engine::new(store.clone())).task("order", work).carry_trace(
            |fields| {
                TraceContextPropagator::new().inject_context(&Span::current().context(), fields)
            },
            |span, fields| _ = span.set_parent(TraceContextPropagator::new().extract(fields)),
        );
        task.concurrency(places).start()
    };
    let (submitter, _taker) = (declare(0), declare(1));
    let submit = async { submitter.submit(1, &()).await.map(|()| trace_id()) };
    let own = submit.instrument(tracing::info_span!("request")).await.unwrap();
    assert_ne!(own, "0".repeat(32));
    assert_eq!(submitter.wait(1, LONG).await.unwrap(), Some([own.clone(), own]));
}

#[tokio::test]
async fn the_service_sees_each_failure_with_its_error_and_a_hook_may_panic() {
    let (store, seen) = (TestStore::new(), Arc::new(Mutex::new(Vec::new())));
    let (engine, own) = (Engine::new(store.clone()), seen.clone());
    let work = async |attempt: Attempt, (): ()| {
        attempt.sleep("moment", LONG).await?;
        assert!(attempt.number() > 1, "no card");
        Err::<(), _>(anyhow::anyhow!("502")).context("charging")
    };
    let task = engine.task("order", work).attempts(2).on_failure(move |it| {
        own.lock()
            .push(format!("{} {} {} {}: {}", it.task, it.key, it.attempt, it.is_held, it.error));
        panic!("the hook panics");
    });
    task.start().submit("k", &()).await.unwrap();
    engine.finish_tasks(&store).await.unwrap();
    assert_eq!(
        *seen.lock(),
        ["order k 1 false: it panicked: no card", "order k 2 true: charging: 502"]
    );
}
