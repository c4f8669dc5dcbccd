//! A service with tasks, in the latest release's API. It is built against that release, and against
//! this tree.

use std::{error::Error, time::Duration};

use actix_web::{HttpResponse, Result, error::ErrorNotFound, get, post, web};
use futures::TryStreamExt;
use idempotent_actix::{Attempt, Event, Idempotency, Lookup, OnUnknown, Task, Unfinished};
use serde_json::{Value, json};

pub const LEASE: Duration = Duration::from_secs(60);

/// An `order` is tried again. A `payout` holds, and so does a `parent`, which submits an order.
pub const NAMES: &str = "order payout parent";

type Outcome = Result<Value, Box<dyn Error>>;

/// A task's key is also its caller, its note and its input.
#[derive(Clone)]
pub struct Tasks {
    idempotency: Idempotency,
    order: Task<String, Value>,
    payout: Task<String, Value>,
    parent: Task<String, Value>,
}

/// The server called `first` ends as the input says. Any other succeeds.
async fn work(server: &str, attempt: Attempt, input: String) -> Outcome {
    let step = attempt.step("reserve", async { Outcome::Ok(server.into()) }).await?;
    match (server, input.as_str()) {
        ("first", "running") => std::future::pending().await,
        ("first", "retried" | "parked" | "released" | "resolved") => Err("déclined".into()),
        _ => {
            let key = attempt.derived_key("charge");
            Ok(json!({ "by": server, "step": step, "input": input, "key": key }))
        }
    }
}

/// Gives its child's result. The server called `first` fails once it has submitted the child.
async fn parent(server: &str, order: &Task<String, Value>, input: String) -> Outcome {
    let key = format!("child-{input}");
    let child = order.caller(&key).note(&key);
    child.submit(&key, &key).await?;
    if server == "first" {
        return Err("déclined".into());
    }
    Ok(child.wait(&key, Duration::from_secs(60)).await?.ok_or("the child has not ended")?)
}

impl Tasks {
    /// Runs one task at a time of each name in `takes`, and only submits the others.
    pub fn start(idempotency: &Idempotency, server: &str, takes: &str) -> Self {
        let room = |name| usize::from(takes.contains(name));
        let start = |name, on_unknown| {
            let server = server.to_owned();
            let task = idempotency
                .task(name, async move |attempt, input| work(&server, attempt, input).await);
            task.on_unknown(on_unknown).lease(LEASE).concurrency(room(name)).start()
        };
        let (order, payout) = (start("order", OnUnknown::Rerun), start("payout", OnUnknown::Hold));
        let (name, child) = (server.to_owned(), order.clone());
        let parent =
            idempotency.task("parent", async move |_, input| parent(&name, &child, input).await);
        let parent =
            parent.on_unknown(OnUnknown::Hold).lease(LEASE).concurrency(room("parent")).start();
        Self { idempotency: idempotency.acting_as(server, "a ticket"), order, payout, parent }
    }

    pub fn routes(&self, app: &mut web::ServiceConfig) {
        app.app_data(web::Data::new(self.clone())).service((act, look, held, history));
    }
}

#[post("/tasks/{name}/{key}/{action}")]
async fn act(
    tasks: web::Data<Tasks>,
    path: web::Path<(String, String, String)>,
) -> Result<web::Json<bool>> {
    let (name, key, action) = path.into_inner();
    let (idempotency, lookup) = (&tasks.idempotency, Lookup::new(&name, &key).caller(&key));
    let task = match name.as_str() {
        "order" => &tasks.order,
        "payout" => &tasks.payout,
        _ => &tasks.parent,
    };
    let by_hand = HttpResponse::Ok().json(json!({ "by": "hand" }));
    Ok(web::Json(match action.as_str() {
        "submit" => task.caller(&key).note(&key).submit(&key, &key).await.map(|()| true)?,
        "release" => idempotency.release(&lookup).await?,
        "resolve" => idempotency.resolve(&lookup, by_hand).await?,
        "forget" => idempotency.forget(&lookup).await?,
        "erase" => idempotency.erase(&key).await?.erased == 1,
        _ => return Err(ErrorNotFound(action)),
    }))
}

#[get("/tasks/{name}/{key}")]
async fn look(tasks: web::Data<Tasks>, path: web::Path<(String, String)>) -> Result<HttpResponse> {
    let (name, key) = path.into_inner();
    let (idempotency, lookup) = (&tasks.idempotency, Lookup::new(name, &key).caller(&key));
    let Some(status) = idempotency.status(&lookup).await? else {
        return Ok(HttpResponse::Ok().json(json!({ "state": "absent" })));
    };
    let entry = idempotency.find_unfinished(&lookup).await?;
    let result = match idempotency.result::<Value>(&lookup).await {
        Ok(result) => json!(result),
        Err(refusal) => json!(format!("{:?}", refusal.code())),
    };
    Ok(HttpResponse::Ok().json(json!({
        "state": status.state,
        "attempt": status.attempt,
        "step": status.last_step,
        "error": entry.as_ref().and_then(Unfinished::last_error),
        "note": entry.as_ref().and_then(Unfinished::note),
        "key": idempotency.derived_key(&lookup, "charge").await?,
        "result": result,
    })))
}

#[get("/held")]
async fn held(tasks: web::Data<Tasks>) -> Result<HttpResponse> {
    let describe =
        |it: Unfinished| format!("{}/{}", it.operation().unwrap_or(""), it.key().unwrap_or(""));
    let mut all: Vec<_> = tasks.idempotency.held().map_ok(describe).try_collect().await?;
    all.sort();
    Ok(HttpResponse::Ok().json(all))
}

#[get("/history")]
async fn history(tasks: web::Data<Tasks>) -> Result<HttpResponse> {
    let describe = |it: Event| {
        json!([it.kind, it.who, it.why, it.is_confirmed, it.at, it.record, it.operation, it.erased])
    };
    let all: Vec<_> = tasks.idempotency.history().map_ok(describe).try_collect().await?;
    Ok(HttpResponse::Ok().json(all))
}
