use diesel::connection::{AnsiTransactionManager as Manager, TransactionManager};
use diesel::r2d2::{self, ConnectionManager, PooledConnection};
use diesel::{PgConnection, QueryResult, RunQueryDsl, pg::Pg, sql_types::Text};
use idempotent_actix::{Dialect, SqlError, SqlPool};

pub struct Pool(pub r2d2::Pool<ConnectionManager<PgConnection>>);

/// A connection in a transaction. The pool closes one that comes back in that state.
pub struct Open(Option<PooledConnection<ConnectionManager<PgConnection>>>);

impl Open {
    /// Runs queries on a thread that may block.
    pub async fn block<T: Send + 'static>(
        &mut self,
        work: impl FnOnce(&mut PgConnection) -> QueryResult<T> + Send + 'static,
    ) -> Result<T, SqlError> {
        let mut connection = self.0.take().ok_or("an earlier query was cancelled")?;
        let work = move || (work(&mut connection), connection);
        let (result, connection) = actix_web::rt::task::spawn_blocking(work).await?;
        self.0 = Some(connection);
        Ok(result?)
    }
}

#[derive(diesel::QueryableByName)]
struct Row {
    #[diesel(sql_type = Text)]
    value: String,
}

impl SqlPool for Pool {
    type Transaction = Open;

    fn dialect(&self) -> Dialect {
        Dialect::Postgres
    }

    async fn begin(&self) -> Result<Open, SqlError> {
        let pool = self.0.clone();
        let mut open = Open(Some(actix_web::rt::task::spawn_blocking(move || pool.get()).await??));
        open.block(Manager::begin_transaction).await?;
        Ok(open)
    }

    async fn run(open: &mut Open, sql: &str, texts: &[&str]) -> Result<Vec<String>, SqlError> {
        let (sql, texts) = (sql.to_owned(), Vec::from_iter(texts.iter().map(|it| it.to_string())));
        let rows = open.block(move |connection| {
            let query = diesel::sql_query(sql).into_boxed::<Pg>();
            let query = texts.into_iter().fold(query, |query, text| query.bind::<Text, _>(text));
            query.load::<Row>(connection)
        });
        Ok(rows.await?.into_iter().map(|row| row.value).collect())
    }

    async fn commit(mut open: Open) -> Result<(), SqlError> {
        open.block(Manager::commit_transaction).await
    }
}
