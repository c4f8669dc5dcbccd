//! What a server said a moment ago. It is asked again only when a call needs to know, so an idle
//! service asks nothing.

use std::{collections::BTreeMap, time::Duration};

use deadpool_redis::redis::RedisResult;
use futures::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

use super::HANDSHAKE_LIMIT;
use crate::store::redis::errors::failed;

/// How soon a question that failed is asked again.
const RETRY_AFTER: Duration = Duration::from_millis(250);

pub(super) trait Ages: Clone + Send + Sync + 'static {
    /// The age from which it is renewed in the background, and that from which a call waits.
    fn ages(&self) -> (Duration, Duration);
}

/// An answer for each subject. None is empty, since `memcmp` is slow on empty texts.
pub(super) struct Recent<T>(Mutex<BTreeMap<String, Answers<T>>>);

/// The latest answer, and the next while it is on its way. Each has the time at which it was asked
/// for.
struct Answers<T> {
    known: Option<(T, Instant)>,
    next: Option<(Question<T>, Instant)>,
}

type Question<T> = Shared<BoxFuture<'static, RedisResult<T>>>;

impl<T: Ages> Recent<T> {
    pub fn new() -> Self {
        Self(Mutex::default())
    }

    /// It is ready at once if the answer is recent.
    pub async fn get<F>(&self, subject: &str, ask: impl FnOnce() -> F) -> RedisResult<T>
    where
        F: Future<Output = RedisResult<T>> + Send + 'static,
    {
        if let Some(known) = self.fresh(subject) {
            return Ok(known);
        }
        let start = || {
            let late = |_| failed("the server did not answer in time");
            let answer = timeout(HANDSHAKE_LIMIT, ask()).map(move |it| it.map_err(late).flatten());
            // A task of its own, so that no call that gives up cancels it.
            let question = answer.boxed().shared();
            tokio::spawn(question.clone());
            (question, Instant::now())
        };
        let question = {
            let mut all = self.0.lock();
            let answers = all.entry(subject.into()).or_insert(Answers { known: None, next: None });
            answers.next.get_or_insert_with(start).0.clone()
        };
        match self.last(subject).filter(|(it, age)| *age < it.ages().1) {
            Some((known, _)) => Ok(known),
            None => question.await,
        }
    }

    /// The latest answer, if it is not yet due to be renewed.
    pub fn fresh(&self, subject: &str) -> Option<T> {
        self.last(subject).filter(|(it, age)| *age < it.ages().0).map(|(it, _)| it)
    }

    /// The latest answer, with its age.
    pub fn last(&self, subject: &str) -> Option<(T, Duration)> {
        let mut all = self.0.lock();
        let Answers { known, next } = all.get_mut(subject)?;
        next.take_if(|(question, at)| match question.peek() {
            Some(Ok(answer)) => {
                *known = Some((answer.clone(), *at));
                true
            }
            Some(Err(_)) => at.elapsed() >= RETRY_AFTER,
            None => false,
        });
        known.as_ref().map(|(answer, at)| (answer.clone(), at.elapsed()))
    }

    /// Makes the next call wait for a new answer.
    pub fn forget(&self) {
        for Answers { known, next } in self.0.lock().values_mut() {
            *known = None;
            next.take_if(|(question, _)| question.peek().is_some());
        }
    }
}
