use std::future::{Ready, ready};

use actix_web::{FromRequest, HttpRequest, dev::Payload};
use idempotent_core::sqlx::PgConnection;

use crate::{Attempt, Idempotency, Refusal, attempt::logged};

/// An extractor for a PostgreSQL transaction that commits together with the stored response, or
/// not at all. The store must be a [`PostgresStore`](crate::PostgresStore).
///
/// It commits after a 2xx or 3xx, and rolls back after anything else. If the commit fails, the
/// client gets a refusal in place of the response. Never commit it yourself. It cannot be combined
/// with steps, because a saved step would outlive the rollback of its writes.
///
/// ```
/// # use actix_web::{Responder, Result, error::ErrorInternalServerError};
/// # use idempotent_actix::{Transaction, idempotent, sqlx};
/// #[idempotent]
/// async fn add_credit(mut transaction: Transaction) -> Result<impl Responder> {
///     sqlx::query("UPDATE accounts SET balance = balance + 100 WHERE id = 1")
///         .execute(transaction.connection().await?)
///         .await
///         .map_err(ErrorInternalServerError)?;
///     Ok("credited")
/// }
/// ```
#[derive(Debug)]
pub struct Transaction {
    attempt: Attempt,
    inner: Option<idempotent_core::Transaction>,
}

impl Transaction {
    /// The connection to run queries on. The transaction begins with the first call, so
    /// duplicates and replays never take a connection for it.
    ///
    /// # Errors
    /// `store-unavailable` if the pool gives no connection, and `not-configured` if the handler
    /// also has steps or a second `Transaction`.
    pub async fn connection(&mut self) -> Result<&mut PgConnection, Refusal> {
        let inner = self.inner.get_or_insert_with(|| self.attempt.begun().transaction());
        inner.connection().await.map_err(|refusal| self.attempt.refused(refusal.into()))
    }
}

impl FromRequest for Transaction {
    type Error = Refusal;
    type Future = Ready<Result<Self, Refusal>>;

    fn from_request(request: &HttpRequest, _: &mut Payload) -> Self::Future {
        ready(Attempt::of(request).and_then(|attempt| {
            let store = Idempotency::of(request).and_then(|it| Ok(it.0.engine.postgres()?));
            store.map_err(logged).inspect_err(|_| attempt.0.never_ran.set(true))?;
            Ok(Self { attempt, inner: None })
        }))
    }
}
