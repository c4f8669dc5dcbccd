//! Calling another protected service. It needs the feature `reqwest`, `awc` or `client`.
//!
//! A [`Call`] sends one request under one key, and sends it again until the answer is clear. It ends in
//! one of three ways, and only [`Called::Declined`] means that the work was not done.
//!
//! Turn your HTTP client's redirects off, or the answer of another page may be taken for the service's.

mod answer;
mod decide;
mod transports;

use std::{
    error::Error,
    fmt,
    hash::{BuildHasher, RandomState},
    time::Duration,
};

use idempotent_core::adapter;
use tokio::time::{Instant, sleep, timeout};

pub use self::answer::Answer;
use self::{decide::Verdict, transports::Failure};
use crate::{Attempt, Refusal};

/// It outlasts a crashed server's lease, and a failover of its Redis.
const DEFAULT_LIMIT: Duration = Duration::from_secs(60);
const LONGEST_LIMIT: Duration = Duration::from_secs(24 * 60 * 60);
/// A protected handler goes on when its client gives up, so a slow try loses nothing.
const TRY_LIMIT: Duration = Duration::from_secs(20);
const FIRST_PAUSE: Duration = Duration::from_millis(200);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

/// What came of a [`Call`].
#[derive(Debug)]
#[must_use]
pub enum Called {
    /// The work was done, once.
    Done(Answer),
    /// The service said no, and no try under this key has done the work.
    Declined(Answer),
    /// The work may have been done. Call again later with the same key, or ask a person.
    Unknown(Unknown),
}

/// Why nobody knows whether a call did its work.
#[derive(Debug)]
pub struct Unknown {
    cause: String,
    answer: Option<Answer>,
}

impl Unknown {
    /// The answer to the last try, if it had one.
    pub fn answer(&self) -> Option<&Answer> {
        self.answer.as_ref()
    }

    fn because(cause: impl Into<String>) -> Self {
        Self { cause: cause.into(), answer: None }
    }

    fn after(answer: Answer) -> Self {
        // The other service's text stays out of our log, unless it looks like a code.
        let is_code = |code: &String| {
            code.len() <= 40 && code.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'-')
        };
        let code = answer.problem().map(|problem| problem.code).filter(is_code).unwrap_or_default();
        let cause = format!("the last answer was {} {code}", answer.status());
        Self { cause: cause.trim_end().to_owned(), answer: Some(answer) }
    }
}

impl fmt::Display for Unknown {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the call may or may not have taken effect: {}", self.cause)
    }
}

impl Error for Unknown {}

/// One piece of work for another protected service.
#[must_use = "call `send`"]
pub struct Call {
    key: String,
    past: Past,
    limit: Duration,
}

/// Whether the key may have been sent before this call.
enum Past {
    Unsent,
    PerhapsSent,
    /// A step of this attempt tells, under this name.
    InStep(Attempt, String),
}

impl Call {
    /// A call that a handler, a job or a task makes, under its [`derived_key`](Attempt::derived_key)
    /// for `label`. It saves a step, so that a later attempt knows that this one may have sent it.
    pub fn of(attempt: &Attempt, label: &str) -> Self {
        let past = Past::InStep(attempt.clone(), format!("sent {label}"));
        Self { key: attempt.derived_key(label), past, limit: DEFAULT_LIMIT }
    }

    /// A call under a key that has never been sent.
    pub fn first(key: impl Into<String>) -> Self {
        Self { key: key.into(), past: Past::Unsent, limit: DEFAULT_LIMIT }
    }

    /// A call under a key that may have been sent, as after [`Called::Unknown`] or a restart.
    pub fn again(key: impl Into<String>) -> Self {
        Self { past: Past::PerhapsSent, ..Self::first(key) }
    }

    /// How long it keeps trying. Default: a minute.
    pub fn within(self, limit: Duration) -> Self {
        Self { limit: limit.min(LONGEST_LIMIT), ..self }
    }

