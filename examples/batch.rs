//! A batch with a job for each item, and a 202 whose task has a status URL.

mod common;

use std::{convert::Infallible, time::Duration};

use actix_web::{App, HttpResponse, HttpServer, Responder, Result, get, post, rt, web};
use idempotent_actix::{Attempt, Idempotency, Job, KeyState, Lookup, Outcome, Task, idempotent};
use serde::Deserialize;
use serde_json::json;
use uuid::Uuid;

const HINTS: &str = r#"
The second batch repeats the item "b", which gets its first label again:
  curl URL/api/labels --json '[{"id": "a", "grams": 200}, {"id": "b", "grams": 900}]'
  curl URL/api/labels --json '[{"id": "b", "grams": 900}, {"id": "c", "grams": 50}]'
An export answers 202 at once and takes two seconds, which SIGTERM waits for. Follow its Location:
  curl -i -X POST URL/api/exports -H 'Idempotency-Key: e-1'
"#;

#[derive(Deserialize)]
struct Parcel {
    id: String,
    grams: u32,
}

/// The route has no key, so a client may resend any part of a batch.
#[post("/api/labels")]
async fn labels(
    idempotency: web::Data<Idempotency>,
    parcels: web::Json<Vec<Parcel>>,
) -> impl Responder {
    let mut results = Vec::new();
    for Parcel { id, grams } in parcels.0 {
        let job = Job::new("label", &id).fingerprint(grams);
        let buy_label = async |_| Ok::<_, Infallible>(Uuid::new_v4());
        results.push(match idempotency.run(job, buy_label).await {
            Outcome::Ran(label) | Outcome::Replayed(label) => json!({ "id": id, "label": label }),
            Outcome::Refused(refusal) => json!({ "id": id, "error": refusal.code().as_str() }),
            _ => json!({ "id": id, "error": "failed" }),
        });
    }
    web::Json(results)
}

async fn write_export(attempt: Attempt, (): ()) -> Result<String, Infallible> {
    rt::time::sleep(Duration::from_secs(2)).await;
    let file = format!("{}.csv", attempt.derived_key("file"));
    println!("Exported {file}");
    Ok(file)
}

/// The task's key is a derived one, which is the same in a retry and cannot be guessed.
#[post("/api/exports")]
#[idempotent]
async fn start_export(
    attempt: Attempt,
    exports: web::Data<Task<(), String>>,
) -> Result<HttpResponse> {
    let id = attempt.derived_key("export");
    exports.submit(&id, &()).await?;
    Ok(HttpResponse::Accepted().insert_header(("Location", format!("/api/exports/{id}"))).finish())
}

#[get("/api/exports/{id}")]
async fn export(id: web::Path<Uuid>, idempotency: web::Data<Idempotency>) -> Result<HttpResponse> {
    let lookup = Lookup::new("export", *id);
    Ok(match idempotency.status(&lookup).await?.map(|status| status.state) {
        None => HttpResponse::NotFound().finish(),
        Some(state @ KeyState::Succeeded) => {
            let file: Option<String> = idempotency.result(&lookup).await?;
            HttpResponse::Ok().json(json!({ "state": state, "file": file }))
        }
        Some(state) => HttpResponse::Ok().json(json!({ "state": state })),
    })
}

#[actix_web::main]
async fn main() -> anyhow::Result<()> {
    let idempotency = web::Data::new(common::idempotency().await?);
    let stop = idempotency.drain_on_signal(Duration::from_secs(25));
    let exports = web::Data::new(idempotency.task("export", write_export).start());
    let app = move || {
        let app = App::new().app_data(idempotency.clone()).app_data(exports.clone());
        app.service((labels, start_export, export))
    };
    Ok(HttpServer::new(app).shutdown_signal(stop).listen(common::listen(HINTS)?)?.run().await?)
}
