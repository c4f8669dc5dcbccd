use deadpool_postgres::Object;
use idempotent_actix::{Dialect, SqlError, SqlPool};
use tokio_postgres::types::ToSql;

pub struct Pool(pub deadpool_postgres::Pool);

/// A connection in a transaction. If it is dropped, it leaves the pool and is closed.
pub struct Open(Option<Object>);

impl Open {
    pub fn client(&self) -> &Object {
        self.0.as_ref().expect("it is taken only at the end")
    }

    async fn end(mut self, how: &str) -> Result<(), SqlError> {
        self.client().batch_execute(how).await?;
        self.0 = None;
        Ok(())
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        drop(self.0.take().map(Object::take));
    }
}

impl SqlPool for Pool {
    type Transaction = Open;

    fn dialect(&self) -> Dialect {
        Dialect::Postgres
    }

    async fn begin(&self) -> Result<Open, SqlError> {
        let open = Open(Some(self.0.get().await?));
        open.client().batch_execute("BEGIN").await?;
        Ok(open)
    }

    async fn run(open: &mut Open, sql: &str, texts: &[&str]) -> Result<Vec<String>, SqlError> {
        let statement = open.client().prepare_cached(sql).await?;
        let parameters = Vec::from_iter(texts.iter().map(|text| text as &(dyn ToSql + Sync)));
        let rows = open.client().query(&statement, &parameters).await?;
        Ok(rows.iter().map(|row| row.get(0)).collect())
    }

    async fn commit(open: Open) -> Result<(), SqlError> {
        open.end("COMMIT").await
    }

    async fn roll_back(open: Open) {
        let _ = open.end("ROLLBACK").await;
    }
}
