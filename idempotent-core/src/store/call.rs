//! One call to a store, with all that the engine can say about it.

use std::{any::type_name, fmt, sync::Arc, time::Duration};

use tokio::time::Instant;

use super::{
    Record, RecordId, Revision, StoreError, Stored,
    index::{Filing, Indexed, Op},
};

/// What a [`Store`](super::Store) is asked to do. A store that wraps another passes it on as it is,
/// since it also tells the library's stores such things as its deadline, and that it is a renewal.
#[derive(Clone, Copy)]
pub struct Call<'a> {
    pub(crate) id: &'a RecordId,
    pub(crate) action: Action<'a>,
    pub(crate) purpose: Purpose,
    pub(crate) terms: Terms,
    /// When the engine stops waiting.
    pub(crate) deadline: Instant,
    /// What this attempt last wrote there, if it is known. It may since have changed.
    pub(crate) written: Option<&'a Arc<Record>>,
    /// A store may make it together with the write.
    pub(crate) filing: Option<&'a Filing>,
    /// The type whose provided `get`, `insert`, `replace` or `delete` made it. That type's provided
    /// `call` would hand it back, without end.
    pub(crate) made_by: Option<&'static str>,
}

/// What a [`Call`] asks for. A record comes with the time after which it expires.
#[derive(Clone, Copy, Debug)]
pub enum Action<'a> {
    /// Read the record. Answer with [`Reply::found`].
    Get,
    /// Write the record if there is none. Otherwise leave the one that is there and its expiry alone.
    /// Answer with that one in [`Reply::found`].
    Insert(&'a Record, Duration),
    /// Write the record if there is one whose revision this one [covers](Revision::covers). Answer
    /// with [`Reply::changed`].
    Replace(Revision, &'a Record, Duration),
    /// Delete the record if this covers its revision. With `None`, delete whatever is there, even if
    /// it is unreadable. Answer with [`Reply::changed`].
    Delete(Option<Revision>),
    /// Use the [index](super::index) of the prefix in the call's id. Answer with [`Reply::indexed`],
    /// or with [`Reply::no_index`].
    Index(&'a Op),
}

/// What a call is for, which decides what it may wait behind and what may refuse it.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Purpose {
    /// A first claim or a takeover. Work starts if it lands.
    Claim,
    /// A task's first record. It must outlast a failover and a restart.
    Submit,
    /// The same, from a running task, which cannot end without it.
    SubmitChild,
    /// A stored task's claim, or an entry that work rests on. It must outlast a failover.
    Accept,
    /// A ping's claim, on a key of its own.
    Probe,
    /// Keeps running work's lease, with its steps.
    Renewal,
    /// Records how work ended.
    Save,
    /// Records how a task's attempt ended. It must outlast a failover, since its entry then goes.
    Finish,
    /// Ends a claim under which no work has run.
    Undo,
    /// A record of the library's own, such as the notice that work is overdue.
    Own,
    /// What a move keeps in one store alone. It is never encrypted.
    Sign,
    /// A read, or a support call.
    Other,
}

/// The service's settings that bear on its store.
#[derive(Clone, Copy)]
pub(crate) struct Terms {
    /// How long one call may take.
    pub limit: Duration,
    pub allows_eviction: bool,
    pub allows_data_loss: bool,
    /// The ASP.NET layout refuses this.
    #[cfg_attr(not(feature = "aspnet"), allow(dead_code))]
    pub encrypts: bool,
}

/// What a [`Call`] gave.
#[derive(Debug, Default)]
pub struct Reply {
    /// The record that a get or an insert found.
    pub(crate) found: Option<Stored>,
    /// Whether a replace or a delete took place.
    pub(crate) changed: bool,
    /// Whether the write was taken, and the call's `filing` was made with it.
    pub(crate) is_filed: bool,
    /// `None` from a store that has no index.
    pub(crate) indexed: Option<Box<Indexed>>,
}

impl Terms {
    pub const DEFAULT: Self = Self {
        limit: Duration::from_secs(2),
        allows_eviction: false,
        allows_data_loss: false,
        encrypts: false,
    };
}

impl<'a> Call<'a> {
    /// A call that the engine did not make. Whoever makes it has a time limit of their own.
    pub fn new(id: &'a RecordId, action: Action<'a>) -> Self {
        let purpose = match action.record() {
            Some((new, keep)) if new.is_running() && keep > new.retention => {
                if new.revision.sequence == 0 { Purpose::Claim } else { Purpose::Renewal }
            }
            _ if matches!(action, Action::Get | Action::Index(_)) => Purpose::Other,
            _ => Purpose::Save,
        };
        let terms = Terms { limit: Duration::from_secs(60), ..Terms::DEFAULT };
        Self::on_terms(id, action, purpose, terms)
    }

    pub(crate) fn on_terms(
        id: &'a RecordId,
        action: Action<'a>,
        purpose: Purpose,
        terms: Terms,
    ) -> Self {
        let deadline = Instant::now() + terms.limit;
        Self { id, action, purpose, terms, deadline, written: None, filing: None, made_by: None }
    }

    pub(super) fn made_by<S: ?Sized>(id: &'a RecordId, action: Action<'a>) -> Self {
        Self { made_by: Some(type_name::<S>()), ..Self::new(id, action) }
    }

    /// What it asks for.
    pub fn action(&self) -> Action<'a> {
        self.action
    }

    /// The record that it is about.
    pub fn id(&self) -> &RecordId {
        self.id
    }

    /// Until when a store may keep it in a queue. A call that is refused unsent needs no undo.
    pub(crate) fn send_by(&self) -> Instant {
        self.deadline - self.terms.limit / 4
    }

    /// Whether a server that may evict must refuse it.
    pub(crate) fn needs_keeping(&self) -> bool {
        let starts_work = matches!(self.purpose, Purpose::Claim | Purpose::Accept | Purpose::Probe);
        (starts_work || self.purpose.is_submit()) && !self.terms.allows_eviction
    }

    /// Whether a server that a restart would empty must refuse it. A child is a part of work that
    /// was accepted, which must not fail because a replica is restarting.
    pub(crate) fn needs_durability(&self) -> bool {
        self.purpose == Purpose::Submit && !self.terms.allows_data_loss
    }

    /// Whether a server that is full should take it all the same. Accepted work must be able to end,
    /// since that is what frees its room.
    pub(crate) fn may_pass_memory_limit(&self) -> bool {
        match self.action {
            Action::Index(_) => true,
            Action::Replace(..) => self.purpose != Purpose::Claim,
            Action::Insert(..) => {
                self.purpose.is_of_running_work()
                    || matches!(self.purpose, Purpose::SubmitChild | Purpose::Own | Purpose::Sign)
            }
            Action::Get | Action::Delete(_) => false,
        }
    }
}

