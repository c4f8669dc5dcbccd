//! One call to a store, with all that the engine can say about it.

use std::{fmt, sync::Arc, time::Duration};

use tokio::time::Instant;

use super::{
    Record, RecordId, Revision, Store, StoreError, Stored,
    index::{Filing, Indexed, Op},
};

/// A call to one of a [`Store`](super::Store)'s four methods on a record, with its deadline, its
/// purpose and the record last written. A store that wraps another passes it on as it is.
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
}

/// A record comes with the time for which to keep it.
#[derive(Clone, Copy)]
pub(crate) enum Action<'a> {
    Get,
    Insert(&'a Record, Duration),
    Replace(Revision, &'a Record, Duration),
    Delete(Option<Revision>),
    /// The call's id has only the prefix.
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
    pub(crate) fn new(
        id: &'a RecordId,
        action: Action<'a>,
        purpose: Purpose,
        terms: Terms,
    ) -> Self {
        let deadline = Instant::now() + terms.limit;
        Self { id, action, purpose, terms, deadline, written: None, filing: None }
    }

    /// For one of the four methods called by itself, as by a wrapper that does not pass calls on.
    /// Whoever calls it has a time limit of their own.
    pub(crate) fn plain(id: &'a RecordId, action: Action<'a>) -> Self {
        let purpose = match action.record() {
            Some((new, keep)) if new.is_running() && keep > new.retention => {
                if new.revision.sequence == 0 { Purpose::Claim } else { Purpose::Renewal }
            }
            _ if matches!(action, Action::Get) => Purpose::Other,
            _ => Purpose::Save,
        };
        Self::new(id, action, purpose, Terms { limit: Duration::from_secs(60), ..Terms::DEFAULT })
    }

    /// Makes it through the four methods of a store that has no index.
    pub(crate) async fn by_methods(
        self,
        store: &(impl Store + ?Sized),
    ) -> Result<Reply, StoreError> {
        let id = self.id;
        Ok(match self.action {
            Action::Get => store.get(id).await?.into(),
            Action::Insert(record, keep) => store.insert(id, record, keep).await?.into(),
            Action::Replace(expected, record, keep) => {
                store.replace(id, expected, record, keep).await?.into()
            }
            Action::Delete(expected) => store.delete(id, expected).await?.into(),
            Action::Index(_) => Reply::default(),
        })
    }

    /// If it is about the index: a function that makes it on a memory store, for a simulated
    /// network that delivers calls late or twice.
    #[doc(hidden)]
    pub fn for_later(&self) -> Option<impl Fn(&crate::MemoryStore) -> Reply + Send + Sync + use<>> {
        let Action::Index(op) = self.action else { return None };
        let (id, op) = (self.id.clone(), op.clone());
        Some(move |store: &crate::MemoryStore| store.index(id.prefix(), &op).into())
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
    pub fn record(self) -> Option<(&'a Record, Duration)> {
        match self {
            Self::Insert(record, keep) | Self::Replace(_, record, keep) => Some((record, keep)),
            Self::Get | Self::Delete(_) | Self::Index(_) => None,
        }
    }

    pub fn name(self) -> &'static str {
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

impl From<Option<Stored>> for Reply {
    fn from(found: Option<Stored>) -> Self {
        Self { found, ..Self::default() }
    }
}

impl From<bool> for Reply {
    fn from(changed: bool) -> Self {
        Self { changed, ..Self::default() }
    }
}

impl From<Indexed> for Reply {
    fn from(indexed: Indexed) -> Self {
        Self { indexed: Some(Box::new(indexed)), ..Self::default() }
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

/// The four methods on a record, for a store that has its own [`call`](super::Store::call). They
/// are written as `async_trait` would expand them, since it cannot see into a macro.
macro_rules! plain_calls {
    () => {
        $crate::store::plain_calls! {
            get<>() -> Option<$crate::store::Stored>, found: Get;
            insert<'r>(record: &'r $crate::store::Record, keep: std::time::Duration)
                -> Option<$crate::store::Stored>, found: Insert(record, keep);
            replace<'r>(expected: $crate::store::Revision, record: &'r $crate::store::Record, keep: std::time::Duration)
                -> bool, changed: Replace(expected, record, keep);
            delete<>(expected: Option<$crate::store::Revision>) -> bool, changed: Delete(expected);
        }
    };
    ($($name:ident<$($life:lifetime)?>($($argument:ident: $kind:ty),*) -> $output:ty, $field:ident: $action:ident$(($($part:ident),*))?;)*) => {$(
        fn $name<'s, 'i, $($life,)? 'f>(
            &'s self,
            id: &'i $crate::store::RecordId,
            $($argument: $kind),*
        ) -> futures::future::BoxFuture<'f, Result<$output, $crate::store::StoreError>>
        where
            's: 'f, 'i: 'f, $($life: 'f,)? Self: 'f,
        {
            let call = $crate::store::Call::plain(id, $crate::store::Action::$action$(($($part),*))?);
            Box::pin(async move { Ok(self.call(call).await?.$field) })
        }
    )*};
}

pub(crate) use plain_calls;
