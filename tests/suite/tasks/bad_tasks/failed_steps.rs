//! A loop of steps that goes on past a failure, and returns that error at the end.

use std::sync::Arc;

use anyhow::ensure;
use futures::{StreamExt, future::join_all, stream};
use idempotent_actix::{Attempt, Idempotency, KeyState, Lookup, Unfinished};
use idempotent_tests::{pause, until};
use parking_lot::Mutex;

use super::{dashboard, page, result_of, the_held};
use crate::actix::dashboard::{FORM, after, filled_in};

/// How many steps run at once.
const WIDTHS: [usize; 3] = [1, 2, 5];

#[derive(Clone, Copy)]
enum Steps {
    Plain,
    Independent,
}

/// A task that mails five people, and gives the number of its attempt.
struct Mailing {
    idempotency: Idempotency,
    calls: Arc<Mutex<[u32; 5]>>,
}

impl Mailing {
    /// The first call for the person `unlucky` fails.
    async fn submit(steps: Steps, width: usize, unlucky: usize) -> Self {
        let (idempotency, calls) = (Idempotency::memory(), Arc::new(Mutex::new([0; 5])));
        let own = calls.clone();
        let work = async move |attempt: Attempt, (): ()| {
            let mail = async |person: usize| {
                let call = async {
                    pause(20).await;
                    let mut calls = own.lock();
                    calls[person] += 1;
                    ensure!(person != unlucky || calls[person] > 1, "the provider gave 503");
                    Ok(())
                };
                let name = format!("mail-{person}");
                match steps {
                    Steps::Plain => attempt.step(&name, call).await,
                    Steps::Independent => attempt.independent_step(&name, call).await,
                }
            };
            let results: Vec<_> = stream::iter(0..5).map(mail).buffered(width).collect().await;
            results.into_iter().collect::<anyhow::Result<()>>().map(|()| attempt.number())
        };
        idempotency.task("mailing", work).start().submit(1, &()).await.unwrap();
        Self { idempotency, calls }
    }

    async fn is_held_in(&self, attempt: u32) -> Unfinished {
        until("that attempt ends", async || {
            let entry = self.idempotency.find_unfinished(&Lookup::new("mailing", 1)).await.unwrap();
            let entry = entry.expect("it has finished");
            entry.attempt() >= attempt && entry.state() != KeyState::Running
        })
        .await;
        let entry = the_held(&self.idempotency).await;
        assert_eq!((entry.attempt(), entry.state()), (attempt, KeyState::Unknown));
        entry
    }

    /// The attempt that finished it, and the calls for each person.
    async fn outcome(&self) -> (u32, [u32; 5]) {
        (result_of(&self.idempotency, "mailing", 1).await, *self.calls.lock())
    }
}

#[tokio::test]
async fn an_independent_step_that_failed_runs_again_and_the_others_do_not() {
    join_all(WIDTHS.map(async |width| {
        let mailing = Mailing::submit(Steps::Independent, width, 1).await;
        assert_eq!(mailing.outcome().await, (2, [1, 2, 1, 1, 1]), "{width} at once");
    }))
    .await;
}

#[tokio::test]
async fn a_plain_step_after_which_none_began_runs_again() {
    join_all(WIDTHS.map(async |width| {
        let mailing = Mailing::submit(Steps::Plain, width, 4).await;
        assert_eq!(mailing.outcome().await, (2, [1, 1, 1, 1, 2]), "{width} at once");
    }))
    .await;
}

async fn is_held_until_a_person_has_the_step_run_again(width: usize) {
    let mailing = Mailing::submit(Steps::Plain, width, 1).await;
    let entry = mailing.is_held_in(2).await;
    let error = entry.last_error().unwrap();
    assert!(error.contains("mail-1") && error.contains("the provider gave 503"), "{error}");
    assert_eq!(entry.failed_steps(), ["mail-1"]);

    assert!(mailing.idempotency.release(&entry.lookup()).await.unwrap());
    let entry = mailing.is_held_in(3).await;
    assert_eq!(*mailing.calls.lock(), [1; 5], "a plain release keeps the branch");

    assert!(mailing.idempotency.release_with_failed_steps(&entry.lookup()).await.unwrap());
    assert_eq!(mailing.outcome().await, (4, [1, 2, 1, 1, 1]));
}

#[tokio::test]
async fn a_loop_that_returns_a_saved_failure_is_held_at_once_with_its_cause() {
    tokio::join!(
        is_held_until_a_person_has_the_step_run_again(1),
        is_held_until_a_person_has_the_step_run_again(2),
    );
}

#[tokio::test]
async fn it_is_held_too_if_every_step_had_begun_before_the_failure() {
    is_held_until_a_person_has_the_step_run_again(5).await;
}

#[tokio::test]
async fn the_dashboard_has_failed_steps_run_again_only_if_its_box_is_ticked() {
    let mailing = Mailing::submit(Steps::Plain, 1, 1).await;
    let dashboard = dashboard(&mailing.idempotency);
    for (attempt, is_ticked) in [(2, false), (3, true)] {
        let entry = mailing.is_held_in(attempt).await;
        let page = page(&dashboard, &[("view", "release"), ("name", entry.name())]).await;
        let mut tags = page.split(['<', '>']);
        let checkbox = tags.find(|tag| tag.contains("name=\"failed_steps\"")).expect("a checkbox");
        assert!(checkbox.contains("type=\"checkbox\"") && !checkbox.contains("checked"));
        let mut form = filled_in(&page, "");
        if is_ticked {
            let value = checkbox.contains("value=").then(|| after(checkbox, "value=\""));
            form += &format!("&failed_steps={}", value.as_deref().unwrap_or("on"));
        }
        dashboard.post("/keys").body(FORM, form).send().await.is("303");
    }
    assert_eq!(mailing.outcome().await, (4, [1, 2, 1, 1, 1]));
}
