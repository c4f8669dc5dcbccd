//! The pools of sqlx 0.9. It names no driver, so that the service's own features choose.

use sqlx::{
    AssertSqlSafe, ColumnIndex, Decode, Encode, Executor, IntoArguments, Pool, Transaction, Type,
    error::ErrorKind,
};

use super::{
    dialect::Dialect,
    pool::{SqlError, SqlPool},
};

impl<DB: sqlx::Database> SqlPool for Pool<DB>
where
    for<'c> &'c mut DB::Connection: Executor<'c, Database = DB>,
    DB::Arguments: IntoArguments<DB>,
    for<'a> String: Decode<'a, DB> + Encode<'a, DB> + Type<DB>,
    usize: ColumnIndex<DB::Row>,
{
    type Transaction = Transaction<'static, DB>;

    fn dialect(&self) -> Dialect {
        const {
            match DB::NAME.as_bytes() {
                b"PostgreSQL" => Dialect::Postgres,
                b"MySQL" => Dialect::MySql,
                b"SQLite" => Dialect::Sqlite,
                _ => panic!("a `Database` takes a `PgPool`, a `MySqlPool` or a `SqlitePool`"),
            }
        }
    }

    async fn begin(&self) -> Result<Self::Transaction, SqlError> {
        Ok(match self.dialect() {
            // Otherwise work that reads and then writes fails at once beside another writer.
            Dialect::Sqlite => self.begin_with("BEGIN IMMEDIATE").await?,
            _ => Pool::begin(self).await?,
        })
    }

    async fn run(
        transaction: &mut Self::Transaction,
        sql: &str,
        parameters: &[&str],
    ) -> Result<Vec<String>, SqlError> {
        let mut query = sqlx::query_scalar(AssertSqlSafe(sql));
        for &parameter in parameters {
            query = query.bind(parameter.to_owned());
        }
        Ok(query.fetch_all(&mut **transaction).await?)
    }

    async fn commit(transaction: Self::Transaction) -> Result<(), SqlError> {
        Ok(transaction.commit().await?)
    }

    fn sql_state(error: &SqlError) -> Option<String> {
        let error = error.downcast_ref::<sqlx::Error>()?.as_database_error()?;
        // SQLite has codes of its own, but sqlx knows which of them are broken constraints.
        if error.kind() != ErrorKind::Other {
            return Some("23000".to_owned());
        }
        error.code().filter(|code| code.len() == 5).map(String::from)
    }
}
