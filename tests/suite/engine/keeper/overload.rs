//! Work that fills the keeper's thread. Every test in the process shares that, so these run alone.

use idempotent_core::{Engine, Job, KeyState, Lookup};
use idempotent_tests::{faulty::Faulty, jobs::summary};

use super::{LONG, run_unsaved};

#[tokio::test]
async fn large_results_that_cannot_wait_are_saved_without_their_bodies() {
    let store = Faulty::default();
    let engine = Engine::new(store.clone());
    run_unsaved(&engine, &store, 200, &"x".repeat(900_000)).await;
    store.mend();
    assert!(engine.drain(LONG).await);
    let mut whole = 0;
    for key in 0..200 {
        let status = engine.status(&Lookup::new("big", key)).await.unwrap().unwrap();
        assert_eq!(status.state, KeyState::Succeeded);
        let retry = engine.run(Job::new("big", key), async |_| Ok::<_, ()>(String::new())).await;
        assert!(
            ["replayed", "response-unavailable"].contains(&summary(&retry)),
            "{}",
            summary(&retry)
        );
        whole += usize::from(summary(&retry) == "replayed");
    }
    assert!((100..200).contains(&whole), "{whole}");
}
