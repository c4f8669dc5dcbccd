//! The handler's side of a transaction.

use std::{
    cell::RefCell,
    collections::HashMap,
    future::{Ready, poll_fn, ready},
    pin::pin,
};

use actix_web::{
    Error, FromRequest, HttpRequest,
    dev::{Payload, ServiceResponse},
};
use compact_str::CompactString;
use idempotent_core::{RefusalCode, adapter::transaction, sqlx::PgConnection};

use crate::{attempt::Attempt, context::Context, http::refusal::Refusal, idempotency::Idempotency};

/// An extractor for a PostgreSQL transaction that commits together with the stored response, or
/// not at all. The store must be a [`PostgresStore`](crate::PostgresStore).
///
/// It commits after a 2xx or 3xx (not 307 or 308), and otherwise rolls back. If the commit fails, the
/// client gets a refusal in place of the response. Never commit it yourself. Steps may come before
/// the first call to [`connection`](Self::connection), but not after it.
///
/// On a route that holds, the handler starts only once it has a connection.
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

impl Attempt {
    /// A job's or a task's transaction. A handler takes [`Transaction`] as an extractor instead.
    pub fn transaction(&self) -> Transaction {
        Transaction { attempt: self.clone(), inner: None }
    }
}

impl Transaction {
    /// The connection to run queries on. The transaction begins with the first call, so
    /// duplicates and replays never take a connection for it.
    ///
    /// # Errors
    /// `store-unavailable` if the pool gives no connection, and `not-configured` if a step is
    /// under way or the handler has a second `Transaction`.
    pub async fn connection(&mut self) -> Result<&mut PgConnection, Refusal> {
        Ok(self.as_mut().connection().await?)
    }
}

impl AsMut<idempotent_core::Transaction> for Transaction {
    fn as_mut(&mut self) -> &mut idempotent_core::Transaction {
        self.inner.get_or_insert_with(|| self.attempt.begun().transaction())
    }
}

impl FromRequest for Transaction {
    type Error = Refusal;
    type Future = Ready<Result<Self, Refusal>>;

    fn from_request(request: &HttpRequest, _: &mut Payload) -> Self::Future {
        let extract = || {
            let context = Context::of(request)?;
            let has_store = Idempotency::of(request)
                .and_then(|it| transaction::check_store(&it.settings.engine));
            context.takes_transaction.set(has_store.is_ok());
            let has_connection = context.no_connection.take().map_or(Ok(()), Err);
            has_store.and(has_connection).inspect_err(|_| context.never_ran.set(true))?;
            Ok(Attempt { context }.transaction())
        };
        ready(extract().map_err(|refusal| Idempotency::for_extractor(refusal, request)))
    }
}

/// Which of a filter's routes take a `Transaction`. A filter runs before the extractors, and
/// this one cannot wait for a connection, so the filter learns from each route's first request.
#[derive(Default)]
pub(crate) struct Habits(RefCell<HashMap<CompactString, bool>>);

impl Habits {
    /// Sets a connection aside for `call`, on a `route` that holds and may need one.
    pub async fn around<B>(
        &self,
        route: Option<CompactString>,
        attempt: &idempotent_core::Attempt,
        context: &Context,
        call: impl Future<Output = Result<ServiceResponse<B>, Error>>,
    ) -> Result<ServiceResponse<B>, Error> {
        let known = route.as_ref().map_or(Some(false), |route| self.0.borrow().get(route).copied());
        if known != Some(false) {
            let failure = Box::pin(transaction::reserve(attempt)).await.err();
            let is_busy = |refusal: &idempotent_core::Refusal| {
                refusal.code() == RefusalCode::StoreUnavailable
            };
            context.no_connection.set(failure.filter(is_busy));
        }
        let mut call = pin!(call);
        let answer = poll_fn(|cx| {
            let poll = call.as_mut().poll(cx);
            // The extractors have had their turn, and the handler may need the pool itself.
            if known.is_none() && !context.takes_transaction.get() {
                transaction::release(attempt);
            }
            poll
        });
        let answer = answer.await;
        let (takes, has_run) = (
            context.takes_transaction.get(),
            answer.as_ref().is_ok_and(|it| it.status().is_success()),
        );
        if let Some(route) = route.filter(|_| known != Some(takes) && (takes || has_run)) {
            self.0.borrow_mut().insert(route, takes);
        }
        answer
    }
}
