//! Every decision on a request's path. Nothing here reads a clock or calls a store.
//!
//! In the order of a request: [`on_found`] judges the record that is there, [`claim`] is what
//! replaces it, [`on_claimed`] says what the claims allow, and [`on_ending`] and [`next`] say what
//! the work's result does to the record.

pub(crate) mod task;
#[cfg(test)]
mod tests;

use std::time::Duration;

use crate::{
    Disposition, RefusalCode,
    policy::{DAY, FOR_PARENT, Policy},
    record::{
        Assignment, BusinessRecord, Holder, Origin, Record, Response, Revision, State, Step,
        names_as_shown,
    },
    request::{Identity, Target},
    store::Stored,
};

/// What a request does about the record that it finds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Verdict {
    Replay,
    Wait,
    Refuse(RefusalCode),
    /// Its owner would have run it again, but this request holds. Mark it, then refuse.
    MarkHeld,
    TakeOver,
}

/// `holds` is whether this request holds unknown outcomes. `is_rival` says whether the handler with
/// a mark serves the operation beside this one, since guards can put several on one route.
pub(crate) fn on_found(
    target: &Target,
    policy: &Policy,
    holds: bool,
    found: &Stored,
    is_rival: impl Fn([u8; 6]) -> bool,
) -> Verdict {
    let record = &found.record;
    if record.task.is_some() || other_handler(target, record).is_some_and(is_rival) {
        return Verdict::Refuse(other_work(target));
    }
    if let Some(code) = mismatch(target, record).filter(|_| binds(target, record)) {
        return Verdict::Refuse(code);
    }
    // `recover` can settle an unknown outcome, and so can the business record.
    let can_ask = policy.recovers || target.business_key.is_some();
    match record.state {
        State::Finished(_) => Verdict::Replay,
        _ if found.is_live() => Verdict::Wait,
        State::Released => Verdict::TakeOver,
        // From here on, its lease has lapsed or its outcome is unknown.
        _ if can_ask => Verdict::TakeOver,
        _ if record.hold => Verdict::Refuse(RefusalCode::OutcomeUnknown),
        _ if holds => Verdict::MarkHeld,
        _ => Verdict::TakeOver,
    }
}

/// Why a record is not this request's, if it is not.
pub(crate) fn mismatch(target: &Target, record: &Record) -> Option<RefusalCode> {
    let (checks, own, found) = (record.checks?, target.marks, record.marks);
    let is_other_login = checks.credentials != target.checks.credentials;
    let is_other_caller = own.credentials.differ_from(found.credentials).unwrap_or(is_other_login);
    // Routes that share an operation may have other parameters, which cannot be compared.
    let is_other_path = own.parameters.zip(found.parameters);
    let is_other_path =
        is_other_path.is_some_and(|(own, found)| own[..2] == found[..2] && own != found);
    if is_other_caller {
        return Some(RefusalCode::CallerMismatch);
    }
    (is_other_path || checks.fingerprint != target.checks.fingerprint).then(|| other_work(target))
}

/// Whether the record bears on this request. One that was given up with nothing done keeps its
/// failed steps for its own retries, and is free for any other request.
fn binds(target: &Target, record: &Record) -> bool {
    let did_nothing = record.state == State::Released
        && record.task.is_none()
        && !record.follows_unknown
        && record.finished_steps().next().is_none();
    !(record.is_vacant() || did_nothing && mismatch(target, record).is_some())
}

fn other_work(target: &Target) -> RefusalCode {
    if target.is_business() {
        RefusalCode::BusinessKeyConflict
    } else {
        RefusalCode::RequestMismatch
    }
}

/// The mark of the record's handler, if that is not the request's. Its first half is the handler,
/// and its second the headers, which must differ too for a guard to have chosen.
fn other_handler(target: &Target, record: &Record) -> Option<[u8; 6]> {
    let (own, other) =
        target.marks.handler.zip(record.marks.handler).filter(|_| !record.is_vacant())?;
    (own[..3] != other[..3] && own[3..] != other[3..]).then_some(other)
}

/// What differs from one claim to the next.
#[derive(Clone, Copy)]
pub(crate) struct Bid {
    pub token: u64,
    pub unix_millis: u64,
    pub holds: bool,
}

