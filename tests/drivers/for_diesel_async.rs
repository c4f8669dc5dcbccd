use diesel::{pg::Pg, sql_types::Text};
use diesel_async::pooled_connection::deadpool;
use diesel_async::{AnsiTransactionManager as Manager, TransactionManager};
use diesel_async::{AsyncPgConnection, RunQueryDsl};
use idempotent_actix::{Dialect, SqlError, SqlPool};

pub struct Pool(pub deadpool::Pool<AsyncPgConnection>);

/// A connection in a transaction. If it is dropped, it leaves the pool and is closed.
pub struct Open(Option<deadpool::Object<AsyncPgConnection>>);

impl Open {
    pub fn connection(&mut self) -> &mut AsyncPgConnection {
        self.0.as_mut().expect("it is taken only at the end")
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        drop(self.0.take().map(deadpool::Object::take));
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
        let mut open = Open(Some(self.0.get().await?));
        Manager::begin_transaction(open.connection()).await?;
        Ok(open)
    }

    async fn run(open: &mut Open, sql: &str, texts: &[&str]) -> Result<Vec<String>, SqlError> {
        let query = diesel::sql_query(sql).into_boxed::<Pg>();
        let query = texts.iter().fold(query, |query, text| query.bind::<Text, _>(*text));
        let rows: Vec<Row> = query.load(open.connection()).await?;
        Ok(rows.into_iter().map(|row| row.value).collect())
    }

    async fn commit(mut open: Open) -> Result<(), SqlError> {
        Manager::commit_transaction(open.connection()).await?;
        open.0 = None;
        Ok(())
    }
}
