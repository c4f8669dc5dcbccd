//! Work that makes no progress comes before a person, who can end it.

use std::sync::Arc;

use actix_web::{HttpResponse, Result, error::ErrorInternalServerError, post, web};
use idempotent_actix::{
    Attempt, Idempotency, Job, KeyState, Lookup, MemoryStore, OnUnknown, RefusalCode, Task,
    Transaction, Unfinished, idempotent,
};
use idempotent_tests::{app::Server, jobs::summary, pause, postgres::Postgres, until};
use tokio::sync::Semaphore;

use super::{
    SECOND, Tally, dashboard, lasting_redis, page, result_of, submitter, task_service, the_held,
};
use crate::actix::dashboard::{FORM, filled_in};

async fn overdue(idempotency: &Idempotency) -> Unfinished {
    let entry = the_held(idempotency).await;
    assert!(entry.is_overdue() && entry.is_held(), "{entry:?}");
    assert_eq!(entry.state(), KeyState::Running);
    entry
}

/// Its first attempt hangs in its second step. Gives the attempt of the first step, and its own.
fn hanging_task(idempotency: &Idempotency, tally: &Tally) -> Task<(), (u32, u32)> {
    let tally = tally.clone();
    let work = async move |attempt: Attempt, (): ()| {
        let first = attempt.step("reserve", async { anyhow::Ok(attempt.number()) }).await?;
        let charge = async {
            if tally.begun() == 0 {
                tally.hang().await;
            }
            anyhow::Ok(())
        };
        attempt.step("charge", charge).await?;
        anyhow::Ok((first, attempt.number()))
    };
    idempotency.task("pay", work).lease(2 * SECOND).overdue_after(SECOND).start()
}

#[tokio::test]
async fn an_overdue_task_goes_on_and_leaves_the_list_when_it_saves_a_step_or_ends() {
    let (idempotency, gate) = (Idempotency::memory(), Arc::new(Semaphore::new(0)));
    let own = gate.clone();
    let work = async move |attempt: Attempt, (): ()| {
        attempt
            .step("slow", async {
                own.acquire().await.map(|turn| turn.forget()).map_err(anyhow::Error::from)
            })
            .await?;
        own.acquire().await?.forget();
        anyhow::Ok(attempt.number())
    };
    let task = idempotency.task("slow", work).overdue_after(2 * SECOND).start();
    task.submit(1, &()).await.unwrap();
    overdue(&idempotency).await;
    assert_eq!(idempotency.count_held().await.unwrap(), 1);
    gate.add_permits(1);
    until("its step ends the alert", async || idempotency.count_held().await.unwrap() == 0).await;
    assert_eq!(overdue(&idempotency).await.last_step(), Some("slow"));
    gate.add_permits(1);
    assert_eq!(result_of::<u32>(&idempotency, "slow", 1).await, 1);
    assert_eq!(idempotency.count_held().await.unwrap(), 0);
}

#[tokio::test]
async fn work_that_is_not_overdue_cannot_be_ended() {
    let (idempotency, tally) = (Idempotency::memory(), Tally::default());
    let own = tally.clone();
    let task = idempotency.task("pay", async move |_, (): ()| {
        own.hang().await;
        anyhow::Ok(())
    });
    task.lease(2 * SECOND).start().submit(1, &()).await.unwrap();
    tally.reaches(1).await;
    pause(1500).await;
    let lookup = Lookup::new("pay", 1);
    for refused in [
        idempotency.resolve(&lookup, HttpResponse::Ok().json(())).await,
        idempotency.release(&lookup).await,
        idempotency.forget(&lookup).await,
    ] {
        assert_eq!(refused.unwrap_err().code(), RefusalCode::InProgress);
    }
    assert!(!idempotency.find_unfinished(&lookup).await.unwrap().unwrap().is_overdue());
    assert_eq!((idempotency.count_held().await.unwrap(), tally.gone()), (0, 0));
}

