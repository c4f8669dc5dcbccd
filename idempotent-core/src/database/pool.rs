//! What a step needs of the service's own pool.

use std::error::Error;

use super::dialect::Dialect;

/// A driver's error, of any type.
pub type SqlError = Box<dyn Error + Send + Sync>;

/// A pool of connections to the service's own SQL database, for a [`Database`](crate::Database).
///
/// The feature `sqlx` implements it for the pools of sqlx 0.9, and `sea-orm` for SeaORM 2. For any
/// other driver, wrap its pool in a type of your own, and write the methods as `async fn`.
/// docs/drivers.md has some to copy.
pub trait SqlPool: Send + Sync + 'static {
    /// An open transaction, which a step's work borrows. **Dropping it must roll it back**, or close
    /// its connection.
    type Transaction: Send;

    /// The SQL that the database speaks.
    fn dialect(&self) -> Dialect;

    /// Takes a connection and begins a transaction, at the isolation level of your choice.
    fn begin(&self) -> impl Future<Output = Result<Self::Transaction, SqlError>> + Send;

    /// Runs one statement, with each parameter bound as text. Gives its rows, if it has any. Each
    /// has one column, which is text and is named `value`.
    fn run(
        transaction: &mut Self::Transaction,
        sql: &str,
        parameters: &[&str],
    ) -> impl Future<Output = Result<Vec<String>, SqlError>> + Send;

    /// Commits, and returns the connection to the pool.
    fn commit(transaction: Self::Transaction) -> impl Future<Output = Result<(), SqlError>> + Send;

    /// Rolls back. By default it drops the transaction.
    fn roll_back(transaction: Self::Transaction) -> impl Future<Output = ()> + Send {
        async { drop(transaction) }
    }

    /// The SQLSTATE of one of this pool's errors, such as `23505`. With it, a commit that can never
    /// succeed is `not-configured`, and no 503. By default none is known.
    fn sql_state(error: &SqlError) -> Option<String> {
        let _ = error;
        None
    }
}