    /// Sends a request of reqwest 0.13, and adds the key's header to it.
    #[cfg(feature = "reqwest")]
    pub async fn send(self, request: reqwest::RequestBuilder) -> Called {
        self.repeat(async |key| transports::by_reqwest(&request, key).await).await
    }

    /// Sends a request of awc with this body, and adds the key's header to it.
    #[cfg(feature = "awc")]
    pub async fn send_awc(
        self,
        request: awc::ClientRequest,
        body: impl Into<actix_web::web::Bytes>,
    ) -> Called {
        let (request, body) = match request.freeze() {
            Ok(request) => (request, body.into()),
            Err(error) => return Called::Unknown(Unknown::because(error.to_string())),
        };
        self.repeat(async |key| transports::by_awc(&request, body.clone(), key).await).await
    }

    /// Sends through any other client. `send` makes one try, with the key that it is given in
    /// `Idempotency-Key`.
    pub async fn send_with<E: Into<Box<dyn Error>>>(
        self,
        send: impl AsyncFn(&str) -> Result<Answer, E>,
    ) -> Called {
        let lost = |error: E| Failure::Lost(transports::text_of(&*error.into()));
        self.repeat(async |key| send(key).await.map_err(lost)).await
    }

    async fn repeat(self, send: impl AsyncFn(&str) -> Result<Answer, Failure>) -> Called {
        let mut is_in_doubt = match self.was_perhaps_sent().await {
            Ok(was) => was,
            Err(refusal) => return Called::Unknown(Unknown::because(refusal.to_string())),
        };
        let (deadline, mut pause, mut is_confirming) =
            (Instant::now() + self.limit, FIRST_PAUSE, false);
        loop {
            let limit = TRY_LIMIT.min(deadline.saturating_duration_since(Instant::now()));
            let late = |_| Err(Failure::Lost("the service did not answer in time".into()));
            let unknown = match timeout(limit, send(&self.key)).await.unwrap_or_else(late) {
                Ok(answer) => match decide::on_answer(&answer, is_in_doubt) {
                    Verdict::Done(answer) => return Called::Done(answer),
                    Verdict::Declined(answer) => return Called::Declined(answer),
                    Verdict::Confirm if !is_confirming => {
                        (is_confirming, is_in_doubt) = (true, true);
                        Unknown::after(answer)
                    }
                    Verdict::Confirm | Verdict::Unknown => {
                        return Called::Unknown(Unknown::after(answer));
                    }
                    Verdict::Doubt => {
                        is_in_doubt = true;
                        Unknown::after(answer)
                    }
                    Verdict::Wait => Unknown::after(answer),
                },
                Err(Failure::Unsent(cause)) => Unknown::because(cause),
                Err(Failure::Lost(cause)) => {
                    is_in_doubt = true;
                    Unknown::because(cause)
                }
                Err(Failure::Final(cause)) => return Called::Unknown(Unknown::because(cause)),
            };
            let asked = unknown.answer().and_then(Answer::retry_after).unwrap_or_default();
            let wait = with_jitter(pause.max(asked.min(LONGEST_LIMIT)));
            if Instant::now() + wait >= deadline {
                return Called::Unknown(unknown);
            }
            sleep(wait).await;
            pause = LONGEST_PAUSE.min(2 * pause);
        }
    }

    async fn was_perhaps_sent(&self) -> Result<bool, Refusal> {
        match &self.past {
            Past::Unsent => Ok(false),
            Past::PerhapsSent => Ok(true),
            Past::InStep(attempt, name) if adapter::has_passed(attempt.begun(), name) => Ok(true),
            Past::InStep(attempt, name) => {
                let mut is_first = false;
                let note = async {
                    is_first = true;
                    Ok::<_, Refusal>(())
                };
                attempt.step(name, note).await?;
                Ok(!is_first)
            }
        }
    }
}

/// Up to a quarter longer, so that the clients that failed together do not come back together.
fn with_jitter(pause: Duration) -> Duration {
    let random = RandomState::new().hash_one(pause) as u8;
    pause + pause * u32::from(random) / 1024
}

impl fmt::Debug for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Call").field("limit", &self.limit).finish_non_exhaustive()
    }
}
