//! Reads the gauges from the store, wherever a metrics recorder is installed.

use std::{
    cell::Cell,
    future::ready,
    sync::Arc,
    time::{Duration, SystemTime},
};

use futures::TryStreamExt;
use metrics::{IntoF64, gauge};
use tokio::time::{Instant, sleep};
use tokio_util::task::AbortOnDropHandle;

use super::{Admin, listings, sweep::Asker};
use crate::telemetry;

const FIRST_PAUSE: Duration = Duration::from_secs(1);
const PAUSE: Duration = Duration::from_secs(10);
/// The pause is also this many times as long as a reading took, as where the store is walked.
const PAUSE_RATIO: u32 = 20;

/// The readings end when what this gives is dropped.
pub(crate) fn start(admin: Admin) -> Option<Arc<AbortOnDropHandle<()>>> {
    let runtime = admin.keeper.runtime.clone();
    let watch = runtime.restarting("reads the gauges", move || watch(admin.clone()));
    Some(Arc::new(AbortOnDropHandle::new(runtime.handle().ok()?.spawn(watch))))
}

async fn watch(admin: Admin) {
    sleep(FIRST_PAUSE).await;
    loop {
        let mut took = Duration::ZERO;
        if has_recorder() {
            telemetry::describe();
            telemetry::start_counters();
            took = read(&admin).await;
        }
        sleep(PAUSE.max(took * PAUSE_RATIO)).await;
    }
}

/// A gauge asks for its value only if someone records it.
fn has_recorder() -> bool {
    struct Asked<'a>(&'a Cell<bool>);

    impl IntoF64 for Asked<'_> {
        fn into_f64(self) -> f64 {
            self.0.set(true);
            1.0
        }
    }

    let asked = Cell::new(false);
    gauge!("idempotent_info", "version" => env!("CARGO_PKG_VERSION")).set(Asked(&asked));
    asked.get()
}

/// A gauge that cannot be read keeps its last value. Gives the time that the held keys took.
async fn read(admin: &Admin) -> Duration {
    let set = |name: &'static str, value: f64| {
        gauge!(name, "prefix" => admin.records.prefix.clone()).set(value)
    };
    let is_up = admin.records.ping().await.is_ok();
    set("idempotent_store_up", is_up.into());
    let may_list = listings::is_index_whole(admin, Asker::Background).await.is_ok();
    let (now, start) = (SystemTime::now(), Instant::now());
    let held = listings::held(admin).try_fold((0_u32, now), |(count, oldest), it| {
        ready(Ok((count.saturating_add(1), oldest.min(it.started_at().unwrap_or(now)))))
    });
    if may_list && let Ok((count, oldest)) = held.await {
        set("idempotent_held_keys", count.into());
        set(
            "idempotent_oldest_held_seconds",
            now.duration_since(oldest).unwrap_or_default().as_secs_f64(),
        );
    }
    // A store that is down takes its time limit, and is asked again as soon as ever.
    let took = if is_up { start.elapsed() } else { Duration::ZERO };
    match listings::tasks_due(admin).await {
        Err(error) if !error.is_out_of_reach() => {}
        due => set("idempotent_tasks_due", due.unwrap_or(0) as f64),
    }
    took
}
