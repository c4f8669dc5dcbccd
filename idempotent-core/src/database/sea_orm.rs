//! The connections of SeaORM 2.

use sea_orm::{
    ConnectionTrait, DatabaseConnection, DatabaseTransaction, DbBackend, DbErr,
    SqliteTransactionMode, Statement, TransactionOptions, TransactionTrait,
};

use super::{
    dialect::Dialect,
    pool::{SqlError, SqlPool},
};

impl SqlPool for DatabaseConnection {
    type Transaction = DatabaseTransaction;

    fn dialect(&self) -> Dialect {
        match self.get_database_backend() {
            DbBackend::MySql => Dialect::MySql,
            DbBackend::Sqlite => Dialect::Sqlite,
            _ => Dialect::Postgres,
        }
    }

    async fn begin(&self) -> Result<DatabaseTransaction, SqlError> {
        // Otherwise work that reads and then writes fails at once beside another writer.
        let sqlite_transaction_mode = Some(SqliteTransactionMode::Immediate);
        let options = TransactionOptions { sqlite_transaction_mode, ..Default::default() };
        Ok(self.begin_with_options(options).await?)
    }

    async fn run(
        transaction: &mut DatabaseTransaction,
        sql: &str,
        parameters: &[&str],
    ) -> Result<Vec<String>, SqlError> {
        let values = Vec::from_iter(parameters.iter().map(|&parameter| parameter.into()));
        let statement =
            Statement::from_sql_and_values(transaction.get_database_backend(), sql, values);
        let rows = transaction.query_all_raw(statement).await?;
        Ok(rows.iter().map(|row| row.try_get_by_index(0)).collect::<Result<_, _>>()?)
    }

    async fn commit(transaction: DatabaseTransaction) -> Result<(), SqlError> {
        Ok(transaction.commit().await?)
    }

    fn sql_state(error: &SqlError) -> Option<String> {
        // SeaORM tells only whether a constraint was broken.
        error.downcast_ref::<DbErr>()?.sql_err().map(|_| "23000".to_owned())
    }
}