/// The running record that claims `target`, in the place of `previous`.
#[inline]
pub(crate) fn claim(
    identity: &Identity,
    target: &Target,
    policy: &Policy,
    bid: Bid,
    previous: Option<&Stored>,
) -> Record {
    let Target { checks, marks, business_key, .. } = target;
    let revision = Revision { token: bid.token, sequence: 0 };
    let mut record = Record::new(revision, Some(*checks), State::Running);
    let mut started = bid.unix_millis;
    record.hold = bid.holds;
    if let Some(previous) = previous.filter(|it| binds(target, &it.record)) {
        let (old, is_unknown) = (&previous.record, previous.is_unknown());
        let is_in_doubt = is_unknown && !defers_to_business(target, policy, previous);
        // Derived keys rest on the first attempt's login, even if a retry may bring another.
        record.checks = old.checks.or(record.checks);
        record.attempt = old.attempt.saturating_add(1);
        record.steps.clone_from(&old.steps);
        record.later = old.lasting_fields();
        record.signals.clone_from(&old.signals);
        (record.task, record.parent) = (task::claimed(previous, policy), old.parent);
        record.follows_unknown = old.follows_unknown || is_in_doubt;
        record.hold |= is_unknown && old.hold;
        started = old.origin.as_ref().map_or(started, |origin| origin.started);
    } else if let Some(freed) = previous.filter(|it| is_trace_of(target, &it.record)) {
        if is_same_declared_caller(target, &freed.record) {
            record.checks = freed.record.checks;
        }
        started = freed.record.origin.as_ref().map_or(started, |origin| origin.started);
    }
    record.business_key.clone_from(business_key);
    (record.marks, record.recovers) = (*marks, policy.recovers);
    record.note.clone_from(&identity.note);
    retain(&mut record, target, policy);
    record.origin = Some(origin(identity, target, &record, started));
    record
}

/// Whether a freed key's record was left for this request's retry: to say when its work began, or
/// which login its derived keys rest on.
pub(crate) fn is_trace_of(target: &Target, record: &Record) -> bool {
    record.state == State::Released
        && mismatch(target, record).is_none()
        && (record.origin.is_some() || is_same_declared_caller(target, record))
}

/// Such a caller's token may change between tries, while their derived keys must not.
fn is_same_declared_caller(target: &Target, record: &Record) -> bool {
    let declared = target.marks.credentials.declared;
    declared.is_some() && declared == record.marks.credentials.declared
}

/// Sets how long an unfinished record is kept once its lease is over.
pub(crate) fn retain(record: &mut Record, target: &Target, policy: &Policy) {
    let ttl = ttl(target, policy);
    (record.retention, record.settled_for) = match record.state {
        _ if !record.hold && record.task.is_none() => (ttl, None),
        State::Released if record.task.is_none() => (ttl.max(DAY), None),
        _ => (ttl.max(policy.max_hold), Some(ttl.max(DAY))),
    };
}

/// Whether the business record alone can say what became of this unfinished attempt.
///
/// That record is claimed before any work runs, so its absence proves that none ran, unless it
/// has had time to finish and expire.
fn defers_to_business(target: &Target, policy: &Policy, previous: &Stored) -> bool {
    let age = (previous.record.retention + policy.lease).saturating_sub(previous.expires_in());
    target.business_key.is_some()
        && target.business_key == previous.record.business_key
        && age < policy.business_ttl() / 2
}

/// Only a task, or a record that may have to wait for a person, says whose it is.
pub(crate) fn origin(
    identity: &Identity,
    target: &Target,
    record: &Record,
    started: u64,
) -> Origin {
    let (id, holds) = (&identity.key.id, record.hold || record.task.is_some());
    let checks = record.checks.filter(|_| target.business_key.is_none());
    let holder = holds.then(|| Holder {
        caller: id.caller_json().into(),
        key: id.key().unwrap_or_default().into(),
        checks: checks.unwrap_or(identity.authority().checks),
    });
    let business = identity.business.as_ref().map(|business| match holds {
        true => Box::new(BusinessRecord::Known(business.secret)),
        false => Box::new(BusinessRecord::Named(business.id.hash())),
    });
    let (operation, holder) = (id.operation().into(), holder.map(Box::new));
    Origin { operation, started, business, holder }
}

