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

/// An answer for each subject, and the next one while it is on its way. Each has the time at which
/// it was asked for.
pub(super) struct Recent<T> {
    known: Mutex<BTreeMap<String, (T, Instant)>>,
    next: Mutex<BTreeMap<String, (Question<T>, Instant)>>,
}

type Question<T> = Shared<BoxFuture<'static, RedisResult<T>>>;

impl<T: Ages> Recent<T> {
    pub fn new() -> Self {
        Self { known: Mutex::default(), next: Mutex::default() }
    }

    /// It is ready at once if the answer is recent.
    pub async fn get<F>(&self, subject: &str, ask: impl FnOnce() -> F) -> RedisResult<T>
    where
        F: Future<Output = RedisResult<T>> + Send + 'static,
    {
        let known = self.last(subject);
        if let Some((known, _)) = known.clone().filter(|(it, age)| *age < it.ages().0) {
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
        let question = self.next.lock().entry(subject.into()).or_insert_with(start).0.clone();
        match known.filter(|(it, age)| *age < it.ages().1) {
            Some((known, _)) => Ok(known),
            None => question.await,
        }
    }

    /// The latest answer, with its age.
    pub fn last(&self, subject: &str) -> Option<(T, Duration)> {
        let mut known = self.known.lock();
        self.next.lock().retain(|subject, (question, at)| match question.peek() {
            Some(Ok(answer)) => {
                known.insert(subject.clone(), (answer.clone(), *at));
                false
            }
            Some(Err(_)) => at.elapsed() < RETRY_AFTER,
            None => true,
        });
        known.get(subject).map(|(answer, at)| (answer.clone(), at.elapsed()))
    }

    /// Makes the next call wait for a new answer.
    pub fn forget(&self) {
        self.known.lock().clear();
        self.next.lock().retain(|_, (question, _)| question.peek().is_none());
    }
}