#[tokio::test]
async fn resolve_release_and_forget_each_cancel_an_overdue_task() {
    let ended_by = async |action| {
        let (idempotency, tally) = (Idempotency::memory(), Tally::default());
        hanging_task(&idempotency, &tally).submit(1, &()).await.unwrap();
        tally.reaches(1).await;
        let lookup = overdue(&idempotency).await.lookup();
        assert_eq!(tally.gone(), 0);
        let is_changed = match action {
            "resolve" => idempotency.resolve(&lookup, HttpResponse::Ok().json((7, 7))).await,
            "release" => idempotency.release(&Lookup::new("pay", 1)).await,
            _ => idempotency.forget(&lookup).await,
        };
        assert_eq!((is_changed.unwrap(), tally.gone()), (true, 1), "{action}");
        idempotency
    };
    let (resolved, released, forgotten) =
        tokio::join!(ended_by("resolve"), ended_by("release"), ended_by("forget"));
    assert_eq!(result_of::<(u32, u32)>(&released, "pay", 1).await, (1, 2));
    // A cancelled attempt must not write again at its next renewal.
    pause(1000).await;
    assert_eq!(result_of::<(u32, u32)>(&resolved, "pay", 1).await, (7, 7));
    assert_eq!(forgotten.status(&Lookup::new("pay", 1)).await.unwrap(), None);
    for idempotency in [resolved, released, forgotten] {
        assert_eq!(idempotency.count_held().await.unwrap(), 0);
    }
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn an_overdue_task_is_logged_and_is_ended_from_another_process() {
    let redis = lasting_redis().await;
    let (service, support) =
        (task_service(&[("STORE_URL", &redis.url())]).await, redis.idempotency());
    submitter(&support, "hang").submit(1, &1).await.unwrap();
    service.process.says("overdue").await;
    assert!(service.process.lines_with("overdue")[0].contains("ERROR"));
    let lookup = overdue(&support).await.lookup();
    assert!(support.resolve(&lookup, HttpResponse::Ok().json(7)).await.unwrap());
    assert_eq!(result_of::<u32>(&support, "hang", 1).await, 7);
}

#[post("/own")]
#[idempotent(on_unknown = "hold", overdue_after_seconds = 1)]
async fn with_its_own_limit(tally: web::Data<Tally>) -> HttpResponse {
    tally.hang().await;
    HttpResponse::Created().finish()
}

#[post("/default")]
#[idempotent(on_unknown = "hold")]
async fn with_the_services_limit(tally: web::Data<Tally>) -> HttpResponse {
    tally.hang().await;
    HttpResponse::Created().finish()
}

#[post("/transaction")]
#[idempotent(on_unknown = "hold")]
async fn in_a_transaction(
    mut transaction: Transaction,
    tally: web::Data<Tally>,
) -> Result<HttpResponse> {
    let insert = sqlx::query("INSERT INTO orders VALUES (1)");
    insert.execute(transaction.connection().await?).await.map_err(ErrorInternalServerError)?;
    tally.hang().await;
    Ok(HttpResponse::Created().finish())
}

async fn a_person_resolves_the_route(idempotency: Idempotency, path: &str) {
    let tally = Tally::default();
    let data = web::Data::new(tally.clone());
    let server = Server::start(idempotency.clone(), move |app| {
        let routes = (with_its_own_limit, with_the_services_limit, in_a_transaction);
        app.app_data(data.clone()).service(routes);
    });
    let person = async {
        tally.reaches(1).await;
        let lookup = overdue(&idempotency).await.lookup();
        assert!(idempotency.resolve(&lookup, HttpResponse::Created().body("paid")).await.unwrap());
        assert_eq!(tally.gone(), 1);
    };
    tokio::join!(server.keyed(path, "k"), person).0.is("504 timed-out");
    assert_eq!(server.keyed(path, "k").await.is("201 replay").text(), "paid");
    assert_eq!((tally.begun(), idempotency.count_held().await.unwrap()), (1, 0));
}

#[tokio::test]
async fn a_route_that_holds_becomes_overdue_and_its_client_is_told_when_a_person_ends_it() {
    tokio::join!(
        a_person_resolves_the_route(Idempotency::memory(), "/own"),
        a_person_resolves_the_route(Idempotency::memory().overdue_after_seconds(1), "/default"),
    );
}

#[actix_web::test]
async fn a_job_becomes_overdue_only_if_it_holds() {
    let (idempotency, tally) = (Idempotency::memory(), Tally::default());
    let start = |job: Job| {
        let tally = tally.clone();
        let work = async move |_| {
            tally.hang().await;
            anyhow::Ok(())
        };
        actix_web::rt::spawn(idempotency.run(job.overdue_after(SECOND), work))
    };
    let _rerun = start(Job::new("mail", 1));
    tally.reaches(1).await;
    pause(500).await;
    let holding = start(Job::new("charge", 1).on_unknown(OnUnknown::Hold));
    assert_eq!(overdue(&idempotency).await.operation(), Some("charge"));
    assert!(idempotency.release(&Lookup::new("charge", 1)).await.unwrap());
    assert_eq!(tally.gone(), 1);
    assert_eq!(summary(&holding.await.unwrap()), "timed-out");
    let again = Job::new("charge", 1).on_unknown(OnUnknown::Hold);
    assert_eq!(summary(&idempotency.run(again, async |_| anyhow::Ok(())).await), "ran");
}

#[tokio::test]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn work_that_hangs_in_its_transaction_is_overdue_and_is_rolled_back_when_it_is_ended() {
    let postgres = Postgres::start().await;
    let (pool, tally) = (postgres.pool(1).await, Tally::default());
    sqlx::query("CREATE TABLE orders (attempt int)").execute(&pool).await.unwrap();
    let idempotency = Idempotency::new(postgres.store(4).await).store_timeout_ms(20_000);
    let idempotency = idempotency.overdue_after_seconds(1);
    a_person_resolves_the_route(idempotency.clone(), "/transaction").await;

    let own = tally.clone();
    let work = async move |attempt: Attempt, (): ()| {
        let mut transaction = attempt.transaction();
        let insert = sqlx::query("INSERT INTO orders VALUES ($1)").bind(attempt.number() as i32);
        insert.execute(transaction.connection().await?).await?;
        if attempt.number() == 1 {
            own.hang().await;
        }
        anyhow::Ok(attempt.number())
    };
    idempotency.task("order", work).overdue_after(SECOND).start().submit(1, &()).await.unwrap();
    tally.reaches(1).await;
    assert!(idempotency.release(&overdue(&idempotency).await.lookup()).await.unwrap());
    assert_eq!(tally.gone(), 1);
    assert_eq!(result_of::<u32>(&idempotency, "order", 1).await, 2);
    let rows = sqlx::query_scalar::<_, i32>("SELECT attempt FROM orders").fetch_all(&pool);
    assert_eq!(rows.await.unwrap(), [2]);
}

#[tokio::test]
async fn the_dashboard_shows_an_overdue_task_and_ends_it() {
    let ends = async |action, result: (u32, u32)| {
        let (store, tally) = (MemoryStore::new(), Tally::default());
        let (worker, support) = (Idempotency::new(store.clone()), Idempotency::new(store));
        hanging_task(&worker, &tally).submit(1, &()).await.unwrap();
        tally.reaches(1).await;
        let (entry, dashboard) = (overdue(&support).await, dashboard(&support));
        let view = async |view| page(&dashboard, &[("view", view), ("name", entry.name())]).await;
        assert!(page(&dashboard, &[]).await.contains("Overdue"));
        let record = view("record").await;
        for text in ["Overdue", "view=resolve", "view=release"] {
            assert!(record.contains(text), "{text}: {record}");
        }
        let form = filled_in(&view(action).await, "[7, 7]");
        dashboard.post("/keys").body(FORM, form).send().await.is("303");
        assert_eq!(tally.gone(), 1);
        assert_eq!(result_of::<(u32, u32)>(&support, "pay", 1).await, result);
    };
    tokio::join!(ends("resolve", (7, 7)), ends("release", (1, 2)));
}
