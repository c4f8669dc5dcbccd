//! Sending a signal to a task, which may be waiting for it, running, or not yet submitted.

use super::kind::Kind;
use crate::{
    Refusal,
    engine::steps::MAX_NAME_BYTES,
    records::signals::{Mail, Mailbox, may_take},
    request::{Request, fingerprint::Fingerprint, key::Key, value::Caller},
    store::Stored,
};

/// What became of a signal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sent {
    /// The task has it, or gets it when it asks. For a repeat, that goes for the first under its name.
    Accepted,
    /// The wait has reached its limit, or the task has ended without it. It will never get it.
    TooLate,
}

/// `None` while the task may still take a signal of this name.
fn outcome(task: Option<&Stored>, name: &str) -> Option<Sent> {
    let task = &task?.record;
    if task.signals.iter().any(|taken| taken == name) {
        Some(Sent::Accepted)
    } else {
        (!may_take(task, name) && !task.is_vacant()).then_some(Sent::TooLate)
    }
}

pub(super) async fn to(
    kind: &Kind,
    (caller, key): (Caller, Key),
    name: &str,
    json: Vec<u8>,
) -> Result<Sent, Refusal> {
    let records = &kind.core.records;
    kind.policy.validate()?;
    if name.len() > MAX_NAME_BYTES {
        return Err(Refusal::not_configured("a signal's name may have at most 128 bytes"));
    }
    let fingerprint = Fingerprint::of_value(&name)?;
    let request = Request::new(kind.name.clone(), caller, key, fingerprint);
    let task = request.identify(&records.prefix).key;
    kind.announce().await?;
    let mailbox = Mailbox::of(records, &task.id, name)?;
    if let Some(sent) = outcome(records.get(&task.id).await?.as_ref(), name) {
        // An earlier value may be left. Its sender now refunds, so no later task must get it.
        if sent == Sent::TooLate {
            mailbox.empty().await?;
        }
        return Ok(sent);
    }
    let mail = mailbox.send(&task, json, kind.policy.ttl).await?;
    records.check_open().await?;
    // The wait may have ended, and its mailbox been emptied, since the first look.
    let found = records.get(&task.id).await?;
    if let Some(sent) = outcome(found.as_ref(), name) {
        let _ = mailbox.empty().await;
        return Ok(sent);
    }
    if let Mail::Closed = mail {
        return Ok(Sent::TooLate);
    }
    if found.is_some() {
        mailbox.ring().await?;
        kind.signals.bell.notify_one();
    }
    Ok(Sent::Accepted)
}
