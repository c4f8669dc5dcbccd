//! The engine's calls to its store, each measured and held to the time limit.

use std::time::Duration;

use super::Engine;
use crate::{
    store::{Record, RecordId, Revision, Store, StoreError, Stored, within},
    telemetry,
};

impl Engine {
    pub(super) fn store(&self) -> &dyn Store {
        &*self.shared.store
    }

    pub(super) async fn call<T>(
        &self,
        name: &'static str,
        call: impl Future<Output = Result<T, StoreError>>,
    ) -> Result<T, StoreError> {
        measured(name, within(self.store_timeout, call)).await
    }

    pub(super) async fn get(&self, id: &RecordId) -> Result<Option<Stored>, StoreError> {
        self.call("get", self.store().get(id)).await
    }

    /// Every request makes this call, so Redis is spared a timer and a boxed future for each.
    pub(super) async fn insert(
        &self,
        id: &RecordId,
        record: &Record,
        keep: Duration,
    ) -> Result<Option<Stored>, StoreError> {
        let Some(store) = &self.shared.redis else {
            return self.call("insert", self.store().insert(id, record, keep)).await;
        };
        measured("insert", store.insert_within(self.store_timeout, id, record, keep)).await
    }

    /// As for [`insert`](Self::insert).
    pub(super) async fn replace(
        &self,
        id: &RecordId,
        expected: Revision,
        record: &Record,
        keep: Duration,
    ) -> Result<bool, StoreError> {
        let Some(store) = &self.shared.redis else {
            return self.call("replace", self.store().replace(id, expected, record, keep)).await;
        };
        let swap = store.replace_within(self.store_timeout, id, expected, record, keep);
        measured("replace", swap).await
    }

    pub(super) async fn delete(
        &self,
        id: &RecordId,
        expected: Option<Revision>,
    ) -> Result<bool, StoreError> {
        self.call("delete", self.store().delete(id, expected)).await
    }
}

async fn measured<T>(
    name: &'static str,
    call: impl Future<Output = Result<T, StoreError>>,
) -> Result<T, StoreError> {
    let stop_timer = telemetry::time_store_call(name);
    let result = call.await;
    stop_timer(result.is_ok());
    result
}