impl<'a> Action<'a> {
    /// What it writes.
    pub(crate) fn record(self) -> Option<(&'a Record, Duration)> {
        match self {
            Self::Insert(record, keep) | Self::Replace(_, record, keep) => Some((record, keep)),
            Self::Get | Self::Delete(_) | Self::Index(_) => None,
        }
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Get => "get",
            Self::Insert(..) => "insert",
            Self::Replace(..) => "replace",
            Self::Delete(_) => "delete",
            Self::Index(_) => "index",
        }
    }
}

impl Purpose {
    pub fn is_submit(self) -> bool {
        matches!(self, Self::Submit | Self::SubmitChild)
    }

    /// Running work never queues behind the rest.
    pub fn is_of_running_work(self) -> bool {
        matches!(self, Self::Renewal | Self::Save | Self::Finish)
    }
}

impl Reply {
    /// The record that a get or an insert found.
    pub fn found(found: Option<Stored>) -> Self {
        Self { found, ..Self::default() }
    }

    /// Whether a replace or a delete took place.
    pub fn changed(changed: bool) -> Self {
        Self { changed, ..Self::default() }
    }

    /// What the index gave.
    pub fn indexed(indexed: Indexed) -> Self {
        Self { indexed: Some(Box::new(indexed)), ..Self::default() }
    }

    /// From a store that keeps no index. It has no tasks, and is walked for its held keys.
    pub fn no_index() -> Self {
        Self::default()
    }
}

impl fmt::Debug for Call<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?}", self.action.name(), self.id)
    }
}

/// Fails a call that takes longer than `limit`.
pub(crate) async fn within<T>(
    limit: Duration,
    call: impl Future<Output = Result<T, StoreError>>,
) -> Result<T, StoreError> {
    tokio::time::timeout(limit, call).await.unwrap_or_else(|_| Err(StoreError::late(limit)))
}