/// `found`, as a held record. Its revision stays, so that its owner's late save still lands.
pub(crate) fn held(identity: &Identity, target: &Target, policy: &Policy, found: Record) -> Record {
    let mut held = Record { hold: true, note: identity.note.clone(), ..found };
    retain(&mut held, target, policy);
    held.origin = held.origin.as_ref().map(|old| origin(identity, target, &held, old.started));
    held
}

/// What a request may do once it has claimed its records.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Start {
    Run,
    Recover,
    /// The key's own record is held, and the business record cannot speak for it.
    Refuse,
}

/// A claim is in doubt if it replaced an attempt that may have done the work.
pub(crate) fn on_claimed(policy: &Policy, key: Doubt, business: Option<Doubt>) -> Start {
    match (key, business) {
        (Doubt::None, None | Some(Doubt::None)) => Start::Run,
        _ if policy.recovers => Start::Recover,
        (Doubt::Held, Some(_)) => Start::Refuse,
        // `on_found` has refused any other held record.
        _ => Start::Run,
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Doubt {
    None,
    MayRerun,
    Held,
}

pub(crate) fn doubt(claim: &Record, previous: Option<&Stored>) -> Doubt {
    match claim.follows_unknown && previous.is_some_and(Stored::is_unknown) {
        false => Doubt::None,
        true if claim.hold => Doubt::Held,
        true => Doubt::MayRerun,
    }
}

/// How the work ended.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ending {
    /// A 2xx, a 3xx other than 307 and 308, or a job's `Ok`.
    Succeeded,
    /// A 4xx: it says that nothing was done, or that it was undone.
    Declined,
    /// A 307, 308, 408, 425 or 429: it asks for the same request again.
    Deferred,
    /// A 5xx.
    Failed,
    /// A job's `Err`, which cannot be stored.
    Errored,
    /// A step or the transaction was refused, and the work passed that on.
    Interrupted,
    /// Something turned the request away before the work began.
    NeverRan,
    /// A 1xx: the connection went on in another protocol.
    Upgraded,
    /// It panicked, or was dropped.
    Vanished,
    /// A task has left its server to wait, or was told to retry later.
    Paused,
}

/// What an ending does to the key.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Fate {
    /// Retries get the result.
    Store,
    /// Nothing was done, so the next retry runs.
    Free,
    /// Nobody knows, so `on_unknown` decides.
    Unknown,
    /// Nobody knows, and the key must not run again.
    Hold,
}

impl From<Fate> for Disposition {
    fn from(fate: Fate) -> Self {
        match fate {
            Fate::Store => Self::Store,
            Fate::Free => Self::Free,
            Fate::Unknown | Fate::Hold => Self::Hold,
        }
    }
}

/// What an attempt's steps say about its work.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Trail {
    #[default]
    Empty,
    /// It got past a saved step, whose effect the work may since have undone.
    Saved,
    /// A step was dropped in flight, the work stopped short of an earlier attempt's branch, or it
    /// never began and so cannot lift an earlier attempt's doubt.
    InDoubt,
}

/// `overruled` is what the work passed to `Attempt::overrule`.
pub(crate) fn on_ending(
    ending: Ending,
    overruled: Option<Disposition>,
    trail: Trail,
    policy: &Policy,
) -> Fate {
    use Ending::*;
    match (ending, overruled) {
        (Upgraded, _) => Fate::Free,
        (_, Some(Disposition::Hold)) | (Errored, Some(Disposition::Store)) => Fate::Hold,
        (Vanished, _) => Fate::Unknown,
        (Paused, _) => Fate::Free,
        (_, Some(Disposition::Store)) | (Succeeded, None) => Fate::Store,
        _ if trail == Trail::InDoubt => Fate::Unknown,
        (_, Some(Disposition::Free)) | (NeverRan, None) => Fate::Free,
        (Declined, None) if trail == Trail::Saved => Fate::Store,
        (Declined | Deferred | Failed, None) if policy.remembers_errors => Fate::Store,
        (Declined | Deferred, None) => Fate::Free,
        (Failed | Errored | Interrupted, None) => Fate::Unknown,
    }
}

