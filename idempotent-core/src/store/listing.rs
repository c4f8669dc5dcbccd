//! A search through all of a store's records, which reads only how each begins.

use std::{fmt, time::Duration};

use futures::{StreamExt, TryStreamExt, stream};

use super::{error::StoreError, within};
use crate::{
    record::{Glimpse, HEAD_BYTES},
    request::{id::RecordId, name::Hash, source::caller_mark},
};

/// What [`Store::list`](super::Store::list) returns.
pub type Listed<'a> = stream::BoxStream<'a, Result<RecordId, StoreError>>;

/// Which records the engine is looking for.
pub struct Listing {
    pub(crate) prefix: String,
    /// The time limit of one call. A page has five times as long, being the work of a thousand.
    pub(crate) limit: Duration,
    pub(crate) wanted: Wanted,
}

#[derive(PartialEq)]
pub(crate) enum Wanted {
    /// Released ones too, since a task that waits is one.
    Unfinished,
    Finished,
    /// The records of these callers, in any state.
    Callers(Vec<String>),
    /// The first page shows whether the store can list.
    Nothing,
}

impl Listing {
    /// How many of a record's first bytes [`pick`](Self::pick) needs.
    pub fn head_bytes(&self) -> usize {
        if matches!(self.wanted, Wanted::Callers(_)) { HEAD_BYTES } else { Glimpse::STATE_BYTES }
    }

    /// The names of all wanted records start with this.
    pub fn prefix(&self) -> &str {
        &self.prefix
    }

    /// The id of the record with this name and these first bytes, if it is wanted.
    pub fn pick(&self, name: &str, head: &[u8]) -> Option<RecordId> {
        self.wants(head).then(|| RecordId::from_name(&self.prefix, name))?
    }

    pub(crate) fn id_of(&self, hash: Hash) -> RecordId {
        RecordId::from_hash(&self.prefix, hash)
    }

    pub(crate) fn wants(&self, head: &[u8]) -> bool {
        Glimpse::of(head).is_some_and(|it| match &self.wanted {
            Wanted::Unfinished => !it.is_finished(),
            Wanted::Finished => it.is_finished(),
            Wanted::Nothing => false,
            Wanted::Callers(_) if it.is_sealed => !it.is_sealed_and_own(),
            Wanted::Callers(_) => self.caller_of(it.caller_mark).is_some(),
        })
    }

    /// Which of the wanted callers has this mark.
    pub(crate) fn caller_of(&self, marked: Option<([u8; 6], [u8; 16])>) -> Option<usize> {
        let (Wanted::Callers(callers), (mark, salt)) = (&self.wanted, marked?) else { return None };
        callers.iter().position(|caller| mark == caller_mark(self.prefix(), caller, &salt))
    }

    /// Reads page after page, until one gives no cursor for the next.
    pub(crate) fn pages<'a, C: Send + 'a, F>(
        &self,
        first: C,
        mut page: impl FnMut(C) -> F + Send + 'a,
    ) -> Listed<'a>
    where
        F: Future<Output = Result<(Vec<RecordId>, Option<C>), StoreError>> + Send + 'a,
    {
        let (limit, goes_on) = (self.limit.saturating_mul(5), self.wanted != Wanted::Nothing);
        let next = move |cursor: Option<C>| {
            let page = cursor.map(|cursor| within(limit, page(cursor)));
            async move {
                let Some(page) = page else { return Ok(None) };
                let (ids, next) = page.await?;
                Ok::<_, StoreError>(Some((stream::iter(ids).map(Ok), next.filter(|_| goes_on))))
            }
        };
        stream::try_unfold(Some(first), next).try_flatten().boxed()
    }
}

pub(super) fn cannot(why: &str) -> Listed<'static> {
    stream::iter([Err(StoreError::unsupported(why))]).boxed()
}

impl fmt::Debug for Listing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Listing").field("prefix", &self.prefix()).finish_non_exhaustive()
    }
}
