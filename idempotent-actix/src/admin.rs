//! The calls for support staff and reconcilers.

use actix_web::HttpResponse;
use futures::{Stream, TryStreamExt};
use idempotent_core::{__private::Response, Erasure, Event, KeyStatus, Lookup, Unfinished};
use serde::{Serialize, de::DeserializeOwned};

use crate::{
    http::{refusal::Refusal, response},
    idempotency::Idempotency,
    options::Options,
};

impl Idempotency {
    /// Looks a key up. `None` if it was never used, was freed, or has expired.
    ///
    /// # Errors
    /// If the lookup is invalid, or the store fails.
    pub async fn status(&self, lookup: &Lookup) -> Result<Option<KeyStatus>, Refusal> {
        Ok(self.0.engine.status(lookup).await?)
    }

    /// Reads a job's stored result, or a route's JSON body, and runs nothing. `None` until there
    /// is one. It checks no credentials, so give the lookup the caller who is asking.
    ///
    /// # Errors
    /// `response-unavailable` if it was not kept; `record-unreadable` if it is not a `T`;
    /// otherwise if the lookup is invalid or the store fails.
    pub async fn result<T>(&self, lookup: &Lookup) -> Result<Option<T>, Refusal>
    where
        T: Serialize + DeserializeOwned,
    {
        Ok(self.0.engine.result(lookup).await?)
    }

    /// What [`Attempt::derived_key`](crate::Attempt::derived_key) gave this key for `label`.
    /// `None` if there is no record, or it is a finished one that was looked up by name.
    ///
    /// # Errors
    /// If the lookup is invalid, or the store fails.
    pub async fn derived_key(
        &self,
        lookup: &Lookup,
        label: &str,
    ) -> Result<Option<String>, Refusal> {
        Ok(self.0.engine.derived_key(lookup, label).await?)
    }

    /// All work that is running or has an unknown outcome, and tasks that wait, in no order. It
    /// walks the whole store.
    ///
    /// A store that cannot list gives `not-configured`. An unreadable record is listed by its
    /// name if its state can still be told, and is otherwise logged and skipped.
    pub fn unfinished(&self) -> impl Stream<Item = Result<Unfinished, Refusal>> + Send + '_ {
        self.0.engine.unfinished().err_into()
    }

    /// What [needs a person](Unfinished::is_held), in no order. It reads the index.
    ///
    /// The first call on a store also walks it once. A store that has no index is walked each time.
    pub fn held(&self) -> impl Stream<Item = Result<Unfinished, Refusal>> + Send + '_ {
        self.0.engine.held().err_into()
    }

    /// The entry that [`unfinished`](Self::unfinished) has for one key, if it has one.
    ///
    /// # Errors
    /// If the lookup is invalid, or the store fails.
    pub async fn find_unfinished(&self, lookup: &Lookup) -> Result<Option<Unfinished>, Refusal> {
        Ok(self.0.engine.find_unfinished(lookup).await?)
    }

    /// How many entries [`held`](Self::held) has.
    ///
    /// # Errors
    /// If the store fails or cannot list.
    pub async fn count_held(&self) -> Result<u64, Refusal> {
        Ok(self.0.engine.count_held().await?)
    }

    /// Gives a key whose outcome is unknown the response that retries will get from now on. For a
    /// job or a task, its body is the result as JSON. Returns false, and changes nothing, if the key is in
    /// any other settled state.
    ///
    /// # Errors
    /// `in-progress` while a handler runs; otherwise if the lookup is invalid, the response is
    /// too large to store or is not of the job's or the task's type, or the store fails.
    pub async fn resolve(&self, lookup: &Lookup, response: HttpResponse) -> Result<bool, Refusal> {
        Ok(self.0.engine.resolve_with(lookup, self.to_stored(response).await?).await?)
    }

    pub(crate) async fn to_stored(&self, response: HttpResponse) -> Result<Response, Refusal> {
        let (_, stored) =
            response::collect(response, self.0.options.keeping(&Options::UNSET)).await;
        if stored.body().is_err() || stored.status() < 200 {
            let fix = "resolve a key with a whole response that fits the limit";
            return Err(idempotent_core::Refusal::not_configured(fix).into());
        }
        Ok(stored)
    }

    /// Frees a key whose outcome is unknown, so that the next retry runs, after its saved steps.
    /// A task gets new attempts.
    /// Returns false, and changes nothing, if the key is in any other settled state.
    ///
    /// # Errors
    /// `in-progress` while a handler runs; otherwise if the lookup is invalid or the store fails.
    pub async fn release(&self, lookup: &Lookup) -> Result<bool, Refusal> {
        Ok(self.0.engine.release(lookup).await?)
    }

    /// Deletes a key's record, and its business key's, so that the next request runs. It also
    /// deletes a record that is unreadable, unless that may be running. Returns whether there
    /// was one.
    ///
    /// # Errors
    /// `in-progress` while a handler runs; otherwise if the lookup is invalid or the store fails.
    pub async fn forget(&self, lookup: &Lookup) -> Result<bool, Refusal> {
        Ok(self.0.engine.forget(lookup).await?)
    }

    /// Removes one caller's stored results, and those of the steps of work that was given up. Their
    /// keys stay protected: a repeat gets `response-unavailable`. It walks the whole store.
    ///
    /// `caller` is the value that the work's `caller` gives. `7` and `"7"` differ.
    ///
    /// # Errors
    /// If the caller is empty, or the store fails before anything is erased. A later failure is in
    /// the [`Erasure`], with how far it got.
    pub async fn erase(&self, caller: impl Serialize) -> Result<Erasure, Refusal> {
        Ok(self.0.engine.erase(caller).await?)
    }

    /// As [`erase`](Self::erase), and gives only the count. It does not tell of work that is left.
    ///
    /// # Errors
    /// If the caller is empty, the store fails or cannot list, or a record that may be the caller's
    /// is unreadable. Calling it again is safe.
    pub async fn erase_caller(&self, caller: impl Serialize) -> Result<u64, Refusal> {
        Ok(self.0.engine.erase_caller(caller).await?)
    }

    /// A clone whose `resolve`, `release`, `forget` and erasures are in the history under this name
    /// and reason. At most 500 bytes of each are kept.
    pub fn acting_as(&self, who: &str, why: &str) -> Self {
        let mut acting = self.clone();
        acting.settings_mut().engine = self.0.engine.acting_as(who, why);
        acting
    }

    /// What was resolved, released, forgotten or erased in the last 30 days, the newest first. A store
    /// that has no index gives `not-configured`.
    pub fn history(&self) -> impl Stream<Item = Result<Event, Refusal>> + Send + '_ {
        self.0.engine.history().err_into()
    }
}
