//! One insert that commits with its response: through a `Transaction`, and by hand.

use actix_web::{
    HttpRequest, HttpResponse, Result, error::ErrorInternalServerError as failed, post, web,
};
use idempotent_actix::{
    Transaction, idempotent,
    sqlx::{self, PgConnection, PgPool},
};

use crate::{Order, created, key_of, place};

pub async fn with_tables(pool: PgPool) -> sqlx::Result<PgPool> {
    let tables = "CREATE TABLE IF NOT EXISTS orders (id bigserial PRIMARY KEY, buyer bigint);
        CREATE TABLE IF NOT EXISTS keys (key text PRIMARY KEY, response bytea)";
    sqlx::raw_sql(tables).execute(&pool).await.map(|_| pool)
}

pub async fn insert(connection: &mut PgConnection, order: Order) -> Result<web::Bytes> {
    let insert = sqlx::query("INSERT INTO orders (buyer) VALUES ($1)").bind(order.buyer as i64);
    insert.execute(connection).await.map_err(failed)?;
    Ok(place(order))
}

#[post("/transaction")]
#[idempotent]
pub async fn in_transaction(
    mut transaction: Transaction,
    order: web::Json<Order>,
) -> Result<HttpResponse> {
    insert(transaction.connection().await?, order.0).await.map(created)
}

/// The key, the work and the response in one commit. A duplicate waits on the key's row.
#[post("/by-hand")]
pub async fn by_hand(request: HttpRequest, order: web::Json<Order>) -> Result<HttpResponse> {
    let pool = request.app_data::<Option<PgPool>>().and_then(Option::as_ref);
    let mut open = pool.ok_or_else(|| failed("no database"))?.begin().await.map_err(failed)?;
    let key = key_of(&request)?;
    let claim = sqlx::query("INSERT INTO keys (key) VALUES ($1) ON CONFLICT DO NOTHING").bind(key);
    let body = if claim.execute(&mut *open).await.map_err(failed)?.rows_affected() == 0 {
        let read = sqlx::query_scalar::<_, Vec<u8>>("SELECT response FROM keys WHERE key = $1");
        read.bind(key).fetch_one(&mut *open).await.map_err(failed)?.into()
    } else {
        let body = insert(&mut open, order.0).await?;
        let save = sqlx::query("UPDATE keys SET response = $2 WHERE key = $1").bind(key);
        save.bind(&body[..]).execute(&mut *open).await.map_err(failed)?;
        body
    };
    open.commit().await.map_err(failed)?;
    Ok(created(body))
}
