//! A declaration that would not do what it says fails at start-up.

use std::panic::{AssertUnwindSafe, catch_unwind};

use idempotent_actix::{Idempotency, MemoryStore};
use idempotent_core::Engine;

use super::{LONG, double};

/// Whether `slip` panics with a message that has `word`.
fn fails_naming<T>(word: &str, slip: impl FnOnce() -> T) -> bool {
    catch_unwind(AssertUnwindSafe(slip)).is_err_and(|panic| {
        let owned = panic.downcast_ref::<String>().map(String::as_str);
        owned.or(panic.downcast_ref::<&str>().copied()).is_some_and(|it| it.contains(word))
    })
}

#[tokio::test]
async fn a_name_cannot_be_declared_twice() {
    for (first, second) in [(8, 8), (8, 0), (0, 8), (0, 0)] {
        let idempotency = Idempotency::memory();
        let (early_clone, name) = (idempotency.clone(), "send-invoice");
        idempotency.task(name, double).concurrency(first).start();
        for same in [&idempotency, &idempotency.clone(), &early_clone] {
            let again = || same.task(name, double).concurrency(second).start();
            assert!(fails_naming(name, again), "with room for {first} and then {second}");
        }
        let other = idempotency.task("other", double).start();
        other.submit(1, &2).await.unwrap();
        assert_eq!(other.wait(1, LONG).await.unwrap(), Some(4), "the server goes on");
    }
}

#[tokio::test]
async fn each_prefix_has_its_own_names() {
    let shared = Idempotency::memory();
    let tenants =
        [("a", shared.clone().prefix("a")), ("b", shared.clone().prefix("b")), ("c", shared)];
    let tasks = tenants.map(|(tenant, idempotency)| {
        (
            tenant,
            idempotency.task("bill", async move |_, _: ()| anyhow::Ok(tenant.to_owned())).start(),
        )
    });
    for key in 0..20 {
        for (tenant, task) in &tasks {
            task.submit(key, &()).await.unwrap();
            assert_eq!(task.wait(key, LONG).await.unwrap().unwrap(), *tenant);
        }
    }
}

#[tokio::test]
async fn a_setting_that_would_not_reach_a_task_is_refused() {
    type Setter = fn(Idempotency) -> Idempotency;
    let settings: [(&str, Setter); 7] = [
        ("prefix", |it| it.prefix("late")),
        ("encrypt_with", |it| it.encrypt_with("A".repeat(43).parse().unwrap())),
        ("moving_from", |it| it.moving_from(Idempotency::memory())),
        ("moving_from", |it| Idempotency::memory().moving_from(it)),
        ("store_timeout", |it| it.store_timeout_ms(5000)),
        ("allow_eviction", |it| it.allow_eviction()),
        ("allow_data_loss", |it| it.allow_data_loss()),
    ];
    let mut accepted = Vec::new();
    for (name, set) in settings {
        let (started, unstarted) = (Idempotency::memory(), Idempotency::memory());
        started.task("double", double).start();
        let _builder = unstarted.task("double", double);
        for idempotency in [started.clone(), started, unstarted] {
            if !fails_naming(name, || set(idempotency)) {
                accepted.push(name);
            }
        }
    }
    assert_eq!(accepted, [""; 0]);
}

#[tokio::test]
async fn an_engine_refuses_the_same_slips() {
    let engine = Engine::new(MemoryStore::new());
    let declare = || engine.task("send-invoice", async |_, _: ()| anyhow::Ok(())).start();
    declare();
    assert!(fails_naming("send-invoice", declare));
    assert!(fails_naming("prefix", || engine.clone().prefix("late")));
    assert!(fails_naming("allow_data_loss", || engine.clone().allow_data_loss()));
}
