//! No attempt has a transaction.

use crate::{
    records::{Records, write::Write},
    store::{Purpose, StoreError},
};

#[derive(Default)]
pub(crate) struct Slot {}

impl Slot {
    pub fn has_begun(&self) -> bool {
        false
    }

    pub fn roll_back(&self) {}

    pub async fn renew(&self, records: &Records, write: &Write) -> Result<bool, StoreError> {
        write.send(records, Purpose::Renewal).await
    }
}
