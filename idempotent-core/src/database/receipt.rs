//! A receipt's id, and its text: a finished record, encrypted as any other, in base64.

use std::time::{Duration, SystemTime};

use base64::{Engine as _, engine::general_purpose::STANDARD};

use crate::{
    record::{Record, Revision, State, new_token, results},
    records::Records,
    request::{Target, name::Hash},
    store::{RecordId, StoreError, Stored},
};

/// Names one step of one piece of work.
pub(crate) struct ReceiptId {
    /// 80 hex digits: 16 for the prefix, 32 for the work's record, and 32 for the step.
    pub text: String,
    /// What its encryption is bound to.
    step: RecordId,
}

impl ReceiptId {
    pub fn new(work: &Target, step: &str) -> Self {
        let prefix = work.id.prefix();
        let step: Hash = work.secret.keyed(&[b"T", step.as_bytes()].concat());
        let [record_digits, step_digits] = [work.id.hash(), step].map(u128::from_be_bytes);
        let text = format!("{}{record_digits:032x}{step_digits:032x}", start_of(prefix));
        Self { text, step: RecordId::from_hash(prefix, step) }
    }

    /// The receipt of a step of `work` that gave this JSON. No two are the same.
    pub fn write(
        &self,
        records: &Records,
        work: &Target,
        json: Vec<u8>,
    ) -> Result<String, StoreError> {
        let revision = Revision { token: new_token(SystemTime::now()), sequence: 0 };
        let state = State::Finished(results::response(json));
        let record =
            Record { marks: work.marks, ..Record::new(revision, Some(work.checks), state) };
        let sealed = records.seal(&self.step, &record)?;
        Ok(STANDARD.encode(sealed.as_deref().unwrap_or(&record).to_bytes()))
    }

    pub fn read(&self, records: &Records, receipt: &str) -> Result<Box<Record>, StoreError> {
        let bytes = STANDARD.decode(receipt).map_err(StoreError::unreadable)?;
        let mut found = Stored::decode(bytes, Duration::MAX)?;
        records.open(&self.step, &mut found)?;
        Ok(found.record)
    }
}

/// How the ids of all receipts under this prefix start.
pub(super) fn start_of(prefix: &str) -> String {
    blake3::hash(prefix.as_bytes()).to_hex()[..16].to_owned()
}

/// The record of the work that a receipt belongs to.
pub(super) fn record_of(prefix: &str, id: &str) -> Option<RecordId> {
    let hash = u128::from_str_radix(id.get(16..48)?, 16).ok()?;
    Some(RecordId::from_hash(prefix, hash.to_be_bytes()))
}
