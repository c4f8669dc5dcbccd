use idempotent_actix::{Dialect, SqlError, SqlPool};
use sqlx::{PgPool, Postgres, Transaction};

pub struct Pool(pub PgPool);

impl SqlPool for Pool {
    type Transaction = Transaction<'static, Postgres>;

    fn dialect(&self) -> Dialect {
        Dialect::Postgres
    }

    async fn begin(&self) -> Result<Self::Transaction, SqlError> {
        Ok(self.0.begin().await?)
    }

    async fn run(
        transaction: &mut Self::Transaction,
        sql: &str,
        parameters: &[&str],
    ) -> Result<Vec<String>, SqlError> {
        let mut query = sqlx::query_scalar(sql);
        for parameter in parameters {
            query = query.bind(parameter);
        }
        Ok(query.fetch_all(&mut **transaction).await?)
    }

    async fn commit(transaction: Self::Transaction) -> Result<(), SqlError> {
        Ok(transaction.commit().await?)
    }

    fn sql_state(error: &SqlError) -> Option<String> {
        Some(error.downcast_ref::<sqlx::Error>()?.as_database_error()?.code()?.into())
    }
}