/// The state that a fate leaves, with `result` if it is stored. `None` deletes the record.
pub(crate) fn state_after(
    fate: Fate,
    result: Option<Response>,
    draft: &mut Draft,
    policy: &Policy,
) -> Option<State> {
    let tries = draft.task.as_ref().map(|it| draft.number.saturating_sub(it.earlier_attempts));
    let is_last = tries.is_some_and(|tries| tries >= policy.attempts);
    draft.hold |= fate == Fate::Hold || is_last;
    match (fate, result) {
        (Fate::Store, Some(result)) => Some(State::Finished(result)),
        (Fate::Free, _) if !is_last => {
            let is_kept = match draft.remains {
                Remains::IfStepsAreSaved => !draft.steps.is_empty(),
                Remains::Always => true,
                Remains::Never => false,
            };
            (is_kept || tries.is_some()).then_some(State::Released)
        }
        _ => Some(State::Unknown),
    }
}

/// Whether a record stays when its key is freed.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Remains {
    #[default]
    IfStepsAreSaved,
    /// Its retry needs it, as [`is_trace_of`] says.
    Always,
    /// The key has turned out to be another's, whom it must not keep out.
    Never,
}

/// What the next write of an attempt will say, in each of its records.
#[derive(Default)]
pub(crate) struct Draft {
    pub number: u32,
    pub hold: bool,
    pub follows_unknown: bool,
    pub remains: Remains,
    /// The sequence number of the latest write.
    pub sequence: u32,
    pub steps: Vec<Step>,
    pub task: Option<Box<Assignment>>,
    /// The steps that are signals.
    pub signals: Vec<String>,
    /// The steps that this attempt at a task is the first to put in doubt.
    pub opened: Vec<String>,
    /// How long a task pauses after this attempt, in the place of the delay after a failure.
    pub pause: Option<Duration>,
}

/// The record that follows `claim`, but for its sequence number. It holds everything saved so far,
/// so a later write makes up for one that was lost.
#[inline]
pub(crate) fn next(
    identity: &Identity,
    target: &Target,
    policy: &Policy,
    (claim, draft): (&Record, &Draft),
    state: State,
) -> Record {
    let mut record = claim.successor(claim.revision, state);
    record.attempt = draft.number;
    if record.response().is_none() {
        record.hold = draft.hold;
        record.follows_unknown = draft.follows_unknown;
        record.steps.clone_from(&draft.steps);
        record.task.clone_from(&draft.task);
        // A renewal, or the holding of a task, can come after its wait was put in the draft.
        if let Some(task) = record.task.as_mut().filter(|_| record.state != State::Released) {
            task.pauses.wait = None;
        }
        retain(&mut record, target, policy);
    } else if draft.task.is_some() {
        record.past_steps = names_as_shown(&draft.steps);
    }
    if matches!(record.state, State::Running | State::Unknown) || record.task.is_some() {
        (record.note, record.recovers) = (claim.note.clone(), claim.recovers);
        record.origin = claim.origin.as_ref().map(|old| match record.hold == claim.hold {
            true => old.clone(),
            false => origin(identity, target, &record, old.started),
        });
    } else if record.state == State::Released {
        record.origin = claim.origin.as_ref().map(Origin::of_freed_key);
    }
    record
}

/// How long the store keeps a record. What a running one has beyond its retention is its lease.
pub(crate) fn keep(record: &Record, target: &Target, policy: &Policy) -> Duration {
    match record.state {
        State::Finished(_) if record.is_kept_for_parent() => ttl(target, policy) + FOR_PARENT,
        State::Finished(_) => ttl(target, policy),
        State::Running => record.retention + policy.lease,
        State::Released | State::Unknown => record.retention + task::delay(record, target),
    }
}

pub(crate) fn ttl(target: &Target, policy: &Policy) -> Duration {
    if target.is_business() { policy.business_ttl() } else { policy.ttl }
}

/// A record that binds nobody, in the place of the claim with this token.
pub(crate) fn vacant(target: &Target, token: u64) -> Record {
    Record::new(Revision { token, sequence: 1 }, Some(target.checks), State::Released)
}
