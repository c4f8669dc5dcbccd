//! One insert through `step_in`, with the keys in another store.

use actix_web::{HttpRequest, HttpResponse, Result, error::ErrorInternalServerError, post, web};
use idempotent_actix::{Attempt, Database, idempotent, sqlx::PgPool};

use crate::{Order, created, postgres};

/// The database at `DATABASE_URL`, if that is set. Its pool is also put in `shared`.
pub async fn connect(shared: &mut Option<PgPool>) -> anyhow::Result<Option<Database<PgPool>>> {
    let Ok(address) = std::env::var("DATABASE_URL") else { return Ok(None) };
    let pool = postgres::with_tables(PgPool::connect(&address).await?).await?;
    let database = Database::new(shared.insert(pool).clone());
    database.migrate().await?;
    Ok(Some(database))
}

#[post("/step-in")]
#[idempotent]
pub async fn in_step(
    request: HttpRequest,
    attempt: Attempt,
    order: web::Json<Order>,
) -> Result<HttpResponse> {
    let database = request.app_data::<Option<Database<PgPool>>>().and_then(Option::as_ref);
    let database = database.ok_or_else(|| ErrorInternalServerError("no database"))?;
    let body = attempt.step_in(database, "insert", async |open| {
        postgres::insert(open, order.0)
            .await
            .map(|body| String::from_utf8_lossy(&body).into_owned())
    });
    Ok(created(body.await?.into()))
}
