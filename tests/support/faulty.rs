//! A memory store with a hook before each call. It has only the methods that a store must have.

use std::{sync::Arc, time::Duration};

use futures::future::BoxFuture;
use idempotent_core::{
    store::{Record, RecordId, Revision, Store, StoreError, Stored, async_trait},
    testing::TestStore,
};
use parking_lot::Mutex;

/// Gets the call's name. An error fails the call before it is made.
type Hook =
    dyn Fn(&'static str, RecordId) -> BoxFuture<'static, Result<(), StoreError>> + Send + Sync;

#[derive(Clone, Default)]
pub struct Faulty {
    pub inner: TestStore,
    hook: Arc<Mutex<Option<Arc<Hook>>>>,
    calls: Arc<Mutex<Vec<&'static str>>>,
    most_bytes: Arc<Mutex<Option<usize>>>,
}

impl Faulty {
    pub fn before_each_call<F>(
        &self,
        hook: impl Fn(&'static str, RecordId) -> F + Send + Sync + 'static,
    ) where
        F: Future<Output = Result<(), StoreError>> + Send + 'static,
    {
        *self.hook.lock() = Some(Arc::new(move |call, id| Box::pin(hook(call, id))));
    }

    /// Fails each save of a finished record that is larger, as a slow link would.
    pub fn take_results_up_to(&self, bytes: usize) {
        *self.most_bytes.lock() = Some(bytes);
    }

    pub fn mend(&self) {
        self.hook.lock().take();
    }

    /// The calls since this was last asked.
    pub fn take_calls(&self) -> Vec<&'static str> {
        std::mem::take(&mut self.calls.lock())
    }

    async fn enter(&self, call: &'static str, id: &RecordId) -> Result<&TestStore, StoreError> {
        self.calls.lock().push(call);
        let hook = self.hook.lock().clone();
        if let Some(hook) = hook {
            hook(call, id.clone()).await?;
        }
        Ok(&self.inner)
    }
}

#[async_trait]
impl Store for Faulty {
    async fn get(&self, id: &RecordId) -> Result<Option<Stored>, StoreError> {
        self.enter("get", id).await?.get(id).await
    }

    async fn insert(
        &self,
        id: &RecordId,
        record: &Record,
        keep: Duration,
    ) -> Result<Option<Stored>, StoreError> {
        self.enter("insert", id).await?.insert(id, record, keep).await
    }

    async fn replace(
        &self,
        id: &RecordId,
        expected: Revision,
        record: &Record,
        keep: Duration,
    ) -> Result<bool, StoreError> {
        let (most, bytes) = (*self.most_bytes.lock(), || record.to_bytes());
        if most.is_some_and(|most| bytes()[13] == 3 && bytes().len() > most) {
            return Err(StoreError::unavailable("too slow"));
        }
        self.enter("replace", id).await?.replace(id, expected, record, keep).await
    }

    async fn delete(&self, id: &RecordId, expected: Option<Revision>) -> Result<bool, StoreError> {
        self.enter("delete", id).await?.delete(id, expected).await
    }

    async fn ping(&self) -> Result<(), StoreError> {
        self.inner.ping().await
    }
}
